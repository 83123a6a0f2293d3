"""PyTorch's element types, and how it promotes and converts them."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes

BOOL, INT32, FLOAT32 = np.dtype(bool), np.dtype(np.int32), np.dtype(np.float32)


def numpy_type(dtype: torch.dtype) -> np.dtype:
    name = str(dtype).removeprefix("torch.")
    if not hasattr(jnp, name):
        raise NotImplementedError(f"JAX has no type like {dtype}")
    return np.dtype(getattr(jnp, name))


def is_floating(x: Any) -> bool:
    """Whether an array, or the description of one, is of a real floating type."""
    return jnp.issubdtype(x.dtype, jnp.floating)


def is_complex(x: Any) -> bool:
    return x.dtype.kind == "c"


def is_inexact(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def working_type(dtype: Any) -> np.dtype:
    """PyTorch computes and sums in float32 for all narrower floats."""
    return FLOAT32 if jnp.issubdtype(dtype, jnp.floating) and np.dtype(dtype).itemsize < 4 else np.dtype(dtype)


def widened(x: Array) -> Array:
    return convert(x, working_type(x.dtype))


def convert(x: Any, dtype: Any) -> Array:
    """An array, a number or a symbolic size, as an array of this type."""
    dtype = np.dtype(dtype)
    if isinstance(x, bool | int | float | complex):
        with np.errstate(all="ignore"):
            return jnp.asarray(np.asarray(x).astype(dtype))
    x = x if isinstance(x, jax.Array) else jnp.asarray(x)
    if x.dtype == dtype:
        return x
    if dtype == BOOL:
        return x != 0
    if is_complex(x) and dtype.kind != "c":
        x = lax.real(x)
    if is_floating(x) and dtype.kind in "iu" and dtype.itemsize < 4:
        x = lax.convert_element_type(x, INT32)  # PyTorch wraps around, where XLA would saturate.
    return lax.convert_element_type(x, dtype)


def common_type(*operands: Any) -> np.dtype:
    """The type in which PyTorch compares these arrays and numbers."""
    kinds: list[Any] = [(x.dtype.name, x.ndim > 0) if isinstance(x, jax.Array) else type(x) for x in operands]
    return _promoted(*kinds)


@functools.cache
def _promoted(*kinds: Any) -> np.dtype:
    def example(kind: Any) -> Any:
        if isinstance(kind, tuple):
            return torch.empty([1] * kind[1], dtype=getattr(torch, kind[0]), device="meta")
        return kind(1) if kind in (bool, float, complex) else 1

    kind = ELEMENTWISE_TYPE_PROMOTION_KIND.NO_OPMATH
    return numpy_type(elementwise_dtypes(*map(example, kinds), type_promotion_kind=kind)[1])


def lowest(dtype: np.dtype) -> Any:
    return False if dtype == BOOL else np.iinfo(dtype).min if dtype.kind in "iu" else -np.inf


def highest(dtype: np.dtype) -> Any:
    return True if dtype == BOOL else np.iinfo(dtype).max if dtype.kind in "iu" else np.inf
