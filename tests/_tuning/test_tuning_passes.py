"""The ops that each pass of the tuning puts in. The files beside this one test values and derivatives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from helpers import normal, text_of
from jax import lax
from passes import refined

from hlocall import _derivatives, _tuning

IMAGE = normal(2, 6, 6, 4)


def block_of(f, *args):
    return _derivatives.recover_idioms(refined(text_of(f, *args)))


def names(block):
    return [op.name.removeprefix("stablehlo.") for op in block.ops]


def test_choose_convolutions_takes_a_depthwise_one():
    f = lambda x, w: lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "OIHW", "NHWC"), 4)
    assert names(_tuning.choose_convolutions(block_of(f, IMAGE, normal(4, 1, 3, 3)), False)) == ["hlocall.convolution"]


def test_choose_pooling_takes_a_small_window():
    f = lambda x: lax.reduce_window(x, -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    assert names(_tuning.choose_pooling(block_of(f, IMAGE))) == ["hlocall.pool"]


def test_unbatch_products_drops_the_copies():
    f = lambda x, w: lax.batch_matmul(x, lax.broadcast(w, [2]))
    block = block_of(f, normal(2, 3, 4), normal(4, 5))
    assert names(_tuning.unbatch_products(block)) == ["reshape", "dot_general", "reshape"]


def test_fuse_masked_rows_leaves_one_op():
    f = lambda x: jnp.where(jnp.broadcast_to((x == -np.inf).all(-1, keepdims=True), x.shape), 0, jax.nn.softmax(x))
    assert names(_tuning.fuse_masked_rows(block_of(f, IMAGE))) == ["hlocall.safe_softmax"]


def test_add_checkpoints_cuts_a_chain():
    block = block_of(lambda x: functools.reduce(lambda x, _: jnp.sin(x), range(16), x), IMAGE)
    assert names(_tuning.add_checkpoints(block)).count("hlocall.checkpoint") > 1
