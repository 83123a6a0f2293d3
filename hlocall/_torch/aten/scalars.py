"""Python's arithmetic on numbers that come from a dynamic size or from `Tensor.item()`. They are arrays of rank 0."""

import math
import operator
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

from hlocall._torch.aten.dtypes import convert, working_type
from hlocall._torch.aten.markers import stop_gradient
from hlocall._torch.aten.registry import rule

_OPERATORS = "add sub mul truediv floordiv mod pow neg pos abs eq ne lt le gt ge and_ or_"
FUNCTIONS: dict[Any, Callable[..., Array]] = {
    **{getattr(operator, name): getattr(operator, name) for name in _OPERATORS.split()},
    math.floor: lambda x: jnp.floor(x).astype(np.int64),
    math.ceil: lambda x: jnp.ceil(x).astype(np.int64),
    math.trunc: lambda x: x.astype(np.int64),
    math.pow: jnp.float_power,
    round: lambda x: jnp.round(x).astype(np.int64),
    torch.sym_int: lambda x: x.astype(np.int64),
    torch.sym_float: lambda x: x.astype(np.float64),
    torch.sym_not: jnp.logical_not,
    torch.sym_max: jnp.maximum,
    torch.sym_min: jnp.minimum,
    torch.sym_ite: jnp.where,
    **{
        getattr(torch, f"_sym_{name}"): getattr(jnp, name)
        for name in "sqrt cos cosh sin sinh tan tanh asin acos atan log2".split()
    },
}


def apply(function: Any, *args: Any) -> Array:
    return FUNCTIONS[function](*(x if isinstance(x, int | float) else jnp.asarray(x) for x in args))


@rule("_local_scalar_dense item")
def item(out: None, x: Array) -> Array:
    """A Python number has no gradient. An integer has 64 bits, so that arithmetic on it does not wrap around."""
    return convert(stop_gradient(x.reshape(())), np.int64 if x.dtype.kind in "iu" else working_type(x.dtype))
