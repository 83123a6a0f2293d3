"""Multiply each row by the matrix of its own group alone, as in a mixture of experts.

    y = chlo.ragged_dot(x: [rows, k], w: [groups, k, n], sizes)
    ->  y = hlocall.grouped_product(x, w, sizes)

A TPU has a kernel for that. On other devices XLA would multiply every row by every matrix. So there each group is
padded to whole tiles, and each tile gets one matrix: at most twice the work, however many groups there are. Exact, but
for the order of a gradient's sums.
"""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hlocall._ir import Block, Builder, Op, rewrite_everywhere
from hlocall._ops import rule
from hlocall._ops.contraction import contract, dot_numbers, precision_of
from hlocall._ops.elementwise import widened
from hlocall._tuning.device_kernels import with_kernel


def choose_grouped_products(entry: Block) -> Block:
    return rewrite_everywhere(entry, _choose, "chlo.ragged_dot")


def _choose(builder: Builder, op: Op) -> Op | None:
    (x, w, sizes), fields = op.operands, op["ragged_dot_dimension_numbers"]
    if [len(y.shape) for y in op.operands] != [2, 3, 1] or not (x.type.size and w.type.size) or op.type.kind != "f":
        return None
    (of_x, of_w), batches = dot_numbers(fields.get("dot_dimension_numbers", fields))
    rows, groups = fields["lhs_ragged_dimensions"], fields.get("rhs_group_dimensions", ())
    if any(batches) or len(of_x) != 1 or not groups or x.type.dtype != w.type.dtype or x.type.kind != "f":
        return None
    x, w = builder.transpose(x, (*rows, *of_x)), builder.transpose(w, (*groups, *of_w, 3 - groups[0] - of_w[0]))
    operands = x, w, builder.convert(sizes, np.dtype(np.int32))
    attributes = {"precision_config": op.get("precision_config", ())}
    return op.replace(name="hlocall.grouped_product", operands=operands, attributes=attributes)


@rule("hlocall.grouped_product", attributes="precision_config")
def grouped_product(op: Op, x: Array, w: Array, sizes: Array) -> Array:
    def native(x: Array, w: Array, ends: Array) -> list[Array]:
        """A kernel may leave the rows past the last group unset."""
        is_used, sizes = lax.iota(np.int32, len(x))[:, None] < ends[-1], jnp.diff(ends, prepend=0)
        y = lax.ragged_dot(jnp.where(is_used, x, 0), w, sizes, precision_of(op), op.type.dtype)
        return [jnp.where(is_used, y, 0)]

    def find(context: Any) -> Any:
        return native if context.platforms == ("tpu",) else None

    ends = jnp.minimum(lax.cumsum(jnp.clip(sizes, 0, len(x))), len(x))
    return with_kernel(functools.partial(_by_tiles, op), find, x, w, ends)


def _by_tiles(op: Op, x: Array, w: Array, ends: Array) -> list[Array]:
    count, groups = len(x), len(w)
    size = -(-count // groups)
    tiles = (count + groups * (size - 1)) // size  # The most that any sizes of the groups can need.
    lengths = jnp.diff(ends, prepend=0)
    padded = (lengths + (size - 1)) // size * size
    padded_ends = lax.cumsum(padded)
    shifts = (padded_ends - padded) - (ends - lengths)  # From each group's rows to their places among the tiles.

    def group_of(places: Array, ends: Array) -> Array:
        return jnp.sum(ends[None, :-1] <= places[:, None], 1, np.int32)

    def take(array: Array, indices: Array, is_real: Array) -> Array:
        return array.at[jnp.where(is_real, indices, len(array))].get(mode="fill", fill_value=0)

    places = lax.iota(np.int32, tiles * size).reshape(tiles, size)
    owners = group_of(places[:, 0], padded_ends)
    sources = places - shifts[owners][:, None]
    # The gradient of a matrix is a sum over its tiles, and 16 bits are too few for that.
    matrices = widened(w).at[owners].get(mode="promise_in_bounds", indices_are_sorted=True).astype(w.dtype)
    y = contract(op, take(x, sources, sources < ends[owners][:, None]), matrices, (((2,), (1,)), ((0,), (0,))))
    rows = lax.iota(np.int32, count)
    return [take(lax.collapse(y, 0, 2), rows + shifts[group_of(rows, ends)], rows < ends[-1])]
