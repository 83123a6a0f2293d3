"""PyTorch's side of the self-check."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hlocall._importing import Cotangent, Outcome, check_against
from hlocall._module.module import Module
from hlocall._ops.randomness import first_rng
from hlocall._torch import aten
from hlocall._torch.attributes import Snapshot
from hlocall._torch.blame import explained
from hlocall._torch.examples import Example
from hlocall._torch.structures import template_of
from hlocall._torch.tape import is_inexact
from hlocall._torch.weights import Installed

_TF32 = 2**-10


def check_against_pytorch(example: Example, module: Module) -> None:
    assert module._bundle.interface
    changed = [("buffers", name) for name, _ in module._bundle.interface.updates]
    has_draws = first_rng(module._bundle.function.body) is not None

    def reference(arrays: Sequence[np.ndarray], cotangent: Cotangent) -> Outcome:
        tensors = [_as_tensor(x, like) for x, like in zip(arrays, example.tensors.values(), strict=True)]
        draws = aten.FixedDraws() if has_draws else contextlib.nullcontext()
        with explained("PyTorch cannot run and differentiate the model, so check=True fails."), draws:
            # Some of PyTorch's ops have no derivative in an operand, such as a loss in its weights.
            with contextlib.suppress(RuntimeError):
                return _run(example, tensors, cotangent, changed, moves_inputs=True)
            return _run(example, tensors, cotangent, changed, moves_inputs=False)

    # PyTorch's convolutions use TF32 on a GPU by default, and its products may be set to use it on any device.
    is_coarse = any(x.is_cuda for x in example.tensors.values()) or _has_coarse_products()
    arrays = [aten.as_numpy(x) for x in example.tensors.values()]
    lowerings = aten.FIXED_DRAWS if has_draws else None
    check_against("PyTorch", reference, module, arrays, rounding=_TF32 * is_coarse, lowerings=lowerings)


def _run(
    example: Example, tensors: list[Tensor], cotangent: Cotangent, changed: list[Any], moves_inputs: bool
) -> Outcome:
    roots, count = [keys[0] for keys in example.tensors], len(example.weights.tensors)
    tensors = [x.detach() for x in tensors]
    moving = [
        i for i, x in enumerate(tensors) if is_inexact(x) and (roots[i] == "params" or (moves_inputs and i >= count))
    ]
    for i in moving:
        tensors[i] = torch.nn.Parameter(tensors[i])
    snapshot = Snapshot(example.model, example.function)
    try:
        installed = Installed(example.weights, snapshot, tensors[:count])
        installed.copy_buffers()
        template_of(example.call(example.arguments([x.clone() for x in tensors[count:]])), outputs := list[Tensor]())
        buffers = dict(
            zip((k for k in example.weights.tensors if k[0] == "buffers"), installed.take_buffers(), strict=True)
        )
        results = [aten.as_numpy(y) for y in (*outputs, *map(buffers.__getitem__, changed))]
        reached = {i: y for i, y in enumerate(outputs) if y.requires_grad}
        if reached and moving:
            # PyTorch's complex gradients and cotangents are the conjugates of JAX's.
            cotangents = [_as_tensor(cotangent(i, y.shape), y).conj() for i, y in reached.items()]
            torch.autograd.backward(list(reached.values()), cotangents)
    finally:
        snapshot.restore()
    gradients = {i: torch.zeros_like(tensors[i]) if tensors[i].grad is None else tensors[i].grad for i in moving}
    return Outcome(results, {i: aten.as_numpy(x.to_dense().conj()) for i, x in gradients.items()})


def _as_tensor(array: np.ndarray, like: Tensor) -> Tensor:
    """PyTorch does not know NumPy's narrow floats, so the bytes are reinterpreted."""
    if not array.size:
        return like.new_empty(array.shape)
    flat = torch.from_numpy(np.require(array.reshape(-1), requirements="CW").view(np.uint8))
    return flat.view(getattr(torch, array.dtype.name)).reshape(array.shape).to(like.device, like.dtype)


def _has_coarse_products() -> bool:
    return torch.backends.mkldnn.matmul.fp32_precision not in ("none", "ieee")
