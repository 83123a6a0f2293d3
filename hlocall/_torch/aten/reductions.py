"""Sums, extrema, moments and norms over axes, and their running forms."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hlocall._torch.aten.arithmetic import absolute
from hlocall._torch.aten.arrays import axes_of, flatten, iota, total, where
from hlocall._torch.aten.dtypes import BOOL, INT32, convert, is_complex, is_floating, widened
from hlocall._torch.aten.markers import elementary, marker, stop_gradient, with_gradient_of
from hlocall._torch.aten.places import take, take_along
from hlocall._torch.aten.registry import Out, rule
from hlocall._torch.aten.sizes import static


def _terms(out: Out, x: Array) -> Array:
    """PyTorch converts to the type of the result before it reduces."""
    return widened(convert(x, out.dtype))


def _count(x: Array, axes: tuple[int, ...]) -> Array:
    return convert(math.prod(x.shape[axis] for axis in axes), x.real.dtype)


def mean_over(x: Array, axes: tuple[int, ...]) -> Array:
    return total(x, axes, True) / _count(x, axes)


@rule("sum")
def sum_(out: Out, x: Array, dims: Any = None, keepdim: bool = False) -> Array:
    if out.dtype == BOOL:
        return jnp.any(convert(x, BOOL), axes_of(x, dims))
    if x.dtype == BOOL and out.dtype == np.int64:  # A count, for which 32 bits are enough.
        return total(convert(x, INT32), axes_of(x, dims))
    return total(_terms(out, x), axes_of(x, dims))


rule("nansum")(lambda out, x, dims, keepdim: sum_(out, where(x != x, 0, x), dims))
rule("count_nonzero")(lambda out, x, dims: sum_(out, x != 0, dims))
rule("mean")(lambda out, x, dims=None, keepdim=False: mean_over(_terms(out, x), axes_of(x, dims)))


@rule("prod")
def product(out: Out, x: Array, dim: int | None = None, keepdim: bool = False) -> Array:
    return jnp.prod(x := _terms(out, x), axes_of(x, dim), x.dtype)


def _logical(reduce: Callable[..., Array], out: Out, x: Array, dims: Any = None, keepdim: bool = False) -> Array:
    """Here an empty list stands for no axis."""
    return reduce(convert(x, BOOL), () if dims == [] else axes_of(x, dims))


rule("any _is_any_true")(functools.partial(_logical, jnp.any))
rule("all _is_all_true")(functools.partial(_logical, jnp.all))


def _extremum(is_max: bool, out: Out, x: Array, dims: Any = None, keepdim: bool = False) -> Array:
    """Ties share the gradient, so they are counted in the working type."""
    x = widened(x)
    if x.dtype == BOOL:
        return (jnp.any if is_max else jnp.all)(x, axes_of(x, dims))
    return (lax.reduce_max if is_max else lax.reduce_min)(x, axes_of(x, dims))


def _position(is_max: bool, out: Any, x: Array, dim: int | None, keepdim: bool = False) -> Array:
    """The first of equal elements, and of NaNs."""
    x, axis = (flatten(x), 0) if dim is None or not x.ndim else (x, dim % x.ndim)
    x = convert(x, np.uint8) if x.dtype == BOOL else stop_gradient(x)
    return lax.expand_dims((lax.argmax if is_max else lax.argmin)(x, axis, INT32), [axis])


def _extremum_and_position(is_max: bool, out: list[Out], x: Array, dim: int, keepdim: bool) -> tuple[Array, Array]:
    """The whole gradient goes to that position."""
    position = _position(is_max, out, x, dim)
    return take_along(jnp.atleast_1d(x), dim, position), position


def _running_extremum(is_max: bool, out: list[Out], x: Array, dim: int) -> tuple[Array, Array]:
    """The latest of equal elements, and of NaNs."""
    x = jnp.atleast_1d(x)
    key = convert(x, np.uint8) if x.dtype == BOOL else stop_gradient(x)
    key = key if is_max else -key if is_floating(x) else ~key
    position = cumulative("max", where((key == cumulative("max", key, dim)) | (x != x), iota(x.shape, dim), 0), dim)
    return take_along(x, dim, position), position


for _name, _is_max in ("max", True), ("min", False):
    rule(f"a{_name} {_name}.default")(functools.partial(_extremum, _is_max))
    rule(f"arg{_name}")(functools.partial(_position, _is_max))
    rule(f"{_name}.dim")(functools.partial(_extremum_and_position, _is_max))
    rule(f"cum{_name}.default")(functools.partial(_running_extremum, _is_max))


@rule("logsumexp")
def logsumexp(out: Out, x: Array, dims: Any, keepdim: bool) -> Array:
    x, axes = _terms(out, x), axes_of(x, dims)
    shift = jnp.max(x.real, axes, keepdims=True, initial=-np.inf)
    shift = convert(stop_gradient(where(jnp.isinf(shift), 0, shift)), x.dtype)
    return elementary("log", total(elementary("exp", x - shift), axes, True)) + shift


def cumulative(combiner: str, x: Array, axis: int) -> Array:
    """A marker, as JAX would write a reduction over windows, which takes quadratic time."""
    if combiner == "logsumexp" and is_complex(x):
        raise NotImplementedError("JAX would wrap the angles of its complex results, and PyTorch does not")
    return marker("cumulative", x, dimension=axis % x.ndim, combiner=combiner) if x.ndim and x.size != 0 else x


for _name, _combiner in {"cumsum": "sum", "cumprod": "product", "logcumsumexp": "logsumexp"}.items():
    rule(f"{_name}.default")(
        functools.partial(lambda how, out, x, dim: cumulative(how, _terms(out, x), dim), _combiner)
    )


def squared_size(x: Array) -> Array:
    return x.real**2 + x.imag**2 if is_complex(x) else x * x


def root(x: Array, order: float = 2) -> Array:
    """A root with the slope 0 at zero, as PyTorch's norms and standard deviations have."""
    safe = where(x == 0, 1, x)
    return where(x == 0, 0 if order > 0 else np.inf, lax.sqrt(safe) if order == 2 else safe ** (1 / order))


@rule("var_mean.correction")
def variance_and_mean(out: Any, x: Array, dims: Any, *, correction: Any, keepdim: bool) -> tuple[Array, Array]:
    x, axes = widened(x), axes_of(x, dims)
    mean, count = mean_over(x, axes), _count(x, axes)
    freedom = jnp.maximum(count - convert(1 if correction is None else correction, count.dtype), 0)
    return total(squared_size(x - mean), axes) / freedom, mean


@rule("std_mean.correction")
def deviation_and_mean(out: Any, x: Array, dims: Any, **options: Any) -> tuple[Array, Array]:
    """The rounded mean of equal elements may differ from them. Their deviation is still 0, with the slope 0."""
    variance, mean = variance_and_mean(out, x, dims, **options)
    if not is_complex(x):
        is_constant = (_extremum(True, out, x, dims) == _extremum(False, out, x, dims)) & jnp.isfinite(variance)
        variance = where(is_constant, 0, variance)
    return root(variance), mean


rule("var.correction")(lambda *args, **options: variance_and_mean(*args, **options)[0])
rule("std.correction")(lambda *args, **options: deviation_and_mean(*args, **options)[0])


def norm_over(x: Array, order: float, axes: tuple[int, ...]) -> Array:
    if order == 2:
        return root(total(squared_size(x), axes))
    size = absolute(Out(x.shape, x.dtype), x)
    if order in (0, 1):
        return total(size if order else convert(size != 0, size.dtype), axes)
    if math.isinf(order):
        return jnp.max(size, axes, initial=0) if order > 0 else jnp.min(size, axes, initial=np.inf)
    return root(total(where(size == 0, 0 if order > 0 else np.inf, where(size == 0, 1, size) ** order), axes), order)


@rule("linalg_vector_norm norm.Scalar norm.ScalarOpt_dim norm.ScalarOpt_dtype norm.ScalarOpt_dim_dtype")
def vector_norm(out: Out, x: Array, order: float | None, dims: Any = None, keepdim: bool = False) -> Array:
    x = convert(x, jnp.promote_types(x.dtype, out.dtype))
    return norm_over(widened(x), 2 if order is None else order, axes_of(x, dims))


@rule("renorm")
def renorm(out: Out, x: Array, order: float, dim: int, largest: float) -> Array:
    """Scales down each slice along `dim` whose norm is too large."""
    x, others = widened(x), tuple(axis for axis in range(x.ndim) if axis != dim % x.ndim)
    norms = lax.expand_dims(norm_over(x, order, others), others)
    return x * where(norms > largest, largest / (norms + 1e-7), 1)


def _distance(differences: Array, order: float) -> Array:
    """Unlike a norm, it gives each of several largest differences the whole gradient."""
    distance = norm_over(differences, order, (differences.ndim - 1,))
    if order != np.inf:
        return distance
    size = absolute(Out(differences.shape, differences.dtype), differences)
    return with_gradient_of(distance, total(where(size == distance[..., None], size, 0), [-1]))


@rule("_cdist_forward")
def distances(out: Out, a: Array, b: Array, order: float, compute_mode: Any) -> Array:
    return _distance(widened(a)[..., None, :] - widened(b)[..., None, :, :], order)


@rule("_euclidean_dist")
def euclidean_distances(out: Out, a: Array, b: Array) -> Array:
    a, b = widened(a), widened(b)
    squares = total(a * a, [-1], True) + total(b * b, [-1])[..., None, :] - 2 * a @ b.mT
    return root(where(squares < 0, 0, squares))


@rule("_pdist_forward")
def pairwise_distances(out: Out, x: Array, order: float) -> Array:
    rows, columns = np.triu_indices(static(x.shape[0]), 1)
    return _distance(take(x, 0, jnp.asarray(rows, INT32)) - take(x, 0, jnp.asarray(columns, INT32)), order)
