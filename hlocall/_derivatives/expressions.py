"""Makes one op of an elementwise expression, so that a rule can differentiate the expression as a whole.

An expression is all of the elementwise work that leads to a value, seen through reshapes, transposes and broadcasts.
Its leaves are the arrays that this work starts from. It ends where any other op reads the value, or a broadcast.
Work that leads to several ends is copied into each expression, but for a long recurrence: see `recurrences.py`.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence

import numpy as np

from hlocall._derivatives.recurrences import copies_of_later_steps, find_cuts
from hlocall._ir import Block, Builder, Op, Trait, Value, backward_slice, reachable, remove_dead_code
from hlocall._ir.rewriter import replace_uses, rewrite, substitute

_RETURN = "hlocall.return"

Place = tuple[Value, tuple[Op, ...]]  # A value, and the changes of axes that follow it in an expression.


def is_inner(op: Op) -> bool:
    return op.has(Trait.ELEMENTWISE) or op.has(Trait.ONLY_CHANGES_AXES)


def has_slope(op: Op) -> bool:
    return not op.results or any(x.is_floating for x in op.results)


def held_values(block: Block) -> set[Value]:
    """Those that are made from constants and stopped gradients alone, and so have no gradient."""
    held: set[Value] = set()
    for op in block.ops:
        inner = itertools.chain([op], *(region.walk() for region in op.regions))
        if op.name == "hlocall.stop_gradient" or (
            all(x in held or x.is_constant for x in op.uses)
            and all(other.name != "hlocall.lowering" for other in inner)  # It may close over a tracer.
        ):
            held.update(op.results)
    return held


class Expressions:
    """`marked` are the ops for whose sake an expression may be wrapped."""

    def __init__(self, block: Block, marked: Collection[Op], is_inner: Callable[[Op], bool] = is_inner) -> None:
        self.block = block
        self.definitions = {x: op for x, op in block.definitions.items() if is_inner(op)}
        self.returns = [Op(_RETURN, (x,), (), {}, (), block.ops[-1].origin) for x in block.results]  # As users.
        self.wrapped: dict[Value, Value] = {}
        self.cuts: Collection[Value] = ()  # Each is the end of an expression, and a leaf of those that read it.
        self.marked = self._made_from(marked)
        ends = [x for user in (*block.ops, *self.returns) for x in self._ends(user)]
        self.cuts = find_cuts(self.definitions, ends, self.marked)
        self.original = originals(self.definitions.values())
        self.copies = copies_of_later_steps(block, self.cuts, self.original)  # These are leaves.
        self.definitions = {x: op for x, op in self.definitions.items() if x not in self.copies}
        self.marked = self._made_from(marked)

    def _made_from(self, ops: Collection[Op]) -> set[Value]:
        """The values whose expressions hold one of these ops."""
        found = set()
        for x, op in self.definitions.items():
            if op in ops or any(y in found and y not in self.cuts for y in op.operands):
                found.add(x)
        return found

    def _ends(self, user: Op) -> list[Value]:
        """The values that an op reads whose expressions end there, and may be wrapped."""
        goes_on = bool(user.results) and user.results[0] in self.definitions and not _copies_elements(user)
        ends = (x for x in dict.fromkeys(user.uses) if x in self.cuts or (has_slope(user) and not goes_on))
        return [x for x in ends if x.is_floating and x in self.marked]

    def is_leaf(self, x: Value) -> bool:
        """Of an expression that reads it."""
        return x not in self.definitions or x in self.cuts

    def ops(self, values: Sequence[Value]) -> list[Op]:
        """The ops of these values' expressions, each after its operands'."""
        return backward_slice(values, self.definitions, lambda x: x in self.cuts and x not in values)

    def _operands(self, place: Place, ops: Collection[Op]) -> list[Place]:
        if (op := self.definitions.get(place[0])) is None or op not in ops:
            return []
        moves = [op.has(Trait.ONLY_CHANGES_AXES) or x.shape != op.type.shape for x in op.operands]
        return [(x, (op,) * is_moved + place[1]) for x, is_moved in zip(op.operands, moves, strict=True)]

    def place_in(self, x: Value, other: Value) -> Place | None:
        """The other value with its axes changed, so that a leaf which it shares with `x` lies alike in both."""

        def leaves(value: Value) -> dict[Value, tuple[Op, ...]]:
            start: Place = value, ()
            places = reachable([start], functools.partial(self._operands, ops=set(self.ops([value]))))
            return {y: moves for y, moves in places if y is not value and self.is_leaf(y) and not y.is_constant}

        own, others = leaves(x), leaves(other)
        for leaf in (leaf for leaf in others if leaf in own):
            if own[leaf] == others[leaf] and x.shape == other.shape:
                return other, ()
            if None not in (back := [inverse(op) for op in reversed(others[leaf])]):
                return other, (*filter(None, back), *own[leaf])
        return None

    def extract(
        self, builder: Builder, ops: Collection[Op], starts: Sequence[Place], kept: Sequence[Op]
    ) -> tuple[Block, list[Value]]:
        """A region of these ops alone, and its operands, which are emitted.

        The changes of axes are moved onto the leaves, so that every value in the region has one shape. It gives the
        first of `starts`, and then each copy of an op in `kept`.
        """
        shape, inner = starts[0][0].shape, Builder()
        operands = functools.partial(self._operands, ops=ops)
        copies: dict[Place, Value] = {}
        args: dict[Value, Value] = {}
        equal: dict[Hashable, Value] = {}
        for place in reachable(starts, operands):
            value, moves = place
            if (op := self.definitions.get(value)) is None or op not in ops:
                x = functools.reduce(functools.partial(moved, builder), moves, self.wrapped.get(value, value))
                copies[place] = inner.interned(x) if x.splat is not None else args.setdefault(x, Value(x.type))
            elif op.has(Trait.ONLY_CHANGES_AXES):
                copies[place] = copies[operands(place)[0]]
            else:
                copies[place] = _shared(inner, equal, op, [copies[x] for x in operands(place)], shape)
        by_value = collections.defaultdict(list)
        for (value, _), copy in copies.items():
            by_value[value].append(copy)
        results = [copies[starts[0]], *dict.fromkeys(copy for op in kept for copy in by_value[op.results[0]])]
        return inner.block(list(args.values()), results), list(args)

    def wrap(self, wrap: Callable[[Builder, Value, Op], Op | None]) -> Block:
        """Where an expression ends, read the result of the op `wrap(builder, value, user)` instead, if it gives one."""

        settled: set[Value] = set()  # A cut is wrapped once, for all of its readers.

        def redirect(builder: Builder, user: Op) -> Op | None:
            new = {}
            for x in self._ends(user):
                if x not in settled and (op := wrap(builder, x, self.definitions[x] if x in self.cuts else user)):
                    builder.append(op)
                    new[x] = self.wrapped[x] = op.results[0]
                if x in self.cuts:
                    settled.add(x)
                    new[x] = self.wrapped.get(x, x)
            return replace_uses(user, new)

        block = self.block
        ops = rewrite(block.replace(ops=(*block.ops, *self.returns)), redirect).ops
        results = tuple(op.operands[0] for op in ops if op.name == _RETURN)
        return remove_dead_code(block.replace(ops=ops, results=results)) if self.wrapped else block


def _copies_elements(op: Op) -> bool:
    return op.has(Trait.ONLY_CHANGES_AXES) and op.operands[0].type.size != op.type.size


def _spelling(op: Op, operands: Sequence[Value]) -> Hashable:
    """Equal for two elementwise ops that compute the same from these operands."""
    inputs = frozenset(operands) if op.has(Trait.COMMUTATIVE) else tuple(operands)
    return op.name, inputs, op.type.dtype, repr(op.attributes), op.regions


def originals(ops: Iterable[Op]) -> dict[Value, Value]:
    """For the result of each elementwise op, that of the first op to compute the same. Guards are looked through."""
    found: dict[Value, Value] = {}
    first: dict[Hashable, Value] = {}
    for op in ops:
        x, operands = op.results[0], [found.get(y, y) for y in op.operands]
        found[x] = operands[-1] if op.has(Trait.GUARD) else first.setdefault((_spelling(op, operands), x.shape), x)
    return found


def _shared(builder: Builder, equal: dict[Hashable, Value], op: Op, inputs: list[Value], shape: Sequence[int]) -> Value:
    """The result of a copy of `op` in this shape. However often the module spells it, there is one copy."""
    if (key := _spelling(op, inputs)) not in equal:
        equal[key] = Value(op.type.with_shape(shape))
        regions = (substitute(region, lambda x: Value(x.type.with_shape(shape), x.data)) for region in op.regions)
        builder.append(op.replace(operands=tuple(inputs), results=(equal[key],), regions=tuple(regions)))
    return equal[key]


def inverse(op: Op) -> Op | None:
    """The op that undoes a change of axes, unless that copies elements."""
    x, order = op.operands[0], list(op.get("permutation", op.get("broadcast_dimensions", ())))
    if not op.has(Trait.ONLY_CHANGES_AXES) or _copies_elements(op):
        return None
    back = op.replace(operands=op.results, results=(x,))
    if op.name == "stablehlo.transpose":
        return back.replace(attributes={"permutation": tuple(np.argsort(order).tolist())})
    return back.replace(name="stablehlo.reshape", attributes={}) if order == sorted(order) else None


def moved(builder: Builder, x: Value, op: Op) -> Value:
    """`op` changes axes, or is an elementwise op that takes `x` as a scalar."""
    type = x.type.with_shape(op.type.shape)
    if op.has(Trait.ONLY_CHANGES_AXES):
        return builder.emit(op.name, [x], type, **op.attributes)
    return builder.filled(type, x)
