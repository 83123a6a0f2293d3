"""QR factors in LAPACK's packed form, which JAX computes but does not differentiate.

`packed` has R on and above its diagonal. Below it is V, whose own diagonal is 1, and Q is the product over the columns
`v` of V of the reflectors `I - tau v v^H`.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from hlocall._ir import Op
from hlocall._jax.custom_jvp import custom_jvp
from hlocall._linalg.matrices import Found, adjoint, diagonal, identity_like, product, routine, transposed
from hlocall._ops.custom_derivatives import differentiate_as


def _vectors(packed: Array, tau: Array) -> Array:
    columns = packed[..., : tau.shape[-1]]
    return jnp.tril(columns, -1) + identity_like(columns)


def _resized(a: Array, rows: int, columns: int) -> Array:
    """Cut off, or padded with zeros."""
    widths = [(0, new - old, 0) for new, old in zip((*a.shape[:-2], rows, columns), a.shape, strict=True)]
    return lax.pad(a, jnp.zeros((), a.dtype), widths)


@functools.partial(custom_jvp, nondiff_argnums=(0,))
def _factors(width: int, a: Array) -> tuple[Array, Array, Array]:
    """The packed factors, tau, and `width` columns of Q."""
    turned, tau = jnp.linalg.qr(a, mode="raw")
    packed = transposed(turned)
    return packed, tau, lax.linalg.householder_product(_resized(packed, a.shape[-2], width), tau)


@_factors.defjvp
def _factors_jvp(width: int, primals: tuple[Array], tangents: tuple[Array]) -> Any:
    """Q and R move as they do in JAX. V follows, since `Q - I = V U` is an LU decomposition with `-tau` for pivots."""
    packed, tau, q = _factors(width, *primals)
    rank = tau.shape[-1]
    dq, dr = jax.jvp(functools.partial(lax.linalg.qr, full_matrices=width > rank), primals, tangents)[1]
    v = _vectors(packed, tau)
    by_top = functools.partial(
        lax.linalg.triangular_solve, v[..., :rank, :], left_side=True, lower=True, unit_diagonal=True
    )
    corner = q[..., :rank, :rank]
    # A reflector that is the identity, as the last of a real square matrix always is, has no pivot and stays so.
    is_idle = (tau == 0).astype(tau.dtype)
    u = by_top(corner - identity_like(corner)) + identity_like(corner) * is_idle[..., None]
    y = lax.linalg.triangular_solve(u, dq[..., :rank], left_side=False, lower=False)
    z = jnp.triu(by_top(y[..., :rank, :]))
    dv = jnp.tril(y - product(v, z), -1)
    dpacked = _resized(dv, *packed.shape[-2:]) + _resized(jnp.triu(dr), *packed.shape[-2:])
    return (packed, tau, q), (dpacked, diagonal(z) * tau, dq[..., :width])


@routine("geqrf")
def geqrf(op: Op, a: Array) -> Found:
    shapes = {name: result.shape for name, result in zip(op["gives"], op.results, strict=True)}
    rank = min(a.shape[-2:])
    packed, tau, q = _factors(max(rank, shapes.get("q", [0])[-1]), a)
    return {"packed": packed, "tau": tau, "q": q, "r": jnp.triu(packed[..., : shapes.get("r", a.shape)[-2], :])}


@routine("pivot_columns")
def pivot_columns(op: Op, a: Array) -> Found:
    """The columns in the order in which QR with pivoting takes them."""
    order = lax.linalg.qr(lax.stop_gradient(a), pivoting=True, full_matrices=False)[2]
    return {"a": jnp.take_along_axis(a, order[..., None, :], -1, mode="promise_in_bounds"), "pivots": order + 1}


def _reflected(packed: Array, tau: Array, c: Array, is_adjoint: bool = False) -> Array:
    """`Q c` or `Q^H c`. All of Q is `I - V T V^H`, where T solves `(I + tau * triu(V^H V, 1)) T = diag(tau)`."""
    v, scales = _vectors(packed, tau), tau[..., None]
    overlaps = scales * product(adjoint(v), v)
    t = lax.linalg.triangular_solve(overlaps, scales * identity_like(overlaps), left_side=True, unit_diagonal=True)
    return c - product(v, product(adjoint(t) if is_adjoint else t, product(adjoint(v), c)))


@routine("orgqr")
def orgqr(op: Op, packed: Array, tau: Array) -> Found:
    def substitute(packed: Array, tau: Array) -> Array:
        return _reflected(packed, tau, identity_like(packed))

    return {"q": differentiate_as(lax.linalg.householder_product, substitute, packed, tau)}


@routine("ormqr", "left transpose")
def ormqr(op: Op, packed: Array, tau: Array, c: Array) -> Found:
    if op["left"]:
        return {"c": _reflected(packed, tau, c, op["transpose"])}
    return {"c": adjoint(_reflected(packed, tau, adjoint(c), not op["transpose"]))}
