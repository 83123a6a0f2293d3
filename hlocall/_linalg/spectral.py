"""Eigenvalues, singular values, and the reductions that lead to them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hlocall._ir import Block, Op, Trait
from hlocall._jax import compat
from hlocall._jax.custom_jvp import custom_jvp
from hlocall._jax.sealed_jaxpr import tracing
from hlocall._linalg.matrices import Found, adjoint, diagonal, failed, hermitian, product, routine
from hlocall._ops import evaluate, rule
from hlocall._ops.custom_derivatives import differentiate_as, undifferentiable, with_derivative_of

_SORTING = {
    f"stablehlo.{name}" for name in "abs complex convert gather imag multiply negate real select sign sort".split()
}


@routine("syevd", "lower")
def syevd(op: Op, a: Array) -> Found:
    v, w = lax.linalg.eigh(hermitian(a, op["lower"]), lower=op["lower"], symmetrize_input=False)
    return {"v": v, "w": w, "info": failed(w)}


@routine("gesvd", "is_thin")
def gesvd(op: Op, a: Array) -> Found:
    """If `is_thin`, nothing reads the vectors that have no singular value. They alone have no derivative."""
    shapes = {name: r.shape for name, r in zip(op["gives"], op.results, strict=True) if name in ("u", "v", "vt")}
    if not shapes:
        s = lax.linalg.svd(a, full_matrices=False, compute_uv=False)
        return {"s": s, "info": failed(s)}
    rank = min(a.shape[-2:])
    if op.get("is_thin") or all(min(shape[-2:]) == rank for shape in shapes.values()):
        u, s, vt = lax.linalg.svd(a, full_matrices=False)
    else:
        u, s, vt = undifferentiable(op.origin, functools.partial(lax.linalg.svd, full_matrices=True), a)
    found = {"u": u, "v": adjoint(vt), "vt": vt, "s": s, "info": failed(s)}
    for name, shape in shapes.items():
        found[name] = jnp.pad(found[name], [(0, new - old) for new, old in zip(shape, found[name].shape, strict=True)])
    return found


@custom_jvp
def _pseudoinverse(a: Array, p: Array) -> Array:
    """Gives `p`, the pseudoinverse of `a`, a derivative. Singular vectors have none where singular values repeat."""
    return p


@_pseudoinverse.defjvp
def _pseudoinverse_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """For a change that keeps the rank."""
    a, da, p = primals[0], tangents[0], _pseudoinverse(*primals)
    left, right = product(p, adjoint(product(da, p))), product(adjoint(product(p, da)), p)
    outside = left - product(product(left, a), p) + right - product(p, product(a, right))
    return p, outside - product(product(p, da), p)


@rule("@hlocall.pinv")
def marked_pinv(op: Op, a: Array, relative_tolerance: Array) -> Array:
    """`jnp.linalg.pinv` on JAX 0.10 cannot be differentiated with a traced tolerance."""
    if not a.size:
        return a.mT
    u, s, vt = jnp.linalg.svd(lax.stop_gradient(a), full_matrices=False)
    s = jnp.where(s <= relative_tolerance[..., None] * s[..., :1], np.inf, s)
    return _pseudoinverse(jnp.asarray(a), product(adjoint(vt) / s[..., None, :].astype(a.dtype), adjoint(u)))


def gives_svd(sorting: Block) -> bool:
    """Whether a block from eigenvectors and eigenvalues gives the transposed factors of an SVD, last to first.

    It may only move, sort and change the signs of elements, so one trial with distinct values of both signs shows that.
    """
    v, w = (x.type for x in sorting.args)
    arithmetic = {op.name for op in sorting.walk() if op.results[0].is_floating and not op.has(Trait.MOVES_ELEMENTS)}
    if not _SORTING.issuperset(arithmetic) or [x.type for x in sorting.results] != [v, w, v]:
        return False
    rng = np.random.default_rng(0)
    real, imaginary = rng.standard_normal((2, *v.shape))
    vectors = np.linalg.qr(real + 1j * imaginary if v.kind == "c" else real)[0]
    values = np.broadcast_to(np.arange(w.shape[-1]) - 0.3 * w.shape[-1] + 0.01, w.shape)
    with tracing(True), compat.eval_context(), jax.default_device("cpu"):
        trial = jax.jit(functools.partial(evaluate, sorting))([vectors.astype(v.dtype), values.astype(w.dtype)])
    left, s, right = map(np.asarray, trial)
    matrix = (vectors * values[..., None, :]) @ vectors.conj().mT
    is_close = functools.partial(np.allclose, rtol=0, atol=1e-4 * w.shape[-1])
    return (
        is_close(s, -np.sort(-abs(values)))
        and is_close(right.conj().mT @ right, np.eye(w.shape[-1]))
        and is_close((right.mT * s[..., None, :]) @ left.mT, matrix)
    )


@routine("pinv", "lower")
def pinv(op: Op, conjugate: Array, p: Array, s: Array, is_kept: Array) -> Found:
    """The formula is exact only if the singular values that were dropped are zero but for rounding.

    For a matrix that lost larger ones, `p` is a truncated SVD, and has the derivative of its factors. With `lower`,
    the matrix is Hermitian, and is read from one triangle.
    """
    conjugate = hermitian(conjugate, op["lower"]) if "lower" in op.attributes else conjugate

    def derivative(a: Array, p: Array, s: Array, is_kept: Array) -> Array:
        rounding = 10 * max(a.shape[-2:]) * jnp.finfo(s.dtype).eps * s[..., :1]  # As in `jnp.linalg.pinv`.
        is_exact = (is_kept | (s <= 1.01 * rounding)).all(-1)[..., None, None]
        u, s, vt = lax.linalg.svd(jnp.where(is_exact, lax.stop_gradient(a), a), full_matrices=False)
        inverses = jnp.where(is_kept, 1 / jnp.where(is_kept, s, 1), 0).astype(a.dtype)
        truncated = product(adjoint(vt), adjoint(u) * inverses[..., None])
        return jnp.where(is_exact, _pseudoinverse(a, p), with_derivative_of(p, truncated))

    operands = jnp.conj(conjugate), *lax.stop_gradient((p, s)), is_kept
    return {"p": differentiate_as(lambda a, p, *_: p, derivative, *operands)}


def _eigenvalues(w: Array) -> Found:
    return {"w": w, "wr": jnp.real(w), "wi": jnp.imag(w), "info": failed(w)}


@routine("geev")
def geev(op: Op, a: Array) -> Found:
    sides = [side for side in ("vl", "vr") if {side, f"{side}_packed"} & set(op["gives"])]
    eig = functools.partial(
        lax.linalg.eig, compute_left_eigenvectors="vl" in sides, compute_right_eigenvectors="vr" in sides
    )
    w, *vectors = undifferentiable(op.origin, eig, a) if sides else eig(a)
    found = _eigenvalues(w)
    for side, v in zip(sides, vectors, strict=True):
        # For a real matrix, cuSOLVER puts a conjugate pair's real and imaginary parts in two real columns.
        packed = v if jnp.iscomplexobj(a) else jnp.where(jnp.imag(w)[..., None, :] < 0, -jnp.imag(v), jnp.real(v))
        found |= {side: v, f"{side}_packed": packed}
    return found


@routine("gees")
def gees(op: Op, a: Array) -> Found:
    t, z = undifferentiable(op.origin, lax.linalg.schur, a)
    w = diagonal(t)
    if not jnp.iscomplexobj(a):
        # A conjugate pair is a 2x2 block whose diagonal entries are equal. Elsewhere the subdiagonal is zero.
        spread = jnp.sqrt(jnp.abs(diagonal(t[..., 1:, :-1]))) * jnp.sqrt(jnp.abs(diagonal(t[..., :-1, 1:])))
        zero = jnp.zeros_like(w[..., :1])
        w = lax.complex(w, jnp.concatenate([spread, zero], -1) - jnp.concatenate([zero, spread], -1))
    return {"t": t, "z": z, **_eigenvalues(w)}


@routine("gehrd", "low high")
def gehrd(op: Op, a: Array) -> Found:
    if (op["low"], op["high"]) != (1, a.shape[-1]):
        raise NotImplementedError("it reduces only a part of its matrix.")
    return dict(zip(("packed", "tau"), undifferentiable(op.origin, lax.linalg.hessenberg, a), strict=True))


@routine("sytrd", "lower")
def sytrd(op: Op, a: Array) -> Found:
    results = undifferentiable(op.origin, functools.partial(lax.linalg.tridiagonal, lower=op["lower"]), a)
    return dict(zip(("packed", "d", "e", "tau"), results, strict=True))
