"""A callback is never called. One with no results is left out, and one on a branch is a failed check."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, text_of
from jax import lax
from passes import assert_ir, refined

from hlocall import HloCallError, load
from hlocall._ops.callbacks import track_callbacks

X = np.float32([0.3, 1.2])


def checked(x):
    """As Equinox's `error_if`."""
    fail = jax.custom_jvp(lambda x: jax.pure_callback(np.abs, jax.typeof(x), x))
    fail.defjvp(lambda primals, tangents: (fail(*primals), *tangents))
    return lax.cond(x[0] < 0, fail, lambda x: x, x)


PLACES = {
    "entry": lambda x: jnp.sin(checked(x)),
    "callee": lambda x: jax.jit(checked)(x) * jax.jit(checked)(x + 9),
    "scan": lambda x: lax.scan(lambda h, y: (checked(h * y) ** 2,) * 2, x, jnp.ones((3, 2)))[1].sum(0),
    "loop": lambda x: lax.while_loop(lambda s: s[0] < x.argmax() + 2, lambda s: (s[0] + 1, checked(s[1]) ** 2), (0, x))[
        1
    ],
    "condition": lambda x: x * lax.while_loop(lambda i: i < checked(x).argmax(), lambda i: i + 1, 0).astype(x.dtype),
    "step of a loop": lambda x: (
        x * lax.while_loop(lambda i: i < 9, lambda i: i + checked(x).argmax(), 0).astype(x.dtype)
    ),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_callback_on_a_branch_matters_only_where_it_is_reached(place):
    f = PLACES[place]
    module, both = load(text_of(f, X)), np.stack([X, -X])
    with pytest.raises(HloCallError, match=r"host callback \(line \d+\)"):
        module(-X)
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(lambda x: module(x).sum())))(both)
    assert_close((values[0], gradients[0]), (f(X).sum(), jax.jacfwd(f)(X).sum(0)))
    assert np.isnan(values[1]) and np.isnan(gradients[1]).all()


def test_a_failed_check_spoils_the_gradient_of_a_pullback_that_does_not_repeat_it():
    module = load(text_of(checked, X), vjp=text_of(lambda x, g: 2 * g, X, X))
    for slope in jax.jit(jax.grad(lambda x: module(x).sum())), jax.jit(lambda x: jax.jvp(module, [x], [X / X])[1]):
        assert_close((slope(X), slope(-X)), (np.full(2, 2), np.full(2, np.nan)))


def test_a_check_in_the_pullback_alone_spoils_the_gradient():
    module = load(text_of(jnp.sin, X), vjp=text_of(lambda x, g: checked(g), X, X))
    pull = jax.vjp(module, X)[1]
    assert_close((pull(X), pull(-X)), ((X,), (np.full(2, np.nan),)))


def test_reading_an_integer_of_a_failed_call_is_an_error_under_jit():
    call = jax.jit(load(text_of(lambda x: checked(x).argmax(), X)))
    assert call(X) == 1
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"host callback \(line \d+\)"):
        int(call(-X))


def test_a_callback_that_is_also_reached_off_its_branch_is_refused():
    call = jax.jit(lambda x: jax.pure_callback(np.sin, jax.typeof(x), x))
    with pytest.raises(HloCallError, match="is a host callback"):
        load(text_of(lambda x: lax.cond(x[0] < 0, call, jnp.sin, call(x)), X))


@pytest.mark.parametrize("ordered", [False, True])
def test_a_debug_print_is_left_out_with_a_warning(ordered, capsys):
    def noisy(x):
        jax.debug.print("printed", ordered=ordered)
        return jnp.sin(x)

    with pytest.warns(UserWarning, match="left out"):
        module = load(jax.jit(noisy).lower(X))
    assert_close(module(X), np.sin(X))
    assert capsys.readouterr().out == ""


def test_track_callbacks_threads_a_status_through_a_branch():
    block = refined("""func.func @main(%p: tensor<i1>, %x: T) -> T {
      %0 = "stablehlo.if"(%p) ({
        %1 = stablehlo.custom_call @xla_python_cpu_callback(%x) : (T) -> T
        stablehlo.return %1 : T
      }, {
        stablehlo.return %x : T
      }) : (tensor<i1>) -> T
      return %0 : T
    }""")
    expected = """
    func @main(%0: i1[], %1: f32[3]):
      %2: f32[3], %3: i32[] = if(%0)
        region():
          %4: f32[3], %5: i32[] = hlocall.reached(0)
          return %4, %5
        region():
          return %1, 0
      %6: f32[3] = hlocall.nan_if(%3, %2, %0, %1)
      return %6, %3"""
    assert_ir(track_callbacks(block), expected)
