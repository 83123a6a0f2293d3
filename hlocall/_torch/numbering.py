"""Gives values that are computed alike the same number, within one traced graph or across several.

Equal numbers prove equal values. Unequal numbers prove nothing.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx

from hlocall._torch.tape import Tape, on_real_tensors, storage, writes

aten = torch.ops.aten
_SYMBOLIC = torch.SymInt | torch.SymFloat | torch.SymBool
_NO_OPS_IF_SAME_SHAPE = {aten.alias, aten.expand, aten.repeat, aten.reshape, aten.slice, aten.squeeze, aten.view}


class Numbering:
    def __init__(self, sizes: Mapping[str, int] | None = None) -> None:
        """`sizes` gives some of PyTorch's symbols a value, by name."""
        self._sizes = sizes or {}
        self._numbers: dict[str, int] = {}
        self._of_nodes: dict[fx.Node, int] = {}
        self._last_writes: dict[int | None, int] = {}  # By the memory that was written to.

    def update(self, tape: Tape) -> None:
        """Number the nodes that are new on the tape."""
        for position, node in enumerate(tape.graph.nodes):
            if node not in self._of_nodes:
                self._of_nodes[node] = self._number(tape, node, position)
                for written in writes(node):
                    self._last_writes[storage(written.meta.get("val"))] = self._of_nodes[node]

    def of(self, node: fx.Node) -> Any:
        """The number of a node's value now, after every write so far."""
        if isinstance(value := node.meta.get("val"), _SYMBOLIC | int | float):
            return self._text(value)
        return self._of_nodes[node], self._last_writes.get(storage(value))

    def _number(self, tape: Tape, node: fx.Node, position: int) -> int:
        value = node.meta.get("val")
        if node.op == "placeholder":
            key: Any = position
        elif node.op == "get_attr":
            key = _description(tape.constant(node))
        elif getattr(node.target, "overloadpacket", None) in _NO_OPS_IF_SAME_SHAPE and self._keeps_shape(node):
            return self._of_nodes[node.args[0]]
        else:
            arguments = fx.node.map_aggregate(
                (node.args, node.kwargs), lambda x: self.of(x) if isinstance(x, fx.Node) else self._text(x)
            )
            key = node.target, arguments, isinstance(value, Tensor) and node.meta.get("no_grad", False)
        return self._numbers.setdefault(repr((node.op, key)), len(self._numbers))

    def _keeps_shape(self, node: fx.Node) -> bool:
        new, old = node.meta["val"], node.args[0].meta["val"]
        is_same = new.dtype == old.dtype and list(map(self._text, new.shape)) == list(map(self._text, old.shape))
        return is_same and not node.meta.get("no_grad")

    def _text(self, x: Any) -> str:
        if not isinstance(x, _SYMBOLIC):
            return repr(x)
        expression = x.node.expr
        return str(expression.subs({s: self._sizes[s.name] for s in expression.free_symbols if s.name in self._sizes}))


def _description(constant: Any) -> Any:
    if isinstance(constant, fx.GraphModule):
        return [part.code for part in constant.modules() if isinstance(part, fx.GraphModule)]
    if not isinstance(constant, Tensor) or constant.is_meta or constant.numel() > 4096:
        return id(constant)
    with on_real_tensors():
        return constant.dtype, constant.shape, constant.tolist()
