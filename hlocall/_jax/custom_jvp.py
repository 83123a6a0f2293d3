"""The `custom_jvp` for every rule of ours: JAX's own class, or `LastingJvp` on releases whose loops drop a rule."""

from typing import Any

import jax

custom_jvp: Any = jax.custom_jvp
if jax.__version_info__ < (0, 12):  # No later release imports the file, so no later change to JAX can break it.
    from hlocall._jax.lasting_jvp import LastingJvp

    custom_jvp = LastingJvp


def with_jvp(function: Any, jvp: Any) -> Any:
    """`function` with this rule, which takes and gives a `SymbolicZero` for a tangent that is known to be zero."""
    (ruled := custom_jvp(lambda *args: function(*args))).defjvp(jvp, symbolic_zeros=True)
    return ruled
