"""Times a Llama's training step through `from_torch`, beside native JAX, eager PyTorch and `torch.compile`.

It runs on JAX's default device: in bfloat16 on a GPU, and as a tiny model on a CPU. Needs transformers.
The import runs its self-check, and the loss and gradient of each JAX contender are compared with PyTorch's.
"""

import argparse
import os
import statistics

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs the same GPU.

import jax
import jax.numpy as jnp
import llama
import numpy as np
import torch
from speed import timed

RATE = 1e-4


def pytorch_loss(model, ids):
    return torch.nn.functional.cross_entropy(model(ids).logits.float().flatten(0, 1), ids.roll(-1, 1).flatten())


def pytorch_step(model, ids, loss):
    optimizer = torch.optim.SGD(model.parameters(), RATE)

    def step():
        optimizer.zero_grad()
        loss(model, ids).backward()
        optimizer.step()
        next(model.parameters()).flatten()[0].item()  # It waits for the device.

    return step


def jax_step(logits, weights, ids, want):
    @jax.jit(donate_argnums=0)
    def update(weights, ids):
        loss, gradient = llama.gradient(logits)(weights, ids)
        return jax.tree.map(lambda w, g: w - RATE * g, weights, gradient), loss, gradient[want.name]

    state = [jax.tree.map(jnp.copy, weights)]

    def step():
        state[0], *results = update(state[0], ids)
        return state[0], results

    _, (loss, gradient) = step()
    error = np.linalg.norm(np.float32(gradient) - want.gradient) / np.linalg.norm(want.gradient)
    if not (abs(float(loss) - want.loss) < 0.02 * want.loss and error < 0.1):
        raise ArithmeticError(f"the loss is {loss} for PyTorch's {want.loss}, and the gradient is {error:.0%} off")
    return step


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    options, device = parser.parse_args(), jax.devices()[0]
    if device.platform == "gpu":
        sizes, shape, dtype = llama.Sizes(1024, 2816, 16, 4, 8, 32000), (4, 2048), jnp.bfloat16
    else:
        sizes, shape, dtype = llama.Sizes(64, 128, 4, 2, 2, 256), (2, 128), jnp.float32
    has_kernel = device.platform == "gpu" and float(device.compute_capability) >= 8
    ids = torch.randint(sizes.vocab_size, shape, device="cuda" if device.platform == "gpu" else "cpu")
    model = llama.in_pytorch(sizes, dtype).to(ids.device)
    weights, plain, checkpointed = llama.imported(model, ids, check=True)

    # This gradient has come through the attention of every layer.
    name, loss = "model.layers.0.self_attn.q_proj.weight", pytorch_loss(model, ids)
    (gradient,) = torch.autograd.grad(loss, model.get_parameter(name))
    want = argparse.Namespace(name=name, loss=loss.item(), gradient=gradient.float().cpu().numpy())
    functions = {"native JAX": llama.native(sizes, "cudnn" if has_kernel else "xla")}
    functions |= {"hlocall": plain, "hlocall, checkpointed": checkpointed}
    steps = {key: jax_step(f, weights, jnp.asarray(ids.cpu().numpy()), want) for key, f in functions.items()}
    steps["eager PyTorch"] = pytorch_step(model, ids, pytorch_loss)
    if not options.no_compile:
        steps["torch.compile"] = pytorch_step(model, ids, torch.compile(pytorch_loss))

    turns = [{key: min(timed(step)[0] for _ in range(3)) for key, step in steps.items()} for _ in range(5)]
    times = {key: statistics.median(turn[key] for turn in turns) for key in steps}
    print(f"JAX {jax.__version__}, PyTorch {torch.__version__}, {device.device_kind}, {shape[0]} x {shape[1]} tokens\n")
    print(f"| contender | ms | to native JAX | to eager PyTorch |\n{'| --- ' * 4}|")
    for key, x in times.items():
        print(f"| {key} | {x * 1e3:.1f} | {x / times['native JAX']:.2f} | {x / times['eager PyTorch']:.2f} |")
