"""Idioms: integer powers, the root of a sum of squares, and the modulus of a complex number."""

from typing import Any

import numpy as np
from jax import Array, lax

from hlocall._derivatives.idioms import idiom, sum_of, with_constant
from hlocall._ir import Op
from hlocall._ir.patterns import Node, comparison, node
from hlocall._ops.elementwise import scalar, select

convert, multiply, power, sqrt, square = map(node, "convert multiply power sqrt chlo.square".split())


def _small_exponent(op: Op) -> Any:
    exponent = op.operands[1].splat
    return exponent is not None and float(exponent) in range(1, 9) and {"exponent": int(exponent)}


@idiom(node("power", _small_exponent)("x", "n"), attributes="exponent")
def integer_power(op: Op, x: Array) -> Array:
    return lax.integer_pow(x, op["exponent"])


_sum = sum_of([multiply("x", "x"), power("x", 2), square("x")])
_sum_or_mean = [_sum, with_constant("divide", lambda count: 0 < count < np.inf)(_sum, "count")]


@idiom(sqrt({"squares": [_sum_or_mean, convert(_sum_or_mean)]}), power({"squares": _sum}, 0.5))
def norm_root(op: Op, squares: Array) -> Array:
    """The root of a sum of squares. Where they are all zero the norm has a kink, and we give it the slope 0."""
    is_zero = lax.eq(squares, scalar(squares, 0))
    return select(is_zero, scalar(squares, 0), lax.sqrt(select(is_zero, scalar(squares, 1), squares)))


def _scaled_root(scale: float) -> Node:
    """Whatever the two tests say, the parts are scaled and the root is scaled back by the same power of two."""
    choose, abs_, is_equal = node("select"), node("abs"), comparison("EQ")
    there = choose("is_large", 1 / scale, choose("is_small", scale, 1))
    back = choose("is_large", scale, choose("is_small", 1 / scale, 1))
    squares = (multiply(multiply(part, there), multiply(part, there)) for part in "xy")
    is_infinite = node("or")(is_equal(abs_("x"), np.inf), is_equal(abs_("y"), np.inf))
    return choose(is_infinite, np.inf, multiply(sqrt(node("add")(*squares)), back))


@idiom(_scaled_root(2.0**75), _scaled_root(2.0**537))
def modulus(op: Op, x: Array, y: Array) -> Array:
    """How `jax.export` expands a complex `abs`. For small numbers, the slope of those ops underflows to zero."""
    return lax.abs(lax.complex(x, y))
