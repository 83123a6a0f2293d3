"""Ops that read or write by index, and embeddings."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hlocall._torch.aten.arrays import (
    broadcast,
    flatten,
    full,
    iota,
    narrow,
    reshape,
    stop_gradient_where,
    total,
    where,
)
from hlocall._torch.aten.dtypes import BOOL, INT32, convert, highest, is_inexact, lowest, widened
from hlocall._torch.aten.faults import nan_unless
from hlocall._torch.aten.markers import elementary, marker, stop_gradient, with_gradient_of
from hlocall._torch.aten.places import Places
from hlocall._torch.aten.reductions import cumulative, renorm
from hlocall._torch.aten.registry import Out, rule

Indices = Sequence[Array | None]
_vector = jnp.atleast_1d  # PyTorch lets a scalar be indexed along the axis 0.


def _is_mask(index: Array | None) -> bool:
    return index is not None and index.dtype in (BOOL, np.uint8)


def _indexed(x: Array, indices: Indices) -> Places:
    if any(map(_is_mask, indices)):
        raise NotImplementedError("a mask among other indices picks a number of elements that depends on data")
    return Places.of(x, {axis: index for axis, index in enumerate(indices) if index is not None}, wraps=True)


def _rows(x: Array, dim: int, index: Array, wraps: bool = False) -> Places:
    return Places.of(_vector(x), {dim: flatten(index)}, wraps=wraps)


def _elements(x: Array, dim: int, index: Array, source: Any = 0) -> tuple[Places, Any]:
    """The places of a scatter, and as much of the source as they take."""
    if 0 in index.shape:
        return _rows(x, dim, index), 0
    if isinstance(source, jax.Array) and source.ndim:
        for axis, size in enumerate(_vector(index).shape):
            source = narrow(source, axis, 0, size)
    return Places.along(_vector(x), dim, _vector(index)), source


rule("index.Tensor _unsafe_index.Tensor")(lambda out, x, indices: _indexed(x, indices).read(x))
rule("index_select")(lambda out, x, dim, index: _rows(x, dim, index).read(_vector(x)))
rule("take")(lambda out, x, index: Places.of(flatten(x), {0: index}, wraps=True).read(flatten(x)))


@rule("gather")
def gather(out: Out, x: Array, dim: int, index: Array, *, sparse_grad: bool) -> Array:
    return full(out.shape, 0, x.dtype) if 0 in index.shape else _elements(x, dim, index)[0].read(_vector(x))


@rule("index_put _unsafe_index_put")
def index_put(out: Out, x: Array, indices: Indices, values: Array, accumulate: bool) -> Array:
    *skipped, mask = indices
    if mask is not None and _is_mask(mask) and all(index is None for index in skipped):
        return _put_under_mask(x, len(skipped), convert(mask, BOOL), convert(values, x.dtype), accumulate)
    places = _indexed(x, indices)
    values = reshape(values, values.shape[max(values.ndim - len(places.shape), 0) :])
    return places.add(x, values) if accumulate else places.write(x, values)


def _ranks(mask: Array) -> Array:
    """For each true element, how many come before it."""
    return reshape(jnp.maximum(cumulative("sum", convert(flatten(mask), INT32), 0) - 1, 0), mask.shape)


def _put_under_mask(x: Array, first: int, mask: Array, values: Array, accumulate: bool) -> Array:
    """`x[:, mask] = values`, with `first` axes before the mask."""
    rank = x.ndim - mask.ndim + 1
    values = reshape(values, ((1,) * rank + values.shape)[-rank:])
    if (count := values.shape[first]) == 1:
        values = reshape(values, values.shape[:first] + (1,) * mask.ndim + values.shape[first + 1 :])
    else:
        is_valid = total(convert(mask, INT32), range(mask.ndim)) == convert(count, INT32)
        values = nan_unless(is_valid, Places.of(values, {first: _ranks(mask)}).read(values))
    mask = reshape(mask, mask.shape + (1,) * (rank - 1 - first))
    return where(mask, widened(x) + widened(values) if accumulate else widened(values), x)


@rule("masked_scatter")
def masked_scatter(out: Out, x: Array, mask: Array, source: Array) -> Array:
    mask, source = broadcast(mask, out.shape), flatten(source)
    return where(mask, Places.of(source, {0: _ranks(mask)}).read(source), x)


@rule("put")
def put(out: Out, x: Array, index: Array, source: Array, accumulate: bool) -> Array:
    places = _rows(flatten(x), 0, index, wraps=True)
    return reshape((places.add if accumulate else places.write)(flatten(x), flatten(source)), x.shape)


@rule("index_add")
def index_add(out: Out, x: Array, dim: int, index: Array, source: Array, *, alpha: Any) -> Array:
    return _rows(x, dim, index).add(_vector(x), widened(source) * convert(alpha, widened(source).dtype))


rule("index_copy")(lambda out, x, dim, index, source: _rows(x, dim, index).write(_vector(x), source))


@rule("index_fill")
def index_fill(out: Out, x: Array, dim: int, index: Array, value: Any) -> Array:
    """A place that is named twice counts once in the gradient of the value."""
    line = full([_vector(x).shape[dim]], False, BOOL)
    is_filled = _rows(line, 0, index, wraps=True).write(line, True)
    return where(lax.expand_dims(is_filled, range(1, _vector(x).ndim - dim % _vector(x).ndim)), value, _vector(x))


@rule("scatter")
def scatter(out: Out, x: Array, dim: int, index: Array, source: Any, *, reduce: str | None = None) -> Array:
    places, source = _elements(x, dim, index, source)
    if reduce is None:
        return places.write(_vector(x), source)
    return combined(places, _vector(x), source, "sum" if reduce == "add" else "prod", True)


rule("scatter_add")(functools.partial(scatter, reduce="add"))


@rule("scatter_reduce.two")
def scatter_reduce(out: Out, x: Array, dim: int, index: Array, source: Array, how: str, *, include_self: bool) -> Array:
    places, source = _elements(x, dim, index, source)
    return combined(places, _vector(x), source, how, include_self)


@rule("index_reduce")
def index_reduce(out: Out, x: Array, dim: int, index: Array, source: Array, how: str, *, include_self: bool) -> Array:
    return combined(_rows(x, dim, index), _vector(x), source, how, include_self)


def combined(places: Places, x: Array, source: Any, how: str, include_self: bool) -> Array:
    """`x` with the source summed, multiplied, averaged or compared into its places."""
    x = widened(x)
    source = broadcast(convert(source, x.dtype), places.shape)
    neutral = {"prod": 1, "amax": lowest(x.dtype), "amin": highest(x.dtype)}.get(how, 0)
    start = x if include_self else where(places.mask(x), neutral, x)
    count = places.unchecked().add
    if how == "sum":
        return places.add(start, source)
    if how == "mean":
        counts = jnp.maximum(count(full(x.shape, include_self, INT32), 1), 1)
        return (jnp.divide if is_inexact(x) else jnp.floor_divide)(places.add(start, source), convert(counts, x.dtype))
    if how == "prod":
        return _products(places, start, source)
    value = places.scatter(lax.scatter_max if how == "amax" else lax.scatter_min, *map(stop_gradient, (start, source)))
    if not is_inexact(x):
        return value
    # Ties share the gradient. PyTorch counts an equal element of `x` among them even where `x` is left out.
    own_ties, ties = x == value, source == places.unchecked().read(value)
    shares = jnp.maximum(count(convert(own_ties, x.dtype), ties), 1)
    return with_gradient_of(value, count(where(own_ties, start, 0), where(ties, source, 0)) / shares)


def _products(places: Places, x: Array, source: Array) -> Array:
    """JAX has no derivative for repeated places. A product's relative change is the sum of those of its factors."""
    if not is_inexact(x):
        return places.scatter(lax.scatter_min if x.dtype == BOOL else lax.scatter_mul, x, source)
    add, factors = places.unchecked().add, where(source == 0, 1, source)
    fixed = stop_gradient(factors)
    product = places.scatter(lax.scatter_mul, jnp.ones_like(x), fixed)
    product *= elementary(
        "exp", add(jnp.zeros_like(x), elementary("log", with_gradient_of(jnp.ones_like(fixed), factors / fixed)))
    )
    zeros, the_zero = add(full(x.shape, 0, INT32), source == 0), add(jnp.zeros_like(x), where(source == 0, source, 0))
    return x * product * where(zeros == 0, 1, where(zeros == 1, the_zero, 0))


@rule("embedding")
def embedding(out: Out, table: Array, index: Array, padding_idx: int, by_frequency: bool, sparse: bool) -> Array:
    rows = Places.of(table, {0: index}).read(table)
    if by_frequency:
        counts = full(table.shape[:1], 0, INT32)
        places = Places.of(counts, {0: index}).unchecked()
        rows = with_gradient_of(rows, rows / convert(places.read(places.add(counts, 1))[..., None], rows.dtype))
    return rows if padding_idx < 0 else stop_gradient_where((index == padding_idx)[..., None], rows)


@rule("embedding_renorm")
def embedding_renorm(out: Out, table: Array, index: Array, largest: float, order: float) -> Array:
    is_used = Places.of(table, {0: flatten(index)}, wraps=True).mask(table)
    return with_gradient_of(where(is_used, convert(renorm(out, table, order, 0, largest), table.dtype), table), table)


@rule("_embedding_bag _embedding_bag_forward_only")
def embedding_bag(out: list[Out], table: Array, index: Array, offsets: Array, *options: Any) -> Any:
    by_frequency, mode, _, weights, _, padding_idx = options
    if by_frequency:
        raise NotImplementedError("scale_grad_by_freq is not carried over. Use nn.Embedding, and sum its rows")
    bags, rows = out[0].shape[0], widened(Places.of(table, {0: index}).read(table))
    rows = rows if weights is None else rows * widened(weights)[:, None]
    bag = search(convert(offsets, INT32), iota(index.shape), is_right=True) - 1
    is_counted = ((index != padding_idx) & (bag < convert(bags, INT32)))[:, None]
    zeros = full(out[0].shape, 0, rows.dtype)
    places = Places.of(zeros, {0: jnp.minimum(bag, convert(bags - 1, INT32))})
    if mode < 2:
        sums = places.add(zeros, where(is_counted, rows, 0))
        return sums / jnp.maximum(places.add(zeros, is_counted), 1) if mode else sums, None, None, None
    # The first of equal rows gets the gradient.
    largest = places.scatter(lax.scatter_max, zeros - np.inf, stop_gradient(where(is_counted, rows, -np.inf)))
    is_largest, end = is_counted & ((rows == places.read(largest)) | (rows != rows)), convert(index.shape[0], INT32)
    first = places.scatter(lax.scatter_min, full(zeros.shape, end, INT32), where(is_largest, iota(rows.shape), end))
    chosen = Places.along(rows, 0, jnp.minimum(first, end - 1), is_in_range=True).read(rows)
    return where(first == end, 0, chosen), None, None, None


def search(edges: Array, x: Array, is_right: bool) -> Array:
    """How many of the sorted edges come before each element. Leading axes of `edges` are those of `x`."""
    return marker("searchsorted", stop_gradient(edges), stop_gradient(x), like=Out(x.shape, INT32), right=is_right)


@rule("repeat_interleave.Tensor")
def repeated_positions(out: Out, counts: Array, *, output_size: Any) -> Array:
    ends = cumulative("sum", convert(counts, INT32), 0)
    is_valid = (total(convert(counts, INT32), [0]) == convert(out.shape[0], INT32)) & jnp.all(counts >= 0)
    return nan_unless(is_valid, search(ends, iota(out.shape), is_right=True))


@rule("max_unpool2d max_unpool3d")
def max_unpool(out: Out, x: Array, index: Array, sizes: Sequence[int], *window: Any) -> Array:
    first = x.ndim - len(sizes)
    zeros = full((*x.shape[:first], math.prod(out.shape[first:])), 0, x.dtype)
    return reshape(Places.along(zeros, first, flatten(index, first)).write(zeros, flatten(x, first)), out.shape)


@rule("nonzero_static")
def nonzero_static(out: Out, x: Array, *, size: Any, fill_value: int) -> Array:
    counts, wanted = cumulative("sum", convert(flatten(x) != 0, INT32), 0), iota(out.shape[:1])
    flat, columns = search(counts, wanted, is_right=True), list[Array]()
    rest = flat
    for length in reversed(x.shape):
        rest, column = jnp.divmod(rest, jnp.maximum(convert(length, INT32), 1))
        columns.insert(0, where(flat < convert(x.size, INT32), convert(column, out.dtype), fill_value))
    return jnp.stack(columns, -1) if columns else full(out.shape, 0, out.dtype)
