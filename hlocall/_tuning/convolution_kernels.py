"""Ways to compute a convolution and its two gradients, and the choice among them on a CPU.

The three arrays are `x: [batch, *places, features]`, `w: [outputs, features of a group, *taps]` and
`y: [batch, *places, outputs]`. A way gives one of them from the other two: `y` is the convolution, and `x` or
`w` is the gradient for the cotangent `y`. All add up the same products, in other orders.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hlocall._jax.utils import interpret

_MOST_TAPS = 64  # That are written out one by one. The time to compile grows with them.
_MOST_GROUPS = 32  # Likewise.
_LONGEST_RUN = 32  # Places of a row that one step of a loop handles.


class Convolution(NamedTuple):
    """Shapes and settings. `wanted` names the array to compute."""

    wanted: str
    x: tuple[int, ...]
    w: tuple[int, ...]
    y: tuple[int, ...]
    strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    x_dilations: tuple[int, ...]
    dilations: tuple[int, ...]
    has_taps_last: bool  # Whether `w` lies in memory in the order of its axes, and is not a transpose.
    precision: Any = None

    @property
    def given(self) -> str:
        return "xwy".replace(self.wanted, "")

    def resized(self, axes: dict[str, int], resize: Callable[[int], int]) -> "Convolution":
        """With another size on one axis of each named array."""
        shapes: Any = {name: list(getattr(self, name)) for name in axes}
        for name, axis in axes.items():
            shapes[name][axis] = resize(shapes[name][axis])
            shapes[name] = tuple(shapes[name])
        return self._replace(**shapes)

    @property
    def grouped_axes(self) -> dict[str, int]:
        return {"x": len(self.x) - 1, "w": 0, "y": len(self.y) - 1}

    @property
    def groups(self) -> int:
        return self.x[-1] // self.w[1]

    @property
    def taps(self) -> int:
        return math.prod(self.w[2:])

    @property
    def has_few_places(self) -> bool:
        """Whether the patches of `x` are no larger than `w`."""
        return math.prod(self.y[:-1]) <= self.w[0] // self.groups

    @property
    def is_tiling(self) -> bool:
        """Whether the windows lie side by side."""
        return self.strides == self.w[2:] and set(self.dilations) == {1}


Way = Callable[[Convolution, Array, Array], Array]


def best_on_cpu(c: Convolution) -> Way:
    """The conditions come from timing XLA's kernels. docs/tuning.md gives the reasons."""
    width, has_few_taps = c.w[1], c.taps <= _MOST_TAPS
    if width == 1 and c.w[0] == c.groups > 1:
        return depthwise_by_rows if c.wanted == "w" else depthwise_by_taps if has_few_taps else plain
    if set(c.x_dilations) == {1}:
        overlaps_little = c.wanted == "w" and c.taps <= 2 * math.prod(c.strides)
        has_small_patches = overlaps_little or (c.has_few_places and c.has_taps_last)
        if c.is_tiling or c.taps == 1 or (has_few_taps and has_small_patches):
            return by_patches
    if c.groups == 1:
        return plain
    if c.wanted == "w":
        return by_loop_over_taps
    is_spread = c.wanted == "x" and set(c.strides) != {1}
    if c.groups <= _MOST_GROUPS and width >= (8 if is_spread else 16):
        return by_groups
    return by_patches if is_spread and has_few_taps else plain


def _from_forward(forward: Way) -> Way:
    """A way to all three arrays, from one to `y`."""

    def way(c: Convolution, a: Array, b: Array) -> Array:
        if c.wanted == "y":
            return forward(c, a, b)
        like = jax.ShapeDtypeStruct(getattr(c, c.wanted), a.dtype)
        linear = (lambda x: forward(c, x, a)) if c.wanted == "x" else (lambda w: forward(c, a, w))
        return jax.linear_transpose(linear, like)(b)[0]

    return way


@_from_forward
def plain(c: Convolution, x: Array, w: Array) -> Array:
    image = (0, x.ndim - 1, *range(1, x.ndim - 1))
    numbers = lax.ConvDimensionNumbers(image, tuple(range(w.ndim)), image)
    window = c.strides, c.padding, c.x_dilations, c.dilations
    return lax.conv_general_dilated(x, w, *window, numbers, c.groups, precision=c.precision)


def in_library_layout(way: Callable[[Array, Array], Array], a: Array, b: Array) -> Array:
    """`way(a, b)`, with the features last in each of its convolutions, the gradients' too.

    XLA calls its fast library only for that layout, and inside a loop or a branch it does not change to that itself.
    """

    def turn(eqn: Any, operands: list[Array]) -> Array | None:
        return _turned(*operands, **eqn.params) if eqn.primitive is lax.conv_general_dilated_p else None

    return interpret(jax.make_jaxpr(way)(a, b), [a, b], turn)[0]


def _turned(x: Array, w: Array, *, dimension_numbers: Any, **params: Any) -> Array:
    (lhs, (outputs, inputs, *taps), result), last = dimension_numbers, x.ndim - 1
    x, w = x.transpose(lhs[0], *lhs[2:], lhs[1]), w.transpose(*taps, inputs, outputs)
    image = (0, last, *range(1, last))
    numbers = lax.ConvDimensionNumbers(image, (last, last - 1, *range(last - 1)), image)
    y = lax.conv_general_dilated_p.bind(x, w, dimension_numbers=numbers, **params)
    return y.transpose(np.argsort([result[0], *result[2:], result[1]]))


def _pad(x: Array, widths: Sequence[tuple[int, int, int]]) -> Array:
    return lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), *widths, (0, 0, 0)])


def _padded(c: Convolution, x: Array) -> Array:
    return _pad(x, [(low, high, gap - 1) for (low, high), gap in zip(c.padding, c.x_dilations, strict=True)])


def shifted(
    x: Array, taps: Sequence[int], dilations: Sequence[int], strides: Sequence[int], counts: Sequence[int]
) -> Iterator[Array]:
    """For each tap of a window in row-major order, the elements that it reads at all of the window's places."""
    for tap in np.ndindex(*taps):
        starts = np.multiply(tap, dilations)
        yield lax.slice(x, starts.tolist(), (starts + np.subtract(counts, 1) * strides + 1).tolist(), strides)


def _shifted(c: Convolution, x: Array, strides: Sequence[int], shape: Sequence[int]) -> Iterator[Array]:
    return shifted(x, (1, *c.w[2:], 1), (1, *c.dilations, 1), (1, *strides, 1), shape)


@_from_forward
def by_patches(c: Convolution, x: Array, w: Array) -> Array:
    """One matrix product for each group. Whichever of `w` and the patches is the larger is not transposed."""
    x, (batch, *counts, _), groups, features = _padded(c, x), c.y, c.groups, c.w[1]
    order = "gpct" if c.has_few_places and c.has_taps_last else "gptc"
    if c.is_tiling:
        x = lax.slice(x, (0,) * x.ndim, (batch, *np.multiply(counts, c.strides), x.shape[-1]))
        x = x.reshape(batch, *itertools.chain(*zip(counts, c.strides, strict=True)), -1)
        x = x.transpose(0, *range(1, x.ndim - 1, 2), *range(2, x.ndim - 1, 2), x.ndim - 1)
        patches = jnp.einsum(f"ptgc->{order}", x.reshape(-1, c.taps, groups, features))
    else:
        columns = _shifted(c, x, c.strides, (batch, *counts, x.shape[-1]))
        patches = jnp.stack([a.reshape(-1, groups, features).swapaxes(0, 1) for a in columns], order.index("t"))
    w = jnp.einsum(f"gpct->{order}", w.reshape(groups, -1, features, c.taps))
    patches, w = (a.reshape(*a.shape[:2], -1) for a in (patches, w))
    if groups == 1:
        return lax.dot_general(patches[0], w[0], (((1,), (1,)), ((), ())), c.precision).reshape(c.y)
    return lax.dot_general(patches, w, (((2,), (2,)), ((0,), (0,))), c.precision).swapaxes(0, 1).reshape(c.y)


def by_groups(c: Convolution, a: Array, b: Array) -> Array:
    """One plain convolution for each group."""
    axes = c.grouped_axes
    parts = (jnp.split(array, c.groups, axes[name]) for name, array in zip(c.given, (a, b), strict=True))
    one = functools.partial(plain, c.resized(axes, lambda n: n // c.groups))
    return lax.concatenate(list(map(one, *parts)), axes[c.wanted])


def by_loop_over_taps(c: Convolution, x: Array, y: Array) -> Array:
    """The gradient of `w`, as one matrix product for each tap and group. XLA's own multiplies all groups with all."""
    x, y = (jnp.moveaxis(a.reshape(*a.shape[:-1], c.groups, -1), -2, 0) for a in (_padded(c, x), y))
    sizes = (*x.shape[:2], *((n - 1) * stride + 1 for n, stride in zip(c.y[1:], c.strides, strict=False)), c.w[1])

    def product(start: Array) -> Array:
        a = lax.slice(lax.dynamic_slice(x, list(start), sizes), (0,) * x.ndim, sizes, (1, 1, *c.strides, 1))
        return jnp.einsum("gpo,gpc->goc", *(b.reshape(c.groups, -1, b.shape[-1]) for b in (y, a)))

    starts = np.array([(0, 0, *np.multiply(tap, c.dilations), 0) for tap in np.ndindex(*c.w[2:])], np.uint32)
    return jnp.moveaxis(lax.map(product, starts), 0, -1).reshape(c.w)


def depthwise_by_taps(c: Convolution, a: Array, b: Array) -> Array:
    """A sum of shifted products, which XLA makes one loop of. For `x`, it slides the reversed `w` over a spread `y`."""
    if c.wanted == "y":
        return _sum_of_taps(c, _padded(c, a), b, c.strides, c.y)
    widths = []
    for size, count, taps, stride, (low, _), x_gap, gap in zip(
        c.x[1:], c.y[1:], c.w[2:], c.strides, c.padding, c.x_dilations, c.dilations, strict=False
    ):
        widths.append(((taps - 1) * gap - low, (size - 1) * x_gap + low - (count - 1) * stride, stride - 1))
    return _sum_of_taps(c, _pad(b, widths), lax.rev(a, range(2, a.ndim)), c.x_dilations, c.x)


def _sum_of_taps(c: Convolution, padded: Array, w: Array, strides: Sequence[int], shape: Sequence[int]) -> Array:
    def total(padded: Array, rows: Array) -> Array:
        taps = enumerate(_shifted(c, padded, strides, shape))
        return functools.reduce(lax.add, (a * lax.broadcast(rows[tap], shape[:-1]) for tap, a in taps))

    # The first branch never runs. XLA fuses nothing across a conditional, whereas it drops a barrier and would then
    # compute the operands again for each tap, and the sum again for each op that reads it.
    never = w.ravel()[0] > np.inf
    return lax.cond(never, lambda *_: jnp.zeros(shape, w.dtype), total, padded, w.reshape(c.groups, c.taps).T)


def depthwise_by_rows(c: Convolution, x: Array, y: Array) -> Array:
    """The gradient of `w`: a loop over runs of places in `y`, each of which adds its window of `x` to a small total.

    One reduction for each tap would read both arrays as many times, and XLA does not vectorise those.
    """
    x, (batch, *counts, features), stride = _padded(c, x), c.y, c.strides[-1]
    spans = [(taps - 1) * gap + 1 for taps, gap in zip(c.w[2:], c.dilations, strict=True)]
    runs, rest = divmod(counts[-1], _LONGEST_RUN)
    total = jnp.zeros((batch, *c.w[2:], features), x.dtype)
    for length, starts in (_LONGEST_RUN, range(0, runs * _LONGEST_RUN, _LONGEST_RUN)), (rest, [runs * _LONGEST_RUN]):
        if not length or not starts:
            continue

        def step(total: Array, place: Any, length: int = length) -> tuple[Array, None]:
            zero = np.uint32(0)
            sizes = (batch, *spans[:-1], spans[-1] + (length - 1) * stride, features)
            corner = (place[i] * np.uint32(s) for i, s in enumerate(c.strides))
            windows = lax.dynamic_slice(x, [zero, *corner, zero], sizes)
            run = lax.dynamic_slice(y, [zero, *place, zero], (batch, *[1] * len(spans[1:]), length, features))
            along = (*[1] * len(spans), length, 1)
            each = shifted(windows, along, (*[1] * len(spans), stride, 1), (1, *c.dilations, 1), total.shape)
            return sum((a * lax.slice_in_dim(run, i, i + 1, axis=-2) for i, a in enumerate(each)), total), None

        places = np.array(list(itertools.product(*map(range, counts[:-1]), starts)), np.uint32)
        total = lax.scan(step, total, places)[0]
    return jnp.moveaxis(total.sum(0), -1, 0).reshape(c.w)
