"""Enzyme-JAX's elementwise functions and stencil ops."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hlocall._ir import Builder, Op, Value
from hlocall._ops.custom_derivatives import slopes_of, with_slopes
from hlocall._ops.elementwise import scalar, select
from hlocall._ops.registry import elementwise, expansion, rule


def _math_names(name: str) -> tuple[str, str]:
    """An elementwise op's name, and the one that it had before."""
    return f"enzymexla.math.{name}", f"enzymexla.ml.{name}"


def _ratio(side: Array, length: Array) -> Array:
    return side / select(length == scalar(side, 0), scalar(side, 1), length)


def _tgamma(x: Array) -> Array:
    """Enzyme-JAX gives NaN below 0."""
    return lax.exp(lax.lgamma(x)) * select(x < scalar(x, 0), scalar(x, np.nan), scalar(x, 1))


_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "cosc": lambda x: slopes_of(jnp.sinc, 1)[0](None, x),
    "fmuladd": lambda a, b, c: a * b + c,
    # `jnp.hypot` orders its operands by size, so its own curvature is wrong where they are equal.
    "hypot": with_slopes(jnp.hypot, lambda length, x, y: _ratio(x, length), lambda length, x, y: _ratio(y, length)),
    "lgamma": lax.lgamma,
    "sinc": with_slopes(jnp.sinc, *slopes_of(jnp.sinc, 1)),
    "softplus": with_slopes(jax.nn.softplus, *slopes_of(jax.nn.softplus, 1)),
    "tgamma": _tgamma,
}
for _name, _function in _FUNCTIONS.items():
    elementwise(*_math_names(_name))(functools.partial(lambda function, op, *xs: function(*xs), _function))


@expansion(*_math_names("relu"))
def relu(builder: Builder, op: Op, x: Value) -> Value:
    """The plain form, which idioms can see. The zero is first so that the slope at 0 is 0 to Enzyme too."""
    return builder.apply("maximum", Value.full(x.type, 0), x)


@elementwise(*_math_names("gelu"), attributes="approximation gelu_approximation")
def gelu(op: Op, x: Array) -> Array:
    """SIGMOID is TANH's function written another way, not `x * sigmoid(1.702 x)`."""
    approximation = op.get("approximation") or op["gelu_approximation"]
    if approximation not in ("NONE", "TANH", "SIGMOID"):
        raise NotImplementedError(f"its approximation {approximation} is none of NONE, TANH and SIGMOID.")
    return jax.nn.gelu(x, approximate=approximation != "NONE")


@rule("enzymexla.rotate", attributes="amount:integer dimension:axis")
def rotate(op: Op, operand: Array) -> Array:
    return jnp.roll(operand, -op["amount"], op["dimension"])


@rule("enzymexla.wrap", "enzymexla.extend", attributes="dimension:axis lhs:integer rhs:integer")
def with_halo(op: Op, operand: Array) -> Array:
    """`wrap` continues an array periodically. `extend` repeats each end beside itself, unmirrored."""
    axis, size = op["dimension"], operand.shape[op["dimension"]]
    first = functools.partial(lax.slice_in_dim, operand, 0, axis=axis)

    def last(count: int) -> Array:
        return lax.slice_in_dim(operand, size - count, size, axis=axis)

    before, after = (last, first) if op.name == "enzymexla.wrap" else (first, last)
    return lax.concatenate([before(op["lhs"]), operand, after(op["rhs"])], axis)
