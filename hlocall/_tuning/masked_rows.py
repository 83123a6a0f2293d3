"""Compute PyTorch's softmax, which gives zeros for a row that is masked whole, with no pass over it but softmax's own.

    y = select(all(x == -inf), 0, hlocall.softmax(x, max(x)))
    ->  y = hlocall.safe_softmax(x)

Exact: a row's weights add up to 0 only if all of it is -inf, and such a row gets the value 0 and no gradient.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hlocall._derivatives.idioms import expand, reduction
from hlocall._ir import Block, Builder, Op, Trait, remove_dead_code, rewrite_everywhere
from hlocall._ir.patterns import comparison, matches, node
from hlocall._jax.custom_jvp import custom_jvp
from hlocall._ops import rule

_equal, _where = comparison("EQ"), node("select")
_all, _largest = reduction("and", True), reduction("maximum", -np.inf)
_IS_EMPTY = expand([_all(_equal("x", -np.inf)), _equal(_largest("x"), -np.inf)])
_INPUT = [_where(_IS_EMPTY, 0, "x"), "x"]
_PATTERN = _where(_IS_EMPTY, 0, node("hlocall.softmax", lambda op: dict(op.attributes))(_INPUT, _largest(_INPUT)))


def fuse_masked_rows(entry: Block) -> Block:
    return remove_dead_code(rewrite_everywhere(entry, _fuse, "stablehlo.select"))


def _fuse(builder: Builder, op: Op) -> Op | None:
    if (bound := next(matches(builder, _PATTERN, op.results[0]), None)) is None:
        return None
    return op.replace(name="hlocall.safe_softmax", operands=(bound["x"],), attributes={"axes": bound["axes"]})


@rule("hlocall.safe_softmax", attributes="axes", traits=Trait.ALONG_AXES)
def safe_softmax(op: Op, x: Array) -> Array:
    return _with_empty_rows(op["axes"], x)[0]


@functools.partial(custom_jvp, nondiff_argnums=(0,))
def _with_empty_rows(axes: Sequence[int], x: Array) -> tuple[Array, Array]:
    largest = lax.expand_dims(lax.reduce_max(x, axes), axes)
    weights = lax.exp(x - jnp.where(largest == -np.inf, 0, largest))
    total = lax.expand_dims(lax.reduce_sum(weights, axes), axes)
    is_empty = total == 0  # The maximum cannot tell, as on JAX 0.10 that of a long row passes over a NaN.
    return weights / jnp.where(is_empty, 1, total), is_empty


@_with_empty_rows.defjvp
def _jvp(axes: Sequence[int], primals: Sequence[Array], tangents: Sequence[Array]) -> Any:
    y, is_empty = _with_empty_rows(axes, *primals)
    change = jnp.where(is_empty, 0, tangents[0])
    slope = y * (change - lax.expand_dims(lax.reduce_sum(y * change, axes), axes))
    return (y, is_empty), (slope, np.zeros(is_empty.shape, jax.dtypes.float0))
