"""Convolutions, in PyTorch's layouts."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from hlocall._torch.aten.arrays import along, full, operands
from hlocall._torch.aten.dtypes import convert
from hlocall._torch.aten.registry import Out, Size, rule


def for_each_axis(rank: int, *options: Any) -> list[list[Size]]:
    """An option that is given once holds for every axis."""
    lists = (list(x) if isinstance(x, Sequence) else [x] for x in options)
    return [x * rank if len(x) == 1 else x for x in lists]


@rule("convolution _convolution")
def convolution(out: Out, x: Array, kernel: Array, bias: Array | None, *options: Any) -> Array:
    stride, padding, dilation, is_transposed, extra, groups = options[:6]
    stride, padding, dilation, extra = for_each_axis(rank := x.ndim - 2, stride, padding, dilation, extra)
    x, kernel, spacing, widths = (
        convert(x, out.dtype),
        convert(kernel, out.dtype),
        [1] * rank,
        [(p, p) for p in padding],
    )
    if is_transposed:  # The operand is spread out by the stride, and the kernel is mirrored.
        inputs, outputs, *window = kernel.shape
        kernel = jnp.swapaxes(kernel.reshape(groups, inputs // groups, outputs, *window), 1, 2)
        kernel = lax.rev(kernel.reshape(groups * outputs, inputs // groups, *window), range(2, 2 + rank))
        before = [(size - 1) * d - p for size, d, p in zip(window, dilation, padding, strict=True)]
        stride, spacing, widths = spacing, stride, [(b, b + e) for b, e in zip(before, extra, strict=True)]
    if 0 in x.shape:
        y = full(out.shape, 0, out.dtype)
    else:
        y = lax.conv_general_dilated(x, kernel, stride, widths, spacing, dilation, None, groups)
    return y if bias is None else lax.add(*operands(out, y, along(bias, 1, y.ndim)))


def _layer(rank: int, out: Out, x: Array, kernel: Array, bias: Array | None, *options: Any) -> Array:
    """`conv2d` and its like, whose operand may lack the batch axis."""
    stride, padding, dilation, groups = options
    if x.ndim == rank + 1:
        return _layer(rank, Out((1, *out.shape), out.dtype), x[None], kernel, bias, *options)
    return convolution(out, x, kernel, bias, stride, padding, dilation, False, 0, groups)


for _rank in 1, 2, 3:
    rule(f"conv{_rank}d.default")(functools.partial(_layer, _rank))


@rule("conv_tbc")
def time_major_convolution(out: Out, x: Array, kernel: Array, bias: Array, padding: int) -> Array:
    y = lax.conv_general_dilated(x, kernel, [1], [(padding, padding)], dimension_numbers=("HNC", "HIO", "HNC"))
    return lax.add(*operands(out, y, bias))
