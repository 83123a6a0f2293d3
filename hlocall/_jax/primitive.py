"""`hlo_call_p`, which runs a `SealedJaxpr`. Each of its rules binds it again, on a transformed one."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Primitive, Var
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe
from jax.sharding import ManualAxisType, NamedSharding, PartitionSpec

from hlocall._jax import compat
from hlocall._jax.sealed_jaxpr import SealedJaxpr, seal, tracing
from hlocall._jax.sharding import mesh_of, with_automatic_axes
from hlocall._jax.utils import interpret, marked, merge_lists, real_tangents, unmarked

Axes = frozenset[Any]

# Under `shard_map`, `varying` holds the mesh axes along which every operand and every result differs between devices.
hlo_call_p = Primitive("hlo_call")
hlo_call_p.multiple_results = True


def call_openly(sealed: SealedJaxpr, args: Sequence[Array]) -> list[Array]:
    """Bind the jaxpr's own primitives in the caller's trace. It must have been traced with the caller's x64.

    It stays closed on a mesh, of which its types know nothing, and where `jit` is off, which would unroll its loops.
    """
    if jax.config.jax_disable_jit or not mesh_of(list(map(jax.typeof, args))).empty:
        return call(sealed, args)
    if _seeks_nan() and compat.is_eager():
        return _step_by_step(sealed.jaxpr, args)
    return jax.core.eval_jaxpr(sealed.jaxpr.jaxpr, sealed.jaxpr.consts, *args)


def _seeks_nan() -> bool:
    """With these settings, JAX runs a jitted function again without `jit` to find the op at fault."""
    return jax.config.jax_debug_nans or jax.config.jax_debug_infs


def _step_by_step(closed: Any, args: Sequence[Array]) -> list[Array]:
    """As `eval_jaxpr`, which would not look for a NaN inside a `custom_jvp`."""

    def enter(eqn: JaxprEqn, operands: list[Array]) -> list[Array] | None:
        is_call = eqn.primitive.name in ("custom_jvp_call", "jit")
        return _step_by_step(eqn.params.get("call_jaxpr") or eqn.params["jaxpr"], operands) if is_call else None

    return interpret(closed, args, enter)


def call(sealed: SealedJaxpr, args: Sequence[Array]) -> list[Array]:
    return with_automatic_axes(lambda *args: _bind(sealed, args, frozenset()), args, sealed.jaxpr.out_avals)


def call_with_x64(x64: bool, name: str, function: Callable[..., Any], args: Sequence[Any]) -> list[Array]:
    """`function(*args)` under its own setting of `jax_enable_x64`."""
    sealed, tracers = seal(name, function, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in args], x64)
    return call(sealed, [*tracers, *map(jnp.asarray, args)])


def _bind(sealed: SealedJaxpr, args: Sequence[Array], varying: Axes) -> list[Array]:
    own = [jax.typeof(x).mat.varying for x in args]
    varying = varying.union(*own)
    if varying:
        args = [lax.pcast(x, tuple(varying - axes), to="varying") for x, axes in zip(args, own, strict=True)]
    return hlo_call_p.bind(*args, sealed=sealed, varying=varying)


@hlo_call_p.def_impl
def _run(*args: Array, sealed: SealedJaxpr, varying: Axes) -> list[Array]:
    if _seeks_nan():
        with tracing(sealed.x64):
            return _step_by_step(sealed.jaxpr, args)
    bind = functools.partial(hlo_call_p.bind, sealed=sealed, varying=varying)
    with jax.disable_jit(False):
        return sealed.derived.get(("jit", varying), lambda: jax.jit(bind))(*args)


@hlo_call_p.def_effectful_abstract_eval
def _abstract(*avals: Any, sealed: SealedJaxpr, varying: Axes) -> tuple[list[Any], Any]:
    sharding, manual = NamedSharding(mesh_of(avals), PartitionSpec()), ManualAxisType(varying=varying)
    return [x.update(sharding=sharding, manual_axis_type=manual) for x in sealed.jaxpr.out_avals], sealed.jaxpr.effects


def _lower(ctx: Any, *args: Any, sealed: SealedJaxpr, varying: Axes) -> Any:
    with tracing(sealed.x64):
        inner = ctx.replace(avals_in=sealed.jaxpr.in_avals, avals_out=sealed.jaxpr.out_avals)
        results = mlir.core_call_lowering(inner, *args, name="hlo_call", call_jaxpr=sealed.jaxpr)
    ctx.set_tokens_out(inner.tokens_out)
    return results


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, sealed: SealedJaxpr, varying: Axes) -> Any:
    moving = tuple(t is not None for t in real_tangents(tangents))
    derivative, moved = sealed.jvp(moving)
    results = _bind(derivative, [*primals, *marked(tangents, moving)], varying)
    values, slopes = results[: len(moved)], results[len(moved) :]
    zeros = [ad.Zero(jax.typeof(value).to_tangent_aval()) for value in unmarked(values, moved)]
    return values, merge_lists(moved, zeros, slopes)


def _partial_eval(trace: Any, *tracers: Any, sealed: SealedJaxpr, varying: Axes) -> list[Any]:
    unknown = tuple(not tracer.is_known() for tracer in tracers)
    if not any(unknown):
        return trace.default_process_primitive(hlo_call_p, tracers, {"sealed": sealed, "varying": varying})
    split = sealed.split(unknown, jax.config.jax_enable_x64)
    known = [tracer.pval.get_known() for tracer in unmarked(tracers, unknown)]
    results = _bind(split.first, known, varying)
    pool = known + results
    operands = [pool[source] for source in split.sources] + marked(tracers, unknown)
    later = trace.default_process_primitive(hlo_call_p, operands, {"sealed": split.second, "varying": varying})
    return merge_lists(split.unknown_outputs, results, later)


def _checkpoint(saveable: Any, unknown: Sequence[bool], staged: Sequence[bool], eqn: JaxprEqn) -> Any:
    """Under `jax.checkpoint` a call saves only its inputs, and is run again in the backward pass."""
    sealed, outputs = eqn.params["sealed"], len(eqn.outvars)
    saved = [var for var in unmarked(eqn.invars, staged) if isinstance(var, Var)]
    if not any(unknown):
        return eqn, eqn, [False] * outputs, [True] * outputs, saved
    split = sealed.split(tuple(unknown), False)
    outvars = unmarked(eqn.outvars, split.unknown_outputs)
    first, kept = split.first.pruned(tuple(i < len(outvars) for i in range(len(split.first.jaxpr.out_avals))))
    known = _with_jaxpr(eqn, first, marked(unmarked(eqn.invars, unknown), kept), outvars)
    return known, eqn, list(split.unknown_outputs), [True] * outputs, saved


def _transpose(cotangents: Sequence[Any], *args: Any, sealed: SealedJaxpr, varying: Axes) -> list[Any]:
    used = tuple(not isinstance(cotangent, ad.Zero) for cotangent in cotangents)
    needed, kept = sealed.pruned(used)
    inputs = marked(args, kept)
    linear = tuple(map(ad.is_undefined_primal, inputs))
    operands = unmarked(inputs, linear) + marked(cotangents, used)
    results = _bind(needed.transposed(linear), operands, varying) if any(linear) else []
    nothing = [None] * len(args)
    return merge_lists(kept, nothing, merge_lists(linear, nothing, results))


def _batch(axis_data: Any, args: Sequence[Array], axes: Sequence[Any], *, sealed: SealedJaxpr, varying: Axes) -> Any:
    name = axis_data.name if compat.uses_axis(sealed.jaxpr, axis_data.name) else None
    if name is None and all(axis is None for axis in axes):
        return _bind(sealed, args, varying), [None] * len(sealed.jaxpr.out_avals)
    batched, out_axes = sealed.batched(name, axis_data.size, tuple(axes))
    return _bind(batched, args, varying), out_axes


def _prune(used: Sequence[bool], eqn: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    if not any(used) and not eqn.effects:
        return [False] * len(eqn.invars), None
    sealed, kept = eqn.params["sealed"].pruned(tuple(used))
    return list(kept), _with_jaxpr(eqn, sealed, marked(eqn.invars, kept), marked(eqn.outvars, used))


def _with_jaxpr(eqn: JaxprEqn, sealed: SealedJaxpr, invars: list[Any], outvars: list[Any]) -> JaxprEqn:
    params = {**eqn.params, "sealed": sealed}
    return eqn.replace(invars=invars, outvars=outvars, params=params, effects=sealed.jaxpr.effects)


mlir.register_lowering(hlo_call_p, _lower)
ad.primitive_jvps[hlo_call_p] = _jvp
ad.primitive_transposes[hlo_call_p] = _transpose
batching.fancy_primitive_batchers[hlo_call_p] = _batch
pe.custom_partial_eval_rules[hlo_call_p] = _partial_eval
pe.partial_eval_jaxpr_custom_rules[hlo_call_p] = _checkpoint
compat.register_dce_rule(hlo_call_p, _prune)
