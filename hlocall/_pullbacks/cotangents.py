"""What a pullback's ops do with its cotangents."""

from collections.abc import Sequence

from hlocall._ir import Block, Builder, Op, Trait, Value, backward_slice, remove_dead_code, rewrite, substitute
from hlocall._ir.dataflow import LINEAR_IN_ONE


def split_at_cotangents(joint: Block, inputs: int, values: int) -> tuple[Block, Block]:
    """Split a block from inputs and cotangents to values and gradients where a cotangent is first needed.

    The first goes from the inputs to the values and the residuals. The second goes from the inputs, the residuals and
    the cotangents to the gradients.
    """
    late = set(joint.args[inputs:])
    for op in joint.ops:
        if not late.isdisjoint(op.uses):
            late.update(op.results)
    gradients = joint.results[values:]
    backward = Block(
        joint.args, tuple(backward_slice(gradients, joint.definitions, lambda x: x not in late)), gradients
    )
    forward = remove_dead_code(Block(joint.args[:inputs], joint.ops, joint.results[:values] + backward.captures))
    return forward, backward.replace(args=joint.args[:inputs] + backward.captures + joint.args[inputs:])


def with_zeros(block: Block, cotangents: Sequence[Value]) -> Block:
    """The block without these arguments, which are zero, and without the linear work on them outside loops.

    That work might make a NaN of zero times an infinite slope, where a result that nothing uses should add nothing.
    """
    zeros = {x: Value.full(x.type, 0) for x in cotangents}

    def is_zero(x: Value) -> bool:
        return x in zeros or (x.splat is not None and x.splat == 0)

    def drop(builder: Builder, op: Op) -> list[Op] | None:
        if zeros.keys().isdisjoint(op.operands) or not all(x.is_floating for x in op.results):
            return None
        # A region might make something of zeros, unless it only adds.
        only_adds = all(
            inner.name == "stablehlo.add" and set(inner.operands) <= set(region.args)
            for region in op.regions
            for inner in region.ops
        )
        is_linear_op = (op.has(Trait.LINEAR) or op.has(Trait.MOVES_ELEMENTS)) and only_adds
        is_product = op.has(Trait.BILINEAR) or (
            op.name in LINEAR_IN_ONE and op.operands[LINEAR_IN_ONE[op.name]] in zeros
        )
        if is_product or (is_linear_op and all(is_zero(x) for x in op.operands if x.is_floating)):
            zeros.update({x: Value.full(x.type, 0) for x in op.results})
            return []
        return None

    rest = rewrite(block, drop).replace(args=tuple(x for x in block.args if x not in cotangents))
    return remove_dead_code(substitute(rest, lambda x: zeros.get(x, x)))
