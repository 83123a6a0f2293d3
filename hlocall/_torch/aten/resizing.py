"""Interpolation: resizing one axis at a time, and sampling at the points of a grid.

Positions are computed in the same type and order as PyTorch's kernels compute them, so that they round alike.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hlocall._torch.aten.arrays import broadcast, iota, reshape, total, where, with_size
from hlocall._torch.aten.dtypes import FLOAT32, INT32, convert, is_floating, widened
from hlocall._torch.aten.markers import stop_gradient
from hlocall._torch.aten.places import Places, take
from hlocall._torch.aten.registry import Out, Size, rule
from hlocall._torch.aten.sizes import are_static

_MOST_UNROLLED_TAPS = 4
_SMALL_IMAGE = 128  # Up to this sum of the result's sides, a CPU uses the kernel that matches PyTorch's backward.


def weighted_sum(x: Array, axis: int, places: Array, weights: Array) -> Array:
    """Resamples an axis. Each row of `places` and `weights` gives one element, and places are clamped to the axis."""
    places, trailing = jnp.clip(places, 0, convert(x.shape[axis] - 1, INT32)), (1,) * (x.ndim - 1 - axis)
    weights = reshape(weights, weights.shape + trailing)
    if are_static(taps := places.shape[1]) and taps <= _MOST_UNROLLED_TAPS:
        terms = [_weighted(take(x, axis, places[:, i]), weights[:, i]) for i in range(taps)]
        return functools.reduce(lax.add, terms)
    return total(_weighted(take(x, axis, places), weights), [axis + 1])


def _weighted(x: Array, weights: Array) -> Array:
    """An infinity outside a window stays out of its sum."""
    return where(weights == 0, 0, x) * weights


def _cubic(a: float, distance: Array) -> Array:
    """Keys's kernel, at distances from 0 to 2."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return where(distance <= 1, near, ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a)


def _step(size: Size, count: Size, scale: float | None, aligns_corners: bool, dtype: Any) -> Array:
    """The distance in the input between neighbours in the result."""
    if aligns_corners:
        return where(convert(count, INT32) > 1, convert(size - 1, dtype) / convert(count - 1, dtype), 0)
    return convert(1 / scale, dtype) if scale else convert(size, dtype) / convert(count, dtype)


def _nearest(offset: float, x: Array, axis: int, count: Size, scale: float | None, aligns_corners: bool) -> Array:
    size = x.shape[axis]
    factor = next((k for k in (1, 2, 4, 8) if count == k * size and scale in (None, k)), None)
    if factor:
        copies = broadcast(lax.expand_dims(x, [axis + 1]), (*x.shape[: axis + 1], factor, *x.shape[axis + 1 :]))
        return reshape(copies, with_size(x.shape, axis, count))
    step = _step(size, count, scale, False, FLOAT32)
    if scale and not offset:  # Most of PyTorch's kernels ignore the scale if the size stays or doubles.
        n, m = convert(size, INT32), convert(count, INT32)
        step = where(m == n, 1, where(m == 2 * n, 0.5, step))
    places = convert((iota([count], 0, FLOAT32) + offset) * step, INT32)
    return take(x, axis, jnp.minimum(places, convert(size - 1, INT32)))


def _interpolated(taps: int, x: Array, axis: int, count: Size, scale: float | None, aligns_corners: bool) -> Array:
    """Linear with two taps, and cubic with four."""
    size, places = x.shape[axis], iota([count, 1], 0, x.dtype)
    step = _step(size, count, scale, aligns_corners, x.dtype)
    source = step * places if aligns_corners else step * (places + 0.5) - 0.5
    if taps == 2:
        source = where(convert(size, INT32) == convert(count, INT32), places, jnp.maximum(source, 0))
    first = jnp.minimum(jnp.floor(source), convert(size - 1, x.dtype))
    offsets = np.arange(taps, dtype=INT32) - (taps // 2 - 1)
    distances = jnp.abs(jnp.clip(source - first, 0, 1) - offsets.astype(x.dtype))
    return weighted_sum(
        x, axis, convert(first, INT32) + offsets, 1 - distances if taps == 2 else _cubic(-0.75, distances)
    )


def _antialiased(
    kernel: Callable[[Array], Array], radius: int, x: Array, axis: int, count: Size, scale: Any, aligns_corners: bool
) -> Array:
    """When it shrinks an axis, the kernel is stretched to match."""
    size = x.shape[axis]
    step = _step(size, count, scale, aligns_corners, x.dtype)
    if aligns_corners:
        longest = size if not are_static(count) else (size + count) // max(count - 1, 1)
    else:
        longest = math.ceil(1 / scale) if scale else (size + count - 1) // count
    stretch, centres = jnp.maximum(step, 1), step * (iota([count, 1], 0, x.dtype) + 0.5)
    places = jnp.maximum(convert(centres - radius * stretch + 0.5, INT32), 0) + iota([2 * radius * longest + 1])
    distances = jnp.abs((convert(places, x.dtype) - centres + 0.5) / stretch)
    weights = where((distances < radius) & (places < convert(size, INT32)), kernel(distances), 0)
    weights = weights / where((sums := total(weights, [1], True)) == 0, 1, sums)
    is_kept = convert(size, INT32) == convert(count, INT32)
    return weighted_sum(x, axis, places, where(is_kept, convert(places == iota([count, 1]), x.dtype), weights))


def _resize(resize_axis: Callable[..., Array], is_nearest: bool, out: Out, x: Array, size: Any, *options: Any) -> Array:
    aligns_corners, scales = (False, options) if is_nearest else (options[0], options[1:])
    if len(scales) == 1 and not isinstance(scales[0], float):  # The overload `vec` has a list, or None.
        scales = scales[0] or (None,) * (x.ndim - 2)
    if not (is_nearest or is_floating(x)):
        raise NotImplementedError("PyTorch resizes integers in fixed point. Convert the image to floats first")
    if is_nearest and (x.ndim == 3 or (are_static(*out.shape[2:]) and sum(out.shape[2:]) > _SMALL_IMAGE)):
        for size, count, scale in zip(x.shape[2:], out.shape[2:], scales, strict=True):
            if scale and size != 1 and count in (size, 2 * size) and not float(scale).is_integer():
                raise NotImplementedError(f"PyTorch's kernels disagree on the scale {scale} at this size. Give size=")
    x = widened(x)
    for axis, scale in reversed(list(enumerate(scales, 2))):
        x = resize_axis(x, axis, out.shape[axis], scale, aligns_corners)
    return x


for _names, _resize_axis in {
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d": functools.partial(_nearest, 0),
    "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d": functools.partial(_nearest, 0.5),
    "upsample_linear1d upsample_bilinear2d upsample_trilinear3d": functools.partial(_interpolated, 2),
    "upsample_bicubic2d": functools.partial(_interpolated, 4),
    "_upsample_bilinear2d_aa": functools.partial(_antialiased, lambda distance: 1 - distance, 1),
    "_upsample_bicubic2d_aa": functools.partial(_antialiased, functools.partial(_cubic, -0.5), 2),
    "_upsample_lanczos2d_aa": functools.partial(_antialiased, lambda x: jnp.sinc(x) * jnp.sinc(x / 3), 3),
}.items():
    rule(_names)(functools.partial(_resize, _resize_axis, "nearest" in _names))


def _padded(place: Array, size: Array, padding: int, aligns_corners: bool) -> Array:
    """A position outside the image stays there (padding 0), or goes to the border (1), or is reflected (2)."""
    if padding == 2:
        low, span = (0, size - 1) if aligns_corners else (-0.5, size)
        place, period = (place - low) * where(place < low, -jnp.ones_like(place), 1), jnp.maximum(span, 1)
        rest, is_flipped = lax.rem(place, broadcast(period, place.shape)), jnp.floor(place / period) % 2 == 1
        place = where(is_flipped, span - rest, rest) + low
    return where(place <= 0, 0, where(place >= size - 1, size - 1, place)) if padding else place


def _taps(place: Array, size: Array, mode: int, *padding: Any) -> list[tuple[Array, Any]]:
    """The neighbours of a position and their weights: linear (mode 0), nearest (1) or cubic (2)."""
    if mode == 2:
        first = jnp.floor(place)
        distances = place - first + 1, place - first, first + 1 - place, first + 2 - place
        return [(_padded(first + i, size, *padding), _cubic(-0.75, d)) for i, d in enumerate(distances, -1)]
    place = _padded(place, size, *padding)
    first = jnp.floor(place)
    return [(jnp.round(place), 1)] if mode else [(first, first + 1 - place), (first + 1, place - first)]


@rule("grid_sampler grid_sampler_2d grid_sampler_3d")
def grid_sample(out: Out, x: Array, grid: Array, mode: int, padding: int, aligns_corners: bool) -> Array:
    x, grid, taps = jnp.moveaxis(widened(x), 1, -1), widened(grid), []
    x = reshape(x, (grid.shape[0], *x.shape[1:]))
    sizes = [convert(size, grid.dtype) for size in x.shape[1:-1]]
    for i, size in enumerate(sizes):
        unit = grid[..., len(sizes) - 1 - i] + 1
        place = unit / 2 * (size - 1) if aligns_corners else (unit * size - 1) / 2
        taps.append(_taps(place, size, mode, padding, aligns_corners))
    terms = []
    for corner in itertools.product(*taps):
        places, weights = zip(*corner, strict=True)
        nearest = [jnp.clip(stop_gradient(place), 0, size - 1) for place, size in zip(places, sizes, strict=True)]
        is_inside = functools.reduce(jnp.logical_and, map(jnp.equal, places, nearest))
        values = Places.of(x, dict(enumerate(nearest, 1)), is_in_range=True, batch_axes=(0,)).read(x)
        terms.append(where(is_inside[..., None], values * convert(math.prod(weights), x.dtype)[..., None], 0))
    return jnp.moveaxis(functools.reduce(lax.add, terms), -1, 1)
