"""Raises an error that depends on data, from compiled code too.

Compiled code calls the host on a branch that only a failure takes, and JAX reports the error as a `JaxRuntimeError`
with our message. A check is dead code, and costs nothing, unless the caller reads what depends on it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from hlocall._errors import HloCallError, UnsupportedError
from hlocall._jax import compat

Explain = Callable[[int], HloCallError]

_check_p = Primitive("hlocall_check")


def raise_unless_zero(code: Array, explain: Explain, without_host: str | None) -> Array:
    """`code`, which is an int32 scalar, if it is 0. Otherwise the call raises `explain(code)`.

    A program that is exported, or lowered for a device that this process lacks, cannot call the host. Lowering one is
    then an error with the message `without_host`. If that is None, the check is left out and gives `code` as it is.
    """
    return _check_p.bind(code, explain=explain, without_host=without_host)


def depending_on(code: Array, x: Array) -> Array:
    """`x`, which cannot be read without running the check that gave `code`."""
    return jnp.where(code == 0, x, np.zeros((), x.dtype))


def _check(code: Any, *, explain: Explain, without_host: str | None = None) -> Any:
    if number := int(code):
        raise explain(number) from None
    return code


def _abstract(code: Any, *, explain: Explain, without_host: str | None) -> tuple[Any, set[Any]]:
    """Without an effect, JAX's fast path reports the failure as a `ValueError`. But an effect cannot be exported."""
    return code, set() if without_host is None else {compat.repeatable_effect("hlocall's check of an integer")}


def _lower(ctx: Any, code: Any, *, explain: Explain, without_host: str | None) -> Any:
    if not compat.can_call_host(ctx):
        if without_host is None:
            return [code]
        raise UnsupportedError(
            f"This program cannot raise an error as it runs, as it is exported, or lowered for another machine or for "
            f"a part of a mesh. {without_host}"
        )
    scalar = jax.core.ShapedArray((), np.int32)

    def on_host(code: Array) -> Array:
        return jax.pure_callback(lambda code: _check(code, explain=explain), scalar, code)

    with compat.outside_shard_map():
        branch = mlir.lower_fun(lambda code: lax.cond(code != 0, on_host, lambda code: code, code), False)
        return branch(ctx.replace(avals_in=[scalar], avals_out=[scalar]), code)


def _batch(args: Sequence[Array], axes: Sequence[int], **params: Any) -> tuple[Array, int]:
    """One check serves all rows, so that its branch stays a branch."""
    (codes,) = args
    highest, lowest = jnp.max(codes, initial=0), jnp.min(codes, initial=0)
    checked = _check_p.bind(jnp.where(highest != 0, highest, lowest), **params)
    return jnp.where(checked != 0, codes, 0), axes[0]


_check_p.def_impl(_check)
_check_p.def_effectful_abstract_eval(_abstract)
compat.register_dce_rule(_check_p, lambda used, eqn: (list(used), eqn if any(used) else None))
ad.defjvp(_check_p, None)
batching.primitive_batchers[_check_p] = _batch
mlir.register_lowering(_check_p, _lower, cacheable=False)
