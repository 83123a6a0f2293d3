"""PyTorch's side of the self-check."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from hlocall._importing import Cotangent, Outcome, check_against
from hlocall._module.module import Module
from hlocall._ops.randomness import first_rng
from hlocall._torch import aten, sliding_caches
from hlocall._torch.attributes import Snapshot
from hlocall._torch.blame import explained
from hlocall._torch.examples import Example
from hlocall._torch.structures import template_of
from hlocall._torch.tape import is_inexact
from hlocall._torch.weights import Installed

_TF32 = 2**-10


def check_against_pytorch(example: Example, module: Module, weights: Sequence[Any], has_subgraphs: bool) -> None:
    """`weights` are the arrays of `params` and `buffers`."""
    assert module._bundle.interface
    changed = [("buffers", name) for name, _ in module._bundle.interface.updates]
    has_draws = first_rng(module._bundle.function.body) is not None
    floats = {i: keys[0] for i, (keys, x) in enumerate(example.tensors.items()) if is_inexact(x)}
    parameters = [i for i, root in floats.items() if root == "params"]
    inputs = [i for i, root in floats.items() if root not in ("params", "buffers")]

    arrays = [*map(np.asarray, weights), *map(aten.as_numpy, example.inputs.values())]

    def reference(given: Sequence[np.ndarray], cotangent: Cotangent) -> Outcome:
        tensors = [
            like.detach() if x is original and not like.is_inference() else _as_tensor(x, like)
            for x, original, like in zip(given, arrays, example.tensors.values(), strict=True)
        ]
        with (
            explained("PyTorch cannot run the model, so check=True fails."),
            torch.compiler.set_stance("force_eager"),  # Under our modes, Dynamo would give up on a function for good.
            aten.FixedDraws() if has_draws else contextlib.nullcontext(),
            sdpa_kernel(SDPBackend.MATH) if has_draws else contextlib.nullcontext(),  # A fused kernel draws by itself.
            _PythonControlFlow() if has_subgraphs else contextlib.nullcontext(),
        ):
            # Some ops have no derivative in an operand, as a loss has none in its weights. And PyTorch has no gradient
            # at all for a model that overwrites what its backward needs, as some do in their caches.
            for moving in parameters + inputs, parameters:
                with contextlib.suppress(RuntimeError):
                    return _run(example, tensors, cotangent, changed, moving)
            return _run(example, tensors, cotangent, changed, [])

    # PyTorch's convolutions use TF32 on a GPU by default, and its products may be set to use it on any device.
    is_coarse = any(x.is_cuda for x in example.tensors.values()) or _has_coarse_products()
    lowerings = aten.FIXED_DRAWS if has_draws else None
    check_against("PyTorch", reference, module, arrays, rounding=_TF32 * is_coarse, lowerings=lowerings)


class _PythonControlFlow(torch.overrides.TorchFunctionMode):
    """PyTorch's own gradient of `while_loop` is wrong if a carry requires none at first."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.ops.higher_order.cond:
            with self:
                return args[1 if args[0] else 2](*args[3])
        if function is torch.ops.higher_order.while_loop:
            goes_on, step, carries, others = args
            with self:
                while goes_on(*carries, *others):
                    carries = step(*carries, *others)
            return tuple(carries)
        return function(*args, **kwargs or {})


def _run(
    example: Example, tensors: list[Tensor], cotangent: Cotangent, changed: list[Any], moving: list[int]
) -> Outcome:
    tensors = [torch.nn.Parameter(x) if i in moving else x for i, x in enumerate(tensors)]
    count = len(example.weights.tensors)
    snapshot = Snapshot(example.model, example.function)
    try:
        installed = Installed(example.weights, snapshot, tensors[:count])
        installed.copy_buffers()
        sliding_caches.count_in_ints(arguments := example.arguments([x.clone() for x in tensors[count:]]))
        template_of(example.call(arguments), outputs := list[Tensor]())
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
    flat = torch.from_numpy(np.require(array.reshape(-1), requirements=("C", "W")).view(np.uint8))
    return flat.view(getattr(torch, array.dtype.name)).reshape(array.shape).to(like.device, like.dtype)


def _has_coarse_products() -> bool:
    return torch.backends.mkldnn.matmul.fp32_precision not in ("none", "ieee")
