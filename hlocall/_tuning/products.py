"""Multiply by a matrix itself, where the module first copies it for each member of a batch, as PyTorch's `matmul` does.

    y = dot_general(x, broadcast(w)), batched over the new axes
    ->  y = dot_general(x, w)

The gradient of `w` is then one product, with no array of the copies' size. Exact, but for the order of that sum.
"""

import math

from hlocall._ir import Block, Builder, Op, remove_dead_code, rewrite_everywhere
from hlocall._ops.contraction import dot_numbers


def unbatch_products(entry: Block) -> Block:
    return remove_dead_code(rewrite_everywhere(entry, _unbatch, "stablehlo.dot_general"))


def _unbatch(builder: Builder, op: Op) -> Op | None:
    (lhs, rhs), ((left, right), batches) = op.operands, dot_numbers(op["dot_dimension_numbers"])
    count, copies = len(batches[0]), builder.made_by(rhs, "stablehlo.broadcast_in_dim")
    if not count or not copies or batches != (tuple(range(count)),) * 2:
        return None
    matrix = copies.operands[0]
    if copies["broadcast_dimensions"] != tuple(range(count, len(rhs.shape))) or matrix.shape != rhs.shape[count:]:
        return None
    if left == (len(lhs.shape) - 1,):  # With the rows on one axis, XLA makes no transposed copy for the gradient.
        lhs, left = builder.reshape(lhs, (math.prod(lhs.shape[:-1]), lhs.shape[-1])), (1,)
    numbers = {"lhs_contracting_dimensions": left, "rhs_contracting_dimensions": tuple(axis - count for axis in right)}
    sides = zip((lhs, matrix), numbers.values(), strict=True)
    free = [n for x, summed in sides for i, n in enumerate(x.shape) if i not in summed]
    attributes = {**op.attributes, "dot_dimension_numbers": numbers}
    product = builder.emit(op.name, [lhs, matrix], op.type.with_shape(free), **attributes)
    return op.replace(name="stablehlo.reshape", operands=(product,), attributes={})
