"""Reads and writes by index, as one gather or one scatter.

An index out of range, where PyTorch raises an error, reads NaN. It writes NaN at the nearest place that exists.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from jax import Array, lax

from hlocall._torch.aten.arrays import broadcast, broadcast_shape, full, iota, where
from hlocall._torch.aten.dtypes import BOOL, INT32, convert, is_inexact, widened, working_type
from hlocall._torch.aten.faults import nan_unless
from hlocall._torch.aten.markers import stop_gradient, with_gradient_of
from hlocall._torch.aten.registry import Size

_IN_BOUNDS = lax.GatherScatterMode.PROMISE_IN_BOUNDS


@dataclasses.dataclass(frozen=True)
class Places:
    """Places in an array, laid out as NumPy's advanced indexing lays them out."""

    starts: Array  # In range. The last axis has one index for each of `axes`.
    axes: tuple[int, ...]
    batch_axes: tuple[int, ...]  # Along these each element keeps its own position, so a split batch stays split.
    shape: tuple[Size, ...]  # Of what is read or written.
    window_axes: tuple[int, ...]  # The axes of `shape` that are taken whole from the array.
    is_valid: Array | None  # None if every index is known to be in range.
    is_unique: bool

    @classmethod
    def of(
        cls,
        x: Array,
        indices: Mapping[int, Array],
        *,
        wraps: bool = False,
        is_unique: bool = False,
        is_in_range: bool = False,
        batch_axes: tuple[int, ...] = (),
    ) -> "Places":
        """`indices` maps axes to their indices. With `wraps`, a negative index counts from the end."""
        indices = dict(sorted(((axis % x.ndim, index) for axis, index in indices.items()), key=lambda item: item[0]))
        axes, block = tuple(indices), broadcast_shape(*(index.shape for index in indices.values()))
        whole = [size for axis, size in enumerate(x.shape) if axis not in axes + batch_axes]
        first = axes[0] if axes[-1] - axes[0] < len(axes) and not batch_axes else 0  # Axes side by side stay in place.
        shape = (*whole[:first], *block, *whole[first:])
        window_axes = (*range(first), *range(first + len(block), len(shape)))
        if any(isinstance(x.shape[axis], int) and x.shape[axis] >= 2**31 - 1 for axis in axes):
            raise NotImplementedError("it indexes an axis that is too long for 32-bit indices")
        columns, is_valid = [], None
        for axis, index in indices.items():
            if not is_in_range:
                index, fits = _checked(index, x.shape[axis], wraps)
                fits = lax.expand_dims(broadcast(fits, block), window_axes)
                is_valid = fits if is_valid is None else is_valid & fits
            columns.append(broadcast(convert(index, INT32), block)[..., None])
        return cls(lax.concatenate(columns, len(block)), axes, batch_axes, shape, window_axes, is_valid, is_unique)

    @classmethod
    def along(cls, x: Array, axis: int, index: Array, **options: Any) -> "Places":
        """As `torch.gather` takes them: `index` along one axis, and each element's own position along the others."""
        others = [i for i in range(x.ndim) if i != axis % x.ndim]
        batch_axes = tuple(i for i in others if index.shape[i] == x.shape[i])
        indices = {i: iota(index.shape, i) for i in others if i not in batch_axes}
        return cls.of(x, {**indices, axis: index}, batch_axes=batch_axes, **options)

    def read(self, x: Array) -> Array:
        """The gradient of a read is a sum, which is taken in the working type unless no place is read twice."""
        if 0 in x.shape:
            return self._spoiled(full(self.shape, 0, x.dtype))
        numbers = lax.GatherDimensionNumbers(self.window_axes, self.axes, self.axes, self.batch_axes, self.batch_axes)
        sizes = [1 if axis in self.axes + self.batch_axes else size for axis, size in enumerate(x.shape)]

        def gather(x: Array) -> Array:
            return lax.gather(x, self.starts, numbers, sizes, unique_indices=self.is_unique, mode=_IN_BOUNDS)

        if self.is_unique or working_type(x.dtype) == x.dtype:
            return self._spoiled(gather(x))
        return self._spoiled(with_gradient_of(gather(x), convert(gather(widened(x)), x.dtype)))

    def write(self, x: Array, updates: Any) -> Array:
        """As in PyTorch, each of several updates to one place gets the whole gradient."""
        if self.is_unique or not is_inexact(x):
            return self.scatter(lax.scatter, x, updates)
        value = self.scatter(lax.scatter, stop_gradient(x), stop_gradient(convert(updates, x.dtype)))
        return with_gradient_of(value, self.scatter(lax.scatter_add, where(self.mask(x), 0, x), updates))

    def mask(self, x: Array) -> Array:
        """True at these places."""
        return self.unchecked().scatter(lax.scatter, full(x.shape, False, BOOL), True)

    def unchecked(self) -> "Places":
        return dataclasses.replace(self, is_valid=None)

    def add(self, x: Array, updates: Any) -> Array:
        """The sum is taken in PyTorch's working type."""
        return convert(
            self.scatter(lax.scatter_max if x.dtype == BOOL else lax.scatter_add, widened(x), updates), x.dtype
        )

    def scatter(self, scatter: Callable[..., Array], x: Array, updates: Any) -> Array:
        updates = self._spoiled(convert(broadcast(widened(convert(updates, x.dtype)), self.shape), x.dtype))
        if 0 in x.shape or 0 in self.shape:
            return x
        numbers = lax.ScatterDimensionNumbers(self.window_axes, self.axes, self.axes, self.batch_axes, self.batch_axes)
        return scatter(x, self.starts, updates, numbers, unique_indices=self.is_unique, mode=_IN_BOUNDS)

    def _spoiled(self, values: Array) -> Array:
        return values if self.is_valid is None else nan_unless(self.is_valid, values)


def _checked(index: Array, size: Size, wraps: bool) -> tuple[Array, Array]:
    """The nearest index in range, and whether the index was in range."""
    if index.dtype.itemsize > INT32.itemsize:
        index = lax.clamp(convert(-size - 1, index.dtype), index, convert(size, index.dtype))
    index, size = convert(index, INT32), convert(size, INT32)
    index = lax.select(index < 0, index + size, index) if wraps else index
    nearest = lax.clamp(convert(0, INT32), index, size - 1)
    return nearest, (nearest == index) & (size > 0)


def take(x: Array, axis: int, index: Array) -> Array:
    """`x` at indices along one axis, which the rule has computed to be in range."""
    return Places.of(x, {axis: index}, is_in_range=True).read(x)


def take_along(x: Array, axis: int, index: Array) -> Array:
    """Likewise, for indices with the rank of `x`."""
    return Places.along(x, axis, index, is_in_range=True).read(x)
