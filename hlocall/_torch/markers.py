"""PyTorch ops that carry a gradient rule through `torch.export`, and come out as custom calls `@hlocall.*`."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array

from hlocall._torch import aten

_library = torch.library.Library("hlocall", "DEF")


def _define(schema: str, fake: Callable[..., Any], rule: Callable[..., Any]) -> Any:
    name = _library.define(schema, tags=[torch.Tag.nondeterministic_seeded])  # So PyTorch never runs it on constants.
    torch.library.register_fake(f"hlocall::{name}", fake, lib=_library)
    aten.rule(f"hlocall::{name}")(rule)
    return getattr(torch.ops.hlocall, name).default


def _like_first(x: torch.Tensor, *others: Any) -> torch.Tensor:
    return torch.empty_like(x)


def _vjp(out: Any, inputs: list[Array], outputs: list[Array], cotangents: list[Array]) -> list[Array]:
    """PyTorch's complex gradients and cotangents are the conjugates of JAX's."""
    pairs = [x for y, cotangent in zip(outputs, cotangents, strict=True) for x in (y, jnp.conj(cotangent))]
    return list(map(jnp.conj, aten.marker("vjp", *inputs, *pairs, like=list(out), inputs=len(inputs))))


def _backward(out: Any, value: Array, cotangent: Array, inputs: list[Array], gradients: list[Array], name: str) -> Any:
    pairs = [part for x, gradient in zip(inputs, gradients, strict=True) for part in (x, jnp.conj(gradient))]
    return aten.marker("backward", value, cotangent, *pairs, function=name)


stop_gradient = _define("stop_gradient(Tensor x) -> Tensor", _like_first, lambda out, x: aten.stop_gradient(x))
with_gradient_of = _define(
    "with_gradient_of(Tensor value, Tensor other) -> Tensor",
    _like_first,
    lambda out, value, other: aten.with_gradient_of(value, other),
)

# `_pullbacks/custom_backward.py` gives these two their meaning.
cotangent = _define("cotangent(Tensor like) -> Tensor", _like_first, lambda out, like: aten.marker("cotangent", like))
backward = _define(
    "backward(Tensor value, Tensor cotangent, Tensor[] inputs, Tensor[] gradients, str name) -> Tensor",
    _like_first,
    _backward,
)

# And `_pullbacks/inner_gradient.py` these two.
perturbation = _define(
    "perturbation(Tensor like, int number) -> Tensor",
    _like_first,
    lambda out, like, number: aten.marker("perturbation", like, number=number),
)
vjp = _define(
    "vjp(Tensor[] inputs, Tensor[] outputs, Tensor[] cotangents) -> Tensor[]",
    lambda inputs, *others: list(map(torch.empty_like, inputs)),
    _vjp,
)
