"""Brings a program to a form that JAX can evaluate: with no write in place, and only with ops that have a rule.

PyTorch does that by tracing the whole program again, which takes longer than all the rest of an import. Many programs,
such as most transformers, need no more than other names for a few ops.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._library.custom_ops import OPDEFS

from hlocall._torch import aten
from hlocall._torch.aten.registry import rule_for
from hlocall._torch.blame import explained

ops = torch.ops.aten
# These may or may not give their operand itself, which matters only to a program that writes in place.
_SAME_AS = {
    **dict.fromkeys([ops.to, ops.type_as, ops.contiguous], ops._to_copy.default),
    **dict.fromkeys([ops.flatten, ops.reshape, ops.reshape_as, ops.unflatten, ops.view_as], ops.view.default),
}
_NEED_NO_RULE = {ops.sym_size, ops.sym_numel, ops._assert_tensor_metadata, ops._assert_scalar}


def decomposed(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    program.graph.eliminate_dead_code(lambda node: node.op != "call_function" or not _is_idle(node))
    nodes = [node for node in program.graph.nodes if node.op not in ("placeholder", "output")]
    if all(_packet(node) in _SAME_AS or _is_ready(node) for node in nodes):
        for node in nodes:
            if target := _SAME_AS.get(_packet(node)):
                shape = [list(node.meta["val"].shape)] if target is ops.view.default else []
                node.target, node.args, node.kwargs = target, (node.args[0], *shape), {}
        return program
    for module in program.graph_module.modules():
        # A decomposition may give other strides than its op, after which a view might no longer be possible.
        for node in module.graph.find_nodes(op="call_function", target=ops.view.default):
            node.target = ops.reshape.default
        module.recompile()
    with explained("PyTorch cannot decompose the model's ops."):
        return program.run_decompositions(aten.decomposition_table() | _custom_op_bodies())


def _packet(node: fx.Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _is_idle(node: fx.Node) -> bool:
    """Whether a node that nothing reads can go. Dropout in evaluation mode leaves one such."""
    return node.target is ops.dropout.default or _packet(node) in (
        *_SAME_AS,
        *_NEED_NO_RULE,
        ops.alias,
        ops.clone,
        ops.full,
    )


def _is_ready(node: fx.Node) -> bool:
    if not isinstance(node.target, torch._ops.OpOverload):  # Arithmetic on sizes, or one of several results.
        return node.op == "call_function" and getattr(node.target, "__module__", None) == "_operator"
    if torch.Tag.maybe_aliasing_or_mutating in node.target.tags:
        return False
    return _packet(node) in _NEED_NO_RULE or rule_for(node.target) is not None


def _custom_op_bodies() -> dict[Any, Callable[..., Any]]:
    """An op from `torch.library.custom_op` is traced through the Python function that defines it."""

    def traced(definition: Any) -> Callable[..., Any]:
        def body(*args: Any, **kwargs: Any) -> Any:
            with explained(f"The custom op {definition._qualname} does more than call PyTorch's ops."):
                return (definition._backend_fns.get("cpu") or definition._init_fn)(*args, **kwargs)

        return body

    return {x._opoverload: traced(x) for x in list(OPDEFS.values()) if rule_for(x._opoverload) is None}
