"""JAX's functions and solvers that loop until a tolerance is met have JAX's own derivatives, from their bare text."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from helpers import assert_close, normal, pulled, text_of
from jax import lax
from jax.experimental.ode import odeint
from jax.scipy import special, stats
from jax.scipy.sparse import linalg

from hlocall import HloCallError, _derivatives, _linalg, _shapes, load
from hlocall._derivatives.doubts import find_doubts
from hlocall._linking import link
from hlocall._options import Options
from hlocall._reading import read

X, A = np.float32([0, 0.4, 0.9, 3]), np.float32([2, 0.7, 1.5, 4])
SPD = np.float32(2 * np.eye(4) + 0.3)
SKEW = SPD + np.triu(normal(4, 4), 1) / 3


def ours_and_jaxs(f, x):
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        module, want = load(text_of(f, x)), pulled(f, x)
    return pulled(module, x), want


FUNCTIONS = {
    "a distribution with a sample at zero": (lambda a: stats.gamma.cdf(X, a[0]), A),
    "the upper function": (lambda x: lax.igammac(A, x + 0.1), X),
    "scalars in a branch": (lambda x: lax.cond(x[0] > 0, lambda: special.gammainc(x[1], x[2]), lambda: x[3]), A),
    "one of another": (lambda a: lax.igamma(a, lax.igammac(a, 2 * a)), A),
    "the beta function": (lambda x: lax.betainc(A, A[::-1], x / 4 + 0.1), X),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_special_function_has_jaxs_gradient(name):
    assert_close(*ours_and_jaxs(*FUNCTIONS[name]))


def test_a_gamma_distribution_from_an_export_has_its_second_derivatives_but_the_one_that_jax_lacks():
    f = lambda a, x: lax.igamma(a, x)
    a, x, h = A[2], X[2], 1e-4
    module = load(jax.export.export(jax.jit(f), platforms=["tpu"])(a, x).mlir_module())
    densities = scipy.stats.gamma.pdf(float(x) + np.array([[0, 0], [-h, h]]), float(a) + np.array([[-h, h], [0, 0]]))
    mixed, in_x = np.diff(densities)[:, 0] / (2 * h)
    assert_close(jax.jit(jax.grad(jax.grad(module, 1), (0, 1)))(a, x), (mixed, in_x))
    assert_close(jax.jit(jax.grad(jax.grad(module, 0), 1))(a, x), mixed)
    with pytest.raises(HloCallError, match=r"no second derivative.*vjp=False"):
        jax.eval_shape(jax.grad(jax.grad(module)), a, x)


def test_a_difference_of_equal_terms_inside_a_library_function_is_no_sign_of_a_lost_rule():
    block = _derivatives.recover_jax_functions(linked(special.betaln, A, A))
    block = _shapes.refine_shapes(block, [x.type for x in block.args])
    assert find_doubts(block, Options(may_lack_rules=True)) == {}


def test_a_function_that_differs_by_one_constant_is_not_taken_for_jaxs():
    text = text_of(lax.igamma, A, X)
    with pytest.raises(HloCallError, match="comparison of floats"):
        jax.eval_shape(jax.jacfwd(load(text.replace("dense<2.000000e+00>", "dense<3.000000e+00>"))), A, X)


def solved(solver, a, b, **options):
    return solver(lambda x: a @ x, b, **options)[0]


def in_parts(b):
    def apply(x):
        return {"u": 3 * x["u"] + x["v"].sum(0), "v": 4 * x["v"] + x["u"][None]}

    return linalg.cg(apply, {"u": b[:2], "v": b.reshape(2, 2)})[0]


SOLVES = {
    "cg where it takes no trip": (lambda b: solved(linalg.cg, SPD, b), 0 * X),
    "bicgstab where it takes no trip": (lambda b: solved(linalg.bicgstab, SKEW, b), 0 * X),
    "gmres in its matrix": (lambda a: solved(linalg.gmres, a, A), SKEW),
    "from its own right-hand side": (lambda b: solved(linalg.cg, SPD, b, x0=b, M=lambda r: r / 2), A),
    "in parts": (lambda b: jnp.append(*in_parts(b).values()), A),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SOLVES)
def test_a_linear_solver_has_the_gradient_of_its_solution(name):
    assert_close(*ours_and_jaxs(*SOLVES[name]), 1e-3, 1e-4)


def test_a_linear_solver_has_its_second_derivative():
    def f(solve, t):
        return solve(SPD + t * np.diag(A), A * t).sum()

    module = load(text_of(functools.partial(f, functools.partial(solved, linalg.cg)), X[1]))
    assert_close(jax.jit(jax.hessian(module))(X[1]), jax.hessian(functools.partial(f, jnp.linalg.solve))(X[1]), 1e-3)


def test_a_solver_that_has_not_converged_has_no_gradient_but_that_of_its_ops():
    text = text_of(lambda b: solved(linalg.cg, np.diag(A**2), b, maxiter=1).sum(), A)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=r"not converged.*vjp=False"):
        jax.jit(jax.grad(load(text)))(A).tolist()
    one_step = lambda b: (b * (b @ b) / (b @ (A**2 * b))).sum()
    assert_close(jax.jit(jax.grad(load(text, vjp=False)))(A), jax.grad(one_step)(A))


@pytest.mark.parametrize(
    "f",
    [
        lambda a: odeint(lambda y, t: a - y, 0 * a, jnp.array([0.0, 5.0]))[1],
        lambda u: linalg.bicgstab(lambda x: x + u * u * x, u, x0=u)[0],
    ],
    ids=["an equation at rest", "a first guess that is a coefficient too"],
)
def test_what_only_looks_like_a_linear_solver_is_refused(f):
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        module = load(text_of(f, A))
    with pytest.raises(HloCallError, match="vjp=False"):
        jax.eval_shape(jax.jacfwd(module), A)


def linked(f, *args, platform="cpu"):
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        return link(read(text_of(f, *args, platform=platform)), "main", {}).body


def test_recover_linear_solvers_takes_the_linear_map_out_of_the_first_residual():
    block = _derivatives.recover_linear_solvers(linked(functools.partial(solved, linalg.bicgstab), SKEW, A))
    maps = [op.regions[0] for op in block.ops if op.name == "hlocall.solution"]
    assert [op.name for region in maps for op in region.ops] == ["stablehlo.dot_general"]


def test_recover_jax_routines_leaves_no_iteration():
    block = _linalg.recover_jax_routines(linked(jnp.linalg.svdvals, SKEW[:3], platform="tpu"))
    names = {op.name for op in block.walk()}
    assert "hlocall.linalg.gesvd" in names and "stablehlo.while" not in names


@pytest.mark.parametrize(
    "platform, a, hermitian",
    [
        ("cpu", np.eye(3, dtype=np.float32), True),
        ("cpu", np.stack([np.diag(np.float32([2, -2, 0])), SKEW[:3, :3]]), True),
        ("cpu", np.complex64([[2, 1j, 0], [-1j, 2, 0], [0, 0, 1]]), True),
        ("tpu", np.eye(3, 2, dtype=np.float32), False),
    ],
    ids=["hermitian", "a batch of either sign", "complex", "for a TPU"],
)
def test_a_pseudoinverse_has_its_gradient_where_singular_values_repeat(platform, a, hermitian):
    f = lambda a: jnp.real(jnp.linalg.pinv(a, hermitian=hermitian) * a.dtype.type(1 + 2j if a.dtype.kind == "c" else 1))
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        module, want = load(text_of(f, a, platform=platform)), pulled(f, a)
    assert_close(pulled(module, a), want)


@pytest.mark.parametrize("a", [[[0, 1], [0, 3]], [[1, 2, 2], [2, 4, 1], [3, 6, 1]]], ids=["2x2", "3x3"])
def test_a_small_determinant_has_its_cofactors_at_a_zero_pivot(a):
    steps = np.eye(np.size(a)).reshape(-1, *np.shape(a))  # It is linear in each element.
    cofactors = (np.linalg.det(a + steps) - np.linalg.det(a)).reshape(np.shape(a))
    assert_close(pulled(load(text_of(jnp.linalg.det, np.float32(a))), np.float32(a), np.float32(1))[1], cofactors)
