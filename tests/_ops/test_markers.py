"""Stored modules hold the custom calls `@hlocall.*`, so each keeps its meaning, whether or not it is still written."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close

import hlocall

X, INDEX = np.float32([[1, -2, 3, 0], [5, 4, -6, 7]]), np.int32([1, -2, 1])
SQUARE, ROWS = np.float32([[2, 1], [0.5, 3]]), np.arange(12, dtype=np.float32).reshape(3, 4)
WINDOW = {"sizes": [2], "strides": [2], "dilations": [1], "before": [0], "after": [0]}
SPREAD = {"strides": [2], "dilations": [1], "before": [1], "after": [1], "groups": 1}

# The name, the operands, the config, and the result.
CALLS = [
    ("take", [X, np.int32([1, -2, 2])], {}, [X[1], X[0], [np.nan] * 4]),
    ("put", [X, ROWS[:1], INDEX[:1]], {"combiner": "set"}, [X[0], ROWS[0]]),
    ("put", [X, ROWS, INDEX], {"combiner": "sum"}, [X[0] + ROWS[1], X[1] + ROWS[0] + ROWS[2]]),
    ("put", [X, ROWS, INDEX], {"combiner": "amin"}, [X[0], np.minimum(X[1], ROWS[0])]),
    ("maximum", [X, -X], {}, abs(X)),
    ("minimum", [X, -X], {}, -abs(X)),
    ("pool", [X], {"combiner": "maximum", **WINDOW}, X.reshape(2, 2, 2).max(2)),
    ("pool", [X], {"combiner": "add", **WINDOW}, X.reshape(2, 2, 2).sum(2)),
    ("cumulative", [X], {"combiner": "product", "dimension": 1}, X.cumprod(1)),
    ("function", [X], {"op": "atan"}, np.arctan(X)),
    ("function", [ROWS], {"op": "sqrt"}, np.sqrt(ROWS)),
    ("transposed_convolution", [X[None, :1], X[None, 1:, :2]], SPREAD, [[np.kron(X[0], X[1, :2])]]),
    ("solve", [SQUARE, X], {}, np.linalg.solve(SQUARE, X)),
    ("slogdet", [SQUARE], {}, [1, np.log(5.5)]),
    ("det", [SQUARE], {}, 5.5),
    ("pinv", [X, np.float32(1e-6)], {}, np.linalg.pinv(X)),
    ("expm", [np.float32([[0, 2], [0, 0]])], {}, [[1, 2], [0, 1]]),
    ("special", [np.float32([0.5])], {"function": "ndtri"}, [0]),
    ("reshape", [X], {}, X.reshape(4, 2)),
    ("ragged_dot", [ROWS, np.stack([X.T, -X.T]), np.int32([1, 2])], {}, ROWS @ X.T * [[1], [-1], [-1]]),
]


def called(name, operands, config, result):
    config = {key: np.int64(x) if isinstance(x, list) else x for key, x in config.items()}
    call = jax.ffi.ffi_call(f"hlocall.{name}", jax.ShapeDtypeStruct(result.shape, result.dtype))
    return hlocall.load(jax.jit(lambda *args: call(*args, **config)).lower(*operands).as_text(), vjp=False)


@pytest.mark.parametrize(("name", "operands", "config", "result"), CALLS, ids=[row[0] for row in CALLS])
def test_a_marker_keeps_its_meaning(name, operands, config, result):
    result = np.asarray(result, np.float32)
    assert_close(called(name, operands, config, result)(*operands), result, atol=1e-5)


def test_each_of_several_writes_to_one_place_gets_the_whole_gradient():
    put = called("put", [X, ROWS, INDEX], {"combiner": "set"}, X)
    assert_close(jax.grad(lambda rows: jnp.sum(put(X, rows, INDEX) * X))(ROWS), X[INDEX])


def test_markers_stop_and_replace_a_gradient():
    stopped, replaced = called("stop_gradient", [X], {}, X), called("with_gradient_of", [X, X], {}, X)
    value, gradient = jax.value_and_grad(lambda x: jnp.sum(stopped(x) + replaced(x, 3 * x)))(X)
    assert_close((value, gradient), (2 * X.sum(), np.full_like(X, 3)))
