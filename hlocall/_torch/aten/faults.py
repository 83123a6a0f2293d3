"""Makes a result NaN where PyTorch would raise an error on the data, as raising one would slow every call.

An integer cannot be NaN. A rule that gives integers reports its condition instead, and the evaluator spoils the first
floats that are computed from those integers. Only an invalid integer that leaves the model raises an error.
"""

import contextlib
import contextvars
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jax import Array

from hlocall._torch.aten.arrays import broadcast, where
from hlocall._torch.aten.dtypes import convert, is_inexact

_conditions: contextvars.ContextVar[list[Array]] = contextvars.ContextVar("conditions")


def nan_unless(is_valid: Array, x: Array) -> Array:
    """A product, so that the gradient is NaN too."""
    if is_inexact(x):
        return x * broadcast(where(is_valid, convert(1, x.dtype), np.nan), x.shape)
    _conditions.get().append(jnp.all(is_valid))
    return x


@contextlib.contextmanager
def collecting_conditions() -> Iterator[list[Array]]:
    """The conditions that rules report meanwhile, each a boolean scalar."""
    token = _conditions.set(conditions := list[Array]())
    try:
        yield conditions
    finally:
        _conditions.reset(token)
