import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, lowered, normal, pulled, text_of
from jax import lax
from jax.experimental.jet import jet
from passes import assert_ir, refined

import hlocall
from hlocall._tuning import put_channels_last
from hlocall._tuning.convolution_kernels import Convolution, best_on_cpu, plain

X, W = normal(2, 4, 6, 6), normal(4, 1, 3, 3)


def depthwise(x, w):
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", feature_group_count=4)


def pooled(x):
    return lax.reduce_window(x, -np.inf, lax.max, (1, 1, 3, 3), (1, 1, 2, 2), "SAME")


def network(x, w):
    return pooled(jnp.tanh(depthwise(x, w)))


def test_put_channels_last_leaves_no_transpose_between_layers():
    block = put_channels_last(refined(text_of(lambda x, w, b: depthwise(network(x, w) + b, w), X, W, X[:1, :, :1, :1])))
    images = [op for op in block.ops if op.name == "stablehlo.transpose" and op.type.shape[0] == len(X)]
    assert [op["permutation"] for op in images] == [(0, 2, 3, 1), (0, 3, 1, 2)]


def test_put_channels_last_leaves_a_block_without_convolutions():
    block = refined("func.func @main(%x: T) -> T { %0 = stablehlo.tanh %x : T  return %0 : T }")
    assert_ir(put_channels_last(block), "func @main(%0: f32[3]):\n  %1: f32[3] = tanh(%0)\n  return %1")


def kernels_in(text):
    return set(re.findall(r"stablehlo\.(convolution|reduce_window|select_and_scatter)", text))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_an_accelerator_keeps_its_own_kernels(platform):
    module = hlocall.load(text_of(network, X, W))
    text = lowered(jax.value_and_grad(lambda x, w: module(x, w).sum(), (0, 1)), X, W, platform=platform).as_text()
    assert kernels_in(text) == {"convolution", "reduce_window", "select_and_scatter"}
    assert "stablehlo.while" not in text


def test_a_cpu_does_without_them():
    module = hlocall.load(text_of(network, X, W))
    assert not kernels_in(text_of(jax.value_and_grad(lambda x, w: module(x, w).sum(), (0, 1)), X, W))


def test_export_writes_plain_ops():
    text = hlocall.export(hlocall.load(text_of(network, X, W)), X, W)
    assert kernels_in(text) == {"convolution", "reduce_window"}
    assert_close(hlocall.hlo_call(text, X, W), network(X, W))


def test_of_equal_maxima_the_first_has_the_gradient():
    f = lambda x: pooled(depthwise(x, jnp.ones_like(W)))
    x = np.ones_like(X)
    assert_close(pulled(hlocall.load(text_of(f, x)), x), pulled(f, x))


def test_a_nan_stays_in_its_own_channel():
    x = X.copy()
    x[0, 1, 2, 2] = np.nan
    gradient = lambda f: jax.jit(jax.grad(lambda w: jnp.sin(f(x, w)).sum()))(W)
    assert_close(gradient(hlocall.load(text_of(depthwise, X, W))), gradient(depthwise))


def test_sixteen_bits_are_added_up_in_thirty_two():
    x, w = jnp.ones((1, 4, 32, 32), jnp.bfloat16), jnp.ones((4, 1, 1, 1), jnp.bfloat16)
    module = hlocall.load(text_of(depthwise, x, w))
    assert jax.grad(lambda w: module(x, w).astype(np.float32).sum())(w).ravel().tolist() == [1024] * 4


def test_a_checkpoint_policy_takes_it_for_a_convolution():
    def saved(f, policy):
        _, pull = jax.vjp(jax.checkpoint(lambda w: jnp.sin(f(X, w)), policy=policy), W)
        return sum(np.size(x) == X.size for x in jax.tree.leaves(pull))

    module, policies = hlocall.load(text_of(depthwise, X, W)), (None, jax.checkpoint_policies.dots_saveable)
    assert [saved(module, policy) for policy in policies] == [saved(depthwise, policy) for policy in policies] == [1, 2]


def test_jet_sees_through_it():
    f = lambda x, w: jnp.exp(depthwise(x, w))
    series = lambda f: jet(f, (X / 9, W), ([X / 9, X / 9], [W, W]))
    assert_close(series(hlocall.load(text_of(f, X, W))), series(f), 1e-3, 1e-3)


def test_a_dense_convolution_of_a_large_image_is_left_to_xla():
    c = Convolution("y", (4, 32, 32, 64), (64, 64, 3, 3), (4, 32, 32, 64), (1, 1), ((1, 1),) * 2, (1, 1), (1, 1), True)
    assert {best_on_cpu(c._replace(wanted=name)) for name in "xwy"} == {plain}


def test_work_in_64_bits_inside_a_module_of_32():
    f = lambda x, w: network(x.astype(np.float64), w.astype(np.float64)).astype(np.float32)
    with jax.enable_x64(True):
        module = hlocall.load(text_of(f, X, W))
    assert_close(pulled(lambda w: module(X, w), W), pulled(lambda w: network(X, w), W))


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_a_batch_that_is_spread_over_devices(axis_type):
    mesh = jax.make_mesh((2,), ("batch",), (jax.sharding.AxisType[axis_type],), devices=jax.devices("cpu")[:2])
    gradient = lambda f: jax.jit(jax.grad(lambda w, x: f(x, w).sum()))
    module, want = hlocall.load(text_of(network, X, W)), gradient(network)(W, X)
    with jax.set_mesh(mesh):
        assert_close(gradient(module)(W, jax.device_put(X, jax.P("batch"))), want)


def test_in_a_loop_every_convolution_has_the_layout_of_the_library():
    w = normal(2, 4, 4, 3, 3) / 4
    f = lambda w: lax.scan(lambda x, w: (jnp.tanh(lax.conv(x, w, (1, 1), "SAME")), None), X, w)[0]
    module = hlocall.load(jax.jit(f).lower(w))
    layouts = re.findall(r"dim_numbers = (.*?), window", text_of(jax.grad(lambda w: module(w).sum()), w))
    assert set(layouts) == {"[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]"}
    assert_close(pulled(module, w), pulled(f, w), 1e-3, 1e-4)


@pytest.mark.parametrize(
    ("groups", "stride", "gap", "padding"), [(4, 1, 1, "SAME"), (4, 2, 2, "VALID"), (2, 2, 1, "SAME")]
)
def test_a_recorded_pullback_has_no_groups_in_the_batch(groups, stride, gap, padding):
    w = normal(4, 4 // groups, 3, 2)
    f = lambda w: jnp.sin(lax.conv_general_dilated(X, w, (stride, 1), padding, None, (gap, 2), None, groups))
    module = hlocall.load(jax.export.export(jax.jit(f))(w))
    assert set(re.findall(r"batch_group_count = (\d+)", text_of(jax.grad(lambda w: module(w).sum()), w))) <= {"1"}
    assert_close(pulled(module, w), pulled(f, w), 1e-3, 1e-4)
