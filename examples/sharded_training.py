"""Train a Hugging Face language model on all devices, from a checkpoint on disk. No device or host holds it whole.

    python examples/sharded_training.py FOLDER

Needs torch, optax and transformers. `JAX_NUM_CPU_DEVICES=8` tries it on a CPU.
"""

import pathlib
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import safetensors
import torch
import transformers
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import hlocall

mesh = jax.make_mesh((jax.device_count(),), ("data",), (AxisType.Auto,))


def split(x):
    """Along the last axis that the devices divide. With a table split by rows, each would look up the whole batch."""
    axes = [i for i, size in enumerate(x.shape) if size % mesh.size == 0]
    return NamedSharding(mesh, PartitionSpec(*[None] * axes[-1], "data") if axes else PartitionSpec())


def import_without_weights(folder, batch_shape):
    """The module, a `ShapeDtypeStruct` for each weight, and the buffers, which a checkpoint may not hold."""

    def to_meta(layer, name, weight):
        return None if weight is None or weight.is_meta else torch.nn.Parameter(weight.to("meta"))

    with torch.nn.modules.module.register_module_parameter_registration_hook(to_meta):
        config = transformers.AutoConfig.from_pretrained(folder, use_cache=False)
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
    values = {name: np.array(x.tolist()) for name, x in model.named_buffers()}
    for name, x in model.named_buffers():
        owner, _, key = name.rpartition(".")
        setattr(model.get_submodule(owner), key, x.to("meta"))
    ids = torch.zeros(batch_shape, dtype=torch.int64, device="meta")
    module, shapes, buffers = hlocall.from_torch(model, (ids,), check=False)
    return module.checkpointed(), shapes, {name: values[name].astype(x.dtype) for name, x in buffers.items()}


def read_weights(folder, shapes):
    """Each device reads only its own part of each array."""
    weights = {}
    for path in pathlib.Path(folder).glob("*.safetensors"):
        with safetensors.safe_open(path, "numpy") as file:
            for name in shapes.keys() & file.keys():
                like, stored = shapes[name], file.get_slice(name)
                weights[name] = jax.make_array_from_callback(like.shape, split(like), stored.__getitem__, like.dtype)
    return weights


def train(folder, batches):
    """The weights after one step for each batch of token ids, and the losses."""
    module, shapes, buffers = import_without_weights(folder, batches[0].shape)
    weights, optimizer = read_weights(folder, shapes), optax.adamw(1e-3, weight_decay=0.01)
    weights_split, state_split = jax.tree.map(split, (shapes, jax.eval_shape(optimizer.init, shapes)))
    state = jax.jit(optimizer.init, out_shardings=state_split)(weights)

    def loss(weights, ids):
        logits = module(weights, buffers, ids)[0]["logits"].astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], ids[:, 1:]).mean()

    @jax.jit(donate_argnums=(0, 1), out_shardings=(weights_split, state_split, None))
    def step(weights, state, ids):
        value, gradient = jax.value_and_grad(loss)(weights, ids)
        updates, state = optimizer.update(gradient, state, weights)
        return optax.apply_updates(weights, updates), state, value

    losses = []
    for ids in batches:
        weights, state, value = step(weights, state, jax.device_put(ids, NamedSharding(mesh, PartitionSpec("data"))))
        losses.append(float(value))
    return weights, losses


if __name__ == "__main__":
    counting = np.arange(mesh.size * 32, dtype=np.int32).reshape(mesh.size, 32) % 100
    print(*train(sys.argv[1], [counting] * 3)[1])
