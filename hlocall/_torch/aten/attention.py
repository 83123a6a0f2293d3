"""Scaled dot-product attention, as one named function of plain ops: a product, a softmax and a product."""

import functools
import math
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from hlocall._torch.aten.activations import safe_softmax, softmax
from hlocall._torch.aten.arrays import broadcast, iota, reshape, where, with_size
from hlocall._torch.aten.draws import dropout
from hlocall._torch.aten.dtypes import BOOL, convert, working_type
from hlocall._torch.aten.products import contract
from hlocall._torch.aten.registry import Out, Size, rule
from hlocall._torch.aten.sizes import are_static


@rule("scaled_dot_product_attention")
def attention(
    out: Out, q: Array, k: Array, v: Array, mask: Any, rate: float, is_causal: bool, *, scale: Any, enable_gqa: bool
) -> Array:
    if enable_gqa:
        k, v = (_with_heads(x, q.shape[-3]) for x in (k, v))
    dtype, width = working_type(q.dtype), q.shape[-1]
    if scale is None:
        scale = 1 / math.sqrt(max(width, 1)) if are_static(width) else lax.rsqrt(convert(width, dtype))
    return scaled_dot_product_attention(q, k, v, mask, convert(scale, dtype), rate, bool(is_causal))


def _with_heads(x: Array, heads: Size) -> Array:
    """Each head of the keys or values serves several neighbouring heads of the queries."""
    if x.shape[-3] == heads:
        return x
    shared = broadcast(x[..., None, :, :], (*x.shape[:-2], heads // x.shape[-3], *x.shape[-2:]))
    return reshape(shared, with_size(x.shape, -3, heads))


@functools.partial(jax.jit, static_argnums=(5, 6))
def scaled_dot_product_attention(
    q: Array, k: Array, v: Array, mask: Array | None, scale: Array, rate: float, is_causal: bool
) -> Array:
    scores = contract(q, k, -1, scale.dtype) * scale
    if is_causal:
        scores = where(iota(scores.shape[-2:], 0) >= iota(scores.shape[-2:], 1), scores, -np.inf)
    if mask is not None and mask.dtype == BOOL:
        scores = where(mask, scores, -np.inf)
    elif mask is not None:
        scores += broadcast(convert(mask, scores.dtype), scores.shape)
    like = Out(scores.shape, scores.dtype)
    weights = (softmax if mask is None else safe_softmax)(like, scores, -1)
    weights = dropout([like], weights, rate, True)[0] if rate else weights
    return contract(convert(weights, v.dtype), v, -2)
