"""With `jax_enable_x64` off, a module's 64-bit work is narrowed where that is exact, and else is closed by itself."""

import re

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, normal, text_of
from jax import lax

from hlocall import HloCallError, load

X, IDS = normal(6, 4), np.array([[0, 5, 2], [2**31 - 1, -(2**31), 1]], np.int32)


def primitives(jaxpr):
    for eqn in jaxpr.eqns:
        yield eqn.primitive.name
        for inner in jax.extend.core.jaxprs_in_params(eqn.params):
            yield from primitives(inner)


def counted_loop(x, ids):
    return lax.fori_loop(np.int64(0), np.int64(5), lambda i, y: jnp.sin(y + x[i] * i.astype(np.float32)), x[0])


def wide_in_a_branch(x, ids):
    return lax.cond(ids[0, 0] == 0, lambda: jnp.tanh(jnp.cos(x.astype(np.float64) + 1e9).astype(np.float32)), lambda: x)


def out_and_back(x, ids):
    wide = x.astype(np.float64) + 1e9
    return jnp.tanh((wide * jnp.exp(jnp.sin(wide).astype(np.float32)) - wide).astype(np.float32) * np.float32(1e-9))


def unbounded_loop(x, ids):
    step = lambda state: (state[0] * 1000, jnp.sin(state[1]))
    return jnp.tanh(lax.while_loop(lambda state: state[0] < 2**40, step, (ids[0, 1], x))[1])


# Each has the number of closed calls that it needs, and a primitive that must be outside them.
PROGRAMS = {
    "an embedding": (lambda x, ids: x.at[ids].get(mode="clip", wrap_negative_indices=False), 0, "gather"),
    "positions from a mask": (lambda x, ids: x[jnp.cumsum((ids > 0).astype(np.int64), 1) + jnp.arange(3)], 0, "gather"),
    "an argmax": (lambda x, ids: jnp.take_along_axis(x, x.argmax(0)[None], 0), 0, "gather"),
    "a scalar that is only rounded": (
        lambda x, ids: x * lax.rsqrt(jnp.log(np.float64(7))).astype(np.float32),
        0,
        "mul",
    ),
    "a counted loop": (counted_loop, 0, "scan"),
    "a sum that passes int32": (lambda x, ids: x[:2, :3] * ((ids + ids) // 2**30).astype(np.float32), 1, "mul"),
    "an index that passes int32": (
        lambda x, ids: lax.dynamic_slice(x, [ids[1, 0] * 2 + 2, ids[0, 0]], (1, 4), allow_negative_indices=False),
        1,
        "dynamic_slice",
    ),
    "bits of a small number": (lambda x, ids: x[:2, :3] * lax.clz(ids).astype(np.float32), 1, "mul"),
    "float64 in a branch": (wide_in_a_branch, 1, "tanh"),
    "float32 between float64": (out_and_back, 1, "tanh"),
    "a loop with no bound": (unbounded_loop, 1, "tanh"),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_only_what_needs_64_bits_is_closed(name):
    f, closed, outside = PROGRAMS[name]

    def both(f, ids):
        return jax.jvp(lambda x: f(x, ids), (X,), (X,))

    with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        module, want = load(text_of(f, X, np.int64(IDS))), both(f, jnp.asarray(np.int64(IDS)))
    seen = list(primitives(jax.make_jaxpr(module)(X, IDS).jaxpr))
    assert seen.count("hlo_call") == closed and outside in seen
    assert_close(both(module, IDS), want)
    assert_close(jnp.vdot(jax.grad(lambda x: module(x, IDS).sum())(X), X), np.sum(want[1]), atol=1e-4)


def test_a_result_is_checked_only_if_it_may_not_fit():
    with jax.enable_x64(True):
        small, large = (
            load(text_of(f, np.int64(IDS))) for f in (lambda ids: ids.clip(1, 3)[0, 1], lambda ids: ids + 1)
        )
    assert small(IDS) == 3 and "hlo_call" not in primitives(jax.make_jaxpr(small)(IDS).jaxpr)
    assert large(IDS // 2).tolist() == (IDS // 2 + 1).tolist()
    with pytest.raises(HloCallError, match="does not fit int32"):
        large(IDS)


def test_debug_nans_names_an_op_inside_the_closed_part():
    with jax.enable_x64(True):
        module = load(text_of(lambda x: jnp.log(x.astype(np.float64)).astype(np.float32), X))
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="log"):
        module(X)


def test_a_recorded_pullback_brings_no_64_bits_of_its_own():
    f = lambda x: lax.scan(lambda a, row: (a * jnp.sin(row), None), jnp.linalg.svdvals(x), x)[0].sum()
    text = text_of(jax.grad(load(jax.export.export(jax.jit(f))(X))), X, platform="tpu")
    assert not re.findall(r"f64|-> tensor<\S*i64>|iota.*i64>", text)


def test_a_pullback_may_have_64_bits_where_its_function_has_none():
    f = jax.custom_vjp(jnp.sin)
    exact = lambda y: ((y.astype(np.float64) + 1e9) - 1e9).astype(np.float32)
    f.defvjp(lambda x: (jnp.sin(x), x), lambda x, y: (y * exact(x * x),))
    with jax.enable_x64(True):
        module = load(jax.export.export(jax.jit(f))(np.float32(1)).serialize(vjp_order=2))
    assert_close([jax.grad(module)(0.75), jax.grad(jax.grad(module))(0.75)], [0.5625, 1.5])
