"""Elementary and special functions."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hlocall._torch.aten.arithmetic import absolute
from hlocall._torch.aten.arrays import elementwise, operands, stop_gradient_where, where
from hlocall._torch.aten.dtypes import convert, is_complex
from hlocall._torch.aten.markers import marker, special_function, stop_gradient, with_gradient_of
from hlocall._torch.aten.registry import Out, rule

for _name in "exp expm1 log log1p sqrt rsqrt sin cos tanh".split():
    elementwise(_name)(getattr(lax, _name))
for _name in "acos acosh asin asinh atan atanh cosh sinh tan erf erfc lgamma".split():
    elementwise(_name)(functools.partial(special_function, _name))
for _names, _function in {
    "exp2": lambda x: lax.pow(jnp.full_like(x, 2), x),  # `lax.exp2` is not exact at integers.
    "log10": lambda x: _exact_at_powers(lax.log(x) / math.log(10), 10, x),
    "log2": lambda x: _exact_at_powers(lax.log(x) / math.log(2), 2, x),
    "sigmoid": lax.logistic,
    "erfinv": functools.partial(special_function, "erf_inv"),
    "special_i1e": functools.partial(special_function, "bessel_i1e"),
    "special_i1 special_modified_bessel_i1": lambda x: special_function("bessel_i1e", x) * _exp_of_size(x),
    "i0 special_modified_bessel_i0": lambda x: _i0e(x) * _exp_of_size(x),
    "special_zeta": functools.partial(special_function, "zeta"),
    "special_ndtri": lambda x: marker("special", x, function="ndtri"),
    "special_log_ndtr": lambda x: marker("special", x, function="log_ndtr"),
    "igamma": lambda a, x: marker("special", a, x, function="gammainc"),
    "igammac": lambda a, x: marker("special", a, x, function="gammaincc"),
    "logaddexp": jnp.logaddexp,
    "logaddexp2": jnp.logaddexp2,
    "ldexp.Tensor": lambda x, exponent: x * lax.pow(jnp.full_like(x, 2), exponent),
}.items():
    elementwise(_names)(_function)


def _exact_at_powers(logarithm: Array, base: int, x: Array) -> Array:
    """Models round logarithms down to choose a bucket, so that of 8 to the base 2 may not be 2.9999998."""
    if is_complex(x):
        return logarithm
    whole = jnp.round(logarithm)
    return with_gradient_of(where(lax.pow(jnp.full_like(x, base), whole) == x, whole, logarithm), logarithm)


def _exp_of_size(x: Array) -> Array:
    return lax.exp(absolute(Out(x.shape, x.dtype), x))


@elementwise("special_i0e")
def _i0e(x: Array) -> Array:
    return marker("special", stop_gradient_where(x == 0, x), function="i0e")


@rule("nextafter")
def nextafter(out: Out, a: Array, b: Array) -> Array:
    a, b = operands(out, a, b, dtype=out.dtype)
    return with_gradient_of(special_function("next_after", stop_gradient(a), stop_gradient(b)), where(a == b, 0, a))


@elementwise("digamma")
def digamma(x: Array) -> Array:
    """The pole at zero has a side."""
    return where(x == 0, -1 / x, special_function("digamma", x))


@rule("polygamma")
def polygamma(out: Out, order: int, x: Array) -> Array:
    orders, x = operands(out, order, x)
    return special_function("polygamma", orders, x) if order else digamma(x)


@elementwise("hypot")
def hypot(a: Array, b: Array) -> Array:
    """Scaled, so that the squares neither overflow nor vanish."""
    scale = stop_gradient(lax.max(lax.abs(a), lax.abs(b)))
    scale = where((scale == 0) | (scale == np.inf), 1, scale)
    return where(jnp.isinf(a) | jnp.isinf(b), np.inf, scale * lax.sqrt((a / scale) ** 2 + (b / scale) ** 2))


def _times_logarithm(logarithm: Any, pole: float, x: Array, y: Array) -> Array:
    """Zero where `x` is. There the slope in `x` is the logarithm, if that is finite."""
    is_dropped = (x == 0) & ((y <= pole) | (y == np.inf))
    return where(is_dropped, 0, x * logarithm(where(is_dropped, 1, y)))


elementwise("xlogy")(functools.partial(_times_logarithm, lax.log, 0))
elementwise("special_xlog1py")(functools.partial(_times_logarithm, lax.log1p, -1))


@elementwise("sinc")
def sinc(x: Array) -> Array:
    """Near zero a series, as the quotient's slopes there are all rounding."""
    angle = math.pi * x
    is_small, square = jnp.abs(angle) < (0.1 if jnp.finfo(x.dtype).bits > 32 else 0.5), angle * angle
    series = 1 - square / 6 * (1 - square / 20 * (1 - square / 42 * (1 - square / 72 * (1 - square / 110))))
    return where(is_small, series, lax.sin(angle) / where(is_small, 1, angle))


@rule("logit")
def logit(out: Out, x: Array, eps: float | None) -> Array:
    (x,) = operands(out, x)
    if eps is not None and eps >= 0:
        low = convert(eps, x.dtype)
        x = where(x < low, low, where(x > 1 - low, 1 - low, x))
    return lax.log(x / (1 - x))
