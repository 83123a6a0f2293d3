"""The whole way of a module, from its source to a jaxpr. docs/architecture.md follows an example along it.

    source --read--> ParsedModule --link--> Function --run_passes--> Block --evaluate--> SealedJaxpr

`load` reads and links. The rest runs at the first call with each list of argument types.
"""

import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax

from hlocall import _compiled, _derivatives, _enzyme, _linalg, _loops, _precision, _shapes, _tuning  # noqa: F401
from hlocall._cache import CACHE_BYTES, Cache
from hlocall._errors import BUGS, InternalError
from hlocall._ir import Block, Function, ParsedModule, Type, is_wide
from hlocall._ir.printer import print_ir
from hlocall._ir.verifier import verify
from hlocall._linking import Lowerings, check_support, link
from hlocall._ops import callbacks, foreign, randomness
from hlocall._options import Options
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
    function: Function,
    shapes: Sequence[Any],
    options: Options,
    has_key: bool = False,
    wraps: bool = True,
    x64: bool | None = None,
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
        if options.float_types:
            block = _run("change_float_type", _precision.change_float_type, block, *options.float_types)
        for run in WRAPPING_PASSES if wraps and not options.has_own_kinks else ():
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


def make_runnable(block: Block, given: Sequence[Type], options: Options, x64: bool) -> Block:
    """The last steps, which a pullback's rule does without. The block may gain a status as its last result."""
    count, block = len(block.results), callbacks.track_callbacks(block)
    if jax.default_backend() == "cpu":
        block = _run("put_channels_last", _tuning.put_channels_last, block)
        block = _run("choose_convolutions", _tuning.choose_convolutions, block, options.is_column_major)
        block = _run("choose_pooling", _tuning.choose_pooling, block)
        block = _run("unbatch_products", _tuning.unbatch_products, block)
        block = _run("fuse_masked_rows", _tuning.fuse_masked_rows, block)
    if not x64 and any(is_wide(x.type.dtype) for x in block.values()):
        block = _run("fold_wide_splats", _precision.fold_wide_splats, block)
        block = _run("narrow_integers", _precision.with_narrow_boundary, block, [x.dtype for x in given], count)
        block = _run("enclose_wide_work", _precision.enclose_wide_work, block)
    if options.is_checkpointed and not randomness.first_rng(block):  # A hidden state rules out a gradient.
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
