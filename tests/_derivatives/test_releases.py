"""A function of JAX's library has the same gradient, whichever release wrote it and whichever reads it."""

import pathlib

import jax
import numpy as np
import pytest
from helpers import assert_close
from scipy import special

from hlocall import load
from hlocall._derivatives import recover_jax_functions

POINTS = {
    "sinc": (np.sinc, [-2, 0, 1, 0.3]),
    "gamma": (special.gamma, [-0.5, 1, 2, 4.5]),
    "erfc": (special.erfc, [-1, 0, 1, 5]),
    "erfcinv": (special.erfcinv, [1e-3, 0.5, 1, 1.9]),
    "ndtri_exp": (special.ndtri_exp, [-1e6, -40, -1, -0.01]),
    "lgamma": (special.gammaln, [-0.5, 1, 2, 4.5]),
    "exp2m1": (lambda x: np.exp2(x) - 1, [-3, 0, 1, 0.5]),
    "log2p1": (lambda x: np.log2(1 + x), [-0.5, 0, 1, 3]),
}


@pytest.mark.parametrize("path", sorted(pathlib.Path(__file__).parent.glob("releases/*")), ids=lambda path: path.stem)
def test_saved_function_has_its_true_slope(path):
    f, points = POINTS[path.name.partition("-")[0]]
    x = np.float32(points).reshape(2, 2)
    wide, step = x.astype(np.float64), 1e-6 * np.maximum(abs(x), 1e-2, dtype=np.float64)
    value, slope = jax.jvp(load(path), [x], [np.ones_like(x)])
    assert_close(value, f(wide), 1e-4, 1e-6)
    assert_close(slope, (f(wide + step) - f(wide - step)) / (2 * step), 1e-4, 1e-7)


def test_a_function_that_calls_another_is_known_whole():
    x = np.float32([0.5, 2])
    lowered = jax.jit(lambda x: -jax.jit(jax.scipy.special.gamma)(x)).trace(x).lower(lowering_platforms=("cuda",))
    block = recover_jax_functions(load(lowered.as_text())._bundle.function.body)
    assert [op["function"] for op in block.walk() if op.name == "hlocall.jax_function"] == ["gamma"]


@pytest.mark.parametrize("name", ["expn", "gammainccinv"])
def test_a_function_with_loops_gets_its_slope_in_the_last_operand(name):
    if not hasattr(jax.scipy.special, name):
        pytest.skip("This release of JAX lacks it.")
    order, x, f = np.float32([1, 3]), np.float32([0.3, 0.8]), getattr(special, name)
    module = load(jax.jit(lambda *args: getattr(jax.scipy.special, name)(*args)).lower(order, x).as_text())
    slope = jax.jit(jax.grad(lambda x: module(order, x).sum()))(x)
    wide, order = x.astype(np.float64), np.int64(order)
    assert_close(slope, (f(order, wide + 1e-6) - f(order, wide - 1e-6)) / 2e-6, 1e-3)


def test_expn_below_order_one_has_the_slope_of_its_values():
    """One release rounds such an order down, and another does not."""
    order, x, f = np.float32([0, 0.7]), np.float32([0.5, 1.5]), jax.jit(lambda *args: jax.scipy.special.expn(*args))
    module = load(f.lower(order, x).as_text())
    slope = jax.jit(jax.grad(lambda x: module(order, x).sum()))(x)
    assert_close(slope, (f(order, x + 0.01) - f(order, x - 0.01)) / 0.02, 2e-3)
