"""An `erfc` or `erf` that was expanded into polynomials is found again, and nothing else is taken for one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from helpers import assert_close, text_of, xla
from jax import lax
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo
from jaxlib.mlir.passmanager import PassManager
from passes import refined

from hlocall import hlo_call, load
from hlocall._derivatives import recover_expanded_functions
from hlocall._jax.jaxlib_compat import new_context

X = np.float32([-30, -3, -1, -0.5, 0, 0.25, 1, 2, 6, 30])


def reflected(tail):
    def f(x):
        r = tail(jnp.abs(x))
        return lax.select(x < 0, 2 - r, r)

    return f


def ops_of(f):
    return [op.name for op in recover_expanded_functions(refined(text_of(f, X))).ops]


FORMS = {
    "lowered": lambda f, x: f.lower(x).as_text(),
    "hlo": lambda f, x: f.lower(x).as_text("hlo"),
    "exported": lambda f, x: jax.export.export(f)(x).mlir_module(),
}


@pytest.mark.parametrize("form", FORMS)
def test_expansion_becomes_one_op_with_the_exact_slope(form):
    text = FORMS[form](jax.jit(lax.erfc), X)
    assert [op.name for op in recover_expanded_functions(refined(text)).ops] == ["chlo.erfc"]
    value, slope = jax.jvp(load(text), [X], [np.ones_like(X)])
    assert_close(value, scipy.special.erfc(X), 1e-5, 1e-30)
    assert_close(slope, -2 / np.sqrt(np.pi) * np.exp(-X * X), 1e-5, 1e-30)


@pytest.mark.parametrize(
    "tail",
    [
        lambda a: jnp.exp(-a),
        lambda a: lax.erfc(a) * 1.001,
        lambda a: 1 - lax.erf(a),
        lambda a: lax.erfc(jnp.minimum(a, 5)),
        lambda a: lax.erfc(a + (X == 2).astype(np.float32)),
        lambda a: lax.erfc(a[::-1]),
        lambda a: lax.erfc(a) + jnp.maximum(1e-3 - jnp.abs(a - 0.25), 0),
    ],
    ids=["laplace", "scaled", "cancelling", "cut_off", "table", "moved", "narrow_bump"],
)
def test_near_miss_keeps_its_own_values(tail):
    f = reflected(tail)
    assert ops_of(f) != ["chlo.erfc"]
    assert_close(hlo_call(text_of(f, X), X), jax.jit(f)(X), 1e-5, 1e-30)


def expanded_erf():
    """By StableHLO's own pass, which torch-mlir runs."""
    stablehlo.register_stablehlo_passes()
    with new_context():
        module = ir.Module.parse(text_of(lax.erf, X))
        PassManager.parse("builtin.module(func.func(chlo-legalize-to-stablehlo))").run(module.operation)
        return str(module)


def test_an_expanded_erf_has_the_slope_of_erf_even_in_its_tails():
    x, module = np.float32([-5, -3.9, -1, -0.5, 0, 0.25, 1, 2, 3.5, 4.5]), load(expanded_erf())
    assert_close(module(x), scipy.special.erf(x), 1e-6, 0)
    assert_close(jax.grad(lambda x: module(x).sum())(x), 2 / np.sqrt(np.pi) * np.exp(-x * x), 1e-5, 0)


def test_erf_with_one_other_coefficient_is_left_alone():
    text = expanded_erf().replace("-0.0160960332", "-0.016")
    assert text != expanded_erf()
    assert_close(hlo_call(text, X), xla(text)(X)[0], 1e-5, 0)
