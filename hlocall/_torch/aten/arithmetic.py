"""Arithmetic, comparisons, logic, and the parts of complex numbers."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from hlocall._torch.aten.arrays import elementwise, elementwise_rules, operands, stop_gradient_where, where
from hlocall._torch.aten.dtypes import (
    BOOL,
    common_type,
    convert,
    is_complex,
    is_floating,
    is_inexact,
    widened,
    working_type,
)
from hlocall._torch.aten.faults import nan_unless
from hlocall._torch.aten.markers import elementary, stop_gradient, with_gradient_of
from hlocall._torch.aten.registry import Out, rule

_LARGEST_UNROLLED_POWER = 8


def _rounded_once(out: Out, *args: Any) -> list[Array]:
    """The operands of one IEEE operation, which needs no wider type unless an operand is broadcast or converted."""
    is_plain = all(isinstance(x, jax.Array) and (x.shape, x.dtype) == (out.shape, out.dtype) for x in args)
    return list(args) if is_plain else operands(out, *args)


def _sum(combine: Callable[[Array, Array], Array], out: Out, a: Any, b: Any, alpha: Any = 1) -> Array:
    if isinstance(alpha, int | float) and alpha == 1:
        return combine(*_rounded_once(out, a, b))
    a, b, alpha = operands(out, a, b, alpha)
    return combine(a, b * alpha)


rule("add")(functools.partial(_sum, jnp.add))
rule("sub")(functools.partial(_sum, lax.sub))
rule("rsub")(lambda out, a, b, alpha: _sum(lax.sub, out, b, a, alpha))
rule("mul")(lambda out, a, b: jnp.multiply(*_rounded_once(out, a, b)))
rule("neg _neg_view")(lambda out, x: lax.neg(x))


@rule("div")
def div(out: Out, a: Any, b: Any, *, rounding_mode: str | None = None) -> Array:
    if rounding_mode is None:
        return lax.div(*operands(out, a, b))
    if rounding_mode == "floor":
        return floor_divide(out, a, b)
    if not is_floating(out):
        return _unless_divided_by_zero(b, lax.div(*operands(out, a, b)))
    return jnp.trunc(convert(stop_gradient(lax.div(*operands(out, a, b))), out.dtype))


def _unless_divided_by_zero(divisor: Any, result: Array) -> Array:
    return nan_unless(divisor != 0, result) if isinstance(divisor, jax.Array) and not is_inexact(result) else result


@rule("floor_divide")
def floor_divide(out: Out, a: Any, b: Any) -> Array:
    """Python's `//`, which takes the remainder away first so that the quotient is nearly whole."""
    divisor, (a, b) = b, map(stop_gradient, operands(out, a, b))
    rest = lax.rem(a, b)
    quotient = lax.div(a - rest, b) - convert((rest != 0) & ((rest < 0) != (b < 0)), a.dtype)
    if not is_floating(out):
        return _unless_divided_by_zero(divisor, quotient)
    return where(b == 0, a / b, where(quotient == 0, 0 * (a / b), jnp.round(quotient)))


@rule("fmod")
def fmod(out: Out, a: Any, b: Any) -> Array:
    return _remainder(out, a, b, False)


@rule("remainder")
def remainder(out: Out, a: Any, b: Any) -> Array:
    return _remainder(out, a, b, True)


def _remainder(out: Out, dividend: Any, divisor: Any, follows_divisor: bool) -> Array:
    """The result has the sign of the divisor, or else of the dividend."""
    a, b = operands(out, *(convert(x, out.dtype) for x in (dividend, divisor)))
    rest = lax.rem(a, b)
    if follows_divisor:
        rest = where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)
    if not is_floating(out):
        return _unless_divided_by_zero(divisor, rest)
    quotient = floor_divide(out, a, b) if follows_divisor else jnp.trunc(stop_gradient(a / b))
    return with_gradient_of(rest, a - quotient * b)


@rule("pow")
def power(out: Out, base: Any, exponent: Any) -> Array:
    x, y = operands(out, base, exponent)
    if isinstance(exponent, int | float):
        if exponent in (0.5, -0.5):
            return elementary("sqrt", x) if exponent > 0 else elementary("rsqrt", x)
        if abs(exponent) <= _LARGEST_UNROLLED_POWER and exponent == int(exponent):
            return x | (exponent == 0) if x.dtype == BOOL else lax.integer_pow(x, int(exponent))
    if is_inexact(out):
        return lax.pow(stop_gradient_where(y == 0, x), stop_gradient_where((x == 0) & (y.real >= 0), y))
    result, square = jnp.ones_like(x), x
    for bit in range(np.iinfo(x.dtype).bits):
        result, square = where((y >> bit) & 1 == 1, result * square, result), square * square
    return where((y < 0) & (jnp.abs(x) != 1), 0, result)


rule("square")(lambda out, x: power(out, x, 2))


@rule("abs")
def absolute(out: Out, x: Array) -> Array:
    """`lax.abs` has the slope 1 at zero, and PyTorch's has 0."""
    if is_complex(x):
        return lax.abs(stop_gradient_where(x == 0, x))
    return with_gradient_of(lax.abs(x), x * sign(x)) if is_floating(x) else jnp.abs(x)


@elementwise("sign sgn")
def sign(x: Array) -> Array:
    """The sign of NaN is 0."""
    if is_complex(x):
        return where(x == 0, 0, x / jnp.abs(where(x == 0, 1, x)))
    return x if x.dtype == BOOL else convert(x > 0, x.dtype) - convert(x < 0, x.dtype)


@elementwise("copysign")
def copysign(a: Array, b: Array) -> Array:
    size = absolute(Out(a.shape, a.dtype), a)
    return where(jnp.signbit(stop_gradient(b)), -size, size)


@elementwise("round")
def round_half_to_even(x: Array, *, decimals: int = 0) -> Array:
    if decimals == 0 or not is_floating(x):
        return jnp.round(x)
    scale = convert(10.0 ** abs(decimals), x.dtype)
    return stop_gradient(jnp.round(x * scale) / scale if decimals > 0 else jnp.round(x / scale) * scale)


@rule("nan_to_num")
def nan_to_num(out: Out, x: Array, nan: float | None, high: float | None, low: float | None) -> Array:
    if is_complex(x):
        return lax.complex(*(nan_to_num(out, part, nan, high, low) for part in (x.real, x.imag)))
    if not is_floating(x):
        return x
    largest = float(jnp.finfo(x.dtype).max)
    y = where(x == np.inf, largest if high is None else high, where(x == -np.inf, -largest if low is None else low, x))
    return where(x != x, nan or 0, y)


@elementwise("lerp")
def lerp(start: Array, end: Array, weight: Array) -> Array:
    """Exact at both ends."""
    return where(jnp.abs(weight) < 0.5, start + weight * (end - start), end - (end - start) * (1 - weight))


elementwise_rules(
    {
        "floor": jnp.floor,
        "ceil": jnp.ceil,
        "trunc": jnp.trunc,
        "frac": lambda x: x - jnp.trunc(x),
        "reciprocal": lambda x: 1 / x,
        "addcmul": lambda x, a, b, value: x + convert(value, x.dtype) * a * b,
        "addcdiv": lambda x, a, b, value: x + convert(value, x.dtype) * a / b,
        "bitwise_not": jnp.invert,
        "bitwise_and __and__": jnp.bitwise_and,
        "bitwise_or __or__": jnp.bitwise_or,
        "bitwise_xor __xor__": jnp.bitwise_xor,
        "bitwise_left_shift __lshift__": jnp.left_shift,
        "bitwise_right_shift __rshift__": jnp.right_shift,
        "gcd": jnp.gcd,
        "lcm": jnp.lcm,
        "logical_not": jnp.logical_not,
        "logical_and": jnp.logical_and,
        "logical_or": jnp.logical_or,
        "logical_xor": jnp.logical_xor,
        "_conj _conj_physical conj_physical": jnp.conj,
    }
)


def _compare(compare: Callable[[Array, Array], Array], out: Out, a: Any, b: Any) -> Array:
    return compare(*operands(out, a, b, dtype=common_type(a, b)))


for _name in "eq ne lt le gt ge".split():
    rule(_name)(functools.partial(_compare, getattr(operator, _name)))
for _name in "isnan isinf isposinf isneginf isfinite signbit".split():
    rule(_name)(functools.partial(lambda test, out, x: test(stop_gradient(x)), getattr(jnp, _name)))


@rule("where.self where.ScalarSelf where.ScalarOther where.Scalar")
def select(out: Out, condition: Array, a: Any, b: Any) -> Array:
    is_broadcast = any(isinstance(x, jax.Array) and x.shape != out.shape for x in (a, b))
    dtype = working_type(out.dtype) if is_broadcast else out.dtype
    return where(convert(condition, BOOL), *operands(out, a, b, dtype=dtype))


rule("masked_fill")(lambda out, x, mask, value: select(out, mask, value, x))


@rule("complex")
def from_parts(out: Out, real: Array, imaginary: Array) -> Array:
    return lax.complex(*operands(out, real, imaginary, dtype=real.dtype))


@rule("polar")
def polar(out: Out, size: Array, angle: Array) -> Array:
    """PyTorch takes the gradient from the result, as if the size were never negative."""
    size, angle = operands(out, size, angle, dtype=size.dtype)
    size = with_gradient_of(size, size * sign(size))
    return lax.complex(size * lax.cos(angle), size * lax.sin(angle))


@rule("angle")
def angle(out: Out, x: Array) -> Array:
    if is_complex(x):
        return atan2(x.imag, x.real)
    x = widened(convert(stop_gradient(x), out.dtype))
    of_negative_zero = torch.tensor(-0.0, device="cpu").angle().item()  # Releases of PyTorch differ.
    return where(x != x, x, convert(jnp.signbit(x) if of_negative_zero else x < 0, x.dtype) * math.pi)


@elementwise("atan2")
def atan2(a: Array, b: Array) -> Array:
    """The slopes at the origin are 0."""
    return lax.atan2(*(stop_gradient_where((a == 0) & (b == 0), x) for x in (a, b)))


rule("view_as_complex view_as_complex_copy")(lambda out, x: lax.complex(x[..., 0], x[..., 1]))
rule("view_as_real view_as_real_copy")(lambda out, x: jnp.stack([x.real, x.imag], -1))
