"""From a captured program to StableHLO: PyTorch decomposes the ops that have no rule, and JAX evaluates the rest."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import torch
from torch import fx
from torch._library.custom_ops import OPDEFS
from torch.export.graph_signature import InputKind, OutputKind

from hlocall._errors import UnsupportedError
from hlocall._module.conditions import Term
from hlocall._torch import aten, sizes
from hlocall._torch.blame import explained
from hlocall._torch.capture import Capture
from hlocall._torch.examples import Example
from hlocall._torch.stop_gradients import mark_stopped_gradients

_COPIES = torch.ops.aten.clone.default, torch.ops.aten.alias.default


class Lowered(NamedTuple):
    source: bytes
    conditions: tuple[Term, ...]
    updates: tuple[tuple[str, int], ...]


def lower(captured: Capture, example: Example) -> Lowered:
    """A module from the parameters, buffers and inputs to the outputs and to those buffers that change."""
    graphs = [part.graph for part in captured.program.graph_module.modules() if isinstance(part, fx.GraphModule)]
    facts = [*captured.questions, *(fact for graph in graphs for fact in sizes.assumed_by_ops(graph))]
    mark_stopped_gradients(captured.program.graph_module)
    program = _functional(captured.program)
    placeholders = dict(
        zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    )
    given = dict(
        zip(example.tensors, (x for x in placeholders if placeholders[x].kind == InputKind.USER_INPUT), strict=True)
    )
    updates = _keep_results(program, captured, given)
    fakes = {keys: node.meta["val"] for keys, node in given.items()}
    conditions = sizes.size_conditions(program, fakes, facts)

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


def _functional(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """The program with no write in place, and only with ops that have a rule."""
    table = aten.decomposition_table()
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, fx.GraphModule) else ():
            # A decomposition may give other strides than its op, after which a view might no longer be possible.
            if node.target is torch.ops.aten.view.default:
                node.target = torch.ops.aten.reshape.default
        module.recompile()
    table |= _custom_op_bodies()
    with explained("PyTorch cannot decompose the model's ops."):
        return program.run_decompositions(table)


def _custom_op_bodies() -> dict[Any, Callable[..., Any]]:
    """An op from `torch.library.custom_op` is traced through the Python function that defines it."""

    def traced(definition: Any) -> Callable[..., Any]:
        def body(*args: Any, **kwargs: Any) -> Any:
            with explained(f"The custom op {definition._qualname} does more than call PyTorch's ops."):
                return (definition._backend_fns.get("cpu") or definition._init_fn)(*args, **kwargs)

        return body

    return {x._opoverload: traced(x) for x in list(OPDEFS.values()) if not x._namespace.startswith("hlocall")}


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
    changed = {keys[1]: x for keys, x in buffers.items() if _source(x) is not given[keys]}
    for error, x in zip(captured.unwritable, rest, strict=True):
        if _source(x).op != "placeholder":
            raise UnsupportedError(error)
    output.args = ((*outputs, *changed.values()),)
    return tuple((name, i) for i, name in enumerate(changed, len(outputs)))


def _source(node: fx.Node) -> fx.Node:
    while node.target in _COPIES:
        node = node.args[0]
    return node
