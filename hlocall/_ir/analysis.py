"""Which ops read a value, and which ops a value depends on."""

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from hlocall._ir.nodes import Block, Op, Value

T = TypeVar("T")


def users(ops: Iterable[Op]) -> dict[Value, list[Op]]:
    """For each value, the ops that read it: in order, and once for each use. Being returned is not a use."""
    found = collections.defaultdict(list)
    for op in ops:
        for value in op.uses:
            found[value].append(op)
    return found


def reachable(starts: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> list[T]:
    """The nodes that a graph leads to from `starts`. Unless it has a cycle, each comes after its neighbours."""
    found, seen, pending = [], set(), [(node, False) for node in starts]
    while pending:
        node, is_expanded = pending.pop()
        if is_expanded:
            found.append(node)
        elif node not in seen:
            seen.add(node)
            pending += [(node, True), *((other, False) for other in neighbours(node))]
    return found


def backward_slice(
    values: Iterable[Value], definitions: Mapping[Value, Op], stop: Callable[[Value], bool] = lambda value: False
) -> list[Op]:
    """The ops that compute these values, in an order that can run. What `stop` marks is taken as given."""

    def producers(values: Iterable[Value]) -> list[Op]:
        return [definitions[value] for value in values if value in definitions and not stop(value)]

    return reachable(producers(values), lambda op: producers(op.uses))


def subgraph(args: Sequence[Value], results: Sequence[Value], definitions: Mapping[Value, Op]) -> Block:
    """The block that computes these results from these arguments. It captures whatever else it needs."""
    return Block(tuple(args), tuple(backward_slice(results, definitions, set(args).__contains__)), tuple(results))


def dependents(sources: Iterable[Value], ops: Iterable[Op]) -> set[Value]:
    """The sources, and what these ops, which are in order, make from any of them."""
    reached = set(sources)
    for op in ops:
        if not reached.isdisjoint(op.uses):
            reached.update(op.results)
    return reached


def dependent_part(args: Sequence[Value], results: Sequence[Value], definitions: Mapping[Value, Op]) -> Block:
    """The ops on the way from any of the arguments to the results. The block captures what does not depend on those."""
    reached = dependents(args, ops := backward_slice(results, definitions))
    return Block(tuple(args), tuple(op for op in ops if not reached.isdisjoint(op.uses)), tuple(results))


def remove_dead_code(block: Block) -> Block:
    """The block without the ops that its results do not depend on."""
    live = set(backward_slice(block.results, block.definitions))
    return block if len(live) == len(block.ops) else block.replace(ops=tuple(op for op in block.ops if op in live))
