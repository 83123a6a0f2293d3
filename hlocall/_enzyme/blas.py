"""Enzyme-JAX's linear algebra, as it stands before it is compiled into calls into the Julia process."""

from jax import Array

from hlocall._ir import Op
from hlocall._linalg import matrices
from hlocall._linalg.matrices import symmetric, transposed, updated
from hlocall._ops.registry import rule


def _choice(op: Op, attribute: str, *choices: str) -> str:
    """An enum attribute, whose default is the first choice."""
    if (value := op.get(attribute, choices[0])) not in choices:
        raise NotImplementedError(f"its {attribute} is {value}, which is none of {', '.join(choices)}.")
    return value


def _whole(op: Op, a: Array) -> Array:
    """A symmetric matrix, from the part of it that `uplo` says is valid."""
    uplo = _choice(op, "uplo", "F", "L", "U")
    return a if uplo == "F" else symmetric(a, uplo == "L")


@rule("enzymexla.blas.syrk", attributes="output_uplo transpose uplo")
def syrk(op: Op, a: Array, c: Array, alpha: Array, beta: Array) -> Array:
    """Outside `output_uplo` the result is undefined, so the whole matrix serves for each."""
    _choice(op, "output_uplo", "F", "L", "U")
    if _choice(op, "transpose", "none", "transpose", *["adjoint"] * (op.type.kind != "c")) != "none":
        a = transposed(a)
    return updated(matrices.product(a, transposed(a)), _whole(op, c), alpha, beta)


@rule("enzymexla.blas.symm", attributes="side uplo")
def symm(op: Op, a: Array, b: Array, c: Array, alpha: Array, beta: Array) -> Array:
    factors = (_whole(op, a), b) if _choice(op, "side", "left", "right") == "left" else (b, _whole(op, a))
    return updated(matrices.product(*factors), c, alpha, beta)
