"""Activation functions. Where hlocall has an idiom for one, the rule spells that idiom."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hlocall._torch.aten.arrays import axes_of, elementwise, elementwise_rules, narrow, operands, total, where
from hlocall._torch.aten.dtypes import convert, widened
from hlocall._torch.aten.markers import elementary, special_function
from hlocall._torch.aten.registry import Out, rule


@rule("relu")
def relu(out: Out, x: Array) -> Array:
    """The idiom for `max(x, 0)` has the slope 0 at zero."""
    return lax.max(x, convert(0, x.dtype))


@elementwise("gelu")
def gelu(x: Array, *, approximate: str) -> Array:
    if approximate == "tanh":
        return 0.5 * x * (1 + lax.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return 0.5 * x * (1 + special_function("erf", x * math.sqrt(0.5)))


@elementwise("elu")
def elu(x: Array, alpha: Array, scale: Array, input_scale: Array) -> Array:
    return where(x > 0, x * scale, lax.expm1(where(x > 0, 0, x) * input_scale) * (alpha * scale))


@elementwise("softplus")
def softplus(x: Array, beta: Array, threshold: Array) -> Array:
    return where(x * beta > threshold, x, jnp.logaddexp(x * beta, 0) / beta)


@elementwise("hardsigmoid")
def hardsigmoid(x: Array) -> Array:
    return where(x <= -3, 0, where(x >= 3, 1, (x + 3) / 6))


elementwise_rules(
    {
        "silu": lambda x: x * elementary("logistic", x),
        "mish": lambda x: x * lax.tanh(jnp.logaddexp(x, 0)),
        "celu": lambda x, alpha: elu(x, alpha, jnp.ones_like(x), 1 / alpha),
        "leaky_relu _prelu_kernel": lambda x, slope: where(x > 0, x, x * slope),
        "hardswish": lambda x: x * hardsigmoid(x),
        "softshrink": lambda x, bound: where(jnp.abs(x) <= bound, 0, where(x > 0, x - bound, x + bound)),
    }
)


@rule("threshold")
def threshold(out: Out, x: Array, bound: Any, value: Any) -> Array:
    return where(widened(x) <= convert(bound, widened(x).dtype), value, x)


@rule("hardshrink")
def hardshrink(out: Out, x: Array, bound: Any) -> Array:
    return where(jnp.abs(x) <= convert(bound, x.dtype), 0, x)


@rule("log_sigmoid_forward")
def log_sigmoid(out: list[Out], x: Array) -> Any:
    return -jnp.logaddexp(-widened(x), 0), lambda: jnp.zeros(out[1].shape)  # Only the backward takes the buffer.


@rule("glu")
def glu(out: Out, x: Array, dim: int) -> Array:
    half = out.shape[dim]
    value, gate = operands(out, narrow(x, dim, 0, half), narrow(x, dim, half, half))
    return value * lax.logistic(gate)


def _shifted(out: Out, x: Array, dim: int) -> tuple[Array, tuple[int, ...]]:
    x, axes = widened(convert(x, out.dtype)), axes_of(x, dim)
    return x - jnp.max(x, axes, keepdims=True, initial=-np.inf), axes


@rule("_softmax softmax.int")
def softmax(out: Out, x: Array, dim: int, half_to_float: bool = False) -> Array:
    x, axes = _shifted(out, x, dim)
    return (weights := lax.exp(x)) / total(weights, axes, True)


@rule("_log_softmax log_softmax.int")
def log_softmax(out: Out, x: Array, dim: int, half_to_float: bool = False) -> Array:
    x, axes = _shifted(out, x, dim)
    return x - lax.log(total(lax.exp(x), axes, True))


@rule("_safe_softmax")
def safe_softmax(out: Out, x: Array, dim: int) -> Array:
    """A row that is masked whole gives zeros, and gets no gradient."""
    is_empty = jnp.max(x, axes_of(x, dim), keepdims=True, initial=-np.inf) == -np.inf
    return where(is_empty, 0, softmax(out, where(is_empty, 0, x), dim))
