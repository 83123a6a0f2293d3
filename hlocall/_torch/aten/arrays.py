"""What the rules share: array functions that take symbolic sizes on PyTorch's word.

JAX refuses an op on symbolic sizes unless it can prove the op valid. PyTorch has already made that a condition on the
sizes. So where JAX finds no proof, these functions write a marker, which is checked once the sizes are known.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from hlocall._torch.aten.dtypes import INT32, convert, working_type
from hlocall._torch.aten.markers import marker, stop_gradient
from hlocall._torch.aten.registry import F, Out, Size, rule
from hlocall._torch.aten.sizes import are_static, non_negative

Shape = Sequence[Size]


def reshape(x: Array, shape: Shape) -> Array:
    if x.shape == tuple(shape):
        return x
    if math.prod(x.shape) == math.prod(shape):
        return lax.reshape(x, shape)
    return marker("reshape", x, like=Out(tuple(shape), x.dtype))


def flatten(x: Array, start: int = 0) -> Array:
    """The array with its axes from `start` on as one."""
    return reshape(x, (*x.shape[:start], math.prod(x.shape[start:])))


def broadcast(x: Array, shape: Shape) -> Array:
    if x.shape == tuple(shape):
        return x
    axes = range(len(shape) - x.ndim, len(shape))
    x = reshape(x, [1 if size == 1 else shape[axis] for size, axis in zip(x.shape, axes, strict=True)])
    return lax.broadcast_in_dim(x, shape, axes)


def broadcast_shape(*shapes: Shape) -> tuple[Size, ...]:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes), strict=True)
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in columns)


def full(shape: Shape, value: Any, dtype: Any) -> Array:
    return broadcast(convert(value, dtype), shape)


def iota(shape: Shape, axis: int = 0, dtype: Any = INT32) -> Array:
    return lax.broadcasted_iota(dtype, tuple(map(non_negative, shape)), axis % len(shape))


def along(vector: Array, axis: int, rank: int) -> Array:
    """The vector as an array of this rank that varies along one axis."""
    return reshape(vector, with_size([1] * rank, axis, math.prod(vector.shape)))


def with_size(shape: Shape, axis: int, size: Size) -> tuple[Size, ...]:
    return tuple(size if i == axis % len(shape) else old for i, old in enumerate(shape))


def where(condition: Array, a: Any, b: Any) -> Array:
    """In the type of `b`, or of `a` if `b` is a number."""
    dtype = (b if isinstance(b, jax.Array) else a).dtype
    operands = condition, convert(a, dtype), convert(b, dtype)
    shape = broadcast_shape(*(x.shape for x in operands))
    return lax.select(*(broadcast(x, shape) for x in operands))


def stop_gradient_where(condition: Array, x: Array) -> Array:
    """No gradient reaches these elements, not even a NaN."""
    return where(condition, stop_gradient(x), x)


def narrow(x: Array, axis: int, start: Any, size: Size, step: int = 1) -> Array:
    """`size` elements along an axis, which must all exist. `start` is a size, or an array computed from sizes."""
    axis, size = axis % x.ndim, non_negative(size)
    if size == 0:
        return full(with_size(x.shape, axis, 0), 0, x.dtype)
    if size == x.shape[axis]:
        return x
    if are_static(start, size, x.shape[axis]):
        return lax.slice_in_dim(x, start, start + (size - 1) * step + 1, step, axis)
    result = Out(with_size(x.shape, axis, size), x.dtype)
    return marker("slice", x, convert(start, INT32), like=result, dimension=axis, step=step)


def concatenate(parts: Sequence[Array], axis: int) -> Array:
    parts = [reshape(x, with_size(parts[0].shape, axis, x.shape[axis])) for x in parts]
    return lax.concatenate(parts, axis % parts[0].ndim)


def axes_of(x: Array, dims: int | Sequence[int] | None) -> tuple[int, ...]:
    """The axes that a reduction is over. No axes stand for all, and PyTorch lets a scalar have the axis 0."""
    dims = [dims] if isinstance(dims, int) else dims
    return tuple(sorted(dim % x.ndim for dim in dims)) if dims and x.ndim else tuple(range(x.ndim))


def total(x: Array, axes: Sequence[int], keepdims: bool = False) -> Array:
    """A sum in the type of `x`, where `jnp.sum` would take integers to 64 bits."""
    return jnp.sum(x, tuple(axes), keepdims=keepdims, promote_integers=False)


def operands(out: Out, *args: Any, dtype: Any = None) -> list[Array]:
    """The arrays and numbers in the result's shape, and in the type in which PyTorch computes the result.

    They are widened before they are broadcast, so that a gradient is summed in the wider type too.
    """
    return [broadcast(convert(x, dtype or working_type(out.dtype)), out.shape) for x in args]


def elementwise(*names: str) -> Callable[[F], F]:
    """Registers a function of `operands`. It takes no `out`, and gets keyword-only arguments as they are."""

    def register(function: F) -> F:
        rule(*names)(functools.partial(_on_operands, function))
        return function

    return register


def elementwise_rules(table: Mapping[str, Callable[..., Array]]) -> None:
    for names, function in table.items():
        elementwise(names)(function)


def _on_operands(function: Callable[..., Array], out: Out, *args: Any, **options: Any) -> Array:
    return function(*operands(out, *args), **options)
