"""The whole compiler, from a module's source to a block that the rules evaluate. docs/architecture.md has an example.

    source --read--> ParsedModule --link--> Function --PASSES--> Block --evaluate--> jaxpr

`load` reads and links. The passes run once for each list of argument types. None of them knows the device: a rule that
has a faster way on one platform takes that way when JAX lowers.
"""

import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from hlocall import _compiled, _derivatives, _enzyme, _linalg, _loops, _precision, _shapes, _tuning  # noqa: F401
from hlocall._cache import CACHE_BYTES, Cache
from hlocall._errors import BUGS, InternalError
from hlocall._ir import Block, Function, ParsedModule, Type
from hlocall._ir.printer import print_ir
from hlocall._ir.verifier import verify
from hlocall._linking import Lowerings, check_support, link, platforms
from hlocall._ops import callbacks, foreign, randomness
from hlocall._options import Options
from hlocall._reading import Content, read
from hlocall._reading.jax_signatures import with_signature


class Job(NamedTuple):
    """What one run of the passes is for."""

    options: Options
    x64: bool  # The caller's `jax_enable_x64`.
    types: Sequence[Type] = ()  # Of the block's arguments.
    has_key: bool = False  # The caller passes a random key after the arguments.
    wraps: bool = True  # JAX may differentiate the block.
    results: int = 0  # How many results the block has, without a status.


class Pass(NamedTuple):
    """`run(block, *takes(job))` gives the next block, if `when(job)`."""

    run: Callable[..., Block]
    when: Callable[[Job], Any] = lambda job: True
    takes: Callable[[Job], Any] = lambda job: ()


def _aligns_kinks(job: Job) -> bool:
    return job.wraps and not job.options.has_own_kinks


def _lacks_x64(job: Job) -> bool:
    return not job.x64


# The stages run in this order.
PASSES = {
    # On the module as it was written.
    "linked": [
        Pass(foreign.with_callers_x64, takes=lambda job: [job.x64]),
        Pass(platforms.choose_platform, takes=lambda job: [job.options.platform]),
        # These need the callees, which refinement inlines, or the constants, which it folds.
        Pass(_linalg.recover_jax_routines),
        Pass(_derivatives.recover_jax_functions, takes=lambda job: [job.options.may_lack_rules]),
        Pass(_derivatives.recover_linear_solvers, lambda job: job.options.may_lack_rules and job.options.is_from_jax),
    ],
    # They decide the values and the derivatives. After the first, shapes are static and ops are in canonical form.
    "meaning": [
        Pass(_shapes.refine_shapes, takes=lambda job: [job.types]),
        Pass(randomness.thread_rng_key, when=lambda job: job.has_key),
        Pass(_derivatives.recover_expanded_functions),
        Pass(_derivatives.recover_rescalings),
        Pass(randomness.fence_hidden_rng),
        Pass(_derivatives.refuse_lost_tangents),
        Pass(_loops.recover_scans),  # Before the idioms, as it rebuilds the bodies of loops.
        Pass(_linalg.recover_matrix_functions),
        Pass(_linalg.drop_unused_results),
        Pass(_enzyme.apply_enzyme_conventions),  # Before the idioms, which would give `maximum` another slope.
        Pass(_derivatives.recover_idioms),
        Pass(_tuning.fuse_masked_rows),
        Pass(_derivatives.guard_discarded_work),  # After the idioms, as a guard would hide one.
        Pass(_tuning.combine_slices),
        Pass(
            _precision.change_float_type,
            lambda job: job.options.float_types,
            lambda job: (job.options.float_types or ()) + job.options.kept_types,
        ),
        # These two hide ops inside others, so they come last.
        Pass(_derivatives.restore_curvature_of_norms, lambda job: _aligns_kinks(job) or job.options.is_from_jax),
        Pass(_derivatives.align_kinks, when=_aligns_kinks),
    ],
    # On each block that is about to be evaluated, a part of a pullback's rule too. The block may gain a status.
    "tuning": [
        Pass(callbacks.track_callbacks),
        Pass(_tuning.put_channels_last),
        Pass(_tuning.choose_convolutions, takes=lambda job: [job.options.is_column_major]),
        Pass(_tuning.choose_pooling),
        Pass(_tuning.unbatch_products),
        Pass(_precision.fold_wide_splats, when=_lacks_x64),
        Pass(_precision.divide_exactly, when=lambda job: job.options.divides_exactly),
        Pass(_precision.with_narrow_boundary, _lacks_x64, lambda job: [[x.dtype for x in job.types], job.results]),
        Pass(_precision.enclose_wide_work, when=_lacks_x64),
        Pass(_tuning.choose_grouped_products),
        Pass(_tuning.fuse_attention, takes=lambda job: [job.options.mesh]),
        Pass(_tuning.attend_in_blocks, takes=lambda job: [job.options.is_checkpointed]),
        Pass(_tuning.keep_batches_split, lambda job: job.options.mesh, lambda job: [job.options.mesh]),
        Pass(_tuning.share_callees),
        Pass(_tuning.add_checkpoints, when=lambda job: job.options.is_checkpointed),
        Pass(_tuning.share_checkpoints, when=lambda job: job.options.is_checkpointed),
    ],
}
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
    """A block with the function's values and derivatives, for parameters of these shapes. It is not yet tuned."""
    types = [arg.type.with_shape(shape) for arg, shape in zip(function.body.args, shapes, strict=True)]
    job = Job(options, jax.config.jax_enable_x64 if x64 is None else x64, types, has_key, wraps)
    block = _run("meaning", _run("linked", function.body, job), job)
    if function.platform_index is not None:
        check_support(block)
    return block


def tune(block: Block, options: Options, x64: bool = True, given: Sequence[Type] = ()) -> Block:
    """The block to evaluate. Without `x64`, it takes arrays of the `given` types and has no 64-bit result."""
    return _run("tuning", block, Job(options, x64, given, results=len(block.results)))


def _run(stage: str, block: Block, job: Job) -> Block:
    for run, when, takes in PASSES[stage]:
        if not when(job):
            continue
        try:
            block = run(block, *takes(job))
            if os.environ.get("HLOCALL_PRINT_IR"):
                print(f"// After {run.__name__}:\n{print_ir(block)}", file=sys.stderr)
            if os.environ.get("HLOCALL_VERIFY_IR") and stage != "linked":
                verify(block)
        except BUGS as error:
            raise InternalError.during(f"the pass {run.__name__}", error) from error
    return block
