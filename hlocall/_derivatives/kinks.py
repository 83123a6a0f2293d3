"""Make kinks that are hit together take their slopes from the same side.

    y = add(hlocall.relu(x), log_plus_one(exponential(negate(abs(x)))))
    ->  y = hlocall.aligned_kinks(x), whose region is that expression and gives its kinks too

A smooth function is often a sum or a product of pieces that each have a kink at one place. Its slope there is right
only if all of them take the same side, whichever that is. This pass finds the kinks that can coincide, and
`kink_sides.py` picks the side. Values do not change, nor does any slope where fewer than two such kinks are hit.
"""

import collections
from collections.abc import Collection, Mapping

from hlocall._derivatives.expressions import Expressions, Place, has_slope, held_values, is_inner
from hlocall._derivatives.kink_sides import SIGN, UNALIGNED, priority
from hlocall._ir import Block, Builder, Op, Trait, Value, backward_slice, each_block, reachable, users

_THRESHOLDS = {"stablehlo.compare", "stablehlo.maximum", "stablehlo.minimum"}
_MOST_KINKS = 64  # An aligned expression is traced several times over, and XLA cannot compile a much larger one.
_MOST_COPIED = 100  # Ops of one library function, for the same reason.
_GOLDEN_RATIO = (1 + 5**0.5) / 2

# For a leaf, the array that it is a view of, or None if it has no gradient. One that is left out stands for itself.
Arrays = Mapping[Value, Value | None]


def align_kinks(entry: Block) -> Block:
    # An inner block's results may be added up outside it. The entry's are the caller's own, and each stands alone.
    return each_block(
        lambda block: _aligned(block, block.args is entry.args and block.results is entry.results), _holds_arrays
    )(entry)


def _holds_arrays(op: Op) -> bool:
    """The rule of a reduction or a sort goes by what its body is, so that must stay as it is."""
    return not op.has(Trait.COMBINES_ELEMENTS) and not op.has(Trait.ELEMENTWISE)


def _aligned(block: Block, are_results_apart: bool) -> Block:
    order, held = {}, held_values(block)
    for i, op in enumerate(block.ops):
        if (rank := priority(op)) is not None and op.results[0] not in held:
            order[op] = rank, i
    if len(order) < 2 and not any(op.name == SIGN for op in order):
        return block
    costly = _costly_values(block, held)
    expressions = Expressions(block, lambda op: is_inner(op) and op.results[0] not in costly)
    kinks = _Kinks(expressions, order, dict.fromkeys(costly))
    if not kinks.partners:
        return block
    results_of = _results_reached(expressions, are_results_apart)
    position = {op: i for i, op in enumerate([*block.ops, *expressions.returns])}
    ranks = {x: i for i, x in enumerate([*block.captures, *block.args, *block.definitions])}

    def can_join(kink: Op, user: Op) -> bool:
        """Whether a kink of another expression is added to this one later on, and can be computed here."""
        if not results_of[kink] & results_of[user]:
            return False
        leaves = (y for op in expressions.ops(kink.results) for y in op.operands if y not in expressions.definitions)
        return all(position[block.definitions[y]] < position[user] for y in leaves if y in block.definitions)

    def wrap(builder: Builder, x: Value, user: Op) -> Op | None:
        if x in held:
            return None
        own = dict.fromkeys(op for op in expressions.ops([x]) if op in order)
        others: set[Op] = set()
        if len(kinks.coinciding(list(own))) <= _MOST_KINKS:  # With too many already, none is worth joining.
            others = set(reachable([op for op in own if op in kinks.partners], kinks.related)) - own.keys()
        joined = (op.results[0] for op in sorted(others, key=order.__getitem__) if can_join(op, user))
        starts: list[Place] = [(x, ()), *filter(None, (expressions.place_in(x, y) for y in joined))]
        ops = dict.fromkeys(expressions.ops([y for y, _ in starts]))
        present = [op for op in ops if op in order]
        if not (aligned := kinks.coinciding(present)):
            return None
        origin = min(aligned, key=order.__getitem__).origin
        if len(aligned) > _MOST_KINKS:
            return Op(UNALIGNED, (x,), (Value(x.type),), {}, (), origin)
        region, operands = expressions.extract(builder, ops, starts, sorted(present, key=order.__getitem__))
        arrays = {arg: _unmoved(y, builder, costly) for arg, y in zip(region.args, operands, strict=True)}
        if len((region := _with_coinciding_kinks(region, arrays)).results) == 1:
            return None
        attributes = {"directions": _directions(region, arrays, ranks)}
        return Op("hlocall.aligned_kinks", tuple(operands), (Value(x.type),), attributes, (region,), origin)

    return expressions.wrap(wrap)


def _costly_values(block: Block, held: set[Value]) -> set[Value]:
    """Values of JAX's library functions that take many ops. Each stays outside an expression, and is computed once."""
    values = [op.operands[0] for op in block.ops if op.name == "hlocall.jax_function"]
    return {x for x in values if len(backward_slice([x], block.definitions, lambda y: y not in held)) > _MOST_COPIED}


def _unmoved(x: Value, builder: Builder, costly: set[Value]) -> Value | None:
    if x.is_constant or x in costly:
        return None
    op = builder.definitions.get(x)
    return _unmoved(op.operands[0], builder, costly) if op and op.has(Trait.ONLY_CHANGES_AXES) else x


def _with_coinciding_kinks(region: Block, arrays: Arrays) -> Block:
    """The choice is made again in the region, where a kink that the module spells twice is one op."""
    value, *results = region.results
    kinks = [op for op in region.ops if op.results[0] in results]
    kept = _Kinks(Expressions(region), kinks, arrays).coinciding(kinks)
    return region.replace(results=(value, *(x for x in results if region.definitions[x] in kept)))


class _Kinks:
    """Which of a block's kinks can coincide. That takes what they compare to be made from the same arrays."""

    def __init__(self, expressions: Expressions, kinks: Collection[Op], arrays: Arrays) -> None:
        self.definitions, self.kinks, self.arrays = expressions.definitions, set(kinks), arrays
        self.block = expressions.block
        self.sources = {kink: self._sources(kink) for kink in kinks}
        self.partners: dict[Op, set[Op]] = collections.defaultdict(set)
        self.readers = readers = collections.defaultdict[Value, list[Op]](list)
        for kink, sources in self.sources.items():
            for source in sources:
                readers[source].append(kink)
        readings = users(expressions.block.ops)
        for kink, sources in self.sources.items():
            if kink.name == SIGN and len(readings[kink.results[0]]) > 1:  # Each use is a kink.
                self.partners[kink].add(kink)
            inner = [op for x in sources if (op := self.definitions.get(x))]
            rarest = min((readers[x] for x in sources), key=len, default=[])
            alike = [other for other in rarest if other is not kink and sources <= self.sources[other]]
            around = [op for op in inner if sources <= {*self.sources[op], *(other.results[0] for other in inner)}]
            for other in (other for other in alike + around if not self._are_apart(kink, other)):
                self.partners[kink].add(other)
                self.partners[other].add(kink)

    def related(self, kink: Op) -> list[Op]:
        """Its partners, and the kinks that are made from it."""
        return [*self.partners.get(kink, ()), *self.readers[kink.results[0]]]

    def _sources(self, kink: Op) -> set[Value]:
        """The leaves, and the results of other kinks, that a kink's operands are made from."""

        def operands(x: Value) -> list[Value]:
            op = self.definitions.get(x)
            return [] if op is None or op in self.kinks else self._operands(op)

        found = (self.arrays.get(x, x) for x in reachable(self._operands(kink), operands))
        return {
            x
            for x in found
            if x and not x.is_constant and (self.definitions.get(x) in self.kinks or x not in self.definitions)
        }

    def _operands(self, op: Op) -> list[Value]:
        """A guard is looked through."""
        return list(map(self.block.unguarded, op.operands))

    def _are_apart(self, a: Op, b: Op) -> bool:
        """Whether they compare one value with different numbers, as a clip's two do, or are copies of one op."""
        if (a.name, self._operands(a), a.attributes) == (b.name, self._operands(b), b.attributes):
            return True
        if any(op.name not in _THRESHOLDS or sum(x.splat is not None for x in op.operands) != 1 for op in (a, b)):
            return False
        (x, limit), (y, other) = (sorted(self._operands(op), key=lambda x: x.is_constant) for op in (a, b))
        return limit.splat != other.splat and (x is y or (x is b.results[0] and b.name != "stablehlo.compare"))

    def coinciding(self, kinks: list[Op]) -> list[Op]:
        """Those of these kinks, which are in order, that have a partner among them or are made from one that has."""
        present, found = set(kinks), {}
        for kink in kinks:
            if not present.isdisjoint(self.partners.get(kink, ())) or any(x in found for x in self.sources[kink]):
                found[kink.results[0]] = kink
        return list(found.values())


def _directions(region: Block, arrays: Arrays, ranks: dict[Value, int]) -> tuple[float, ...]:
    """A rate at which to move each leaf of a kink, with no two in a simple ratio.

    They go by the order in which the arrays are defined, so that two expressions with the same kinks move alike.
    """
    read = {x for op in backward_slice(region.results[1:], region.definitions) for x in op.operands}
    moving = [x for x in region.args if x in read and x.is_floating and arrays[x]]
    moving.sort(key=lambda x: ranks.get(arrays[x] or x, -1))
    return tuple(-1 - moving.index(x) * _GOLDEN_RATIO % 1 if x in moving else 0.0 for x in region.args)


def _results_reached(expressions: Expressions, are_apart: bool) -> dict[Op, int]:
    """For each op, a bit for each result in whose derivative it has a part."""
    ops = {op: 1 << i * are_apart for i, op in enumerate(expressions.returns) if op.operands[0].is_floating}
    values: dict[Value, int] = collections.defaultdict(int)
    for op in reversed([*expressions.block.ops, *expressions.returns]):
        for x in op.results:
            ops[op] = ops.get(op, 0) | values[x]
        for x in op.uses:
            values[x] |= ops.setdefault(op, 0) if has_slope(op) or not x.is_floating else 0
    return collections.defaultdict(int, ops)
