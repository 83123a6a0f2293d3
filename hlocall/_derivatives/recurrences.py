"""Finds where to cut an unrolled recurrence into its steps, so that wrapping its expressions takes linear time.

    v1 = step(v0); v2 = step(v1); v3 = step(v2); ...; y = concatenate(v1, v2, v3, ...)

Each `v` ends an expression, which would hold a copy of every step before it. A *cut* is a value that later expressions
take as a leaf instead, as the body of a loop takes its carry. So a long recurrence is differentiated as its loop is.
"""

import collections
import functools
import itertools
from collections.abc import Collection, Mapping, Sequence

from hlocall._ir import Block, Builder, Op, Trait, Value, backward_slice, reachable, remove_dead_code
from hlocall._ir.rewriter import replace_uses, rewrite

_MOST_COPIES = 3  # Connected work is cut only if its expressions would hold more copies of it than this.
_MOST_SHARED = 100  # Of work that is cut, a shared value is still copied if it takes no more ops than this.
_LOGIC = ("stablehlo.and", "stablehlo.not", "stablehlo.or")


def find_cuts(definitions: Mapping[Value, Op], ends: Sequence[Value], marked: Collection[Value]) -> set[Value]:
    """`definitions` has the elementwise ops in order. The expressions of `marked` values may be wrapped."""
    definitions = {x: _without_mask(op) for x, op in definitions.items()}  # A mask may be made from any step.
    neighbours = collections.defaultdict(list)
    for x, op in definitions.items():
        for y in filter(definitions.__contains__, op.operands):
            neighbours[x].append(y)
            neighbours[y].append(x)
    position, readings = {x: i for i, x in enumerate(definitions)}, collections.Counter(ends)
    seen: set[Value] = set()
    cuts: set[Value] = set()
    for end in ends:
        if end not in seen:
            values = sorted(reachable([end], neighbours.__getitem__), key=position.__getitem__)
            seen.update(values)
            work, own_ends = {x: definitions[x] for x in values}, [x for x in values for _ in range(readings[x])]
            if _is_copied_too_often(work, own_ends):
                cuts |= _states(work, own_ends, marked)
    return cuts


def _is_copied_too_often(work: Mapping[Value, Op], ends: Sequence[Value]) -> bool:
    allowance = _MOST_COPIES * len(backward_slice(ends, work))
    totals = itertools.accumulate(len(backward_slice([end], work)) for end in ends)
    return any(total > allowance for total in totals)


def _states(work: Mapping[Value, Op], ends: Sequence[Value], marked: Collection[Value]) -> set[Value]:
    """The values that carry a step's history to later steps. A step is the work that an end is the first to need.

    What a later step can compute from values that it reads anyway is no state: `relu(v)` stays beside `relu(-v)`.
    """
    step: dict[Value, int] = {}
    for number, end in enumerate(sorted(ends, key=_depths(work).__getitem__)):
        step |= {op.results[0]: number for op in backward_slice([end], work, step.__contains__)}
    ops = {x: op for x, op in work.items() if x in step}
    last_step: dict[Value, int] = collections.defaultdict(int)  # In which each value is read.
    for x, op in ops.items():
        for y in op.operands:
            last_step[y] = max(last_step[y], step[x])
    states: set[Value] = set()
    has_history: set[Value] = set()  # These need a leaf, or a value of an earlier step, that no later step reads.
    sizes: dict[Value, int] = {}
    for x, op in ops.items():
        inner = [y for y in dict.fromkeys(op.operands) if y in ops]
        sizes[x] = min(1 + sum(sizes[y] for y in inner if y not in states), _MOST_SHARED)
        # A kink or a norm of leaves is cheap to copy, and what follows it may need it.
        is_first_mark = x in marked and not op.has(Trait.GUARD) and not any(y in marked for y in inner)
        older = (y for y in op.operands if not y.is_constant and step.get(y, -1) < step[x] and not is_first_mark)
        if any(last_step[y] <= step[x] for y in older) or any(y in has_history and y not in states for y in inner):
            has_history.add(x)
        if last_step[x] > step[x] and (x in has_history or sizes[x] == _MOST_SHARED):
            states.add(x)
    return states


def _depths(work: Mapping[Value, Op]) -> dict[Value, int]:
    depths: dict[Value, int] = {}
    for x, op in work.items():
        depths[x] = 1 + max((depths.get(y, 0) for y in op.operands), default=0)
    return depths


def copies_of_later_steps(block: Block, cuts: Collection[Value], original: Mapping[Value, Value]) -> set[Value]:
    """A guard's mask may read the predicates of later steps, from a copy of those steps. These are the copy's values.

    `original` has the elementwise values, each with the first that equals it.
    """
    if not cuts:
        return set()
    unmasked = {x: _without_mask(op) for x, op in block.definitions.items()}
    needed = {x for op in backward_slice(block.results, unmasked) for x in op.results}
    states, found = {original[x] for x in cuts}, set[Value]()
    for x in (x for x in original if x not in needed):
        op = block.definitions[x]
        reads_copy = (all if op.name in _LOGIC else any)(y in found for y in op.operands)
        if reads_copy or original[x] in states:
            found.add(x)
    return found


def _without_mask(op: Op) -> Op:
    return op.replace(operands=op.operands[-1:]) if op.has(Trait.GUARD) else op


def with_masks_open_at_ties(block: Block, copies: Collection[Value], tests: Collection[Op]) -> Block:
    """Let the gradient through a guard where one of these copied comparisons ties.

    The comparison itself takes a side there, in the expression of a later step, which the copy cannot know.
    """
    ties: dict[Value, Value] = {}

    def opened(builder: Builder, op: Op) -> Op | None:
        either = functools.partial(builder.apply, "or")
        if op in tests:
            ties[op.results[0]] = builder.compare(op.operands[0], "EQ", op.operands[1])
        elif not (known := [ties[y] for y in op.operands if y in ties]):
            return None
        elif op.results[0] not in copies:
            return replace_uses(op, {y: either(y, ties[y]) for y in op.operands if y in ties})
        elif op.name in _LOGIC:
            ties[op.results[0]] = functools.reduce(either, known)
        return None

    return remove_dead_code(rewrite(block, opened))
