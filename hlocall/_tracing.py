"""Traces a compiled module to a jaxpr that takes the caller's arrays, and has the producer's gradient."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array

from hlocall._derivatives import doubts
from hlocall._errors import UnsupportedError
from hlocall._ir import Block, Function, Type
from hlocall._jax import primitive
from hlocall._jax.boundary import for_caller, narrow_results
from hlocall._jax.sealed_jaxpr import SealedJaxpr, seal
from hlocall._linking.platforms import Raised, by_platform
from hlocall._ops import evaluate
from hlocall._ops.custom_derivatives import differentiate_as
from hlocall._options import Options
from hlocall._pipeline import run_passes, tune
from hlocall._pullbacks import FindPullback, Passes, differentiable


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
    likes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in given]
    scope = jax.named_scope(function.module_name) if function.module_name else lambda f: f
    counts, are_wide = [], []  # For each platform: how many results there are, and whether any value has 64 bits.

    @functools.cache
    def block_for(platform: str) -> Block:
        return run_passes(function, shapes, dataclasses.replace(options, platform=platform), len(given) > count)

    def by_ops(platform: str) -> Raised:
        runnable = tune(block := block_for(platform), options, x64, given)
        in_doubt = doubts.find_doubts(block, options)
        counts.append(len(runnable.results))

        def run(*args: Array) -> list[Array]:
            return evaluate(runnable, doubts.report_if_differentiated(function.name, in_doubt, args))

        return for_caller(scope(run), [arg.type.dtype for arg in runnable.args], is_column_major)

    def by_pullback(platform: str) -> Raised:
        assert callable(vjp)
        block, own = block_for(platform), dataclasses.replace(options, platform=platform)
        passes = Passes(functools.partial(run_passes, options=own, x64=x64), functools.partial(tune, options=own))
        are_wide.append(block.is_wide)
        whole = differentiable(function, block, vjp, passes)
        adapted = for_caller(scope(whole), [arg.type.dtype for arg in block.args], is_column_major)
        return adapted if x64 else lambda *args: narrow_results(adapted(*args), len(block.results))

    @functools.cache
    def with_pullback() -> SealedJaxpr:
        """It is closed whole, with 64 bits only if it holds some: under them JAX's own counters are 64-bit too."""
        whole = by_platform(function.platforms, by_pullback)
        return seal(f"@{function.name}", whole, likes, x64 or any(are_wide))[0]

    has_branches = any(op.name == "stablehlo.case" for op in function.body.walk())
    raised = by_platform(function.platforms if has_branches else (), by_ops)
    if callable(vjp):
        raised = functools.partial(
            differentiate_as, raised, lambda *args: primitive.call(with_pullback(), args)[: max(counts)]
        )
    sealed, tracers = seal(f"@{function.name}", raised, likes, x64)
    if tracers and callable(vjp):
        raise UnsupportedError("A lowering closes over a tracer, for which a pullback has no gradient. Pass vjp=False.")
    return sealed, tracers
