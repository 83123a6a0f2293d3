"""A module for several platforms runs the code of the platform that JAX lowers for."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, normal, text_of
from jax import lax

from hlocall import HloCallError, hlo_call, load
from hlocall._linking.platforms import choose_platform

X = normal(3)
FUNCTIONS = {"tpu": jnp.cos, "cpu": jnp.sin, "cuda": jnp.tanh}


def exported(f, x=X, **options):
    return jax.export.export(jax.jit(f), platforms=list(FUNCTIONS), **options)(x)


def branching(x):
    return lax.platform_dependent(x, **FUNCTIONS)


def both(f):
    return jax.value_and_grad(lambda x: f(x).sum())


@pytest.mark.parametrize("vjp", [None, False])
@pytest.mark.parametrize("platform", [*FUNCTIONS, "rocm"])
def test_values_and_gradients_follow_the_lowering(platform, vjp):
    text = text_of(both(load(exported(branching), vjp=vjp)), X, platform=platform)
    assert_close(tuple(hlo_call(text, X)), both(FUNCTIONS.get(platform, jnp.cos))(X))


def test_an_eager_call_of_the_serialised_form_follows_the_device():
    with jax.default_device("cpu"):
        assert_close(hlo_call(bytes(exported(branching).serialize()), X), np.sin(X))


def test_choose_platform_sets_the_index():
    body = load(exported(branching))._bundle.function.body
    assert [choose_platform(body, name).ops[0].operands[0].splat for name in FUNCTIONS] == [0, 1, 2]


def test_a_kernel_of_one_platform_is_an_error_only_there():
    kernel = lambda x: jax.ffi.ffi_call("some_kernel", jax.ShapeDtypeStruct(x.shape, x.dtype))(x)
    checks = [jax.export.DisabledSafetyCheck.custom_call("some_kernel")]
    source = exported(lambda x: lax.platform_dependent(x, tpu=kernel, default=jnp.sin), disabled_checks=checks)
    module = load(source, vjp=False)
    assert_close(both(module)(X), both(jnp.sin)(X))
    for f in module, jax.grad(lambda x: module(x).sum()):
        with pytest.raises(HloCallError, match="some_kernel"):
            text_of(f, X, platform="tpu")


def test_bare_text_is_refused_if_the_platforms_may_differ():
    with pytest.raises(HloCallError, match=r"several platforms.*serialize"):
        load(exported(branching).mlir_module())


def test_bare_text_runs_if_only_the_lowerings_differ():
    a = normal(3, 3) + 3 * np.eye(3, dtype=np.float32)
    text = exported(jnp.linalg.inv, a).mlir_module()
    assert "stablehlo.case" in text
    assert_close(hlo_call(text, a), np.linalg.inv(a))
