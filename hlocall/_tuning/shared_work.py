"""Compute once what a function and its recorded pullback both compute.

    y = scan(h0, xs): (step(h, x));  _, hs = scan(h0, xs): (step(h, x), h)
    ->  y, hs = scan(h0, xs): (step(h, x), h)

XLA shares equal ops itself, but not two loops of which one also saves its states. Equal ops get one result here too, as
that shows which loops start alike. Fusing two scans of one length is exact if neither reads the other's results.
"""

import itertools

from hlocall._ir import Block, Builder, Op, Value, backward_slice, inline, replace_uses, rewrite
from hlocall._ir.rewriter import conversions
from hlocall._ir.value_numbering import Scope, ValueNumbers


def share_work(block: Block) -> Block:
    numbers = ValueNumbers()
    while True:
        scope: Scope = {}
        numbers.of_results(block, numbers.of_values(block.args, {}), scope)
        block = _without_repeats(block, scope)
        scans = [op for op in block.ops if op.name == "hlocall.scan"]
        for first, second in itertools.combinations(scans, 2):
            if (classes := _equal_arguments(first, second, numbers, scope)) and _is_independent(second, first, block):
                block = _fused(block, first, second, classes)
                break
        else:
            return block


def _without_repeats(block: Block, scope: Scope) -> Block:
    """The block in which the first value with each number stands for the others, in an order that can run."""
    firsts = {scope[x]: x for x in reversed([*block.args, *block.definitions])}
    shared = {x: firsts[scope[x]] for x in block.definitions}
    block = rewrite(block, lambda _, op: replace_uses(op, shared))
    return _in_order(block.replace(results=tuple(shared.get(x, x) for x in block.results)))


def _in_order(block: Block) -> Block:
    return block.replace(ops=tuple(backward_slice(block.results, block.definitions)))


def _is_independent(op: Op, other: Op, block: Block) -> bool:
    return other not in backward_slice(op.uses, block.definitions)


def _equal_arguments(first: Op, second: Op, numbers: ValueNumbers, scope: Scope) -> list[tuple[int, ...]] | None:
    """For each scan, numbers for its body's arguments that are equal only if those are equal on every trip.

    None if the scans share no floating carry. It assumes that carries which start equal stay so, and tells apart those
    that one trip then shows to differ, until none does.
    """
    if (first["length"], first["reverse"]) != (second["length"], second["reverse"]):
        return None
    scans = first, second
    classes = [
        tuple(numbers.number(i < op["carries"], n) for i, n in enumerate(numbers.of_values(op.operands, scope)))
        for op in scans
    ]
    while True:
        carries = [
            {n for n, x in zip(args[: op["carries"]], op.operands, strict=False) if x.is_floating}
            for op, args in zip(scans, classes, strict=True)
        ]
        if carries[0].isdisjoint(carries[1]):
            return None
        refined = []
        for op, args in zip(scans, classes, strict=True):
            results = numbers.of_results(op.regions[0], args, dict(scope))[: op["carries"]]
            refined.append((*map(numbers.number, args, results), *args[op["carries"] :]))
        if len({*refined[0], *refined[1]}) == len({*classes[0], *classes[1]}):
            return classes
        classes = refined


def _fused(block: Block, first: Op, second: Op, classes: list[tuple[int, ...]]) -> Block:
    builder = Builder()
    args: dict[int, Value] = {}
    carries: dict[int, tuple[Value, Value, Value]] = {}  # By class: the operand, the body's result, and the scan's.
    xs: dict[int, Value] = {}
    ys: dict[Value, Value] = {}  # From each stacked result to its row.
    repeats = []
    for op, numbers in zip((first, second), classes, strict=True):
        (body,), count = op.regions, op["carries"]
        results = inline(builder, body, [args.setdefault(n, x) for n, x in zip(numbers, body.args, strict=True)])
        for n, start, following, final in zip(numbers[:count], op.operands, results, op.results, strict=False):
            repeats += conversions([carries.setdefault(n, (start, following, final))[2]], [final], op.origin)
        xs |= zip(numbers[count:], op.operands[count:], strict=True)
        ys |= zip(op.results[count:], results[count:], strict=True)
    starts, nexts, finals = zip(*carries.values(), strict=True)
    body = share_work(builder.block([args[n] for n in (*carries, *xs)], [*nexts, *ys.values()]))
    attributes = {**first.attributes, "carries": len(carries)}
    fused = Op(first.name, (*starts, *xs.values()), (*finals, *ys), attributes, (body,), first.origin)
    others = (op for op in block.ops if op not in (first, second))
    return _in_order(block.replace(ops=(fused, *repeats, *others)))
