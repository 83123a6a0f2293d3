"""JAX's tools see a module's own ops."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, normal, text_of
from jax.experimental import checkify, jet, sparse

from hlocall import export, load

W, X = normal(8, 8), normal(5, 8)


def network(w, x):
    return jnp.tanh(jnp.tanh(x @ w) @ w)


@pytest.fixture(params=["text", "with a pullback"])
def imported(request):
    return lambda f, *args: load(export(f, *args, vjp=request.param != "text"))


def test_a_checkpoint_policy_decides_what_is_saved():
    def products(f, policy):
        saving = jax.checkpoint(lambda *args: f(*args).sum(), policy=getattr(jax.checkpoint_policies, policy))
        return text_of(jax.value_and_grad(saving), W, X).count("stablehlo.dot_general")

    module = load(text_of(network, W, X))
    assert (
        products(module, "dots_saveable") == products(network, "dots_saveable") < products(module, "nothing_saveable")
    )


def test_checkify_and_debug_nans_find_the_op(imported):
    module = imported(lambda x: jnp.where(x > 0, jnp.log(x), 0) + jnp.sqrt(x), X)
    assert "log" in checkify.checkify(lambda x: module(x), checkify.float_checks)(X)[0].get()
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="log"):
        module(X)


def test_debug_nans_runs_our_own_primitives_one_by_one():
    module = load(text_of(lambda x: jnp.log(-jnp.sort(abs(x) + 1)), X))
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="log"):
        module(X)


@pytest.mark.parametrize(
    "f", [network, lambda w, x: jax.nn.sigmoid(x @ w) * jnp.maximum(x, 0)], ids=["plain", "idioms"]
)
def test_taylor_mode(imported, f):
    series = lambda f: jet.jet(lambda x: f(W, x), (X,), ([X, 0 * X, X],))[1]
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        assert_close(series(imported(f, W, X)), series(f), 1e-3, 1e-3)


def test_a_sparse_argument():
    module, a = load(text_of(lambda a, x: jnp.sin(a) @ x, W, X[0])), np.where(W > 1, W, 0)
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        assert_close(sparse.sparsify(lambda a, x: module(a, x))(sparse.BCOO.fromdense(a), X[0]), np.sin(a) @ X[0])


def test_an_op_is_named_for_its_module_function_and_line():
    module = load("""module @spring {
      func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
        %0 = stablehlo.tanh %x : tensor<8xf32>
        return %0 : tensor<8xf32>
      }
    }""")
    assert "jit(hlo_call)/spring/main:3/tanh" in jax.jit(lambda x: module(x)).lower(X[0]).compile().as_text()
