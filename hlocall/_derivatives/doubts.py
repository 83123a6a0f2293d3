"""Finds signs that the producer had a derivative rule of its own, and reports one that is differentiated without it.

A sign that usually stands beside a wrong number is an error, and any other a warning. `Options.may_lack_rules` switches
all of them. docs/gradients.md lists them for users.
"""

import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jax import Array
from jax.custom_derivatives import SymbolicZero

from hlocall._derivatives.kink_sides import UNALIGNED
from hlocall._errors import Hint, HloCallWarning, UnsupportedError
from hlocall._ir import Block, Op, Origin, Trait, Value
from hlocall._ir.dataflow import Dataflow, Follows
from hlocall._jax.custom_jvp import with_jvp
from hlocall._jax.utils import marked, merge_lists, unmarked
from hlocall._options import Options


class Doubt(NamedTuple):
    origin: Origin
    reason: str
    is_error: bool

    def __str__(self) -> str:
        return f"{self.origin} {self.reason}"


_MOST_STEPS = 500  # Between a value and a rounding of it.
_SOLVER = "ends on a comparison of floats, as a solver does, and the slope of its iterations may not be the solution's"
_CANCELS = "adds and subtracts the same value, as is left of a `stop_gradient` such as a straight-through estimator's"
_KINKS = "is one of too many kinks to align, so a slope may be wrong exactly where several of them meet"
_FLAT = (
    "is on the way of an input that reaches the results only through rounding or comparison, so its gradient is zero"
)


def find_doubts(block: Block, options: Options) -> dict[int, Doubt]:
    """For each argument whose gradient is in doubt, the first sign that it reaches. Errors come before warnings."""
    if not options.may_lack_rules:
        return {}
    dataflow = Dataflow(block)
    doubts: dict[int, Doubt] = {}
    positions = {arg: i for i, arg in enumerate(block.args) if arg.is_floating}
    results = [x for x in block.results if x.is_floating]
    matters = dataflow.backward(results, _is_open)
    # JAX has no reverse rule for such a loop, so its own gradient did not come from the iterations. Enzyme's does.
    signs = [
        (_solvers, _SOLVER, options.is_from_jax, _is_open, matters),
        (_cancellations, _CANCELS, True, _carries_gradient, dataflow.backward(results, _carries_gradient)),
        (_unaligned, _KINKS, False, _is_open, matters),
    ]
    for find, reason, is_error, follows, reaching in sorted(signs, key=lambda sign: not sign[2]):
        done: set[Value] = set()
        for op, values in find(block, dataflow):
            if not reaching.isdisjoint(op.results):
                done.update(sources := _sources(dataflow, values, follows, done))
                doubt = Doubt(op.origin, reason, is_error)
                doubts = dict.fromkeys(map(positions.__getitem__, positions.keys() & sources), doubt) | doubts
    for arg in (positions.keys() & matters) - dataflow.backward(results, _has_slope):
        if positions[arg] not in doubts and (flat := _first_flat_op(arg, dataflow, matters)):
            doubts[positions[arg]] = Doubt(flat.origin, _FLAT, False)
    return dict(sorted(doubts.items()))


def _sources(dataflow: Dataflow, values: Sequence[Value], follows: Follows, done: set[Value]) -> set[Value]:
    return dataflow.backward(set(values) - done, lambda op, x, y: x not in done and follows(op, x, y))


def _first_flat_op(arg: Value, dataflow: Dataflow, matters: set[Value]) -> Op | None:
    """Where the slope ends. None if that is at a bitcast which refuses a tangent, as that is not silent."""
    ends = []

    def follows(op: Op, source: Value, target: Value) -> bool:
        if not (has_slope := _has_slope(op, source, target)) and target in matters:
            ends.append(op)
        return has_slope

    dataflow.forward([arg], follows)
    return None if any(op.name == "hlocall.opaque_bitcast" for op in ends) else ends[0]


def _is_open(op: Op, source: Value, target: Value) -> bool:
    """A gradient that is known to stop is not in doubt."""
    return op.name != "hlocall.stop_gradient"


def _carries_gradient(op: Op, source: Value, target: Value) -> bool:
    return _is_open(op, source, target) and _has_slope(op, source, target)


def _has_slope(op: Op, source: Value, target: Value) -> bool:
    is_flat = op.has(Trait.PIECEWISE_CONSTANT) and source.type.kind == "f"
    return source.is_floating and target.is_floating and not is_flat


def tolerance_loops(block: Block) -> list[Op]:
    """The loops that end on a comparison of floats."""
    return [loop for loop, _ in _solvers(block, Dataflow(block))]


def _solvers(block: Block, dataflow: Dataflow) -> Iterator[tuple[Op, Sequence[Value]]]:
    loops = (op for op in block.walk() if op.name == "stablehlo.while")
    return ((loop, compared) for loop in loops if (compared := _compared_floats(loop, dataflow)))


def _compared_floats(loop: Op, dataflow: Dataflow) -> list[Value]:
    """The operands of the comparisons that change from trip to trip, and decide when the loop ends."""
    cond, body = loop.regions
    ops = [op for region in loop.regions for op in region.walk()]
    inside = {x for region in loop.regions for block in region.blocks() for x in (*block.args, *block.definitions)}
    deciding = dataflow.backward(cond.results, lambda op, x, y: x in inside)
    changing = dataflow.forward(cond.args + body.args, lambda op, x, y: y in inside)
    decisive = deciding & changing
    tests = (op for op in ops if op.name == "stablehlo.compare" and op.results[0] in decisive)
    return [x for op in tests for x in op.operands if x.is_floating]


def _cancellations(entry: Block, dataflow: Dataflow) -> Iterator[tuple[Op, Sequence[Value]]]:
    """`x + (y - x)` and `x - x`; and `(y + x) - x` or `x - (x - y)` if `y` is a rounding of `x`.

    For any other `y`, the last two are how double-word arithmetic finds a rounding error.
    """
    for block in entry.blocks():

        def operands(x: Value, name: str, block: Block = block) -> list[Value]:
            op = block.definitions.get(x)
            return list(map(block.unguarded, op.operands)) if op and op.name == f"stablehlo.{name}" else []

        def is_rounding(y: Value, x: Value) -> bool:
            """Only the work near `y` is searched, so that the search of a block takes linear time."""
            steps = itertools.count()
            near = dataflow.backward([y], lambda op, source, target: target is not x and next(steps) < _MOST_STEPS)
            return x in near and x not in dataflow.backward([y], lambda *edge: edge[1] in near and _has_slope(*edge))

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
                yield op, cancelled


def _unaligned(entry: Block, dataflow: Dataflow) -> Iterator[tuple[Op, Sequence[Value]]]:
    return ((op, op.operands) for op in entry.walk() if op.name == UNALIGNED)


def report(function: str, doubt: Doubt) -> None:
    sentence = f"The gradient of @{function} is that of its ops, and may not be its producer's: {doubt}."
    hint = Hint(
        "Pass the producer's pullback as vjp=, or accept the gradient of the ops with vjp=False.",
        "Pass the producer's pullback as --vjp, or accept the gradient of the ops with --no-vjp.",
    )
    if doubt.is_error:
        raise UnsupportedError(sentence, hint)
    warnings.warn(HloCallWarning(sentence, hint), stacklevel=1)


def report_if_differentiated(function: str, doubts: dict[int, Doubt], args: Sequence[Array]) -> list[Array]:
    """The arguments. If a tangent reaches any that is in doubt, the gravest doubt is reported."""

    def jvp(primals: Any, tangents: Any) -> Any:
        if reached := marked(list(doubts.values()), [not isinstance(t, SymbolicZero) for t in tangents]):
            report(function, max(reached, key=lambda doubt: doubt.is_error))
        return primals, tangents

    identity, mask = with_jvp(lambda *xs: xs, jvp), [i in doubts for i in range(len(args))]
    return merge_lists(mask, unmarked(args, mask), identity(*marked(args, mask))) if doubts else list(args)
