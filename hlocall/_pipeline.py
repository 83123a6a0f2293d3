"""The whole way of a module, from its source to a jaxpr. docs/architecture.md follows an example along it.

    source --read--> ParsedModule --link--> Function --run_passes--> Block --evaluate--> SealedJaxpr

`load` reads and links. The rest runs at the first call with each list of argument types.
"""

import functools
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array

from hlocall import _compiled, _derivatives, _enzyme, _linalg, _loops, _precision, _shapes, _tuning  # noqa: F401
from hlocall._cache import CACHE_BYTES, Cache
from hlocall._derivatives import doubts
from hlocall._errors import BUGS, InternalError, UnsupportedError
from hlocall._ir import Block, Function, ParsedModule, Type, is_wide
from hlocall._ir.printer import print_ir
from hlocall._ir.verifier import verify
from hlocall._jax import primitive
from hlocall._jax.boundary import for_caller, narrow_results
from hlocall._jax.sealed_jaxpr import SealedJaxpr, seal
from hlocall._linking import Lowerings, check_support, link
from hlocall._ops import callbacks, evaluate, foreign, randomness
from hlocall._ops.custom_derivatives import differentiate_as
from hlocall._pullbacks import FindPullback, differentiable
from hlocall._reading import Content, read
from hlocall._reading.jax_signatures import with_signature

# These run after shape refinement, so each sees static shapes and ops in canonical form.
PASSES = [
    _derivatives.recover_erfc,
    _derivatives.recover_rescalings,
    randomness.fence_hidden_rng,
    _derivatives.refuse_lost_tangents,
    _loops.recover_scans,  # Before the idioms, as it rebuilds the bodies of loops.
    _linalg.recover_matrix_functions,
    _linalg.drop_unused_results,
    _enzyme.apply_enzyme_conventions,  # Before the idioms, which would give `maximum` another slope.
    _derivatives.recover_idioms,
    _derivatives.guard_discarded_work,  # After the idioms, as a guard would hide one.
    _tuning.combine_slices,
]
# These hide ops inside others, for the sake of derivatives. So they come last, and only where derivatives may be taken.
WRAPPING_PASSES = [_derivatives.restore_curvature_of_norms, _derivatives.align_kinks]
_parsed: Cache[ParsedModule] = Cache(CACHE_BYTES)


def read_and_link(source: Content, signature: Any, func: str, lowerings: Lowerings) -> Function:
    """`signature` is that of the JAX object which a pickled source came from, or None."""
    parsed = _parsed.get((source.key, source.order), lambda: read(source.content, source.order), source.size)
    return link(with_signature(parsed, signature) if signature else parsed, func, lowerings)


def check(function: Function) -> None:
    """Refuse a linked function with ops that cannot run, unless they may belong to another platform's branch."""
    if function.platform_index is None:
        check_support(function.body)


def run_passes(
    function: Function, shapes: Sequence[Any], has_key: bool = False, wraps: bool = True, x64: bool | None = None
) -> Block:
    """The block that the rules evaluate, for parameters of these shapes. A key is one more, after them.

    `x64` is the caller's setting, under which lowerings are traced.
    """
    types = [arg.type.with_shape(shape) for arg, shape in zip(function.body.args, shapes, strict=True)]
    block = _run("link", foreign.with_callers_x64, function.body, jax.config.jax_enable_x64 if x64 is None else x64)
    # This one needs callees as they were written, and refinement inlines them.
    linked = _run("recover_jax_functions", _derivatives.recover_jax_functions, block)

    def after_passes(block: Block) -> Block:
        for run in [randomness.thread_rng_key] * has_key + PASSES:
            block = _run(run.__name__, run, block)
        if function.float_types:
            block = _run("change_float_type", _precision.change_float_type, block, *function.float_types)
        for run in WRAPPING_PASSES if wraps and not function.has_own_kinks else ():
            block = _run(run.__name__, run, block)
        return block

    block = _run("refine_shapes", _shapes.refine_shapes, linked, types, True)
    if _tuning.has_calls(block) and not _tuning.has_calls(inlined := _shapes.refine_shapes(linked, types)):
        block = _run("with_calls_if_equal", _tuning.with_calls_if_equal, after_passes(block), after_passes(inlined))
    else:
        block = after_passes(block)
    if function.platform_index is not None:
        check_support(block)
    return block


@jax.disable_jit(False)
def trace(
    function: Function, vjp: FindPullback | bool | None, given: Sequence[Type], is_column_major: bool
) -> tuple[SealedJaxpr, list[Any]]:
    """The jaxpr for the caller's arrays of these types, and any tracers that a lowering closed over.

    An array past the function's parameters is a key's data. `vjp` finds the pullback; False stands for none, and for no
    warning either. If the jaxpr has one more result than the function, that is a status for `check_status`.
    """
    count, x64 = len(function.body.args), jax.config.jax_enable_x64
    block = run_passes(
        function, [x.shape[::-1] if is_column_major else x.shape for x in given[:count]], len(given) > count
    )
    runnable = _runnable(function, block, given, is_column_major, x64)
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
        whole = differentiable(function, block, vjp, functools.partial(run_passes, x64=x64))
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


def _runnable(function: Function, block: Block, given: Sequence[Type], is_column_major: bool, x64: bool) -> Block:
    """The last steps, which a pullback's rule does without. The block may gain a status as its last result."""
    count, block = len(block.results), callbacks.track_callbacks(block)
    if jax.default_backend() == "cpu":
        block = _run("put_channels_last", _tuning.put_channels_last, block)
        block = _run("choose_convolutions", _tuning.choose_convolutions, block, is_column_major)
        block = _run("choose_pooling", _tuning.choose_pooling, block)
        block = _run("unbatch_products", _tuning.unbatch_products, block)
        block = _run("fuse_masked_rows", _tuning.fuse_masked_rows, block)
    if not x64 and any(is_wide(x.type.dtype) for x in block.values()):
        block = _run("fold_wide_splats", _precision.fold_wide_splats, block)
        block = _run("narrow_integers", _precision.with_narrow_boundary, block, [x.dtype for x in given], count)
        block = _run("enclose_wide_work", _precision.enclose_wide_work, block)
    if function.is_checkpointed and not randomness.first_rng(block):  # A hidden state rules out a gradient.
        block = _run("add_checkpoints", _tuning.add_checkpoints, block)
    return block


def _run(name: str, step: Callable[..., Block], *args: Any) -> Block:
    try:
        block = step(*args)
        if os.environ.get("HLOCALL_PRINT_IR"):
            print(f"// After {name}:\n{print_ir(block)}", file=sys.stderr)
        if os.environ.get("HLOCALL_VERIFY_IR") and name not in ("link", "recover_jax_functions"):
            verify(block)
    except BUGS as error:
        raise InternalError.during(f"the pass {name}", error) from error
    return block
