"""Differentiating a module that shows a sign of a lost rule is an error or gives one warning. No other does either."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, normal, text_of
from jax import lax

from hlocall import HloCallError, load

X, W = np.float32([0.3, 1.2, 0.7]), normal(3, 3)


def newton(x):
    return lax.while_loop(lambda y: jnp.abs(y * y - x).max() > 1e-4, lambda y: (y + x / y) / 2, x + 1)


def flagged(x):
    step = lambda state: (state[0] / 2, state[0].sum() > 0.1)
    return lax.while_loop(lambda state: state[1], step, (x, True))[0]


def bisection(x):
    def halve(_, ends):
        middle = (ends[0] + ends[1]) / 2
        return jnp.where(middle**2 < x, middle, ends[0]), jnp.where(middle**2 < x, ends[1], middle)

    return lax.fori_loop(0, 20, halve, (jnp.zeros(3), jnp.full(3, 2.0)))[0]


def two_sum(x):
    total = x + x * x
    part = total - x
    return total + (x - (total - part)) + (x * x - part)


SIGNS = {
    "tolerance": (newton, "while"),
    "tolerance in a flag": (flagged, "while"),
    "solver in a scan": (lambda x: lax.scan(lambda x, _: (newton(x), None), x, length=2)[0], "while"),
    "straight through": (lambda x: jnp.tanh((x + lax.stop_gradient(jnp.sign(x) - x)) @ W) + x, "add"),
    "hard sample": (
        lambda x: (lambda y: (y > 0.4).astype(y.dtype) - lax.stop_gradient(y) + y)(jax.nn.softmax(x)),
        "add",
    ),
    "subtracted": (lambda x: x - lax.stop_gradient(x - jnp.floor(x)), "subtract"),
    "added first": (lambda x: jnp.ceil(x) + x - lax.stop_gradient(x), "subtract"),
    "zero with a slope": (lambda x: jnp.exp(x - lax.stop_gradient(x)), "subtract"),
    "in a branch": (lambda x: jnp.where(x > 1, jnp.log(x + lax.stop_gradient(jnp.round(x) - x)), x), "add"),
    "rounding": (lambda x: jnp.round(x * 4) @ W, "round_nearest_even"),
    "spike": (lambda x: (x > 1).astype(x.dtype), "compare"),
    "integers": (lambda x: x.astype(np.int8).astype(x.dtype), "convert"),
    "counted bisection": (bisection, "compare"),
    "two signs": (lambda x: newton(x + (jnp.round(x) - x)), "while"),
}
ORDINARY = {
    "network": lambda x: jax.nn.log_softmax(jax.nn.gelu(jax.nn.relu(x @ W) @ W, approximate=False)),
    "masked": lambda x: x * (x > 1).astype(x.dtype),
    "fraction": lambda x: x - jnp.floor(x),
    "largest": lambda x: x[jnp.argmax(x)] + jnp.sort(x) + lax.top_k(x, 2)[0].sum(),
    "interpolation": lambda x: jnp.interp(x, jnp.arange(3.0), W[0]),
    "double words": two_sum,
    "a test for infinity": lambda x: jnp.where(x - x == 0, x, 0),
    "a clock of its own": lambda x: lax.while_loop(lambda s: s[0] < 1, lambda s: (s[0] + 0.3, jnp.sin(s[1])), (0.0, x))[
        1
    ],
    "a length from data": lambda x: lax.while_loop(
        lambda s: s[0] < x.argmax(), lambda s: (s[0] + 1, s[1] ** 2), (0, x)
    )[1],
    "a solver for an integer": lambda x: (x * x, jnp.argmax(newton(x))),
}


def warned(function):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function()
    return [str(warning.message) for warning in caught if issubclass(warning.category, UserWarning)]


def trace_gradient(module, *others):
    return jax.eval_shape(jax.grad(lambda x: jax.tree.leaves(module(x, *others))[0].sum()), X)


@pytest.mark.parametrize("name", SIGNS)
def test_a_sign_is_reported_with_its_line_and_only_for_a_derivative(name):
    f, op = SIGNS[name]
    text = text_of(f, X)
    assert warned(lambda: (jax.eval_shape(load(text), X), trace_gradient(load(text, vjp=False)))) == []
    if op in ("while", "add", "subtract"):
        with pytest.raises(HloCallError, match="vjp=False") as raised:
            trace_gradient(load(text))
        message = str(raised.value)
    else:
        (message,) = warned(lambda: trace_gradient(load(text)))
    line = int(message.partition(f"stablehlo.{op} (line ")[2].partition(")")[0])
    assert f"stablehlo.{op}" in text.splitlines()[line - 1] and "vjp=" in message


def from_julia(f):
    return load(text_of(f, X).replace("module @jit_", "module @reactant_"), layout="col")


def test_the_iterations_of_a_loop_from_julia_are_differentiated_with_a_warning():
    with pytest.warns(UserWarning, match="comparison of floats"):
        assert_close(jax.grad(lambda x: from_julia(newton)(x).sum())(X), 0.5 / np.sqrt(X), 1e-3)


def test_a_warning_does_not_hide_an_error():
    with pytest.raises(HloCallError, match="straight-through"):
        trace_gradient(from_julia(lambda x: newton(x + lax.stop_gradient(jnp.round(x) - x))))


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_program_gives_none(name):
    assert warned(lambda: trace_gradient(load(text_of(ORDINARY[name], X)))) == []


def test_an_input_that_is_not_differentiated_is_in_no_doubt():
    module = load(text_of(lambda x, mask: jnp.where(mask > 0, x, 0) * newton(mask), X, X))
    assert warned(lambda: trace_gradient(module, X)) == []


def test_forward_mode_and_vmap_warn_too():
    module = load(text_of(lambda x: jnp.floor(x * 3), X))
    assert len(warned(lambda: jax.jvp(jax.vmap(module), [W], [W]))) == 1
