"""Lets Hugging Face's static cache for sliding-window attention be the carry of a loop.

Its layers count their tokens in a Python int, and branch on that. Here the count is a tensor, and one formula serves
before and after the window has filled. A layer holds its last `max_cache_len` tokens, from its first slot on.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hlocall._torch.structures import leaves_of, parts_of

_COUNT = "cumulative_length_int"


def count_in_tensors(tree: Any, keeps_empty: bool = False) -> None:
    """Change each such layer in place. An empty one may keep its count, which is then known to be 0."""
    for layer in _layers(tree):
        if isinstance(count := getattr(layer, _COUNT), int) and (layer.is_initialized or not keeps_empty):
            setattr(layer, _COUNT, torch.tensor(count, device=layer.cumulative_length.device))
            layer.__class__ = _counting_in_a_tensor(layer.__class__)


def count_in_ints(tree: Any) -> None:
    """Undo that, so that the self-check runs Hugging Face's own code."""
    for layer in _layers(tree):
        if isinstance(count := getattr(layer, _COUNT), Tensor):
            setattr(layer, _COUNT, int(count))
            layer.__class__ = type(layer).__base__


def _layers(tree: Any) -> Iterator[Any]:
    for keys in [keys for keys, _ in leaves_of(tree) if keys[-1:] == (_COUNT,)]:
        layer = functools.reduce(lambda x, key: (parts_of(x) or {})[key], keys[:-1], tree)
        if type(layer).__name__ == "StaticSlidingWindowLayer":
            yield layer


@functools.cache
def _counting_in_a_tensor(cls: Any) -> Any:
    def get_mask_sizes(self: Any, query_length: int) -> tuple[int, Any]:
        if getattr(self, "is_croppable", False):  # It has room for every token, so the window never moves.
            return self.max_cache_len, 0
        return self.max_cache_len + query_length, (getattr(self, _COUNT) - self.max_cache_len).clamp(min=0)

    def update(self: Any, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        count, window, length = getattr(self, _COUNT), self.max_cache_len, keys.shape[-2]
        setattr(self, _COUNT, count + length)
        if getattr(self, "is_croppable", False):
            return super(cls, self).update(keys, values, *args, **kwargs)
        held = count.clamp(max=window)
        new_slots = held + torch.arange(length, device=held.device)
        kept_slots = (held + length - window).clamp(min=0) + torch.arange(window, device=held.device)
        pairs = (self.keys, keys), (self.values, values)
        seen = tuple(torch.cat([old, torch.zeros_like(new)], 2).index_copy(2, new_slots, new) for old, new in pairs)
        self.keys, self.values = (x.index_select(2, kept_slots) for x in seen)
        self.cumulative_length = self.cumulative_length + length * (count + length <= window)
        return seen

    return type(cls.__name__, (cls,), {"get_mask_sizes": get_mask_sizes, "update": update, "_layer_type": None})
