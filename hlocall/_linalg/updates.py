"""The GPU's kernels that add a low-rank product to a symmetric matrix, or to its Cholesky factor."""

import jax.numpy as jnp
from jax import Array, lax

from hlocall._ir import Op
from hlocall._linalg.matrices import Found, product, routine, transposed, triangle, updated


@routine("syrk", "transpose")
def syrk(op: Op, a: Array, c: Array, alpha: Array, beta: Array) -> Found:
    """Only the lower triangle is updated. The rest comes back as it was."""
    a = transposed(a) if op["transpose"] else a
    whole = updated(product(a, transposed(a)), c, alpha.reshape(()), beta.reshape(()))
    return {"c": triangle(whole, lower=True) + triangle(c, lower=False, strictly=True)}


def _rotation(a: Array, b: Array) -> tuple[Array, Array]:
    """The cosine and sine that turn `(a, b)` onto the first axis. Where `b` is 0 they are 1 and 0, as in jaxlib."""
    a = jnp.where((a == 0) & (b == 0), 1, a)
    scale = lax.stop_gradient(jnp.maximum(abs(a), abs(b))) * jnp.where((a < 0) & (b == 0), -1, 1)
    a, b = a / scale, b / scale
    length = jnp.sqrt(a * a + b * b)
    return a / length, b / length


@routine("cholesky_update")
def cholesky_update(op: Op, r: Array, w: Array) -> Found:
    """The upper factor of `r.T @ r + outer(w, w)`, by one rotation for each row. It leaves the lower triangle alone."""
    if r.ndim != 2:
        raise NotImplementedError("it has a batch of matrices.")
    places = jnp.arange(len(r))

    def rotate(w: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        k, row = step
        cos, sin = _rotation(row[k], w[k])
        return jnp.where(places >= k, cos * w - sin * row, w), jnp.where(places >= k, cos * row + sin * w, row)

    w, r = lax.scan(rotate, w, (places, r))
    return {"r": r, "w": w}
