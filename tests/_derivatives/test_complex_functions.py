"""`jax.export` expands some complex functions, whose slopes must still be right on the axes and the diagonals."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close
from jax import lax

from hlocall import load
from hlocall._derivatives import recover_expanded_functions
from hlocall._linking import link
from hlocall._reading import read
from hlocall._shapes import refine_shapes

Z = np.complex64([[0.5 - 0.5j, 1, 1j, 2 + 2j], [0.3 + 0.7j, -0.5 + 0.5j, 3, -2j]])
SLOPES = {
    "exp": (jnp.exp, np.exp(Z)),
    "log": (jnp.log, 1 / Z),
    "log1p": (jnp.log1p, 1 / (1 + Z)),
    "sqrt": (jnp.sqrt, 0.5 / np.sqrt(Z)),
    "of parts": (lambda z: jnp.exp(lax.complex(z.real * 2, z.imag * 2)), 2 * np.exp(2 * Z)),
    "one of another": (lambda z: jnp.log(jnp.sqrt(z)), 0.5 / Z),
}


@pytest.mark.parametrize("name", SLOPES)
def test_a_module_saved_without_its_pullback_has_the_true_slope(name):
    f, slope = SLOPES[name]
    module = load(bytes(jax.export.export(jax.jit(f))(Z).serialize()))
    assert_close(jax.jvp(module, [Z], [Z * 0 + (1 + 2j)]), (f(Z), slope * (1 + 2j)))


def test_an_expansion_is_replaced_and_a_near_miss_is_not():
    def names(text):
        body = link(read(text), "main", {}).body
        return [op.name for op in recover_expanded_functions(refine_shapes(body, [body.args[0].type])).ops]

    text = jax.export.export(jax.jit(jnp.exp))(Z).mlir_module()
    assert names(text) == ["stablehlo.exponential"]
    assert names(text.replace("stablehlo.sine", "stablehlo.tanh"))[-1] == "stablehlo.complex"


@pytest.mark.parametrize(("dtype", "tiny"), [(np.complex64, 1e-6), (np.complex128, 1e-10)])
def test_the_slope_of_abs_holds_for_small_numbers(dtype, tiny):
    z = np.array([3 + 4j, (3 + 4j) * tiny, -tiny, 0], dtype)
    with jax.enable_x64(dtype == np.complex128):
        module = load(jax.export.export(jax.jit(jnp.abs))(z).mlir_module())
        assert_close(jax.grad(lambda z: module(z).sum())(z), np.array([0.6 - 0.8j, 0.6 - 0.8j, -1, 0], dtype))
