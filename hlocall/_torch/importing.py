"""The whole way of a PyTorch model.

    model --capture--> ExportedProgram --stop_gradients, decompose--> Graph --lower--> StableHLO --load--> Module

The weights are the graph's inputs all along, so they are copied once, at the end.
"""

import warnings
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array

from hlocall._errors import BindingError
from hlocall._module.bundle import Bundle
from hlocall._module.conditions import parse
from hlocall._module.interface import Interface
from hlocall._module.module import Module
from hlocall._module.type_rules import check_types, conform
from hlocall._torch.capture import capture
from hlocall._torch.checking import check_against_pytorch
from hlocall._torch.examples import Example
from hlocall._torch.lowering import lower
from hlocall._torch.sizes import size_conditions
from hlocall._torch.stop_gradients import mark_stopped_gradients


def import_model(model: Any, args: Any, kwargs: Mapping[str, Any] | None, dynamic_shapes: Any, check: bool) -> Any:
    if not isinstance(model, torch.nn.Module):
        raise BindingError(f"from_torch takes a torch.nn.Module, not a {type(model).__name__}.")
    example = Example(model, args, kwargs)
    state = {"params": dict(model.named_parameters()), "buffers": dict(model.named_buffers())}
    paths = [*((root, (name,)) for root, tensors in state.items() for name in tensors), *example.tensors]
    with torch.inference_mode(False), torch.enable_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # PyTorch's own use of what it has deprecated.
        program, outputs = capture(model, example, dynamic_shapes)
        mark_stopped_gradients(program.graph_module)
        conditions = tuple(map(parse, size_conditions(program, list(example.tensors))))
        source, updates = lower(program, model)
        interface = Interface(tuple(paths), example.positional, example.fixed, conditions, outputs, updates)
        module = Module(Bundle.imported(source, interface, has_own_kinks=True))
        params, buffers = _arrays(module, state)
        if check:
            check_against_pytorch(model, example, module, params, buffers)
    return module, params, buffers


def _arrays(module: Module, state: dict[str, dict[str, torch.Tensor]]) -> list[dict[str, Array]]:
    signature, indices = module._signature, iter(range(len(module.inputs)))
    if (
        any(x.dtype == torch.float64 for tensors in state.values() for x in tensors.values())
        and not jax.config.jax_enable_x64
    ):
        check_types(signature, [], [])  # It says how to turn 64 bits on.
    return [
        {name: jnp.array(conform(x.detach().cpu(), name, signature, next(indices))) for name, x in tensors.items()}
        for tensors in state.values()
    ]
