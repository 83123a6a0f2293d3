"""What is imported: a function, the model whose weights it uses, and the arguments that it is traced on."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from hlocall._errors import BindingError, UnsupportedError
from hlocall._module.interface import PLAIN, example_arguments, positional_names
from hlocall._module.signature import dotted
from hlocall._torch import sliding_caches
from hlocall._torch.structures import Keys, is_container, leaves_of, parts_of, rebuilt, tensors_of
from hlocall._torch.weights import Weights, check_tensor

_ANY_ARGUMENTS = inspect.signature(lambda *args, **kwargs: None)


class Example:
    def __init__(self, function: Any, args: Any, kwargs: Mapping[str, Any] | None) -> None:
        self.function = function.module() if isinstance(function, torch.export.ExportedProgram) else function
        self.model = _model_of(self.function)
        self.name = getattr(self.function, "__qualname__", type(self.function).__name__)
        self.args, self.kwargs = example_arguments(args, kwargs)
        self.signature = _signature_of(self.function)
        try:
            self.signature.bind(*self.args, **self.kwargs)
        except TypeError as error:
            raise BindingError(f"The example does not fit {self.name}: {error}.") from None
        kinds = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
        names = [name for name, parameter in self.signature.parameters.items() if parameter.kind in kinds]
        self.positional = positional_names(names, len(self.args))
        self.named = dict(zip(self.positional, self.args, strict=False)) | self.kwargs
        _check_leaves(self.named, ())
        self.named = self.arguments(list(tensors_of(self.named).values()))
        sliding_caches.count_in_tensors(self.named, keeps_empty=True)
        self.inputs = tensors_of(self.named)
        for keys, x in self.inputs.items():
            check_tensor(x, dotted(keys))
        self.fixed = tuple(
            (dotted(keys), x) for keys, x in leaves_of(self.named) if isinstance(x, PLAIN) and x is not None
        )
        self.weights = Weights(self.model)

    @property
    def tensors(self) -> dict[Keys, torch.Tensor]:
        """The module's parameters, by their paths."""
        return self.weights.tensors | self.inputs

    def arguments(self, inputs: Sequence[torch.Tensor]) -> dict[str, Any]:
        """A copy of the example's arguments, by name, that holds these tensors."""
        return rebuilt(self.named, iter(inputs).__next__)

    def call(self, arguments: dict[str, Any]) -> Any:
        values = list(arguments.values())
        kwargs = dict(zip(self.kwargs, values[len(self.args) :], strict=True))
        sliding_caches.count_in_tensors(outputs := self.function(*values[: len(self.args)], **kwargs))
        return outputs


def _model_of(function: Any) -> torch.nn.Module:
    """The module itself, the owner of a method, or an empty module for a plain function."""
    if not callable(function) or isinstance(function, type):
        raise BindingError(
            f"from_torch takes a torch.nn.Module, a method or a function, not a {type(function).__name__}."
        )
    while isinstance(function, functools.partial):
        function = function.func
    model = getattr(function, "__self__", function)
    parts = model.named_modules() if isinstance(model, torch.nn.Module) else [("", function)]
    for name, part in parts:
        if isinstance(part, torch.jit.ScriptModule | torch.jit.ScriptFunction | torch.ScriptMethod):
            raise UnsupportedError(
                f"{name or 'The model'} is TorchScript, which cannot be imported. Use the Python module from which it "
                "was made, with the same weights: model.load_state_dict(scripted.state_dict())."
            )
    return model if isinstance(model, torch.nn.Module) else torch.nn.Module()


def _signature_of(function: Any) -> inspect.Signature:
    try:
        return inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)
    except ValueError:  # One of PyTorch's built-in functions.
        return _ANY_ARGUMENTS


def _check_leaves(x: Any, keys: Keys) -> None:
    if isinstance(x, torch.nn.utils.rnn.PackedSequence):
        raise UnsupportedError(
            f"{dotted(keys)} is a packed sequence, whose sizes depend on data. Give the padded batch and the lengths."
        )
    if hasattr(x, "__array__") and not isinstance(x, (torch.Tensor, *PLAIN)):
        raise BindingError(
            f"The example's {dotted(keys)} is a {type(x).__name__}. Give a tensor, a number or a string."
        )
    for key, part in (parts_of(x) or {}).items() if is_container(x) else ():
        _check_leaves(part, (*keys, key))
