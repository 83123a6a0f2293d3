"""Groups the kinks that can be hit together, in time that is linear in the size of the block.

A kink's *sources* are the leaves, and the results of other kinks, that its operands are made from. Two kinks can
coincide if one reads only sources that the other reads too, or if one is a function of the other and of its sources.
A kink that is made from a member of a group belongs to that group too.
"""

import collections
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import ml_dtypes

from hlocall._derivatives.expressions import Expressions
from hlocall._derivatives.kink_sides import SIGN
from hlocall._ir import Block, Op, Trait, Value, reachable

# For a leaf, the array that it is a view of, or None if it has no gradient. One that is left out stands for itself.
Arrays = Mapping[Value, Value | None]
Sources = frozenset[Value]

_MOST_SOURCES = 16  # Of a value that has more, the latest stand for all.
_THRESHOLDS = {"stablehlo.compare", "stablehlo.maximum", "stablehlo.minimum"}
_FIXED_POINTS = {"hlocall.relu": [0.0], "hlocall.relu6": [0.0, 6.0], "stablehlo.abs": [0.0], SIGN: [0.0]}


class KinkGroups:
    """`group[kink]` lists the kinks of its group, if it has any. A kink that guards have copied counts once."""

    def __init__(self, expressions: Expressions, kinks: Sequence[Op], arrays: Arrays) -> None:
        """`kinks` are in the order of the block."""
        self._block, self._expressions = expressions.block, expressions
        original = expressions.original
        latest = {original[kink.results[0]]: kink for kink in kinks}  # A guard's copy comes before the kink itself.
        self._kink_of = {kink.results[0]: latest[original[kink.results[0]]] for kink in kinks}
        distinct = [kink for kink in kinks if self._kink_of[kink.results[0]] is kink]
        self._sources = self._find_sources(arrays)
        links = collections.defaultdict[Op, list[Op]](list)

        def link(a: Op, b: Op) -> None:
            links[a].append(b)
            links[b].append(a)

        for pair in self._partners(distinct):
            link(*pair)
        for kink in distinct:
            for inner in filter(links.__contains__, self._inner_kinks(kink)):
                link(kink, inner)
        position, groups = {kink: i for i, kink in enumerate(distinct)}, dict[Op, list[Op]]()
        for kink in links:
            if kink not in groups:
                members = sorted(reachable([kink], links.__getitem__), key=position.__getitem__)
                groups |= dict.fromkeys(members, members)
        self.distinct = {kink: self._kink_of[kink.results[0]] for kink in kinks}
        self.group = {kink: groups[same] for kink, same in self.distinct.items() if same in groups}

    def have_equal_sources(self, kinks: Sequence[Op]) -> bool:
        return len({self._sources[kink.results[0]] for kink in kinks}) == 1

    def _find_sources(self, arrays: Arrays) -> dict[Value, Sources]:
        block, sources = self._block, dict[Value, Sources]()
        ranks = {x: i for i, x in enumerate([*block.captures, *block.args, *block.definitions])}

        def of(x: Value) -> Sources:
            if self._expressions.is_leaf(x):
                array = arrays.get(x, x)
                return frozenset() if array is None or array.is_constant else frozenset([array])
            return frozenset(self._kink_of[x].results) if x in self._kink_of else sources[x]

        for x, op in self._expressions.definitions.items():
            found = frozenset().union(*map(of, op.operands[-1:] if op.has(Trait.GUARD) else op.operands))
            if len(found) > _MOST_SOURCES:
                found = frozenset(sorted(found, key=lambda y: ranks.get(y, -1))[-_MOST_SOURCES:])
            sources[x] = found
        return sources

    def _inner_kinks(self, kink: Op) -> list[Op]:
        sources = self._sources[kink.results[0]]
        return [self._kink_of[x] for x in sources if x in self._kink_of and not self._expressions.is_leaf(x)]

    def _partners(self, kinks: Sequence[Op]) -> Iterator[tuple[Op, Op]]:
        """Enough pairs to connect each group."""
        uses = collections.Counter(x for op in self._block.ops for x in op.uses)
        yield from ((kink, kink) for kink in kinks if kink.name == SIGN and uses[kink.results[0]] > 1)
        alike = collections.defaultdict[Sources, list[Op]](list)
        for kink in kinks:
            alike[sources := self._sources[kink.results[0]]].append(kink)
            inner = self._inner_kinks(kink)
            others = sources - {op.results[0] for op in inner}
            around = (op for op in inner if others <= self._sources[op.results[0]])
            yield from ((kink, op) for op in around if not self._is_next_bound(kink, op))
        alike.pop(frozenset(), None)
        # A kink of a recurrence's parameters alone would link all of its steps.
        reads_state = functools.cache(lambda sources: any(x in self._expressions.cuts for x in sources))
        pairs = [(a, b) for a, b in _subsets(list(alike)) if reads_state(a) == reads_state(b)]
        yield from ((alike[a][0], alike[b][0]) for a, b in pairs)
        related = set(itertools.chain(*pairs))
        for sources, members in alike.items():
            pairs_at_points = None if sources in related else _at_equal_points(members, self._block)
            yield from itertools.pairwise(members) if pairs_at_points is None else pairs_at_points

    def _is_next_bound(self, outer: Op, inner: Op) -> bool:
        """Whether the two make a clip: one bounds the other's result, by another number."""
        if outer.name not in _THRESHOLDS or inner.name not in _THRESHOLDS - {"stablehlo.compare"}:
            return False
        (x, limits), (_, others) = (_variable_and_numbers(op, self._block) for op in (outer, inner))
        return x is inner.results[0] and bool(limits) and bool(others) and limits != others


def _subsets(sets: Sequence[Sources]) -> Iterator[tuple[Sources, Sources]]:
    """The pairs in which the first set is a part of the second. A set is looked up by its rarest element."""
    counts = collections.Counter(itertools.chain(*sets))
    by_rarest = collections.defaultdict(list)
    for part in sets:
        by_rarest[min(part, key=counts.__getitem__)].append(part)
    return ((part, whole) for whole in sets for x in whole for part in by_rarest.get(x, ()) if part < whole)


def _at_equal_points(kinks: Sequence[Op], block: Block) -> list[tuple[Op, Op]] | None:
    """If each kink lies at known values of one array, as the knots of a spline do, the pairs that share a value."""
    found = [_points(kink, block) for kink in kinks] if len(kinks) > 1 else []
    if len({array for array, _ in found}) != 1 or not all(points for _, points in found):
        return None
    tolerance = 8 * float(ml_dtypes.finfo(found[0][0].type.dtype).eps)
    in_order = sorted((point, i) for i, (_, points) in enumerate(found) for point in points)
    return [
        (kinks[i], kinks[j])
        for (a, i), (b, j) in itertools.pairwise(in_order)
        if i != j and math.isclose(a, b, rel_tol=tolerance, abs_tol=tolerance)
    ]


def _points(kink: Op, block: Block) -> tuple[Value, list[float]]:
    """An array, and the values of its elements at which the kink is hit. There are none if they are not constants."""
    x, numbers = _variable_and_numbers(kink, block)
    points = _FIXED_POINTS.get(kink.name, numbers)
    while points and (op := block.definitions.get(x)):
        y, numbers = _variable_and_numbers(op, block)
        number, is_first = numbers[0] if numbers else 0.0, bool(op.operands) and op.operands[0].splat is None
        if op.name == "stablehlo.negate":
            points = [-point for point in points]
        elif op.name == "stablehlo.add" and numbers:
            points = [point - number for point in points]
        elif op.name == "stablehlo.subtract" and numbers:
            points = [point + number if is_first else number - point for point in points]
        elif op.name == "stablehlo.multiply" and number:
            points = [point / number for point in points]
        elif op.name == "stablehlo.divide" and number and is_first:
            points = [point * number for point in points]
        else:
            break
        x = y
    return x, points if all(map(math.isfinite, points)) else []


def _variable_and_numbers(op: Op, block: Block) -> tuple[Value, list[float]]:
    """An op's operands, if all but one are real splats. Otherwise there are no numbers."""
    variables = [x for x in op.operands if x.splat is None or x.type.kind != "f"]
    if len(variables) != 1:
        return op.results[0], []
    return block.unguarded(variables[0]), [float(x.splat) for x in op.operands if x is not variables[0]]
