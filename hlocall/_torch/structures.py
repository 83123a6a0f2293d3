"""Opens a model's arguments and results: containers by their keys, and other objects, such as caches, by attributes."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from hlocall._errors import UnsupportedError
from hlocall._module.interface import PLAIN, Template
from hlocall._module.signature import dotted
from hlocall._module.trees import attributes_of

Keys = tuple[Any, ...]


def parts_of(x: Any) -> dict[Any, Any] | None:
    """None for a leaf."""
    if isinstance(x, Mapping):
        return dict(x)
    if isinstance(x, tuple | list):  # PyTorch's own named tuples have no `_fields`.
        return dict(zip(getattr(x, "__match_args__", None) or range(len(x)), x, strict=True))
    return None if isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool) else attributes_of(x)


def is_container(x: Any) -> bool:
    return isinstance(x, Mapping | tuple | list)


def leaves_of(x: Any, keys: Keys = (), outer: tuple[int, ...] = ()) -> Iterator[tuple[Keys, Any]]:
    """An object that holds itself is not opened again."""
    if id(x) in outer or (parts := parts_of(x)) is None:
        yield keys, x
        return
    for key, part in parts.items():
        yield from leaves_of(part, (*keys, key), (*outer, id(x)))


def tensors_of(x: Any) -> dict[Keys, torch.Tensor]:
    return {keys: leaf for keys, leaf in leaves_of(x) if isinstance(leaf, torch.Tensor)}


def rebuilt(x: Any, new_tensor: Callable[[], torch.Tensor], outer: Mapping[int, Any] | None = None) -> Any:
    """A copy that shares no container with `x`, and has a new tensor in the place of each, in order."""
    if isinstance(x, torch.Tensor):
        return new_tensor()
    if (parts := parts_of(x)) is None or id(x) in (outer := outer or {}):
        return (outer or {}).get(id(x), x)
    new: Any = x if isinstance(x, tuple) else copy.copy(x) if hasattr(x, "__setitem__") or not is_container(x) else {}
    parts = {key: rebuilt(part, new_tensor, {**outer, id(x): new}) for key, part in parts.items()}
    if isinstance(x, tuple):
        return getattr(x, "_make", type(x))(list(parts.values()))
    for key, part in parts.items():
        new.__setitem__(key, part) if is_container(x) else object.__setattr__(new, key, part)
    return new


def template_of(x: Any, tensors: list[torch.Tensor], keys: Keys = ("outputs",)) -> Template:
    """The structure of a model's outputs, whose tensors are added to the list."""
    if isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool):
        x = torch.scalar_tensor(x, dtype={torch.SymInt: torch.int64, torch.SymBool: torch.bool}.get(type(x)))
    if isinstance(x, np.ndarray | np.generic):
        x = torch.tensor(x)
    if isinstance(x, torch.Tensor):
        tensors.append(x)
        return "result", len(tensors) - 1
    if isinstance(x, Iterator | set | frozenset) or inspect.isroutine(x):
        raise UnsupportedError(
            f"{dotted(keys)} is a {type(x).__name__}. Return tensors, or a structure that holds them."
        )
    if (parts := parts_of(x)) is None:
        return "constant", x if type(x) in PLAIN else None
    if not is_container(x) and not hasattr(x, "__dataclass_fields__"):
        return template_of(_pruned(x, ()), tensors, keys)
    templates = tuple(template_of(part, tensors, (*keys, key)) for key, part in parts.items())
    if not isinstance(x, tuple | list):
        return "dict", tuple(parts), templates
    if getattr(x, "__match_args__", None):
        return "namedtuple", (type(x).__name__, tuple(parts)), templates
    return "list" if isinstance(x, list) else "tuple", templates


def _pruned(x: Any, outer: tuple[int, ...]) -> Any:
    """An object as dicts and lists of its tensors alone. None if it holds no tensor."""
    if id(x) in outer or (parts := parts_of(x)) is None:
        return x if isinstance(x, torch.Tensor) else None
    parts = {key: _pruned(part, (*outer, id(x))) for key, part in parts.items()}
    if not (kept := {key: part for key, part in parts.items() if part is not None}):
        return None
    return list(parts.values()) if isinstance(x, tuple | list) and not hasattr(x, "__match_args__") else kept
