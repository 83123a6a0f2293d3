"""A model's parameters and buffers, each once, though it may have several names or share its memory with another.

b.weight = Parameter(a.weight.t())   ->   only a.weight is in `params`, and b.weight is its transpose
"""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hlocall._errors import UnsupportedError
from hlocall._torch.attributes import Place, Snapshot
from hlocall._torch.structures import Keys
from hlocall._torch.tape import on_real_tensors

View = Callable[[Tensor], Tensor]


class Weights:
    def __init__(self, model: torch.nn.Module) -> None:
        named = {("params", name): x for name, x in model.named_parameters()}
        named |= {("buffers", name): x for name, x in model.named_buffers()}
        for (_, name), x in named.items():
            check_tensor(x, name)
        self._by_memory: dict[Any, dict[Keys, Tensor]] = collections.defaultdict(dict)
        self._views: dict[int, tuple[Keys, View]] = {}
        # A weight lies in a parameter rather than in a buffer, and in a large one rather than in a small one.
        for keys, x in sorted(named.items(), key=lambda item: (item[0][0] != "params", -item[1].numel())):
            if id(x) not in self._views:
                self._views[id(x)] = self.find(x, keys[1], keys[0] == "params") or (keys, lambda x: x)
            if self._views[id(x)][0] == keys:
                self._by_memory[_memory(x)][keys] = x
        self.tensors: dict[Keys, Tensor] = {keys: x for keys, x in named.items() if self._views[id(x)][0] == keys}
        self.model = model

    def find(self, x: Tensor, name: str, has_gradient: bool = False) -> tuple[Keys, View] | None:
        """The weight in whose memory a tensor lies, and the function that gives the tensor from that weight."""
        if id(x) in self._views:
            return self._views[id(x)]
        if x.layout != torch.strided:
            return None
        for keys, owner in self._by_memory.get(_memory(x), {}).items():
            if _overlap(x, owner):
                if (view := _view(owner, x)) is None:
                    raise UnsupportedError(
                        f"{name} shares a part of its memory with {keys[1]}, and in JAX the two would drift apart. "
                        "Keep one tensor for the whole, and slice it in forward."
                    )
                is_detached = not has_gradient and x.grad_fn is None
                return keys, (lambda weight: view(weight.detach())) if is_detached else view
        return None


class Installed:
    """Other tensors in the places of a model's weights."""

    def __init__(self, weights: Weights, snapshot: Snapshot, tensors: Sequence[Tensor]) -> None:
        """They stay there until the snapshot of the model is restored."""
        self._weights, self._given = weights, dict(zip(weights.tensors, tensors, strict=True))
        with on_real_tensors():
            found = ((place, weights.find(place.tensor, place.name)) for place in snapshot.tensors())
            self._places = [(place, *view) for place, view in found if view]
        self._tensors = dict(self._given)
        self._put("params")

    def stand_in(self, x: Tensor, name: str) -> Tensor | None:
        """What stands for a weight, or for a tensor that lies in one."""
        with on_real_tensors():
            found = self._weights.find(x, name)
        return found and found[1](self._tensors[found[0]])

    def copy_buffers(self) -> None:
        """Give the model new copies of its buffers, which it may change."""
        self._tensors |= {keys: x.clone() for keys, x in self._given.items() if keys[0] == "buffers"}
        self._buffers = self._put("buffers")

    def take_buffers(self) -> list[Tensor]:
        """Each buffer as the model has left it, whether by writing to it or by setting the attribute."""
        buffers = {keys: x for keys, x in self._tensors.items() if keys[0] == "buffers"}
        dicts = {id(part._buffers) for part in self._weights.model.modules()}
        slots = [(place, keys, x) for place, keys, x in self._buffers if id(place.holder) in dicts]
        names = collections.Counter(keys for _, keys, _ in slots)
        for place, keys, x in slots:
            if (new := place.holder.get(place.key)) is not x:
                if new is None or names[keys] > 1:
                    raise UnsupportedError(f"The model replaces its buffer {place.name}. Write to it with copy_.")
                buffers[keys], place.holder[place.key] = new, x
        return list(buffers.values())

    def _put(self, root: str) -> list[tuple[Place, Keys, Tensor]]:
        made = [(place, keys, view(self._tensors[keys])) for place, keys, view in self._places if keys[0] == root]
        for place, _, x in made:
            place.holder[place.key] = x
        return made


def check_tensor(x: Tensor, name: str) -> None:
    if torch.nn.parameter.is_lazy(x):
        raise UnsupportedError(f"{name} has no shape yet. Call the model once before you import it.")
    if x.layout != torch.strided or x.is_nested:
        kind = "nested" if x.is_nested else "sparse"
        raise UnsupportedError(
            f"{name} is a {kind} tensor, and JAX's arrays are dense. Use a dense tensor, with a mask or with indices."
        )
    if x.is_quantized or type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        kind = "quantized tensor" if x.is_quantized else type(x).__name__
        raise UnsupportedError(f"{name} is a {kind}, which cannot be imported. Convert it to a plain tensor.")


def _memory(x: Tensor) -> Any:
    storage = x.untyped_storage()
    return x.device, storage._cdata if x.is_meta else storage.data_ptr()


def _overlap(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors in one storage have a byte in common. NumPy decides that from the strides alone."""

    def addresses(x: Tensor) -> np.ndarray:
        size = x.element_size()
        strides = tuple(size * stride for stride in x.stride())
        layout = {"shape": tuple(x.shape), "strides": strides, "data": (64 + size * x.storage_offset(), True)}
        return np.asarray(type("Addresses", (), {"__array_interface__": layout | {"typestr": f"|V{size}"}})())

    return np.shares_memory(addresses(a), addresses(b))


def _view(owner: Tensor, x: Tensor) -> View | None:
    """None unless `x` lies wholly in `owner`, and that has no gaps."""
    axes = list(zip(owner.shape, owner.stride(), strict=True))
    wanted, start = list(zip(x.shape, x.stride(), strict=True)), x.storage_offset() - owner.storage_offset()
    if x.dtype != owner.dtype or x.is_conj() != owner.is_conj():
        return None
    if start == 0 and axes == wanted:
        return lambda weight: weight
    if start == 0 and sorted(axes) == sorted(set(wanted)):
        return lambda weight: weight.permute([axes.index(axis) for axis in wanted])
    order = sorted(range(owner.ndim), key=lambda axis: -owner.stride(axis))
    last = start + sum((size - 1) * stride for size, stride in wanted)
    if not owner.permute(order).is_contiguous() or start < 0 or last >= owner.numel():
        return None
    shape, strides = x.shape, x.stride()
    if x.is_contiguous():
        return lambda weight: weight.permute(order).reshape(-1)[start : last + 1].view(shape)
    return lambda weight: weight.permute(order).reshape(-1).as_strided(shape, strides, start)
