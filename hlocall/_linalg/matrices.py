"""What the linear algebra rules share. A matrix is the last two axes of an array."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hlocall._ir import Op, kind
from hlocall._ops.elementwise import convert, scalar, select, widened
from hlocall._ops.registry import rule

ROUTINE = "hlocall.linalg."

Found = dict[str, Array]


def routine(name: str, attributes: str = "") -> Callable[[Callable[..., Found]], Callable[..., Found]]:
    """The rule for every spelling of one kernel. It gives results by name, and the op's `gives` picks among them."""

    def register(function: Callable[..., Found]) -> Callable[..., Found]:
        @rule(ROUTINE + name, attributes=f"gives {attributes}")
        def run(op: Op, *operands: Array) -> Sequence[Array]:
            found = function(op, *map(widened, operands))  # LAPACK has nothing narrower than 32 bits.
            if not found.keys() >= set(op["gives"]):
                raise NotImplementedError("the module reads a result that is only the kernel's workspace.")
            pairs = ((found[name], result.type) for name, result in zip(op["gives"], op.results, strict=True))
            return [convert(x, type.dtype) if kind(x.dtype) == type.kind else x for x, type in pairs]

        return function

    return register


def failed(vector: Array) -> Array:
    """An `info` that is 1 where a kernel failed, which JAX reports by filling its results with NaN."""
    return (jnp.isnan(vector).all(-1) & (vector.shape[-1] > 0)).astype(np.int32)


def product(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def updated(product: Array, c: Array, alpha: Array, beta: Array) -> Array:
    """BLAS does not read `c` if `beta` is 0, so it may then hold anything."""
    alpha, beta = convert(alpha, c.dtype), convert(beta, c.dtype)
    return alpha * product + beta * select((beta == scalar(c, 0)) & ~jnp.isfinite(c), scalar(c, 0), c)


def transposed(a: Array) -> Array:
    return jnp.swapaxes(a, -1, -2)


def adjoint(a: Array) -> Array:
    return jnp.conj(transposed(a))


def diagonal(a: Array) -> Array:
    return jnp.diagonal(a, axis1=-2, axis2=-1)


def identity_like(a: Array) -> Array:
    return jnp.broadcast_to(jnp.eye(a.shape[-2], a.shape[-1], dtype=a.dtype), a.shape)


def triangle(a: Array, lower: bool, strictly: bool = False) -> Array:
    return jnp.tril(a, -strictly) if lower else jnp.triu(a, +strictly)


def symmetric(a: Array, lower: bool) -> Array:
    """The symmetric matrix that one triangle of `a` stands for."""
    return triangle(a, lower) + transposed(triangle(a, lower, strictly=True))


def hermitian(a: Array, lower: bool) -> Array:
    """The Hermitian matrix that one triangle of `a` stands for. JAX's derivatives take it that they are given one."""
    part = triangle(a, lower, strictly=True)
    return jnp.where(identity_like(a).astype(bool), jnp.real(a).astype(a.dtype), part + adjoint(part))
