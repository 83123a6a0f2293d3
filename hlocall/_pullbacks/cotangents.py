"""Splits a function and its pullback into the work before the cotangents are known, and the work after."""

from hlocall._ir import Block, backward_slice, dependents, remove_dead_code


def split_at_cotangents(joint: Block, inputs: int, values: int) -> tuple[Block, Block]:
    """Split a block from inputs and cotangents to values and gradients where a cotangent is first needed.

    The first goes from the inputs to the values and the residuals. The second goes from the inputs, the residuals and
    the cotangents to the gradients.
    """
    late, gradients = dependents(joint.args[inputs:], joint.ops), joint.results[values:]
    ops = backward_slice(gradients, joint.definitions, lambda x: x not in late)
    backward = Block(joint.args, tuple(ops), gradients)
    forward = remove_dead_code(Block(joint.args[:inputs], joint.ops, joint.results[:values] + backward.captures))
    return forward, backward.replace(args=joint.args[:inputs] + backward.captures + joint.args[inputs:])
