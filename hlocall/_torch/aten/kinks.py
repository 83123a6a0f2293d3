"""Maxima, clamps and fake quantisation, with the slopes on their kinks that the installed PyTorch has.

Releases of PyTorch differ there, so those slopes are measured on eager PyTorch. Each rule chooses with `where`, as
PyTorch's backward does: an infinite cotangent then gives no NaN where the slope is zero.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from hlocall._torch.aten.arrays import along, operands, where
from hlocall._torch.aten.dtypes import FLOAT32, convert, is_floating, widened
from hlocall._torch.aten.markers import stop_gradient, with_gradient_of
from hlocall._torch.aten.registry import Out, rule

aten = torch.ops.aten


@functools.cache
def slopes_at(op: Callable[..., torch.Tensor], point: tuple[float | None, ...], tensors: int = 1) -> list[float]:
    """PyTorch's slopes in the first few arguments, which are given to the op as tensors."""
    with torch.inference_mode(False), torch.enable_grad():
        args = [
            None if x is None else torch.tensor(float(x), device="cpu", requires_grad=True) for x in point[:tensors]
        ]
        moving = [x for x in args if x is not None]
        return [float(x) for x in torch.autograd.grad(op(*args, *point[tensors:]), moving, materialize_grads=True)]


def _extremum(is_larger: bool, a: Array, b: Array, shares: list[float], skips_nan: bool = False) -> Array:
    """`shares` are the slopes in the two operands at a tie."""
    if not is_floating(a):
        return jnp.maximum(a, b) if is_larger else jnp.minimum(a, b)
    chosen = where((a > b if is_larger else a < b) | (b != b if skips_nan else a != a), a, b)
    return with_gradient_of(chosen, where(a == b, shares[0] * a + shares[1] * b, chosen))


def _of_two(op: Any, is_larger: bool, skips_nan: bool, out: Out, a: Array, b: Array) -> Array:
    a, b = operands(out, a, b)
    return _extremum(is_larger, a, b, slopes_at(op, (0, 0), 2), skips_nan)


for _name in "maximum minimum fmax fmin".split():
    rule(_name)(functools.partial(_of_two, getattr(aten, _name), "max" in _name, _name.startswith("f")))


rule("max.other")(functools.partial(_of_two, aten.maximum, True, False))
rule("min.other")(functools.partial(_of_two, aten.minimum, False, False))


def _bounded(x: Array, bound: Any, is_lower: bool, slope: float) -> Array:
    """`x` within a bound that has no gradient. `slope` is the one on the bound."""
    bound = convert(bound, x.dtype)
    if not is_floating(x):
        return jnp.maximum(x, bound) if is_lower else jnp.minimum(x, bound)
    if slope not in (0, 1):
        return _extremum(is_lower, x, jnp.broadcast_to(bound, x.shape), [slope, 0])
    is_outside = (lax.lt if slope else lax.le)(*((x, bound) if is_lower else (bound, x)))
    return where(is_outside | (bound != bound), bound, x)


@rule("clamp.default")
def clamp(out: Out, x: Array, low: Any, high: Any, op: Any = aten.clamp) -> Array:
    x, point = convert(x, out.dtype), (None if low is None else 0, None if high is None else 1)
    x = x if low is None else _bounded(x, low, True, *slopes_at(op, (0, *point)))
    return x if high is None else _bounded(x, high, False, *slopes_at(op, (1, *point)))


@rule("hardtanh")
def hardtanh(out: Out, x: Array, low: Any, high: Any) -> Array:
    return clamp(out, x, low, high, aten.hardtanh)


def _clamp_one_side(op: Any, is_lower: bool, out: Out, x: Array, bound: Any) -> Array:
    if isinstance(bound, jax.Array):
        return _of_two(op, is_lower, False, out, x, bound)
    return _bounded(convert(x, out.dtype), bound, is_lower, *slopes_at(op, (0, 0)))


rule("clamp_min")(functools.partial(_clamp_one_side, aten.clamp_min, True))
rule("clamp_max")(functools.partial(_clamp_one_side, aten.clamp_max, False))


@rule("clamp.Tensor")
def clamp_between_tensors(out: Out, x: Array, low: Array | None, high: Array | None) -> Array:
    """The slopes depend only on the order of the three operands, so they are measured for each order."""
    if low is None or high is None:
        shares = slopes_at(aten.clamp.Tensor, (0, None, 0) if low is None else (0, 0, None), 3)
        x, bound = operands(out, x, high if low is None else low)
        return _extremum(high is None, x, bound, shares)
    arrays = operands(out, x, low, high)
    value = jnp.minimum(jnp.maximum(*arrays[:2]), arrays[2])
    if not is_floating(out):
        return value

    def order(x: Any, low: Any, high: Any) -> Any:
        pairs = (x, low), (x, high), (low, high)
        return sum(3**i * (np.int32(1) * (a >= b) + np.int32(1) * (a > b)) for i, (a, b) in enumerate(pairs))

    table = np.zeros((3, 27), value.dtype)
    for point in itertools.product(range(3), repeat=3):
        table[:, order(*point)] = slopes_at(aten.clamp.Tensor, point, 3)
    slopes = [jnp.asarray(row)[order(*arrays)] for row in table]
    terms = [where(slope == 0, 0, x) * slope for slope, x in zip(slopes, arrays, strict=True)]
    return with_gradient_of(value, terms[0] + terms[1] + terms[2])


@rule("fake_quantize_per_tensor_affine_cachemask _fake_quantize_per_tensor_affine_cachemask_tensor_qparams")
def fake_quantize(out: list[Out], x: Array, scale: Any, zero_point: Any, *rest: Any) -> tuple[Array, Array]:
    """The gradient passes straight through inside the range."""
    *enabled, low, high = rest
    x, scale, zero_point = widened(x), *(stop_gradient(convert(y, FLOAT32)) for y in (scale, zero_point))
    levels = jnp.round(x * (1 / scale)) + zero_point
    is_inside = (levels >= low) & (levels <= high)
    y = with_gradient_of((jnp.clip(levels, low, high) - zero_point) * scale, where(is_inside, x, 0))
    return (where(enabled[0] >= 1, y, x), is_inside | (enabled[0] < 1)) if enabled else (y, is_inside)


@rule("fake_quantize_per_channel_affine_cachemask")
def fake_quantize_channels(out: list[Out], x: Array, scale: Array, zero_point: Array, axis: int, *bounds: int) -> Any:
    return fake_quantize(out, x, along(scale, axis, x.ndim), along(zero_point, axis, x.ndim), *bounds)
