"""`torch.autograd.grad` inside a model. JAX takes the gradient, so no backward op of PyTorch's is traced.

y = f(x); (g,) = grad(y, x, c)   ->   d = perturbation(x); y = f(x + d); (g,) = vjp([d], [y], [c])
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hlocall._torch import markers
from hlocall._torch.blame import refusal
from hlocall._torch.tape import Tape, autograd_nodes, grad_fn, unobserved


class InnerGradients:
    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._perturbations: dict[Any, Tensor] = {}  # By the node of the perturbed tensor.
        self.numbers = itertools.count()

    def grad(
        self,
        outputs: Sequence[Tensor],
        inputs: Sequence[Tensor],
        grad_outputs: Any = None,
        create_graph: bool = False,
        allow_unused: bool | None = None,
        is_grads_batched: bool = False,
        materialize_grads: bool = False,
        **_: Any,
    ) -> tuple[Tensor | None, ...]:
        if is_grads_batched or not all(isinstance(x, Tensor) for x in (*outputs, *inputs)):
            raise refusal("torch.autograd.grad is imported for tensors, and for one cotangent at a time.")
        if torch._C._are_functorch_transforms_active():
            raise refusal("A gradient under torch.func's transforms cannot be imported. Use torch.autograd.grad.")
        given = [grad_outputs] if isinstance(grad_outputs, Tensor) else grad_outputs or [None] * len(outputs)
        with unobserved():
            reached = autograd_nodes(outputs)
            leaves = {id(node.variable) for node in reached if hasattr(node, "variable")} | set(map(id, outputs))
            used = {id(x): x for x in inputs if grad_fn(x) in reached or id(x) in leaves}
        if len(used) < len(set(map(id, inputs))) and not allow_unused and not materialize_grads:
            raise refusal("torch.autograd.grad is given an input that its outputs do not depend on.")
        with torch.enable_grad():
            perturbations = list(map(self._perturbation, used.values()))
            cotangents = [
                torch.ones_like(y) if c is None else c.to(y.dtype) for y, c in zip(outputs, given, strict=True)
            ]
            found = markers.vjp(perturbations, list(outputs), cotangents) if used else []
        gradients = {key: x if create_graph else x.detach() for key, x in zip(used, found, strict=True)}
        return tuple(gradients.get(id(x), torch.zeros_like(x) if materialize_grads else None) for x in inputs)

    def _perturbation(self, x: Tensor) -> Tensor:
        """Go back to where `x` was made, and have all that reads it read `x + perturbation`."""
        if (node := self._tape.node(x)) not in self._perturbations:
            readers, last = list(node.users), next(iter(reversed(self._tape.graph.nodes)))
            perturbation = markers.perturbation(x, next(self.numbers))
            perturbed = x + perturbation
            place = node
            while place.next.op == "placeholder":
                place = place.next
            for new in self._tape.node(perturbed), self._tape.node(perturbation):
                if place is not last:
                    place.append(new)
            for reader in readers:
                reader.replace_input_with(node, self._tape.node(perturbed))
            self._tape.move(x, self._tape.place(perturbed))
            self._perturbations[node := self._tape.node(x)] = perturbation
        return self._perturbations[node]
