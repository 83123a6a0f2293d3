"""Quantized modules, against the specification's `quantize` and `dequantize` written in NumPy."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from helpers import assert_close, normal, pulled
from jax import lax

from hlocall import HloCallError, load


class Q(NamedTuple):
    """A quantized type. With an `axis`, `scale` and `zero` are lists."""

    storage: str
    scale: object
    zero: object = 0
    axis: int | None = None
    limits: tuple = ()

    @property
    def dtype(self):
        name = self.storage.replace("i", "int")
        return np.dtype(getattr(ml_dtypes, name, name))

    @property
    def range(self):
        return self.limits or (int(ml_dtypes.iinfo(self.dtype).min), int(ml_dtypes.iinfo(self.dtype).max))

    def of(self, *shape):
        pairs = ", ".join(f"{s}:{z}" for s, z in zip(np.ravel(self.scale), np.ravel(self.zero), strict=True))
        limits = "<{}:{}>".format(*self.limits) if self.limits else ""
        parameters = f", {pairs}" if self.axis is None else f":{self.axis}, {{{pairs}}}"
        return tensor(*shape, element=f"!quant.uniform<{self.storage}{limits}:f32{parameters}>")

    def spread(self, x):
        shape = [-1 if axis == self.axis else 1 for axis in range(np.ndim(x))]
        return np.float32(self.scale).reshape(shape), np.float32(self.zero).reshape(shape)

    def steps(self, x):
        scale, zero = self.spread(x)
        return np.float32(x) / scale + zero

    def quantize(self, x):
        return np.rint(np.clip(self.steps(x), *self.range)).astype(np.int64).astype(self.dtype)

    def dequantize(self, stored):
        scale, zero = self.spread(stored)
        return (stored.astype(np.float32) - zero) * scale

    def is_inside(self, x):
        return (self.range[0] <= self.steps(x)) & (self.steps(x) <= self.range[1])

    def draw(self, *shape, seed=0):
        return np.random.default_rng(seed).integers(*self.range, shape, endpoint=True).astype(self.dtype)


def tensor(*shape, element="f32"):
    return f"tensor<{''.join(f'{size}x' for size in shape)}{element}>"


def main(parameters, result, body):
    """The parameters are %a, %b and %c, and the result is %y."""
    listed = ", ".join(f"%{name}: {type}" for name, type in zip("abc", parameters, strict=False))
    return f"func.func @main({listed}) -> {result} {{\n{body}\nreturn %y : {result}\n}}"


def applied(name, parameters, result, attributes=""):
    operands = ", ".join(f"%{name}" for name in "abc"[: len(parameters)])
    body = f'%y = "stablehlo.{name}"({operands}) {attributes} : ({", ".join(parameters)}) -> {result}'
    return load(main(parameters, result, body))


def between_floats(first, body, last, shape=(8, 3), result=(8, 3)):
    """Quantizes %a to %q, and dequantizes the %r that `body` makes of that."""
    start = f"%q = stablehlo.uniform_quantize %a : ({tensor(*shape)}) -> {first.of(*shape)}"
    end = f"%y = stablehlo.uniform_dequantize %r : ({last.of(*result)}) -> {tensor(*result)}"
    return main([tensor(*shape)], tensor(*result), f"{start}\n{body}\n{end}")


def round_trip(q):
    return load(between_floats(q, "", q).replace("%r ", "%q "))


def assert_same(got, want):
    assert got.dtype == want.dtype
    np.testing.assert_array_equal(np.asarray(got).astype(np.float64), want.astype(np.float64))


TYPES = {
    "i8": Q("i8", 0.02, -3),
    "ui8": Q("ui8", 0.013, 128),
    "narrow i8": Q("i8", 0.01, limits=(-127, 127)),
    "i4": Q("i4", 0.25, 1),
    "ui4": Q("ui4", 0.3, 7),
    "i16": Q("i16", 0.0001, 20000),
    "i8 per axis": Q("i8", [0.01, 0.5, 0.003], [0, -20, 9], axis=1),
    "i4 per axis": Q("i4", [0.1 * n for n in range(1, 9)], list(range(-4, 4)), axis=0),
}
X = 2 * normal(8, 3)
A, B, C = Q("i8", 0.03, 5), Q("i8", 0.07, -9), Q("i8", 0.11, 2)
each_type = pytest.mark.parametrize("q", TYPES.values(), ids=TYPES)


@each_type
def test_a_quantized_result_is_its_stored_integers(q):
    assert_same(applied("uniform_quantize", [tensor(8, 3)], q.of(8, 3))(X), q.quantize(X))


@each_type
def test_a_quantized_parameter_is_its_stored_integers(q):
    stored = q.draw(8, 3)
    assert_same(applied("uniform_dequantize", [q.of(8, 3)], tensor(8, 3))(stored), q.dequantize(stored))


@each_type
def test_the_gradient_passes_straight_through_inside_the_range_and_is_zero_outside(q):
    weights, is_inside = normal(8, 3, seed=1), q.is_inside(X)
    y, gradient = pulled(round_trip(q), X, weights)
    assert is_inside.any() and not is_inside.all()
    assert_same(y, q.dequantize(q.quantize(X)))
    assert_close(gradient, weights * is_inside)


def test_the_ends_of_the_range_are_inside_it():
    x = A.dequantize(np.resize(np.int8([-128, 127]), (8, 3)))
    assert_close(jax.jvp(round_trip(A), [x], [np.ones_like(x)])[1], np.ones_like(x))


def test_an_infinite_input_saturates_with_no_gradient():
    x = np.resize(np.float32([np.inf, -np.inf, 3e38]), (8, 3))
    assert_close(pulled(round_trip(A), x, X), (A.dequantize(np.resize(np.int8([127, -128, 127]), (8, 3))), 0 * X))


@pytest.mark.parametrize("q", [Q("i8", 0.5, 1), Q("i8", 0.3), Q("ui8", 0.7, 100)])
def test_a_tie_rounds_to_even_after_the_zero_point_is_added(q):
    x = (np.arange(-100, 100, dtype=np.float32) + 0.5) * np.float32(q.scale)
    assert_same(jax.jit(applied("uniform_quantize", [tensor(200)], q.of(200)))(x), q.quantize(x))


DOT = "{dot_dimension_numbers = #stablehlo.dot<lhs_contracting_dimensions = [1], rhs_contracting_dimensions = [0]>}"
CONVOLUTION = """{dimension_numbers = #stablehlo.conv<[b, 0, f]x[0, i, o]->[b, 0, f]>, padding = dense<1> : tensor<1x2xi64>,
    batch_group_count = 1 : i64, feature_group_count = 1 : i64}"""
COLUMNS = Q("i8", [0.003, 0.02, 0.007], [0, 0, 0], axis=1)
FILTERS = Q("i4", [0.03, 0.2, 0.07], [0, 0, 0], axis=2)


def convolved(x, kernel):
    return lax.conv_general_dilated(x, kernel, (1,), [(1, 1)], dimension_numbers=("NHC", "HIO", "NHC"))


# The op and its attributes, its function of real numbers, its operands' types and shapes, and its result's type.
OPS = {
    "add": ("add", "", np.add, [(A, 8, 3), (B, 8, 3)], C),
    "multiply": ("multiply", "", np.multiply, [(A, 8, 3), (A, 8, 3)], A),
    "tanh": ("tanh", "", np.tanh, [(A, 8, 3)], Q("i8", 0.0078125)),
    "maximum": ("maximum", "", np.maximum, [(A, 8, 3), (A, 8, 3)], A),
    "maximum of two types": ("maximum", "", np.maximum, [(A, 8, 3), (B, 8, 3)], C),
    "requantize": ("uniform_quantize", "", lambda x: x, [(A, 8, 3)], TYPES["i4 per axis"]),
    "transpose": ("transpose", "{permutation = array<i64: 1, 0>}", np.transpose, [(COLUMNS, 8, 3)], COLUMNS._replace(axis=0)),
    "reshape": ("reshape", "", lambda x: x.reshape(2, 4, 3), [(COLUMNS, 8, 3)], COLUMNS._replace(axis=2)),
    "concatenate": ("concatenate", "{dimension = 0 : i64}", lambda *xs: np.concatenate(xs), [(A, 2, 3), (A, 4, 3)], A),
    "dot": ("dot_general", DOT, np.matmul, [(A, 2, 8), (COLUMNS, 8, 3)], C),
    "convolution": ("convolution", CONVOLUTION, convolved, [(A, 2, 5, 4), (FILTERS._replace(storage="i8"), 3, 4, 3)], Q("i8", 3.1)),
}  # fmt: skip


@pytest.mark.parametrize(("name", "attributes", "f", "operands", "result"), OPS.values(), ids=OPS)
def test_an_op_dequantizes_computes_and_quantizes(name, attributes, f, operands, result):
    stored = [q.draw(*shape, seed=i) for i, (q, *shape) in enumerate(operands)]
    want = result.quantize(f(*[q.dequantize(x) for (q, *_), x in zip(operands, stored, strict=True)]))
    module = applied(name, [q.of(*shape) for q, *shape in operands], result.of(*want.shape), attributes)
    assert_same(module(*stored), want)


HYBRIDS = {
    "dot": ("dot_general", DOT, jnp.matmul, normal(2, 8), Q("i8", 0.01), (8, 3)),
    "dot per axis": ("dot_general", DOT, jnp.matmul, normal(2, 8), COLUMNS, (8, 3)),
    "dot in 4 bits": ("dot_general", DOT, jnp.matmul, normal(2, 8), COLUMNS._replace(storage="i4"), (8, 3)),
    "convolution": ("convolution", CONVOLUTION, convolved, normal(2, 5, 4), Q("i8", 0.01), (3, 4, 3)),
    "convolution per axis": ("convolution", CONVOLUTION, convolved, normal(2, 5, 4), FILTERS, (3, 4, 3)),
}


@pytest.mark.parametrize(("name", "attributes", "f", "x", "q", "shape"), HYBRIDS.values(), ids=HYBRIDS)
def test_a_hybrid_op_dequantizes_its_weights(name, attributes, f, x, q, shape):
    stored = q.draw(*shape)
    want = pulled(lambda x: f(x, q.dequantize(stored)), x)
    module = applied(name, [tensor(*x.shape), q.of(*shape)], tensor(*want[0].shape), attributes)
    assert_close(pulled(lambda x: module(x, stored), x), want)


WEIGHTS, OUTPUT = COLUMNS.draw(3, 3), Q("i8", 0.021, 4)
LAYER = between_floats(
    A,
    f"""%w = "stablehlo.constant"() {{value = dense<{WEIGHTS.tolist()}> : tensor<3x3xi8>}} : () -> {COLUMNS.of(3, 3)}
    %r = "stablehlo.dot_general"(%q, %w) {DOT} : ({A.of(8, 3)}, {COLUMNS.of(3, 3)}) -> {OUTPUT.of(8, 3)}""",
    OUTPUT,
)


def test_the_gradient_crosses_a_quantized_layer_wherever_neither_end_saturates():
    w = COLUMNS.dequantize(WEIGHTS)
    product = A.dequantize(A.quantize(X)) @ w
    y, gradient = pulled(load(LAYER), X, X)
    assert not OUTPUT.is_inside(product).all()
    assert_close(y, OUTPUT.dequantize(OUTPUT.quantize(product)))
    assert_close(gradient, (X * OUTPUT.is_inside(product)) @ w.T * A.is_inside(X))


def test_a_sum_accumulates_in_the_wider_type_of_its_body():
    wide = A._replace(storage="i32", zero=0)
    body = f"""%zero = "stablehlo.constant"() {{value = dense<{A.zero}> : tensor<i8>}} : () -> {A.of()}
    %r = "stablehlo.reduce"(%q, %zero) ({{ ^bb0(%u: {wide.of()}, %v: {wide.of()}):
      %s = stablehlo.add %u, %v : {wide.of()}
      stablehlo.return %s : {wide.of()}
    }}) {{dimensions = array<i64: 0>}} : ({A.of(8, 3)}, {A.of()}) -> {wide.of(3)}"""
    y, gradient = pulled(load(between_floats(A, body, wide, result=(3,))), abs(X), np.ones(3, np.float32))
    assert_close(y, A.dequantize(A.quantize(abs(X))).sum(0))
    assert_close(gradient, A.is_inside(abs(X)))


def test_padding_is_a_quantized_value_too():
    attributes = (
        "{edge_padding_low = array<i64: 1>, edge_padding_high = array<i64: 0>, interior_padding = array<i64: 0>}"
    )
    module = applied("pad", [A.of(2), A.of()], A.of(3), attributes)
    assert_same(module(np.int8([-128, 127]), np.int8(9)), np.int8([9, -128, 127]))


@pytest.mark.parametrize(("bits", "count"), [(8, 6), (8, 70_000), (4, 70_000)])
@pytest.mark.parametrize("is_resource", [False, True])
def test_unsigned_weights_may_be_written_as_signless_integers(bits, count, is_resource):
    stored = Q(f"ui{bits}", 0.5).draw(count).astype(np.uint8)
    type, digits = Q(f"u{bits}", 0.5).of(count), stored.tobytes().hex().upper()
    value = "dense_resource<w>" if is_resource else f'dense<"0x{digits}">'
    body = f"""%w = "stablehlo.constant"() {{value = {value} : tensor<{count}xi{bits}>}} : () -> {type}
    %y = stablehlo.uniform_dequantize %w : ({type}) -> {tensor(count)}"""
    resources = f'\n{{-# dialect_resources: {{ builtin: {{ w: "0x01000000{digits}" }} }} #-}}'
    assert_same(load(main([], tensor(count), body) + resources * is_resource)(), stored * np.float32(0.5))


def test_a_bitcast_gives_the_stored_integers():
    stored = A.draw(8)
    assert_same(applied("bitcast_convert", [A.of(8)], tensor(8, element="i8"))(stored), stored)


def test_32_bit_integers_are_not_rounded_on_their_way():
    q, stored = Q("i32", 0.5), np.int32([[2**31 - 1, -(2**24) - 1]])
    assert_same(applied("reshape", [q.of(1, 2)], q.of(2))(stored), stored[0])


REFUSED = {
    "float argument": (lambda: applied("uniform_dequantize", [A.of(8, 3)], tensor(8, 3))(X), "i8"),
    "too few scales": (lambda: applied("uniform_dequantize", [COLUMNS.of(2, "?")], tensor(2, "?"))(A.draw(2, 4)), "3 scales"),
    "blocks": (lambda: load(main([t := "tensor<2x2x!quant.uniform<i8:f32:{0:1, 1:2}, {{1.0}, {2.0}}>>"], t, "").replace("%y", "%a")), "per tensor or per axis"),
}  # fmt: skip


@pytest.mark.parametrize(("attempt", "message"), REFUSED.values(), ids=REFUSED)
def test_what_has_no_one_meaning_is_refused(attempt, message):
    with pytest.raises(HloCallError, match=message):
        attempt()


@pytest.mark.parametrize(
    "op, attributes, want",
    [
        ("collective_permute", "source_target_pairs = dense<[[0, 1]]> : tensor<1x2xi64>", [[0, 0], [1, 2]]),
        ("collective_broadcast", "replica_groups = dense<[[1]]> : tensor<1x1xi64>", [[0, 0], [3, 4]]),
    ],
)
def test_a_device_that_receives_nothing_gets_the_value_zero(op, attributes, want):
    q = Q("i8", 0.5, 10)
    module = load(f"""module attributes {{mhlo.num_replicas = 2 : i32}} {{
      func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {{
        %q = stablehlo.uniform_quantize %x : (tensor<2xf32>) -> {q.of(2)}
        %r = "stablehlo.{op}"(%q) {{{attributes}}} : ({q.of(2)}) -> {q.of(2)}
        %y = stablehlo.uniform_dequantize %r : ({q.of(2)}) -> tensor<2xf32>
        return %y : tensor<2xf32>
      }}
    }}""")
    assert module(np.float32([[1, 2], [3, 4]])).tolist() == want
