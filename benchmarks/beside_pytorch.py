"""Times models from `from_torch` beside PyTorch, on JAX's default device. Needs torch and transformers.

A figure is a ratio to eager PyTorch. The first gradient is in seconds, and includes tracing and compiling.
A GPU gets larger batches, and both sides multiply in TF32 there, as JAX does by default.
"""

import argparse
import os
import statistics

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs the same GPU.

import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers
from speed import timed

import hlocall

DEVICE, BATCHES = ("cuda", 32) if jax.default_backend() == "gpu" else ("cpu", 1)
IMAGES = 4, 3, 128, 128
SMALL = {"hidden_size": 192, "num_attention_heads": 3, "intermediate_size": 768}
# For each model: its kind in transformers, the shape of its input, and its settings.
MODELS = {
    "ResNet-18": ("resnet", IMAGES, {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}),
    "MobileNetV2": ("mobilenet_v2", IMAGES, {"initializer_range": 0.1}),
    "ConvNeXt": ("convnext", IMAGES, {"depths": [1, 1, 3, 1], "layer_scale_init_value": 0.1}),
    "RegNet": ("regnet", IMAGES, {"depths": [1, 1, 3, 2], "hidden_sizes": [48, 104, 208, 440], "groups_width": 8}),
    "wav2vec2": ("wav2vec2", (4, 16000), dict(SMALL, num_hidden_layers=2, conv_dim=[128] * 7)),
    "ViT": ("vit", (4, 3, 224, 224), dict(SMALL, num_hidden_layers=4)),
    "BERT": ("bert", (8, 128), {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 3}),
}


def time_ratio(job, reference):
    """They take turns. A turn is the best of three runs, as the other framework's threads spin for a while."""
    turns = [[min(timed(f)[0] for _ in range(3)) for f in (job, reference)] for _ in range(5)]
    return statistics.median(ours / theirs for ours, theirs in turns)


def in_pytorch(model, x, transform=lambda f: f):
    """The loss and its gradient, as two jobs."""
    loss, weights = transform(lambda x: model(x).last_hidden_state.sin().mean()), list(model.parameters())
    gradient = lambda: torch.autograd.grad(loss(x), weights, materialize_grads=True)
    return finished(torch.no_grad()(lambda: loss(x))), finished(gradient)


def finished(job):
    return lambda: (job(), DEVICE == "cuda" and torch.cuda.synchronize())[0]


def imported(model, x):
    """The same loss in JAX, and its arguments."""
    module, params, buffers = hlocall.from_torch(model, (x,), check=False)
    loss = jax.jit(lambda *args: jnp.sin(module(*args)[0]["last_hidden_state"]).mean())
    return loss, (params, buffers, jnp.asarray(x.cpu().numpy()))


def through_hlocall(model, x):
    (loss, args), names = imported(model, x), list(dict(model.named_parameters()))
    both = jax.jit(jax.value_and_grad(loss))
    return lambda: loss(*args), lambda: list(map(both(*args)[1].get, names))


def through_torch_compile(model, x):
    torch.compiler.reset()
    return in_pytorch(model, x, torch.compile)


CONTENDERS = {"hlocall": through_hlocall, "torch.compile": through_torch_compile}


def model_and_input(name):
    kind, (batch, *sizes), settings = MODELS[name]
    shape = batch * BATCHES, *sizes
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **settings)).eval()
    x = torch.randint(1, 1000, shape) if model.main_input_name == "input_ids" else torch.randn(shape)
    return model.to(DEVICE), x.to(DEVICE)


def measure(contender, name):
    model, x = model_and_input(name)
    jobs, references = CONTENDERS[contender](model, x), in_pytorch(model, x)
    first, gradient = timed(jobs[1])
    flat = lambda parts: np.concatenate([np.ravel(x.cpu() if torch.is_tensor(x) else x) for x in parts])
    got, want = flat(gradient), flat(references[1]())
    if not np.linalg.norm(got - want) <= 1e-2 * np.linalg.norm(want):
        raise ArithmeticError(f"{contender} gives {name} a wrong gradient")
    return *map(time_ratio, jobs, references), first


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    options = parser.parse_args()
    torch.set_float32_matmul_precision("high" if DEVICE == "cuda" else "highest")
    print(f"JAX {jax.__version__}, PyTorch {torch.__version__}, {jax.devices()[0].device_kind}\n")
    print(f"| contender | model | forward | gradient | first gradient |\n{'| --- ' * 5}|")
    for contender in options.contenders:
        rows = []
        for name in [*options.models, "geometric mean"]:
            rows.append(measure(contender, name) if name in MODELS else np.exp(np.log(rows).mean(0)))
            print("| {} | {} | {:.2f} | {:.2f} | {:.0f} s |".format(contender, name, *rows[-1]), flush=True)
