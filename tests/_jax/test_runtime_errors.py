"""An integer that does not fit is an error under every transformation, and a fit that is proved is not checked."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, text_of
from jax import lax

from hlocall import HloCallError, export, load

SMALL, LARGE = np.int32([3, 100]), np.int32([3, 10**5])


def in_64_bits(f, *args):
    with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"):
        return load(text_of(f, *args))


SQUARE = in_64_bits(lambda i: i * i, np.int64(SMALL))
CASES = {
    "a result": (SQUARE, "does not fit int32.*jax_enable_x64"),
    "an argument": (load(text_of(lambda i: jnp.square(i.astype(np.int32)), np.int8(SMALL))), r"args\[0\].*i8\[2\]"),
}
CALLERS = {
    "jit": jax.jit,
    "vmap": lambda f: lambda i: jax.vmap(f)(jnp.stack([SMALL, i]))[1],
    "jit of vmap": lambda f: jax.jit(lambda i: jax.vmap(f)(jnp.stack([i, SMALL]))[0]),
    "scan": lambda f: lambda i: lax.map(f, i[None])[0],
    "grad": lambda f: jax.jit(
        lambda i: jax.grad(lambda x: lax.map(lambda i: f(i).astype(x.dtype) @ x, i[None])[0])(jnp.ones(2))
    ),
}


@pytest.mark.parametrize("caller", CALLERS)
@pytest.mark.parametrize("case", CASES)
def test_an_integer_that_does_not_fit_is_an_error(case, caller):
    module, message = CASES[case]
    call = CALLERS[caller](module)
    assert call(SMALL).tolist() == [9, 10000]
    with pytest.raises((HloCallError, jax.errors.JaxRuntimeError), match=message):
        call(LARGE).tolist()


def test_a_sign_that_would_be_lost_is_an_error():
    call = jax.jit(load(text_of(lambda i: i.astype(np.float32), np.uint32(SMALL))))
    with pytest.raises(jax.errors.JaxRuntimeError, match="does not fit"):
        call(-SMALL).tolist()


def test_a_check_that_is_unused_in_a_gradient_is_left_out_of_its_export():
    counting = in_64_bits(lambda i, x: (i + 1, jnp.sin(x).sum()), np.int64(SMALL), np.float32(SMALL))
    gradient = jax.jit(jax.grad(jax.checkpoint(lambda x, i: lax.map(lambda i: counting(i, x)[1], i[None])[0])))
    exported = jax.export.deserialize(jax.export.export(gradient)(np.float32(SMALL), SMALL).serialize())
    assert_close(exported.call(np.float32(SMALL), SMALL), np.cos(SMALL))


def test_nothing_is_checked_that_is_proved_or_unused():
    proved = in_64_bits(lambda i, x: (i.clip(0, 9) ** 2, x.argmax()), np.int64(SMALL), np.float32(SMALL))
    counting = in_64_bits(lambda i, x: (i + 1, jnp.sin(x)), np.int64(SMALL), np.float32(SMALL))
    for f, has_check in (proved, False), (lambda *args: counting(*args)[1], False), (counting, True):
        assert ("callback" in jax.jit(f).lower(SMALL, np.float32(SMALL)).as_text()) == has_check


@pytest.mark.parametrize("case, cure", [("a result", "jax_enable_x64"), ("an argument", "astype")])
@pytest.mark.parametrize("lower", [export, lambda *args: text_of(*args, platform="tpu")], ids=["export", "for a TPU"])
def test_a_program_that_cannot_check_is_refused(case, cure, lower):
    with pytest.raises(HloCallError, match=cure):
        lower(CASES[case][0], SMALL)


ON_A_MESH = """
import jax, numpy as np, pytest, hlocall
from jax.sharding import AxisType, NamedSharding, PartitionSpec
jax.config.update("jax_num_cpu_devices", 2)
module = hlocall.load('''func.func @main(%i: tensor<?xi64>) -> tensor<?xi64> {
  %0 = stablehlo.multiply %i, %i : tensor<?xi64>
  return %0 : tensor<?xi64>
}''')
for type in AxisType.Auto, AxisType.Explicit:
    mesh, split = jax.make_mesh((2,), ("i",), (type,)), PartitionSpec("i")
    for f in module, jax.shard_map(module, mesh=mesh, in_specs=split, out_specs=split):
        with jax.set_mesh(mesh):
            call = lambda i: jax.jit(f)(jax.device_put(np.int32(i), NamedSharding(mesh, split))).tolist()
            assert call([3, 100]) == [9, 10000]
with pytest.raises(Exception, match="jax_enable_x64"):
    call([3, 10**5])
"""


def test_the_check_runs_on_a_mesh():
    subprocess.run([sys.executable, "-c", ON_A_MESH], check=True, timeout=300)
