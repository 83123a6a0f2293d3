"""Ops that make a tensor, or copy one."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hlocall._torch.aten.arrays import broadcast, full, iota, operands, reshape, where
from hlocall._torch.aten.dtypes import BOOL, convert, is_complex, is_inexact, working_type
from hlocall._torch.aten.faults import nan_unless
from hlocall._torch.aten.markers import stop_gradient
from hlocall._torch.aten.registry import Out, rule

rule("alias alias_copy clone _to_copy lift lift_fresh lift_fresh_copy _lazy_clone _pin_memory")(lambda out, x: x)
rule("type_as")(lambda out, x, other: x)
rule("prims::convert_element_type")(lambda out, x: x)
rule("detach detach_copy")(lambda out, x: stop_gradient(x))
rule("copy fill")(lambda out, x, source: operands(out, source)[0])
rule("full full_like")(lambda out, size, value: full(out.shape, value, out.dtype))
rule("new_full")(lambda out, x, size, value: full(out.shape, value, out.dtype))
rule("scalar_tensor")(lambda out, value: value)


def _filled(value: int, out: Out, *args: Any, **options: Any) -> Array:
    return full(out.shape, value, out.dtype)


rule("ones ones_like new_ones")(functools.partial(_filled, 1))
rule("zeros zeros_like new_zeros zero _efficientzerotensor")(functools.partial(_filled, 0))
rule("empty empty_like new_empty empty_strided new_empty_strided empty_permuted")(functools.partial(_filled, 0))
rule("eye")(lambda out, *sizes: iota(out.shape, 0) == iota(out.shape, 1))


@rule("arange")
def arange(out: Out, *bounds: Any) -> Array:
    """PyTorch steps in float64, which a float32 module may not hold. So steps that are not whole become a constant."""
    start, step = (0, 1) if len(bounds) == 1 else (bounds[0], bounds[2] if len(bounds) > 2 else 1)
    is_whole = not any(isinstance(x, float) and not x.is_integer() for x in (start, step))
    if not is_whole and is_inexact(out) and all(isinstance(x, int | float) for x in (start, step, *out.shape)):
        return jnp.asarray((start + step * np.arange(out.shape[0])).astype(out.dtype))
    dtype = working_type(out.dtype)
    return iota(out.shape, 0, dtype) * convert(step, dtype) + convert(start, dtype)


@rule("prims::iota")
def steps(out: Out, length: int, *, start: int, step: int, requires_grad: bool) -> Array:
    return arange(out, start, None, step)


@rule("linspace")
def linspace(out: Out, start: Any, end: Any, count: Any) -> Array:
    """Each half counts from its own end. PyTorch gives the ends no gradient."""
    dtype = working_type(out.dtype) if is_inexact(out) else np.dtype(np.float64)
    start, end = (
        stop_gradient(convert(convert(x, dtype if is_inexact(out) else out.dtype), dtype)) for x in (start, end)
    )
    places, last = iota(out.shape), convert(count - 1, np.int32)
    step = (end - start) / convert(jnp.maximum(last, 1), dtype)
    is_early = (places < (last + 1) // 2) | (last == 0)
    return where(is_early, start + step * convert(places, dtype), end - step * convert(last - places, dtype))


@rule("logspace")
def logspace(out: Out, start: Any, end: Any, count: Any, base: float) -> Array:
    dtype = working_type(out.dtype) if is_inexact(out) else np.dtype(np.float64)
    start, end = (x if is_inexact(out) else convert(x, out.dtype) for x in (start, end))
    return jnp.power(convert(base, dtype), linspace(Out(out.shape, dtype), start, end, count))


@rule("hamming_window")
def cosine_window(out: Out, size: Any, is_periodic: bool = True, alpha: float = 0.54, beta: float = 0.46) -> Array:
    dtype = working_type(out.dtype)
    angles = iota(out.shape, 0, dtype) * (2 * np.pi / jnp.maximum(convert(size - 1 + is_periodic, dtype), 1))
    return where(convert(size, np.int32) == 1, 1, alpha - beta * lax.cos(angles))


rule("hann_window")(lambda out, size, is_periodic=True: cosine_window(out, size, is_periodic, 0.5, 0.5))


@rule("one_hot")
def one_hot(out: Out, labels: Array, classes: int) -> Array:
    is_hit = broadcast(labels[..., None], out.shape) == iota(out.shape, -1, labels.dtype)
    return nan_unless(jnp.any(is_hit, -1), is_hit)


@rule("view.dtype view_copy.dtype")
def reinterpret(out: Out, x: Array) -> Array:
    if x.dtype == out.dtype:
        return stop_gradient(x)
    x = stop_gradient(jnp.stack([x.real, x.imag], -1) if is_complex(x) else x)
    x = convert(x, np.uint8) if x.dtype == BOOL else x
    dtype = np.dtype(np.uint8) if out.dtype == BOOL else np.finfo(out.dtype).dtype if is_complex(out) else out.dtype
    shape = (*out.shape, 2) if is_complex(out) else out.shape
    if dtype.itemsize > x.dtype.itemsize:
        x = reshape(x, (*shape, dtype.itemsize // x.dtype.itemsize))
    y = reshape(lax.bitcast_convert_type(x, dtype), shape)
    return lax.complex(y[..., 0], y[..., 1]) if is_complex(out) else y
