"""A mixture of experts multiplies each row by one matrix."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, normal, text_of
from jax import lax
from passes import refined

from hlocall import hlo_call, load
from hlocall._tuning import choose_grouped_products

X, W, SIZES = normal(11, 3), normal(4, 3, 2), np.int32([[3, 0, 7, 1], [0, 0, 0, 11], [1, 4, 4, 1], [0, 0, 0, 0]])


def text(x=X, w=W):
    return text_of(lax.ragged_dot, x, w, np.zeros(len(w), np.int32), platform="tpu")


def by_rows(x, w, sizes):
    groups = jnp.searchsorted(jnp.cumsum(sizes), jnp.arange(len(x)), side="right")
    return jnp.einsum("rk,rkn->rn", x, w.at[groups].get(mode="fill", fill_value=0))


def gradient(f):
    return jax.value_and_grad(lambda x, w, sizes: jnp.sin(f(x, w, sizes) + 1).sum(), (0, 1))


def test_choose_grouped_products_takes_ragged_rows():
    assert [op.name for op in choose_grouped_products(refined(text())).ops] == ["hlocall.grouped_product"]


def test_empty_groups_and_rows_left_over_to_second_order():
    def derivatives(f):
        second = lambda sizes: jax.jvp(lambda x, w: gradient(f)(x, w, sizes), (X, W), (X[::-1], W[::-1]))
        return jax.jit(jax.vmap(second))(SIZES)

    assert_close(derivatives(load(text())), derivatives(by_rows), 1e-3, 1e-4)


def test_an_expert_with_no_rows_may_be_nan():
    w = W.copy()
    w[[1, 3]] = np.nan
    sizes = np.int32([4, 0, 5, 0])
    assert_close(jax.jit(gradient(load(text())))(X, w, sizes), gradient(by_rows)(X, W, sizes))


def test_the_work_does_not_grow_with_the_experts(on_cpu):
    x, w = np.ones((512, 64), np.float32), np.ones((32, 64, 64), np.float32)
    compiled = jax.jit(load(text(x, w))).lower(x, w, np.zeros(32, np.int32)).compile()
    assert compiled.cost_analysis()["flops"] < 2.5 * 2 * 512 * 64 * 64


@pytest.mark.parametrize("is_mapped", [False, True])
def test_a_tpu_gets_its_own_kernel(is_mapped):
    """Under `vmap` JAX may have no rule for that, and any program that is right will do."""
    wrap, sizes = (lambda f: jax.vmap(f, (None, None, 0)), SIZES) if is_mapped else (lambda f: f, SIZES[2])
    lowered = text_of(wrap(gradient(load(text()))), X, W, sizes, platform="tpu")
    assert is_mapped or lowered.count('chlo.ragged_dot"') + lowered.count("chlo.ragged_dot ") >= 3
    assert_close(list(hlo_call(lowered, X, W, sizes)), jax.tree.leaves(wrap(gradient(by_rows))(X, W, sizes)))
