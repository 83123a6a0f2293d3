"""Elementary and special functions."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hlocall._torch.aten.arrays import elementwise, elementwise_rules, operands, where
from hlocall._torch.aten.dtypes import convert, is_complex, widened
from hlocall._torch.aten.faults import nan_unless
from hlocall._torch.aten.markers import elementary, marker, special_function, stop_gradient, with_gradient_of
from hlocall._torch.aten.registry import Out, rule

_FAR, _FRACTION_TERMS = 5, 20  # From there on, that many terms are exact in float64.

for _name in "exp expm1 log log1p sqrt rsqrt sin cos tanh".split():
    elementwise(_name)(functools.partial(elementary, _name))
for _name in "acos acosh asin asinh atan atanh cosh sinh tan erf erfc".split():
    elementwise(_name)(functools.partial(special_function, _name))
elementwise_rules(
    {
        "exp2": lambda x: lax.pow(jnp.full_like(x, 2), x),  # `lax.exp2` is not exact at integers.
        "log10": lambda x: _exact_at_powers(elementary("log", x) / math.log(10), 10, x),
        "log2": lambda x: _exact_at_powers(elementary("log", x) / math.log(2), 2, x),
        "sigmoid": functools.partial(elementary, "logistic"),
        "erfinv": functools.partial(special_function, "erf_inv"),
        "special_ndtri": lambda x: marker("special", x, function="ndtri"),
        "special_log_ndtr": lambda x: marker("special", x, function="log_ndtr"),
        "igamma": lambda a, x: where((a == 0) & (x > 0), 1, marker("special", a, x, function="gammainc")),
        "igammac": lambda a, x: where((a == 0) & (x > 0), 0, marker("special", a, x, function="gammaincc")),
        "logaddexp2": jnp.logaddexp2,
        "ldexp.Tensor": lambda x, exponent: x * lax.pow(jnp.full_like(x, 2), exponent),
    }
)


@elementwise("logaddexp")
def logaddexp(a: Array, b: Array) -> Array:
    """PyTorch does not wrap the angle of a complex result."""
    if not is_complex(a):
        return jnp.logaddexp(a, b)
    larger, smaller = where(a.real < b.real, b, a), where(a.real < b.real, a, b)
    return larger + elementary("log1p", elementary("exp", smaller - larger))


def _exact_at_powers(logarithm: Array, base: int, x: Array) -> Array:
    """Models round logarithms down to choose a bucket, so that of 8 to the base 2 may not be 2.9999998."""
    if is_complex(x):
        return logarithm
    whole = jnp.round(logarithm)
    return with_gradient_of(where(lax.pow(jnp.full_like(x, base), whole) == x, whole, logarithm), logarithm)


@rule("nextafter")
def nextafter(out: Out, a: Array, b: Array) -> Array:
    a, b = operands(out, a, b, dtype=out.dtype)
    return with_gradient_of(special_function("next_after", stop_gradient(a), stop_gradient(b)), where(a == b, 0, a))


def _reflected(x: Array) -> tuple[Array, Array]:
    """`1 - x` where `x` is negative, and there the angle `pi x` near zero. XLA's series fail for negative arguments."""
    return where(x < 0, 1 - x, x), where(x < 0, math.pi * (x - jnp.round(x)), 1)


@elementwise("lgamma")
def lgamma(x: Array) -> Array:
    positive, angle = _reflected(x)
    value = special_function("lgamma", positive)
    return where(x == -np.inf, np.inf, where(x < 0, lax.log(math.pi / jnp.abs(lax.sin(angle))) - value, value))


@elementwise("digamma")
def digamma(x: Array) -> Array:
    """The pole at zero has a side, and the other poles are NaN."""
    positive, angle = _reflected(x)
    value = special_function("digamma", positive) - where(x < 0, math.pi * lax.cos(angle) / lax.sin(angle), 0)
    return where(x == 0, -1 / x, nan_unless(angle != 0, value))


@elementwise("special_zeta")
def zeta(power: Array, start: Array) -> Array:
    """From a negative start, the sum has the terms from its fraction up, and the negative ones, which are mirrored."""
    is_split = (start < 0) & (start != jnp.floor(start))
    fraction, rest = (where(is_split, x, 0.5) for x in (start - jnp.floor(start), jnp.ceil(start) - start))
    whole = functools.partial(special_function, "zeta", power)
    mirrored = lax.pow(-jnp.ones_like(power), power) * (whole(rest) - whole(where(is_split, 1 - start, 1)))
    value = whole(where(is_split, fraction, start)) + where(is_split, mirrored, 0)
    return where(power < 1, np.nan, where((start <= 0) & ~is_split, np.inf, value))


@rule("polygamma")
def polygamma(out: Out, order: int, x: Array) -> Array:
    power, x = operands(out, order + 1, x)
    return zeta(power, x) * float((-1) ** (order + 1) * math.factorial(order)) if order else digamma(x)


@elementwise("special_erfcx")
def erfcx(x: Array) -> Array:
    """Far out, where `erfc` would vanish, by Laplace's continued fraction."""
    near, far = where(x < _FAR, x, 0), where(x < _FAR, _FAR, x)
    fraction = functools.reduce(lambda tail, k: far + k / 2 / tail, range(_FRACTION_TERMS, 0, -1), far)
    return where(x < _FAR, lax.exp(near * near) * special_function("erfc", near), 1 / math.sqrt(math.pi) / fraction)


@elementwise("hypot")
def hypot(a: Array, b: Array) -> Array:
    """Scaled, so that the squares neither overflow nor vanish."""
    scale = stop_gradient(lax.max(lax.abs(a), lax.abs(b)))
    scale = where((scale == 0) | (scale == np.inf), 1, scale)
    return where(jnp.isinf(a) | jnp.isinf(b), np.inf, scale * lax.sqrt((a / scale) ** 2 + (b / scale) ** 2))


def _times_logarithm(logarithm: Any, pole: float, x: Array, y: Array) -> Array:
    """Zero where `x` is. There the slope in `x` is the logarithm, if that is finite.

    At the pole that slope is infinite, yet PyTorch keeps a zero cotangent zero. So do two huge factors in its place.
    """
    is_dropped = (x == 0) & ((y <= pole) | (y == np.inf))
    is_steep = (x != 0) & jnp.isfinite(x) & (y == pole)
    held, huge = where(is_steep, stop_gradient(x), x), is_steep.astype(x.dtype) * jnp.finfo(x.dtype).max
    product = where(is_dropped, 0, held * logarithm(where(is_dropped, 1, y)))
    return product - where(is_steep, x - held, 0) * huge * huge


elementwise("xlogy")(functools.partial(_times_logarithm, lax.log, 0))
elementwise("special_xlog1py")(functools.partial(_times_logarithm, lax.log1p, -1))


@elementwise("sinc")
def sinc(x: Array) -> Array:
    """Near zero a series, as the quotient's slopes there are all rounding."""
    angle = math.pi * x
    is_small, square = jnp.abs(angle) < (0.1 if jnp.finfo(x.dtype).bits > 32 else 0.5), angle * angle
    series = 1 - square / 6 * (1 - square / 20 * (1 - square / 42 * (1 - square / 72 * (1 - square / 110))))
    return where(is_small, series, elementary("sin", angle) / where(is_small, 1, angle))


elementwise("special_spherical_bessel_j0")(lambda x: stop_gradient(where(jnp.isinf(x), 0, sinc(x / math.pi))))


@rule("logit")
def logit(out: Out, x: Array, eps: float | None) -> Array:
    (x,) = operands(out, x)
    if eps is not None and eps >= 0:
        low = convert(eps, x.dtype)
        x = where(x < low, low, where(x > 1 - low, 1 - low, x))
    return lax.log(x / (1 - x))


@rule("frexp.Tensor")
def frexp(out: list[Out], x: Array) -> tuple[Array, Array]:
    """XLA takes subnormal numbers for zero, so those are scaled up through their bits."""
    x, limits = widened(x), jnp.finfo(widened(x).dtype)
    bits = lax.bitcast_convert_type(lax.abs(fixed := stop_gradient(x)), np.dtype(f"int{limits.bits}"))
    is_subnormal = (bits > 0) & (bits < 2**limits.nmant)
    mantissa, exponent = jnp.frexp(where(is_subnormal, jnp.copysign(convert(bits, x.dtype), fixed), fixed))
    exponent = where(is_subnormal, exponent + (limits.minexp - limits.nmant), exponent)
    return with_gradient_of(mantissa, x * lax.pow(jnp.full_like(x, 2), -convert(exponent, x.dtype))), exponent
