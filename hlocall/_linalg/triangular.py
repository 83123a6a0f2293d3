"""Cholesky and LU factors, and solving with them."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hlocall._ir import Op
from hlocall._linalg import matrices
from hlocall._linalg.matrices import Found, adjoint, diagonal, hermitian, product, routine, triangle
from hlocall._ops.custom_derivatives import differentiate_as, with_derivative_of
from hlocall._ops.elementwise import convert, widened
from hlocall._ops.registry import rule

_TRANSPOSES = {"NO_TRANSPOSE": (False, False), "TRANSPOSE": (True, False), "ADJOINT": (True, True)}
_factor = functools.partial(lax.linalg.cholesky, symmetrize_input=False)


@rule("stablehlo.cholesky", attributes="lower")
def cholesky(op: Op, a: Array) -> Array:
    lower = op.get("lower", False)
    factor = convert(_factor(hermitian(widened(a), lower)), a.dtype)
    return factor if lower else adjoint(factor)


@routine("potrf", "lower")
def potrf(op: Op, a: Array) -> Found:
    """The triangle that it does not read comes back as it was."""
    factor = cholesky(op, a)
    has_failed = jnp.isnan(diagonal(factor)).any(-1)
    found = {"factor": factor + triangle(a, not op["lower"], strictly=True), "failed": has_failed.astype(np.int32)}
    if "info" in op["gives"]:
        found["info"] = _first_indefinite_minor(lax.stop_gradient(hermitian(a, op["lower"])), has_failed)
    return found


def _first_indefinite_minor(a: Array, has_failed: Array) -> Array:
    """The order of the smallest leading minor that is not positive definite, or 0. JAX does not say, so bisect."""
    reach = lax.max(*(lax.broadcasted_iota(np.int32, a.shape, axis) for axis in (a.ndim - 2, a.ndim - 1)))

    def halve(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        good, bad = bounds
        middle = (good + bad) // 2
        minor = jnp.where(reach < middle[..., None, None], a, matrices.identity_like(a))
        fails = jnp.isnan(_factor(minor)).any((-2, -1))
        return jnp.where(fails, good, middle), jnp.where(fails, middle, bad)

    bad = has_failed.astype(np.int32) * a.shape[-1]
    return lax.while_loop(lambda bounds: (bounds[1] - bounds[0] > 1).any(), halve, (jnp.zeros_like(bad), bad))[1]


@rule("stablehlo.triangular_solve", attributes="left_side lower transpose_a unit_diagonal")
def triangular_solve(op: Op, a: Array, b: Array) -> Array:
    transpose_a, conjugate_a = _TRANSPOSES[op["transpose_a"]]
    flags = {name: bool(op[name]) for name in ("left_side", "lower", "unit_diagonal")}
    x = lax.linalg.triangular_solve(widened(a), widened(b), transpose_a=transpose_a, conjugate_a=conjugate_a, **flags)
    return convert(x, b.dtype)


@routine("getrf")
def getrf(op: Op, a: Array) -> Found:
    """LAPACK counts rows from 1, and XLA from 0. `info` is the place of the first pivot that is zero."""
    lu, swaps, order = lax.linalg.lu(a)
    places = lax.broadcasted_iota(np.int32, swaps.shape, swaps.ndim - 1) + 1
    none = swaps.shape[-1] + 1
    info = jnp.min(places, -1, where=diagonal(lu) == 0, initial=none) % none
    return {"lu": lu, "swaps": swaps, "order": order, "pivots": swaps + 1, "permutation": order + 1, "info": info}


@routine("pivots_to_permutation")
def pivots_to_permutation(op: Op, swaps: Array) -> Found:
    """The kernel skips a swap with a row that does not exist."""
    size, rows = op.type.shape[-1], lax.broadcasted_iota(swaps.dtype, swaps.shape, swaps.ndim - 1)
    return {"order": lax.linalg.lu_pivots_to_permutation(jnp.where((swaps >= 0) & (swaps < size), swaps, rows), size)}


@routine("lu_solve")
def lu_solve(op: Op, a: Array, lu: Array, order: Array, b: Array) -> Found:
    """Solve `a[order] x = b`, given `a`'s factors. The derivative reuses them, and does not differentiate them."""
    solve = functools.partial(lax.linalg.triangular_solve, lax.stop_gradient(lu), left_side=True)
    by_lower, by_upper = functools.partial(solve, lower=True, unit_diagonal=True), functools.partial(solve, lower=False)
    x = lax.custom_linear_solve(
        lambda x: jnp.take_along_axis(product(a, x), order[..., None], -2, mode="promise_in_bounds"),
        b,
        lambda _, b: by_upper(by_lower(b)),
        lambda _, b: by_lower(by_upper(b, transpose_a=True), transpose_a=True),
    )
    return {"x": x}


@routine("det")
def det(op: Op, a: Array, value: Array) -> Found:
    """`value` is the determinant times a factor with no slope. Its derivative is by cofactors, as in JAX.

    The factor is 1 in what JAX writes, and is taken to be so where a singular matrix hides it.
    """

    def by_cofactors(a: Array, value: Array) -> Array:
        exact = jnp.linalg.det(a)
        sign, logarithm = jnp.linalg.slogdet(lax.stop_gradient(a))
        factor = value / (sign * jnp.exp(logarithm).astype(sign.dtype))
        is_other = jnp.isfinite(factor) & (factor != 0)
        return with_derivative_of(value, exact * jnp.where(is_other, factor, 1))

    return {"det": differentiate_as(lambda a, value: value, by_cofactors, a, lax.stop_gradient(value))}


@routine("gtsv", "perturb_singular")
def gtsv(op: Op, below: Array, middle: Array, above: Array, b: Array) -> Found:
    # LAPACK never reads the two entries that fall outside the matrix, but other devices' kernels do.
    below, above = below.at[..., :1].set(0), above.at[..., -1:].set(0)
    x = lax.linalg.tridiagonal_solve(below, middle, above, b, perturb_singular=op.get("perturb_singular", False))
    return {"x": x, "info": matrices.failed(lax.collapse(x, x.ndim - 2))}
