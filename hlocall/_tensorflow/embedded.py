"""Finds the module in a graph that only calls a JAX function, as jax2tf and Orbax write them.

    w = ReadVariableOp(handle); y = XlaCallModule(w, x); return Identity(y)

That module has dynamic sizes, which TensorFlow's compiler would fix, and it may be for a device that is not here.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from jaxlib.mlir import ir

from hlocall._tensorflow.graphs import CALLS, Graph
from hlocall._tensorflow.tracing import KEY, Traced
from hlocall._tensorflow.wiring import Wiring, parse

_JAX_CALL = "XlaCallModule"
# Each result of these is the operand in the same place, or the content of that variable.
_IDENTITIES = {"Identity", "IdentityN", "PreventGradient", "ReadVariableOp", "StopGradient", "XlaSharding"}
_HARMLESS = {_JAX_CALL, "Const", "DisableCopyOnRead", "NoOp", *_IDENTITIES, *CALLS}


class _Call(NamedTuple):
    node: Any
    operands: list[Any]


def only_calls_jax(graph: Graph) -> bool:
    ops = [node.op for node in graph.nodes()]
    return ops.count(_JAX_CALL) == 1 and _HARMLESS.issuperset(ops)


def allow_any_platform(graph: Graph) -> None:
    for node in graph.nodes():
        if node.op == _JAX_CALL:
            node.attr["disabled_checks"].list.s.append(b"platform")


def embedded(traced: Traced, graph: Graph) -> Wiring | None:
    """The module that gives the outputs of `traced.value`, or the gradients of `traced.joint`, from their arguments."""
    count, total = len(traced.variables), len(traced.paths)
    variables = {id(v.variable.handle): i for i, v in enumerate(traced.variables)}
    cotangents, first_result = traced.cotangent_places(graph), 0 if graph is traced.value else len(traced.value.outputs)
    captures = [variables.get(id(x)) if x.dtype == tf.resource else np.asarray(x) for x in graph.captures]
    results = _results(graph, graph.main, [*range(count, total), KEY, *cotangents, *captures])[first_result:]
    if not results or not all(isinstance(y, tuple) and y[0] is results[0][0] for y in results):
        return None
    node, operands = results[0][0]
    platforms = tuple(name.decode().lower() for name in node.attr["platforms"].list.s)
    wiring = Wiring(parse(node.attr["module"].s), operands, [index for _, index in results], platforms)
    # Ordered effects, and the oldest calling conventions, add parameters of their own.
    return wiring if len(wiring.operand_types()) == len(operands) else None


def is_whole(wiring: Wiring) -> bool:
    """Whether every operand is known. A constant of the example's size would not do for a dynamic one."""
    pairs = zip(wiring.operands, wiring.operand_types(), strict=True)
    return all(isinstance(x, int) or (isinstance(x, np.ndarray) and type.has_static_shape) for x, type in pairs)


def with_placeholders(pullback: Wiring, function: Wiring, first_place: int) -> Wiring:
    """JAX takes an unused array for the cotangent of an integer. Let the caller give it, who knows its size."""
    count, types = len(function.main.attributes["function_type"].value.results), pullback.operand_types()
    for place, result in enumerate(function.results, first_place):
        at = result - count  # With dynamic sizes JAX keeps every parameter, and the cotangents come last.
        if -at <= len(types) and not types[at].has_static_shape and isinstance(types[at].element_type, ir.IntegerType):
            pullback.operands[at] = place
    return pullback


def _results(graph: Graph, function: Any, args: Sequence[Any]) -> list[Any]:
    """Where each result comes from: one of `args`, a constant, `(call, index)`, or None for any other op."""
    nodes = {node.name: node for node in function.node_def}
    known: dict[str, Any] = {arg.name: [x] for arg, x in zip(function.signature.input_arg, args, strict=True)}

    def source(reference: str) -> Any:
        name, *place = reference.split(":")
        if name not in known:
            known[name] = results_of(nodes[name])
        return known[name] and known[name][int(place[-1]) if place else 0]

    def results_of(node: Any) -> list[Any] | None:
        if node.op not in _HARMLESS:
            return None
        if node.op == "Const":
            return [tf.make_ndarray(node.attr["value"].tensor)]
        operands = [source(reference) for reference in node.input if not reference.startswith("^")]
        if node.op in CALLS:
            return _results(graph, graph.functions[node.attr["f"].func.name], operands)
        if node.op == _JAX_CALL:
            call = _Call(node, operands)
            return [(call, i) for i in range(len(node.attr["Tout"].list.type))]
        return operands

    return [source(function.ret[arg.name]) for arg in function.signature.output_arg]
