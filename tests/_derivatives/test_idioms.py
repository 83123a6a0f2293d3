"""Functions whose derivatives lowering erased have them back, and what only looks like one of them is left alone."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from derivatives import derivatives, value_and_gradient
from helpers import assert_close, companion, text_of
from jax import lax, nn
from jax.scipy import special

from hlocall import hlo_call

EXTREME = np.float32([-200, -100, -20, -3, -1, 0, 0.5, 1, 3, 6, 20, 100, 200])
MODERATE = np.float32([-3, -2, -1, -0.5, 0, 0.5, 1, 2, 3])
PAIRS = np.float32(list(itertools.product([-200, -1, 0, 1, 200], repeat=2))).T
WEIGHTED = np.float32(list(itertools.product([-1, 0, 2], [0.5, 1, 3]))).T
ROWS = np.float32([[0, 1, 2, 3], [2, 2, 1, 2], [200, -200, 100, 0], [-200, -201, -300, -400]])
MASKED = np.float32([[1, -np.inf, 0, 1], [-np.inf, -np.inf, 1, 2]])
ZEROS = np.float32([[0, 2, 0, 3], [2, 0, 3, 4], [1, 2, 3, 4]])
MASK = np.array([[True, True, False, True]])


def imported(f, *args):
    with jax.numpy_dtype_promotion("standard"):
        text = text_of(f, *args)
    return lambda *args: hlo_call(text, *args)


def decay(x):
    return jnp.exp(-abs(x))


def sigmoid_by_halves(is_positive):
    return lambda x: jnp.where(is_positive(x), 1 / (1 + decay(x)), decay(x) / (1 + decay(x)))


def leading_digits(x):
    return (x.view(np.int32) & np.int32(-4096)).view(np.float32)


def many_times(f):
    """`f` as one function with several calls."""
    shared = jax.jit(f)
    return lambda x: shared(x) + shared(-x) + shared(2 * x)


NATIVE = {
    **{name: (getattr(nn, name), EXTREME) for name in "sigmoid silu softplus log_sigmoid mish relu relu6 celu selu hard_silu soft_sign sparse_sigmoid".split()},
    "exact gelu": (lambda x: nn.gelu(x, approximate=False), EXTREME),
    "celu with alpha": (lambda x: nn.celu(x, 2.0), EXTREME),
    "clip on its bounds": (lambda x: jnp.clip(x, 0, 1), EXTREME),
    "log1mexp": (nn.log1mexp, np.float32([1e-3, 0.5, 1, 20])),
    "log_ndtr": (special.log_ndtr, MODERATE),
    "erfinv": (special.erfinv, np.float32([-0.99, -0.5, 0.1, 0.9])),
    "gamma": (special.gamma, np.float32([-0.5, 0.25, 1, 3])),
    "sinc at the integers": (jnp.sinc, MODERATE),
    "logaddexp": (jnp.logaddexp, *PAIRS),
    "logaddexp2": (jnp.logaddexp2, *PAIRS),
    "logaddexp of a row and a column": (jnp.logaddexp, MODERATE[:, None], MODERATE[None]),
    "xlogy": (special.xlogy, *WEIGHTED),
    "xlog1py": (special.xlog1py, *WEIGHTED),
    "xlogy of a row and a column": (special.xlogy, MODERATE[:, None], np.float32([[0.5, 3]])),
    "binary cross-entropy": (lambda x, z: companion("optax").sigmoid_binary_cross_entropy(x, z), *PAIRS),
    "square at zero": (lambda x: x ** np.float32(2), MODERATE),
    "softmax": (nn.softmax, np.concatenate([ROWS, MASKED])),
    "softmax with where": (lambda x: nn.softmax(x, where=MASK), ROWS),
    "log_softmax": (nn.log_softmax, ROWS),
    "logsumexp": (lambda x: nn.logsumexp(x, 1, keepdims=True), np.concatenate([ROWS, MASKED])),
    "logsumexp with b": (lambda x: nn.logsumexp(x, 1, b=np.float32([[1, 0, 2, 0.5]])), ROWS),
    "cumlogsumexp": (lambda x: lax.cumlogsumexp(x, 1), ROWS),
    "cumprod with zeros": (lambda x: jnp.cumprod(x, 1), ZEROS),
    "prod with zeros": (lambda x: x.prod(1), ZEROS),
    "max with ties": (lambda x: x.max(1), ROWS),
    "a callee with many calls": (many_times(lambda x: nn.mish(x) * nn.sigmoid(x) + nn.softplus(x)), EXTREME),
}  # fmt: skip

# How other producers spell a function, and that function in JAX.
SPELLINGS = {
    "sigmoid by x >= 0": (sigmoid_by_halves(lambda x: x >= 0), nn.sigmoid),
    "sigmoid by x > 0": (sigmoid_by_halves(lambda x: x > 0), nn.sigmoid),
    "sigmoid with one division": (lambda x: jnp.where(x > 0, 1, decay(x)) / (1 + decay(x)), nn.sigmoid),
    "sigmoid by tanh": (lambda x: 0.5 + 0.5 * jnp.tanh(0.5 * x), nn.sigmoid),
    "sigmoid across callees": (lambda x: jax.jit(lambda e: 1 / (1 + e))(jax.jit(jnp.exp)(-x)), nn.sigmoid),
    "sigmoid around a transpose": (
        lambda x: 1 / (1 + jnp.exp(-jnp.stack([x, -x])).T),
        lambda x: nn.sigmoid(jnp.stack([x, -x], 1)),
    ),
    "silu by division": (lambda x: x / (1 + jnp.exp(-x)), nn.silu),
    "softplus by max": (lambda x: jnp.maximum(x, 0) + jnp.log1p(decay(x)), nn.softplus),
    "softplus by select": (lambda x: jnp.log1p(decay(x)) + jnp.where(x <= 0, 0, x), nn.softplus),
    "softplus by log": (lambda x: jnp.maximum(x, 0) + jnp.log(1 + decay(x)), nn.softplus),
    "softplus with a threshold": (lambda x: jnp.where(x > 20, x, jnp.log1p(jnp.exp(x))), nn.softplus),
    "log_sigmoid by min": (lambda x: jnp.minimum(x, 0) - jnp.log1p(decay(x)), nn.log_sigmoid),
    "cross-entropy by max": (
        lambda x: jnp.maximum(x, 0) - x / 4 + jnp.log1p(decay(x)),
        lambda x: nn.softplus(x) - x / 4,
    ),
    "logaddexp2 by power": (
        lambda x: jnp.maximum(x, -x) + jnp.log2(1 + np.float32(2) ** -abs(x - -x)),
        lambda x: jnp.logaddexp2(x, -x),
    ),
    "square in two words": (
        lambda x: (high := leading_digits(x / 3)) * high + (x / 3 - high) * (x / 3 + high),
        lambda x: x * x / 9,
    ),
    "elu by a late min": (lambda x: jnp.maximum(x, 0) + jnp.minimum(2 * (jnp.exp(x) - 1), 0), lambda x: nn.elu(x, 2.0)),
}

NEAR_MISSES = {
    "sigmoid with 2": lambda x: 1 / (2 + jnp.exp(-x)),
    "sigmoid upside down": lambda x: (1 + jnp.exp(-x)) / 2,
    "halves swapped": sigmoid_by_halves(lambda x: x < 0),
    "softplus of two values": lambda x: jnp.maximum(x, 0) + jnp.log1p(decay(2 * x)),
    "softplus without negation": lambda x: jnp.maximum(x, 0) + jnp.log1p(jnp.exp(abs(x))),
    "logaddexp with a sum for its gap": lambda x: jnp.maximum(x, x.T) + jnp.log1p(decay(x + x.T)),
    "logaddexp2 in another base": lambda x: jnp.maximum(x, x.T) + 1.44 * jnp.log1p(jnp.exp2(-abs(x - x.T))),
    "relu5": lambda x: jnp.minimum(jnp.maximum(3 * x, 0), 5),
    "elu with a negative scale": lambda x: jnp.minimum(-2 * (jnp.exp(x) - 1), 0),
    "xlogy on another condition": lambda x: jnp.where(x != 1.5, x * jnp.log(x * x), 0),
    "softmax shifted across": lambda x: (e := jnp.exp(x - x.max(0, keepdims=True))) / e.sum(1, keepdims=True),
    "logsumexp with two shifts": lambda x: jnp.log(jnp.exp(x - x.max(1, keepdims=True)).sum(1)) + x.min(1),
    "logsumexp by product": lambda x: jnp.log(jnp.exp(x - (m := x.max(1))[:, None]).prod(1)) + m,
}


def assert_same_derivatives(f, reference, *args):
    with jax.numpy_dtype_promotion("standard"):
        want = derivatives(reference, *args)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(want[1:]))
    assert_close(derivatives(imported(f, *args), *args), want, 1e-3, 1e-4)


@pytest.mark.parametrize("name", NATIVE)
def test_jax_function_has_its_native_derivatives(name):
    f, *args = NATIVE[name]
    assert_same_derivatives(f, f, *args)


@pytest.mark.parametrize("name", SPELLINGS)
def test_other_spelling_has_the_derivatives_of_the_function(name):
    assert_same_derivatives(*SPELLINGS[name], EXTREME)


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_miss_keeps_its_own_value_and_gradient(name):
    x = np.float32([[1.5, -0.7, 2.1], [-1.2, 0.4, 0.9], [0.3, -2.5, 1.1]])
    f = NEAR_MISSES[name]
    assert_close(value_and_gradient(imported(f, x), x), value_and_gradient(f, x))


def test_idioms_keep_infinities_and_nans():
    spellings = [f for f, _ in SPELLINGS.values()]
    x = np.float32([-np.inf, -1e30, -0.0, 0, 1e30, np.inf, np.nan])

    def f(x):
        pairs = [g(x[:, None], x[None]) for g in (jnp.logaddexp, jnp.logaddexp2, special.xlogy, special.xlog1py)]
        return (
            *pairs,
            *(g(x) for g in (*spellings, nn.relu6, nn.softmax)),
            jnp.linalg.norm(jnp.stack([x, -x]), axis=0),
        )

    with jax.numpy_dtype_promotion("standard"):
        assert_close(imported(f, x)(x), jax.jit(f)(x))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.float64])
def test_idioms_hold_in_every_float_type(dtype):
    f = lambda x: jnp.stack([nn.sigmoid(x), nn.softplus(x), nn.relu(x), nn.celu(x), jnp.logaddexp2(x, x[::-1])])
    slopes = lambda f: jax.jit(lambda x: jax.jvp(f, (x,), (jnp.ones_like(x),))[1])
    with jax.enable_x64(dtype == np.float64):
        x = EXTREME.astype(dtype)
        assert_close(slopes(imported(f, x))(x), slopes(f)(x), 2e-2, 1e-2)


def test_norm_and_deviation_have_no_slope_at_zero():
    x = np.float32([[0, 0], [3, 4]])
    f = imported(lambda x: (jnp.linalg.norm(x, axis=1) + jnp.sqrt(jnp.mean(x * x, 1))).sum(), x)
    assert_close(jax.grad(f)(x), np.float32([[0, 0], [0.6, 0.8]]) * (1 + 0.5**0.5))


def test_function_that_only_shares_a_library_name_is_left_alone():
    @jax.jit
    def sinc(x):
        return jnp.sin(x) / x

    x = np.float32([0.5, 1, 2])
    assert "@sinc" in text_of(sinc, x)
    assert_same_derivatives(sinc, sinc, x)


def test_lowering_of_a_called_function_restores_its_stop_gradient():
    @jax.jit
    def straight_through(x):
        return x + lax.stop_gradient(jnp.round(x) - x)

    text = text_of(lambda x: straight_through(x).sum(), MODERATE)
    assert_close(jax.grad(lambda x: hlo_call(text, x, vjp=False))(MODERATE), np.zeros(9))
    assert_close(
        jax.grad(lambda x: hlo_call(text, x, lowerings={"@straight_through": straight_through}))(MODERATE), np.ones(9)
    )
