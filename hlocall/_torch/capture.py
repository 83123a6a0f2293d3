"""Runs `torch.export`, keeping or refusing the gradient rules that it would drop."""

import contextlib
import traceback
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from hlocall._errors import HloCallError, UnsupportedError
from hlocall._module.interface import Template
from hlocall._torch import custom_functions
from hlocall._torch.blame import explain, line_of
from hlocall._torch.examples import Example, template_of

_NO_HOOKS = "A hook cannot be carried over to JAX. Remove it, or write it as a torch.autograd.Function."


def capture(
    model: torch.nn.Module, example: Example, dynamic_shapes: Any
) -> tuple[torch.export.ExportedProgram, Template]:
    """The program, whose outputs are a flat list of tensors, and the structure that the model gave them."""
    _refuse_hooks(model)
    templates = []

    def flatten(module: Any, args: Any, outputs: Any) -> list[torch.Tensor]:
        templates.append(template_of(outputs, tensors := list[torch.Tensor]()))
        return tensors

    # Export would take one tensor that is given twice for one input, and would assume the example's strides.
    copies = [x.detach().clone(memory_format=torch.contiguous_format) for x in example.tensors.values()]
    try:
        with model.register_forward_hook(flatten), _keeping_gradient_rules():
            program = torch.export.export(
                model, *example.with_tensors(copies), dynamic_shapes=dynamic_shapes, strict=False
            )
    except (HloCallError, TimeoutError):
        raise
    except Exception as error:
        raise UnsupportedError(f"torch.export cannot trace {type(model).__name__}. {explain(error)}") from error
    return program, templates[-1]


def _current_line() -> str:
    return line_of("".join(traceback.format_stack()))


def _refuse_hooks(model: torch.nn.Module) -> None:
    for name, part in (*model.named_modules(), *model.named_parameters()):
        if getattr(part, "_backward_hooks", None) or getattr(part, "_backward_pre_hooks", None):
            raise UnsupportedError(f"{name or 'The model'} has a backward hook. {_NO_HOOKS}")


@contextlib.contextmanager
def _keeping_gradient_rules() -> Iterator[None]:
    def register_hook(tensor: torch.Tensor, hook: Any) -> None:
        raise UnsupportedError(f"The model calls register_hook. {_NO_HOOKS}{_current_line()}")

    # Export records `no_grad`, but not `inference_mode`.
    def enter(mode: Any) -> None:
        mode.was_enabled = torch.is_grad_enabled()
        torch.set_grad_enabled(mode.was_enabled and not mode.mode)

    def leave(mode: Any, *error: Any) -> None:
        torch.set_grad_enabled(mode.was_enabled)

    with (
        # `Function.apply` ends in this one, even where the model took a reference to it earlier.
        mock.patch.object(torch.autograd.function._SingleLevelFunction, "apply", classmethod(custom_functions.apply)),
        mock.patch.object(torch.Tensor, "register_hook", register_hook),
        mock.patch.multiple(torch.inference_mode, __enter__=enter, __exit__=leave),
        _DataAsDetach(),
    ):
        yield


class _DataAsDetach(torch.overrides.TorchFunctionMode):
    """Export loses track of a tensor's `data`, whether that is read or set."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__self__", None) is not torch.Tensor.data or get_proxy_mode() is None:
            return function(*args, **kwargs or {})
        if function.__name__ == "__get__":
            return args[0].detach()
        # Writing to the tensor in its place would also change its views, which keep the old memory.
        raise UnsupportedError(f"The model sets a tensor's data. Write to it with `x.data.copy_(y)`.{_current_line()}")
