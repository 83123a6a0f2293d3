"""Pool by comparing or adding shifted arrays, on a CPU, where XLA's gradient is a scatter of single elements.

    y = reduce_window(x, -inf) with maximum
    ->  y = hlocall.pool(x)

For a small window with no dilation or cropping. Exact, but for the order of a sum. Of equal maxima the first has the
gradient, as in XLA.
"""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hlocall._ir import Block, Builder, Op, rewrite_everywhere
from hlocall._jax.custom_jvp import custom_jvp
from hlocall._ops import Region, rule
from hlocall._ops.monoids import monoid_of
from hlocall._ops.windows import Window
from hlocall._tuning.convolution_kernels import shifted

_MOST_TAPS = 25


def choose_pooling(entry: Block) -> Block:
    return rewrite_everywhere(entry, _choose, "stablehlo.reduce_window")


def _choose(builder: Builder, op: Op) -> Op | None:
    x, monoid = op.operands[0], monoid_of(op.regions[0])
    if not monoid or monoid.name not in ("add", "maximum") or not monoid.is_identity(op.operands[1]):
        return None
    window = Window.of(op, len(x.shape))
    is_image = len(x.shape) > 2 and window.dimensions[0] == window.dimensions[-1] == 1
    is_small = window.is_plain and 1 < math.prod(window.dimensions) <= _MOST_TAPS and x.type.size * op.type.size > 0
    is_float = x.type.dtype == op.type.dtype and op.type.dtype in (np.float32, np.float64)
    if not (is_image and is_small and is_float) or window.cumulative(x.shape):
        return None
    return op.replace(name="hlocall.pool", operands=(x,), attributes={"window": window})


@rule("hlocall.pool", attributes="window")
def pool(op: Op, body: Region, x: Array) -> Array:
    window, monoid = op["window"], monoid_of(body.block)
    assert monoid

    def taps(x: Array, fill: Any) -> list[Array]:
        padded = lax.pad(x, np.array(fill, x.dtype), [(low, high, 0) for low, high in window.padding])
        return list(shifted(padded, window.dimensions, window.dilations, window.strides, op.type.shape))

    def by_taps(x: Array) -> Array:
        return functools.reduce(monoid.combine, taps(x, monoid.identity(x.dtype)))

    largest = custom_jvp(by_taps)

    @largest.defjvp
    def _(primals: Any, tangents: Any) -> Any:
        best, *others = taps(lax.stop_gradient(primals[0]), -np.inf)
        chosen = jnp.zeros(best.shape, np.int8)
        for tap, other in enumerate(others, 1):
            keep = best >= other
            best, chosen = lax.select(keep, best, other), jnp.where(keep, chosen, np.int8(tap))
        first, *rest = (lax.select(chosen == tap, t, jnp.zeros_like(t)) for tap, t in enumerate(taps(tangents[0], 0)))
        return largest(*primals), sum(rest, first)

    def plain(x: Array) -> Array:
        return lax.reduce_window(x, monoid.identity(x.dtype), monoid.combine, *window)

    return lax.platform_dependent(x, cpu=by_taps if monoid.name == "add" else largest, default=plain)
