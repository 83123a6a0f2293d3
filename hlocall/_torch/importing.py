"""The whole way of a PyTorch model.

    model --capture--> ExportedProgram --decompose--> Graph --evaluate in JAX--> StableHLO --load--> Module

The weights are the graph's inputs all along, so they are copied once, at the end.
"""

import functools
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import torch

from hlocall._errors import BindingError, UnsupportedError
from hlocall._module.bundle import Bundle
from hlocall._module.interface import Interface
from hlocall._module.module import Module
from hlocall._module.type_rules import check_types, conform
from hlocall._torch import aten, markers
from hlocall._torch.capture import capture
from hlocall._torch.checking import check_against_pytorch
from hlocall._torch.dynamic_shapes import dynamic_axes
from hlocall._torch.examples import Example
from hlocall._torch.lowering import lower
from hlocall._torch.unit_sizes import relaxed_questions


def import_model(model: Any, args: Any, kwargs: Mapping[str, Any] | None, dynamic_shapes: Any, check: bool) -> Any:
    with torch.inference_mode(False), torch.enable_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # PyTorch's own use of what it has deprecated.
        example = Example(model, args, kwargs)
        if check and any(x.is_meta for x in example.tensors.values()):
            raise BindingError("A tensor on the meta device has no values to check with. Pass check=False.")
        _check_release()
        captured = capture(example, axes := dynamic_axes(example, dynamic_shapes))
        source, conditions, updates = lower(captured, example, relaxed_questions(captured, example, axes))
        paths = tuple((root, tuple(keys)) for root, *keys in example.tensors)
        interface = Interface(paths, example.positional, example.fixed, conditions, captured.outputs, updates)
        module = Module(Bundle.imported(source, interface, has_own_kinks=True))
        params, buffers = _arrays(module, example)
        if check:
            has_subgraphs = any(captured.program.graph_module.children())
            check_against_pytorch(example, module, [*params.values(), *buffers.values()], has_subgraphs)
    return module, params, buffers


@functools.cache
def _check_release() -> None:
    """Capture relies on how autograd behaves under `torch.export`, which a release may change without an error."""

    class Reversal(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.sin())
        backward = staticmethod(lambda context, cotangent: -cotangent)

    def probe(x: torch.Tensor) -> torch.Tensor:
        with torch.no_grad():
            y = x.cos()
        return Reversal.apply(x) + y

    nodes = capture(Example(probe, (torch.ones(2, device="cpu"),), None), [{}]).program.graph.nodes
    kept = {
        node.target
        for node in nodes
        if node.users and node.meta.get("no_grad") == (node.target is not markers.backward)
    }
    if not kept >= {markers.backward, torch.ops.aten.cos.default}:
        raise UnsupportedError(
            f"PyTorch {torch.__version__} traces gradient rules in a way that this hlocall does not know, and they "
            "would be lost. Upgrade hlocall, or install an earlier PyTorch."
        )


def _arrays(module: Module, example: Example) -> tuple[dict[str, Any], dict[str, Any]]:
    signature, tensors = module._signature, example.weights.tensors
    if any(x.dtype in (torch.float64, torch.complex128) for x in tensors.values()) and not jax.config.jax_enable_x64:
        check_types(signature, [], [])  # It says how to turn 64 bits on.
    state: dict[str, dict[str, Any]] = {"params": {}, "buffers": {}}
    for i, ((root, name), x) in enumerate(tensors.items()):
        if x.is_meta:
            state[root][name] = jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(aten.numpy_type(x.dtype)))
        else:
            state[root][name] = jnp.asarray(conform(aten.as_numpy(x), name, signature, i))
    return state["params"], state["buffers"]
