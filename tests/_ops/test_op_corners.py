"""The corners of ops where JAX, XLA or the obvious rule goes wrong."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from fuzz import properties
from helpers import assert_close, normal, text_of, xla
from jax import lax
from op_rows import ZERO, V, X, Y, binary, comparator, function, row, sample

from hlocall import HloCallError, export, hlo_call

BF16 = ml_dtypes.bfloat16
POINTS = np.float32([-37.5, -0.3, 0.7, 2.0, 1e4])


def raised(f, *args, platform="cpu"):
    text = text_of(f, *args, platform=platform)
    return lambda *args: hlo_call(text, *args)


def slopes(f, *args):
    return jax.jit(jax.grad(lambda *args: f(*args).sum()))(*args)


def with_constant(value, type, name, args, results, rest):
    """An op whose first operand is a constant."""
    text = (
        row(name, args, results, rest)[1].text.replace(f"%a: tensor<{type}>, ", "").replace(f"%a: tensor<{type}>", "")
    )
    text = text.replace("{\n", f"{{\n%a = stablehlo.constant dense<{value}> : tensor<{type}>\n", 1)
    return properties.Case(text, tuple(map(np.asarray, args[1:])))


WIDE_SUM = f"({binary('add', 'f32')})"
TWO_WIDTHS = """({^bb0(%x: tensor<f32>, %y: tensor<f64>, %u: tensor<f32>, %v: tensor<f64>):
    %s = stablehlo.add %x, %u : tensor<f32>
    %t = stablehlo.maximum %y, %v : tensor<f64>
    stablehlo.return %s, %t : tensor<f32>, tensor<f64>}) {dimensions = [0]i}"""
ADJOINT, VALUE = properties.vjp_is_the_adjoint_of_jvp, properties.value_equals_xla
NO_INDEX = np.zeros((2, 2, 0), np.int32)
# fmt: off
CORNERS = {
    "pad of a constant by a parameter": (ADJOINT, with_constant("1.0", "3xf64", "pad", [V, ZERO], "5xf64", "{edge_padding_low = [2]i, edge_padding_high = [0]i, interior_padding = [0]i}")),
    "dynamic slice of rank 0": (properties.export_then_call_is_the_identity, row("dynamic_slice", [ZERO], None, "{slice_sizes = []i}")[1]),
    "gather from rank 0": (ADJOINT, row("gather", [V[0], NO_INDEX], "2x2xf64", "{dimension_numbers = #stablehlo.gather<index_vector_dim = 2>, slice_sizes = []i}")[1]),
    "scatter into rank 0": (ADJOINT, row("scatter", [V[0], NO_INDEX, X[:, :2]], "f64", f"({binary('add')}) {{scatter_dimension_numbers = #stablehlo.scatter<index_vector_dim = 2>}}", lambda x, _, updates: x + updates.sum())[1]),
    "gather with empty index vectors": (ADJOINT, row("gather", [V, NO_INDEX], "2x2xf64", "{dimension_numbers = #stablehlo.gather<collapsed_slice_dims = [0], index_vector_dim = 2>, slice_sizes = [1]i}")[1]),
    "scatter with empty index vectors": (ADJOINT, row("scatter", [V, NO_INDEX, X[:, :2]], "3xf64", f"({binary('add')}) {{scatter_dimension_numbers = #stablehlo.scatter<inserted_window_dims = [0], index_vector_dim = 2>}}", lambda x, _, updates: x + updates.sum() * np.eye(3)[0])[1]),
    "select_and_scatter of rank 0": (ADJOINT, row("select_and_scatter", [V[0], V[1], V[2]], None, f"({comparator('GE')}, {binary('add')})", lambda x, source, init: source + init)[1]),
    "window of rank 0": (ADJOINT, row("reduce_window", [V[0], V[1]], "f64", f"({binary('add')}) {{window_dimensions = []i}}", lambda x, init: x + init)[1]),
    "reduction of one element": (VALUE, row("reduce", [V[:1], V[1]], "f64", f"({binary('atan2')}) {{dimensions = [0]i}}", lambda x, init: np.arctan2(init, x[0]))[1]),
    "reduction in a wider type": (VALUE, row("reduce", [np.ones(301, BF16), BF16(0)], "f32", f"{WIDE_SUM} {{dimensions = [0]i}}", lambda x, init: np.float32(301))[1]),
    "window in a wider type": (VALUE, row("reduce_window", [np.array([256, 1], BF16), BF16(0)], "1xf32", f"{WIDE_SUM} {{window_dimensions = [2]i}}", lambda x, init: np.float32([257]))[1]),
    "reduction of two widths": (ADJOINT, row("reduce", [np.float32(V), V, np.float32(0), ZERO], "f32 f64", TWO_WIDTHS, lambda x, y, a, b: (x.sum(), max(*y, b)))[1]),
    "window adds its initial value once": (VALUE, row("reduce_window", [V, np.float64(10)], "3xf64", f"({binary('add')}) {{window_dimensions = [3]i, padding = dense<1> : tensor<1x2xi64>}}")[1]),
    "long reduction with any body": (ADJOINT, row("reduce", [sample(131) + 1j, np.complex128(0)], "complex<f64>", f"({binary('maximum', 'complex<f64>')}) {{dimensions = [0]i}}", lambda x, init: x.max())[1]),
    "constant out of an integer's range": (VALUE, with_constant("1.0e20", "f32", "convert", [np.float32(0)], "i32", "")),
    "constant NaN to an integer": (VALUE, with_constant("0x7FC00000", "f32", "convert", [np.float32(0)], "i32", "")),
    "constant below an unsigned range": (VALUE, with_constant("-3.0", "f32", "convert", [np.float32(0)], "ui8", "")),
    "complex cube root": (properties.jvp_equals_finite_differences, row("cbrt", [X + 1j * Y], like=lambda z: z ** (1 / 3))[1]),
    "product of two 16-bit types": (VALUE, row("dot", [np.float16([1025, 1024]), np.array([1, -1], BF16)], "bf16", like=lambda a, b: BF16(1))[1]),
    "convolution over no features": (ADJOINT, row("convolution", [sample(1, 3, 0), sample(2, 0, 2)], "1x2x2xf64", "{feature_group_count = 1, batch_group_count = 1, dimension_numbers = #stablehlo.conv<[b, 0, f]x[0, i, o]->[b, 0, f]>}")[1]),
}
# fmt: on


@pytest.mark.parametrize("name", CORNERS)
def test_corner_holds(name):
    property, case = CORNERS[name]
    properties.check(case, property)


@pytest.mark.parametrize("dtype", ["int4", "uint4"])
@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("popcnt", lambda a: a.bit_count()),
        ("count_leading_zeros", lambda a: 4 - a.bit_length()),
        ("shift_right_logical", lambda a, b: a >> b),
        ("shift_right_arithmetic", lambda a, b: ((a ^ 8) - 8) >> b),
    ],
)
def test_four_bit_integers_have_four_bits(name, meant, dtype):
    patterns = np.indices([16] * meant.__code__.co_argcount).astype(object)
    args = [x.astype(np.int8).astype(dtype) for x in patterns]
    want = np.vectorize(meant)(*patterns).astype(dtype)
    np.testing.assert_array_equal(hlo_call(row(name, args)[1].text, *args), want)


def test_a_dynamic_reshape_to_another_size_is_an_error():
    text = """func.func @main(%a: tensor<?xf32>) -> tensor<3x7xf32> {
        %r = stablehlo.reshape %a : (tensor<?xf32>) -> tensor<3x7xf32>
        return %r : tensor<3x7xf32>}"""
    with pytest.raises(HloCallError, match="reshape"):
        hlo_call(text, normal(6))


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_a_bound_of_a_scalar_clamp_can_be_mapped(dtype):
    low, x, highs = dtype(0), dtype(5), np.array([3, 7], dtype)
    text = row("clamp", [low, x, x])[1].text
    assert_close(jax.vmap(lambda high: hlo_call(text, low, x, high))(highs), np.clip(x, low, highs))


def test_powers_of_zero_have_finite_derivatives():
    exponents = np.float32([0, 1, 2, 3])
    polynomial = raised(lambda x, y: (x**y).sum(), np.float32(0), exponents)
    assert jax.grad(polynomial)(0.0, exponents) == 1
    assert jax.grad(jax.grad(polynomial))(0.0, exponents) == 2


def bits(x):
    return lax.bitcast_convert_type(x, np.uint32)


def floats(x):
    return lax.bitcast_convert_type(x, np.float32)


SIGN, REST = np.uint32(2**31), np.uint32(2**31 - 1)


@pytest.mark.parametrize(
    ("f", "meant"),
    [
        (lambda x: floats(bits(x)), lambda x: x),
        (lambda x: floats(bits(x) ^ SIGN), lambda x: -x),
        (lambda x: floats(bits(x) & REST | bits(x - 1) & SIGN), lambda x: jnp.copysign(x, x - 1)),
        (lambda x: floats(bits(x) + np.uint32(3 << 23)), lambda x: 8 * x),
        (
            lambda x: floats(bits(x) & np.uint32(0x807FFFFF) | np.uint32(126 << 23)),
            lambda x: x / 2.0 ** np.float32(np.frexp(POINTS)[1]),
        ),
        (lambda x: jnp.copysign(x * x, x), lambda x: x * abs(x)),
        (lambda x: x * jax.random.uniform(jax.random.key(0), (5,)), None),
    ],
)
def test_changing_sign_or_exponent_bits_keeps_the_derivative(f, meant):
    assert_close(slopes(raised(f, POINTS), POINTS), slopes(meant or f, POINTS))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: floats(np.uint32(0x5F3759DF) - (bits(x) >> 1)),
        lambda x: bits(x).astype(np.float32),
        lambda x: floats(lax.fori_loop(0, 3, lambda _, b: jnp.roll(b, 1), bits(x))),
        lambda x: lax.bitcast_convert_type(x, BF16)[:, 1].astype(np.float32),
    ],
)
def test_a_tangent_that_a_bitcast_would_lose_is_an_error(f):
    module = raised(f, POINTS)
    assert_close(module(POINTS), f(POINTS))
    with pytest.raises(HloCallError, match=r"bitcast_convert \(line \d+\) has no derivative"):
        slopes(module, POINTS)


NOISY = function(
    [np.zeros(64, np.float32)],
    "64xf32",
    """%s = stablehlo.constant dense<64> : tensor<1xi64>
    %low = stablehlo.constant dense<2.0> : tensor<f32>
    %high = stablehlo.constant dense<3.0> : tensor<f32>
    %u = stablehlo.rng %low, %high, %s, distribution = UNIFORM : (tensor<f32>, tensor<f32>, tensor<1xi64>) -> tensor<64xf32>
    %r = stablehlo.multiply %a, %u : tensor<64xf32>""",
)
ONES = np.ones(64, np.float32)


def test_rng_draws_anew_within_its_bounds():
    first, second = jax.jit(lambda x: (hlo_call(NOISY, x), hlo_call(NOISY, x)))(ONES)
    assert 2 <= first.min() < first.max() < 3
    assert (first != second).any()


@pytest.mark.parametrize("transform", [lambda f: jax.vmap(f)(ONES[None]), lambda f: slopes(f, ONES)])
def test_rng_refuses_what_would_repeat_or_share_a_draw(transform):
    with pytest.raises(HloCallError, match=r"hidden state.*stablehlo.rng \(line 5\)"):
        transform(lambda x: hlo_call(NOISY, x))


@pytest.mark.parametrize("wrap", [jax.checkpoint, lambda f: lambda w: lax.map(f, w)])
def test_rng_is_neither_drawn_again_by_a_checkpoint_nor_hoisted_from_a_loop(wrap):
    with pytest.raises(NotImplementedError, match=r"stablehlo\.rng"):
        slopes(wrap(lambda w: w * hlo_call(NOISY, ONES)), ONES)


def test_rng_in_a_mapped_body_is_refused():
    body = """({^bb0(%x: tensor<f64>): %s = stablehlo.constant dense<> : tensor<0xi64>
        %z = stablehlo.rng %x, %x, %s, distribution = NORMAL : (tensor<f64>, tensor<f64>, tensor<0xi64>) -> tensor<f64>
        stablehlo.return %z : tensor<f64>}) {dimensions = [0]i}"""
    with jax.enable_x64(True), pytest.raises(HloCallError, match="Draw the numbers outside it"):
        hlo_call(row("map", [V], None, body)[1].text, V)


def test_rng_can_be_given_a_key():
    noise = jax.random.uniform(jax.random.key(0), (64,))
    lowerings = {"stablehlo.rng": lambda low, high, shape, rng_distribution: low + (high - low) * noise}
    assert_close(slopes(lambda x: hlo_call(NOISY, x, lowerings=lowerings), ONES), 2 + noise)


@pytest.mark.parametrize("algorithm", ["TF32_TF32_F32_X3", "BF16_BF16_F32_X6", "F32_F32_F32"])
def test_a_product_with_a_gpu_algorithm_runs_anywhere(algorithm):
    x, y = normal(2, 3), normal(3, 2)
    module = raised(lambda x, y: jnp.dot(x, y, precision=algorithm), x, y, platform="cuda")
    assert_close((module(x, y), slopes(module, x, y)), (x @ y, slopes(jnp.dot, x, y)))
    assert "algorithm" in text_of(module, x, y, platform="cuda")


@pytest.mark.parametrize("f", [jnp.cumsum, lambda x: lax.cummax(x, 1), lambda x: lax.cumprod(x, 0)])
def test_a_cumulative_op_lowered_for_a_gpu_runs_anywhere(f):
    x = normal(3, 4)
    module = raised(f, x, platform="cuda")
    assert_close((module(x), slopes(module, x)), (f(x), slopes(f, x)))


def test_approximate_top_k_is_exact():
    x = normal(2, 9)
    values, indices = hlo_call(export(lambda x: lax.approx_min_k(x, 3), x), x)
    assert_close((values, indices), (np.sort(x)[:, :3], np.argsort(x)[:, :3]))


def test_ragged_dot_takes_sizes_for_each_batch():
    x, w, sizes = normal(4, 2, 3), normal(2, 2, 3, 5), np.int32([[1, 3], [2, 1]])
    numbers = """{ragged_dot_dimension_numbers = #chlo.ragged_dot<lhs_batching_dimensions = [1], rhs_batching_dimensions = [1],
        lhs_contracting_dimensions = [2], rhs_contracting_dimensions = [2], lhs_ragged_dimensions = [0], rhs_group_dimensions = [0]>}"""
    want = np.stack([lax.ragged_dot(x[:, b], w[:, b], sizes[b]) for b in range(2)])
    assert_close(hlo_call(row("chlo.ragged_dot", [x, w, sizes], "2x4x5xf32", numbers)[1].text, x, w, sizes), want)


@pytest.mark.parametrize(("a", "b"), [("1.0", "3.0"), ("1.0e-30", "1.0e10"), ("-1.0", "0.0")])
def test_folded_floats_have_the_bits_that_xla_computes(a, b):
    body = f"""%x = stablehlo.constant dense<{a}> : tensor<f32>
        %y = stablehlo.constant dense<{b}> : tensor<f32>
        %q = stablehlo.divide %x, %y : tensor<f32>
        %r = stablehlo.convert %q : (tensor<f32>) -> tensor<bf16>"""
    text = function([], "bf16", body)
    assert hlo_call(text).tobytes() == xla(text)()[0].tobytes()
