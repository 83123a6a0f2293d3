"""Functions of floats whose value or derivative in JAX is missing, or wrong somewhere."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hlocall._jax.custom_jvp import custom_jvp
from hlocall._ops.custom_derivatives import with_slopes

_ZETA_TERMS = 12
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # B2, B4, ...


def _power_in_base(result: Array, x: Array, y: Array) -> Array:
    # x^0 is flat at 0 too, where y x^(y-1) would be 0 times infinity.
    return lax.mul(y, power(x, jnp.where(jnp.equal(x, 0) & jnp.equal(y, 0), 0, jnp.subtract(y, 1))))


def _power_in_exponent(result: Array, x: Array, y: Array) -> Array:
    return lax.mul(result, lax.log(jnp.where(jnp.equal(x, 0), 1, x)))


power = with_slopes(lax.pow, _power_in_base, _power_in_exponent)
next_after = with_slopes(lax.nextafter, lambda result, x, toward: jnp.ones_like(result), None)
# The order is an integer, though its type is a float.
polygamma: Callable[..., Array] = with_slopes(lax.polygamma, None, lambda _, order, x: polygamma(jnp.add(order, 1), x))
# JAX 0.10 differentiates it as a real function, which has the wrong sign in the left half plane.
complex_acosh = with_slopes(lax.acosh, lambda _, z: lax.rsqrt(jnp.add(z, 1)) * lax.rsqrt(jnp.subtract(z, 1)))


@custom_jvp
def sigmoids(x: Array) -> tuple[Array, Array]:
    """`sigmoid(x)` and `sigmoid(-x)`. JAX's own slope, `y * (1 - y)`, is 0 as soon as `y` rounds to 1."""
    y = lax.logistic(x)
    # With `abs` this is not the exponential inside `y`, so XLA computes it where it is used, and keeps no array for it.
    return y, jnp.where(x > 0, lax.exp(-lax.abs(x)) * y, 1 - y)


@sigmoids.defjvp
def _sigmoids_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    y, rest = sigmoids(*primals)
    change = tangents[0] * (y * rest)
    return (y, rest), (change, -change)


def logistic(x: Array, accuracy: Any = None) -> Array:
    """In 16 bits JAX's slope is lost at 7 already. In more it is the producer's own, and stays."""
    plain = functools.partial(lax.logistic, accuracy=accuracy)
    return plain(x) if x.dtype.itemsize > 2 else with_slopes(plain, lambda _, x: lax.mul(*sigmoids(x)))(x)


def _zeta_series(x: Array, q: Array) -> Array:
    """The first terms of the sum, and the Euler-Maclaurin formula for the rest."""
    head = sum(lax.pow(jnp.add(q, k), -x) for k in range(_ZETA_TERMS))
    start = jnp.add(q, _ZETA_TERMS)
    tail, factor = start / (x - 1) + 0.5, x / start
    for j, number in enumerate(_BERNOULLI, 1):
        tail += factor * (number / math.factorial(2 * j))
        factor *= (x + (2 * j - 1)) * (x + 2 * j) / (start * start)
    return head + tail * lax.pow(start, -x)


zeta: Callable[..., Array] = with_slopes(
    lax.zeta,
    lambda result, x, q: jax.jvp(lambda x: _zeta_series(x, q), [x], [jnp.ones_like(x)])[1],
    lambda result, x, q: -zeta(jnp.add(x, 1), q) * x,
)


def _divided_on_cpu(a: Array, b: Array) -> Array:
    return lax.div(a, lax.optimization_barrier(b))  # XLA cannot take the reciprocal of a constant that it does not see.


def _divided_elsewhere(a: Array, b: Array) -> Array:
    """A remainder is exact on every device, so it shows where the true quotient is a whole number or a half."""
    quotient = lax.div(a, b)
    is_round = (lax.rem(a + a, b) == 0) & jnp.isfinite(2 * quotient)
    return jnp.where(is_round, jnp.round(2 * quotient) / 2, quotient)


exact_quotient = with_slopes(
    lambda a, b: lax.platform_dependent(a, b, cpu=_divided_on_cpu, default=_divided_elsewhere),
    lambda result, a, b: jnp.ones_like(result) / b,
    lambda result, a, b: -result / b,
)


def complex_sign(z: Array) -> Array:
    is_zero = jnp.equal(z, 0)
    safe = jnp.where(is_zero, 1, z)
    size = lax.abs(safe)
    return jnp.where(is_zero, 0, lax.complex(lax.real(safe) / size, lax.imag(safe) / size))


def asin_acos_kernel(z: Array) -> Array:
    """With `s = asin(z)`, the real part of `cos(s)` and the size of the imaginary part of `s`."""
    one = np.ones((), z.dtype)
    cosine = lax.sqrt(lax.sub(one, z)) * lax.sqrt(lax.add(one, z))
    return lax.complex(lax.real(cosine), lax.abs(lax.imag(lax.asin(z))))
