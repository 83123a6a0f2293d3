"""Exported text keeps its function's gradient. The reference is always the native function."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, normal, xla
from jax import lax
from jax.experimental.ode import odeint

from hlocall import HloCallError, export, load

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X, W = np.float32([0.3, 0, -1.2]), normal(3, 3)


def held(x):
    return jnp.sin(x) * lax.stop_gradient(x)


@jax.custom_vjp
def reversal(x):
    return x


reversal.defvjp(lambda x: (x, None), lambda _, g: (-g,))


@jax.custom_jvp
def spike(x):
    return jnp.float32(x > 0)


spike.defjvps(lambda t, y, x: t * held(x + 1))
false_relu = jax.custom_jvp(jax.nn.relu)
false_relu.defjvps(lambda t, y, x: 3 * t)


def total(f):
    return lambda *args: jnp.sin(f(*args)).sum()


FUNCTIONS = {
    "stop_gradient": held,
    "straight through": lambda x: x + lax.stop_gradient(jnp.round(x) - x),
    "rounding": jnp.round,
    "custom_vjp": lambda x: reversal(x * x),
    "custom_jvp": lambda x: spike(x) * x,
    "a rule around one of JAX's functions": false_relu,
    "a tie with zero": lambda x: jnp.maximum(x, 0) + jnp.maximum(jnp.zeros_like(x), 2 * x) + 4 * jax.nn.relu(x),
    "two ties": lambda x: jnp.maximum(x, 0) + 0.1 * jnp.minimum(x, 0),
    "in a loop": lambda x: lax.fori_loop(0, 3, lambda _, x: held(W @ x) + reversal(x), x),
    "in branches and calls": lambda x: lax.cond(x[0] > 0, jax.jit(held), spike, x) + jax.jit(held)(2 * x),
    "in a checkpoint": lambda x: jax.checkpoint(lambda x: held(W @ x) * spike(x))(x),
    "mapped": lambda x: jax.vmap(lambda w: reversal(w @ x))(W),
    "a linear solve": lambda x: jnp.linalg.solve(W + jnp.diag(x), x),
    "softmax": lambda x: jax.nn.softmax(x) + jax.nn.log_softmax(x) + jax.nn.softplus(x),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_gradient_and_the_hessian_are_the_functions_own(name):
    f = total(FUNCTIONS[name])
    text = export(f, X)
    both = lambda f: jax.jit(lambda x: (jax.grad(f)(x), jax.jacrev(jax.grad(f))(x)))(X)
    assert_close(xla(text)(X), [f(X)])
    assert_close(both(load(text)), both(f), 1e-3, 1e-4)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: jax.scipy.sparse.linalg.cg(jnp.asarray(W @ W.T + 1), 0 * x + x - X)[0],
        lambda x: odeint(lambda y, t, x: -x * y, jnp.ones(3), jnp.arange(2.0), x)[1],
        lambda x: lax.igamma(x + 2, abs(x)),
    ],
    ids=["conjugate gradients", "odeint", "igamma"],
)
def test_iterations_are_not_differentiated_where_jax_has_a_rule(f):
    assert_close(jax.jit(jax.grad(load(export(total(f), X))))(X), jax.jit(jax.grad(total(f)))(X), 1e-3, 1e-4)


def test_forward_mode_goes_through_a_loop_that_has_no_pullback():
    f = lambda x: lax.while_loop(lambda c: c < 10, lambda c: c * 2, x) * lax.stop_gradient(x) * spike(x)
    assert_close(jax.jacfwd(load(export(f, 1.5)))(1.5), jax.jacfwd(f)(1.5))


def test_the_modules_methods_keep_the_rules():
    frozen = normal(3, 3, seed=1)
    f = lambda w, frozen, x: total(reversal)(held(w @ x) @ lax.stop_gradient(frozen))
    module = load(export(lambda x: f(W, frozen, x), X))
    lifted, weights = module.checkpointed().lift_weights()
    want = jax.grad(f, (0, 1))(W, frozen, X)
    assert_close(jax.grad(pickle.loads(pickle.dumps(lifted)))(weights, X), {"kernel_0": want[0], "kernel_1": want[1]})
    narrow = jax.grad(module.astype("float16"))(X.astype("float16"))
    assert_close(narrow.astype("float32"), jax.grad(f, 2)(W, frozen, X), 0.02, 0.02)


def test_a_constant_that_a_rule_holds_is_not_lifted():
    f = jax.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, None), lambda _, g: (g @ W,))
    assert load(export(lambda x: f(x) @ W, X)).lift_weights()[1] == {}


def test_the_functions_checkpoints_hold():
    step = lambda u, _: (u + 0.1 * jnp.sin(jnp.roll(u, 1) - u), None)
    f = lambda u: lax.scan(jax.checkpoint(lambda u, _: (lax.scan(step, u, length=30)[0], None)), u, length=30)[0].sum()
    u = jax.ShapeDtypeStruct((4096,), np.float32)
    ours, native = (jax.jit(jax.grad(g)).lower(u).compile().memory_analysis() for g in (load(export(f, u)), f))
    assert ours.temp_size_in_bytes < 1.5 * native.temp_size_in_bytes


def test_a_rule_that_jax_cannot_transpose_is_an_error_only_when_it_is_needed():
    f = jax.custom_jvp(jnp.sin)
    f.defjvps(lambda t, y, x: lax.while_loop(lambda c: c[0] < x.sum(), lambda c: (c[0] + 1, c[1] * 2), (0, t))[1])
    module = load(export(lambda x, y: (f(x) * y).sum(), X, X))
    assert_close(jax.grad(module, 1)(X, X), np.sin(X))
    with pytest.raises(HloCallError, match=r"JAX cannot make.*vjp=False"):
        jax.grad(module)(X, X)


def test_false_gives_the_gradient_of_the_ops():
    f = lambda x: reversal(held(x)).sum()
    for module in load(export(f, X, vjp=False)), load(export(f, X), vjp=False):
        assert_close(jax.grad(module)(X), X * np.cos(X) + np.sin(X))


def test_a_softmax_whose_shift_is_stopped_keeps_only_its_result():
    def softmax(x):
        weights = jnp.exp(x - lax.stop_gradient(x.max(1, keepdims=True)))
        return weights / weights.sum(1, keepdims=True)

    _, pull = jax.vjp(load(export(softmax, W)), W)
    assert sum(x.size for x in jax.tree.leaves(pull)) == W.size


def test_a_rule_that_is_used_often_is_written_once():
    assert (
        export(lambda x: spike(spike(spike(x) * x) * x), X).count("hlocall.vjp")
        == export(spike, X).count("hlocall.vjp")
        > 0
    )


def test_an_imported_module_keeps_its_rules_when_it_is_exported_again():
    module = load(jax.export.export(jax.jit(held))(X))
    assert_close(jax.grad(total(load(export(module, X))))(X), jax.grad(total(held))(X))
