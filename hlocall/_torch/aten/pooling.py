"""Maxima and averages over windows on the last axes."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hlocall._torch.aten.arrays import along, broadcast, flatten, iota, narrow, reshape, where
from hlocall._torch.aten.convolution import for_each_axis
from hlocall._torch.aten.dtypes import INT32, convert, lowest, widened
from hlocall._torch.aten.markers import stop_gradient
from hlocall._torch.aten.places import take, take_along
from hlocall._torch.aten.reductions import mean_over
from hlocall._torch.aten.registry import Out, Size, rule
from hlocall._torch.aten.resizing import weighted_sum
from hlocall._torch.aten.sizes import are_static


def _reduce_windows(out: Out, x: Array, is_max: bool, window: list[list[Size]], ceil_mode: bool) -> Array:
    """With `ceil_mode` one more window may start inside the array, and hang over its far end."""
    sizes, strides, padding, dilations = window
    ones = [1] * (x.ndim - len(sizes))
    widths = [(0, 0)] * len(ones) + [(p, p + (s - 1) * ceil_mode) for p, s in zip(padding, strides, strict=True)]
    start, combine = np.array(lowest(x.dtype) if is_max else 0, x.dtype), lax.max if is_max else lax.add
    y = lax.reduce_window(x, start, combine, ones + sizes, ones + strides, widths, None, ones + dilations)
    for axis in range(len(ones), x.ndim) if ceil_mode else ():
        y = narrow(y, axis, 0, out.shape[axis])
    return reshape(y, out.shape)


def _largest(x: Array, places: Sequence[Array]) -> tuple[Array, Array]:
    """The maximum of each window, and its flat position. `places` has, for each axis, those of each window."""
    rank, flat = len(places), convert(0, INT32)
    for axis, along_axis in enumerate(places):
        shape = [1] * 2 * rank
        shape[axis], shape[rank + axis] = along_axis.shape[-2:]
        flat = flat * convert(x.shape[axis - rank], INT32) + reshape(along_axis, (*along_axis.shape[:-2], *shape))
    flat, x = flatten(flat, flat.ndim - rank), flatten(x, x.ndim - rank)
    if flat.ndim == rank + 1:
        windows = take(x, -1, flat)
    else:  # Each channel has windows of its own.
        windows = reshape(take_along(x, -1, flatten(flat, x.ndim - 1)), flat.shape)
    best = lax.argmax(stop_gradient(windows), windows.ndim - 1, INT32)[..., None]
    return take_along(windows, -1, best), take_along(broadcast(flat, windows.shape), -1, best)


def _max_pool(rank: int, out: Any, x: Array, size: Any, stride: Any, *rest: Any) -> Any:
    out, (*options, ceil_mode) = out if isinstance(out, list) else [out], rest
    window = for_each_axis(rank, size, stride or size, *options)

    def by_gather() -> tuple[Array, Array]:
        places = []
        for axis, *numbers in zip(range(-rank, 0), *window, strict=True):
            shape, (stride, padding, dilation) = (
                (out[0].shape[axis], numbers[0]),
                (convert(n, INT32) for n in numbers[1:]),
            )
            start = iota(shape, 0) * stride - padding
            place, first_inside = start + iota(shape, 1) * dilation, jnp.maximum(start, start % dilation)
            places.append(where((place < 0) | (place >= convert(x.shape[axis], INT32)), first_inside, place))
        return _largest(x, places)

    if set(window[3]) != {1}:  # A reduction over dilated windows would share the gradient among ties.
        return by_gather()
    return _reduce_windows(out[0], x, True, window, ceil_mode), lambda: by_gather()[1]


def _average_pool(rank: int, out: Out, x: Array, size: Any, stride: Any, padding: Any, *options: Any) -> Array:
    ceil_mode, counts_padding, divisor = options
    window = for_each_axis(rank, size, stride or size, padding, 1)
    sums = _reduce_windows(out, widened(x), False, window, ceil_mode)
    if divisor is None:
        divisor = convert(1, INT32)
        for axis, size, stride, padding in zip(range(-rank, 0), *window[:3], strict=True):
            count = convert(size, INT32)
            if ceil_mode or (padding != 0 and not counts_padding):
                starts = iota([out.shape[axis]]) * convert(stride, INT32) - padding
                low, high = (
                    convert(n, INT32) for n in (-padding * counts_padding, x.shape[axis] + padding * counts_padding)
                )
                count = along(jnp.minimum(starts + count, high) - jnp.maximum(starts, low), axis, x.ndim)
            divisor *= count
    return lax.div(sums, broadcast(convert(divisor, sums.dtype), sums.shape))


def _adaptive_windows(size: Size, count: Size) -> tuple[Array, Array]:
    """The places of each window, padded to one length with places past its end, and where each window ends."""
    dtype = INT32 if are_static(size, count) and (size + 1) * count < 2**31 else np.dtype(np.int64)
    shape, n, m = (count, (size + count - 1) // count + 1), convert(size, dtype), convert(count, dtype)
    starts, ends = iota(shape, 0, dtype) * n // m, ((iota(shape, 0, dtype) + 1) * n + m - 1) // m
    return convert(starts, INT32) + iota(shape, 1), convert(ends, INT32)


def _adaptive_max_pool(rank: int, out: list[Out], x: Array, sizes: Sequence[Size]) -> tuple[Array, Array]:
    windows = map(_adaptive_windows, x.shape[-rank:], out[0].shape[-rank:])
    return _largest(x, [jnp.minimum(places, ends - 1) for places, ends in windows])


def _adaptive_average_pool(rank: int, out: Out, x: Array, sizes: Sequence[Size]) -> Array:
    if 0 in out.shape:
        return jnp.zeros(out.shape, out.dtype)
    x = widened(x)
    for axis in range(x.ndim - rank, x.ndim):
        size, count = x.shape[axis], out.shape[axis]
        if count == 1 or (are_static(size, count) and size % count == 0):
            blocks = reshape(x, (*x.shape[:axis], count, size // count, *x.shape[axis + 1 :]))
            x = lax.squeeze(mean_over(blocks, (axis + 1,)), [axis + 1])
        else:
            places, ends = _adaptive_windows(size, count)
            x = weighted_sum(x, axis, places, convert(places < ends, x.dtype) / convert(ends - places[:, :1], x.dtype))
    return x


def _fractional_max_pool(rank: int, out: list[Out], x: Array, size: Any, counts: Any, samples: Array) -> Any:
    """Each channel has a sample for each axis, which shifts its windows. For two axes they are listed backwards."""
    samples = reshape(stop_gradient(samples), (*x.shape[:-rank], rank))
    places = []
    for i, (n, m, k) in enumerate(zip(x.shape[-rank:], out[0].shape[-rank:], *for_each_axis(rank, size), strict=True)):
        sample = samples[..., rank - 1 - i if rank == 2 else i, None]
        step = convert(n - k, samples.dtype) / jnp.maximum(convert(m - 1, samples.dtype), 1)
        starts = convert((iota([m], 0, samples.dtype) + sample) * step, INT32) - convert(sample * step, INT32)
        places.append(where(iota([m]) == convert(m - 1, INT32), n - k, starts)[..., None] + iota([k]))
    return _largest(x, places)


for _rank in 2, 3:  # PyTorch pools one axis as two.
    rule(f"max_pool{_rank}d_with_indices")(functools.partial(_max_pool, _rank))
    rule(f"max_pool{_rank}d")(functools.partial(lambda *args: _max_pool(*args)[0], _rank))
    rule(f"avg_pool{_rank}d")(functools.partial(_average_pool, _rank))
    rule(f"adaptive_max_pool{_rank}d")(functools.partial(_adaptive_max_pool, _rank))
    rule(f"_adaptive_avg_pool{_rank}d adaptive_avg_pool{_rank}d")(functools.partial(_adaptive_average_pool, _rank))
    rule(f"fractional_max_pool{_rank}d")(functools.partial(_fractional_max_pool, _rank))
