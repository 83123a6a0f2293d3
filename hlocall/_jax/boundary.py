"""Converts between the caller's arrays and a module's own: their layout, and their integer types."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hlocall._errors import HloCallError, ShapeError, UnsupportedError
from hlocall._ir import is_wide
from hlocall._jax.runtime_errors import depending_on, raise_unless_zero
from hlocall._jax.utils import is_floating

_INT32 = np.dtype(np.int32)
_DOES_NOT_FIT = -2
_UNCHECKED_RESULT = (
    "So it cannot check an integer result of the module, which may not fit int32 or may follow a failed check. Leave "
    'such results unused, or for an i64 result use jax.config.update("jax_enable_x64", True).'
)


def for_caller(raised: Callable[..., list[Array]], dtypes: Sequence[Any], is_column_major: bool) -> Any:
    def in_layout(x: Array) -> Array:
        return jnp.transpose(x) if is_column_major else x

    return lambda *args: list(map(in_layout, raised(*map(in_layout, map(_converted, args, dtypes)))))


def narrow_results(results: Sequence[Array], count: int) -> list[Array]:
    """There are `count` results, and perhaps a status. If any is an i64 it becomes int32, and there is a status."""
    if not (wide := [x for x in results if is_wide(x.dtype)]):
        return list(results)
    fits = jnp.stack([jnp.all(_converted(x, _INT32).astype(x.dtype) == x) for x in wide]).all()
    status = results[count] if len(results) > count else jnp.int32(0)
    status = jnp.where(fits | (status != 0), status, jnp.int32(_DOES_NOT_FIT))
    return [*(_converted(x, _INT32) if is_wide(x.dtype) else x for x in results[:count]), status]


def checked_results(results: Sequence[Array], status: Any) -> list[Array]:
    """The results of a call whose status is 0. Any other status tells of a callback or of a narrowed result.

    Where the status is traced, reading an integer or a boolean result raises the error. A floating result is NaN after
    a callback, and does not depend on the narrowing.
    """
    if not isinstance(status, jax.core.Tracer):
        check_status(status)
        return list(results)
    if all(map(is_floating, results)):
        return list(results)
    status = raise_unless_zero(status, _status_error, _UNCHECKED_RESULT)
    return [x if is_floating(x) else depending_on(status, x) for x in results]


def check_status(status: Any) -> None:
    if code := int(status):
        raise _status_error(code)


def _status_error(code: int) -> HloCallError:
    if code == _DOES_NOT_FIT:
        return ShapeError('An i64 result does not fit int32. Use jax.config.update("jax_enable_x64", True).')
    return UnsupportedError(
        f"With these arguments the module reaches a host callback{f' (line {code})' if code > 0 else ''}, which is "
        "never called. On a branch that is usually a check that has failed, such as a solver's running out of steps. "
        "Run the producer on the same arguments to see its message."
    )


def checked_integers(x: Array, dtype: np.dtype, where: str, parameter: str) -> Array:
    """Traced integers in a type whose every value `dtype` holds. A value that does not fit is an error."""
    given, wanted = jnp.iinfo(x.dtype), jnp.iinfo(dtype)
    low, high = max(given.min, wanted.min), min(given.max, wanted.max)
    if (low, high) == (given.min, given.max):
        return x
    is_outside = jnp.any((x < np.asarray(low, x.dtype)) | (x > np.asarray(high, x.dtype)))
    fault = f"{where}, which is {x.dtype}, holds a value that does not fit {parameter}."
    unchecked = f"So it cannot check that {where} fits {parameter}. Convert it with .astype({dtype.name!r})."
    code = raise_unless_zero(is_outside.astype(np.int32), lambda code: ShapeError(fault), unchecked)
    return depending_on(code, x.astype(jax.dtypes.canonicalize_dtype(dtype)))


def _converted(x: Array, dtype: np.dtype) -> Array:
    return x if x.dtype == dtype else lax.convert_element_type(x, dtype)
