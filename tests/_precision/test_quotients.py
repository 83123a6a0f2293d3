"""Quotients whose last bit decides a whole number."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, text_of
from passes import refined

from hlocall import _precision, hlo_call
from hlocall._ops.special import exact_quotient

X = np.arange(-500, 500, dtype=np.float32) * 20.5
EXACT = {
    "floor": lambda x: jnp.floor(x / 41),
    "clipped, moved and converted": lambda x: jnp.clip(x / 41 + 1, 0, 9)[::-1].astype(np.int32),
    "compared": lambda x: x / 41 >= 1,
    "by an array": lambda x: jnp.round(x / x[::-1]),
    "under a root": lambda x: jnp.floor(jnp.sqrt(x / 41)),
    "from a loop": lambda x: jnp.ceil(jax.lax.fori_loop(0, 2, lambda i, y: y / 7, x)),
}
PLAIN = {
    "returned": lambda x: x / 41,
    "by a power of two": lambda x: jnp.floor(x / 0.25),
    "tested for its sign": lambda x: x / 41 > 0,
    "through a function": lambda x: jnp.floor(jnp.sin(x / 41)),
}


@pytest.mark.parametrize("name", EXACT | PLAIN)
def test_divide_exactly_takes_only_the_quotients_that_decide_a_jump(name):
    block = _precision.divide_exactly(refined(text_of((EXACT | PLAIN)[name], X)))
    assert any(op.name == "hlocall.exact_quotient" for op in block.walk()) == (name in EXACT)


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_each_platforms_code_gives_whole_numbers_and_halves_exactly(platform):
    """Any device runs that code, and takes the reciprocal of the divisor unless the code prevents it."""
    x = np.append(X, np.float32([np.inf, np.nan, 0.3, 3e38]))
    with jax.default_device(jax.devices("cpu")[0] if platform == "cpu" else None):
        got = hlo_call(text_of(lambda x: exact_quotient(x, np.float32(41)), x, platform=platform), x)
    np.testing.assert_array_equal(got[: len(X)], X / np.float32(41))
    assert_close(got, x / np.float32(41), 1e-6)


def test_an_exact_quotient_has_the_derivatives_of_a_division():
    hessian = lambda divide: jax.hessian(lambda x: jnp.sin(divide(x[0], x[1:])).sum())(jnp.float32([3, 2, 7]))
    assert_close(hessian(exact_quotient), hessian(jnp.divide))
