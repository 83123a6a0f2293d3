"""Gives values that are computed alike the same number, within one traced graph or across several.

Equal numbers prove equal values and gradients. Unequal numbers prove nothing.
"""

import functools
import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx

from hlocall._torch.tape import Tape, on_real_tensors, storage, writes

aten = torch.ops.aten
_SYMBOLIC = torch.SymInt | torch.SymFloat | torch.SymBool
# The shape of the result says all that these do, and they do nothing if it is their operand's.
_SHAPING = {
    **dict.fromkeys([aten.alias, aten.contiguous, aten.flatten, aten.reshape, aten.squeeze, aten.view], "reshape"),
    aten.expand: "expand",
    aten.repeat: "repeat",
    aten.slice: "slice",
}


class Numbering:
    def __init__(self, tape: Tape, sizes: Mapping[Any, int] | None = None) -> None:
        """`sizes` gives some of PyTorch's symbols a value."""
        self._tape, self._printed = tape, functools.cache(lambda expression: str(expression.subs(sizes or {})))
        self._numbers: dict[fx.Node, bytes] = {}
        self._last_writes: dict[int | None, bytes] = {}  # By the memory that was written to.

    def update(self) -> None:
        """Number the nodes that are new on the tape."""
        for position, node in enumerate(self._tape.graph.nodes):
            if node not in self._numbers:
                self._numbers[node] = self._number(node, position)
                for written in writes(node):
                    self._last_writes[storage(written.meta.get("val"))] = self._numbers[node]

    def of(self, x: Any) -> Any:
        """The number of a node's value after every write so far, or the text of a constant."""
        if not isinstance(x, fx.Node):
            return self._printed(x.node.expr) if isinstance(x, _SYMBOLIC) else repr(x)
        if isinstance(value := x.meta.get("val"), _SYMBOLIC | int | float):
            return self.of(value)
        return self._numbers[x], self._last_writes.get(storage(value))

    def _number(self, node: fx.Node, position: int) -> bytes:
        value, is_off = node.meta.get("val"), node.meta.get("no_grad", False)
        arguments: Any = fx.node.map_aggregate((node.args, node.kwargs), self.of)
        if node.op == "placeholder":
            key: Any = position
        elif node.op == "get_attr":
            key = _description(self._tape.constant(node))
        elif (kind := _SHAPING.get(getattr(node.target, "overloadpacket", None))) and self._keeps_type(node):
            shape = list(map(self.of, value.shape))
            if shape == list(map(self.of, node.args[0].meta["val"].shape)) and not is_off:
                return self._numbers[node.args[0]]
            key = kind, arguments[0][0], shape, is_off, kind == "slice" and self._start_and_step(*node.args[1:])
        else:
            key = node.target, arguments, is_off
        return hashlib.sha256(repr((node.op, key)).encode()).digest()

    def _start_and_step(self, axis: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> list[Any]:
        return [self.of(x) for x in (axis, start or 0, step)]

    def _keeps_type(self, node: fx.Node) -> bool:
        return node.meta["val"].dtype == node.args[0].meta["val"].dtype


def _description(constant: Any) -> Any:
    if isinstance(constant, fx.GraphModule):
        return [part.code for part in constant.modules() if isinstance(part, fx.GraphModule)]
    if not isinstance(constant, Tensor) or constant.is_meta or constant.numel() > 4096:
        return id(constant)
    with on_real_tensors():
        return constant.dtype, constant.shape, constant.tolist()
