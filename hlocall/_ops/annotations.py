"""Ops that compute nothing: casts between spellings of a type, sharding on one device, witnesses and tokens."""

from collections.abc import Sequence

from hlocall._ir import Builder, Op, Value
from hlocall._ops.registry import expansion

_IDENTITIES = """hlocall.identity enzymexla.lowering.shape_refinement sdy.propagation_barrier sdy.reshard
sdy.sharding_constraint shape.from_extent_tensor shape.to_extent_tensor stablehlo.copy tensor.cast @LayoutConstraint
@Sharding @annotate_device_placement @hlocall.identity
@stablehlo.shape_refinement_operand_wrapper @xla.sdy.FuncResultSharding"""
# Markers that tell a compiler what an array is for, or in which memory to keep it.
_MARKERS = "@AwsNeuronTransferWithStaticRing @MoveToDevice @MoveToHost @tt.mark_argument @tt.sharding_constraint"
_WITHOUT_DATA = "sdy.sharding_group shape.assuming_all shape.const_witness stablehlo.after_all stablehlo.create_token"


@expansion(
    *_IDENTITIES.split(),
    *_MARKERS.split(),
    attributes="allowed_direction backend_config cross_program_prefetch_index is_cross_program_prefetch platforms "
    "sharding",
)
def identity(builder: Builder, op: Op, *operands: Value) -> Sequence[Value]:
    return operands[: len(op.results)]


@expansion(*_WITHOUT_DATA.split(), attributes="group_id passing")
def nothing(builder: Builder, op: Op, *operands: Value) -> Sequence[Value]:
    return []


# Shardy's collectives take and give whole arrays, and change only where the parts of those lie.
@expansion(
    *(f"sdy.{name}" for name in "all_gather all_reduce all_slice all_to_all collective_permute reduce_scatter".split()),
    attributes="gathering_axes out_sharding params reduce_scatter_axes reduction_axes slicing_axes",
)
def resharding(builder: Builder, op: Op, operand: Value) -> Value:
    return operand
