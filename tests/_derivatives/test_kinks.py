"""A smooth function has its true derivatives on the kinks of its pieces. A true kink keeps its documented slope."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, pulled, text_of
from jax import lax, nn
from passes import refined
from scipy.special import digamma, expit

from hlocall import _derivatives, load
from hlocall._derivatives import kink_sides, kinks

X = np.float32([-1.5, 0, 1, 2])


def imported(f, *args):
    return load(text_of(f, *args))


def slope(f, x):
    return jax.grad(lambda x: jax.tree.leaves(f(x))[0].sum())(x)


def tail(x):
    return jnp.log1p(jnp.exp(-jnp.abs(x)))


def huber(x):
    inner = jnp.minimum(jnp.abs(x), 1)
    return inner * (jnp.abs(x) - inner / 2)


SMOOTH = {
    "beside an accuracy": (lambda x: (tail(x) + nn.relu(-x), (x > 0).mean()), -expit(-X)),
    "beside a relu": (lambda x: (tail(x) + nn.relu(-x), nn.relu(x)), -expit(-X)),
    "sharp softplus": (lambda x: jnp.maximum(x, 0) + tail(2 * x) / 2, expit(2 * X)),
    "elu of two maxima": (lambda x: jnp.maximum(x, 0) + jnp.expm1(-jnp.maximum(-x, 0)), np.exp(np.minimum(X, 0))),
    "summed apart": (lambda x: nn.relu(x).sum() + tail(x).reshape(2, 2).T.sum(), expit(X)),
    "signed logarithm": (lambda x: jnp.sign(x) * jnp.log1p(jnp.abs(x)), 1 / (1 + abs(X))),
    "huber": (huber, np.clip(X, -1, 1)),
    "clip and its remainders": (lambda x: jnp.clip(x, 0, 1) + nn.relu(x - 1) - nn.relu(-x), np.ones_like(X)),
    "in a loop": (lambda x: lax.fori_loop(0, 3, lambda _, y: nn.relu(y) - nn.relu(-y), x), np.ones_like(X)),
}
KINKED = {
    "relu": (nn.relu, [0, 0, 1, 1]),
    "relu twice": (lambda x: nn.relu(x) + 2 * nn.relu(x), [0, 0, 3, 3]),
    "relu of a relu": (lambda x: nn.relu(nn.relu(x)), [0, 0, 1, 1]),
    "maximum": (lambda x: jnp.maximum(x, 1), [0, 0, 0.5, 1]),
    "clip": (lambda x: jnp.clip(x, 0, 1), [0, 0.5, 0.5, 0]),
    "a jump": (lambda x: jnp.where(x > 0, 1 + x, 0) + jnp.where(x < 0, x - 1, 0), [1, 0, 1, 1]),
}


@pytest.mark.parametrize("name", SMOOTH | KINKED)
def test_slope_on_the_kinks(name):
    f, want = (SMOOTH | KINKED)[name]
    assert_close(slope(imported(f, X), X), np.float32(want))


@pytest.mark.parametrize("name", list(SMOOTH | KINKED)[::2])
def test_slope_is_the_same_where_the_side_is_sought_apart(name, monkeypatch):
    """A long expression does that in a loop, which takes no trip for the lane that hits no kink."""
    monkeypatch.setattr(kink_sides, "_MOST_FUSED", 0)
    f, want = (SMOOTH | KINKED)[name]
    module = load(text_of(f, X) + "// A text that no other test has traced.")
    slopes = jax.vmap(functools.partial(slope, module))(np.stack([X, X + 0.3]))
    assert_close(slopes, np.float32([want, slope(f, X + 0.3)]), atol=2e-6)


def test_a_kink_sees_its_operand_move_where_that_is_discarded():
    def f(x):  # The two products are equal, but only the second is guarded.
        u, v = 2 * (x * jnp.cos(x)) - x, x - 2 * (jnp.cos(x) * x)
        return jnp.maximum(u, 0) - jnp.where(v > 0, v, 0)

    assert_close(slope(imported(f, X), X), 2 * (np.cos(X) - X * np.sin(X)) - 1)


def test_second_derivative_on_a_kink():
    f = imported(SMOOTH["sharp softplus"][0], X)
    assert_close(slope(functools.partial(slope, f), X), 2 * expit(2 * X) * expit(-2 * X))


@pytest.mark.parametrize("f, curvature", [(lambda r: jnp.exp(-(r**2) / 2), -1), (lambda r: r * r, 2), (jnp.cos, -1)])
def test_smooth_function_of_a_norm_has_its_hessian_at_zero(f, curvature):
    zero = np.zeros(3, np.float32)
    assert_close(jax.hessian(imported(lambda x: f(jnp.linalg.norm(x)), zero))(zero), curvature * np.eye(3))


@pytest.mark.parametrize("f", [lambda x: 1 / (1 + jnp.exp(-x)), nn.sigmoid])
def test_narrow_sigmoid_keeps_its_tails(f):
    x = np.array([7, -7], jnp.bfloat16)
    assert_close(slope(imported(f, x), x), np.full(2, expit(7) * expit(-7)), 0.05, 0)


def test_idiom_spans_a_long_callee_that_is_called_twice():
    denominator = jax.jit(lambda x: 1 + jnp.exp(-functools.reduce(lambda x, _: x * 2 / 2, range(40), x)))
    x = np.float32([-200, 0])
    got = slope(imported(lambda x: 1 / denominator(x) + 1 / denominator(x + 1), x), x)
    assert_close(got, np.float32([0, 0.25 + expit(1) * expit(-1)]))


def test_an_expression_too_large_to_compile_keeps_its_own_slopes_and_warns(monkeypatch):
    def f(x):
        return sum(jnp.abs(x * k) for k in np.arange(2, 68, dtype=np.float32))

    monkeypatch.setattr(kinks, "_MOST_OPS", 100)
    with pytest.warns(UserWarning, match="too many kinks"):
        assert_close(pulled(imported(f, X), X), pulled(f, X))


def test_many_kinks_of_a_short_expression_are_aligned():
    def f(x):
        return sum(nn.relu(x * k) - nn.relu(x * -k) for k in np.arange(2, 36, dtype=np.float32))

    assert_close(pulled(imported(f, X), X, np.ones_like(X))[1], np.full(4, sum(range(2, 36))))


def test_many_terms_that_are_summed_apart_take_one_side():
    def f(x):
        return sum(jnp.abs(x * k).sum() - 2 * nn.relu(x * k).sum() for k in np.arange(2, 8, dtype=np.float32))

    assert_close(slope(imported(f, X), X), np.full(4, -sum(range(2, 8))))


def test_the_knots_of_a_spline_keep_their_own_slopes():
    def f(x):
        return sum(nn.relu(k - x).sum() + nn.relu(2 * x - 2 * k - 12).sum() for k in np.arange(-3, 3, dtype=np.float32))

    assert_close(slope(imported(f, X), X), slope(f, X))


def unrolled(step, read, count):
    def f(x):
        v, states = x, []
        for _ in range(count):
            states.append(v := step(v, x))
        return read(states)

    return f


FACTORS = map(float, itertools.count(2))
# Each smooth step has a twin without kinks.
STEPS = {
    "two relus": (lambda v, x: nn.relu(v * 0.9 + x) - nn.relu(-(v * 0.9 + x)), lambda v, x: v * 0.9 + x),
    "two selects": (
        lambda v, x: jnp.where(v > 0, jnp.sin(v), 0) + jnp.where(v < 0, jnp.sin(v), 0),
        lambda v, x: jnp.sin(v),
    ),
}
READERS = {
    "each state": lambda states: jnp.stack(states).sum(0),
    "pieces of each": lambda states: sum(nn.relu(v).sum() - nn.relu(-v).sum() for v in states),
    "a test of each": lambda states: states[-1] + sum(jnp.where(v > 9, states[0], 0).sum() for v in states),
}


@pytest.mark.parametrize(
    "name, reader",
    [("two relus", "each state"), ("two relus", "pieces of each"), ("two selects", "a test of each")],
)
def test_a_long_recurrence_of_smooth_steps_has_its_slope_on_the_kinks(name, reader):
    (step, twin), read = STEPS[name], READERS[reader]
    want = slope(unrolled(twin, sum if "pieces" in reader else read, 7), X)
    assert_close(pulled(imported(unrolled(step, read, 7), X), X, 1 + 0 * read([X]))[1], want)


@pytest.mark.parametrize(
    "step",
    [
        lambda v, x: jnp.where(v * x + 0.3 > 1, 0, v * x + 0.3),
        lambda v, x: v - 0.01 * x * v * jnp.abs(v),
        lambda v, x: v + x * v / jnp.linalg.norm(v) ** 2,
        lambda v, x: v + jnp.abs(x * next(FACTORS)),
        STEPS["two relus"][0],
    ],
    ids=["a spiking neuron", "quadratic drag", "a norm", "a running total", "two relus"],
)
@pytest.mark.parametrize("reader", ["each state", "pieces of each"])
def test_wrapping_a_recurrence_takes_ops_in_proportion_to_its_steps(step, reader):
    def size(count):
        block = _derivatives.recover_idioms(refined(text_of(unrolled(step, READERS[reader], count), X)))
        block = _derivatives.guard_discarded_work(block)
        return len(list(_derivatives.align_kinks(_derivatives.restore_curvature_of_norms(block)).walk()))

    assert size(40) < 2.2 * size(20)


def test_a_kink_that_is_spelled_twice_keeps_its_convention():
    def f(x, y):
        clamped = lambda x: jax.lax.clamp(0.0, x, 1.0)
        return nn.relu(clamped(x) + y) - nn.relu(-(clamped(x.T).T + y))

    x, y = np.ones((2, 2), np.float32), -np.ones((2, 2), np.float32)
    module = imported(f, x, y)
    assert_close(jax.grad(lambda x, y: module(x, y).sum(), (0, 1))(x, y), (0 * x, x))


def test_a_long_library_function_is_not_copied_for_each_side_of_a_kink():
    def log_gamma(x):
        return jax.scipy.special.gammaln(x)

    def masked(x):
        is_inside = (x > 0) & (x * x < 9)
        return jnp.where(is_inside, log_gamma(jnp.where(is_inside, x, 1)), 0)

    x = np.float32([0, 0.5, 2, 3])
    modules = [load(jax.export.export(jax.jit(f), platforms=["tpu"])(x).mlir_module()) for f in (log_gamma, masked)]
    alone, beside_kinks = (len(jax.jit(lambda x, m=m: jax.jvp(m, [x], [x])).lower(x).as_text()) for m in modules)
    assert beside_kinks < 2 * alone
    assert_close(slope(modules[1], x), np.float32([0, digamma(0.5), digamma(2), 0]))


def test_a_kink_in_another_result_moves_no_tie_through_a_transpose():
    def f(x, y):
        least = jnp.minimum(x.T, y.T).T - x
        return least, lax.clamp(0.0, least, 1.0)

    x = np.ones((2, 2), np.float32)
    module = imported(f, x, x)
    assert_close(jax.grad(lambda y: module(x, y)[0].sum())(x), x / 2)
