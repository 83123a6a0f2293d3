"""Bessel functions of the orders 0 and 1.

JAX has only the modified ones of the first kind. The others come from one integral (DLMF 10.32.8 after a substitution):

    exp(z) K_n(z) = sqrt(pi / 2z) / gamma(n + 1/2) * integral of exp(-t) (t (1 + t / 2z)) ** (n - 1/2) over t > 0

In `log(t)` the trapezoidal rule converges geometrically. `J_n + i Y_n` at `x` is a multiple of `K_n` at `-i x`.
"""

import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from hlocall._torch.aten.arithmetic import absolute
from hlocall._torch.aten.arrays import operands, total, where
from hlocall._torch.aten.markers import elementary, marker, special_function, stop_gradient
from hlocall._torch.aten.registry import Out, rule

_STEP, _SERIES_TERMS = 0.25, 10
_LOWEST_NODE = {32: -60, 64: -120}  # Of `log(t)`, by the bits of a float.


def _scaled_k(order: int, z: Array) -> Array:
    nodes = np.exp(np.arange(_LOWEST_NODE[jnp.finfo(z.dtype).bits], 4, _STEP))
    weights = _STEP * np.exp(-nodes) * nodes ** (order + 0.5) * math.sqrt(math.pi / 2) / math.gamma(order + 0.5)
    root = elementary("sqrt", z[..., None] + (nodes / 2).astype(z.dtype))
    if not order:
        return total(weights.astype(z.dtype) / root, [-1])
    return where(z == np.inf, 0, total(root * weights.astype(z.dtype), [-1]) / z)


def _hankel(order: int, x: Array) -> Array:
    z = lax.complex(jnp.zeros_like(x), -x)
    return 2 / math.pi * (-1j) ** (order + 1) * elementary("exp", -z) * _scaled_k(order, z)


def _j(order: int, x: Array) -> Array:
    """Near zero a series, as the integral is then nearly all imaginary."""
    is_small = jnp.abs(x) < 1
    small, large = where(is_small, x, 0), where(is_small, 1, x)
    terms = range(_SERIES_TERMS, 0, -1)
    series = functools.reduce(lambda tail, k: 1 - small**2 / (4 * k * (k + order)) * tail, terms, jnp.ones_like(x))
    return where(
        is_small, series * (small / 2) ** order, _hankel(order, jnp.abs(large)).real * jnp.sign(large) ** order
    )


def _with_pole(value: float, function: Callable[[Array], Array], x: Array) -> Array:
    """For a function that is infinite at zero, and not real below it."""
    return where(x == 0, value, where(x < 0, np.nan, function(x)))


def _scaled_i(order: int, x: Array) -> Array:
    return special_function("bessel_i1e", x) if order else marker("special", x, function="i0e")


def _i(order: int, x: Array) -> Array:
    return _scaled_i(order, x) * lax.exp(absolute(Out(x.shape, x.dtype), x))


@functools.cache
def _has_gradient(name: str) -> bool:
    """Some of these have one only in newer releases of PyTorch."""
    with torch.inference_mode(False), torch.enable_grad():
        return getattr(torch.ops.aten, name)(torch.ones((), device="cpu", requires_grad=True)).requires_grad


def _apply(name: str, function: Callable[[int, Array], Array], order: int, out: Out, x: Array) -> Array:
    return function(order, *operands(out, x if _has_gradient(name) else stop_gradient(x)))


for _names, _function in {
    "special_bessel_j{}": _j,
    "special_bessel_y{}": lambda n, x: _with_pole(-np.inf, lambda x: _hankel(n, x).imag, x),
    "special_modified_bessel_k{}": lambda n, x: _with_pole(np.inf, lambda x: _scaled_k(n, x) * lax.exp(-x), x),
    "special_scaled_modified_bessel_k{}": lambda n, x: _with_pole(np.inf, lambda x: _scaled_k(n, x), x),
    "special_modified_bessel_i{}": _i,
    "special_i{}": _i,
    "special_i{}e": _scaled_i,
}.items():
    for _order in 0, 1:
        _name = "i0" if _names.format(_order) == "special_i0" else _names.format(_order)
        rule(_name)(functools.partial(_apply, _name, _function, _order))
