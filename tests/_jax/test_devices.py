"""Sharded arguments, several processes, and lowering for devices that need not be here."""

import re
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, normal, text_of
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from hlocall import hlo_call, load

W, X = normal(4, 4), normal(8, 4)


def network(w, x):
    def step(h, _):
        return jax.nn.softmax(h @ w) + jax.nn.relu(x), None

    return lax.scan(step, x, length=2)[0]


def gradients(f):
    return jax.jit(jax.grad(lambda w, x: jnp.sum(f(w, x) ** 2), (0, 1)))


def mesh_of(kind):
    return jax.make_mesh((4,), ("data",), axis_types=(kind,), devices=jax.devices("cpu"))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("way", ["jit", "vmap", "shard_map"])
def test_sharded_batch_is_never_gathered(kind, way):
    mesh = mesh_of(kind)
    f = {
        "jit": lambda: load(text_of(network, W, X)),
        "vmap": lambda: jax.vmap(load(text_of(network, W, X[0])), (None, 0)),
        "shard_map": lambda: jax.shard_map(
            load(text_of(network, W, X[:2])), mesh=mesh, in_specs=(P(), P("data")), out_specs=P("data")
        ),
    }[way]()
    x = jax.device_put(X, NamedSharding(mesh, P("data")))
    assert jax.jit(f)(W, x).sharding.is_equivalent_to(x.sharding, 2)
    assert_close(gradients(f)(W, x), gradients(network)(W, X))
    assert "all-gather" not in gradients(f).lower(W, x).compile().as_text()


def test_gradient_inside_shard_map_is_summed_over_devices():
    module, mesh = load(text_of(network, W, X[:2])), mesh_of(AxisType.Auto)
    local = jax.grad(lambda w, x: lax.psum(jnp.sum(module(w, x) ** 2), "data"))
    got = jax.shard_map(local, mesh=mesh, in_specs=(P(), P("data")), out_specs=P())(W, X)
    assert_close(got, gradients(network)(W, X)[0])


def test_pmap():
    got = jax.pmap(load(text_of(network, W, X[:2])), in_axes=(None, 0), backend="cpu")(W, X.reshape(4, 2, 4))
    assert_close(np.reshape(got, X.shape), network(W, X))


def everything(w, x):
    grown = lax.while_loop(lambda v: jnp.sum(v * v) < 100, lambda v: 2 * v, network(w, x))
    pooled = lax.reduce_window(jnp.sort(grown, 0), -np.inf, lax.max, (2, 1), (2, 1), "VALID")
    return jnp.linalg.solve(w, jnp.cumsum(pooled, 0)[jnp.argmax(w, 0)]) + lax.lgamma(w)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_gradient_that_another_device_gets_is_right(platform):
    """The text is run here, against the gradient of native JAX. A kernel that only a CPU has would be named in it."""
    text = text_of(gradients(load(text_of(everything, W, X), vjp=False)), W, X, platform=platform)
    assert not re.findall(r"custom_call @(?:lapack|\w*cpu|\w*callback)", text)
    want = jax.jacfwd(lambda w, x: jnp.sum(everything(w, x) ** 2), (0, 1))(W, X)
    assert_close(tuple(hlo_call(text, W, X)), want, 1e-3, 1e-3)


WORKER = """
import sys
import jax, numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from hlocall import hlo_call

folder, address, rank = sys.argv[1], sys.argv[2], int(sys.argv[3])
jax.config.update("jax_platforms", "cpu")
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address, initialization_timeout=120)
text, w, x = open(f"{folder}/module.mlir").read(), np.load(f"{folder}/w.npy"), np.load(f"{folder}/x.npy")
rows = NamedSharding(Mesh(jax.devices(), ("data",)), PartitionSpec("data"))
batch = jax.make_array_from_process_local_data(rows, np.split(x, 2)[rank])
gradient = jax.jit(jax.grad(lambda w, x: (hlo_call(text, w, x) ** 2).sum()))(w, batch)
np.save(f"{folder}/gradient{rank}.npy", gradient.addressable_data(0))
"""


def test_data_parallel_gradient_across_two_processes(tmp_path):
    (tmp_path / "module.mlir").write_text(text_of(network, W, X))
    np.save(tmp_path / "w.npy", W)
    np.save(tmp_path / "x.npy", X)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    workers = [subprocess.Popen([sys.executable, "-c", WORKER, tmp_path, address, rank]) for rank in "01"]
    try:
        assert [worker.wait(240) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    for rank in "01":
        assert_close(np.load(tmp_path / f"gradient{rank}.npy"), gradients(network)(W, X)[0])
