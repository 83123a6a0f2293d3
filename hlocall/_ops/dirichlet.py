"""How a draw from a Beta or Dirichlet distribution moves with its concentration, at a fixed quantile."""

import jax
import jax.numpy as jnp
from jax import Array, lax

_TERMS = 256  # The fraction needs about the root of the larger concentration.


def dirichlet_slope(x: Array, alpha: Array, total: Array) -> Array:
    """PyTorch's `_dirichlet_grad`: `-(d cdf / d alpha) / pdf / (1 - x)` of Beta(alpha, total - alpha) at `x`.

    With `f` as below, `cdf / pdf = x (1 - x) f(x, alpha, beta) / alpha`. Past the mode `f` converges slowly, so there
    the upper tail is taken instead.
    """
    beta = total - alpha
    is_upper = x > (alpha + 1) / (total + 2)

    def fraction(alpha: Array) -> Array:
        a, b = jnp.where(is_upper, beta, alpha), jnp.where(is_upper, alpha, beta)
        return _continued_fraction(jnp.where(is_upper, 1 - x, x), a, b) / a

    value, slope = jax.jvp(fraction, [alpha], [jnp.ones_like(alpha)])
    change = x * (slope + value * (lax.log(x) + lax.digamma(total) - lax.digamma(alpha)))
    return jnp.where(is_upper, change, -change)


def _continued_fraction(x: Array, a: Array, b: Array) -> Array:
    """That of the incomplete beta function (DLMF 8.17.22), evaluated from its far end."""

    def add_two_terms(tail: Array, m: Array) -> tuple[Array, None]:
        even = (m + 1) * (b - m - 1) * x / ((a + 2 * m + 1) * (a + 2 * m + 2))
        odd = -(a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1))
        return 1 + odd / (1 + even / tail), None

    return 1 / lax.scan(add_two_terms, jnp.ones_like(x), lax.iota(x.dtype, _TERMS), reverse=True)[0]
