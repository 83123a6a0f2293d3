"""`checkpointed()` changes no derivative, and makes reverse mode save less."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, normal, text_of
from jax import lax

from hlocall import HloCallError, export, load

W, X = normal(23, 8, 8) / 3, normal(64, 8)


def layer(x, w):
    h = jnp.concatenate([jnp.sin(x @ w), jnp.cos(x)] * 3, 1)
    return x + (jnp.tanh(h) * jnp.exp(-h * h)).reshape(-1, 6, 8).mean(1)


def unrolled(w, x):
    return functools.reduce(layer, w[:8], x)


def recurrence(w, x, reverse):
    last, rows = lax.scan(lambda x, w: (y := jnp.sin(x @ w + x), y.sum(0)), x, w, reverse=reverse)
    return last[:23] * rows


PROGRAMS = {
    "unrolled layers": unrolled,
    "layers that are calls": lambda w, x: functools.reduce(jax.jit(layer), w[:8], x),
    "a loop over layers": lambda w, x: lax.scan(lambda x, w: (layer(x, w), None), x, w)[0],
    "a long loop": functools.partial(recurrence, reverse=False),
    "a reversed loop": functools.partial(recurrence, reverse=True),
    "layers in a branch": lambda w, x: lax.cond(x[0, 0] < 9, unrolled, lambda w, x: x, w, x),
}


def saved_bytes(f):
    return sum(
        x.size * x.dtype.itemsize for x in jax.tree.leaves(jax.eval_shape(lambda *args: jax.vjp(f, *args)[1], W, X))
    )


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_gradient_is_the_same_and_saves_less(name):
    f = PROGRAMS[name]
    module = pickle.loads(pickle.dumps(load(text_of(f, W, X)).checkpointed()))
    both = lambda f: jax.jit(jax.value_and_grad(lambda *args: jnp.sin(f(*args)).mean(), (0, 1)))(W, X)
    assert_close(both(module), both(f), 1e-2, 1e-3)
    assert saved_bytes(module) < 0.5 * saved_bytes(f)


def test_dropout_draws_the_same_when_it_is_computed_again():
    draw = """
      %r{i} = stablehlo.rng %zero, %one, %shape, distribution = UNIFORM : (tensor<f32>, tensor<f32>, tensor<1xi64>) -> tensor<8xf32>
      %x{j} = stablehlo.multiply %x{i}, %r{i} : tensor<8xf32>"""
    module = load(f"""func.func @main(%x0: tensor<8xf32>) -> tensor<8xf32> {{
      %zero = stablehlo.constant dense<0.5> : tensor<f32>
      %one = stablehlo.constant dense<1.5> : tensor<f32>
      %shape = stablehlo.constant dense<8> : tensor<1xi64>{"".join(draw.format(i=i, j=i + 1) for i in range(6))}
      return %x6 : tensor<8xf32>
    }}""").checkpointed()
    y, pull = jax.vjp(lambda x: module(x, rng=jax.random.key(0)), np.ones(8, np.float32))
    assert_close(pull(np.ones(8, np.float32))[0], y)
    assert np.std(y) > 0.1 and module(y).shape == (8,)


def test_a_pullback_is_not_silently_dropped():
    halved = jax.custom_vjp(jnp.sin)
    halved.defvjp(lambda x: (jnp.sin(x), None), lambda _, y: (y / 2,))
    assert jax.grad(load(export(halved, 1.0)).checkpointed())(1.0) == 0.5
    with pytest.raises(HloCallError, match="vjp=False"):
        load(jax.export.export(jax.jit(halved))(1.0)).checkpointed()
