"""Writes the custom calls `@hlocall.*`, which stand for what StableHLO's own ops cannot say.

Their rules are in `_ops/markers.py`. They run when the module is called, so they see static shapes.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hlocall._torch.aten.registry import Out

_STABLEHLO_NAMES = {"exp": "exponential", "expm1": "exponential_minus_one", "log1p": "log_plus_one"}
_STABLEHLO_NAMES |= {"sin": "sine", "cos": "cosine"}


def marker(name: str, *operands: Array, like: Any = None, **config: Any) -> Any:
    """The call `@hlocall.name`. Its results are like the first operand, or like `like`, which may be a list."""
    types = jax.tree.map(lambda x: Out(x.shape, x.dtype), operands[0] if like is None else like)
    config = {key: np.array(x, np.int64) if isinstance(x, list | tuple) else x for key, x in config.items()}
    return jax.ffi.ffi_call(f"hlocall.{name}", types)(*operands, **config)


def stop_gradient(x: Array) -> Array:
    """`lax.stop_gradient` would leave no trace in the module."""
    return marker("stop_gradient", x) if jnp.issubdtype(x.dtype, jnp.inexact) else x


def with_gradient_of(value: Array, other: Array) -> Array:
    """`value`, with the derivatives of `other`, which has the same shape and type."""
    return marker("with_gradient_of", value, other) if jnp.issubdtype(value.dtype, jnp.inexact) else value


def special_function(name: str, *operands: Array) -> Array:
    """An elementwise op of CHLO's, which `jax.export` would expand into polynomials with approximate slopes."""
    return marker("function", *operands, op=name)


def elementary(name: str, x: Array) -> Array:
    """The function `lax.name`. `jax.export` would expand a complex one into branches with wrong slopes at ties."""
    if x.dtype.kind != "c":
        return getattr(lax, name)(x)
    return marker("function", x, op=_STABLEHLO_NAMES.get(name, name))
