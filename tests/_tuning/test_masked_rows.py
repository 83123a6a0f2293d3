import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, text_of

from hlocall import _pipeline, load

X = np.random.default_rng(0).standard_normal((2, 3, 3), np.float32)
X[0, 1], X[0, :, 2], X[1, 0, 0] = -np.inf, -np.inf, -np.inf
WEIGHTS = np.arange(9, dtype=np.float32).reshape(3, 3)
# Ways to find the rows that give zeros, and whether those are the rows that are masked whole.
TESTS = {
    "all": (lambda x, axis: (x == -np.inf).all(axis, keepdims=True), True),
    "largest": (lambda x, axis: x.max(axis, keepdims=True) == -np.inf, True),
    "any": (lambda x, axis: (x == -np.inf).any(axis, keepdims=True), False),
    "low": (lambda x, axis: x.max(axis, keepdims=True) < 0.3, False),
}


def masked_softmax(test, axis, is_protected):
    def f(x):
        is_empty = jnp.broadcast_to(TESTS[test][0](x, axis), x.shape)
        x = jax.lax.select(is_empty, jnp.zeros_like(x), x) if is_protected else x
        weights = jnp.exp(x - x.max(axis, keepdims=True))
        return jax.lax.select(is_empty, jnp.zeros_like(x), weights / weights.sum(axis, keepdims=True))

    return f


def derivatives(f):
    loss = lambda x: (jnp.sin(f(x)) * WEIGHTS).sum()
    slope = lambda x: jax.jvp(f, [x], [WEIGHTS])[1]
    return jax.jit(jax.vmap(lambda x: (f(x), slope(x), jax.grad(loss)(x), jax.jacrev(jax.grad(loss))(x))))(X)


@pytest.mark.parametrize("test, axis, is_protected", list(itertools.product(TESTS, [0, 1], [False, True])))
def test_only_rows_that_are_masked_whole_are_fused_and_no_derivative_changes(test, axis, is_protected):
    module = load(text_of(masked_softmax(test, axis, is_protected), X[0]))
    block = _pipeline.run_passes(module._bundle.function, [(3, 3)], module._bundle.options)
    assert ([op.name for op in block.ops] == ["hlocall.safe_softmax"]) == TESTS[test][1]
    assert_close(derivatives(module), derivatives(masked_softmax(test, axis, True)), 1e-4, 1e-5)


@pytest.mark.parametrize("length", [3, 5000])
def test_a_nan_among_masked_elements_is_not_hidden(length):
    x = np.full((8, length), -np.inf, np.float32)
    x[1:, 1] = np.nan
    y = jax.jit(load(text_of(masked_softmax("all", 1, False), x)))(x)
    assert (y[0] == 0).all()
    assert np.isnan(y[1:]).all()
