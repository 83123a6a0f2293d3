"""Views, slices, joins and padding: ops that move elements to places that are known beforehand."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hlocall._torch.aten.arrays import (
    axes_of,
    broadcast,
    concatenate,
    flatten,
    full,
    iota,
    narrow,
    operands,
    reshape,
    where,
    with_size,
)
from hlocall._torch.aten.dtypes import BOOL, INT32, convert
from hlocall._torch.aten.evaluator import current_node
from hlocall._torch.aten.places import Places, take
from hlocall._torch.aten.registry import Out, Size, rule
from hlocall._torch.aten.sizes import are_static, non_negative


@rule("view.default view_copy.default _unsafe_view _reshape_alias _reshape_copy squeeze squeeze_copy unsqueeze")
@rule("unsqueeze_copy view_as reshape_as unflatten.int")
def view(out: Out, x: Array, *args: Any) -> Array:
    return reshape(x, out.shape)


rule("expand expand_copy expand_as broadcast_to")(
    lambda out, x, size, implicit=False: operands(out, x)[0] if x.size != out.size else view(out, x)
)
rule("permute permute_copy")(lambda out, x, dims: jnp.transpose(x, dims))
rule("transpose.int transpose_copy.int")(lambda out, x, a, b: jnp.swapaxes(x, a, b) if x.ndim else x)
rule("t t_copy")(lambda out, x: x.T)
rule("flip")(lambda out, x, dims: lax.rev(x, axes_of(x, dims)) if dims else x)
rule("tril")(lambda out, x, offset: where(_above_diagonal(x) <= convert(offset, INT32), x, 0))
rule("triu")(lambda out, x, offset: where(_above_diagonal(x) >= convert(offset, INT32), x, 0))


def _above_diagonal(x: Array) -> Array:
    return iota(x.shape[-2:], 1) - iota(x.shape[-2:], 0)


def _slice_start(start: Any, size: Size) -> Any:
    """As Python reads it: counted from the end if negative, and then clamped."""
    if start is None or (isinstance(start, int) and start == 0):
        return 0
    if are_static(start, size):
        return min(max(start + size, 0) if start < 0 else start, size)
    start, size = convert(start, np.int64), convert(size, np.int64)
    return convert(jnp.clip(where(start < 0, start + size, start), 0, size), INT32)


@rule("slice.Tensor slice_copy.Tensor")
def slice_along(out: Out, x: Array, dim: int, start: Any, end: Any, step: Size) -> Array:
    if isinstance(start, jax.Array) or not are_static(step):  # A start that comes from data may be out of range.
        first = convert(0 if start is None else start, INT32)
        first = where(first < 0, first + convert(x.shape[dim], INT32), first)
        return Places.of(x, {dim: first + iota([out.shape[dim]]) * convert(step, INT32)}).read(x)
    return narrow(x, dim, _slice_start(start, x.shape[dim]), out.shape[dim], step)


rule("narrow.default narrow_copy")(lambda out, x, dim, start, size: slice_along(out, x, dim, start, None, 1))


@rule("diff")
def differences(out: Out, x: Array, order: int, dim: int, before: Array | None, after: Array | None) -> Array:
    if order:
        x = cat(out, [part for part in (before, x, after) if part is not None], dim)
    for _ in range(order):
        size = non_negative(x.shape[dim] - 1)
        earlier, later = narrow(x, dim, 0, size), narrow(x, dim, 1, size)
        x = later != earlier if x.dtype == BOOL else later - earlier
    return x


@rule("select.int select_copy.int")
def select(out: Out, x: Array, dim: int, index: Any) -> Array:
    if isinstance(index, jax.Array):
        return Places.of(x, {dim: index}, wraps=True).read(x)
    return narrow(x, dim, _slice_start(index, x.shape[dim]), 1)


@rule("split.Tensor split_copy.Tensor split_with_sizes split_with_sizes_copy unsafe_split unsafe_split_with_sizes")
@rule("chunk")
def split(out: list[Out], x: Array, sizes: Any, dim: int) -> list[Any]:
    starts = itertools.accumulate((part.shape[dim] for part in out), initial=0)
    return [functools.partial(narrow, x, dim, start, part.shape[dim]) for part, start in zip(out, starts, strict=False)]


@rule("unbind.int unbind_copy.int")
def unbind(out: list[Out], x: Array, dim: int) -> list[Any]:
    return [functools.partial(narrow, x, dim, i, 1) for i in range(len(out))]


@rule("cat.default")
def cat(out: Out, parts: Sequence[Array], dim: int) -> Array:
    """A vector without elements may stand among tensors of any rank."""
    parts = [convert(x, out.dtype) for x in parts if x.shape != (0,)]
    return concatenate(parts, dim) if parts else full(out.shape, 0, out.dtype)


@rule("stack")
def stack(out: Out, parts: Sequence[Array], dim: int) -> Array:
    return cat(out, [reshape(x, with_size(out.shape, dim, 1)) for x in parts], dim)


@rule("slice_scatter")
def slice_scatter(out: Out, x: Array, source: Array, dim: int, start: Any, end: Any, step: Size) -> Array:
    dim, source = dim % x.ndim, convert(source, x.dtype)
    size, start = source.shape[dim], _slice_start(start, x.shape[dim])
    if step != 1 or not are_static(start, size, x.shape[dim]):
        positions = convert(start, INT32) + iota([size]) * convert(step, INT32)
        return Places.of(x, {dim: positions}, is_unique=True).write(x, source)
    parts = narrow(x, dim, 0, start), source, narrow(x, dim, start + size, x.shape[dim] - start - size)
    return concatenate([part for part in parts if part.shape[dim] != 0] or [x], dim)


@rule("select_scatter")
def select_scatter(out: Out, x: Array, source: Array, dim: int, index: Any) -> Array:
    if isinstance(index, jax.Array):
        return Places.of(x, {dim: index}, wraps=True, is_unique=True).write(x, source)
    return slice_scatter(out, x, reshape(source, with_size(x.shape, dim, 1)), dim, index, None, 1)


def _diagonal_places(x: Array, length: Size, offset: int) -> Places:
    steps = iota([length])
    return Places.of(x, {-2: steps + max(-offset, 0), -1: steps + max(offset, 0)}, is_unique=True)


@rule("diagonal.default diagonal_copy")
def diagonal(out: Out, x: Array, offset: int, dim1: int, dim2: int) -> Array:
    x = jnp.moveaxis(x, (dim1, dim2), (-2, -1))
    return _diagonal_places(x, out.shape[-1], offset).read(x)


@rule("diagonal_scatter")
def diagonal_scatter(out: Out, x: Array, source: Array, offset: int, dim1: int, dim2: int) -> Array:
    x = jnp.moveaxis(x, (dim1, dim2), (-2, -1))
    return jnp.moveaxis(_diagonal_places(x, source.shape[-1], offset).write(x, source), (-2, -1), (dim1, dim2))


@rule("unfold unfold_copy")
def unfold(out: Out, x: Array, dim: int, size: Size, step: Size) -> Array:
    if not x.ndim:
        return broadcast(x, out.shape)
    dim %= x.ndim
    windows = out.shape[dim], size
    return jnp.moveaxis(take(x, dim, iota(windows, 0) * convert(step, INT32) + iota(windows, 1)), dim + 1, -1)


@rule("repeat")
def repeat(out: Out, x: Array, counts: Sequence[Size]) -> Array:
    sizes = (1,) * (len(counts) - x.ndim) + x.shape
    tiles = Out(tuple(itertools.chain(*zip(map(non_negative, counts), sizes, strict=True))), out.dtype)
    return reshape(operands(tiles, reshape(x, [n for size in sizes for n in (1, size)]))[0], out.shape)


@rule("roll")
def roll(out: Out, x: Array, shifts: Sequence[Size], dims: Sequence[int]) -> Array:
    x = x if dims else flatten(x)
    for shift, dim in zip(shifts, dims or [0], strict=True):
        if (size := x.shape[dim]) == 0:
            break
        if are_static(size, shift):
            x = concatenate(
                [narrow(x, dim, -shift % size, size - -shift % size), narrow(x, dim, 0, -shift % size)], dim
            )
        else:
            x = take(x, dim, (iota([size]) - convert(shift, INT32)) % convert(size, INT32))
    return reshape(x, out.shape)


def _widths(padding: Sequence[Size], rank: int) -> list[tuple[int, Size, Size]]:
    """The axis, and the widths before and after. PyTorch lists the last axis first."""
    return [(rank - 1 - i // 2, padding[i], padding[i + 1]) for i in range(0, len(padding), 2)]


@rule("constant_pad_nd")
def pad(out: Out, x: Array, padding: Sequence[Size], value: Any) -> Array:
    for axis, before, after in _widths(padding, x.ndim):
        if before == 0 and after == 0:
            continue
        if are_static(before, after) and (are_static(x.shape[axis]) or min(before, after) >= 0):
            x = lax.pad(x, convert(value, x.dtype), with_size([(0, 0, 0)] * x.ndim, axis, (before, after, 0)))
            continue
        places, size = iota(with_size([1] * x.ndim, axis, out.shape[axis]), axis), convert(x.shape[axis], INT32)
        places -= convert(before, INT32)
        x = where((places < 0) | (places >= size), value, take(x, axis, jnp.clip(flatten(places), 0, size - 1)))
    return x


def _pad_from_inside(reflects: bool, out: Out, x: Array, padding: Sequence[Size]) -> Array:
    """The border is reflected or repeated. Slices are faster than a gather, and serve where nothing is cropped."""
    for axis, before, after in _widths(padding, x.ndim):
        size = x.shape[axis]
        if are_static(before, after) and min(before, after) >= 0:
            if reflects:
                ends = (lax.rev(narrow(x, axis, *at), [axis]) for at in [(1, before), (size - 1 - after, after)])
            else:
                edges = (narrow(x, axis, 0, 1), before), (narrow(x, axis, size - 1, 1), after)
                ends = (broadcast(edge, with_size(x.shape, axis, width)) for edge, width in edges)
            x = concatenate([next(ends), x, next(ends)], axis)
        else:
            places, last = iota([out.shape[axis]]) - convert(before, INT32), convert(size - 1, INT32)
            x = take(x, axis, last - jnp.abs(last - jnp.abs(places)) if reflects else jnp.clip(places, 0, last))
    return x


for _rank in 1, 2, 3:
    rule(f"reflection_pad{_rank}d")(functools.partial(_pad_from_inside, True))
    rule(f"replication_pad{_rank}d")(functools.partial(_pad_from_inside, False))


@rule("pad")
def pad_in_any_mode(out: Out, x: Array, padding: Sequence[Size], mode: str, value: float | None) -> Array:
    if mode != "circular":
        return (
            pad(out, x, padding, value or 0)
            if mode == "constant"
            else _pad_from_inside(mode == "reflect", out, x, padding)
        )
    for axis, before, after in _widths(padding, x.ndim):
        cut, size = (
            jax.core.max_dim(-before, 0),
            x.shape[axis] + jax.core.min_dim(before, 0) + jax.core.min_dim(after, 0),
        )
        places = (iota([out.shape[axis]]) - convert(before + cut, INT32)) % convert(size, INT32)
        x = take(x, axis, places + convert(cut, INT32))
    return x


def _in_storage(x: Array, sizes: Sequence[Size], strides: Sequence[Size], offset: Any) -> tuple[list[int], Array]:
    """The order of the axes of `x` in PyTorch's memory, and the places in that memory of a strided view."""
    fake = current_node.get().all_input_nodes[0].meta["val"]
    own_sizes, own_strides, own_offset = [*fake.shape], [*fake.stride()], fake.storage_offset()
    if not are_static(*own_sizes, *own_strides, own_offset, *sizes, *strides, offset or 0):
        raise NotImplementedError("its sizes are dynamic. Use unfold, or leave the axis out of dynamic_shapes")
    order = sorted(range(x.ndim), key=lambda axis: -own_strides[axis])
    dense = [math.prod(own_sizes[later] for later in order[i + 1 :]) for i in range(x.ndim)]
    first = 0 if offset is None else offset - own_offset
    last = first + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    has_gaps = any(own_sizes[axis] > 1 and own_strides[axis] != step for axis, step in zip(order, dense, strict=True))
    if math.prod(sizes) and (has_gaps or first < 0 or last >= x.size):
        raise NotImplementedError("it may read memory outside its tensor. Call contiguous() first, or use unfold")
    return order, sum((iota(sizes, i) * stride for i, stride in enumerate(strides)), full(sizes, first, INT32))


@rule("as_strided as_strided_copy")
def as_strided(out: Out, x: Array, sizes: Sequence[Size], strides: Sequence[Size], offset: Any) -> Array:
    """Adaptive pooling calls this only to change the strides of axes of size 1."""
    before, after = (node.meta["val"] for node in (current_node.get().all_input_nodes[0], current_node.get()))
    steps = [[str(s) for s, n in zip(fake.stride(), x.shape, strict=False) if n != 1] for fake in (before, after)]
    if x.shape == out.shape and steps[0] == steps[1] and str(before.storage_offset()) == str(after.storage_offset()):
        return x
    order, places = _in_storage(x, sizes, strides, offset)
    return take(flatten(jnp.transpose(x, order)), 0, places)


@rule("as_strided_scatter")
def as_strided_scatter(out: Out, x: Array, source: Array, *view: Any) -> Array:
    order, places = _in_storage(x, *view)
    memory = flatten(moved := jnp.transpose(x, order))
    return jnp.transpose(
        reshape(Places.of(memory, {0: places}).write(memory, source), moved.shape), np.argsort(order).tolist()
    )
