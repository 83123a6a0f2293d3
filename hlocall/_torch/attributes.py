"""All that a model holds in Python: attributes, and the lists, dicts, objects and variables that those lead to.

A snapshot shows what a call changed there, which no graph records, and puts it back.
"""

import collections
import functools
import inspect
import pickle
import random
import sys
import sysconfig
from collections.abc import Iterator
from types import CellType
from typing import Any, NamedTuple

import numpy as np
import torch

from hlocall._module.interface import PLAIN
from hlocall._module.trees import attributes_of
from hlocall._torch.blame import HLOCALL, TORCH
from hlocall._torch.structures import tensors_of

_LARGEST_ARRAY = 2**16  # A NumPy array with more elements is taken for data, and is not watched.
_MUTABLE = dict, list, set, collections.deque, CellType, random.Random, np.random.Generator, np.random.RandomState
_LIBRARIES = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")), TORCH, HLOCALL)
_HIDDEN_NAMES = ("_modules", "_parameters", "_buffers")  # PyTorch's dotted names leave these out.


class Place(NamedTuple):
    holder: Any
    key: Any
    name: str
    tensor: torch.Tensor


class _Global:
    """A global variable, which is read and written as a closure's cell is."""

    def __init__(self, namespace: dict[str, Any], name: str) -> None:
        self._namespace, self._name = namespace, name

    @property
    def cell_contents(self) -> Any:
        return self._namespace.get(self._name)

    @cell_contents.setter
    def cell_contents(self, value: Any) -> None:
        self._namespace[self._name] = value


_VARIABLE = CellType | _Global


class Snapshot:
    def __init__(self, *roots: Any) -> None:
        self._holders = [(name, holder, _content(holder)) for name, holder in _holders(roots)]
        cells = (content.get("") for _, holder, content in self._holders if isinstance(holder, _VARIABLE))
        self._in_closures = set(map(id, cells))

    def items(self) -> Iterator[tuple[str, Any]]:
        """Each value with its dotted name, but for those in a log."""
        logs = tuple(f"{name}." for name, holder, _ in self._holders if self._is_log(holder))
        holders = ((name, content) for name, _, content in self._holders if not f"{name}.".startswith(logs))
        return ((_joined(name, key), x) for name, content in holders for key, x in content.items())

    def changes(self) -> list[str]:
        """The names of what is now another value."""
        return [
            _joined(name, key) for name, holder, old in self._holders for key in _differences(old, _content(holder))
        ]

    def restore(self) -> None:
        for _, holder, old in self._holders:
            changed = _differences(old, _content(holder))
            if changed and not (self._is_log(holder) and changed[0] >= len(old)):
                _write(holder, old)

    def _is_log(self, holder: Any) -> bool:
        """A list in a closure or a global that holds no tensor is the caller's own, and what is added to it stays."""
        return id(holder) in self._in_closures and isinstance(holder, list) and not tensors_of(holder)

    def tensors(self) -> Iterator[Place]:
        """The tensors in dicts and lists, where others can be put in their places."""
        for name, holder, content in self._holders:
            for key, x in content.items() if isinstance(holder, dict | list) else ():
                if isinstance(x, torch.Tensor):
                    yield Place(holder, key, _joined(name, key), x)


def _holders(roots: tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
    """Everything mutable that can be reached, each with its shortest name."""
    queue, seen = collections.deque(("", root) for root in roots), {}
    while queue:
        name, x = queue.popleft()
        if isinstance(x, (torch.Tensor, *PLAIN)) or id(x) in seen:
            continue
        seen[id(x)] = x
        is_small_array = isinstance(x, np.ndarray) and x.size <= _LARGEST_ARRAY and not x.dtype.hasobject
        if is_small_array or isinstance(x, (_Global, *_MUTABLE)):
            yield name, x
        if isinstance(x, dict | list | tuple | collections.deque | _VARIABLE):
            queue.extend((_joined(name, key), part) for key, part in _content(x).items())
        elif inspect.isfunction(x):
            queue.extend(zip(x.__code__.co_freevars, x.__closure__ or (), strict=True))
            queue.extend((name, _Global(x.__globals__, name)) for name in _own_globals(x))
        elif isinstance(x, functools.partial):
            queue.extend((name, part) for part in (x.func, x.args, x.keywords))
        elif inspect.ismethod(x):
            queue.extend([(name, x.__self__), (name, x.__func__)])
        elif hasattr(x, "__dict__") and _holds_state(x):
            queue.appendleft((name, vars(x)))
            queue.extend([(name, type(x).forward)] if isinstance(x, torch.nn.Module) else [])


def _own_globals(function: Any) -> list[str]:
    """The globals that a function names, unless it is a library's, whose registries and caches are its own affair."""
    code = function.__code__
    if code.co_filename.startswith(_LIBRARIES):
        return []
    return [name for name in code.co_names if name in function.__globals__]


def _holds_state(x: Any) -> bool:
    """Graphs, loggers, threads and the like lead far from the model, and change by themselves."""
    package = type(x).__module__.partition(".")[0]
    if isinstance(x, torch.nn.Module) or type(x).__name__ == "SimpleNamespace":
        return True
    is_foreign = package in ("torch", "sympy", "jax", "hlocall") or package in sys.stdlib_module_names
    return not is_foreign and not isinstance(x, type) and (callable(x) or attributes_of(x) is not None)


def _content(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, dict):
        return dict(holder)
    if isinstance(holder, list | tuple | collections.deque):
        return dict(enumerate(holder))
    if isinstance(holder, set):
        return dict.fromkeys(holder)
    if isinstance(holder, _VARIABLE):
        return {} if holder == CellType() else {"": holder.cell_contents}
    if isinstance(holder, np.ndarray):
        return {"": holder.tobytes()}
    return {"": pickle.dumps(holder.bit_generator.state if hasattr(holder, "bit_generator") else holder.__getstate__())}


def _write(holder: Any, content: dict[Any, Any]) -> None:
    if isinstance(holder, dict | set):
        holder.clear()
        holder.update(content)
    elif isinstance(holder, list | collections.deque):
        holder.clear()
        holder.extend(content.values())
    elif isinstance(holder, _VARIABLE):
        holder.cell_contents = content.get("")
    elif isinstance(holder, np.ndarray):
        holder[...] = np.frombuffer(content[""], holder.dtype).reshape(holder.shape)
    elif hasattr(holder, "bit_generator"):
        holder.bit_generator.state = pickle.loads(content[""])
    else:
        holder.__setstate__(pickle.loads(content[""]))


def _differences(old: dict[Any, Any], new: dict[Any, Any]) -> list[Any]:
    def is_same(a: Any, b: Any) -> bool:
        return a is b or (type(a) is type(b) and isinstance(a, (bytes, *PLAIN)) and a == b)

    return [key for key in old | new if key not in old or key not in new or not is_same(old[key], new[key])]


def _joined(name: str, key: Any) -> str:
    return name if isinstance(key, str) and key in ("", *_HIDDEN_NAMES) else f"{name}.{key}".removeprefix(".")
