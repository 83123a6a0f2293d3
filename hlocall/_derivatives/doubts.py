"""Finds signs that the producer had a derivative rule of its own, and warns if one is differentiated without it.

A sign changes no number. docs/derivatives.md lists them for users.
"""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jax import Array
from jax.custom_derivatives import SymbolicZero

from hlocall._errors import Hint, HloCallWarning
from hlocall._ir import Block, Op, Origin, Trait, Value
from hlocall._ir.dataflow import Dataflow
from hlocall._jax.custom_jvp import custom_jvp
from hlocall._jax.utils import marked, merge_lists, unmarked


class Doubt(NamedTuple):
    origin: Origin
    reason: str

    def __str__(self) -> str:
        return f"{self.origin} {self.reason}"


_SOLVER = "ends on a comparison of floats, as a solver does, and the slope of its iterations may not be the solution's"
_CANCELS = "adds and subtracts the same value, as is left of a `stop_gradient` such as a straight-through estimator's"
_FLAT = (
    "is on the way of an input that reaches the results only through rounding or comparison, so its gradient is zero"
)


def find_doubts(block: Block, only_loops: bool = False) -> dict[int, Doubt]:
    """For each argument whose gradient is in doubt, the first sign that it reaches."""
    dataflow = Dataflow(block)
    doubts: dict[int, Doubt] = {}
    positions = {arg: i for i, arg in enumerate(block.args) if arg.is_floating}
    results = [x for x in block.results if x.is_floating]
    matters = dataflow.backward(results, lambda op, x, y: _is_open(op))
    done: set[Value] = set()
    signs = [_solvers] if only_loops else [_solvers, _cancellations]
    for op, values, reason in (sign for find in signs for sign in find(block, dataflow)):
        if not matters.isdisjoint(op.results):
            sources = dataflow.backward(set(values) - done, lambda op, x, y: x not in done and _is_open(op))
            done.update(sources)
            doubts |= {positions[x]: Doubt(op.origin, reason) for x in positions.keys() & sources}
    for arg in () if only_loops else (positions.keys() & matters) - dataflow.backward(results, _has_slope) - done:
        if flat := _first_flat_op(arg, dataflow, matters):
            doubts[positions[arg]] = Doubt(flat.origin, _FLAT)
    return dict(sorted(doubts.items()))


def _first_flat_op(arg: Value, dataflow: Dataflow, matters: set[Value]) -> Op | None:
    """Where the slope ends. None if that is at a bitcast which refuses a tangent, as that is not silent."""
    ends = []

    def follows(op: Op, source: Value, target: Value) -> bool:
        if not (has_slope := _has_slope(op, source, target)) and target in matters:
            ends.append(op)
        return has_slope

    dataflow.forward([arg], follows)
    return None if any(op.name == "hlocall.opaque_bitcast" for op in ends) else ends[0]


def _is_open(op: Op) -> bool:
    """A gradient that is known to stop is not in doubt."""
    return op.name != "hlocall.stop_gradient"


def _has_slope(op: Op, source: Value, target: Value) -> bool:
    is_flat = op.has(Trait.PIECEWISE_CONSTANT) and source.type.kind == "f"
    return source.is_floating and target.is_floating and not is_flat


def tolerance_loops(block: Block) -> list[Op]:
    """The loops that end on a comparison of floats."""
    return [loop for loop, _, _ in _solvers(block, Dataflow(block))]


def _solvers(block: Block, dataflow: Dataflow) -> Iterator[tuple[Op, Sequence[Value], str]]:
    for loop in block.walk():
        if loop.name == "stablehlo.while":
            cond, body = loop.regions
            deciding, changing = dataflow.backward(cond.results), dataflow.forward(cond.args + body.args)
            tests = [op for region in loop.regions for op in region.walk() if op.name == "stablehlo.compare"]
            tests = [op for op in tests if op.results[0] in deciding and op.results[0] in changing]
            if compared := [x for op in tests for x in op.operands if x.is_floating]:
                yield loop, compared, _SOLVER


def _cancellations(entry: Block, dataflow: Dataflow) -> Iterator[tuple[Op, Sequence[Value], str]]:
    """`x + (y - x)` and `x - x`; and `(y + x) - x` or `x - (x - y)` if `y` is a rounding of `x`.

    For any other `y`, the last two are how double-word arithmetic finds a rounding error.
    """
    for block in entry.blocks():

        def operands(x: Value, name: str, block: Block = block) -> list[Value]:
            op = block.definitions.get(x)
            return list(map(block.unguarded, op.operands)) if op and op.name == f"stablehlo.{name}" else []

        def is_rounding(y: Value, x: Value) -> bool:
            return y in dataflow.forward([x]) and y not in dataflow.forward([x], _has_slope)

        for op in (op for op in block.ops if op.results and op.results[0].is_floating):
            if terms := operands(op.results[0], "add"):
                cancelled = [x for x, y in (terms, terms[::-1]) if operands(y, "subtract")[1:] == [x]]
            elif terms := operands(op.results[0], "subtract"):
                (a, b), summed, inner = terms, operands(terms[0], "add"), operands(terms[1], "subtract")
                cancelled = [b] if a is b or (b in summed and is_rounding(summed[summed[0] is b], b)) else []
                cancelled += [a] if inner[:1] == [a] and is_rounding(inner[1], a) else []
            else:
                continue
            if cancelled:
                yield op, cancelled, _CANCELS


def warn(function: str, doubt: object) -> None:
    warnings.warn(
        HloCallWarning(
            f"The gradient of @{function} is that of its ops, and may not be its producer's: {doubt}.",
            Hint(
                "Pass the producer's pullback as vjp=, or accept the gradient of the ops with vjp=False.",
                "Pass the producer's pullback as --vjp, or accept the gradient of the ops with --no-vjp.",
            ),
        ),
        stacklevel=1,
    )


def warning_if_differentiated(function: str, doubts: dict[int, Doubt], args: Sequence[Array]) -> list[Array]:
    """The arguments. If a tangent reaches any that is in doubt, there is one warning."""

    def jvp(primals: Any, tangents: Any) -> Any:
        for doubt in marked(list(doubts.values()), [not isinstance(t, SymbolicZero) for t in tangents])[:1]:
            warn(function, doubt)
        return primals, tangents

    identity = custom_jvp(lambda *xs: xs)
    identity.defjvp(jvp, symbolic_zeros=True)
    mask = [i in doubts for i in range(len(args))]
    return merge_lists(mask, unmarked(args, mask), identity(*marked(args, mask))) if doubts else list(args)
