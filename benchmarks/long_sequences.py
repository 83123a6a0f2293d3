"""The memory of a Llama's gradient against the length of its one sequence, as CSV. Needs transformers.

Each figure is XLA's temporary allocation in MiB. Nothing is run, so a length may be too long for this machine.
"native" is written in JAX with a checkpoint on each layer, and on a GPU with cuDNN's attention.
"""

import argparse

import h100
import jax
import jax.numpy as jnp
import llama
import torch


def memory(logits, args, device):
    sharding = jax.NamedSharding(jax.sharding.Mesh([device], ("one",)), jax.P())
    args = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args)
    # Without this option JAX 0.10's CPU compiler undoes every checkpoint outside a loop.
    options = {"xla_disable_hlo_passes": "cse_barrier_expander"} if device.platform == "cpu" else {}
    return jax.jit(llama.gradient(logits)).lower(*args).compile(options).memory_analysis().temp_size_in_bytes // 2**20


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--h100", action="store_true", help="compile for that GPU, which need not be here")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1024, 2048, 4096, 8192, 16384])
    options, sizes = parser.parse_args(), llama.Sizes()
    device = (h100.devices() if options.h100 else jax.devices())[0]
    dtype, kernel = (jnp.bfloat16, "cudnn") if device.platform == "gpu" else (jnp.float32, "xla")
    model, native = llama.in_pytorch(sizes, dtype), llama.native(sizes, kernel, jax.checkpoint)
    print("tokens,native,hlocall,hlocall checkpointed")
    for tokens in options.tokens:
        weights, *ours = llama.imported(model, torch.zeros(1, tokens, dtype=torch.int64))
        args = weights, jax.ShapeDtypeStruct((1, tokens), jnp.int32)
        print(tokens, *(memory(f, args, device) for f in (native, *ours)), sep=",", flush=True)
