"""Keep activations split over devices as they were, through an op with weights that are split too.

    y = dot_general(x, w)
    ->  y = dot_general(x, hlocall.yields_sharding(w))

Where two operands want one axis of the mesh, XLA may give the result the split of the weights, and then every device
holds the whole batch. After this pass the weights' split takes only the axes of the mesh that are still free.
It changes no value and no derivative.
"""

from typing import Any

from jax import Array, lax
from jax.interpreters import ad, batching, mlir
from jax.sharding import NamedSharding, PartitionSpec

from hlocall._ir import Block, Builder, Op, Trait, each_block, rewrite
from hlocall._jax import compat
from hlocall._jax.sharding import MeshAxes, automatic_mesh
from hlocall._jax.small_primitives import new_primitive
from hlocall._ops import rule

# The operands that may be an op's weights, the likelier first.
_WEIGHTS = {
    "stablehlo.dot": (1, 0),
    "stablehlo.dot_general": (1, 0),
    "stablehlo.convolution": (1,),
    "hlocall.convolution": (1,),
    "stablehlo.gather": (0,),
}


def keep_batches_split(entry: Block, mesh: MeshAxes) -> Block:
    return each_block(lambda block: _with_marks(block, mesh))(entry)


def _with_marks(block: Block, mesh: MeshAxes) -> Block:
    arguments = {*block.args, *block.captures}  # With what is only another view of one.
    for op in block.ops:
        if (op.has(Trait.ONLY_CHANGES_AXES) or op.name == "stablehlo.convert") and op.operands[0] in arguments:
            arguments.add(op.results[0])

    def mark(builder: Builder, op: Op) -> Op | None:
        operands = list(op.operands)
        for i in (i for i in _WEIGHTS[op.name] if operands[i] in arguments and operands[i].is_floating):
            operands[i] = builder.emit("hlocall.yields_sharding", [operands[i]], operands[i].type, mesh=mesh)
            return op.replace(operands=tuple(operands))
        return None

    return rewrite(block, mark, *_WEIGHTS)


@rule("hlocall.yields_sharding", attributes="mesh", traits=Trait.LINEAR)
def yields_sharding(op: Op, w: Array) -> Array:
    return _yields_p.bind(w, axes=op["mesh"])


def _lower(ctx: Any, w: Any, *, axes: MeshAxes) -> Any:
    """Shardy passes a sharding forward through a broadcast only after all other ops.

    A constraint that asks for nothing keeps XLA from dropping the copy until it has partitioned the program.
    """

    def through_broadcast(w: Array) -> Array:
        sharding = NamedSharding(automatic_mesh(axes), PartitionSpec(*[PartitionSpec.UNCONSTRAINED] * (w.ndim + 1)))
        return lax.index_in_dim(lax.with_sharding_constraint(lax.broadcast(w, [2]), sharding), 0, keepdims=False)

    if compat.automatic_devices(ctx.module_context) != automatic_mesh(axes).size:
        return [w]
    return mlir.lower_fun(through_broadcast, multiple_results=False)(ctx, w)


_yields_p = new_primitive("hlocall_yields_sharding", lambda w, axes: w, lower=_lower, transpose=lambda y, w, axes: [y])
ad.defjvp(_yields_p, lambda tangent, w, axes: tangent)
batching.defvectorized(_yields_p)
