"""The whole way of a TensorFlow model.

    model --trace--> a graph of its outputs, and one of the tape's gradients --lower--> two modules --> Bundle

A graph that only calls a JAX function is not lowered: its modules are taken as they are.
"""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import tensorflow as tf

from hlocall._errors import UnsupportedError
from hlocall._importing import check_against
from hlocall._ir import Path, is_wide
from hlocall._module.bundle import Bundle
from hlocall._module.interface import Interface
from hlocall._module.module import Module
from hlocall._module.programs import Program
from hlocall._module.type_rules import check_types, conform
from hlocall._reading import identify
from hlocall._reading.jax_signatures import JaxSignature
from hlocall._reading.types import parse_type
from hlocall._tensorflow.embedded import allow_any_platform, embedded, is_whole, only_calls_jax, with_placeholders
from hlocall._tensorflow.examples import Example
from hlocall._tensorflow.lowering import lower
from hlocall._tensorflow.models import open_model
from hlocall._tensorflow.tracing import Traced, is_floating
from hlocall._tensorflow.wiring import Wiring, tensor_type

_SAVED_CONTROL_FLOW = (
    "\nA SavedModel forgets the shapes inside its branches and loops. Import the Python model instead."
)


def import_model(source: Any, args: Any, kwargs: Mapping[str, Any] | None, check: bool) -> Any:
    # By default TensorFlow takes nearly all of a GPU's memory as it starts. Once it has started, this is an error.
    with contextlib.suppress(RuntimeError, ValueError):
        for gpu in tf.config.list_physical_devices("GPU"):
            tf.config.experimental.set_memory_growth(gpu, True)
    with tf.device("CPU"):
        model = open_model(source)
        example = Example(model, args, kwargs)
        traced = Traced(model, example)
        allow_any_platform(traced.value)
        modules = (traced.is_saved and _embedded(traced)) or _lowered(traced)
        updates = tuple(
            (traced.variables[i].name, place) for place, i in enumerate(modules.updated, len(traced.value.outputs))
        )
        interface = Interface(tuple(traced.paths), example.positional, example.fixed, (), traced.template, updates)
        module = Module(_bundle(traced, modules, interface))
        state = _state(traced, module)
        if check:
            _check(traced, modules, module)
    return module, state["params"], state["buffers"]


@dataclasses.dataclass
class _Modules:
    function: Wiring
    pullback: Wiring | str  # Text says why there is none.
    updated: list[int]  # The flat parameters whose new values follow the outputs.
    is_embedded: bool = False


def _embedded(traced: Traced) -> _Modules | None:
    if not only_calls_jax(traced.value) or not (function := embedded(traced, traced.value)) or not is_whole(function):
        return None
    try:
        allow_any_platform(traced.trace_gradient())
    except UnsupportedError as error:
        return _Modules(function, str(error), [], True)
    pullback = embedded(traced, traced.joint)
    if pullback and is_whole(with_placeholders(pullback, function, len(traced.paths))):
        return _Modules(function, pullback, [], True)
    return None


def _lowered(traced: Traced) -> _Modules:
    function, written = lower(traced, traced.value)
    if changed := [traced.variables[i].name for i in written if traced.variables[i].is_trainable]:
        raise UnsupportedError(
            f"A call changes the trainable variable {changed[0]}, but a module gives back only its buffers. Import the "
            "model in a mode that leaves its weights alone, or make that variable not trainable."
        )
    types: list[Any] = [parse_type(str(type)) for type in function.result_types()]
    function.results += written.values()
    if not all(type.is_static for type in types):
        raise UnsupportedError("The size of an output depends on data. Reduce it, or pad it to a fixed size.")
    cotangents = [tf.TensorSpec(types[i].shape, types[i].dtype) for i in traced.floating_outputs]
    return _Modules(function, _pullback(traced, cotangents), list(written))


def _pullback(traced: Traced, cotangents: list[tf.TensorSpec]) -> Wiring | str:
    """If an input passes through an op with no gradient, as in preprocessing, the variables may still have theirs."""
    weights = [tensor_type(x) for x in traced.arrays[: len(traced.variables)] if is_floating(x)]
    inputs = [tensor_type(x) for x in traced.example.arrays.values() if is_floating(x)]
    # Only their types tell which gradients a pullback gives.
    may_leave_out_inputs = weights and inputs and weights[-1] not in inputs
    for of_inputs in [True, False] if may_leave_out_inputs else [True]:
        try:
            allow_any_platform(graph := traced.trace_gradient(of_inputs))
            pullback, _ = lower(traced, graph, cotangents)
        except UnsupportedError as error:
            reason = str(error)
        else:
            del pullback.results[: len(traced.value.outputs)]
            return pullback
    has_control_flow = any(node.op.endswith(("If", "Case", "While")) for node in traced.value.nodes())
    return reason + _SAVED_CONTROL_FLOW if traced.is_saved and has_control_flow else reason


def _bundle(traced: Traced, modules: _Modules, interface: Interface) -> Bundle:
    function, pullback = modules.function, modules.pullback
    types = list(map(tensor_type, traced.arrays))
    if modules.is_embedded:  # An input takes the sizes that the module does, or any if the module does not read it.
        taken = {
            x: str(type)
            for x, type in zip(function.operands, function.operand_types(), strict=True)
            if isinstance(x, int)
        }
        for i in range(len(traced.variables), len(types)):
            types[i] = taken.get(i) or tensor_type(traced.arrays[i], is_dynamic=True)
    # An integer's cotangent is a placeholder of booleans, as in JAX.
    cotangents = [re.sub(r"(?<=[<x])u?i\d+>", "i1>", str(type)) for type in function.result_types()]
    program = _program(function, types)
    if isinstance(pullback, str):
        reason = f"TensorFlow gives no gradient of this model. {pullback}"
        return Bundle(dataclasses.replace(program, stored_pullback=reason), interface=interface)
    zeros = {place: i for place, i in enumerate(traced.covered) if i not in traced.reached}
    return Bundle(program, _program(pullback, types + cotangents, zeros), interface=interface)


def _program(wiring: Wiring, types: list[str], zeros: dict[int, int] | None = None) -> Program:
    signature = None
    if len(wiring.platforms) > 1:
        paths = tuple(Path(f"arg{i}") for i in range(len(types)))
        parsed: Any = tuple(map(parse_type, types))
        signature = JaxSignature(parsed, paths, tuple(range(len(types))), (), wiring.platforms)
    return Program(identify(wiring.as_text(types, zeros)), jax_signature=signature)


def _state(traced: Traced, module: Module) -> dict[str, dict[str, jax.Array]]:
    if not jax.config.jax_enable_x64 and any(is_floating(x) and is_wide(x.dtype) for x in traced.arrays):
        check_types(module._signature, [], [])  # It says how to turn 64 bits on.
    state: dict[str, dict[str, jax.Array]] = {"params": {}, "buffers": {}}
    for i, variable in enumerate(traced.variables):
        state[traced.paths[i][0]][variable.name] = jnp.array(
            conform(traced.arrays[i], variable.name, module._signature, i)
        )
    return state


def _check(traced: Traced, modules: _Modules, module: Module) -> None:
    """TensorFlow runs its own kernels, unless only XLA has them, or the draws would then be other numbers."""
    has_gradient = not isinstance(modules.pullback, str)
    graph, arrays = traced.joint if has_gradient else traced.value, traced.arrays
    flat = [conform(x, "The example", module._signature, i) for i, x in enumerate(arrays)]
    results = jax.eval_shape(lambda *flat: module._results(flat, {}, None), *flat)
    shapes = {i: results[i].shape for i in traced.floating_outputs if has_gradient}
    for jit_compile in [True] if traced.draws else [False, True]:
        reference = functools.partial(traced.outcome, traced.runner(graph, jit_compile), shapes, modules.updated)
        try:
            return check_against("TensorFlow", reference, module, arrays)
        except tf.errors.OpError as error:
            failure = error
    if not modules.is_embedded:  # An embedded module may hold another device's kernels, which only hlocall runs here.
        raise UnsupportedError(f"TensorFlow cannot run the model on the example: {failure.message}") from failure
