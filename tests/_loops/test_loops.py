"""Counted loops become scans, and loops whose length depends on data have every derivative."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from derivatives import derivatives, value_and_gradient
from helpers import assert_close, normal, text_of
from jax import lax

from hlocall import HloCallError, _limits, hlo_call


def counting(start, goes_on, step, body, state, dtype=np.int32, unrolled=False):
    """A `while` with a counter, or the same trips taken in Python."""
    i = np.array([start], dtype)
    if not unrolled:
        advance = lambda s: (s[0] + np.array(step).astype(dtype), body(s[0].astype(np.int32), s[1]))
        return lax.while_loop(lambda s: goes_on(s[0]), advance, (i[0], state))[1]
    while goes_on(i[0]):
        state, i = body(jnp.int32(i[0]), state), i + np.array(step).astype(dtype)
    return state


def row(x, i, width=1):
    return lax.dynamic_slice_in_dim(x, i, width, allow_negative_indices=False)


def put(x, rows, i):
    return lax.dynamic_update_slice_in_dim(x, rows, i, 0, allow_negative_indices=False)


def copying(source=lambda i: i, target=lambda i: i, width=1):
    def body(x, i, state):
        total = jnp.sin(state[0] + row(x, source(i), width).sum(0))
        return total, put(state[1], jnp.stack([total * (k + 1) for k in range(width)]), target(i))

    return body


def by_index_vectors(x, i, state):
    total = jnp.sin(state[0] + x.at[i[None]].get(mode="clip")[0])
    return total, state[1].at[i[None]].set(total[None], mode="drop")


def recurrence(x, i, state):
    return state[0], put(state[1], jnp.sin(row(state[1], i - 1)) * row(x, i), i)


def by_columns(x, i, state):
    return state[0], state[1].at[:, i].set(jnp.sin(x.T[i]))


# The counter's start, condition, step and type; the body; and how many xs and ys the scan should have.
COUNTED = {
    "plain": (0, lambda i: i < 6, 1, np.int32, copying(), 2),
    "one-based": (1, lambda i: i <= 6, 1, np.int32, copying(lambda i: i - 1, lambda i: i - 1), 2),
    "downwards": (5, lambda i: i >= 0, -1, np.int16, copying(), 2),
    "unsigned downwards": (5, lambda i: i > 0, -1, np.uint8, copying(), 2),
    "opposite directions": (0, lambda i: i != 6, 1, np.uint8, copying(target=lambda i: 5 - i), 2),
    "part of the buffer": (2, lambda i: i < 5, 1, np.int32, copying(), 2),
    "every other row": (1, lambda i: i < 6, 2, np.int32, copying(), 2),
    "two rows at a time": (4, lambda i: i >= 0, -2, np.int32, copying(width=2), 2),
    "wrapped index": (0, lambda i: i < 6, 1, np.int32, copying(lambda i: (i + 2) % 6, lambda i: 5 * i % 6), 2),
    "wrapped counter": (254, lambda i: i != 2, 1, np.uint8, copying(lambda i: i % 4, lambda i: i % 4), 2),
    "past the end": (2, lambda i: i < 9, 1, np.int32, copying(), 1),
    "overlapping writes": (0, lambda i: i < 5, 1, np.int32, copying(width=2), 1),
    "gather and scatter": (0, lambda i: i < 6, 1, np.int32, by_index_vectors, 2),
    "scatter past the end": (3, lambda i: i < 7, 1, np.int32, by_index_vectors, 1),
    "columns of a view": (0, lambda i: i < 2, 1, np.int32, by_columns, 2),
    "reads what it wrote": (1, lambda i: i < 6, 1, np.int32, recurrence, 1),
    "one trip": (3, lambda i: i < 4, 1, np.int32, copying(), 0),
    "no trip": (3, lambda i: i <= 2, 3, np.uint32, copying(), 0),
}


def scans(jaxpr):
    """For each scan, outermost first, how many of its operands and results have an entry for each trip."""
    for eqn in jaxpr.eqns:
        inner = eqn.params.get("jaxpr") or getattr(eqn.params.get("sealed"), "jaxpr", None)
        if eqn.primitive.name == "scan":
            pairs = zip(eqn.invars + eqn.outvars, inner.in_avals + inner.out_avals, strict=True)
            yield sum(var.aval.ndim > aval.ndim for var, aval in pairs)
        yield from scans(inner) if inner else ()


@pytest.mark.parametrize("name", COUNTED)
def test_counted_loop_is_a_scan_that_equals_its_trips_unrolled(name):
    start, goes_on, step, dtype, body, stacks = COUNTED[name]

    def f(x, buffer, unrolled=False):
        return counting(start, goes_on, step, lambda i, state: body(x, i, state), (x[0], buffer), dtype, unrolled)

    args = normal(6, 2), normal(6, 2, seed=1)
    text = text_of(f, *args)
    call = lambda *args: hlo_call(text, *args)
    assert_close(value_and_gradient(call, *args), value_and_gradient(lambda *args: f(*args, unrolled=True), *args))
    assert sum(scans(jax.make_jaxpr(call)(*args))) == stacks


def test_nested_loops_over_a_matrix_are_nested_scans():
    def f(x):
        inner = lambda i, y: lax.fori_loop(
            0, 4, lambda j, y: lax.dynamic_update_slice(y, jnp.sin(x[i, j])[None, None], (j, i)), y
        )
        return lax.fori_loop(0, 3, inner, jnp.zeros((4, 3)))

    x = normal(3, 4)
    text = text_of(f, x)
    assert_close(value_and_gradient(lambda x: hlo_call(text, x), x), value_and_gradient(lambda x: jnp.sin(x).T, x))
    assert list(scans(jax.make_jaxpr(lambda x: hlo_call(text, x))(x))) == [2, 2]


def test_counter_that_changes_its_step_late_is_not_taken_for_a_steady_one():
    def f(x):
        step = lambda s: (s[0] + jnp.where(s[0] < 1000, 1, 100), s[1] + x)
        return lax.while_loop(lambda s: s[0] < 2000, step, (0, 0 * x))[1]

    text = text_of(f, np.float32(1))
    assert jax.value_and_grad(lambda x: hlo_call(text, x))(np.float32(1)) == (1010, 1010)


def until(goes_on, body, x, bound=None):
    """A `while`, or a scan of `bound` steps with the same result that JAX can differentiate."""
    if bound is None:
        return lax.while_loop(goes_on, body, x)
    step = lambda y, _: (jnp.where(goes_on(y), body(jnp.where(goes_on(y), y, 0.5)), y), None)
    return lax.scan(step, x, length=bound)[0]


def singular_at_the_end(x, rate, bound=None):
    return until(lambda x: x < 9, lambda x: x * (1 + rate) + 0.01 * jnp.sqrt(9 - x), x, bound)


def nested(x, rate, bound=None):
    inner = lambda x: until(lambda y: y < x + 1, lambda y: y + rate + 0.1 * jnp.sin(y), x, bound and 8)
    return until(lambda x: x < 9, inner, x, bound and 12)


def with_capacity(trips, monkeypatch, f, *args):
    """`f`, imported under a lower limit, which also compiles sooner. Its name keeps it from a cache filled before."""
    monkeypatch.setattr(_limits, "LOOP_TRIPS", trips)
    text = re.sub(r"module @\w+", f"module @capacity{trips}", text_of(f, *args))
    return lambda *args: hlo_call(text, *args)


@pytest.mark.parametrize("f", [singular_at_the_end, nested])
def test_data_dependent_loop_has_its_derivatives_for_every_lane_of_a_batch(f, monkeypatch):
    xs, rate = np.float32([0.1, 8.5, 20]), np.float32(0.3)
    call, reference = with_capacity(64, monkeypatch, f, xs[0], rate), (lambda *args: f(*args, bound=40))
    inside = lambda f: jax.jit(jax.vmap(jax.grad(f, (0, 1)), (0, None)))(xs, rate)
    outside = lambda f: jax.jit(jax.grad(lambda *args: jax.vmap(f, (0, None))(*args).sum(), (0, 1)))(xs, rate)
    assert_close((inside(call), outside(call)), (inside(reference), outside(reference)))


def test_data_dependent_loop_has_a_second_derivative(monkeypatch):
    args = np.float32(0.1), np.float32(0.02)  # More trips than one level of the replay holds.
    call = with_capacity(64**2, monkeypatch, singular_at_the_end, *args)
    want = derivatives(lambda *args: singular_at_the_end(*args, bound=200), *args)
    assert_close(derivatives(call, *args), want, 1e-3)


def climb(step, trips):
    return lax.while_loop(lambda s: s[0] < trips, lambda s: (s[0] + 1, jnp.sin(s[1]) + step), (0, step))


def test_gradient_of_a_data_dependent_loop_keeps_a_few_hundred_states_whatever_its_length():
    step = normal(4096)
    text = text_of(climb, step, np.int32(0))
    gradient = jax.jit(jax.grad(lambda step, trips: hlo_call(text, step, trips)[1].sum()))
    assert gradient.lower(step, np.int32(10**6)).compile().memory_analysis().temp_size_in_bytes < 400 * step.nbytes


def test_loop_past_the_capacity_is_an_error_and_not_a_cut_off_gradient(monkeypatch):
    call = with_capacity(64, monkeypatch, climb, np.float32(0), np.int32(0))
    gradient = jax.jit(jax.grad(lambda step, trips: call(step, trips)[::-1], has_aux=True))
    assert gradient(np.float32(0), 64) == (65, 64)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="more than 64 trips"):
        float(gradient(np.float32(0), 70)[0])
    exported = jax.export.export(gradient)(np.float32(0), 0)  # It cannot call the host.
    assert_close([exported.call(np.float32(0), trips) for trips in (64, 70)], [(65, 64), (np.nan, 70)])


@pytest.mark.parametrize("most", [1, 65])
def test_loop_that_reaches_its_most_trips_has_the_gradient_of_them_all(most):
    def f(step):
        return lax.while_loop(lambda s: (s[0] < most) & (s[1] < 1000), lambda s: (s[0] + 1, s[1] + step), (0, step))[1]

    text = text_of(f, np.float32(1))
    assert jax.grad(lambda step: hlo_call(text, step, vjp=False))(np.float32(1)) == most + 1


def test_data_dependent_loops_nested_past_the_limit_run_but_refuse_a_derivative():
    def f(x, depth=_limits.REPLAYED_LOOP_DEPTH + 1):
        return lax.while_loop(lambda x: x < 1, lambda x: f(x, depth - 1), x) if depth else x + 1

    text = text_of(f, np.float32(0))
    assert hlo_call(text, np.float32(0)) == 1
    with pytest.raises(HloCallError, match="nest more than 4 deep"):
        jax.grad(lambda x: hlo_call(text, x, vjp=False))(np.float32(0))
