"""The arguments that a model is traced on, and the structure of what it returns."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils import _pytree as pytree

from hlocall._errors import BindingError
from hlocall._module.interface import Template
from hlocall._module.signature import dotted

_PLAIN = (bool, int, float, complex, str, type(None))


class Example:
    def __init__(self, model: torch.nn.Module, args: Any, kwargs: Mapping[str, Any] | None) -> None:
        args, kwargs = (args,) if isinstance(args, torch.Tensor) else args, dict(kwargs or {})
        if not isinstance(args, tuple | list):
            raise BindingError(f"args must be a tuple of the model's arguments, not a {type(args).__name__}.")
        signature = inspect.signature(model.forward)
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise BindingError(f"The example does not fit {type(model).__name__}.forward: {error}.") from None
        kinds = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
        names = [name for name, parameter in signature.parameters.items() if parameter.kind in kinds]
        self.positional = (*names, *(f"args_{i}" for i in range(len(args) - len(names))))
        # The module's own arguments have these names.
        self.positional = tuple(name + "_" * (name in ("params", "buffers", "rng")) for name in self.positional)
        if taken := {"params", "buffers", "rng"}.intersection(kwargs):
            raise BindingError(f"The module has its own argument {taken.pop()}. Give the model's by position.")
        self.args, self.kwargs = tuple(args), kwargs
        leaves = pytree.tree_flatten_with_path(dict(zip(self.positional, args, strict=False)) | kwargs)[0]
        named = {(path[0].key, tuple(map(_key, path[1:]))): x for path, x in leaves}
        self.tensors = {path: x for path, x in named.items() if isinstance(x, torch.Tensor)}
        others = {dotted((root, *keys)): x for (root, keys), x in named.items() if not isinstance(x, torch.Tensor)}
        for name, x in others.items():
            if not isinstance(x, _PLAIN):
                raise BindingError(
                    f"The example's {name} is a {type(x).__name__}. Give a tensor, a number or a string."
                )
        self.fixed = tuple((name, x) for name, x in others.items() if x is not None)

    def with_tensors(self, tensors: list[torch.Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        rest = iter(tensors)
        return pytree.tree_map_only(torch.Tensor, lambda _: next(rest), (self.args, self.kwargs))


def _key(entry: Any) -> str | int:
    return next(getattr(entry, field) for field in ("key", "idx", "name") if hasattr(entry, field))


def template_of(outputs: Any, tensors: list[torch.Tensor]) -> Template:
    """The structure of a model's outputs. Their tensors are added to the list. Any other object becomes None."""
    if isinstance(outputs, torch.SymInt):
        outputs = torch.scalar_tensor(outputs, dtype=torch.int64)
    if isinstance(outputs, torch.Tensor):
        tensors.append(outputs)
        return "result", len(tensors) - 1
    if dataclasses.is_dataclass(outputs) and not isinstance(outputs, Mapping):
        outputs = {field.name: getattr(outputs, field.name) for field in dataclasses.fields(outputs)}
    if isinstance(outputs, Mapping):
        return "dict", tuple(outputs), tuple(template_of(x, tensors) for x in outputs.values())
    if not isinstance(outputs, tuple | list):
        return "constant", outputs if type(outputs) in _PLAIN else None
    parts = tuple(template_of(x, tensors) for x in outputs)
    if fields := getattr(outputs, "__match_args__", None):  # PyTorch's own named tuples have no `_fields`.
        return "namedtuple", (type(outputs).__name__, tuple(fields)), parts
    return "list" if isinstance(outputs, list) else "tuple", parts
