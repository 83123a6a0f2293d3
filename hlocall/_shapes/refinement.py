"""Shape refinement: copy a linked function for arguments of given shapes, so that every shape is static.

    n = get_dimension_size(x: f32[?]); y = dynamic_reshape(x, concatenate(reshape(n), [1]))
    ->  y: f32[4,1] = broadcast_in_dim(x: f32[4])

Every op goes through the builder, so the copy is in canonical form. On the way expansions are applied, callees
and constant branches are inlined, and what a loop carries unchanged is read from outside it.
"""

import collections
import itertools
from collections.abc import Sequence
from typing import Any

from hlocall._errors import ShapeError
from hlocall._ir import DYNAMIC, Block, Builder, Op, Type, Value
from hlocall._jax.utils import marked, merge_lists, unmarked
from hlocall._ops import EXPANSIONS, expansion
from hlocall._ops.failures import reporting
from hlocall._shapes.bounded_arrays import flatten, fresh_like, lengths_of, unflatten, with_lengths, without_padding
from hlocall._shapes.bounded_ops import add_bounded
from hlocall._shapes.dynamic_ops import without_shape_operands
from hlocall._shapes.inference import add_inferred, check_types

_MOST_ADDED = 50_000  # The ops that inlining every call may add.
_LARGEST_INLINED = 12

Scope = dict[Value, Value]  # From the values of the linked module to their copies.


def refine_shapes(entry: Block, types: Sequence[Type]) -> Block:
    """Every call is inlined, unless that adds too many ops. Then a large callee with several calls stays a call."""
    return _Refiner(entry).region(Builder(), {}, entry, list(map(Value, types)))


class _Refiner:
    def __init__(self, entry: Block) -> None:
        self.calls = collections.Counter(op.regions[0] for op in entry.walk() if op.name == "func.call")
        # With bounded arrays every call is inlined, so that no callee has to take their lengths.
        self.is_bounded = any(op.name == "stablehlo.set_dimension_size" for op in entry.walk())
        self.functions: dict[Any, Block] = {}
        self.measures: dict[Block, tuple[int, bool]] = {}
        added = self.measure(entry)[0] - sum(1 for _ in entry.walk())
        self.inlines_all = self.is_bounded or added <= _MOST_ADDED
        self.inlined: tuple[int, ...] = ()  # For `Origin.calls`.
        self.call_numbers = itertools.count()

    def measure(self, block: Block) -> tuple[int, bool]:
        """How many ops a block has with its calls expanded, and whether any of its shapes is dynamic."""
        if block not in self.measures:
            inner = [self.measure(region) for op in block.ops for region in op.regions]
            values = (*block.args, *(result for op in block.ops for result in op.results))
            is_dynamic = any(dynamic for _, dynamic in inner) or not all(value.type.is_static for value in values)
            self.measures[block] = len(block.ops) + sum(size for size, _ in inner), is_dynamic
        return self.measures[block]

    def region(self, outer: Builder, scope: Scope, block: Block, args: Sequence[Value]) -> Block:
        builder = Builder(outer)
        results = self.inline(builder, scope, block, args)
        return builder.block(args, [without_padding(builder, x) for x in results], block.name)

    def inline(self, builder: Builder, scope: Scope, block: Block, args: Sequence[Value]) -> list[Value]:
        def copies(values: Sequence[Value]) -> list[Value]:
            return [scope.get(value) or builder.interned(value) for value in values]

        scope.update(zip(block.args, args, strict=True))
        for op in block.ops:
            operands = tuple(copies(op.operands))
            if self.inlined:
                op = op.replace(origin=op.origin._replace(calls=self.inlined))
            with reporting(op):
                results = _HANDLERS.get(op.name, _Refiner.plain)(self, builder, scope, op, operands)
                scope.update(zip(op.results, results, strict=True))
        return copies(block.results)

    def plain(self, builder: Builder, scope: Scope, op: Op, operands: tuple[Value, ...]) -> Sequence[Value]:
        regions = tuple(self.operand_region(builder, scope, op, operands, region) for region in op.regions)
        copy = Op(op.name, operands, tuple(Value(x.type) for x in op.results), op.attributes, regions, op.origin)
        builder.origin = op.origin
        if self.is_bounded:
            if (results := add_bounded(builder, copy)) is not None:
                return results
            copy = copy.replace(operands=tuple(without_padding(builder, x, op) for x in operands))
        if "indices_of_shape_operands" in op.attributes:
            copy = without_shape_operands(builder, copy)
        if op.name in EXPANSIONS:
            results = EXPANSIONS[op.name].function(builder, copy, *copy.operands)
            results = [results] if isinstance(results, Value) else results
            check_types(op, op.results, [value.type for value in results])
            return list(map(builder.interned, results))
        if all(value.type.is_static for value in op.operands + op.results):
            return builder.add(copy)
        return add_inferred(builder, copy)

    def operand_region(self, builder: Builder, scope: Scope, op: Op, operands: Sequence[Value], region: Block) -> Block:
        """A region of an op that runs it on its leading operands, or on slices of them."""
        types = [arg.type for arg in region.args]
        for position, (type, operand) in enumerate(zip(types, operands, strict=False)):
            if not type.is_static:
                types[position] = type.with_shape(operand.shape[len(operand.shape) - len(type.shape) :])
        if region.captures:
            return self.region(builder, scope, region, list(map(Value, types)))
        return self.function(builder, region, list(map(Value, types)))

    def function(self, builder: Builder, block: Block, operands: Sequence[Value]) -> Block:
        """One copy for each list of shapes. In a dynamic function a small integer constant counts as a shape."""
        is_dynamic = self.measure(block)[1]
        fixed = [is_dynamic and x.is_constant and x.type.kind in "iu" and x.type.size <= 64 for x in operands]
        key = block, *((x.type, x.array.tobytes() if f else None) for x, f in zip(operands, fixed, strict=True))
        if key not in self.functions:
            args = [Value(x.type) for x in operands]
            bound = [x if f else arg for x, f, arg in zip(operands, fixed, args, strict=True)]
            body = self.region(builder, {}, block, bound)
            self.functions[key] = body.replace(args=tuple(args))
        return self.functions[key]

    def call(self, builder: Builder, scope: Scope, op: Op, operands: tuple[Value, ...]) -> Sequence[Value]:
        (callee,) = op.regions
        check_types(op, callee.args, [value.type for value in operands])
        if self.inlines_all or self.calls[callee] <= 1 or self.measure(callee)[0] <= _LARGEST_INLINED:
            outer = self.inlined
            self.inlined += (next(self.call_numbers),) if self.calls[callee] > 1 else ()
            results, self.inlined = self.inline(builder, {}, callee, operands), outer
        else:
            body = self.function(builder, callee, operands)
            outputs = tuple(map(fresh_like, body.results))
            builder.add(Op(op.name, operands, outputs, op.attributes, (body,), op.origin))
            plain = dict(zip(body.args, operands, strict=True))
            results = [r if r.is_constant else plain.get(r, f) for r, f in zip(body.results, outputs, strict=True)]
        check_types(op, op.results, [value.type for value in results])
        return results

    @expansion("shape.assuming")  # This only marks it as supported, as `_HANDLERS` comes first.
    def in_place(self, builder: Builder, scope: Scope, op: Op, operands: tuple[Value, ...]) -> Sequence[Value]:
        """The region may take the operands as its arguments, or read them from outside."""
        (body,) = op.regions
        check_types(op, body.args, [value.type for value in operands[: len(body.args)]])
        results = self.inline(builder, scope, body, operands[: len(body.args)])
        check_types(op, op.results, [value.type for value in results])
        return results

    def branch(self, builder: Builder, scope: Scope, op: Op, operands: tuple[Value, ...]) -> Sequence[Value]:
        if (choice := operands[0].splat) is not None:
            index = int(not choice) if op.name == "stablehlo.if" else int(choice)
            return self.inline(builder, scope, op.regions[index if 0 <= index < len(op.regions) else -1], ())
        builders = [Builder(builder) for _ in op.regions]
        outcomes = [self.inline(inner, scope, region, ()) for inner, region in zip(builders, op.regions, strict=True)]
        axes = [{axis for x in values for axis in lengths_of(x)} for values in zip(*outcomes, strict=True)]
        outcomes = [[with_lengths(op, *pair) for pair in zip(outcome, axes, strict=True)] for outcome in outcomes]
        regions = tuple(inner.block((), flatten(outcome)) for inner, outcome in zip(builders, outcomes, strict=True))
        results = tuple(map(fresh_like, regions[0].results))
        check_types(op, op.results, [value.type for value in outcomes[0]])
        for region in regions:
            check_types(op, results, [value.type for value in region.results])
        return unflatten(outcomes[0], builder.add(Op(op.name, operands, results, op.attributes, regions, op.origin)))

    def loop(self, builder: Builder, scope: Scope, op: Op, operands: tuple[Value, ...]) -> Sequence[Value]:
        """What a loop carries unchanged is read from outside instead. It may be its limit, or a model's weights."""
        changes = [result is not arg for arg, result in zip(op.regions[1].args, op.regions[1].results, strict=True)]
        check_types(op, op.regions[1].args, [value.type for value in operands])
        if self.is_bounded:
            axes = [[a for a, bound in enumerate(x.type.bounds) if bound != DYNAMIC] for x in op.regions[1].args]
            operands = tuple(with_lengths(op, *pair) for pair in zip(operands, axes, strict=True))

        def copy(region: Block, is_body: bool) -> Block:
            args = [fresh_like(x) if changed else x for x, changed in zip(operands, changes, strict=True)]
            inner = Builder(builder)
            results: Sequence[Value] = self.inline(inner, scope, region, args)
            if is_body:
                pairs = marked(list(zip(results, args, strict=True)), changes)
                results = [with_lengths(op, x, lengths_of(arg)) for x, arg in pairs]
            return inner.block(flatten(marked(args, changes)), flatten(results))

        cond, body = copy(op.regions[0], False), copy(op.regions[1], True)
        if [arg.type for arg in body.args] != [result.type for result in body.results]:
            raise ShapeError(f"The shapes that {op.origin} carries change as it runs, which JAX cannot express.")
        carried = marked(operands, changes)
        loop = Op(op.name, flatten(carried), tuple(map(fresh_like, body.args)), op.attributes, (cond, body), op.origin)
        # Simplifying the body may have shown more of it to be unchanged.
        is_final = all(arg is not result for arg, result in zip(body.args, body.results, strict=True))
        finals = builder.add(loop) if is_final else self.loop(builder, {}, loop, loop.operands)
        return merge_lists(changes, unmarked(operands, changes), unflatten(carried, finals))


_HANDLERS = {
    "func.call": _Refiner.call,
    "mhlo.fusion": _Refiner.in_place,
    "shape.assuming": _Refiner.in_place,
    "stablehlo.case": _Refiner.branch,
    "stablehlo.if": _Refiner.branch,
    "stablehlo.while": _Refiner.loop,
}
