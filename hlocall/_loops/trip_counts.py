"""Proves how often a loop runs, and what its counters are on each trip, by simulating the counters in NumPy."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hlocall import _limits
from hlocall._ir import Block, Op, Trait, Value, subgraph
from hlocall._ir.constant_folding import compute

Series = dict[Value, np.ndarray]  # For each scalar or short vector, a row of its elements for each trip.
Counters = dict[int, tuple[np.ndarray, np.ndarray]]  # The start and the step, by carry.

_LONGEST_VECTOR = 8
_MOST_TERMS = 8
_ELEMENTS_AT_ONCE = 1 << 20  # Trips times ops, which bounds the memory.


class CountedLoop(NamedTuple):
    body: Block
    trips: int
    counters: Counters

    def series(self, values: Sequence[Value]) -> Series:
        """What these values of the body are on each trip, for those that the counters decide."""
        return _run(_slice_for(self.body, values), self.counters, range(self.trips))


def count(loop: Op) -> CountedLoop | None:
    """None unless constants decide when the loop ends."""
    cond, body = loop.regions
    constants = {i: x.array for i, x in enumerate(loop.operands) if x.is_constant}
    starts = {i: x.reshape(1) for i, x in constants.items() if x.size == 1 and x.dtype.kind in "iu"}
    stepping = _slice_for(body, [body.results[i] for i in starts])
    # Guess from the first trip that each counter moves by a fixed step. The guess is checked for every trip below.
    first = _run(stepping, {i: (start, start) for i, start in starts.items()}, range(1))
    counters = {i: (x, first[body.results[i]][0] - x) for i, x in starts.items() if body.results[i] in first}
    done, longest = 0, max(64, _ELEMENTS_AT_ONCE // (1 + len(cond.ops) + len(stepping.ops)))
    while done <= _limits.LOOP_TRIPS:
        ahead = range(done, done + min(64 + 4 * done, longest))
        if (goes_on := _run(cond, counters, ahead).get(cond.results[0])) is None:
            return None
        taken = ahead if goes_on.all() else ahead[: goes_on.argmin()]
        series, after = _run(stepping, counters, taken), range(taken.start + 1, taken.stop + 1)
        held = {i: c for i, c in counters.items() if np.array_equal(series.get(body.results[i], ()), _at(after, *c))}
        if len(held) < len(counters):
            counters = held
        elif taken != ahead:
            return CountedLoop(body, taken.stop, counters)
        else:
            done = ahead.stop
    return None


def most_trips(loop: Op) -> int | None:
    """A bound for a loop that goes on while several conditions hold, if constants decide one of them."""
    cond, body = loop.regions
    conjunctions = {op.results[0]: op.operands for op in cond.ops if op.name == "stablehlo.and"}
    terms = list(cond.results)
    for term in terms:
        terms += conjunctions.pop(term, ())
    counts = (count(loop.replace(regions=(_slice_for(cond, [term]), body))) for term in terms[1:_MOST_TERMS])
    return min((counted.trips for counted in counts if counted), default=None)


def _slice_for(block: Block, values: Sequence[Value]) -> Block:
    return subgraph(block.args, values, block.definitions)


def _at(trips: range, start: np.ndarray, step: np.ndarray) -> np.ndarray:
    """In the counter's own type, so that it wraps around as the loop's does."""
    return start + step * np.arange(trips.start, trips.stop).astype(step.dtype)[:, None]


def _is_vector(value: Value) -> bool:
    return 0 < value.type.size == max(value.shape, default=1) <= _LONGEST_VECTOR


def _run(block: Block, counters: Counters, trips: range) -> Series:
    series = {block.args[i]: _at(trips, *counter) for i, counter in counters.items()}

    def has(value: Value) -> bool:
        if value.data is not None and _is_vector(value):
            series[value] = np.broadcast_to(value.array.reshape(-1), [len(trips), value.type.size])
        return value in series

    for op in block.ops:
        is_known = len(op.results) == 1 and op.operands and _is_vector(op.results[0]) and all(map(has, op.operands))
        if is_known and (rows := _apply(op, [series[value] for value in op.operands])) is not None:
            series[op.results[0]] = np.broadcast_to(rows, [len(trips), op.type.size])
    for value in block.results:
        has(value)
    return series


def _apply(op: Op, operands: list[np.ndarray]) -> np.ndarray | None:
    if op.name == "stablehlo.concatenate":
        return np.concatenate(operands, 1)
    if op.name == "stablehlo.slice" and op.type.shape:
        axis = np.argmax(op.operands[0].shape)
        return operands[0][:, op["start_indices"][axis] : op["limit_indices"][axis] : op["strides"][axis]]
    return operands[0] if op.has(Trait.ONLY_CHANGES_AXES) else compute(op, operands)
