"""Drops a pullback's linear work on cotangents that are known to be zero, in loops and branches too.

    func(x, c, zero): return c * cos(x) + zero / sqrt(x)   ->   func(x, c): return c * cos(x) + 0

That work might make a NaN of zero times an infinite slope, where a result that nothing uses should add nothing.
"""

from collections.abc import Iterable, Sequence

from hlocall._ir import Block, Op, Trait, Value, remove_dead_code
from hlocall._ir.dataflow import LINEAR_IN_ONE
from hlocall._ir.rewriter import replace_uses
from hlocall._jax.utils import marked

Zeros = dict[Value, Value]  # From a value that is known to be zero, to a constant.


def with_zeros(block: Block, cotangents: Sequence[Value]) -> Block:
    """The block without these arguments, which are zero."""
    if not cotangents:
        return block
    rest = _simplified(block, _zeros(cotangents))
    return rest.replace(args=tuple(x for x in block.args if x not in cotangents))


def _zeros(values: Iterable[Value]) -> Zeros:
    return {x: Value.full(x.type, 0) for x in values}


def _is_zero(x: Value) -> bool:
    return x.is_floating and x.splat is not None and x.splat == 0


def _simplified(block: Block, outer: Zeros) -> Block:
    zeros, ops = dict(outer), []
    for op in block.ops:
        if zeros.keys().isdisjoint(op.uses):
            ops.append(op)
        elif op.has(Trait.CONTROL_FLOW):
            op, is_zero = _control_flow(op.replace(operands=tuple(zeros.get(x, x) for x in op.operands)), zeros)
            zeros |= _zeros(marked(op.results, is_zero))
            ops.append(op)
        elif _gives_zeros(op, zeros):
            zeros |= _zeros(op.results)
        else:
            ops.append(replace_uses(op, zeros))
    return remove_dead_code(block.replace(ops=tuple(ops), results=tuple(zeros.get(x, x) for x in block.results)))


def _gives_zeros(op: Op, zeros: Zeros) -> bool:
    if zeros.keys().isdisjoint(op.operands) or not all(x.is_floating for x in op.results):
        return False
    if op.has(Trait.BILINEAR) or (op.name in LINEAR_IN_ONE and op.operands[LINEAR_IN_ONE[op.name]] in zeros):
        return True
    # A region might make something of zeros, unless it only adds.
    only_adds = all(
        inner.name == "stablehlo.add" and set(inner.operands) <= set(region.args)
        for region in op.regions
        for inner in region.ops
    )
    is_linear = (op.has(Trait.LINEAR) or op.has(Trait.MOVES_ELEMENTS)) and only_adds
    return is_linear and all(x in zeros or _is_zero(x) for x in op.operands if x.is_floating)


def _control_flow(op: Op, zeros: Zeros) -> tuple[Op, list[bool]]:
    """The op with simpler regions, and which of its results are zero."""
    if op.name in ("stablehlo.if", "stablehlo.case"):
        regions = tuple(_simplified(region, zeros) for region in op.regions)
        outcomes = zip(*(region.results for region in regions), strict=True)
        return op.replace(regions=regions), [all(map(_is_zero, values)) for values in outcomes]
    carries = {"hlocall.scan": op.get("carries"), "stablehlo.while": len(op.operands), "func.call": 0}.get(op.name)
    if carries is None:
        return replace_uses(op, zeros), [False] * len(op.results)
    # A carry is zero throughout if it starts so and the body keeps it so.
    *others, body = op.regions
    assumed = list(map(_is_zero, op.operands))
    while True:
        simpler = _simplified(body, zeros | _zeros(marked(body.args, assumed)))
        kept = [was and _is_zero(x) for was, x in zip(assumed[:carries], simpler.results, strict=False)]
        if kept == assumed[:carries]:
            regions = (*(_simplified(region, zeros) for region in others), simpler)
            return op.replace(regions=regions), kept + list(map(_is_zero, simpler.results[carries:]))
        assumed[:carries] = kept
