import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, normal, text_of
from jax import lax

from hlocall import HloCallError, export, load

W, X = normal(8, 8) / 3, normal(5, 8)
NARROW = [jnp.bfloat16, jnp.float16]


def attention(w, x):
    scores = jnp.where(jnp.tri(5, k=-1, dtype=bool), x @ w @ x.T, jnp.finfo(np.float32).min)
    return jax.nn.softmax(scores) @ x, scores


def gradient(f, *args):
    return jax.grad(lambda *args: jax.tree.leaves(f(*args))[0].astype(np.float32).sum())(*args)


def cast(dtype, *args):
    return jax.tree.map(lambda x: x.astype(dtype), args)


@pytest.mark.parametrize("dtype", NARROW)
def test_in_16_bits_products_are_narrow_and_a_mask_stays_finite(dtype):
    module, args = load(text_of(attention, W, X)).astype(dtype), cast(dtype, W, X)
    products = [
        line for line in text_of(lambda *args: gradient(module, *args), *args).splitlines() if "dot_general" in line
    ]
    assert len(products) > 3 and not any("f32" in line for line in products)
    y, scores = module(*args)
    assert y.dtype == scores.dtype == dtype and scores[0, 0] == jnp.finfo(dtype).min
    assert_close((y, gradient(module, *args)), (attention(W, X)[0], gradient(attention, W, X)), 0.1, 0.1)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x * lax.rsqrt(x.ravel() @ x.ravel() / x.size),
        lambda x: x / (x * x).sum() * 1e6,
        lambda x: jnp.linalg.solve(x + 3000 * jnp.eye(8), x) + jnp.linalg.eigvalsh(x)[-1] / 1e4,
    ],
    ids=["a squared norm as a product", "a large constant", "linear algebra"],
)
def test_work_that_float16_cannot_do_stays_wide(f):
    x = 300 + 50 * W
    assert_close(load(text_of(f, x)).astype("float16")(x.astype(np.float16)), f(x), 0.01, 0.002)


def test_float64_shows_that_an_error_is_rounding():
    f = lambda x: (
        lax.scan(lambda y, _: ((y + 1e8) - 1e8, None), x, length=2)[0]
        * lax.bitcast_convert_type(x, np.int32).astype(x.dtype)
    )
    module = load(text_of(f, X)).astype(np.float64)
    with jax.enable_x64(True):
        assert_close(module(np.float64(X)), np.float64(X) * X.view(np.int32), 1e-5)


def test_a_float64_module_needs_no_float64_and_keeps_its_guards():
    f = lambda x: jnp.log(jnp.maximum(x, 1e-300)) + jnp.where(x > 9, -1e300, jnp.abs(jnp.fft.fft(x)))
    with jax.enable_x64(True):
        module, want = load(text_of(f, np.float64(X))).astype(np.float32), f(np.float64(X))
    assert "f64" not in text_of(lambda x: gradient(module, x), X, platform="tpu")
    assert_close(module(X)[X > 0], np.asarray(want)[X > 0])
    assert np.isfinite(module(X)).all() and np.isfinite(module(X + 20)).all()


RANK_ONE = np.outer([1, 2, 3], [1, 2, 3]) / 7
WITH_THRESHOLDS = {
    "pinv": jnp.linalg.pinv,
    "hermitian": lambda a: jnp.linalg.pinv(a, hermitian=True),
    "a tolerance of its own": lambda a: jnp.linalg.pinv(a, rtol=1e-12),
    "a batch": lambda a: jnp.linalg.pinv(jnp.stack([a, 1000 * a])),
    "lstsq": lambda a: jnp.linalg.lstsq(a, jnp.ones(3))[0],
    "rank": jnp.linalg.matrix_rank,
}


@pytest.mark.parametrize("name", WITH_THRESHOLDS)
def test_in_float32_rounding_is_not_taken_for_a_singular_value(name):
    f, matrices = WITH_THRESHOLDS[name], [RANK_ONE, RANK_ONE + np.diag([0, 0.5, 0.5])]
    with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        module, want = load(text_of(f, RANK_ONE)).astype(np.float32), list(map(f, matrices))
    assert_close([module(np.float32(a)) for a in matrices], want, 1e-3, 1e-4)


def test_in_float32_a_probability_is_still_clipped_short_of_one():
    with jax.enable_x64(True):
        module = load(text_of(lambda p: jnp.log1p(-jnp.minimum(p, 1 - 1e-15)), np.float64(1)))
    assert -40 < module.astype(np.float32)(1.0) < -15


PLACES = np.arange(2040, 2048, dtype=np.float32)[:, None] * np.float32([1, 0.5])


@pytest.mark.parametrize(
    "default, f",
    [
        ("default", lambda x: x * jnp.cos(jnp.matmul(PLACES[:, :1], W[:1]))),
        ("highest", lambda x: (x @ W) * jnp.cos(1 + jnp.matmul(PLACES, W[:2]))),
        ("default", lambda x: x @ W + (jnp.matmul(PLACES, W[:2], precision="highest") - PLACES @ W[:2])),
    ],
    ids=["an outer product", "an angle", "one among others"],
)
def test_in_16_bits_a_product_that_needs_its_digits_keeps_them(default, f):
    x = np.ones((8, 8), np.float32)
    with jax.default_matmul_precision(default):
        module = load(text_of(f, x)).astype(jnp.bfloat16)
        assert_close(module(x.astype(jnp.bfloat16)), f(x), 0.02, 0.02)


def test_a_pullback_changes_its_type_too():
    f = lambda w, x: jnp.tanh(lax.stop_gradient(x @ w) @ w)
    module = pickle.loads(pickle.dumps(load(export(f, W, X, vjp=True)).astype(jnp.bfloat16)))
    got = gradient(module, *cast(jnp.bfloat16, W, X))
    assert got.dtype == jnp.bfloat16
    assert_close(got, gradient(f, W, X), 0.05, 0.05)


def test_it_composes_with_lifted_weights_a_layout_and_dynamic_sizes():
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 8"), np.float32)
    module = load(jax.export.export(jax.jit(lambda x: jnp.tanh(x @ W)))(rows).mlir_module(), layout="col")
    lifted, weights = module.astype(jnp.bfloat16).checkpointed().lift_weights()
    assert lifted == module.lift_weights()[0].checkpointed().astype("bfloat16") != module.lift_weights()[0]
    assert_close(lifted(weights, X.T.astype(jnp.bfloat16)), np.tanh(X @ W).T, 0.03, 0.03)
    assert module.astype(np.float16).astype(np.float32)(X.T).tolist() == module(X.T).tolist()


def test_a_tolerance_that_may_never_be_reached_is_spoken_of():
    halve = lambda x: lax.while_loop(lambda x: x > 1e-3, lambda x: x / 2, x)
    with pytest.warns(UserWarning, match="may never reach a tolerance"):
        assert load(text_of(halve, np.float32(1))).astype(jnp.bfloat16)(1.0) == 2**-10


def test_what_has_no_float_type_is_refused():
    with pytest.raises(HloCallError, match="astype takes float16"):
        load(text_of(jnp.sin, X)).astype(np.int32)
    with pytest.raises(HloCallError, match="no floats"):
        load(text_of(jnp.negative, np.int32(1))).astype(np.float16)
