"""The type rules: what a leaf may be, and what it becomes."""

import collections
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hlocall._errors import BindingError, Hint, ShapeError
from hlocall._ir import DTYPE_NAMES, Type, is_wide, kind
from hlocall._jax.boundary import checked_integers
from hlocall._jax.utils import is_key
from hlocall._module.signature import Signature

# The kinds of parameter that each kind of Python scalar can stand for.
_SCALAR_FITS = {"b": "biufc", "i": "iufc", "u": "iufc", "f": "fc", "c": "c"}
_SCALAR_KINDS = {bool: "b", int: "i", float: "f", complex: "c"}


def conform(leaf: Any, where: str, signature: Signature, index: int) -> Any:
    """A leaf as an array that `jax.jit` takes without loss. This is done outside `jit`, where values can be seen."""
    type = signature.parameters[index].type
    if scalar := _SCALAR_KINDS.get(leaf.__class__):
        if type.kind not in _SCALAR_FITS[scalar] and not (type.kind == "b" and leaf in (0, 1)):
            given = f"{leaf.__class__.__name__} {leaf}"
            raise ShapeError(f"{where} is the {given}, but {signature.describe(index)} is {type}.")
        if type.kind in "iu":
            _check_range(leaf, leaf, where, signature, index)
        return np.asarray(leaf).astype(jax.dtypes.canonicalize_dtype(type.dtype))
    if type.kind == "b" and isinstance(leaf, np.ndarray | jax.Array) and leaf.dtype == jax.dtypes.float0:
        return np.zeros(leaf.shape, bool)  # JAX lowers the cotangent of an integer so.
    if isinstance(leaf, jax.Array) and is_key(leaf):
        return jax.random.key_data(leaf)
    if isinstance(leaf, jax.core.Tracer):
        if type.kind in "iu" and kind(leaf.dtype) in "iu" and not signature.parameters[index].is_ignored:
            return checked_integers(leaf, type.dtype, where, f"{signature.describe(index)}, {type}")
        return leaf
    if not isinstance(leaf, jax.Array):
        leaf = as_numpy(leaf, where)
    dtype = jax.dtypes.canonicalize_dtype(type.dtype)
    if type.kind in "iu" and kind(leaf.dtype) in "iu" and leaf.dtype != dtype:
        with jax.ensure_compile_time_eval():
            if leaf.size:
                _check_range(int(leaf.min()), int(leaf.max()), where, signature, index)
            return leaf.astype(dtype)
    return leaf


def check_key(rng: Any) -> None:
    is_raw = getattr(rng, "dtype", None) == np.uint32 and rng.ndim == 1
    if not is_raw and not (is_key(rng) and rng.ndim == 0):
        given = f"an array of {rng.dtype} with the shape {rng.shape}" if hasattr(rng, "dtype") else repr(rng)
        raise BindingError(f"rng must be one JAX key, such as jax.random.key(0), not {given}.")


def as_numpy(leaf: Any, where: str) -> np.ndarray:
    if not hasattr(leaf, "__array__"):
        raise BindingError(f"{where} is a {type(leaf).__name__}, not an array or a number.")
    if hasattr(leaf, "detach"):  # A torch tensor refuses to be an array while it tracks gradients.
        leaf = leaf.detach()
    try:
        is_torch_bfloat16 = str(getattr(leaf, "dtype", "")) == "torch.bfloat16"
        array = np.asarray(leaf.float()).astype(jnp.bfloat16) if is_torch_bfloat16 else np.asarray(leaf)
    except (TypeError, ValueError, RuntimeError) as error:
        raise BindingError(f"{where} cannot be read as an array: {error}") from error
    array = array.astype(array.dtype.newbyteorder("="), copy=False) if array.dtype.byteorder == ">" else array
    if array.dtype not in DTYPE_NAMES:
        raise BindingError(f"{where} has the element type {array.dtype}, which no module takes.")
    return array


def _check_range(low: int, high: int, where: str, signature: Signature, index: int) -> None:
    type, _, is_ignored, _ = signature.parameters[index]
    info = jnp.iinfo(type.dtype if is_ignored else jax.dtypes.canonicalize_dtype(type.dtype))
    if low < info.min or high > info.max:
        advice = " while jax_enable_x64 is off" if info.dtype != type.dtype else ""
        value = low if low < info.min else high
        raise ShapeError(f"{where} holds {value}, which does not fit {signature.describe(index)}, {type}{advice}.")


def _takes(type: Type, aval: Any) -> bool:
    given = kind(aval.dtype)
    is_scalar = aval.weak_type and not aval.shape and type.kind in _SCALAR_FITS[given]
    return aval.dtype == type.dtype or is_scalar or (given in "iu" and type.kind in "iu")


def check_types(signature: Signature, avals: Sequence[Any], wheres: Sequence[str]) -> None:
    """Check the arrays that are about to become the parameters."""
    types = [
        Type(p.type.shape, jax.dtypes.canonicalize_dtype(p.type.dtype)) if p.is_ignored else p.type
        for p in signature.parameters
    ]
    if not jax.config.jax_enable_x64:
        places = [*map(signature.describe, range(len(types))), *(f"result {i}" for i in range(len(signature.results)))]
        for place, type in zip(places, (*types, *signature.results), strict=True):
            if is_wide(type.dtype) and type.kind != "i":
                raise ShapeError(f'{place} is {type}, which needs jax.config.update("jax_enable_x64", True).')
    for i, (type, aval) in enumerate(zip(types, avals, strict=True)):
        if not all(isinstance(size, int) for size in aval.shape):
            raise ShapeError(
                f"{wheres[i]} has the symbolic shape {aval.shape}, but a module is raised for fixed sizes."
            )
        if not type.admits(aval.shape) or not (_takes(type, aval) or aval.dtype == signature.parameters[i].other_dtype):
            fault = f"{wheres[i]} is {Type.of(aval)}, but {signature.describe(i)} is {type}."
            convert = Hint(f"\nConvert it with .astype({type.dtype.name!r}).", f"\nSave it as {type.dtype.name}.")
            raise ShapeError(fault, *([convert] if type.admits(aval.shape) else _advice(signature, avals)))


def _advice(signature: Signature, avals: Sequence[Any]) -> list[str | Hint]:
    types = [parameter.type for parameter in signature.parameters]
    other = "row" if signature.is_column_major else "col"
    reverse = Hint(f'pass layout="{other}".', f"pass --layout {other}.")
    reorder = Hint(
        "JAX sorts dict keys, while producers keep the order of declaration: pass names=, or use an OrderedDict.",
        "List the parameters' names with --names.",
    )
    if all(type.admits(aval.shape[::-1]) for type, aval in zip(types, avals, strict=True)):
        return ["\nEvery shape matches with its axes reversed:", reverse]
    wanted = collections.Counter(type.shape for type in types)
    if wanted == collections.Counter(aval.shape for aval in avals):
        return ["\nEvery shape matches in another order.", reorder]
    if wanted == collections.Counter(aval.shape[::-1] for aval in avals):
        return ["\nEvery shape matches in another order and with its axes reversed:", reverse, reorder]
    return []
