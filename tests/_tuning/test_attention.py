"""Attention in blocks of queries, and in a GPU's fused kernel."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, normal, text_of
from jax import lax
from passes import refined

from hlocall import _derivatives, _tuning, export, hlo_call, load
from hlocall._tuning import cudnn_attention, row_blocks

LENGTH = 37  # Two small blocks, and some rows more.


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(row_blocks, "ROWS", 16)


def scores_of(q, k):
    return jnp.einsum("bqhd,bkhd->bhqk", q, k)


def weighted(scores, v, softmax=jax.nn.softmax):
    return jnp.einsum("bhqk,bkhd->bqhd", softmax(scores).astype(v.dtype), v)


def places(q):
    return jnp.arange(q.shape[1])[:, None], jnp.arange(q.shape[1])[None]


def masked(mask, scores, fill=-np.inf):
    return jnp.where(jnp.broadcast_to(mask, scores.shape), scores, np.array(fill, scores.dtype))


def capped(q, k, v):
    rows, columns = places(q)
    return weighted(masked(abs(rows - columns) < 9, 3 * jnp.tanh(scores_of(q, k) / 3), -1e9), v)


def biased(q, k, v):
    rows, columns = places(q)
    return weighted(scores_of(q, k) + v[0, :, 0, 0][abs(rows - columns)][None, None], v)


def with_empty_rows(q, k, v):
    scores = masked(places(q)[0] > places(q)[1] + 20, scores_of(q, k))
    is_empty = (scores == -np.inf).all(-1, keepdims=True)
    return weighted(scores, v, lambda x: masked(~is_empty, jax.nn.softmax(masked(~is_empty, x, 0)), 0))


def with_sink(q, k, v):
    sink = lambda x: jnp.concatenate([x, jnp.broadcast_to(v[0, 0, 0, 0], (*x.shape[:-1], 1))], -1)
    return weighted(scores_of(q, k), v, lambda x: jax.nn.softmax(sink(x))[..., :-1])


def flattened(q, k, v, mask=True):
    """As torch-mlir writes it, with the batch and the heads on one axis for each product."""
    (b, n, h, _), flat = q.shape, lambda x: lax.collapse(x.swapaxes(1, 2), 0, 2)
    bias = jnp.triu(jnp.full((n, n), -np.inf, q.dtype), 1)[None, None] if mask else 0
    weights = jax.nn.softmax((flat(q) @ flat(k).mT).reshape(b, h, n, n) / 2 + bias)
    return weights.reshape(b * h, n, n) @ flat(v)


def in_a_loop(q, k, v):
    mask = places(q)[0] >= places(q)[1]
    return lax.scan(lambda q, _: (weighted(masked(mask, scores_of(q, k)), v), None), q, length=2)[0]


def shared_heads(q, k, v, **options):
    return jax.nn.dot_product_attention(q, k[:, :, :1], v[:, :, :1], **options)


def over_queries(q, k, v):
    return weighted(scores_of(q, k), v, lambda x: jax.nn.softmax(x, -2))


def block_of(f, *args):
    return _tuning.fuse_masked_rows(_derivatives.recover_idioms(refined(text_of(f, *args))))


def derivatives(f, args):
    loss = lambda args: jnp.sin(f(*args).astype(np.float32)).sum()
    return jax.jit(lambda args: jax.jvp(jax.value_and_grad(loss), [args], [args[::-1]]))(args)


def arrays(*shape, dtype=np.float32):
    return [jnp.asarray(normal(*shape, seed=seed) / 2, dtype) for seed in range(3)]


GENERAL = [capped, biased, with_empty_rows, with_sink, flattened, in_a_loop, shared_heads]


@pytest.mark.parametrize("f", GENERAL)
def test_attend_in_blocks_leaves_no_array_of_scores(f):
    block = _tuning.attend_in_blocks(block_of(f, *arrays(1, 530, 2, 2)))
    assert max(x.type.size for x in block.values() if x.is_floating) < 2 * 530**2


@pytest.mark.parametrize("f", [biased, with_empty_rows, with_sink, flattened, in_a_loop, over_queries])
def test_blocks_change_no_derivative(f, small_blocks):
    args = arrays(1, LENGTH, 2, 2)
    assert_close(derivatives(load(text_of(f, *args)).checkpointed(), args), derivatives(f, args), 2e-3, 2e-3)


def test_without_checkpoints_only_a_cpu_gets_blocks():
    args = arrays(1, 1100, 1, 2)
    module = load(text_of(capped, *args))
    texts = {platform: text_of(gradient(module), *args, platform=platform) for platform in ("cpu", "tpu")}
    assert ["stablehlo.while" in text for text in texts.values()] == [True, False]
    for text in texts.values():
        assert_close(list(hlo_call(text, *args)), jax.tree.leaves(gradient(capped)(*args)), 1e-3, 1e-3)


def test_the_gradient_of_long_attention_keeps_a_fraction_of_the_scores():
    like = jax.ShapeDtypeStruct((1, 8192, 2, 8), np.float32)
    module = load(text_of(capped, like, like, like)).checkpointed()
    compiled = jax.jit(jax.grad(lambda *args: module(*args).sum(), (0, 1, 2))).lower(like, like, like).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * 8192**2 * 4 / 4


def test_the_blocks_add_up_a_gradient_in_32_bits(small_blocks):
    q, v = jnp.zeros((1, 600 * 16, 1, 1), jnp.bfloat16), jnp.zeros((1, 16, 1, 1), jnp.bfloat16)
    module = load(text_of(lambda q, v: weighted(scores_of(q, v).astype(np.float32), v), q, v)).checkpointed()
    assert set(jax.grad(lambda v: module(q, v).astype(np.float32).sum())(v).ravel().tolist()) == {600}


def has_cudnn():
    return float(getattr(jax.devices()[0], "compute_capability", 0)) >= 8


@pytest.fixture
def kernel_calls(monkeypatch, request):
    """JAX documents one meaning for both of its implementations. So XLA's stands in where cuDNN's is missing."""
    calls, implementation = [], "cudnn" if has_cudnn() and "on_cpu" not in request.fixturenames else "xla"

    def attend(q, k, v, **settings):
        calls.append((q.shape, k.shape, settings["is_causal"]))
        return jax.nn.dot_product_attention(q, k, v, implementation=implementation, **settings)

    monkeypatch.setattr(cudnn_attention, "_attend", attend)
    monkeypatch.setattr(cudnn_attention, "_has_kernel", lambda context: True)
    with jax.numpy_dtype_promotion("standard"):  # JAX's own gradient needs it.
        yield calls


def with_mask(mask, fill=-np.inf):
    return lambda q, k, v: weighted(masked(mask(*places(q), q), scores_of(q, k).astype(np.float32) * 0.7, fill), v)


def with_heads_swapped(q, k, v):
    return weighted(scores_of(q, k).swapaxes(0, 1), v)


HALVES = arrays(2, 128, 2, 8, dtype=jnp.bfloat16)
# For each form, whether the kernel is called as causal, or None if it may not be called.
FORMS = {
    "plain": (lambda q, k, v: weighted(scores_of(q, k), v), False),
    "shared_heads": (functools.partial(shared_heads, is_causal=True), True),
    "flattened": (flattened, True),
    "in_a_loop": (in_a_loop, True),
    "packed": (with_mask(lambda i, j, q: (i >= j) & (jnp.cumsum(i < 0, 0) == jnp.cumsum(j < 0, 1))), True),
    "keeps_all": (with_mask(lambda i, j, q: i + j >= 0), False),
    "strict": (with_mask(lambda i, j, q: i > j, -1e38), None),
    "reversed": (with_mask(lambda i, j, q: i <= j), None),
    "one_more": (with_mask(lambda i, j, q: (i >= j) | (i + 127 == j)), None),
    "window": (with_mask(lambda i, j, q: (i >= j) & (i < j + 100)), None),
    "weak_fill": (with_mask(lambda i, j, q: i >= j, -3), None),
    "from_data": (with_mask(lambda i, j, q: (i >= j) | (q[0, 0, 0, 0] < 99)), None),
    "capped": (capped, None),
    "over_queries": (over_queries, None),
    "heads_swapped": (with_heads_swapped, None),
}


def gradient(f):
    return jax.jit(jax.value_and_grad(lambda *args: jnp.sin(f(*args).astype(np.float32)).mean() * 4096, (0, 1, 2)))


def assert_near(got, want):
    """Up to the rounding of 16 bits, in each array as a whole."""
    for a, b in zip(*map(jax.tree.leaves, (got, want)), strict=True):
        a, b = np.float64(a), np.float64(b)
        assert np.linalg.norm(a - b) <= 0.04 * np.linalg.norm(b) + 1


def test_fuse_attention_leaves_one_op_between_the_arrays():
    block = _tuning.fuse_attention(block_of(FORMS["packed"][0], *HALVES))
    assert [op.name for op in block.ops] == ["hlocall.attention", "stablehlo.transpose"]


@pytest.mark.parametrize("name", FORMS)
def test_the_kernel_takes_only_what_it_computes(name, kernel_calls):
    f, is_causal = FORMS[name]
    ours = gradient(load(text_of(f, *HALVES))).lower(*HALVES)
    if is_causal is not None:
        assert_near(ours.compile()(*HALVES), gradient(f)(*HALVES))
    assert {call[2] for call in kernel_calls} == {is_causal} - {None}


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: lambda *args: derivatives(f, list(args)),
        lambda f: jax.jit(jax.grad(lambda q, k, v: (gradient(f)(q, k, v)[1][1].astype(np.float32) ** 2).sum(), (0, 2))),
        lambda f: lambda q, k, v: jax.vmap(gradient(f), (1, None, 0))(jnp.stack([q, k, v], 1), k, jnp.stack([v, q, k])),
        lambda f: gradient(jax.checkpoint(lambda q, k, v: f(lax.stop_gradient(q), k, v))),
    ],
    ids=["forward_over_reverse", "reverse_twice", "vmap", "checkpoint"],
)
def test_transformations_of_the_kernel(transform, kernel_calls):
    f = FORMS["shared_heads"][0]
    assert_near(transform(load(text_of(f, *HALVES), vjp=False).checkpointed())(*HALVES), transform(f)(*HALVES))
    assert kernel_calls


def test_devices_that_the_batch_leaves_over_share_the_heads(kernel_calls, on_cpu):
    f, mesh = FORMS["packed"][0], jax.sharding.Mesh(np.reshape(jax.devices("cpu"), (2, 2)), ("data", "model"))
    sharding, module = jax.NamedSharding(mesh, jax.P("data", None, "model")), load(text_of(f, *HALVES))
    for got in (
        gradient(module)(*jax.device_put(HALVES, sharding)),
        jax.jit(gradient(module), in_shardings=sharding)(*HALVES),
    ):
        assert_near(got, gradient(f)(*HALVES))
    assert {call[0] for call in kernel_calls} == {(1, 128, 1, 8)}


@pytest.mark.parametrize("kind", ["Auto", "Explicit", "Manual"])
def test_each_device_gives_the_kernel_its_own_part(kind, kernel_calls, on_cpu):
    f, types = FORMS["packed"][0], (jax.sharding.AxisType["Auto" if kind == "Manual" else kind],)
    mesh = jax.make_mesh((2,), ("data",), types, devices=jax.devices("cpu")[:2])
    module = load(text_of(f, *(x[: 1 if kind == "Manual" else 2] for x in HALVES)))
    if kind == "Manual":
        module = jax.shard_map(module, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))
    want = gradient(f)(*HALVES)
    with jax.set_mesh(mesh):
        compiled = gradient(module).lower(*(args := jax.device_put(HALVES, jax.P("data")))).compile()
        assert_near(compiled(*args), want)
    assert {call[0] for call in kernel_calls} == {(1, 128, 2, 8)}
    assert "all-gather" not in compiled.as_text()


def test_without_such_a_gpu_the_ops_run_and_are_exported():
    f = FORMS["packed"][0]
    module = load(text_of(f, *HALVES))
    assert_near(hlo_call(export(module, *HALVES), *HALVES), f(*HALVES))
    assert "cudnn" not in jax.export.export(gradient(module), platforms=["cuda"])(*HALVES).mlir_module()
    assert_near(gradient(module)(*HALVES), gradient(f)(*HALVES))


@pytest.mark.parametrize("name", ["plain", "shared_heads", "flattened", "packed"])
def test_a_gpu_runs_the_real_kernel(name):
    f, args = FORMS[name][0], arrays(2, 256, 4, 64, dtype=jnp.bfloat16)
    if not has_cudnn():
        pytest.skip("cuDNN's attention needs a recent GPU")
    with jax.numpy_dtype_promotion("standard"):
        ours = gradient(load(text_of(f, *args)))
        assert "cudnn" in ours.lower(*args).as_text()
        assert_near(ours(*args), gradient(f)(*args))
