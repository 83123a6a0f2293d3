"""Matrix products. Operands keep their type and their rank, so 16-bit models multiply in 16 bits."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hlocall._torch.aten.arrays import broadcast, broadcast_shape, iota, operands, reshape, where, with_size
from hlocall._torch.aten.dtypes import INT32, convert, is_floating
from hlocall._torch.aten.markers import marker
from hlocall._torch.aten.registry import Out, rule


def contract(a: Array, b: Array, axis: int, dtype: Any = None) -> Array:
    """The product of the last axis of `a` and this axis of `b`, which is -1 or -2. Leading axes are broadcast."""
    b = reshape(b, with_size(b.shape, axis, a.shape[-1]))
    batch: tuple[int, ...] = ()
    if b.ndim > 2 and a.ndim > 1:
        shape = broadcast_shape(a.shape[:-2], b.shape[:-2])
        a, b, batch = broadcast(a, shape + a.shape[-2:]), broadcast(b, shape + b.shape[-2:]), tuple(range(len(shape)))
    numbers = ((a.ndim - 1,), (axis % b.ndim,)), (batch, batch)
    return lax.dot_general(a, b, numbers, preferred_element_type=dtype or a.dtype)


@rule("mm bmm matmul mv dot _int_mm")
def matmul(out: Out, a: Array, b: Array) -> Array:
    if not is_floating(out):
        a, b = convert(a, out.dtype), convert(b, out.dtype)
    if min(a.ndim, b.ndim) > 1 and a.shape[-1] == 1:  # As for rotary angles, which neither TF32 nor `astype` may round.
        return lax.mul(*operands(out, a, b))
    return contract(a, b, -2 if b.ndim > 1 else -1, out.dtype)


rule("vdot")(lambda out, a, b: matmul(out, jnp.conj(a), b))


@rule("linear")
def linear(out: Out, x: Array, weight: Array, bias: Array | None) -> Array:
    """The product is rounded before the bias is added. A float32 product would have float32 ones in its gradient."""
    product = contract(x, weight, -1)
    return product if bias is None else lax.add(*operands(out, product, bias))


@rule("bilinear")
def bilinear(out: Out, a: Array, b: Array, weight: Array, bias: Array | None) -> Array:
    product = jnp.einsum("...i,oij,...j->...o", a, weight, b, optimize=[(0, 1), (0, 1)])
    return product if bias is None else lax.add(*operands(out, product, bias))


def _scaled_sum(out: Out, x: Array, product: Array, beta: Any, alpha: Any) -> Array:
    """Where `beta` is zero, `x` is not read, and may hold NaN."""
    x, product, x_scale, product_scale = operands(out, x, product, beta, alpha)
    product = product if isinstance(alpha, int | float) and alpha == 1 else product * product_scale
    if isinstance(beta, int | float) and beta in (0, 1):
        return product + x if beta else product
    return product + x * x_scale


rule("addmm addmv baddbmm")(lambda out, x, a, b, beta, alpha: _scaled_sum(out, x, matmul(out, a, b), beta, alpha))


@rule("addbmm")
def addbmm(out: Out, x: Array, a: Array, b: Array, *, beta: Any, alpha: Any) -> Array:
    return _scaled_sum(out, x, lax.dot_general(a, b, (((0, 2), (0, 1)), ((), ()))), beta, alpha)


@rule("_grouped_mm transformers::grouped_mm_fallback")
def grouped_product(out: Out, a: Array, b: Array, ends: Array | None = None, bias: Array | None = None) -> Array:
    """`ends` cuts an axis into groups: the rows of `a`, the columns of `b`, or the contracted axis of two matrices.

    Rows and columns past the last group, which PyTorch leaves unset, are zero.
    """
    if bias is not None:
        raise NotImplementedError("it has a bias. Add that afterwards")
    if ends is None:
        return matmul(out, a, b)
    ends = convert(ends, INT32)
    starts = jnp.concatenate([np.zeros(1, INT32), ends[:-1]])
    if b.ndim == 3:
        return marker("ragged_dot", a, b, ends - starts, like=Out(out.shape, a.dtype))
    if a.ndim == 3:
        return marker("ragged_dot", b.T, a.mT, ends - starts, like=Out(out.shape[::-1], a.dtype)).T
    places = iota(a.shape[1:])
    return contract(where(((starts[:, None] <= places) & (places < ends[:, None]))[:, None], a, 0), b, -2)
