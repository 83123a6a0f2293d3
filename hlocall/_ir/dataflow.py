"""Which values depend on which, through calls, branches and loops. A callee's call sites are not told apart."""

import collections
import itertools
from collections.abc import Callable, Iterable, Sequence

from hlocall._ir.analysis import reachable
from hlocall._ir.nodes import Block, Op, Value
from hlocall._ir.traits import Trait

LINEAR_IN_ONE = {"stablehlo.divide": 0, "stablehlo.triangular_solve": 1}  # In the operand at this position.
Follows = Callable[[Op, Value, Value], bool]  # Whether to follow an op from a source to a target.


class Dataflow:
    def __init__(self, entry: Block) -> None:
        self._targets: dict[Value, list[tuple[Op, Value]]] = collections.defaultdict(list)
        self._sources: dict[Value, list[tuple[Op, Value]]] = collections.defaultdict(list)
        for op in entry.walk():
            for source, target in _flows(op):
                if not source.is_constant:
                    self._targets[source].append((op, target))
                    self._sources[target].append((op, source))

    def forward(self, values: Iterable[Value], follows: Follows = lambda *edge: True) -> set[Value]:
        """These values, and all that depend on them."""
        return set(reachable(values, lambda x: [y for op, y in self._targets[x] if follows(op, x, y)]))

    def backward(self, values: Iterable[Value], follows: Follows = lambda *edge: True) -> set[Value]:
        """These values, and all that they depend on."""
        return set(reachable(values, lambda y: [x for op, x in self._sources[y] if follows(op, x, y)]))


def is_linear(block: Block, values: Sequence[Value]) -> bool:
    """Whether every op that these values reach is linear in them. Only then is the ops' derivative the transpose.

    A solver in a pullback is not: its steps, and when it stops, depend on its cotangents.
    """
    reached = Dataflow(block).forward(values)

    def is_linear_op(op: Op) -> bool:
        positions = [i for i, x in enumerate(op.operands) if x in reached]
        if not positions or op.has(Trait.LINEAR) or op.has(Trait.MOVES_ELEMENTS) or op.has(Trait.CONTROL_FLOW):
            return True
        return len(positions) == 1 and (op.has(Trait.BILINEAR) or LINEAR_IN_ONE.get(op.name) == positions[0])

    return all(map(is_linear_op, block.walk())) and all(x.is_floating for x in reached)


def _flows(op: Op) -> Iterable[tuple[Value, Value]]:
    """Pairs of a source and a target. What a region captures needs none, as it is the same value inside."""
    everywhere, outputs = itertools.product, [region.results for region in op.regions]

    def in_order(sources: Iterable[tuple[Value, ...]], targets: list[tuple[Value, ...]]) -> list[tuple[Value, Value]]:
        return [pair for xs, ys in everywhere(sources, targets) for pair in zip(xs, ys, strict=False)]

    if op.name in ("func.call", "hlocall.on_devices") or (op.regions and op.has(Trait.ELEMENTWISE)):
        return in_order([op.operands], [op.regions[0].args]) + in_order(outputs, [op.results])
    if op.name in ("stablehlo.if", "stablehlo.case"):
        return [*everywhere(op.operands, op.results), *in_order(outputs, [op.results])]
    if op.name == "stablehlo.while":
        cond, body = op.regions
        carried = in_order([op.operands, body.results], [cond.args, body.args, op.results])
        return [*carried, *everywhere(cond.results, op.results)]
    if op.name == "hlocall.scan":
        (body,), count = op.regions, op["carries"]
        entering = in_order([op.operands, body.results[:count]], [body.args])
        return entering + in_order([op.operands[:count], body.results], [op.results])
    if op.name == "stablehlo.optimization_barrier":
        return in_order([op.operands], [op.results])
    # The first region of a `select_and_scatter` sees only its first operand.
    first = op.operands[:1] if op.name == "stablehlo.select_and_scatter" else op.operands
    seen = first, *[op.operands] * len(outputs)
    entering = [pair for xs, region in zip(seen, op.regions, strict=False) for pair in everywhere(xs, region.args)]
    return [*entering, *everywhere(itertools.chain(op.operands, *outputs), op.results)]
