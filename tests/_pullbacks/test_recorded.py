"""A module with a pullback has its producer's derivatives. The reference is always the native function."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from derivatives import derivatives, value_and_gradient
from helpers import assert_close, lowered, normal, text_of, xla
from jax import lax

from hlocall import HloCallError, _limits, export, hlo_call, load

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X, W = normal(3), normal(3, 3)


def held(x):
    return jnp.sin(x) * lax.stop_gradient(x)


@jax.custom_vjp
def clipped(x):
    return x


clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.5, 0.5),))


def solved(k):
    return jax.scipy.sparse.linalg.cg(lambda u: -jnp.diff(k * jnp.diff(jnp.pad(u, 1))), jnp.ones(4), tol=1e-6)[0]


def recurrent(h, xs):
    return lax.scan(lambda h, x: (jnp.tanh(W @ held(h) + x),) * 2, h, xs)


def live(f, *args):
    return jax.export.export(jax.jit(f))(*args)


def saved(f, *args, order=2):
    return bytes(live(f, *args).serialize(vjp_order=order))


def paired(f, *args):
    pullback = lambda args, cotangent: jax.vjp(f, *args)[1](cotangent)
    return load(text_of(f, *args), vjp=text_of(pullback, args, f(*args)))


def gradient(f, *args):
    return jax.grad(lambda x: sum(y.sum() for y in jax.tree.leaves(f(x, *args[1:]))))(args[0])


SOURCES = {
    "live": lambda f, *args: load(live(f, *args)),
    "saved": lambda f, *args: load(saved(f, *args)),
    "pair": paired,
    "given export": lambda f, *args: load(text_of(f, *args), vjp=live(f, *args).vjp()),
    "exported text": lambda f, *args: load(export(f, *args)),
}


@pytest.mark.parametrize("source", SOURCES)
def test_each_source_and_its_pickle_have_the_producers_gradient(source):
    module = SOURCES[source](recurrent, X, W)
    restored = pickle.loads(pickle.dumps(module))
    assert restored == module
    for f in module, restored:
        assert_close(value_and_gradient(f, X, W), value_and_gradient(recurrent, X, W))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.jacfwd(jax.jacfwd(f)),
        lambda f: jax.jacrev(jax.jacfwd(f)),
        lambda f: jax.hessian(f),
        lambda f: lambda x: jax.vmap(lambda w: gradient(f, x * w))(W),
        lambda f: jax.grad(lambda x: jax.vmap(lambda w: f(x * w), 1, 1)(W)[1].sum()),
        lambda f: jax.grad(lambda x: lax.scan(jax.checkpoint(lambda x, _: (f(x), None)), x, length=2)[0].sum()),
        lambda f: lambda x: jax.linear_transpose(jax.linearize(f, x)[1], x)(x),
    ],
    ids="forward-forward reverse-forward hessian vmap-grad grad-vmap scan linearize".split(),
)
def test_transformations_are_native(transform):
    f = lambda x: held(W @ x)
    assert_close(jax.jit(transform(load(saved(f, X))))(X), jax.jit(transform(f))(X))


def test_second_derivatives_are_native():
    f = lambda x: held(W @ x)
    assert_close(derivatives(load(saved(f, X)), X), derivatives(f, X))


def test_a_live_export_has_every_order_and_its_pickle_the_first_two():
    nth = lambda f, n: nth(jax.grad(f), n - 1) if n else f(np.float32(0.7))
    module = load(live(held, np.float32(0)))
    assert_close(nth(module, 3), nth(held, 3))
    assert_close(nth(pickle.loads(pickle.dumps(module)), 2), nth(held, 2))


def test_exports_that_differ_only_in_their_rules_are_not_equal():
    def scaled(factor):
        f = jax.custom_jvp(lambda x: x)
        f.defjvps(lambda t, y, x: t * factor)
        return load(live(f, X))

    first, second = (scaled(factor) for factor in (2.0, 3.0))
    assert first != second


def test_an_unmapped_weight_sums_its_gradient_over_a_batch():
    f = lambda w, x: held(w @ x)
    batched = lambda f: gradient(lambda w: jax.vmap(f, (None, 0))(w, normal(5, 3)), W)
    assert_close(batched(paired(f, W, X)), batched(f))


@pytest.mark.parametrize(
    ("f", "x"),
    [
        (solved, np.float32([1, 2, 1, 3, 1])),
        (lambda x: jnp.sin(clipped(x * x)) * 2, X),
        (lambda x: jnp.fft.fft(lax.stop_gradient(x) * x), (X + 1j * W[0]).astype(np.complex64)),
    ],
    ids=["solver", "not linear", "complex"],
)
def test_forward_mode_agrees_with_the_producers_reverse_mode(f, x):
    y, pull = jax.vjp(f, x)
    units = np.eye(len(y), dtype=y.dtype)
    along = lambda units: np.array([np.real(pull(unit)[0] @ x) for unit in units])
    want = along(units) + (1j * along(-1j * units) if np.iscomplexobj(y) else 0)
    assert_close(jax.jvp(paired(f, x), [x], [x])[1], want, 1e-3, 1e-4)


def test_forward_mode_by_elements_takes_complex_results():
    @jax.custom_vjp
    def f(x):
        return jnp.exp(1j * x.astype(np.complex64))

    f.defvjp(lambda x: (f(x), x), lambda x, g: (lax.cond(g.real.sum() > 9, lambda: x, lambda: (1j * f(x) * g).real),))
    assert_close(jax.jvp(paired(f, X), [X], [W[0]])[1], 1j * np.exp(1j * X) * W[0])


def test_forward_mode_that_is_too_dear_is_refused_and_a_linear_pullback_has_no_limit(monkeypatch):
    monkeypatch.setattr(_limits, "PULLBACKS_FOR_FORWARD_MODE", 2)
    k = np.float32([1, 2, 2, 3, 1])
    with pytest.raises(HloCallError, match=r"4 elements.*reverse mode"):
        jax.jvp(paired(lambda k: solved(k) * 2, k), [k], [k])
    assert_close(jax.jvp(paired(recurrent, X, W), (X, W), (X, W)), jax.jvp(recurrent, (X, W), (X, W)))


@pytest.mark.parametrize("source", ["live", "saved", "given export", "exported text"])
def test_integers_keys_and_unused_arguments(source):
    f = lambda x, ids, unused, key: (ids + 1, held(x)[ids] * jax.random.uniform(key), x > 0)
    args = X, np.int32([2, 2, 0]), W, jax.random.PRNGKey(0)
    module = SOURCES[source](f, *args)
    total = lambda f: jax.grad(lambda x, unused: f(x, args[1], unused, args[3])[1].sum(), (0, 1))(X, W)
    assert_close(total(module), total(f))


def test_dynamic_sizes_and_columns():
    f = lambda x: held(x).sum(1) / x.shape[0]
    source = saved(f, jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 3"), np.float32), order=1)
    for x in normal(2, 3), normal(5, 3):
        assert_close(gradient(load(source, layout="col"), x.T), gradient(f, x).T)


def two_results(x):
    return held(x), jnp.sqrt(x).sum() * x


@pytest.mark.parametrize(
    "f",
    [
        two_results,
        lambda x: lax.cond(x[1] > 0, two_results, lambda x: (x, x), x),
        lambda x: lax.scan(lambda h, _: two_results(h), x, length=2),
        lambda x: lax.fori_loop(0, 2, lambda _, c: (held(c[0]), jnp.sqrt(c[1]) * c[0]), (x, x)),
    ],
    ids=["plain", "branch", "stacked", "carried"],
)
def test_a_result_that_is_not_used_adds_no_nan(f):
    x = np.float32([0, 1, 2])
    assert_close(gradient(lambda x: load(saved(f, x, order=1))(x)[0], x), gradient(lambda x: f(x)[0], x))


def test_64_bits_inside_a_pullback_need_no_switch():
    with jax.enable_x64(True):
        f = lambda x: held(x.astype(np.float64) + 1e4).astype(np.float32)
        exported, want = live(f, X), gradient(f, X)
    assert_close(gradient(load(exported), X), want)


def test_the_forward_loop_is_run_once():
    loops = lambda f: (
        jax.jit(jax.value_and_grad(lambda *a: (f(*a)[1] ** 2).sum())).lower(X, W).as_text().count("while(")
    )
    assert loops(paired(recurrent, X, W)) == loops(recurrent) == 2


def test_exported_text_with_a_pullback_runs_on_xla_alone():
    f = lambda x: jax.jit(held)(x) + jnp.cumsum(x)
    assert_close(xla(export(f, X))(X), [f(X)])


@pytest.mark.parametrize(
    ("vjp", "message"),
    [
        (text_of(lambda x: x, X), "must take f32.3., f32.3., but it takes f32.3.[.]"),
        (text_of(lambda x, g: g[:2], X, X), "must give f32.3., but it gives f32.2."),
        (True, "vjp= takes the source of a pullback"),
    ],
    ids=["parameters", "results", "no source"],
)
def test_a_pullback_that_does_not_fit_is_refused(vjp, message):
    with pytest.raises(HloCallError, match=message):
        load(text_of(held, X), vjp=vjp)


def test_a_pullback_whose_dynamic_size_is_wrong_is_refused():
    like = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32)
    module = load(live(jnp.sin, like), vjp=live(lambda x, g: jnp.tile(g, 2), like, like))
    with pytest.raises(HloCallError, match=r"gives f32\[6\]"):
        gradient(module, X)


def test_a_pullback_that_jax_cannot_make_is_an_error():
    counted = lambda x, n: lax.fori_loop(0, n, lambda _, x: x * 2, x)
    with pytest.raises(HloCallError, match=r"JAX cannot make.*vjp=False"):
        gradient(load(live(counted, X, 3)), X, 3)
    assert_close(gradient(load(live(counted, X, 3), vjp=False), X, 3), np.full(3, 8))


def test_a_lowering_has_its_own_derivative_only_if_that_loses_no_rule():
    assert_close(gradient(load(saved(jnp.sin, X), lowerings={"stablehlo.sine": jnp.exp}), X), np.exp(X))
    source = saved(lambda x: jax.jit(held)(x) * 2, X)
    assert_close(gradient(load(source, lowerings={"@held": held}), X), 2 * X * np.cos(X))
    with pytest.raises(HloCallError, match=r"A lowering replaces stablehlo.sine.*vjp=False"):
        gradient(load(source, lowerings={"stablehlo.sine": jnp.sin}), X)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: jnp.sin(x * x).sum(),
        lambda x: jax.nn.log_softmax(W @ jax.nn.relu(W @ x))[0],
        lambda x: jnp.log(lax.scan(lambda h, _: (jnp.tanh(W @ h), None), x * x, length=3)[0] + x * x + 1).sum(),
    ],
    ids=["smooth", "network", "loop"],
)
def test_an_order_past_the_recorded_ones_comes_from_the_ops_where_no_rule_is_lost(f):
    assert_close(jax.hessian(load(saved(f, X, order=1)))(X), jax.hessian(f)(X))


@pytest.mark.parametrize(
    "f",
    [
        held,
        lambda x: clipped(x * x) * 1e-3,
        lambda x: jnp.where(x > 50, held(x), x * x),
        lambda x: lax.cond(x[0] > 50, held, jnp.sin, x),
    ],
    ids=["everywhere", "for large cotangents", "far from the samples", "on a branch"],
)
def test_an_order_past_the_recorded_ones_is_refused_where_a_rule_may_be_lost(f):
    module = load(saved(f, X, order=1))
    assert_close(jax.jacfwd(module)(X), jax.jacrev(f)(X))
    with pytest.raises(HloCallError, match=r"higher derivative.*vjp_order"):
        jax.hessian(module)(X)


def test_a_pullback_may_cover_some_arguments():
    f = lambda p, x: held(p["w"] @ x + p["b"])
    p, named = {"w": W, "b": 2 * X}, lambda g, *args: lowered(g, *args).as_text(debug_info=True)
    of_weights = text_of(lambda p, x, g: jax.vjp(lambda p: f(p, x), p)[1](g), p, X, X)
    module = load(named(f, p, X), vjp=of_weights)
    assert_close(gradient(module, p, X), gradient(f, p, X))
    with pytest.raises(HloCallError, match="no gradient for parameter 2"):
        gradient(lambda x: module(p, x), X)


def test_a_pullback_that_could_cover_either_of_two_arguments_is_refused():
    with pytest.raises(HloCallError, match="whose types tell"):
        load(lowered(lambda a, b: a * b, X, X), vjp=text_of(lambda a, b, g: b * g, X, X, X))


def test_a_weight_that_a_batch_shares_needs_no_gradient_for_each_row():
    f, table, ids = lambda table, ids: held(table[ids]).sum(), normal(50, 4), np.arange(60).reshape(2, 10, 3) % 50
    batched = lambda f: lambda table: jax.vmap(jax.vmap(f, (None, 0)), (None, 0))(table, ids).sum()
    module = load(live(f, table, ids[0, 0]))
    assert "x50x4x" not in jax.jit(jax.grad(batched(module))).lower(table).as_text()
    assert_close(derivatives(batched(module), table), derivatives(batched(f), table))


def test_a_pullback_serves_only_its_own_function():
    source = live(lambda x: jax.jit(held)(x) * 2, X)
    for module in load(source, func="held"), pickle.loads(pickle.dumps(load(source, func="held"))):
        assert_close(gradient(module, X), X * np.cos(X) + np.sin(X))


def test_a_lowering_may_not_close_over_a_tracer_that_the_pullback_does_not_know():
    text, vjp = text_of(jnp.sin, X), text_of(lambda x, g: g, X, X)
    with pytest.raises(HloCallError, match="closes over a tracer"):
        jax.grad(lambda s: hlo_call(text, X, vjp=vjp, lowerings={"stablehlo.sine": lambda x: x * s}).sum())(2.0)


def test_lifted_weights_reach_the_pullback():
    f, other = lambda w, x: held(x @ w), normal(3, 3, seed=1)
    lifted, weights = load(saved(lambda x: f(W, x), X)).lift_weights()
    for module in lifted, pickle.loads(pickle.dumps(lifted)):
        got = derivatives(lambda x, module=module: module(dict.fromkeys(weights, other), x), X)
        assert_close(got, derivatives(lambda x: f(other, x), X))


def test_lifted_weights_have_no_gradient_under_a_pullback_unless_the_ops_are_accepted():
    source = saved(lambda x: jnp.tanh(x @ lax.stop_gradient(W)), X)
    with pytest.raises(HloCallError, match=r"lifted weights.*vjp=False"):
        gradient(*load(source).lift_weights(), X)
    (got,) = gradient(*load(source, vjp=False).lift_weights(), X).values()
    assert_close(got, np.outer(X, 1 - np.tanh(X @ W) ** 2))


def test_a_pullback_with_a_constant_made_from_a_lifted_weight_is_refused():
    module = load(text_of(lambda x: x @ W, X), vjp=text_of(lambda x, g: g @ W.T.copy(), X, X))
    with pytest.raises(HloCallError, match="made from a lifted weight"):
        module.lift_weights()
