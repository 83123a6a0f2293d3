"""The graph that `torch.export` is building, as seen from inside the model's call."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.fx.experimental import proxy_tensor

Edge = tuple[Any, int]  # Where autograd sends a tensor's gradient: a node of its graph, and which of its outputs.

unobserved = torch._C.DisableTorchFunction  # A context in which no `TorchFunctionMode` is called.


class Tape:
    def __init__(self) -> None:
        self._modes = _modes()
        self.tracer = self._modes[0].tracer
        self.graph: fx.Graph = self.tracer.graph
        self._tensors: dict[int, Tensor] = {}  # Fake tensors hold no memory, so all are kept.
        self._edges: dict[Edge, Tensor] = {}

    def is_recording(self) -> bool:
        """False while the tracer, or the mode of the fake tensors, is itself handling an op."""
        return _modes() == self._modes

    def place(self, x: Tensor) -> Any:
        """What the tracer will write for a tensor when an op next reads it."""
        return self.tracer.tensor_tracker.get(x)

    def move(self, x: Tensor, place: Any) -> None:
        self.tracer.tensor_tracker[x] = place

    def node(self, x: Tensor) -> fx.Node:
        return self.place(x).proxy.node

    def constant(self, node: fx.Node) -> Any:
        """The tensor or the subgraph of a `get_attr` node."""
        return fx.graph_module._get_attr(self.tracer.root, node.target)

    def new_nodes(self) -> list[fx.Node]:
        """Those added since the last call. The caller may erase any of them."""
        nodes = []
        for node in reversed(self.graph.nodes):
            if "is_seen" in node.meta:
                break
            node.meta["is_seen"] = True
            nodes.append(node)
        return nodes[::-1]

    def remember(self, x: Tensor) -> None:
        self._tensors[id(x)] = x
        if node := grad_fn(x):
            self._edges[node, x.output_nr] = x

    def tensor_at(self, edge: Edge) -> Tensor | None:
        if hasattr(edge[0], "variable"):
            return edge[0].variable
        if edge not in self._edges:  # A view gets a new edge when its base is written to.
            for x in list(self._tensors.values()):
                self.remember(x)
        return self._edges.get(edge)

    def adopt(self, x: Tensor) -> None:
        """Autograd hands back a saved tensor as a new object, which the tracer would take for a constant."""
        for other in reversed(self._tensors.values()):
            if storage(other) == storage(x) and _layout(other) == _layout(x) and (place := self.place(other)):
                return self.move(x, place)


def _modes() -> tuple[Any, Any]:
    return proxy_tensor.get_proxy_mode(), torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)


def is_fake(x: Tensor) -> bool:
    return isinstance(x, FakeTensor) or getattr(x, "fake_mode", None) is not None


def is_real(x: Tensor) -> bool:
    return not is_fake(x) and not torch._C._functorch.is_functorch_wrapped_tensor(x)


def is_inexact(x: Any) -> bool:
    return isinstance(x, Tensor) and (x.dtype.is_floating_point or x.dtype.is_complex)


def storage(x: Any) -> int | None:
    return x.untyped_storage()._cdata if isinstance(x, Tensor) and torch._C._has_storage(x) else None


def writes(node: fx.Node) -> list[fx.Node]:
    """The operands that a node changes in place."""
    if not isinstance(node.target, torch._ops.OpOverload) or not node.target._schema.is_mutable:
        return []
    arguments, found = node.target._schema.arguments, list[fx.Node]()
    given = dict(zip((argument.name for argument in arguments), node.args, strict=False)) | dict(node.kwargs)
    fx.map_arg([given.get(argument.name) for argument in arguments if argument.is_write], found.append)
    return found


def draws(node: fx.Node) -> bool:
    is_tagged = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return is_tagged and node.target.namespace != "hlocall"


def grad_fn(x: Tensor) -> Any:
    try:
        return x.grad_fn
    except RuntimeError:  # A view that was taken under `no_grad`, and whose base has since been written to.
        return None


def autograd_nodes(tensors: Iterable[Tensor]) -> dict[Any, None]:
    """Every node that a backward pass from these tensors would reach."""
    stack = [node for x in tensors if (node := grad_fn(x))]
    found = dict.fromkeys(stack)
    while stack:
        for node, _ in stack.pop().next_functions:
            if node is not None and node not in found:
                found[node] = None
                stack.append(node)
    return found


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """Ops change the fake tensors and autograd's graph, but leave no node."""
    with unobserved(), proxy_tensor.disable_proxy_modes_tracing():
        yield


@contextlib.contextmanager
def on_real_tensors() -> Iterator[None]:
    with unrecorded(), unset_fake_temporarily(), torch.no_grad():
        yield


def _layout(x: Tensor) -> str:
    return str((x.dtype, x.shape, x.stride(), x.storage_offset()))  # Comparing symbolic sizes would add guards.
