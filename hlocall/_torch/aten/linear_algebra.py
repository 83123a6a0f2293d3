"""Solves, factorisations and functions of matrices. Where PyTorch would raise an error, results are not finite."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from hlocall._torch.aten.arrays import (
    broadcast,
    broadcast_shape,
    concatenate,
    full,
    iota,
    narrow,
    stop_gradient_where,
    where,
)
from hlocall._torch.aten.dtypes import INT32, convert, is_complex, widened
from hlocall._torch.aten.kinks import slopes_at
from hlocall._torch.aten.markers import marker, stop_gradient, with_gradient_of
from hlocall._torch.aten.registry import Out, Size, rule

_EXACT_ORDERS = 3  # Of the derivatives of a matrix's square root.


def _adjoint(a: Array) -> Array:
    return jnp.conj(a.mT)


def _product(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def _identity(shape: tuple[Size, ...], dtype: Any) -> Array:
    return convert(iota(shape, -2) == iota(shape, -1), dtype)


def _batched(a: Array, b: Array) -> list[Array]:
    batch = broadcast_shape(a.shape[:-2], b.shape[:-2])
    return [broadcast(x, batch + x.shape[-2:]) for x in (a, b)]


def _from_triangle(a: Array, is_upper: bool) -> Array:
    """The Hermitian matrix that PyTorch reads from one triangle."""
    a = _adjoint(a) if is_upper else a
    offsets = iota(a.shape[-2:], 0) - iota(a.shape[-2:], 1)
    return where(offsets > 0, a, where(offsets == 0, convert(a.real, a.dtype), _adjoint(a)))


def _hermitian(a: Array, is_upper: bool) -> Array:
    """PyTorch's gradient is that of a Hermitian matrix, and not of the triangle."""
    return with_gradient_of(_from_triangle(a, is_upper), (a + _adjoint(a)) / 2)


def _first(is_failure: Array) -> Array:
    """LAPACK's status: the first failure along the last axis, counted from 1, or 0 for none."""
    places = where(is_failure, iota(is_failure.shape, -1) + 1, np.iinfo(INT32).max)
    return where(jnp.any(is_failure, -1), jnp.min(places, -1, initial=np.iinfo(INT32).max), 0)


@rule("linalg_lu_factor_ex")
def lu_factor(out: Any, a: Array, *, pivot: bool = True, check_errors: bool = False) -> Any:
    if not pivot:
        raise NotImplementedError("JAX has no LU factorisation without pivoting")
    factors, pivots, _ = lax.linalg.lu(a)
    return factors, pivots + 1, lambda: _first(jnp.diagonal(factors, 0, -2, -1) == 0)


def _lazy_factors(a: Array) -> list[Any]:
    """The LU factors, the pivots and the status, which few models read."""
    return [
        lambda: lu_factor(None, stop_gradient(a))[0],
        lambda: lu_factor(None, a)[1],
        lambda: lu_factor(None, a)[2](),
    ]


def _permutation(pivots: Array, size: Size, dtype: Any) -> Array:
    order = lax.linalg.lu_pivots_to_permutation(pivots - 1, size)
    return convert(order[..., None, :] == iota([size, 1]), dtype)


@rule("lu_unpack")
def lu_unpack(out: list[Out], factors: Array, pivots: Array, has_data: bool = True, has_pivots: bool = True) -> Any:
    nothing = full([0], 0, factors.dtype)
    permutation = _permutation(pivots, factors.shape[-2], factors.dtype) if has_pivots else nothing
    if not has_data:
        return permutation, nothing, nothing
    rank = out[1].shape[-1]
    lower = jnp.tril(narrow(factors, -1, 0, rank), -1) + _identity(out[1].shape, factors.dtype)
    return permutation, lower, jnp.triu(narrow(factors, -2, 0, rank))


rule("linalg_lu")(lambda out, a, pivot: lu_unpack(out, *lu_factor(out, a, pivot=pivot)[:2]))


@rule("linalg_solve_triangular")
def solve_triangular(
    out: Any, a: Array, b: Array, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Array:
    return lax.linalg.triangular_solve(*_batched(a, b), left_side=left, lower=not upper, unit_diagonal=unitriangular)


@rule("triangular_solve")
def triangular_solve(out: list[Out], b: Array, a: Array, upper: bool, transpose: bool, unitriangular: bool) -> Any:
    solution = solve_triangular(out, a.mT if transpose else a, b, upper=upper != transpose, unitriangular=unitriangular)
    return solution, broadcast(a, out[1].shape)


@rule("linalg_lu_solve")
def lu_solve(out: Out, factors: Array, pivots: Array, b: Array, *, left: bool, adjoint: bool) -> Array:
    if not left:
        return _adjoint(lu_solve(out, factors, pivots, _adjoint(b), left=True, adjoint=not adjoint))
    permutation = _permutation(pivots, factors.shape[-1], b.dtype)
    if adjoint:
        b = solve_triangular(out, _adjoint(factors), b, upper=False)
        return _product(permutation, solve_triangular(out, _adjoint(factors), b, upper=True, unitriangular=True))
    b = solve_triangular(out, factors, _product(permutation.mT, b), upper=False, unitriangular=True)
    return solve_triangular(out, factors, b, upper=True)


def _solve(a: Array, b: Array) -> Array:
    a, b = _batched(a, b)
    return marker("solve", a, b, like=b)


@rule("_linalg_solve_ex")
def solve(out: list[Out], a: Array, b: Array, *, left: bool, check_errors: bool) -> Any:
    if b.ndim == 1 or b.shape == a.shape[:-1]:
        return _solve(a if left else a.mT, b[..., None]), *_lazy_factors(a)
    return _solve(a, b) if left else _solve(a.mT, b.mT).mT, *_lazy_factors(a)


rule("linalg_inv_ex")(lambda out, a, check_errors: (_solve(a, _identity(a.shape, a.dtype)), _lazy_factors(a)[2]))


@rule("_linalg_det")
def det(out: list[Out], a: Array) -> Any:
    """Where a determinant is exactly zero, PyTorch gives it no gradient. Some releases except a 1 x 1 matrix."""
    value = marker("det", a, like=out[0])
    if slopes_at(_diagonal_det, (0,) if a.shape[-1] == 1 else (0, 1), 2)[0] == 0:
        value = stop_gradient_where(value == 0, value)
    return value, *_lazy_factors(a)[:2]


def _diagonal_det(*diagonal: torch.Tensor) -> torch.Tensor:
    return torch.stack(diagonal).diag().det()


@rule("_linalg_slogdet")
def slogdet(out: list[Out], a: Array) -> Any:
    both = marker("slogdet", a, like=Out((2, *a.shape[:-2]), a.dtype))
    return both[0], both[1], *_lazy_factors(a)[:2]


@rule("linalg_cholesky_ex")
def cholesky(out: Any, a: Array, *, upper: bool, check_errors: bool = False) -> Any:
    given, a = a, _hermitian(a, upper)
    factor = lax.linalg.cholesky(a, symmetrize_input=False)
    if is_complex(a):  # PyTorch's gradient also has a part for changes that would make the diagonal complex.
        inverse = solve_triangular(out, stop_gradient(factor), _identity(a.shape, a.dtype), upper=False)
        turns = jnp.diagonal(_product(_product(inverse, given), _adjoint(inverse)), 0, -2, -1).imag
        factor = with_gradient_of(factor, factor + stop_gradient(factor) * (0.5j * turns[..., None, :]))
    return _adjoint(factor) if upper else factor, lambda: _first_bad_minor(stop_gradient(a))


rule("cholesky")(lambda out, a, upper: cholesky(out, a, upper=upper)[0])


def _first_bad_minor(a: Array) -> Array:
    """The order of the first leading minor that is not positive definite, from the pivots of an elimination."""

    def eliminate(a: Array, step: Array) -> tuple[Array, Array]:
        column = lax.dynamic_index_in_dim(a, step, -1)
        pivot = lax.dynamic_index_in_dim(column, step, -2)
        return a - column * _adjoint(column) / pivot, pivot[..., 0, 0].real

    if a.size == 0:
        return full(a.shape[:-2], 0, INT32)
    return _first(~(jnp.moveaxis(lax.scan(eliminate, a, iota(a.shape[-1:]))[1], 0, -1) > 0))


@rule("cholesky_solve")
def cholesky_solve(out: Out, b: Array, factor: Array, upper: bool, op: Any = torch.cholesky_solve) -> Array:
    factor = _adjoint(factor) if upper else factor
    if _moves_unread_triangle(op):
        factor = with_gradient_of(jnp.tril(factor), factor)
        return _solve(_product(factor, _adjoint(factor)), b)
    return solve_triangular(out, _adjoint(factor), solve_triangular(out, factor, b, upper=False), upper=True)


@rule("cholesky_inverse")
def cholesky_inverse(out: Out, factor: Array, upper: bool) -> Array:
    return cholesky_solve(out, _identity(factor.shape, factor.dtype), factor, upper, torch.cholesky_inverse)


@functools.cache
def _moves_unread_triangle(op: Any) -> bool:
    """Whether the installed PyTorch gives a gradient to the triangle of the factor that the op does not read."""

    def of_corner(corner: torch.Tensor) -> torch.Tensor:
        factor = torch.eye(2, device=corner.device)
        factor[0, 1] = corner
        return (op(factor) if op is torch.cholesky_inverse else op(corner.new_ones(2, 1), factor)).sum()

    return slopes_at(of_corner, (0,)) != [0]


@rule("linalg_qr")
def qr(out: list[Out], a: Array, mode: str) -> Any:
    q, r = lax.linalg.qr(a, full_matrices=mode == "complete")
    return full([0], 0, a.dtype) if mode == "r" else q, r


@rule("geqrf")
def reflectors(out: list[Out], a: Array) -> Any:
    vectors, scales = jnp.linalg.qr(a, "raw")
    return vectors.mT, scales


def _reflected(vectors: Array, scales: Array, x: Array) -> Array:
    """`x`, multiplied from the left by the product of Householder reflections."""
    vectors = narrow(vectors, -1, 0, scales.shape[-1])
    vectors = jnp.tril(vectors, -1) + _identity(vectors.shape, vectors.dtype)

    def reflect(x: Array, reflection: tuple[Array, Array]) -> tuple[Array, None]:
        vector, scale = reflection[0][..., None], reflection[1][..., None, None]
        return x - scale * vector * _product(_adjoint(vector), x), None

    return lax.scan(reflect, x, (jnp.moveaxis(vectors, -1, 0), jnp.moveaxis(scales, -1, 0)), reverse=True)[0]


rule("linalg_householder_product")(lambda out, a, scales: _reflected(a, scales, _identity(a.shape, a.dtype)))


@rule("ormqr")
def multiply_by_reflections(out: Out, vectors: Array, scales: Array, x: Array, left: bool, transpose: bool) -> Array:
    q = _reflected(vectors, scales, _identity((*vectors.shape[:-1], vectors.shape[-2]), x.dtype))
    q = _adjoint(q) if transpose else q
    return _product(q, x) if left else _product(x, q)


@rule("_linalg_eigh")
def eigh(out: list[Out], a: Array, triangle: str, has_vectors: bool) -> Any:
    vectors, values = lax.linalg.eigh(_hermitian(a, triangle.upper() == "U"), symmetrize_input=False)
    return values, vectors if has_vectors else full([0], 0, a.dtype)


rule("linalg_eig")(lambda out, a: jnp.linalg.eig(a))
rule("linalg_eigvals _linalg_eigvals")(lambda out, a: jnp.linalg.eigvals(a))


@rule("_linalg_svd")
def svd(out: list[Out], a: Array, is_full: bool, has_vectors: bool, *, driver: Any) -> Any:
    """The vectors that only a full decomposition has get no gradient, as in PyTorch."""
    if not has_vectors:
        return full([0], 0, a.dtype), jnp.linalg.svdvals(a), full([0], 0, a.dtype)
    u, values, vh = jnp.linalg.svd(a, full_matrices=False)
    if is_full and a.shape[-2] != a.shape[-1]:
        rank, (whole_u, _, whole_vh) = values.shape[-1], jnp.linalg.svd(stop_gradient(a))
        u = concatenate([u, narrow(whole_u, -1, rank, a.shape[-2] - rank)], -1)
        vh = concatenate([vh, narrow(whole_vh, -2, rank, a.shape[-1] - rank)], -2)
    return u, values, vh


@rule("linalg_pinv.atol_rtol_tensor linalg_pinv.atol_rtol_float")
def pseudoinverse(out: Out, a: Array, *, atol: Any, rtol: Any, hermitian: bool) -> Array:
    """Singular values below either tolerance count as zero."""
    if hermitian:
        read = with_gradient_of(_from_triangle(a, False), a)
        inverse = pseudoinverse(out, read, atol=atol, rtol=rtol, hermitian=False)
        # PyTorch's gradient holds the matrix as it was given. These terms vanish if that is Hermitian.
        p, unread = stop_gradient(inverse), stop_gradient(a - read)
        terms = [p, _adjoint(p), _adjoint(a), unread, p], [p, unread, _adjoint(a), _adjoint(p), p]
        return with_gradient_of(inverse, inverse - sum(functools.reduce(_product, term) for term in terms))
    dtype = a.real.dtype
    default = jnp.finfo(dtype).eps * jnp.maximum(*(convert(size, dtype) for size in a.shape[-2:]))
    if atol is None:
        rtol = default if rtol is None else convert(rtol, dtype)
    else:
        atol, largest = convert(atol, dtype), jnp.max(jnp.linalg.svdvals(stop_gradient(a)), -1, initial=0)
        rtol = where(atol > 0, 0, default) if rtol is None else convert(rtol, dtype)
        rtol = jnp.maximum(rtol, atol / where(largest == 0, 1, largest))
    return marker("pinv", a, stop_gradient(broadcast(rtol, a.shape[:-2])), like=out)


rule("linalg_matrix_exp")(lambda out, a: marker("expm", widened(a)))


def _square_root(a: Array, vectors: Array, roots: Array) -> Array:
    """Of a Hermitian matrix, from its eigenvectors and the roots of its eigenvalues, which have no gradient.

    Their derivatives are not finite where eigenvalues repeat. So the root gets the derivatives of Newton's steps from
    itself, with a fixed Jacobian. Each step makes one more order exact.
    """
    value = root = _product(vectors * roots[..., None, :], _adjoint(vectors))
    for _ in range(_EXACT_ORDERS):
        rest = _product(_product(_adjoint(vectors), a - _product(root, root)), vectors)
        step = _product(_product(vectors, rest / (roots[..., None] + roots[..., None, :])), _adjoint(vectors))
        root = with_gradient_of(value, root + step)
    return root


@rule("linalg_matrix_sqrth")
def hermitian_square_root(out: Out, a: Array) -> Array:
    """An eigenvalue that is negative only by rounding counts as zero."""
    vectors, values = lax.linalg.eigh(stop_gradient(a := _hermitian(a, False)), symmetrize_input=False)
    largest = jnp.max(jnp.abs(values), -1, keepdims=True, initial=0)
    noise = largest * jnp.finfo(values.dtype).eps * convert(values.shape[-1], values.dtype)
    return _square_root(a, vectors, lax.sqrt(where((values < 0) & (values >= -noise), 0, values)))


@rule("linalg_polar")
def polar(out: list[Out], a: Array) -> tuple[Array, Array]:
    u, values, vh = jnp.linalg.svd(stop_gradient(a), full_matrices=False)
    root = _square_root(_product(_adjoint(a), a), _adjoint(vh), values)
    return with_gradient_of(_product(u, vh), _solve(root.mT, a.mT).mT), root
