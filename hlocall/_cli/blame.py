"""Finds the first op at fault, by running a static block one op at a time."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from hlocall import _pipeline
from hlocall._cli import numerics, reference
from hlocall._cli.numerics import Arrays, GradientCheck, Verdict, compiled
from hlocall._cli.terminal import Progress
from hlocall._errors import HloCallError
from hlocall._ir import Block, Function, Op, Trait, Value
from hlocall._ir.host_arrays import in_64_bits
from hlocall._jax.utils import floating_vjp, is_floating
from hlocall._module.bundle import Bundle
from hlocall._ops import evaluate
from hlocall._options import Options

Known = dict[Value, np.ndarray]

_TRIPS_SEARCHED = 1000


def _closed(region: Block) -> Block:
    """A region that takes what it captures as further arguments."""
    return region.replace(args=region.args + region.captures)


def on_cpu(options: Options) -> Options:
    """A module for several platforms is checked by its code for the CPU, which is where XLA alone runs it."""
    return dataclasses.replace(options, platform="cpu")


def alone(op: Op) -> Block:
    """One op as a function of what it reads."""
    return Block(tuple(value for value in dict.fromkeys(op.uses) if not value.is_constant), (op,), op.results)


def _read(known: Known, values: Sequence[Value]) -> list[np.ndarray]:
    return [value.array if value.is_constant else known[value] for value in values]


def _steps(block: Block, args: Arrays, progress: Progress) -> Known:
    known = dict(zip(block.args, args, strict=True))
    for op in progress.over(block.ops):
        single = alone(op)
        operands: Any = _read(known, single.args)
        known.update(zip(op.results, map(np.asarray, evaluate(single, operands)), strict=True))
    return known


def _runs(op: Op, known: Known) -> Iterator[tuple[Block, Arrays, Arrays]]:
    """Each run of a control op's body: the body, its arguments and its results."""
    if not op.has(Trait.CONTROL_FLOW):
        return
    state, region = _read(known, op.operands), op.regions[-1]
    if op.name in ("stablehlo.if", "stablehlo.case"):
        index = int(not state[0]) if op.name == "stablehlo.if" else int(state[0])
        state, region = [], op.regions[index if 0 <= index < len(op.regions) else -1]
    body, captures = _closed(region), _read(known, region.captures)
    run = compiled(body)
    if op.name == "stablehlo.while":
        goes_on, outer = compiled(_closed(op.regions[0])), _read(known, op.regions[0].captures)
        for _ in range(_TRIPS_SEARCHED):
            if not goes_on(state + outer)[0]:
                break
            yield body, state + captures, (state := run(state + captures))
    elif op.name == "hlocall.scan":
        carries, xs = state[: op["carries"]], state[op["carries"] :]
        for i in range(op["length"])[:: -1 if op["reverse"] else 1][:_TRIPS_SEARCHED]:
            args = [*carries, *(x[i, ...] for x in xs), *captures]
            yield body, args, (results := run(args))
            carries = results[: len(carries)]
    else:
        yield body, state + captures, run(state + captures)


def has_nan(array: np.ndarray) -> bool:
    return bool(np.isnan(in_64_bits(array)).any())


def is_finite(array: Any) -> bool:
    return bool(np.isfinite(in_64_bits(array)).all())


def nan_value(block: Block, args: Arrays, progress: Progress) -> Op | None:
    """The op that made a NaN which reaches the results. None if it was there from the start."""
    known = _steps(block, args, progress)
    makers = block.definitions
    carriers: Sequence[Value] = block.results
    op = None
    while spoilt := [value for value, x in zip(carriers, _read(known, carriers), strict=True) if has_nan(x)]:
        if spoilt[0] not in makers:
            return op if spoilt[0].is_constant else None
        op = makers[spoilt[0]]
        carriers = op.uses
        if op.name == "stablehlo.select":  # A NaN in the branch that is not taken does no harm.
            pred, on_true, _ = _read(known, op.operands)
            carriers = op.operands[1:2] if (pred & np.isnan(in_64_bits(on_true))).any() else op.operands[2:]
    for body, inner, results in _runs(op, known) if op else ():
        if any(map(has_nan, results)):
            return nan_value(body, inner, progress) or op
    return op


def _pullback(op: Op, known: Known, cotangents: Known) -> Known:
    block = Block(alone(op).args, (op,), tuple(result for result in op.results if result in cotangents))
    _, pull = floating_vjp(functools.partial(evaluate, block), _read(known, block.args))
    gradients = pull([cotangents[result] for result in block.results])
    return dict(zip(filter(is_floating, block.args), map(np.asarray, gradients), strict=True))


def nan_gradient(block: Block, args: Arrays, seeds: Arrays, progress: Progress) -> Op | None:
    """The op whose derivative puts a NaN or an infinity in the gradient, given the floating results' cotangents."""
    known = _steps(block, args, progress)
    cotangents: Known = {}
    culprits: dict[Value, Op] = {}

    def add(value: Value, cotangent: np.ndarray) -> None:
        cotangents[value] = np.asarray(cotangents[value] + cotangent) if value in cotangents else cotangent

    for result, seed in zip(filter(is_floating, block.results), seeds, strict=True):
        add(result, seed)
    for op in progress.over(block.ops[::-1]):
        if any(result in cotangents for result in op.results):
            culprit = next((culprits[result] for result in op.results if result in culprits), op)
            for value, cotangent in _pullback(op, known, cotangents).items():
                add(value, cotangent)
                if not is_finite(cotangent):
                    culprits.setdefault(value, culprit)
    if (found := next((culprits[arg] for arg in block.args if arg in culprits), None)) is None:
        return None

    def inside(body: Block, args: Arrays, results: Arrays) -> Op | None:
        ones = [np.ones_like(y) for y, result in zip(results, body.results, strict=True) if is_floating(result)]
        return nan_gradient(body, args, ones, progress)

    return _innermost(found, known, inside)


def wrong_gradient(block: Block, args: Arrays, progress: Progress) -> Op | None:
    """The first op whose own gradient differs from finite differences."""
    known = _steps(block, args, progress)
    for op in progress.over(block.ops):
        single = alone(op)
        # A guard differs from finite differences on purpose, and only in elements that are discarded.
        if not op.has(Trait.GUARD) and has_gradient(single) and _differs(single, _read(known, single.args)):
            return _innermost(op, known, lambda body, args, _: wrong_gradient(body, args, progress), 3)
    return None


def has_gradient(block: Block) -> bool:
    return any(map(is_floating, block.args)) and any(map(is_floating, block.results))


def _differs(block: Block, args: Arrays) -> bool:
    check = GradientCheck(block, args)
    return any(check.judge(index)[0] is Verdict.DIFFERS for index in check.gradients)


def _innermost(op: Op, known: Known, search: Callable[[Block, Arrays, Arrays], Op | None], trips: int = 20) -> Op:
    runs = itertools.islice(_runs(op, known), trips)
    return next(filter(None, itertools.starmap(search, runs)), op)


def wrong_value(bundle: Bundle, function: Function, args: Arrays) -> Op | None:
    """The first op whose results differ from XLA's, when both sides are made to give every op's results."""
    counts: collections.Counter[str] = collections.Counter()
    places = {op: reference.place_of(op.origin.name.split()[0], counts) for op in function.body.ops}
    ops = [op for op in function.body.ops if op.results and op.name != "hlocall.identity"]
    values = tuple(dict.fromkeys(value for op in ops for value in op.results))
    try:
        exposed = dataclasses.replace(function, body=function.body.replace(results=values))
        block = _pipeline.run_passes(exposed, [x.shape for x in args], on_cpu(bundle.options))
        got = dict(zip(values, compiled(block)(args), strict=True))
        want = reference.results(bundle, args, [places[op] for op in ops])
    except (HloCallError, reference.CannotRun):
        return None
    if len(want) != len(values):  # Some op gives a tuple or a token.
        return None
    eps = numerics.rounding_of(block)
    differing = {value for value, y in zip(values, want, strict=True) if numerics.difference(got[value], y, eps)}
    op = next((op for op in ops if differing.intersection(op.results)), None)
    if op is None or op.name != "func.call" or not op.regions[0].ops:
        return op
    callee = Bundle(dataclasses.replace(bundle.program, func=op.regions[0].name))
    known = got | dict(zip(function.body.args, args, strict=True))
    return wrong_value(callee, callee.function, _read(known, op.operands)) or op
