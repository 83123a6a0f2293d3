"""Gives another shape to the regions of an elementwise op, which hold whole arrays."""

from collections.abc import Sequence

from hlocall._ir import Block, Op, Trait, Value, substitute


def regions_with_shape(op: Op, shape: Sequence[int]) -> tuple[Block, ...] | None:
    """None unless the regions would compute the same at any shape."""
    for region in op.regions:
        is_alike = all(
            x.shape in (op.type.shape, ()) and (not x.is_constant or x.splat is not None) for x in region.values()
        )
        if not is_alike or region.captures or not all(inner.has(Trait.ELEMENTWISE) for inner in region.walk()):
            return None
    return tuple(
        substitute(region, lambda x: Value(x.type.with_shape(shape), x.data) if x.shape else x) for region in op.regions
    )
