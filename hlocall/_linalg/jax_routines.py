"""Recognise the routines that JAX writes out as ops and not as a kernel: a TPU's SVD, and a small determinant.

    func @svd(a): return (the ops of a polar decomposition and an eigenproblem)
    ->  hlocall.linalg.gesvd(a)

The slope of those ops is NaN or wrong at a degenerate matrix. A function's name only suggests what it may be. It must
compute, op for op, what the installed release of JAX writes.
"""

import functools
import itertools
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from hlocall._derivatives.fingerprints import exact_fingerprint, written_by_jax
from hlocall._ir import Block, Builder, Op, Type, Value, is_wide, rewrite_everywhere
from hlocall._linalg.matrices import ROUTINE
from hlocall._ops import rule
from hlocall._ops.custom_derivatives import differentiate_as, with_derivative_of

_SVD_RESULTS = {1: ("s",), 3: ("u", "s", "vt")}  # By their number.
_SVDS = {
    count: [functools.partial(lax.linalg.svd, full_matrices=full, compute_uv=count > 1) for full in (True, False)]
    for count in _SVD_RESULTS
}


def recover_jax_routines(entry: Block) -> Block:
    def replace(builder: Builder, call: Op) -> list[Op] | None:
        (callee,) = call.regions
        name = re.sub(r"_\d+$", "", callee.name)
        if name not in ("det", "svd") or len(callee.args) != 1 or not callee.args[0].type.is_static:
            return None
        if name == "svd" and len(call.results) in _SVDS and any(x.name.startswith("qdwh") for x in callee.blocks()):
            gives, calls = _SVD_RESULTS[len(call.results)], _SVDS[len(call.results)]
            svd = Op(ROUTINE + "gesvd", call.operands, call.results, {"gives": gives}, (), call.origin)
            return [svd] if _is_one_of(callee, calls, "tpu") else None
        is_eliminated = name == "det" and any(op.name == "stablehlo.divide" for op in callee.walk())
        if is_eliminated and callee.args[0].shape[-1:] in ((2,), (3,)) and _is_one_of(callee, [jnp.linalg.det], "cpu"):
            value = call.replace(results=(Value(call.type),))
            return [value, Op("hlocall.small_det", (*value.results, *call.operands), call.results, {}, (), call.origin)]
        return None

    return rewrite_everywhere(entry, replace, "func.call")


def _is_one_of(callee: Block, functions: list[Any], platform: str) -> bool:
    type, own = callee.args[0].type, exact_fingerprint(callee)
    choices = itertools.product([True] if is_wide(type.dtype) else [False, True], functions)
    return any(own in _installed(function, type, platform, x64) for x64, function in choices)


@functools.lru_cache(maxsize=64)
def _installed(function: Callable[[Array], Any], type: Type, platform: str, x64: bool) -> set[str]:
    likes = [jax.ShapeDtypeStruct(type.shape, type.dtype)]
    return set(map(exact_fingerprint, written_by_jax(function, likes, x64, platform)))


@rule("hlocall.small_det")
def small_det(op: Op, value: Array, a: Array) -> Array:
    """`value`, with the derivatives of the determinant as a polynomial. An elimination has none at a zero pivot."""
    fixed = lax.stop_gradient(jnp.asarray(value))
    return differentiate_as(lambda value, a: value, _by_cofactors, fixed, jnp.asarray(a).astype(value.dtype))


def _by_cofactors(value: Array, a: Array) -> Array:
    if a.shape[-1] == 2:
        return with_derivative_of(value, a[..., 0, 0] * a[..., 1, 1] - a[..., 0, 1] * a[..., 1, 0])
    return with_derivative_of(value, (a[..., 0, :] * jnp.cross(a[..., 1, :], a[..., 2, :])).sum(-1))


@rule("@hlocall.det")
def marked_det(op: Op, a: Array) -> Array:
    value = jnp.linalg.det(a) if a.size else jnp.ones(a.shape[:-2], a.dtype)
    return small_det(op, value, a) if a.shape[-1] in (2, 3) else value
