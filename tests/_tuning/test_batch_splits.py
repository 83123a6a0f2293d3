"""With the batch and the weights split over one axis of a mesh, activations stay split by batch."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, normal, text_of
from passes import refined

from hlocall import load
from hlocall._tuning import keep_batches_split

W, X = [normal(64, 32) / 4, normal(96, 64) / 4], normal(4, 5, 32)


def network(weights, x):
    return jax.nn.log_softmax(jnp.tanh(x @ weights[0].T) @ weights[1].T)


def test_keep_batches_split_marks_each_matrix_of_weights():
    block = keep_batches_split(refined(text_of(network, W, X)), (("data", 4),))
    assert [op.type.shape for op in block.ops if op.name == "hlocall.yields_sharding"] == [(32, 64), (64, 96)]


@pytest.mark.parametrize("shape", [(4, 1), (2, 2)])
def test_no_device_holds_the_whole_batch_or_a_copy_of_the_weights(shape):
    mesh = jax.sharding.Mesh(np.reshape(jax.devices("cpu"), shape), ("data", "model"))
    weights = [jax.NamedSharding(mesh, jax.P(*axes)) for axes in (("model", "data"), ("data", "model"))]
    args = jax.device_put((W, X), (weights, jax.NamedSharding(mesh, jax.P("data"))))
    gradient = lambda f, **options: jax.jit(jax.grad(lambda w, x: jnp.sin(f(w, x)).sum()), **options)
    compiled = gradient(load(text_of(network, W, X)), out_shardings=weights).lower(*args).compile()
    assert not re.findall(r"f32\[(?:4,5|20|2,\d\d),\d+\]", compiled.as_text())
    assert_close(compiled(*args), gradient(network)(W, X), 1e-3, 1e-4)
