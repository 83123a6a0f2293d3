"""JAX's private names, and all that differs between its versions. `jaxlib_compat` is the same for jaxlib."""

import contextlib
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Effect, find_top_trace
from jax.interpreters import mlir, partial_eval
from jax.scipy import special
from jaxlib.mlir import ir

from hlocall._jax.jaxlib_compat import private, private_function

jvp_jaxpr = private_function("jax._src.interpreters.ad:jvp_jaxpr")
partial_eval_jaxpr = private_function("jax._src.interpreters.partial_eval:partial_eval_jaxpr_nounits")
# All of the settings on which JAX keys its own caches of traces. Without it each key is new, so nothing is cached.
trace_context = private_function("jax._src.config:trace_context", otherwise=object)
# With `keep_unused`, this weak cache of JAX 0.12 holds its own keys, and so every constant of an exported function.
_forget_pruned_jaxprs = private_function("jax._src.interpreters.pxla:_dce_jaxpr.cache_clear", otherwise=object)
eval_context: Any = jax.core.eval_context


def is_eager() -> bool:
    return type(find_top_trace(())).__name__ == "EvalTrace"


def is_in_taylor_mode() -> bool:
    return type(find_top_trace(())).__name__ == "JetTrace"


def is_registered_target(target: str) -> bool:
    """A kernel is in jaxlib's own table, or waits for its platform to start, or has been handed to a plugin."""
    names = "_custom_callback", "custom_call_targets", "_custom_callback_handler"
    queues, targets, handlers = (private.__wrapped__(f"jaxlib.xla_client:{name}") for name in names)
    waiting = (entry[0] for entries in list(queues.values()) for entry in entries)
    if target in waiting or any(target in targets(name) for name in ("cpu", "CUDA", "ROCM")):
        return True
    has_plugin = bool(handlers.keys() - {"cpu", "Host"})
    return has_plugin and any(_is_known_to_compiler(target, version) for version in (4, 2))


def _is_known_to_compiler(target: str, api_version: int) -> bool:
    """A plugin has a table of its own that nobody can read. Compiling a call, which is never run, looks into it."""
    call = jax.ffi.ffi_call(target, jax.ShapeDtypeStruct((), "float32"), custom_call_api_version=api_version)
    try:
        with eval_context():
            jax.jit(call).lower().compile()
    except jax.errors.JaxRuntimeError as error:
        # Any other complaint is of the operands, and so comes from a kernel that exists.
        return not re.search("No (FFI handler registered|registered implementation)|NOT_FOUND", str(error))
    return True


def lowered_arguments(lowered: jax.stages.Lowered) -> tuple[Sequence[Any], Sequence[int]]:
    """The constants that JAX hoisted into leading parameters, and which of the arguments it kept."""
    lowering: Any = lowered._lowering
    constants = getattr(lowering, "const_args", ())
    kept = [i - len(constants) for i in sorted(lowering.compile_args["kept_var_idx"])]
    return [constants[i] for i in kept if i < 0], [i for i in kept if i >= 0]


def batch_jaxpr(jaxpr: Any, name: Any, size: Any, axes: Sequence[int | None]) -> tuple[Any, Sequence[int | None]]:
    """As `jax.vmap`, but each output keeps its batch axis where that falls, or has none."""
    name = private("jax._src.core:no_axis_name") if name is None else name
    axis = private("jax._src.interpreters.batching:AxisData")(name, size, None, None)
    return private("jax._src.interpreters.batching:batch_jaxpr2")(jaxpr, axis, tuple(axes))


def uses_axis(jaxpr: Any, name: Any) -> bool:
    return bool(jaxpr.effects) and private("jax._src.core:NamedAxisEffect")(name) in jaxpr.effects


def with_named_axis(name: str, size: int) -> Any:
    """A context in which collectives may name this axis, whether or not a `jax.vmap` has bound it."""
    return private("jax._src.core:extend_axis_env_nd")([(name, size)])


def outside_shard_map() -> Any:
    """A context in which a type does not record along which axes a value varies, as it does inside `jax.shard_map`."""
    return private("jax._src.config:_check_vma", otherwise=contextlib.nullcontext)(False)


def automatic_devices(context: Any) -> int | None:
    """How many devices XLA partitions a lowering over: 0 inside `jax.shard_map`, or None if that leaves some axes."""
    axes = context.axis_context
    if hasattr(axes, "manual_axes"):
        return 0 if set(axes.manual_axes) == set(axes.mesh.axis_names) else None
    return getattr(axes, "num_devices", None)


def lower_for_export(traced: Any, platform: str) -> ir.Module:
    """Lower as `jax.export` does, with constants kept inside and no op that is only weeks old, but keep CHLO's ops."""
    parameters = mlir.LoweringParameters(for_export=True, hoist_constants_as_args=False)
    try:
        return traced.lower(lowering_platforms=(platform,), _private_parameters=parameters).compiler_ir()
    finally:
        _forget_pruned_jaxprs()


def can_call_host(lowering: Any) -> bool:
    """Whether JAX can put a host callback in the program that a lowering rule's context belongs to."""
    module = lowering.module_context
    manual = getattr(module.axis_context, "manual_axes", None)
    is_partly_manual = manual is not None and manual != frozenset(module.axis_context.mesh.axis_names)
    try:
        is_here = module.backend is not None and module.get_backend(optional=True) is not None
    except RuntimeError:  # Its backend only compiles, for a device that this machine lacks.
        is_here = False
    return is_here and not is_partly_manual and not module.lowering_parameters.for_export


def unrepeatable_effect(name: str) -> Any:
    """An effect that `jax.jit` may hold, but neither control flow nor `jax.checkpoint`."""
    effect = type(name, (Effect,), {"__repr__": lambda self: name})
    mlir.lowerable_effects.add_type(effect)
    return effect()


@functools.cache
def repeatable_effect(name: str) -> Any:
    """An effect that control flow, `jax.checkpoint` and a custom rule may hold too."""
    effect = unrepeatable_effect(name)
    for holder in "control_flow", "custom_derivatives", "remat":
        private_function(f"jax._src.effects:{holder}_allowed_effects.add_type")(type(effect))
    return effect


def register_dce_rule(primitive: Any, rule: Callable[[Sequence[bool], Any], Any]) -> None:
    """Newer JAX passes more arguments between the used outputs and the equation."""
    partial_eval.dce_rules[primitive] = lambda used, *rest: rule(used, rest[-1])


# Ops that a recent JAX emits on request, and that the parser in jaxlib 0.10 does not know.
RECENT_OPS = {"stablehlo.fma", "stablehlo.exp2", "stablehlo.log2", "chlo.mulhi"}
_RECENT_SPECIAL = "betaincinv", "erfcinv", "gammaincinv", "gammainccinv", "ndtri_exp"
RECENT_FUNCTIONS = {name: getattr(special, name) for name in _RECENT_SPECIAL if hasattr(special, name)}
RECENT_FUNCTIONS |= {name: getattr(jax.lax, name) for name in ("exp2m1", "log2p1") if hasattr(jax.lax, name)}
fma: Any = getattr(jax.lax, "fma", lambda a, b, c: jax.lax.add(jax.lax.mul(a, b), c))
log2: Any = getattr(jax.lax, "log2", lambda x, accuracy: jax.numpy.log2(x))
