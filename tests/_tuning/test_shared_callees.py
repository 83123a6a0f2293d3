"""A callee stays a function only where that changes no derivative."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from helpers import assert_close, pulled, text_of
from passes import refined

from hlocall import load
from hlocall._tuning import add_checkpoints, share_callees, share_checkpoints

X = np.ones(3, np.float32)


def sines_left(ending):
    """How many of the 40 sines that two calls run are in the text that JAX lowers."""
    callee = jax.jit(lambda x: jnp.exp(-functools.reduce(lambda x, _: jnp.sin(x), range(20), x)))
    return text_of(load(text_of(lambda x: ending(callee(x)) * ending(callee(2 * x)), X)), X).count("stablehlo.sine")


def test_a_long_callee_is_lowered_once():
    assert sines_left(jnp.tanh) == 20


def test_an_idiom_that_spans_its_boundary_is_found():
    callee = jax.jit(lambda x: jnp.exp(-functools.reduce(lambda x, _: x + jnp.sin(x) / 99, range(9), x)))
    module = load(text_of(lambda x: 1 / (1 + callee(x)) + 1 / (1 + callee(2 * x)), X))
    assert pulled(module, -200 * X)[1].tolist() == [0, 0, 0]
    assert sines_left(lambda y: 1 / (1 + y)) == 20


def test_share_callees_shares_inside_a_shared_callee_and_only_what_is_equal():
    inner = jax.jit(lambda x, scale: functools.reduce(lambda x, _: jnp.sin(x) * scale, range(9), x))
    outer = jax.jit(lambda x: inner(inner(inner(x, np.float32(2)), np.float32(3)), np.float32(2)))
    f = lambda x: outer(outer(x) + 1)
    block = share_callees(refined(text_of(f, X)))
    assert [op.name for op in block.ops] == ["func.call", "stablehlo.add", "func.call"]
    assert sum(op.name == "stablehlo.sine" for op in block.walk()) == 18
    assert_close(pulled(load(text_of(f, X)), X), pulled(f, X), 1e-3, 1e-3)


def test_share_checkpoints_makes_one_function_of_equal_layers_only():
    f = lambda x: functools.reduce(lambda x, i: jnp.sin(x) * (1.5 if i == 9 else 1.25), range(32), x)
    block = share_checkpoints(add_checkpoints(refined(text_of(f, X))))
    callees = [op.regions[0] for op in block.ops if op.name == "func.call"]
    assert len(callees) > len(set(callees)) > 0
    assert_close(jax.jvp(load(text_of(f, X)).checkpointed(), [X / 99], [X]), jax.jvp(f, [X / 99], [X]), 1e-3, 0)
