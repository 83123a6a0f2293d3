"""Normalisation layers. Their statistics are taken in the working type, in two passes."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from hlocall._torch.aten.arrays import along, reshape, total
from hlocall._torch.aten.dtypes import convert, widened
from hlocall._torch.aten.markers import elementary, stop_gradient
from hlocall._torch.aten.reductions import mean_over
from hlocall._torch.aten.registry import Out, Size, rule


def _standardized(x: Array, axes: tuple[int, ...], eps: float) -> tuple[Array, Array, Array, Array]:
    """The standardised array, the mean, the reciprocal of the deviation, and the variance."""
    centred = x - (mean := mean_over(x, axes))
    scale = lax.rsqrt((variance := mean_over(centred * centred, axes)) + eps)
    return centred * scale, mean, scale, variance


def _affine(x: Array, weight: Array | None, bias: Array | None) -> Array:
    x = x if weight is None else x * convert(weight, x.dtype)
    return x if bias is None else x + convert(bias, x.dtype)


def _by_channel(x: Array, *vectors: Array | None) -> list[Any]:
    return [None if vector is None else along(convert(vector, x.dtype), 1, x.ndim) for vector in vectors]


def _last_axes(x: Array, shape: Sequence[Size]) -> tuple[int, ...]:
    return tuple(range(x.ndim - len(shape), x.ndim))


@rule("native_layer_norm")
def layer_norm(out: Any, x: Array, shape: Sequence[Size], weight: Any, bias: Any, eps: float) -> Any:
    y, mean, scale, _ = _standardized(widened(x), _last_axes(x, shape), eps)
    return _affine(y, weight, bias), lambda: stop_gradient(mean), lambda: stop_gradient(scale)


rule("layer_norm")(lambda out, *args: layer_norm(out, *args[:-1])[0])


@rule("rms_norm")
def rms_norm(out: Out, x: Array, shape: Sequence[Size], weight: Array | None, eps: float | None) -> Array:
    x = widened(x)
    squares = mean_over(x * x, _last_axes(x, shape))
    return _affine(
        x * elementary("rsqrt", squares + (float(jnp.finfo(x.dtype).eps) if eps is None else eps)), weight, None
    )


@rule("native_group_norm")
def group_norm(out: list[Out], x: Array, weight: Any, bias: Any, *options: Any) -> Any:
    *_, groups, eps = options
    grouped = reshape(widened(x), (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    y, mean, scale, _ = _standardized(grouped, tuple(range(2, grouped.ndim)), eps)
    y = reshape(y, x.shape)
    return _affine(y, *_by_channel(y, weight, bias)), mean, scale


rule("group_norm")(lambda out, x, groups, weight, bias, eps, _: group_norm(out, x, weight, bias, groups, eps)[0])


@rule("_native_batch_norm_legit_functional")
def batch_norm(out: list[Out], x: Array, weight: Any, bias: Any, *options: Any) -> Any:
    """The result, two statistics that only PyTorch's backward takes, and the new running mean and variance."""
    *running, is_training, momentum, eps = options
    x, axes = widened(x), (0, *range(2, x.ndim))
    weight, bias = _by_channel(x, weight, bias)
    running = _by_channel(x, *(None if old is None else stop_gradient(old) for old in running))
    if not is_training:
        y = (x - running[0]) * _affine(lax.rsqrt(running[1] + eps), weight, None)
        return _affine(y, None, bias), *(lambda like=like: jnp.zeros(like.shape) for like in out[1:3]), *running
    y, mean, scale, variance = _standardized(x, axes, eps)
    count = convert(math.prod(x.shape[axis] for axis in axes), x.dtype)
    current = mean, variance * count / (count - 1)
    updated = (
        stop_gradient(old * (1 - momentum) + new * momentum)
        for old, new in zip(running, current, strict=False)
        if old is not None
    )
    return _affine(y, weight, bias), stop_gradient(mean), stop_gradient(scale), *updated


rule("_native_batch_norm_legit.no_stats")(batch_norm)


@rule("_native_batch_norm_legit_no_training")
def batch_norm_in_evaluation(out: list[Out], *args: Any) -> Any:
    return batch_norm(out, *args[:5], False, *args[5:])


@rule("_batch_norm_no_update")
def batch_norm_without_update(out: list[Out], *args: Any) -> Any:
    return *batch_norm_in_evaluation(out, *args)[:3], None


@rule("_batch_norm_with_update_functional")
def batch_norm_with_update(out: list[Out], *args: Any) -> Any:
    results = batch_norm(out, *args[:5], True, *args[5:])
    return *results[:3], None, *results[3:]


@rule("_weight_norm_interface")
def weight_norm(out: list[Out], direction: Array, size: Array, dim: int) -> Any:
    direction = widened(direction)
    others = [axis for axis in range(direction.ndim) if axis != dim % direction.ndim]
    norm = lax.sqrt(total(direction * direction, others, True))
    return direction * (convert(size, norm.dtype) / norm), stop_gradient(norm)
