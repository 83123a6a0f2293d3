"""Finds a module's pullback: the one given as `vjp=`, or the one that its source records."""

import functools
from typing import Literal

from hlocall import _pipeline
from hlocall._derivatives import doubts
from hlocall._errors import HloCallError, InternalError, UnsupportedError
from hlocall._module import weights
from hlocall._module.bundle import Bundle
from hlocall._module.programs import Program
from hlocall._ops.randomness import first_rng
from hlocall._pullbacks import FindPullback, Pullback, check_fit


def pullback_finder(bundle: Bundle) -> FindPullback | Literal[False] | None:
    """The `vjp` for `_tracing.trace`. A given pullback is read and checked now, and a recorded one when needed."""
    if bundle.vjp:
        pullback = _pullback(bundle.program, bundle.vjp, bundle)
        return lambda: pullback
    return False if bundle.vjp is False else _recorded_finder(bundle.program, bundle)


def _recorded_finder(program: Program, bundle: Bundle) -> FindPullback | None:
    """`program` is the bundle's own, or one of its pullbacks."""

    @functools.cache
    def find() -> Pullback | None:
        try:
            if replaced := next((op for op in program.function.body.walk() if op.name == "hlocall.lowering"), None):
                raise UnsupportedError(f"a lowering replaces {replaced.origin}")
            return _pullback(program, program.pullback(), bundle)
        except InternalError:
            raise
        except HloCallError as error:
            doubts.warn(program.func, f"the pullback that it records cannot be used ({str(error).rstrip('.')})")
            return None

    return find if program.records_pullback else None


def _pullback(program: Program, source: Program, bundle: Bundle) -> Pullback:
    function, pullback = program.function, source.function
    _pipeline.check(pullback)
    check_fit(function.body, pullback.body)
    if draw := first_rng(function.body) or first_rng(pullback.body):
        raise UnsupportedError(
            f"{draw.origin} takes no seed, so a vjp would not see the numbers that its function drew."
        )
    following = _recorded_finder(source, bundle)
    if not bundle.lifts:
        return Pullback(pullback, following)
    lifted, arrays = weights.lift_alike(bundle.program.function, bundle.lifts, pullback)
    return Pullback(lifted, following, arrays)
