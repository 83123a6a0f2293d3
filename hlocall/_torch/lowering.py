"""From a captured program to StableHLO: PyTorch decomposes the ops that have no rule, and JAX evaluates the rest."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import torch
from torch import fx
from torch.export.graph_signature import InputKind, OutputKind

from hlocall._errors import UnsupportedError
from hlocall._module.conditions import Term
from hlocall._torch import aten, markers, sizes
from hlocall._torch.capture import Capture
from hlocall._torch.decomposing import decomposed
from hlocall._torch.examples import Example
from hlocall._torch.stop_gradients import mark_stopped_gradients

_COPIES = torch.ops.aten.clone.default, torch.ops.aten.alias.default, markers.stop_gradient


class Lowered(NamedTuple):
    source: bytes
    conditions: tuple[Term, ...]
    updates: tuple[tuple[str, int], ...]


def lower(captured: Capture, example: Example, questions: Sequence[Any]) -> Lowered:
    """A module from the parameters, buffers and inputs to the outputs and to those buffers that change."""
    graphs = [part.graph for part in captured.program.graph_module.modules() if isinstance(part, fx.GraphModule)]
    facts = [*questions, *(fact for graph in graphs for fact in sizes.assumed_by_ops(graph))]
    mark_stopped_gradients(captured.program.graph_module)
    program = decomposed(captured.program)
    placeholders = dict(
        zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    )
    given = dict(
        zip(example.tensors, (x for x in placeholders if placeholders[x].kind == InputKind.USER_INPUT), strict=True)
    )
    updates = _keep_results(program, captured, given)
    fakes = {keys: node.meta["val"] for keys, node in given.items()}
    conditions = sizes.size_conditions(fakes, facts)

    def model(*arrays: Any) -> list[Any]:
        values = dict(zip(given.values(), arrays, strict=True))
        return aten.evaluate(
            program.graph_module, [values.get(x) if x in values else constant(x) for x in placeholders]
        )

    def constant(node: fx.Node) -> Any:
        if placeholders[node].kind != InputKind.CONSTANT_TENSOR or not node.users:
            return None
        if (tensor := program.constants[placeholders[node].target]).is_meta:
            raise UnsupportedError(
                "The model reads a constant on the meta device, which has no values. Make it a buffer."
            )
        return aten.as_numpy(tensor)

    scope = jax.export.SymbolicScope()
    try:
        likes = [aten.like(x, scope) for x in fakes.values()]
    except NotImplementedError as error:
        raise UnsupportedError(f"The model cannot be imported: {error}.") from None
    return Lowered(bytes(aten.export(model, likes).mlir_module_serialized), conditions, updates)


def _keep_results(program: Any, captured: Capture, given: dict[Any, fx.Node]) -> tuple[tuple[str, int], ...]:
    """Cut the program's results down to the outputs and the changed buffers, and say which result each of those is."""
    output = program.graph.output_node()
    results = list(zip(program.graph_signature.output_specs, output.args[0], strict=True))
    for spec, _ in results:
        if spec.kind == OutputKind.USER_INPUT_MUTATION:
            name = next(keys[1] for keys, node in given.items() if node.name == spec.target)
            raise UnsupportedError(f"The model writes to its parameter {name}. Make that a buffer.")
    rest = iter(x for spec, x in results if spec.kind == OutputKind.USER_OUTPUT)
    outputs = [next(rest) for _ in range(captured.output_count)]
    buffers = {keys: next(rest) for keys in given if keys[0] == "buffers"}
    changed = {
        keys[1]: x for keys, x in buffers.items() if _source(x) is not given[keys] or x.target is markers.stop_gradient
    }
    for error, x in zip(captured.unwritable, rest, strict=True):
        if _source(x).op != "placeholder":
            raise UnsupportedError(error)
    output.args = ((*outputs, *changed.values()),)
    return tuple((name, i) for i, name in enumerate(changed, len(outputs)))


def _source(node: fx.Node) -> fx.Node:
    """The first node of which this one is a mere copy, perhaps with a perturbation or a stop for its gradient."""
    while node.target in _COPIES or _adds_a_perturbation(node):
        node = node.args[0]
    return node


def _adds_a_perturbation(node: fx.Node) -> bool:
    return node.target is torch.ops.aten.add.Tensor and getattr(node.args[1], "target", None) is markers.perturbation
