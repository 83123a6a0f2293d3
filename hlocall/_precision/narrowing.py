"""Compute in int32 each 64-bit integer whose range fits it.

    i: i64 = iota(); j: i64 = add(i, 1); y = gather(x, j)
    ->  i: i32 = iota(); j: i32 = add(i, 1); y = gather(x, j)

Exact, as an op is narrowed only if its operands and results all fit, and it means the same in any type that holds
them. Any other op gets its 64 bits back. An index that may not fit saturates, which leaves it out of range.
"""

import functools
from collections.abc import Sequence

import numpy as np
from jax import Array

from hlocall._ir import Block, Builder, Op, Origin, Trait, Type, Value, is_wide, replace_uses, substitute
from hlocall._ir.rewriter import conversions
from hlocall._jax import boundary
from hlocall._ops import rule
from hlocall._precision.integer_ranges import INDEXING, Ranges

_INT32 = np.dtype(np.int32)
_LIMITS = np.iinfo(_INT32)
_FIRST_INDEX = INDEXING | {"@hlocall.take": 1, "@hlocall.put": 2}


def _is_wide_integer(x: Value) -> bool:
    return x.type.kind in "iu" and is_wide(x.type.dtype)


def with_narrow_boundary(entry: Block, given: Sequence[np.dtype], count: int) -> Block:
    """The block with integers of 64 bits narrowed, and none among its arguments and results.

    Such an argument has the type that is `given` instead. The block has `count` results and perhaps a status, which it
    gains if a result may not fit.
    """
    if not entry.is_wide:
        return entry
    origin = Origin("a parameter or a result", entry.name, None)
    args = tuple(
        Value(Type(x.shape, dtype)) if is_wide(x.type.dtype) else x for x, dtype in zip(entry.args, given, strict=True)
    )
    block = narrow_integers(entry.replace(args=args, ops=(*conversions(args, entry.args, origin), *entry.ops)))
    if not (wide := [x for x in dict.fromkeys(block.results) if is_wide(x.type.dtype)]):
        return block
    status = block.results[count] if len(block.results) > count else Value.of(np.int32(0))
    narrow = {x: Value(Type(x.shape, _INT32)) for x in (*wide, status)}
    last = Op("hlocall.narrow_results", tuple(narrow), tuple(narrow.values()), {}, (), origin)
    results = tuple(narrow.get(x, x) for x in (*block.results[:count], status))
    return block.replace(ops=(*block.ops, last), results=results)


@rule("hlocall.narrow_results")
def narrow_results(op: Op, *operands: Array) -> Sequence[Array]:
    return boundary.narrow_results(operands, len(operands) - 1)


def narrow_integers(entry: Block) -> Block:
    """The entry's results are narrowed too, where they fit."""
    if not any(map(_is_wide_integer, entry.values())):
        return entry
    ranges = Ranges(entry)

    def in_int32(x: Value) -> Value:
        return Value(Type(x.shape, _INT32), None if x.data is None else x.data.astype(_INT32))

    @functools.cache
    def new(x: Value) -> Value:
        return in_int32(x) if _is_wide_integer(x) and _LIMITS.min <= ranges[x][0] and ranges[x][1] <= _LIMITS.max else x

    def fits(values: Sequence[Value]) -> bool:
        return not any(_is_wide_integer(new(x)) for x in values)

    def read(builder: Builder, x: Value, like: Value) -> Value:
        """The old value `x`, in the type of `like`."""
        return x if x.is_constant and x.type.dtype == like.type.dtype else builder.convert(new(x), like.type.dtype)

    def saturated(builder: Builder, index: Value) -> Value:
        if fits([index]):
            return new(index)
        bounds = [Value.full(index.type, bound) for bound in (max(_LIMITS.min, ranges[index][0]), _LIMITS.max)]
        return builder.convert(builder.emit("clamp", [bounds[0], index, bounds[1]], index.type), _INT32)

    def add_op(builder: Builder, op: Op) -> None:
        results, indices = tuple(map(new, op.results)), _indices(op)
        others = [x for i, x in enumerate(op.operands) if i not in indices]
        if op.has(Trait.CONTROL_FLOW):
            regions = tuple(in_block(region, _result_types(op, region, results)) for region in op.regions)
            given = map(functools.partial(read, builder), op.operands, regions[-1].args or op.operands)
            builder.append(op.replace(operands=tuple(given), results=results, regions=regions))
            return
        is_exact = op in ranges.exact or op.name in ("stablehlo.compare", "stablehlo.convert")
        is_narrowed = is_exact and fits([*others, *op.results])
        operands = [
            saturated(builder, x) if i in indices else new(x) if is_narrowed else read(builder, x, x)
            for i, x in enumerate(op.operands)
        ]
        if is_narrowed:
            regions = tuple(substitute(r, lambda x: in_int32(x) if _is_wide_integer(x) else x) for r in op.regions)
            builder.append(op.replace(operands=tuple(operands), results=results, regions=regions))
            return
        captures = {x: read(builder, x, x) for x in op.uses[len(op.operands) :]}
        kept = tuple(x if y is x else Value(x.type) for x, y in zip(op.results, results, strict=True))
        builder.append(replace_uses(op.replace(operands=()), captures).replace(operands=tuple(operands), results=kept))
        builder.append(*conversions(kept, results, op.origin))

    @functools.cache
    def in_block(block: Block, dtypes: tuple[np.dtype, ...]) -> Block:
        builder = Builder()
        for op in block.ops:
            builder.origin = op.origin
            add_op(builder, op)
        results = [builder.convert(new(x), dtype) for x, dtype in zip(block.results, dtypes, strict=True)]
        return builder.block(list(map(new, block.args)), results, block.name)

    return in_block(entry, tuple(new(x).type.dtype for x in entry.results))


def _result_types(op: Op, region: Block, results: Sequence[Value]) -> tuple[np.dtype, ...]:
    """A region's results have the types of its op's. A loop's condition keeps its own."""
    is_condition = op.name == "stablehlo.while" and region is op.regions[0]
    return tuple(x.type.dtype for x in (region.results if is_condition else results))


def _indices(op: Op) -> range:
    """Which of the operands are indices."""
    if op.name == "stablehlo.scatter":
        return range(len(op.results), len(op.results) + 1)
    return range(_FIRST_INDEX.get(op.name, len(op.operands)), len(op.operands))
