"""Keep activations split over devices as they were, through an op with weights that are split too.

    y = dot_general(x, w)
    ->  y = dot_general(x, hlocall.yields_sharding(w))

Where two operands want one axis of the mesh, XLA may give the result the split of the weights, and then every device
holds the whole batch. After this pass the weights' split takes only the axes of the mesh that are still free.
It changes no value and no derivative.
"""

from jax import Array, lax

from hlocall._ir import Block, Builder, Op, Trait, each_block, rewrite
from hlocall._ops import rule
from hlocall._ops.custom_derivatives import with_derivative_of

# The operands that may be an op's weights, the likelier first.
_WEIGHTS = {
    "stablehlo.dot": (1, 0),
    "stablehlo.dot_general": (1, 0),
    "stablehlo.convolution": (1,),
    "hlocall.convolution": (1,),
    "stablehlo.gather": (0,),
}


@each_block
def keep_batches_split(block: Block) -> Block:
    arguments = {*block.args, *block.captures}  # With what is only another view of one.
    for op in block.ops:
        if (op.has(Trait.ONLY_CHANGES_AXES) or op.name == "stablehlo.convert") and op.operands[0] in arguments:
            arguments.add(op.results[0])

    def mark(builder: Builder, op: Op) -> Op | None:
        operands = list(op.operands)
        for i in (i for i in _WEIGHTS[op.name] if operands[i] in arguments and operands[i].is_floating):
            operands[i] = builder.emit("hlocall.yields_sharding", [operands[i]], operands[i].type)
            return op.replace(operands=tuple(operands))
        return None

    return rewrite(block, mark, *_WEIGHTS)


@rule("hlocall.yields_sharding", traits=Trait.LINEAR)
def yields_sharding(op: Op, w: Array) -> Array:
    """Shardy passes a sharding forward through a broadcast only after all other ops. XLA then drops the copy."""
    return with_derivative_of(lax.index_in_dim(lax.broadcast(lax.stop_gradient(w), [2]), 0, keepdims=False), w)
