"""Make kinks that are hit together take their slopes from the same side.

    y = add(hlocall.relu(x), log_plus_one(exponential(negate(abs(x)))))
    ->  y = hlocall.aligned_kinks(x), whose region is that expression and gives its kinks too

A smooth function is often a sum or a product of pieces that each have a kink at one place. Its slope there is right
only if all of them take the same side, whichever that is. `kink_groups.py` finds the kinks that can coincide,
this pass wraps their expressions, and `kink_sides.py` picks the side. Values do not change, nor does any slope where no
such kink is hit.
"""

import collections
import functools
import math

from hlocall._derivatives.expressions import Expressions, Place, has_slope, held_values, is_inner
from hlocall._derivatives.kink_groups import Arrays, KinkGroups
from hlocall._derivatives.kink_sides import SIGN, UNALIGNED, priority
from hlocall._derivatives.recurrences import with_masks_open_at_ties
from hlocall._ir import Block, Builder, Op, Trait, Value, backward_slice, each_block

_MOST_JOINED = 8  # Of a group of kinks that lies in several expressions, each holds a copy if it has no more than this.
_MOST_COPIED = 100  # A library function of more ops than this is computed once, outside an expression.
# XLA needs minutes and gigabytes to compile the search of an expression that is past both of these limits.
_MOST_KINKS, _MOST_OPS = 64, 500
_GOLDEN_RATIO = (1 + 5**0.5) / 2


def align_kinks(entry: Block) -> Block:
    # An inner block's results may be added up outside it. The entry's are the caller's own, and each stands alone.
    return each_block(
        lambda block: _aligned(block, block.args is entry.args and block.results is entry.results), _holds_arrays
    )(entry)


def _holds_arrays(op: Op) -> bool:
    """The rule of a reduction or a sort goes by what its body is, so that must stay as it is."""
    return not op.has(Trait.COMBINES_ELEMENTS) and not op.has(Trait.ELEMENTWISE)


def _aligned(block: Block, are_results_apart: bool, are_masks_open: bool = False) -> Block:
    order, held = {}, held_values(block)
    for i, op in enumerate(block.ops):
        if (rank := priority(op)) is not None and op.results[0] not in held:
            order[op] = rank, i
    if len(order) < 2 and not any(op.name == SIGN for op in order):
        return block
    costly = _costly_values(block, held)
    expressions = Expressions(block, order, lambda op: is_inner(op) and op.results[0] not in costly)
    kinks = [op for op in order if op.results[0] not in expressions.copies]
    groups = KinkGroups(expressions, kinks, dict.fromkeys(costly))
    if not groups.group:
        return block
    aligned = {expressions.original[op.results[0]] for op in groups.group if op.name == "stablehlo.compare"}
    tests = {block.definitions[x] for x in expressions.copies if expressions.original[x] in aligned}
    if tests and not are_masks_open:
        return _aligned(with_masks_open_at_ties(block, expressions.copies, tests), are_results_apart, True)
    results_of = _results_reached(expressions, are_results_apart)
    position = {op: i for i, op in enumerate([*block.ops, *expressions.returns])}
    ranks = {x: i for i, x in enumerate([*block.captures, *block.args, *block.definitions])}

    @functools.cache
    def members(first: Op, results: int) -> list[Op]:
        """The kinks of a group that have a part in the derivatives of these results."""
        return [kink for kink in groups.group[first] if results_of[kink] & results]

    @functools.cache
    def leader_of(first: Op, results: int) -> Op | None:
        """The kink whose convention a large group keeps. Every expression of the group must be able to compute it."""
        group = members(first, results)
        return group[0] if groups.have_equal_sources(group) else None

    def is_ready(kink: Op, user: Op) -> bool:
        """Whether a kink of another expression can be computed before this op."""
        leaves = (y for op in expressions.ops(kink.results) for y in op.operands if expressions.is_leaf(y))
        return all(position[block.definitions[y]] < position[user] for y in leaves if y in block.definitions)

    def wrap(builder: Builder, x: Value, user: Op) -> Op | None:
        own = collections.defaultdict(set)  # The expression's kinks, by the first of their group.
        for op in filter(groups.group.__contains__, expressions.ops([x]) if x not in held else ()):
            own[groups.group[op][0]].add(groups.distinct[op])
        others, large = [], []
        for first, part in own.items():
            if len(group := members(first, results_of[user])) <= _MOST_JOINED:
                others += [kink for kink in group if kink not in part]
            elif not part.issuperset(group):
                large.append(first)
        leader = leader_of(large[0], results_of[user]) if large else None
        joined = [k for k in sorted({*others, *filter(None, [leader])}, key=order.__getitem__) if is_ready(k, user)]
        if not joined and not large and not any(len(k) > 1 or next(iter(k)).name == SIGN for k in own.values()):
            return None
        starts: list[Place] = [(x, ()), *filter(None, (expressions.place_in(x, op.results[0]) for op in joined))]
        ops = dict.fromkeys(expressions.ops([y for y, _ in starts]))
        present = sorted(filter(groups.group.__contains__, ops), key=lambda op: (op is not leader, order[op]))
        region, operands = expressions.extract(builder, ops, starts, present)
        arrays = {arg: _unmoved(y, builder, costly) for arg, y in zip(region.args, operands, strict=True)}
        if not large and len((region := _with_coinciding_kinks(region, arrays)).results) == 1:
            return None
        if len(region.results) - 1 > _MOST_KINKS and len(region.ops) > _MOST_OPS:
            return Op(UNALIGNED, (x,), (Value(x.type),), {}, (), present[0].origin)
        attributes: dict[str, object] = {"directions": _directions(region, arrays, ranks, bool(large))}
        attributes |= {"leaders": int(leader in ops)} if large else {}
        ranks[result := Value(x.type)] = ranks[x]
        return Op("hlocall.aligned_kinks", tuple(operands), (result,), attributes, (region,), present[0].origin)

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
    kinks = list(filter(set(results).__contains__, region.definitions))
    groups = KinkGroups(Expressions(region, ()), [region.definitions[x] for x in kinks], arrays)
    return region.replace(results=(value, *(x for x in results if region.definitions[x] in groups.group)))


def _directions(region: Block, arrays: Arrays, ranks: dict[Value, int], is_part: bool) -> tuple[float, ...]:
    """A rate at which to move each leaf of a kink, with no two in a simple ratio.

    They go by the order in which the arrays are defined, so that two expressions with the same kinks move alike. The
    expressions of a large group each hold a part of it, so there a rate goes by the array's place in the whole block.
    """
    read = {x for op in backward_slice(region.results[1:], region.definitions) for x in op.operands}
    places = {x: ranks.get(array, -1) for x, array in arrays.items() if x in read and x.is_floating and array}
    views = collections.Counter[int]()  # Of each array so far.
    rates = {}
    for i, x in enumerate(sorted(places, key=places.__getitem__)):
        rates[x] = -1 - (places[x] + views[places[x]] * math.pi if is_part else i) * _GOLDEN_RATIO % 1
        views[places[x]] += 1
    return tuple(rates.get(x, 0.0) for x in region.args)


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
