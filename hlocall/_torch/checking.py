"""Holds an imported model's values and gradients against PyTorch's, on the example."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

from hlocall._errors import UnsupportedError
from hlocall._module.module import Module
from hlocall._module.signature import dotted
from hlocall._module.type_rules import as_numpy, conform
from hlocall._torch.blame import explain
from hlocall._torch.draws import FixedDraws, fixed_numbers
from hlocall._torch.examples import Example, template_of

_TOLERANCES = {2: 3e-2, 4: 1e-3, 8: 1e-6}  # Of an array's norm, by the size of the narrowest float.
_NOISE = 10  # Beyond that, this many times the change that rounding the weights makes in PyTorch is allowed,
_MOST_NOISE = 0.2  # but no more than this part of the norm, as a model that draws from NumPy would be all noise.


def check_against_pytorch(
    model: torch.nn.Module, example: Example, module: Module, params: dict[str, Array], buffers: dict[str, Array]
) -> None:
    try:
        run = functools.partial(_in_pytorch, model, example, True)
        want, cotangents = run(False)
    except RuntimeError:  # Some of PyTorch's ops have no derivative in an operand, such as a loss in its weights.
        run = functools.partial(_in_pytorch, model, example, False)
        try:
            want, cotangents = run(False)
        except RuntimeError as error:
            raise UnsupportedError(
                f"PyTorch cannot differentiate the model, so check=True fails. {explain(error)}"
            ) from error
    got = _in_jax(example, module, params, buffers, cotangents)
    tensors = [*model.parameters(), *example.tensors.values(), *cotangents.values()]
    tolerance = _TOLERANCES[min((x.element_size() for x in tensors if x.is_floating_point()), default=4)]
    nudged = functools.cache(lambda: run(True)[0])
    sizes = {name: _distance(np.zeros(()), x, "gradient") for name, x in want.items()}
    largest = max((size for name, size in sizes.items() if "gradient" in name), default=0)
    for name, size in sizes.items():
        # A gradient that is zero but for rounding is judged on the scale of the others.
        distance, scale = _distance(got[name], want[name], name), largest if "gradient" in name else size
        excess = distance - tolerance * (size + 1e-4 * scale)
        if excess > 0 and excess > min(_NOISE * _distance(nudged()[name], want[name], name), _MOST_NOISE * scale):
            raise UnsupportedError(
                f"The imported model differs from PyTorch on the example, first in {name}: by {distance:.3g}, where "
                f"PyTorch's has the norm {size:.3g}. The model may use a gradient rule or an op that is not carried "
                "over. Please report it. Pass check=False to take the module as it is."
            )


def _distance(got: np.ndarray, want: np.ndarray, name: str) -> float:
    """A gradient is not judged where PyTorch's is not finite."""
    got, want = (
        np.asarray(x, np.result_type(float, np.complex64 if np.iscomplexobj(x) else float)) for x in (got, want)
    )
    with np.errstate(all="ignore"):
        is_same = (got == want) | (np.isnan(got) & np.isnan(want)) | (~np.isfinite(want) & ("gradient" in name))
        return float(np.nan_to_num(np.linalg.norm(np.where(is_same, 0, got - want)), nan=np.inf, posinf=np.inf))


def _in_pytorch(
    model: torch.nn.Module, example: Example, moves_inputs: bool, nudges: bool
) -> tuple[dict[str, Any], dict[int, Any]]:
    """The outputs, buffers and gradients, by what an error calls them, and the outputs' cotangents."""
    generator = torch.Generator().manual_seed(0)

    def leaf(x: torch.Tensor, moves: bool = True) -> torch.Tensor:
        if not x.is_floating_point():
            return x.detach()
        if nudges:
            x = x * (1 + torch.finfo(x.dtype).eps * torch.randint(-2, 3, x.shape, generator=generator).to(x))
        return x.detach().requires_grad_(moves)

    params = {name: leaf(x) for name, x in model.named_parameters()}
    buffers = {name: x.detach().clone() for name, x in model.named_buffers()}
    inputs = {dotted((root, *keys)): leaf(x, moves_inputs) for (root, keys), x in example.tensors.items()}
    with FixedDraws():
        args, kwargs = example.with_tensors([x.clone() for x in inputs.values()])
        state = params | buffers  # It gets any buffer that the model replaces.
        template_of(torch.func.functional_call(model, state, args, kwargs), outputs := list[torch.Tensor]())
        generator.manual_seed(1)
        cotangents = {
            i: torch.randn(y.shape, generator=generator).to(y) for i, y in enumerate(outputs) if y.is_floating_point()
        }
        moving = {f"the gradient of {name}": x for name, x in params.items() if x.requires_grad}
        moving |= {f"the gradient of the input {name}": x for name, x in inputs.items() if x.requires_grad}
        if (reached := [i for i in cotangents if outputs[i].requires_grad]) and moving:
            torch.autograd.backward([outputs[i] for i in reached], [cotangents[i] for i in reached])
    found = {f"output {i}": y for i, y in enumerate(outputs)} | {f"the buffer {name}": state[name] for name in buffers}
    found |= {name: torch.zeros_like(x) if x.grad is None else x.grad.to_dense().clone() for name, x in moving.items()}
    return {name: as_numpy(x.cpu(), name) for name, x in found.items()}, cotangents


def _in_jax(example: Example, module: Module, params: Any, buffers: Any, cotangents: dict[int, Any]) -> dict[str, Any]:
    """The same. The module is called through its flat list of parameters, and draws the same numbers."""
    draws = {f"hlocall.{name}": functools.partial(_fixed, name) for name in ("uniform", "normal")}
    flat, signature = (
        module._with(program=dataclasses.replace(module._bundle.program, lowerings=draws)),
        module._signature,
    )
    inputs = {
        dotted((root, *keys)): conform(x.cpu(), root, signature, i)
        for i, ((root, keys), x) in enumerate(example.tensors.items(), len(params) + len(buffers))
    }
    arrays = [*params.values(), *buffers.values(), *inputs.values()]
    names = [*params, *[None] * len(buffers), *(f"the input {name}" for name in inputs)]
    moving = {i: x for i, x in enumerate(arrays) if names[i] and jnp.issubdtype(x.dtype, jnp.floating)}

    def run(moving: dict[int, Array], arrays: list[Any], cotangents: dict[int, Array]) -> Any:
        results = flat._results(tuple(moving.get(i, x) for i, x in enumerate(arrays)), {}, None)
        return sum(((results[i] * x).sum(dtype=float) for i, x in cotangents.items()), jnp.zeros(())), results

    with jax.default_matmul_precision("highest"), jax.numpy_dtype_promotion("standard"):
        weights = {i: as_numpy(x.cpu(), "a cotangent") for i, x in cotangents.items()}
        gradients, results = jax.jit(jax.grad(run, has_aux=True))(moving, arrays, weights)
    assert module._bundle.interface
    changed = module._bundle.interface.returned(results, buffers)[1]
    found = {f"output {i}": y for i, y in enumerate(results)} | {f"the buffer {name}": x for name, x in changed.items()}
    return found | {f"the gradient of {names[i]}": x for i, x in gradients.items()}


def _fixed(distribution: str, like: Array) -> Array:
    return jnp.asarray(fixed_numbers(distribution, like.shape), like.dtype)
