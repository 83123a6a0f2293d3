"""Traces the `backward` of each `torch.autograd.Function` and custom op, which `torch.export` would drop.

    y = F.apply(x)   ->   c = cotangent(y); g = F.backward(c); y = backward(y, c, x, g)

PyTorch has no hook for `apply`. But every float input of the trace requires a gradient, so each Function leaves its
node on its outputs as their `grad_fn`. That node has the saved tensors, and edges that lead to the inputs.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._library.custom_ops import OPDEFS

from hlocall._errors import UnsupportedError
from hlocall._torch import markers
from hlocall._torch.aten.registry import rule_for
from hlocall._torch.blame import explained
from hlocall._torch.tape import Tape, autograd_nodes, grad_fn, unobserved

_CUSTOM_OP = "GeneratedBackwardFor_"


class CustomFunctions:
    def __init__(self, tape: Tape, recording: AbstractContextManager[Any]) -> None:
        self._tape, self._recording = tape, recording
        self._done: dict[Any, set[int]] = {}  # For each node, the outputs that its backward was given cotangents for.

    def carry_over(self, tensors: Iterable[Tensor]) -> None:
        """Trace the backward of each Function that gave one of these tensors, unless that is done."""
        outputs: dict[Any, dict[int, Tensor]] = {}
        with unobserved():
            for y in tensors:
                if has_own_rule(node := grad_fn(y)):
                    outputs.setdefault(node, {}).setdefault(y.output_nr, y)
        for node in sorted(outputs, key=lambda node: node._sequence_nr()):
            if node not in self._done:
                self._done[node] = set(outputs[node])
                failure = f"{name_of(node)} cannot be carried over, as its backward does more than call PyTorch's ops."
                with explained(failure):
                    self._trace_backward(node, dict(sorted(outputs[node].items())))
            elif not outputs[node].keys() <= self._done[node]:
                raise _not_seen(node)

    def check_none_is_lost(self, results: Iterable[Tensor]) -> None:
        with unobserved():
            for node in autograd_nodes(results):
                if has_own_rule(node) and node not in self._done:
                    raise _not_seen(node)

    def _trace_backward(self, node: Any, outputs: dict[int, Tensor]) -> None:
        with unobserved():
            inputs: list[Any] = [self._tape.tensor_at(edge) for edge in node.next_functions if edge[0] is not None]
        if any(x is None for x in inputs) or len(inputs) != sum(node.needs_input_grad):
            raise _not_seen(node)
        self.carry_over(inputs)
        values = list(outputs.values())

        def parts(whole: Tensor) -> dict[int, Tensor]:
            pieces = [whole] if len(values) == 1 else whole.split([y.numel() for y in values])
            return {i: _cast(x.reshape(y.shape), y).clone() for x, (i, y) in zip(pieces, outputs.items(), strict=True)}

        with self._recording:
            # A backward need not be linear, so it gets all of its cotangents at once, as the parts of one.
            value = values[0] if len(values) == 1 else torch.cat([y.reshape(-1) for y in values])
            cotangent = markers.cotangent(value.detach())
            given = parts(cotangent.conj_physical() if cotangent.is_complex() else cotangent)
            with _without_autocast(value.device.type):
                found = node.apply(
                    *(given[i] if i in given else _zeros(node, i) for i in range(len(node._input_metadata)))
                )
            found = found if isinstance(found, tuple | list) else [found]
            gradients = [x for x, is_needed in zip(found, node.needs_input_grad, strict=False) if is_needed]
            pairs = [(x, g) for x, g in zip(inputs, gradients, strict=True) if g is not None]
            gradients = [_cast(g.sum_to_size(x.shape), x) for x, g in pairs]
            marked = markers.backward(value, cotangent, [x for x, _ in pairs], gradients, name_of(node))
            replacements = {0: marked} if len(values) == 1 else parts(marked)
        for y, new in zip(values, replacements.values(), strict=True):
            if any(y is x for x in inputs):  # It was marked dirty, and other tensors may share its memory.
                nodes = self._tape.node(y), self._tape.node(new)
                self._tape.graph.call_function(torch.ops.aten.copy_.default, nodes).meta.update(
                    nodes[1].meta, val=nodes[0].meta["val"]
                )
            else:
                self._tape.move(y, self._tape.place(new))


def has_own_rule(node: Any) -> bool:
    """Whether a node of autograd's has a backward that may differ from the derivative of the ops that were traced."""
    if not isinstance(node, torch.autograd.function.BackwardCFunction):
        return False
    function = node._forward_cls
    if function.__name__.startswith(_CUSTOM_OP):
        return all(has_backward(op) for op in list(OPDEFS.values()) if _generated_name(op) == function.__name__)
    return not function.__module__.startswith(("torch._higher_order_ops", "torch.utils.checkpoint"))


def has_backward(definition: Any) -> bool:
    """A custom op with no registered gradient has that of its body, and one with a rule in JAX that of its rule."""
    return definition._backward_fn is not None and rule_for(definition._opoverload) is None


def name_of(node: Any) -> str:
    return node._forward_cls.__name__.removeprefix(_CUSTOM_OP).removesuffix("_default")


def _generated_name(definition: Any) -> str:
    return f"{_CUSTOM_OP}{definition._namespace}_{definition._name}_default"


def _not_seen(node: Any) -> UnsupportedError:
    return UnsupportedError(
        f"The backward of the autograd.Function {name_of(node)} cannot be carried over from where it is called. Call "
        "it in the model's own code, outside torch.func's transforms."
    )


def _cast(x: Tensor, like: Tensor) -> Tensor:
    return (x.real if x.is_complex() and not like.is_complex() else x).to(like.dtype)


def _zeros(node: Any, index: int) -> Tensor:
    """The cotangent of an output that is unused, or that has no gradient."""
    metadata = node._input_metadata[index]
    return torch.zeros(metadata.shape, dtype=metadata.dtype) if metadata.shape else torch.zeros(())


def _without_autocast(device: str) -> AbstractContextManager[Any]:
    """A backward pass runs after the model's `autocast` has ended."""
    is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if is_on else nullcontext()
