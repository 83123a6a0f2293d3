"""What must hold of every generated program, and the decorator that makes a test of a generator.

HLOCALL_FUZZ_EXAMPLES sets how many programs each generator writes, and HLOCALL_FUZZ_SEED which ones.
"""

import os
import re
from typing import NamedTuple

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
from helpers import assert_close, xla
from hypothesis import strategies as st

import hlocall

EXAMPLES = int(os.environ.get("HLOCALL_FUZZ_EXAMPLES", "6"))
SEED = int(os.environ.get("HLOCALL_FUZZ_SEED", "0"))
PROGRAMS_BETWEEN_CLEARINGS = 250  # JAX's caches keep every executable alive.


class NothingJudgedError(AssertionError):
    """A property found nothing to compare. A written case fails on this, and a generated one does not count."""


class Case(NamedTuple):
    text: str  # XLA must be able to compile it as it stands.
    args: tuple  # NumPy arrays of the parameters' own types. Under vmap, each is also read backwards.
    smooth: bool = True  # Whether derivatives are checked. Isolated kinks and jumps do no harm.
    tolerance: float = 1e-4
    reference: object = None  # In place of XLA: a function from the arguments to a list of NumPy arrays.
    twin: str = ""  # The same first result, written in another way.


class Subject:
    """A case, with XLA's results for it."""

    def __init__(self, case):
        self.case, self.args = case, [np.asarray(x) for x in case.args]
        self.module = hlocall.load(case.text, vjp=False)  # A generated program may well subtract a value from itself.
        self.reference = case.reference or self.compiled(case.text)
        self.want = self.reference(*self.args)
        self.moving = [i for i, x in enumerate(self.args) if is_inexact(x)]

    def compiled(self, text):
        """XLA may give an empty result another empty shape than the declared one."""
        run, shapes = xla(text), [entry.shape for entry in self.module.outputs]
        return lambda *args: [x.reshape(s) if 0 in s else x for x, s in zip(run(*args), shapes, strict=True)]

    def __call__(self, *args):
        return jax.tree.leaves(self.module(*args))

    def beside_value(self, function, *more):
        """`function(args, *more)`. The value is checked in the same program, which saves compiling another."""
        value, result = jax.jit(lambda args, *more: (self(*args), function(args, *more)))(self.args, *more)
        assert [x.dtype for x in value] == [x.dtype for x in self.want]
        self.assert_agree(value, self.want)
        return jax.tree.map(np.asarray, result)

    def assert_agree(self, got, want):
        for g, w in zip(got, want, strict=True):
            if is_inexact(w):
                assert_close(g, w, self.case.tolerance, self.case.tolerance)
            else:
                np.testing.assert_array_equal(g, w, strict=True)

    def of_moving(self, args):
        """The function from the inexact arguments to the inexact results, and those arguments."""

        def function(*moving):
            replaced = dict(zip(self.moving, moving, strict=True))
            return list(filter(is_inexact, self(*(replaced.get(i, x) for i, x in enumerate(args)))))

        return function, [args[i] for i in self.moving]


def is_inexact(x):
    return jnp.issubdtype(x.dtype, jnp.inexact)


def wide(x):
    return x.astype(np.complex128 if np.iscomplexobj(x) else np.float64) if is_inexact(x) else x


def directions(arrays, rng):
    def one(x):
        real, imaginary = rng.standard_normal((2, *x.shape))
        return np.asarray(real + 1j * imaginary if np.iscomplexobj(x) else real).astype(x.dtype)

    return [one(x) for x in arrays if is_inexact(x)]


def in_double_precision(text):
    def widened(bits):
        return f"0x{np.float64(np.uint32(int(bits[0], 16)).view(np.float32)).view(np.uint64):016X}"

    return re.sub(r"(?<!: )f32\b", "f64", re.sub(r"\b0x[0-9A-Fa-f]{8}\b", widened, text))


def value_equals_xla(subject, rng):
    subject.beside_value(lambda args: None)


def vmap_equals_a_loop(subject, rng):
    mapped = rng.random(len(subject.args)) < 0.6
    mapped[rng.integers(len(mapped))] = True
    axes = [int(rng.integers(x.ndim + 1)) if m else None for x, m in zip(subject.args, mapped, strict=True)]
    # Reversing keeps an argument within whatever range its generator chose.
    others = [np.array(np.flip(x), order="C") if m else x for x, m in zip(subject.args, mapped, strict=True)]
    stacks = [x if a is None else np.stack([x, y], a) for x, y, a in zip(subject.args, others, axes, strict=True)]
    got = subject.beside_value(lambda _, stacks: jax.vmap(subject, axes)(*stacks), stacks)
    subject.assert_agree(got, list(map(np.stack, zip(subject.want, subject.reference(*others), strict=True))))


def jvp_equals_finite_differences(subject, rng, judges_all=False):
    v, text, step = directions(subject.args, rng), in_double_precision(subject.case.text), 1e-6
    got = subject.beside_value(lambda args, v: jax.jvp(*subject.of_moving(args), v)[1], v)
    reference = subject.reference if text == subject.case.text or subject.case.reference else subject.compiled(text)

    def at(distance):
        shifts = {i: distance * wide(x) for i, x in zip(subject.moving, v, strict=True)}
        args = [np.asarray(wide(x) + shifts[i]) if i in shifts else x for i, x in enumerate(subject.args)]
        return filter(is_inexact, reference(*args))

    judged = total = 0
    for slope, value, *near in zip(got, filter(is_inexact, subject.want), at(-step), at(0), at(step), strict=True):
        left, right = np.diff(near, axis=0) / step
        is_smooth = np.isfinite(value) & np.isfinite(right) & np.isclose(left, right, 1e-3, 1e-3) | judges_all
        tolerance = max(2e-3, 10 * subject.case.tolerance)
        assert_close(slope[is_smooth], ((left + right) / 2)[is_smooth], tolerance, tolerance)
        judged, total = judged + is_smooth.sum(), total + is_smooth.size
    if total and not judged:
        raise NothingJudgedError("no result is smooth at these arguments")


def vjp_is_the_adjoint_of_jvp(subject, rng):
    v, w = directions(subject.args, rng), directions(subject.want, rng)

    def both(args, v, w):
        function, primals = subject.of_moving(args)
        return jax.jvp(function, primals, v)[1], jax.vjp(function, *primals)[1](w)

    def terms(xs, ys):  # JAX pairs complex vectors by the real part of their product, with no conjugate.
        return np.concatenate([[0], *(np.real(wide(x) * wide(y)).ravel() for x, y in zip(xs, ys, strict=True))])

    pushed, pulled = subject.beside_value(both, v, w)
    left, right = terms(pushed, w), terms(v, pulled)
    if not np.isfinite(left).all() or not all(np.isfinite(wide(x)).all() for x in subject.want):
        raise NothingJudgedError("forward mode is not finite at these arguments")
    scale = 1 + np.abs(left).sum() + np.abs(right).sum()
    assert np.isfinite(scale), "reverse mode is not finite, where forward mode is"
    assert abs(left.sum() - right.sum()) <= 10 * subject.case.tolerance * scale


def a_loop_changes_no_second_derivative(subject, rng):
    """Reverse mode twice through the caller's loop, against forward mode twice with no loop around the module.

    What is differentiated is the value and the slope together, as a rule must give both a derivative.
    """
    u, v, w = directions(subject.args, rng), directions(subject.args, rng), directions(subject.want, rng)

    def paired(xs, ys):
        return sum(jnp.real(x * y).sum().astype(float) for x, y in zip(xs, ys, strict=True))

    def both(args, u, v, w):
        function, primals = subject.of_moving(args)

        def in_loop(xs):
            return jax.lax.scan(lambda xs, _: (xs, paired(function(*xs), w)), xs, length=1)[1][0]

        def reverse(xs):
            value, gradient = jax.value_and_grad(in_loop)(xs)
            return value + paired(gradient, v)

        def forward(xs):
            return sum(jax.jvp(lambda xs: paired(function(*xs), w), [xs], [v]))

        terms = [jnp.real(x * y).ravel().astype(float) for x, y in zip(jax.grad(reverse)(primals), u, strict=True)]
        return jnp.concatenate(terms), jax.jvp(forward, [primals], [u])

    terms, (value, want) = subject.beside_value(both, u, v, w)
    if not np.isfinite([value, want, *terms]).all():
        raise NothingJudgedError("a second derivative is not finite at these arguments")
    assert abs(terms.sum() - want) <= 10 * subject.case.tolerance * (1 + np.abs(terms).sum())


def second_derivative_equals_finite_differences(subject, rng):
    """The slope of the gradient, through the module's own loops, where XLA's results are smooth."""
    v, w, step = directions(subject.args, rng), directions(subject.want, rng), 1e-4
    text = in_double_precision(subject.case.text)
    reference = subject.reference if text == subject.case.text or subject.case.reference else subject.compiled(text)

    def curvature(args, v, w):
        function, primals = subject.of_moving(args)

        def along(t):
            results = function(*(x + t.astype(x.dtype) * y for x, y in zip(primals, v, strict=True)))
            return sum(jnp.real(x * y).sum().astype(float) for x, y in zip(results, w, strict=True))

        return jax.jvp(jax.grad(along), [jnp.zeros(())], [jnp.ones(())])[1]

    def at(distance):
        shifts = {i: distance * wide(x) for i, x in zip(subject.moving, v, strict=True)}
        args = [np.asarray(wide(x) + shifts[i]) if i in shifts else x for i, x in enumerate(subject.args)]
        results = zip(filter(is_inexact, reference(*args)), w, strict=True)
        return np.concatenate([np.real(wide(x) * wide(y)).ravel() for x, y in results])

    got = subject.beside_value(curvature, v, w)
    left, middle, right = np.diff([at(k * step) for k in range(-2, 3)], 2, axis=0) / step**2
    tolerance = max(5e-3, 20 * subject.case.tolerance) * (1 + np.abs(middle).sum())
    if not np.isfinite(got) or not (np.abs(left - middle) + np.abs(right - middle)).sum() <= tolerance:
        raise NothingJudgedError("the results are not smooth at these arguments")
    assert abs(got - middle.sum()) <= tolerance


def column_layout_equals_transposing(subject, rng):
    module = hlocall.load(subject.case.text, layout="col")
    got = subject.beside_value(lambda _, args: jax.tree.leaves(module(*args)), [x.T for x in subject.args])
    subject.assert_agree(got, [x.T for x in subject.want])


def export_then_call_is_the_identity(subject, rng):
    layout = str(rng.choice(["row", "col"]))
    text = hlocall.export(subject, *subject.args, layout=layout)
    got = subject.beside_value(lambda args: jax.tree.leaves(hlocall.hlo_call(text, *args, layout=layout)))
    subject.assert_agree(got, subject.want)


def gradient_equals_finite_differences(subject, rng):
    """For a function that is smooth at its arguments, so that every element is judged."""
    jvp_equals_finite_differences(subject, rng, judges_all=True)
    vjp_is_the_adjoint_of_jvp(subject, rng)


def twin_has_the_same_gradient(subject, rng):
    (w,), twin = directions(subject.want[:1], rng), hlocall.load(subject.case.twin, vjp=False)
    gradient = lambda f, args: jax.grad(lambda args: (jax.tree.leaves(f(*args))[0] * w).sum())(args)
    own, other = subject.beside_value(lambda args: (gradient(subject, args), gradient(twin, args)))
    assert np.isfinite(own).all()
    assert_close(other, own, 1e-9, 1e-9)


DERIVATIVES = (jvp_equals_finite_differences, vjp_is_the_adjoint_of_jvp)
SECOND_DERIVATIVES = (a_loop_changes_no_second_derivative, second_derivative_equals_finite_differences)
OTHERS = (vmap_equals_a_loop, column_layout_equals_transposing, export_then_call_is_the_identity)


def check(case, property=None, seed=0):
    """The case has XLA's value and the property, or else one that the seed picks. Gives the property."""
    subject, rng = Subject(case), np.random.default_rng([seed, len(case.text)])
    if property is None:
        has_derivative = case.smooth and subject.moving and any(map(is_inexact, subject.want))
        choices = [*OTHERS[1:], *[vmap_equals_a_loop] * 3 * bool(case.args)]
        choices += (DERIVATIVES * 3 + SECOND_DERIVATIVES) * bool(has_derivative)
        property = choices[rng.integers(len(choices))]
    is_wide = any(jax.dtypes.canonicalize_dtype(x.dtype) != x.dtype for x in subject.args + subject.want)
    try:
        with jax.enable_x64(is_wide or jax.config.jax_enable_x64), np.errstate(all="ignore"):
            property(subject, rng)
    except Exception as error:
        error.add_note(
            f"{property.__name__}, with the seed {seed}, fails for\n{case.text}\n{case.twin}\nat {case.args}"
        )
        raise
    return property


def fuzz(cases, property=None):
    """A test that checks each `Case` of a Hypothesis strategy: `test_gather = fuzz(gathers())`."""

    def test(record_property):
        checked, failed = set(), set()

        @hypothesis.seed(SEED)
        @hypothesis.settings(
            max_examples=EXAMPLES,
            database=None,
            deadline=None,
            phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
            report_multiple_bugs=False,
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        @hypothesis.given(cases, st.integers(0, 255))
        def run(case, seed):
            # Hypothesis often varies only the arguments. Such a repeat is rejected, so it does not count.
            hypothesis.assume(case.text in failed or case.text not in checked)
            try:
                check(case, property, seed)
            except NothingJudgedError:
                hypothesis.reject()
            except Exception:
                failed.add(case.text)
                raise
            checked.add(case.text)
            if len(checked) % PROGRAMS_BETWEEN_CLEARINGS == 0:
                jax.clear_caches()

        try:
            run()
        finally:
            record_property("programs", len(checked))

    return test
