"""A Llama's training step, compiled for H100s by XLA's own GPU compiler. `nox -s h100` runs this without a GPU."""

import functools
import re

import h100
import jax
import jax.numpy as jnp
import llama
import pytest

from hlocall import load

pytest.importorskip("jax_plugins.xla_cuda13")

SIZES, TOKENS = llama.Sizes(num_hidden_layers=2, vocab_size=20000), 2048


@pytest.fixture(autouse=True)
def default_settings():
    with jax.numpy_dtype_promotion("standard"), jax.default_matmul_precision("default"):
        yield


def compiled(logits, devices, dtype):
    mesh = jax.sharding.Mesh(h100.devices(devices), ("data",))

    def placed(x, *axes):
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.NamedSharding(mesh, jax.P(*axes, "data")))

    # With a table that is split by rows, XLA has each device look up the whole batch.
    weights = {name: placed(x, *[None] * ("embed" in name)) for name, x in SIZES.weights(dtype).items()}
    step = jax.jit(llama.gradient(logits), out_shardings=(None, {name: x.sharding for name, x in weights.items()}))
    return step.lower(weights, placed(jax.ShapeDtypeStruct((devices, TOKENS), jnp.int32))).compile()


def imported(devices, dtype):
    args = SIZES.weights(dtype), jax.ShapeDtypeStruct((devices, TOKENS), jnp.int32)
    return load(jax.jit(llama.native(SIZES)).lower(*args).as_text()).checkpointed()


@functools.cache
def native_memory():
    native = compiled(llama.native(SIZES, "cudnn", jax.checkpoint), 1, jnp.bfloat16)
    return native.memory_analysis().temp_size_in_bytes


def test_with_the_batch_and_the_weights_split_eight_gpus_each_do_as_one():
    program = compiled(imported(8, jnp.bfloat16), 8, jnp.bfloat16)
    text = program.as_text()
    assert text.count('custom_call_target="__cudnn$fmhaSoftmaxBackward"') == SIZES.num_hidden_layers
    assert not re.findall(rf"(?:bf16|f32)\[(?:8,{TOKENS},\d\d+|{8 * TOKENS},\d\d+|[\d,]*{TOKENS},{TOKENS})\]", text)
    assert program.memory_analysis().temp_size_in_bytes < 1.5 * native_memory()


def test_in_32_bits_attention_runs_in_blocks():
    text = compiled(imported(1, jnp.float32), 1, jnp.float32).as_text()
    assert "fmha" not in text
    assert not re.findall(rf"\[[\d,]*{TOKENS},{TOKENS}\]", text)
