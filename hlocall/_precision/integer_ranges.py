"""The least and the greatest value that each integer of a block can have."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence

import ml_dtypes

from hlocall._ir import Block, Op, Trait, Value
from hlocall._ops.monoids import sole_op

Range = tuple[int, int]


def _at_corners(function: Callable[..., int]) -> Callable[..., Range]:
    """For a function that is monotonic in each operand while the others are held."""

    def bounds(*ranges: Range) -> Range:
        values = [function(*corner) for corner in itertools.product(*ranges)]
        return min(values), max(values)

    return bounds


def _either(*ranges: Range) -> Range:
    return min(low for low, _ in ranges), max(high for _, high in ranges)


def _quotient(a: Range, b: Range) -> Range:
    """Division by zero gives all bits set, which is -1 only in a signed type."""
    return _either(a, (0, 0)) if b[0] > 0 else (-(2**64), 2**64)


def _remainder(a: Range, b: Range) -> Range:
    low, high = _either(a, (0, 0))
    return (max(low, 1 - b[1]), min(high, b[1] - 1)) if b[0] > 0 else (low, high)


# Each of these gives the same number in any integer type that holds its operands and its result.
_ARITHMETIC: dict[str, Callable[..., Range]] = {
    "stablehlo.abs": lambda a: (0, max(map(abs, a))),
    "stablehlo.add": _at_corners(operator.add),
    "stablehlo.clamp": _at_corners(lambda low, x, high: min(max(x, low), high)),
    "stablehlo.convert": lambda a: a,
    "stablehlo.divide": _quotient,
    "stablehlo.maximum": _at_corners(max),
    "stablehlo.minimum": _at_corners(min),
    "stablehlo.multiply": _at_corners(operator.mul),
    "stablehlo.negate": _at_corners(operator.neg),
    "stablehlo.remainder": _remainder,
    "stablehlo.select": lambda pred, a, b: _either(a, b),
    "stablehlo.sign": lambda a: (-1, 1),
    "stablehlo.subtract": _at_corners(operator.sub),
    "@hlocall.maximum": _at_corners(max),
    "@hlocall.minimum": _at_corners(min),
}
# Ops that copy elements from their first operands, and take the others as indices. The number is of the former.
INDEXING = {
    "stablehlo.dynamic_slice": 1,
    "stablehlo.dynamic_update_slice": 2,
    "stablehlo.gather": 1,
    "stablehlo.torch_index_select": 1,
    "hlocall.split": 1,
    "hlocall.take": 1,
}


def of_type(value: Value) -> Range:
    if value.type.kind not in "iu":
        return (0, 1) if value.type.kind == "b" else (-(2**64), 2**64)
    info = ml_dtypes.iinfo(value.type.dtype)
    return int(info.min), int(info.max)


class Ranges:
    """`ranges[value]`. `exact` holds the ops whose results were bounded from their operands, and cannot wrap around."""

    def __init__(self, entry: Block) -> None:
        self._known: dict[Value, Range] = {}
        self._seen: set[Block] = set()
        self.exact: set[Op] = set()
        self._visit(entry)

    def __getitem__(self, value: Value) -> Range:
        if value not in self._known and value.data is not None and value.data.size and value.type.kind in "biu":
            self._known[value] = int(value.data.min()), int(value.data.max())
        return self._known.get(value) or of_type(value)

    def _visit(self, block: Block) -> None:
        if block in self._seen:
            return
        self._seen.add(block)
        for op in block.ops:
            if op.name == "hlocall.scan":
                self._visit_scan(op)
            elif op.has(Trait.CONTROL_FLOW):
                for region in op.regions:
                    self._visit(region)
            elif any(x.type.kind in "iu" for x in op.results) and (found := self._of_results(op)):
                pairs = [(x, bounds) for x, bounds in zip(op.results, found, strict=True) if x.type.kind in "iu"]
                if all(_either(bounds, of_type(x)) == of_type(x) for x, bounds in pairs):
                    self._known.update(pairs)
                    self.exact.add(op)

    def _of_results(self, op: Op) -> Sequence[Range] | None:
        operands, first = [self[x] for x in op.operands], op.operands[0].shape if op.operands else ()
        if op.name in _ARITHMETIC:
            return [_ARITHMETIC[op.name](*operands)]
        if op.has(Trait.MOVES_ELEMENTS) or op.name in INDEXING:
            return [_either(*operands[: INDEXING.get(op.name)])] * len(op.results)
        if op.name == "stablehlo.iota":
            return [(0, op.type.shape[op["iota_dimension"]])]
        if op.name == "@hlocall.argsort":
            return [(0, first[op["dimension"]])]
        if op.name == "@hlocall.cumulative" and op["combiner"] == "sum":
            return [_sum(operands[0], first[op["dimension"]])]
        if op.name not in ("stablehlo.reduce", "stablehlo.reduce_window"):
            return None
        (body,), count = op.regions, len(op.results)
        if body.captures or [x.type.dtype for x in body.args] != [x.type.dtype for x in op.operands]:
            return None
        terms = list(map(_either, operands[:count], operands[count:]))
        if sole_op(body) == "stablehlo.add":
            return [_sum(terms[0], 1 + math.prod(op.get("window_dimensions") or [first[i] for i in op["dimensions"]]))]
        # A body that only chooses, as an argmax's does, stays inside the range of what it is given.
        choices = ("stablehlo.select", "stablehlo.maximum", "stablehlo.minimum", "stablehlo.compare")
        others = (x for inner in body.ops if inner.name not in choices for x in inner.operands + inner.results)
        if any(x.type.kind in "iu" for x in others):
            return None
        given = *op.operands, *(x for x in body.values() if x.is_constant)
        integers = [self[x] for x in given if x.type.kind in "iu"]
        return [_either(*integers)] * count

    def _visit_scan(self, op: Op) -> None:
        """Of the carries, only a counter is bounded."""
        (body,), count = op.regions, op["carries"]
        for start, arg, end, result in zip(op.operands[:count], body.args, body.results, op.results, strict=False):
            step = body.definitions.get(end)
            if arg.type.kind not in "iu" or not step or step.name != "stablehlo.add" or arg not in step.operands:
                continue
            if (amount := step.operands[step.operands[0] is arg].splat) is not None:
                (low, high), distance = self[start], int(amount) * op["length"]
                bounds = _either((low, high), (low + distance, high + distance))
                if _either(bounds, of_type(arg)) == of_type(arg):
                    self._known[arg] = self._known[result] = bounds
        self._known.update(zip(body.args[count:], map(self.__getitem__, op.operands[count:]), strict=True))
        self._visit(body)
        self._known.update(zip(op.results[count:], map(self.__getitem__, body.results[count:]), strict=True))


def _sum(term: Range, count: int) -> Range:
    """Of up to this many terms."""
    return min(0, term[0] * count), max(0, term[1] * count)
