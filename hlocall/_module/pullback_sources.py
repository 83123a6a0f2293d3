"""Finds a module's pullback: the one given as `vjp=`, or the one that its source records."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Literal

from hlocall import _pipeline
from hlocall._errors import HloCallError, InternalError, UnsupportedError
from hlocall._ir import Function
from hlocall._linking.support import problems
from hlocall._module import weights
from hlocall._module.producers import producer_of
from hlocall._module.programs import Program
from hlocall._ops.randomness import first_rng
from hlocall._pullbacks import FindPullback, Pullback, Unusable, covered_inputs

Lifts = Sequence[weights.Selection]


def pullback_finder(
    program: Program, vjp: Program | Literal[False] | None = None, lifts: Lifts = ()
) -> FindPullback | Literal[False] | None:
    """The `vjp` for `_tracing.trace`. A given pullback is read and checked now, and a recorded one when needed."""
    if vjp:
        pullback = _pullback(program, vjp, program.function, lifts)
        return lambda: pullback
    return False if vjp is False or program.has_own_rules else _recorded_finder(program, program.function, lifts)


def _recorded_finder(program: Program, entry: Function, lifts: Lifts) -> FindPullback | None:
    """`program` is that of `entry`, or one of its pullbacks."""

    @functools.cache
    def find() -> Pullback | Unusable:
        if replaced := next((op for op in program.function.body.walk() if op.name == "hlocall.lowering"), None):
            reason = f"A lowering replaces {replaced.origin}, which the pullback does not know."
            return Unusable(reason, [] if lifts else _witnesses(program))
        try:
            return _pullback(program, program.pullback(), entry, lifts)
        except InternalError:
            raise
        except HloCallError as error:
            return Unusable(str(error))

    return find if program.records_pullback else None


def _witnesses(program: Program) -> list[tuple[Function, Pullback]]:
    """Lowerings lose no rule if the pullback has none of its own, or if it has just those of the lowerings."""
    variants = dataclasses.replace(program, lowerings={}), program
    for variant in variants:  # The pullback takes the lowerings only if it cannot run without them.
        with contextlib.suppress(UnsupportedError):
            pullback = _pullback(variant, variant.pullback(), variant.function, ())
            return [(x.function, pullback) for x in variants if not problems(x.function.body)]
    return []


def _pullback(program: Program, source: Program, entry: Function, lifts: Lifts) -> Pullback:
    function, pullback = program.function, source.function
    _pipeline.check(pullback)
    covered = covered_inputs(function, pullback.body, producer_of(pullback.module_name).keeping_unused)
    if draw := first_rng(function.body) or first_rng(pullback.body):
        raise UnsupportedError(
            f"{draw.origin} takes no seed, so a vjp would not see the numbers that its function drew."
        )
    lifted = sum(map(len, lifts))
    pullback = weights.lift_alike(entry, lifts, pullback) if lifts else pullback
    found = Pullback(pullback, _recorded_finder(source, entry, lifts), [False] * lifted + covered, lifted)
    if function.value_pullback in ("", source.func):
        return found
    other = dataclasses.replace(program, func=function.value_pullback)
    return found._replace(of_values=functools.cache(lambda: _pullback(program, other, entry, lifts)))
