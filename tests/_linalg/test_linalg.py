"""Linear algebra: a module lowered for one device runs and differentiates on any other."""

import re

import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
import pytest
import scipy.linalg
from helpers import assert_close, lowered, normal, text_of, xla
from jax import lax
from jax.numpy import linalg as jnl

from hlocall import HloCallError, hlo_call, load

A, B = normal(4, 4), normal(4, 4, seed=1)
Z = normal(2, 4, 4) + 1j * normal(2, 4, 4, seed=1)
SPD = A @ A.T + np.eye(4, dtype=np.float32)
EYE = np.eye(4, dtype=np.float32)
SINGULAR = A * np.float32([[1], [1], [1], [0]])


def jit(f):
    """Compiling is most of the time that these tests take."""
    return jax.jit(f, compiler_options={"xla_backend_optimization_level": 0})


def positive(a):
    return a @ a.conj().mT + jnp.broadcast_to(jnp.eye(4, dtype=a.dtype), a.shape)


def loss(f):
    """A scalar that weighs every element of every result differently, real and imaginary parts too."""

    def weighed(y):
        return jnp.sum(normal(*y.shape, seed=2) * y.real + normal(*y.shape, seed=3) * y.imag)

    return lambda a: sum(map(weighed, jax.tree.leaves(f(a))))


def orders(f, a, second=False):
    gradient = jax.grad(loss(f))
    return jit(lambda a: (jax.tree.leaves(f(a)), gradient(a), second and jax.grad(loss(gradient))(a)))(a)


def same_as_native(f, a, platform="cpu", second=False):
    want = orders(f, a, second)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(want))
    assert_close(orders(load(text_of(f, a, platform=platform)), a, second), want, rtol=2e-3, atol=2e-3)


def tridiagonal_solve(a):
    return lax.linalg.tridiagonal_solve(a[..., 0].at[..., 0].set(0), a[..., 1] + 5, a[..., 2].at[..., -1].set(0), a)


PROGRAMS = {
    "cholesky": lambda a: jnl.cholesky(positive(a)),
    "solve": lambda a: jnl.solve(a, a * a),
    "triangular": lambda a: jsl.solve_triangular(a, a * a, trans=2, lower=True),
    "lu": lambda a: lax.linalg.lu(a[..., :3])[0],
    "det": jnl.det,
    "qr": lambda a: jnl.qr(a[..., :3]),
    "wide_qr": lambda a: jnl.qr(a[..., :2, :]),
    "complete_qr": lambda a: jnl.qr(a[..., :2], "complete"),
    "pivoted_qr": lambda a: jsl.qr(a, pivoting=True)[:2],
    "eigh": lambda a: jnl.eigh(a, UPLO="U"),
    "eigvals": jnl.eigvals,
    "svd": lambda a: jnl.svd(a[..., :3], full_matrices=False),
    "wide_svd": lambda a: lax.linalg.svd(a[..., :2, :], full_matrices=False, algorithm=lax.linalg.SvdAlgorithm.QR),
    "pinv": lambda a: jnl.pinv(a[..., :3]),
    "tridiagonal": tridiagonal_solve,
}


@pytest.mark.parametrize(
    "name, platform",
    [(name, "cpu") for name in "triangular lu eigvals pivoted_qr svd tridiagonal".split()]
    + [(name, "cuda") for name in "cholesky wide_qr eigh svd tridiagonal".split()]
    + [(name, "tpu") for name in "solve complete_qr".split()]
    + [("det", "rocm")],
)
def test_real_value_and_gradient_are_native(name, platform):
    same_as_native(PROGRAMS[name], A, platform)


@pytest.mark.parametrize("name", ["cholesky", "solve", "qr", "eigh", "pinv"])
def test_complex_batch_is_native_to_second_order(name):
    same_as_native(PROGRAMS[name], Z, second=True)


def test_wide_matrix_that_cusolver_takes_by_rows_keeps_its_factors_in_place():
    rebuilt = lambda u, s, vt: (u * s[..., None, :].astype(u.dtype)) @ vt
    text = text_of(PROGRAMS["wide_svd"], Z, platform="cuda")
    assert "transposed = true" in text
    assert_close(rebuilt(*hlo_call(text, Z)), Z[..., :2, :])


@pytest.mark.parametrize("first", [0.7, 0.0])
def test_gpu_update_of_a_cholesky_factor_is_the_factor_of_the_sum(first):
    pair = lambda a: (jnp.triu(a[1:]), a[0])
    a = np.vstack([[first, *B[0, 1:]], np.linalg.cholesky(SPD).T]).astype(np.float32)
    text = text_of(lambda a: lax.linalg.cholesky_update(*pair(a)), a, platform="cuda")
    assert "cu_cholesky_update_ffi" in text
    afresh = lambda r, w: jnl.cholesky(r.T @ r + jnp.outer(w, w)).T
    assert_close(orders(load(text), a, True), orders(lambda a: afresh(*pair(a)), a, True), rtol=2e-3, atol=2e-3)


def test_gpu_symmetric_product_updates_the_lower_triangle():
    text = text_of(lambda a: lax.linalg.symmetric_product(a[:, :2], a, alpha=2, beta=3), A, platform="cuda")
    assert "cusolver_syrk_ffi" in text
    plain = lambda a: jnp.tril(2 * a[:, :2] @ a[:, :2].T + 3 * a) + jnp.triu(a, 1)
    assert_close(orders(load(text), A), orders(plain, A))


def test_gradient_under_vmap_is_native():
    f = lambda a: (PROGRAMS["solve"](a), PROGRAMS["qr"](a))
    batched = lambda f: jit(jax.vmap(jax.grad(loss(f))))(np.stack([A, B]))
    assert_close(batched(load(text_of(f, A))), batched(f), rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize(
    "f, a",
    [
        (jnl.det, SINGULAR),
        (jnl.pinv, EYE),
        (jnl.pinv, 0 * EYE),
        (jnl.qr, EYE),
        (jnl.eigvalsh, EYE),
        (jnl.svdvals, SINGULAR),
    ],
)
def test_gradient_is_finite_at_a_degenerate_matrix_where_native_is(f, a):
    same_as_native(f, a)


@pytest.mark.parametrize(
    "f",
    [
        lambda a: jnl.slogdet(a.T + 1)[0] * jnp.exp(jnl.slogdet(a)[1]),
        lambda a: jnl.slogdet(a)[0] * jnp.exp(2 * jnl.slogdet(a)[1]),
        lambda a: jsl.solve_triangular(lu := lax.linalg.lu(a)[0], jsl.solve_triangular(lu, a, lower=True)),
        lambda a: (lambda u, s, vt: vt.T @ (u / jnp.where(s > 0, s, np.inf)[:, None]))(*jnl.svd(a)),
    ],
)
def test_near_miss_of_a_matrix_function_keeps_its_own_derivative(f):
    same_as_native(f, A)


def test_gradient_of_solve_does_not_differentiate_the_factors(on_cpu):
    count = lambda f: jax.jit(jax.grad(loss(f))).lower(A).compile().as_text().count('target="lapack_strsm')
    f = lambda a: jnl.solve(a, B[0])
    assert 0 < count(load(text_of(f, A))) <= count(f)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_gradient_of_a_cpu_module_lowers_for_another_device(platform):
    text = text_of(lambda a: [PROGRAMS[name](a) for name in ("cholesky", "solve", "qr", "eigh", "tridiagonal")], A)
    assert "lapack" in text
    assert "lapack" not in lowered(jax.grad(loss(load(text))), A, platform=platform).as_text()


def test_failed_factorisation_gives_the_modules_nan():
    f, a = jnl.cholesky, np.stack([SPD, -SPD])
    assert_close(hlo_call(text_of(f, a), a), f(a))


def test_dynamic_sizes_are_specialised():
    f = lambda a: (jnl.qr(a), jnl.solve(a, a.mT), jnl.eigvalsh(a))
    exported = jax.export.export(jax.jit(f))(jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 4, 4"), np.float32))
    assert_close(list(hlo_call(exported, Z.real)), jax.tree.leaves(f(Z.real)), atol=1e-4)


def by_columns(side, types):
    layouts = (["", "0", "[0, 1]"][rank := len(re.findall(r"\dx", x))] + f"> : tensor<{rank}xindex>" for x in types)
    return f"{side}_layouts = [{', '.join('dense<' + layout for layout in layouts)}]"


def kernel(target, operands, results, attributes="", returned=None):
    """A module of one custom call. An operand is a parameter's type, or an integer for a constant."""
    types = [f"tensor<{'i32' if isinstance(x, int) else x}>" for x in operands]
    results = [f"tensor<{x}>" for x in results.split()]
    returned = range(len(results)) if returned is None else returned
    outputs = ", ".join(results[i] for i in returned)
    parameters = ", ".join(f"%a{i}: {types[i]}" for i, x in enumerate(operands) if isinstance(x, str))
    constants = "\n".join(
        f"%a{i} = stablehlo.constant dense<{x}> : tensor<i32>" for i, x in enumerate(operands) if isinstance(x, int)
    )
    if target.islower():
        attributes = ", ".join(filter(None, [attributes, by_columns("operand", types), by_columns("result", results)]))
    return f"""func.func @main({parameters}) -> ({outputs}) {{
  {constants}
  %r:{len(results)} = stablehlo.custom_call @{target}({", ".join(f"%a{i}" for i in range(len(types)))}) {{{attributes}}} : ({", ".join(types)}) -> ({", ".join(results)})
  return {", ".join(f"%r#{i}" for i in returned)} : {outputs}
}}"""


def config(fields):
    return f"mhlo.backend_config = {{{fields}}}"


def descriptor(*fields):
    return 'backend_config = "' + "".join(f"\\{byte:02X}" for byte in np.int32(fields).tobytes()) + '"'


M, V, WORK = "4x4xf32", "4xf32", "99xf32"
LAPACK = scipy.linalg.lapack
LU = (LAPACK.sgetrf(A)[0], LAPACK.sgetrf(A)[1] + 1, 0)
QR = LAPACK.sgeqrf(A)[:2]
UPPER, LOWER = (np.linalg.eigvalsh(A, uplo) for uplo in "UL")
HESSENBERG, TRIDIAGONAL = LAPACK.sgehrd(A)[:2], LAPACK.ssytrd(A, lower=1)[:4]


@pytest.mark.parametrize(
    "text, args, want",
    [
        (kernel("lapack_spotrf", [0, 1, 4, M], f"{M} i32"), [SPD], LAPACK.spotrf(SPD, lower=0, clean=0)),
        (kernel("lapack_sgetrf", [1, 4, 4, M], f"{M} 4xi32 i32"), [A], LU),
        (kernel("cusolver_getrf", [M], f"{M} 4xi32 i32 {WORK}", descriptor(0, 1, 4, 4), [0, 1, 2]), [A], LU),
        (kernel("cublas_getrf_batched", [M], f"{M} 4xi32 i32 8xi8", descriptor(0, 1, 4), [0, 1, 2]), [A], LU),
        (
            kernel("blas_strsm", [0, 1, 1, 0, 4, 4, 1, "f32", M, M], M),
            [2.0, SPD, B],
            [scipy.linalg.blas.strsm(2, SPD, B, 1, 1, 1)],
        ),
        (kernel("lapack_sgeqrf", [1, 4, 4, 99, M], f"{M} {V} i32 {WORK}", "", [0, 1, 2]), [A], (*QR, 0)),
        (kernel("cublas_geqrf_batched", [M], f"{M} {V} 8xi8 8xi8", descriptor(0, 1, 4, 4), [0, 1]), [A], QR),
        (kernel("lapack_sorgqr", [1, 4, 4, 4, 99, M, V], f"{M} i32 {WORK}", "", [0]), QR, [np.linalg.qr(A)[0]]),
        (kernel("lapack_ssyevd", [1, 1, 4, M], f"{M} {V} i32 {WORK} 9xi32", "", [1]), [A], [LOWER]),
        (kernel("cusolver_syevj", [M], f"{M} {V} i32 {WORK}", descriptor(0, 1, 1, 4, 99), [1]), [A], [UPPER]),
        (kernel("hipsolver_syevd", [M], f"{M} {V} i32 {WORK}", descriptor(0, 122, 1, 4, 99), [1]), [A], [LOWER]),
        (kernel("Eigh", [M], f"{M} {V}", 'backend_config = "0,1,100,1e-6"', [1]), [A], [UPPER]),
        (
            kernel("lapack_sgesdd", [1, 0, 1, 4, 4, 99, M], f"{M} {V} {M} {M} i32 9xi32 {WORK}", "", [1]),
            [A],
            [scipy.linalg.svdvals(A)],
        ),
        (
            kernel(
                "lapack_sgeev",
                [1, 4, 78, 78, M],
                f"{M} {M} {M} {V} {V} 4x4xcomplex<f32> 4x4xcomplex<f32> i32",
                "",
                [3, 4],
            ),
            [A],
            LAPACK.sgeev(A)[:2],
        ),
        (
            kernel("lapack_sgees", [1, 4, 86, 78, M], f"{M} {V} {V} {M} i32 i32", "", [1, 2]),
            [A],
            LAPACK.sgees(lambda: 0, A)[2:4],
        ),
        (kernel("lapack_sgehrd", [4, 1, 4, 4, 1, 99, M], f"{M} 3xf32 i32 {WORK}", "", [0, 1]), [A], HESSENBERG),
        (
            kernel("lapack_ssytrd", [4, 1, 4, 1, 99, M], f"{M} {V} 3xf32 3xf32 i32 {WORK}", "", [0, 1, 2, 3]),
            [A],
            TRIDIAGONAL,
        ),
    ],
    ids=lambda x: re.search(r"call @(\w+)", x)[1] if isinstance(x, str) else "",
)
def test_older_spelling_gives_what_lapack_gives(text, args, want):
    assert_close(jax.tree.leaves(hlo_call(text, *args)), list(want), atol=1e-4)


@pytest.mark.parametrize("place", range(4))
def test_info_is_the_place_where_a_factorisation_fails(place):
    indefinite, singular = SPD.copy(), A.copy()
    indefinite[place, place], singular[:, place] = -1, 0
    assert (
        hlo_call(kernel("lapack_spotrf_ffi", [M], f"{M} i32", config("uplo = 76 : ui8"), [1]), indefinite) == place + 1
    )
    assert hlo_call(kernel("lapack_sgetrf_ffi", [M], f"{M} 4xi32 i32", "", [2]), singular) == place + 1


ON_ONE_TRIANGLE = f"""func.func @main(%a: tensor<{M}>) -> tensor<{M}> {{
  %0 = stablehlo.cholesky %a, lower = false : tensor<{M}>
  return %0 : tensor<{M}>
}}"""
ORMQR = lambda a, side, trans: LAPACK.dormqr(side, trans, a, QR[1], B, 99)[0]


@pytest.mark.parametrize(
    "text, others, a, reference",
    [
        (ON_ONE_TRIANGLE, [], SPD, lambda a: LAPACK.dpotrf(a, lower=0)[0]),
        (
            kernel("lapack_spotrf_ffi", [M], f"{M} i32", config("uplo = 76 : ui8"), [0]),
            [],
            SPD,
            lambda a: LAPACK.dpotrf(a, lower=1, clean=0)[0],
        ),
        (
            kernel("lapack_ssyevd_ffi", [M], f"{M} {V} i32", config("mode = 78 : ui8, uplo = 85 : ui8"), [1]),
            [],
            A,
            lambda a: np.linalg.eigvalsh(a, "U"),
        ),
        (kernel("lapack_sgeqrf_ffi", [M], f"{M} {V}"), [], A, lambda a: LAPACK.dgeqrf(a)[:2]),
        (kernel("Qr", ["4x2xf32"], "4x2xf32 2xf32"), [], A[:, :2], lambda a: LAPACK.dgeqrf(a)[:2]),
        (
            kernel("Qr", ["2x4xcomplex<f32>"], "2x4xcomplex<f32> 2xcomplex<f32>"),
            [],
            Z[0, :2],
            lambda a: LAPACK.zgeqrf(a)[:2],
        ),
        (kernel("lapack_sorgqr_ffi", [M, V], M), [QR[1]], QR[0], lambda a: LAPACK.dorgqr(a, QR[1])[0]),
        (
            kernel("lapack_sormqr_ffi", [M, V, M], M, config("left = true, transpose = true")),
            [QR[1], B],
            QR[0],
            lambda a: ORMQR(a, "L", "T"),
        ),
        (
            kernel("cusolver_ormqr_ffi", [M, V, M], M, config("left = false, transpose = true")),
            [QR[1], B],
            QR[0],
            lambda a: ORMQR(a, "R", "T"),
        ),
    ],
    ids="cholesky potrf syevd geqrf tall_geqrf wide_geqrf orgqr left_ormqr right_ormqr".split(),
)
def test_bare_kernel_has_the_derivative_of_what_lapack_computes(text, others, a, reference):
    direction, step = (Z[1] if np.iscomplexobj(a) else B)[: a.shape[0], : a.shape[1]], np.float64(1e-6)
    ends = [jax.tree.leaves(reference(a + sign * step * direction)) for sign in (1, -1)]
    value, slope = jit(lambda a: jax.jvp(lambda a: jax.tree.leaves(hlo_call(text, a, *others)), [a], [direction]))(a)
    assert_close(
        (value, slope), (ends[0], [(x - y) / (2 * step) for x, y in zip(*ends, strict=True)]), rtol=1e-3, atol=1e-3
    )


@pytest.mark.parametrize(
    "f, target",
    [
        (jnl.eig, "geev"),
        (jsl.schur, "gees"),
        (lax.linalg.hessenberg, "gehrd"),
        (lax.linalg.tridiagonal, "sytrd"),
        (lambda a: jnl.svd(a[:, :2]), "gesdd"),
    ],
)
def test_kernel_without_a_derivative_runs_and_refuses_a_tangent(f, target):
    module = load(text_of(f, A))
    assert_close(list(module(A)), jax.tree.leaves(f(A)))
    with pytest.raises(HloCallError, match=f"{target}.* has no derivative"):
        jax.grad(loss(module))(A)


@pytest.mark.parametrize(
    "text, args, message",
    [
        (kernel("lapack_sgeqrf", [1, 4, 4, 99, M], f"{M} {V} i32 {WORK}"), [A], "workspace"),
        (kernel("lapack_spotrf_ffi", [M], f"{M} i32", config("uplo = 70 : ui8")), [A], "uplo is 70"),
        (kernel("lapack_spotrf_ffi", [M], f"{M} i32", config("uplo = 76 : ui8, shift = 1")), [A], "shift"),
        (kernel("lapack_sgehrd_ffi", [M], f"{M} 3xf32 i32", config("low = 2, high = 4")), [A], "only a part"),
        (kernel("lapack_sgeqp3_ffi", [M, "4xi32"], f"{M} 4xi32 {V}"), [A, np.zeros(4, np.int32)], "columns in place"),
        (
            text_of(jnl.cholesky, A).replace("operand_layouts = [dense<[0, 1]>", "operand_layouts = [dense<[1, 0]>"),
            [A],
            "by columns",
        ),
        (re.sub(r"(result_layouts = \[dense<)\[0, 1", r"\1[1, 0", text_of(lax.linalg.lu, A)), [A], "result 0 has the"),
        (re.sub(r"\w+_layouts = \[.*?>\]", "", kernel("lapack_sgetrf_ffi", [M], M)).replace("{, }", ""), [A], "layout"),
        (
            text_of(jnl.eigvalsh, np.stack([A, A])).replace("dense<[1, 0]>", "dense<[0, 1]>"),
            [np.stack([A, A])],
            "by rows",
        ),
    ],
    ids=lambda x: x if isinstance(x, str) and len(x) < 20 else "",
)
def test_kernel_that_would_compute_something_else_is_refused(text, args, message):
    with pytest.raises(HloCallError, match=message):
        hlo_call(text, *args)


@pytest.mark.parametrize("transpose", ["NO_TRANSPOSE", "TRANSPOSE", "ADJOINT"])
def test_triangular_solve_is_xlas(transpose):
    type = "tensor<2x4x4xcomplex<f32>>"
    text = f"""func.func @main(%a: {type}, %b: {type}) -> {type} {{
      %0 = "stablehlo.triangular_solve"(%a, %b) {{left_side = false, lower = false, unit_diagonal = true,
        transpose_a = #stablehlo<transpose {transpose}>}} : ({type}, {type}) -> {type}
      return %0 : {type}
    }}"""
    assert_close([hlo_call(text, Z, Z.conj())], xla(text)(Z, Z.conj()))


def test_tpus_approximate_top_k_takes_a_symbolic_k():
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("k + 2, 4"), np.float32)
    f = jax.jit(lambda a: lax.approx_min_k(a, a.shape[0] - 2, reduction_dimension=0))
    exported = jax.export.export(f, platforms=["tpu"])(spec)
    assert "dynamic_approx_top_k" in exported.mlir_module()
    assert_close(hlo_call(exported, A), (np.sort(A, 0)[:2], np.argsort(A, 0)[:2]))


def test_gpus_threefry_kernel_gives_the_published_answer():
    # The known answer for the digits of pi, from the Random123 library.
    words = np.uint32([[0x13198A2E], [0x03707344], [0x243F6A88], [0x85A308D3]])
    got = hlo_call(kernel("cu_threefry2x32_ffi", ["1xui32"] * 4, "1xui32 1xui32"), *words)
    assert np.ravel(got).tolist() == [0xC4923A9C, 0x483DF7A0]


def test_truncated_svd_is_not_differentiated_as_a_pseudoinverse():
    a = np.float32([[3, 1, 0], [0.5, 2, 0.2], [0.1, 0.3, 0.6], [1, 0, 0.1]])

    def f(a):
        u, s, vt = jnp.linalg.svd(a, full_matrices=False)
        return (vt.T @ (u.T / jnp.where(s > 0.4 * s[0], s, jnp.inf)[:, None])).sum()

    assert_close(jax.grad(load(text_of(f, a)))(a), jax.grad(f)(a), 1e-3, 1e-4)


def test_a_determinant_with_another_factor_keeps_it():
    def f(a):
        sign, logarithm = jnp.linalg.slogdet(a)
        return 3 * sign * jnp.exp(logarithm)

    a = normal(4, 4)
    assert_close(jax.value_and_grad(load(text_of(f, a)))(a), jax.value_and_grad(f)(a), 1e-3, 1e-4)


def test_the_kernels_of_an_intel_gpu():
    def f(a, key):
        definite, noise = a @ a.T + jnp.eye(3), jax.random.uniform(key, (3,))
        u, s, vt = lax.linalg.svd(a, full_matrices=False, algorithm=lax.linalg.SvdAlgorithm.QR)
        return (u * s[None]) @ vt, jnl.cholesky(definite), jnl.solve(definite, noise), jnl.qr(a)[1]

    args = normal(3, 4), jax.random.PRNGKey(0)
    with jax.threefry_partitionable(False):
        text, expected = text_of(f, *args, platform="cuda").replace("custom_call @cu", "custom_call @oneapi"), f(*args)
    assert "@oneapisolver_gesvd_ffi" in text
    assert_close(hlo_call(text, *args), jax.tree.map(np.asarray, expected), atol=1e-4)
