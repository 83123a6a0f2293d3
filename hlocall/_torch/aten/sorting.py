"""Sorting, order statistics, searching and histograms. NaN sorts last, and equal elements keep their order."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hlocall._torch.aten.arrays import flatten, full, iota, narrow, total, where
from hlocall._torch.aten.creation import linspace
from hlocall._torch.aten.dtypes import INT32, common_type, convert, is_floating, widened
from hlocall._torch.aten.faults import nan_unless
from hlocall._torch.aten.indexing import search
from hlocall._torch.aten.markers import marker, stop_gradient, with_gradient_of
from hlocall._torch.aten.places import Places, take_along
from hlocall._torch.aten.reductions import cumulative
from hlocall._torch.aten.registry import Out, Size, rule
from hlocall._torch.aten.sizes import are_static


def argsort(x: Array, dim: int, descending: bool = False) -> Array:
    x = jnp.atleast_1d(stop_gradient(x))
    return marker("argsort", x, like=Out(x.shape, INT32), dimension=dim % x.ndim, descending=bool(descending))


def _at(x: Array, dim: int, positions: Array) -> tuple[Array, Array]:
    x = jnp.atleast_1d(x)
    return Places.along(x, dim, positions, is_in_range=True, is_unique=True).read(x), positions


@rule("sort.default sort.stable")
def sort(out: list[Out], x: Array, dim: int, descending: bool, stable: bool | None = None) -> tuple[Array, Array]:
    return _at(x, dim, argsort(x, dim, descending))


@rule("topk")
def topk(out: list[Out], x: Array, k: Size, dim: int, largest: bool, is_sorted: bool) -> tuple[Array, Array]:
    if not (largest and is_floating(x) and x.ndim and are_static(k, x.shape[dim])):
        return _at(x, dim, narrow(argsort(x, dim, largest), dim, 0, k if x.ndim else 1))
    keys = jnp.moveaxis(stop_gradient(where(x != x, np.nan, x)), dim, -1)  # A NaN with its sign set would come last.
    return _at(x, dim, jnp.moveaxis(lax.top_k(keys, k)[1], -1, dim))


@rule("kthvalue.default")
def kthvalue(out: list[Out], x: Array, k: Size, dim: int, keepdim: bool) -> tuple[Array, Array]:
    return _at(x, dim, narrow(argsort(x, dim), dim, k - 1, 1))


def _median_along(skips_nan: bool, out: Any, x: Array, dim: int, keepdim: bool = False) -> tuple[Array, Array]:
    """The lower of the two middle elements, or else the first NaN."""
    x = jnp.atleast_1d(x)
    numbers = total(convert(x == x, INT32), [dim], True)
    middle = jnp.maximum(numbers - 1, 0) // 2
    rank = middle if skips_nan else where(numbers < convert(x.shape[dim], INT32), numbers, middle)
    return _at(x, dim, take_along(argsort(x, dim), dim, rank))


def _median(skips_nan: bool, out: Out, x: Array) -> Array:
    """Equal elements share the gradient."""
    if x.size == 0:
        return nan_unless(jnp.asarray(False), full((), 0, x.dtype))
    value = _median_along(skips_nan, out, x := widened(flatten(x)), 0)[0]
    if not is_floating(x):
        return value
    is_equal = (x == value) | ((x != x) & (value != value))
    return with_gradient_of(value, total(where(is_equal, x, 0), [0], True) / total(convert(is_equal, x.dtype), [0]))


for _name in "median", "nanmedian":
    rule(f"{_name}.default")(functools.partial(_median, _name == "nanmedian"))
    rule(f"{_name}.dim")(functools.partial(_median_along, _name == "nanmedian"))


@rule("mode.default")
def mode(out: list[Out], x: Array, dim: int, keepdim: bool) -> tuple[Array, Array]:
    """The least of the most frequent values, at its last position."""
    ordered, order = _at(x, dim, argsort(x, dim))
    places = iota(ordered.shape, dim)
    is_new = ordered != take_along(ordered, dim, jnp.maximum(places - 1, 0))
    run_lengths = places - cumulative("max", where(is_new, places, 0), dim)
    axis = dim % ordered.ndim
    return _at(x, dim, take_along(order, dim, lax.expand_dims(lax.argmax(run_lengths, axis, INT32), [axis])))


@rule("searchsorted")
def searchsorted(out: Out, edges: Array, x: Any, *, out_int32: bool, right: bool, side: Any, sorter: Any) -> Array:
    dtype = common_type(edges, x)
    edges = edges if sorter is None else Places.along(edges, -1, sorter).read(edges)
    return search(convert(edges, dtype), convert(x, dtype), bool(right or side == "right"))


rule("bucketize")(lambda out, x, edges, **options: searchsorted(out, edges, x, side=None, sorter=None, **options))


@rule("isin")
def isin(out: Out, x: Any, members: Any, *, assume_unique: bool, invert: bool) -> Array:
    x, members = (convert(y, common_type(x, members)) for y in (x, members))
    return jnp.any(x[..., None] == flatten(members), -1) != invert


@rule("histc")
def histc(out: Out, x: Array, bins: int, low: Any, high: Any) -> Array:
    """Equal bounds stand for the range of the data."""
    x = flatten(widened(stop_gradient(x)) if is_floating(x) else convert(x, np.float32))
    if low == high and x.size != 0:
        low, high = jnp.min(x), jnp.max(x)
    low, high = convert(low, x.dtype), convert(high, x.dtype)
    low, high = where(low == high, low - 1, low), where(low == high, high + 1, high)
    places = jnp.clip(convert((x - low) * bins / (high - low), INT32), 0, bins - 1)
    counts = full([bins], 0, INT32)
    counts = Places.of(counts, {0: places}, is_in_range=True).add(counts, (x >= low) & (x <= high))
    return nan_unless(jnp.isfinite(high - low), convert(counts, out.dtype))


@rule("histogram")
def histogram(out: list[Out], x: Array, bins: Any, *, weight: Any, density: bool, range: Any = None) -> Any:
    """The last bin includes its upper edge."""
    x, edges = flatten(stop_gradient(x)), bins
    if isinstance(bins, int):
        low, high = range or ((jnp.min(x), jnp.max(x)) if x.size != 0 else (0, 1))
        low, high = convert(low, x.dtype), convert(high, x.dtype)
        edges = linspace(out[1], where(low == high, low - 0.5, low), where(low == high, high + 0.5, high), bins + 1)
    counts, weight = full(out[0].shape, 0, x.dtype), jnp.ones_like(x) if weight is None else flatten(weight)
    places = Places.of(counts, {0: search(edges, x, is_right=True) - 1}).unchecked()
    counts = places.add(counts, where((x >= edges[0]) & (x <= edges[-1]), stop_gradient(weight), 0))
    return counts / jnp.sum(counts) / jnp.diff(edges) if density else counts, edges
