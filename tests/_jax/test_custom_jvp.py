"""A rule of ours holds in a loop that has been differentiated once, though JAX before 0.12 drops its own there."""

import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, text_of
from jax import lax
from jax.experimental import checkify

import hlocall
from hlocall._ops.custom_derivatives import differentiate_as, with_derivative_of, with_slopes

T = np.float32(0.7)
# Each is the sine, with a primal function whose ops have no slope.
SINES = {
    "differentiate_as": lambda x: differentiate_as(lambda x: jnp.sin(lax.stop_gradient(x)), jnp.sin, x),
    "with_derivative_of": lambda x: with_derivative_of(jnp.sin(x), jnp.sin(x)),
    "with_slopes": with_slopes(lambda x: jnp.sin(lax.stop_gradient(x)), lambda result, x: jnp.cos(x)),
}
STEPS = {
    "kinks": lambda x: jnp.abs(x) + 0.3 * jnp.maximum(x, 0) ** 2,
    "library function": jnp.i0,
    "determinant": lambda x: jnp.linalg.det(jnp.array([[x, 1], [0.2, 1 + x]])),
    "qr": lambda x: jnp.linalg.qr(jnp.array([[x, 1], [0.2, 1 + x]]))[1][0, 1],
}


def repeated(step):
    return lambda t: lax.fori_loop(0, 3, lambda _, x: step(x * t), np.float32(1))


def slope_of_the_value(f):
    return jax.grad(lambda t: jax.value_and_grad(f)(t)[0])


def mixed_partial(step):
    """The step is not on the way of the inner derivative, so its rule first runs for the outer one."""

    def f(a, t):
        return lax.fori_loop(0, 3, lambda _, s: (s[0] * s[1], step(s[1] * t)), (a, np.float32(1)))[0]

    return jax.grad(lambda t: jax.grad(f)(np.float32(2), t))


DERIVATIVES = {
    "hessian": lambda step: jax.hessian(repeated(step)),
    "third": lambda step: jax.grad(jax.grad(jax.grad(repeated(step)))),
    "of the value": lambda step: slope_of_the_value(repeated(step)),
    "mixed": mixed_partial,
    "mapped": lambda step: lambda t: jax.hessian(lambda t: jax.vmap(repeated(step))(jnp.stack([t, -t]))[1])(t),
}


@pytest.mark.parametrize("derivative", DERIVATIVES)
@pytest.mark.parametrize("name", SINES)
def test_each_kind_of_rule_holds_in_a_loop(name, derivative):
    assert_close(jax.jit(DERIVATIVES[derivative](SINES[name]))(T), jax.jit(DERIVATIVES[derivative](jnp.sin))(T))


@pytest.mark.parametrize("name", STEPS)
def test_a_module_has_its_second_derivative_in_its_own_loop_and_in_the_callers(name):
    step = STEPS[name]
    want = jax.jit(jax.jacfwd(jax.jacfwd(repeated(step))))(T)
    assert_close(jax.jit(jax.hessian(hlocall.load(text_of(repeated(step), T))))(T), want, 1e-3)
    assert_close(jax.jit(jax.hessian(repeated(hlocall.load(text_of(step, T)))))(T), want, 1e-3)


def test_a_rule_of_jaxs_own_inside_a_library_function_holds_too():
    module, zero = hlocall.load(text_of(jnp.sinc, T)), np.float32(0)
    in_loop = lambda t: lax.fori_loop(0, 2, lambda _, x: module(x * t) * x, np.float32(1))
    assert_close(jax.jit(jax.hessian(in_loop))(zero), -2 * np.pi**2 / 3)


def test_relu_keeps_its_slope_at_zero():
    assert slope_of_the_value(repeated(hlocall.load(text_of(lambda x: jnp.maximum(x - T, 0) + 1, T))))(T) == 0


def test_a_linear_function_with_a_rule_can_be_transposed():
    def scaled(a, x):
        return differentiate_as(lambda a, x: with_derivative_of(a, a) * x, jnp.multiply, a, x)

    transpose = jax.linear_transpose(jax.jit(lambda x: scaled(T, x)), T)
    assert_close(transpose(np.float32(2)), (2 * T,))


def test_checkify_looks_inside_a_rule():
    error, _ = checkify.checkify(lambda x: differentiate_as(jnp.log, jnp.log, x), checkify.float_checks)(-T)
    assert "log" in error.get()


def test_a_differentiated_loop_can_be_checkified_and_checkpointed():
    def hessian(step):
        return jax.grad(jax.checkpoint(jax.grad(repeated(step))))

    error, got = checkify.checkify(hessian(SINES["with_slopes"]), checkify.float_checks)(T)
    assert error.get() is None
    assert_close(got, hessian(jnp.sin)(T))


def test_no_rule_uses_jaxs_own_class():
    sources = pathlib.Path(hlocall.__file__).parent.rglob("*.py")
    users = [path.name for path in sources if re.search(r"(?<!`)jax\.custom_jvp\b(?! import)", path.read_text("utf-8"))]
    assert sorted(users) == ["custom_jvp.py", "lasting_jvp.py"]
