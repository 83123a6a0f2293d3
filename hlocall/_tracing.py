"""Traces a compiled module to a jaxpr that takes the caller's arrays, and has the producer's gradient."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array

from hlocall._derivatives import doubts
from hlocall._errors import UnsupportedError
from hlocall._ir import Function, Type
from hlocall._jax import primitive
from hlocall._jax.boundary import for_caller, narrow_results
from hlocall._jax.sealed_jaxpr import SealedJaxpr, seal
from hlocall._ops import evaluate
from hlocall._ops.custom_derivatives import differentiate_as
from hlocall._options import Options
from hlocall._pipeline import make_runnable, run_passes
from hlocall._pullbacks import FindPullback, differentiable


@jax.disable_jit(False)
def trace(
    function: Function, vjp: FindPullback | bool | None, given: Sequence[Type], options: Options
) -> tuple[SealedJaxpr, list[Any]]:
    """The jaxpr for the caller's arrays of these types, and any tracers that a lowering closed over.

    An array past the function's parameters is a key's data. `vjp` finds the pullback; False stands for none, and for no
    warning either. If the jaxpr has one more result than the function, that is a status for `check_status`.
    """
    count, x64, is_column_major = len(function.body.args), jax.config.jax_enable_x64, options.is_column_major
    shapes = [x.shape[::-1] if is_column_major else x.shape for x in given[:count]]
    block = run_passes(function, shapes, options, has_key=len(given) > count)
    runnable = make_runnable(block, given, options, x64)
    in_doubt = doubts.find_doubts(block) if vjp is None else {}
    likes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in given]
    scope = jax.named_scope(function.module_name) if function.module_name else lambda f: f

    def by_ops(*args: Array) -> list[Array]:
        return evaluate(runnable, doubts.warning_if_differentiated(function.name, in_doubt, args))

    raised = plain = for_caller(scope(by_ops), [arg.type.dtype for arg in runnable.args], is_column_major)

    @functools.cache
    def with_pullback() -> SealedJaxpr:
        """It is closed whole, as a pullback may hold 64-bit values where its function has none."""
        assert callable(vjp)
        whole = differentiable(function, block, vjp, functools.partial(run_passes, options=options, x64=x64))
        adapted = for_caller(scope(whole), [arg.type.dtype for arg in block.args], is_column_major)
        finished = adapted if x64 else lambda *args: narrow_results(adapted(*args), len(block.results))
        return seal(f"@{function.name}", finished, likes, True)[0]

    if callable(vjp):
        raised = functools.partial(
            differentiate_as, plain, lambda *args: primitive.call(with_pullback(), args)[: len(runnable.results)]
        )
    sealed, tracers = seal(f"@{function.name}", raised, likes, x64)
    if tracers and callable(vjp):
        raise UnsupportedError("A lowering closes over a tracer, for which a pullback has no gradient. Pass vjp=False.")
    return sealed, tracers
