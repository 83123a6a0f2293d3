"""The self-check, with NumPy standing in for a framework."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hlocall import HloCallError
from hlocall._importing import Outcome, check_against
from hlocall._module.bundle import Bundle
from hlocall._module.interface import Interface
from hlocall._module.module import Module

W, X = np.random.default_rng(0).standard_normal((2, 64), np.float32)


def check(function, value, slope=None, **options):
    """`function(w, x)` is the module. The framework has `value(w, x)`, and the elementwise `slope(w, x)` in w."""
    interface = Interface((("params", ("w",)), ("x", ())), ("x",), (), (), ("result", 0), ())
    module = Module(Bundle.imported(jax.jit(function, keep_unused=True).lower(W, X).as_text(), interface))

    def reference(arrays, cotangent):
        y = value(*arrays)
        return Outcome([y], {0: slope(*arrays) * cotangent(0, y.shape)} if slope else {})

    check_against("NumPy", reference, module, [W, X], **options)


def test_a_wrong_value_is_named():
    with pytest.raises(HloCallError, match="differs from NumPy on the example, first in output 0"):
        check(jnp.multiply, lambda w, x: w * x * 1.01)


def test_a_wrong_gradient_is_named():
    check(jnp.multiply, np.multiply, lambda w, x: x)
    with pytest.raises(HloCallError, match="first in the gradient of w"):
        check(jnp.multiply, np.multiply, lambda w, x: -x)


def test_one_kink_that_rounding_puts_on_its_other_side_is_no_wrong_rule():
    check(jnp.multiply, np.multiply, lambda w, x: x + 0.05 * (abs(w - W[0]) < 1e-6))
    with pytest.raises(HloCallError, match="first in the gradient of w"):
        check(jnp.multiply, np.multiply, lambda w, x: x + 0.05 * (np.arange(64) == 0))


def test_a_result_may_be_zero_but_for_rounding_on_either_side():
    rounded = lambda w, x: (w + 3 * x) - w - x - 2 * x
    check(rounded, lambda w, x: 0 * x)
    check(lambda w, x: 0 * x, rounded)
    with pytest.raises(HloCallError, match="first in output 0"):
        check(lambda w, x: 1e-6 * x, lambda w, x: 0 * x)


def test_the_narrowest_type_inside_the_module_sets_the_tolerance():
    check(lambda w, x: (w.astype(jnp.bfloat16) * x.astype(jnp.bfloat16)).astype(np.float32), lambda w, x: w * x * 1.005)


def test_a_framework_may_round_more_coarsely_than_its_types():
    check(jnp.multiply, lambda w, x: w * x * 1.002, rounding=2**-10)


def test_a_model_that_differs_from_call_to_call_is_not_taken_for_noise():
    calls = itertools.count(1.01, 0.01)
    with pytest.raises(HloCallError, match="two calls on the example differ in output 0"):
        check(jnp.multiply, lambda w, x: w * x * next(calls))
