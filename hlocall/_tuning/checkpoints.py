"""Cut a block into segments that reverse mode computes again, for `Module.checkpointed`.

    a = layer(x); b = layer(a); c = layer(b)
    ->  a = hlocall.checkpoint(x) {layer}; b = hlocall.checkpoint(a) {layer}; c = layer(b)

It changes no value and no derivative. A gradient then keeps what is live at the cuts, and the work of one segment at a
time, so the cuts are chosen to make the sum of those two least. A long loop is run as a loop of such segments instead.
No op is computed more than twice.
"""

import bisect
import collections
import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax import Array

from hlocall._ir import Block, Op, Trait, Value, backward_slice
from hlocall._ir.outlining import outlined
from hlocall._ops import Region, rule
from hlocall._ops.randomness import first_rng

_LOSS_COPIES = 3  # Of the results: about what a cross-entropy of 16-bit logits takes.


class _Plan(NamedTuple):
    """Ops, and about how many bytes their gradient takes."""

    ops: Sequence[Op]
    saved: float  # From the forward pass until the backward pass.
    peak: float  # While one segment is computed again.


def _bytes(values: Sequence[Value]) -> int:
    return sum(x.type.size * x.type.dtype.itemsize for x in values)


def _is_free(op: Op) -> bool:
    """XLA does such an op as a part of its reader, so each segment that needs it gets a copy."""
    return op.has(Trait.ONLY_CHANGES_AXES) or op.name == "stablehlo.iota"


def add_checkpoints(entry: Block) -> Block:
    if first_rng(entry):  # A hidden state rules out a gradient.
        return entry
    return entry.replace(ops=tuple(_Planner(entry).block(entry).ops))


class _Planner:
    def __init__(self, entry: Block) -> None:
        self.entry = entry
        self.work = functools.cache(self._work)
        self.block = functools.cache(self._block)
        self.alone = functools.cache(self._alone)

    def _work(self, op: Op) -> int:
        """About what reverse mode keeps of an op. A linear op needs nothing for itself, but its reader may."""
        if op.has(Trait.CONTROL_FLOW):
            return op.get("length", 1) * sum(self.work(inner) for region in op.regions for inner in region.ops)
        return 0 if _is_free(op) else _bytes(op.results) // (4 if op.has(Trait.LINEAR) else 1)

    def _alone(self, op: Op) -> _Plan:
        """An op that is a segment by itself, with checkpoints inside it. `_loops` puts those of a `while`."""
        if not op.has(Trait.CONTROL_FLOW) or op.name == "stablehlo.while":
            return _Plan([op], self.work(op), 0)
        plans = list(map(self.block, op.regions))
        regions = tuple(region.replace(ops=tuple(plan.ops)) for region, plan in zip(op.regions, plans, strict=True))
        if op.name != "hlocall.scan":
            # Its last segment is not computed again, so all of that is saved.
            return _Plan([op.replace(regions=regions)], sum(plan.saved + plan.peak for plan in plans), 0)
        length, state = op["length"], max(1, _bytes(op.results[: op["carries"]]))
        step = max(1, self.work(op) / max(1, length))
        steps = min(max(1, round(math.sqrt(length * state / step))), max(1, length))
        return _Plan([op.with_attributes(segment=steps)], length / steps * state, steps * step)

    def _block(self, block: Block) -> _Plan:
        ops = [op for op in block.ops if not _is_free(op)]
        if not ops:
            return _Plan(block.ops, 0, 0)
        works, spans = list(map(self.work, ops)), _live_spans(block, ops)
        if block is self.entry:  # The caller's loss is at its peak while the last segment is still kept.
            works[-1] += _LOSS_COPIES * _bytes(block.results)
        # What lives through many cuts, as a mask does, is saved once. So each cut bears only a share of it.
        totals = [0, *itertools.accumulate(works)]
        candidates = []
        budget = max(1.0, totals[-1])
        while budget >= max(1, totals[-1] / len(ops) / 2):
            changes = [0.0] * (len(ops) + 2)
            for size, first, last in spans:
                share = size / max(1, (totals[last] - totals[first]) // budget)
                changes[first + 1] += share
                changes[last + 1] -= share
            cuts = _cheapest_cuts(totals, list(itertools.accumulate(changes)), budget)
            candidates.append((self._cost(ops, totals, spans, cuts), cuts))
            budget /= 1.3
        (_, saved, peak), cuts = min(candidates)
        return _Plan(self._segmented(block, ops, cuts), saved, peak)

    def _cost(
        self, ops: list[Op], totals: list[int], spans: list[tuple[int, int, int]], cuts: list[int]
    ) -> tuple[float, float, float]:
        segment_of = functools.partial(bisect.bisect, cuts)
        saved: float = sum(size for size, first, last in spans if segment_of(first) != segment_of(last))
        peak = 0.0
        for start, end in itertools.pairwise(cuts):
            plan = self.alone(ops[start]) if end == start + 1 else _Plan((), 0, totals[end] - totals[start])
            saved, peak = saved + plan.saved, max(peak, plan.peak)
        return saved + peak, saved, peak

    def _segmented(self, block: Block, ops: list[Op], cuts: list[int]) -> Sequence[Op]:
        free = {x: op for x, op in block.definitions.items() if _is_free(op)}
        last_read = {x: last for x, (_, last) in _lifetimes(block, ops).items()}
        places = {op: i for i, op in enumerate(block.ops)}
        new: list[Op] = []
        for start, end in itertools.pairwise(cuts):
            segment = ops[start:end]
            if end == start + 1:
                new += self.alone(ops[start]).ops
            elif end == len(ops):  # The backward pass starts with the last one.
                new += segment
            else:
                results = [x for op in segment for x in op.results if last_read.get(x, 0) >= end]
                members = {*segment, *backward_slice([x for op in segment for x in op.uses], free)}
                new.append(outlined("hlocall.checkpoint", sorted(members, key=places.__getitem__), results))
        definitions = free | {x: op for op in new for x in op.results}
        return backward_slice([*block.results, *(x for op in reversed(new) for x in op.results)], definitions)


def _lifetimes(block: Block, ops: list[Op]) -> dict[Value, tuple[int, int]]:
    """For each result of these ops, the places of its op and of its last reader, which may be the block's end."""
    places = {x: i for i, op in enumerate(ops) for x in op.results}
    sources: dict[Value, Value] = {}
    for op in block.ops:
        if _is_free(op) and op.operands:
            sources[op.results[0]] = sources.get(op.operands[0], op.operands[0])
    readings = [*(op.uses for op in ops), block.results]
    return {
        y: (places[y], i) for i, values in enumerate(readings) for x in values if (y := sources.get(x, x)) in places
    }


def _live_spans(block: Block, ops: list[Op]) -> list[tuple[int, int, int]]:
    return [(_bytes([x]), first, min(last, len(ops) - 1)) for x, (first, last) in _lifetimes(block, ops).items()]


def _cheapest_cuts(totals: list[int], costs: list[float], budget: float) -> list[int]:
    """The cheapest places, from 0 to the end, that leave no ops together with more work than `budget`."""
    best, previous, window = [0.0], [0], collections.deque([0])
    for end in range(1, len(totals)):
        while len(window) > 1 and totals[end] - totals[window[0]] > budget:
            window.popleft()
        best.append(best[window[0]] + costs[end])
        previous.append(window[0])
        while window and best[window[-1]] > best[end]:
            window.pop()
        window.append(end)
    cuts = [len(totals) - 1]
    while cuts[-1]:
        cuts.append(previous[cuts[-1]])
    return cuts[::-1]


@rule("hlocall.checkpoint", traits=Trait.CONTROL_FLOW)
def checkpoint(op: Op, body: Region, *operands: Array) -> Sequence[Array]:
    return jax.checkpoint(body.__call__)(*operands)
