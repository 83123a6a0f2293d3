"""How arguments meet parameters: layout, order, names and types."""

import collections
import dataclasses
import types

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from helpers import assert_close, lowered, normal, text_of

from hlocall import HloCallError, hlo_call, load

A, B, C = (np.float32(n) for n in (1, 2, 3))
DIGITS = text_of(lambda a, b, c: 100 * a + 10 * b + c, A, B, C)  # Its result spells the order of its arguments.


def identity(type):
    return f"func.func @main(%x: tensor<{type}>) -> tensor<{type}> {{ return %x : tensor<{type}> }}"


def named(f, *args):
    return lowered(f, *args).as_text(debug_info=True)


class TestLayout:
    def test_col_reverses_every_axis_of_arguments_and_results(self):
        x = normal(2, 3, 4)
        text = text_of(lambda t: (t[1], jnp.cumsum(t, 2)), x.T)
        assert_close(hlo_call(text, x, layout="col"), (x[:, :, 1], np.cumsum(x, 0)))

    def test_col_transposes_square_arrays_and_their_gradients(self):
        x = normal(3, 3)
        text = text_of(lambda t: t[0, 2], x)
        value, gradient = jax.value_and_grad(lambda x: hlo_call(text, x, layout="col"))(x)
        assert value == x[2, 0]
        assert np.argwhere(gradient).tolist() == [[2, 0]]

    @pytest.mark.parametrize(("layout", "shape", "cure"), [("row", (2, 3), "col"), ("col", (3, 2), "row")])
    def test_mismatch_names_the_layout_that_cures_it(self, layout, shape, cure):
        with pytest.raises(HloCallError, match=f'pass layout="{cure}"'):
            hlo_call(identity("3x2xf32"), normal(*shape), layout=layout)

    def test_inputs_are_described_as_the_caller_sees_them(self):
        (entry,) = load(identity("?x3x2xbf16"), layout="col").inputs
        assert (entry.name, entry.shape, entry.dtype) == (None, (2, 3, None), ml_dtypes.bfloat16)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Registered:
    z: jax.Array
    y: jax.Array


class Settings(dict):
    pass


class Ordered(collections.OrderedDict):
    pass


@pytest.mark.parametrize(
    "args",
    [
        (A, B, C),
        ([A, None, (B,)], None, C),
        ({"c": C, "a": A, "b": {"x": B}},),
        (collections.OrderedDict(z=A, y=B), C),
        (Ordered(z=A, y=B), C),
        (collections.namedtuple("Pair", "z y")(A, B), C),
        (Registered(A, B), C),
        (collections.deque([A, {"k": collections.deque([B])}]), C),
        (types.MappingProxyType({"z": B, "y": A}), C),
        (Settings(z=B, y=A), C),
        (1, 2.0, jnp.float32(3)),
    ],
    ids=lambda args: type(args[0]).__name__,
)
def test_leaves_fill_parameters_in_jaxs_order(args):
    assert hlo_call(DIGITS, *args) == 123


class TestNames:
    NAMES = ("fc.weight", "fc.bias", "x")

    @pytest.mark.parametrize(
        "args",
        [
            ({"fc": {"weight": A, "bias": B}}, C),
            ({"fc.weight": A, "fc.bias": B}, C),
            (C, {"fc": {"weight": A}, "fc.bias": B}),
            ({"x": C, "fc": {"bias": B}}, A),
            ([A, B], C),
        ],
    )
    def test_named_leaves_find_their_parameters_and_the_rest_fill_in(self, args):
        assert hlo_call(DIGITS, *args, names=self.NAMES) == 123

    def test_gradient_has_the_arguments_structure(self):
        got = jax.grad(lambda p: hlo_call(DIGITS, p, C, names=self.NAMES))({"fc": {"weight": A, "bias": B}})
        assert got == {"fc": {"weight": 100, "bias": 10}}

    def test_list_index_is_part_of_a_name_under_a_key(self):
        assert hlo_call(DIGITS, {"layers": [C, A], "z": B}, names=["layers.1", "z", "layers.0"]) == 123

    def test_shared_name_is_matched_in_order(self):
        assert hlo_call(DIGITS, {"w": A, "b": C}, {"w": B}, names=["w", "w", "b"]) == 123

    def test_recorded_names_bind_a_flat_dict_whose_keys_sort_otherwise(self):
        params = {"layers": [np.float32(i) for i in range(12)]}
        text = named(lambda p: jnp.stack(p["layers"]), params)
        assert_close(hlo_call(text, {f"layers.{i}": np.float32(i) for i in range(12)}), np.arange(12))

    def test_one_dict_may_hold_all_of_the_arguments(self):
        text = named(lambda x, params: 100 * x + 10 * params["z"] + params["a"], A, {"z": B, "a": C})
        assert hlo_call(text, {"x": A, "params": {"z": B, "a": C}}) == 123

    def test_key_is_not_confused_with_an_argument_of_the_same_name(self):
        text = named(lambda x, params: 100 * x + 10 * params["x"] + params["y"], A, {"x": B, "y": C})
        assert hlo_call(text, A, {"x": B, "y": C}) == 123

    def test_an_ordered_dict_fills_plain_arguments_by_position(self):
        text = named(lambda a, b, c: 100 * a + 10 * b + c, A, B, C)
        assert hlo_call(text, collections.OrderedDict(q=A, p=B), C) == 123

    @pytest.mark.parametrize(
        ("params", "missing", "unexpected"),
        [
            ({"fc.weight": A, "fc.offset": B}, "fc.bias", "fc.offset"),
            ({"kernel": A, "offset": B}, "fc.weight, fc.bias", "kernel, offset"),
            ({"fc.weight": A}, "fc.bias", "none"),
            ({"fc.weight": A, "fc.bias": B, "step": B}, "none", "step"),
        ],
    )
    def test_names_that_match_only_in_part_are_listed(self, params, missing, unexpected):
        with pytest.raises(HloCallError, match=f"Missing: {missing}\n  Unexpected: {unexpected}\n"):
            hlo_call(DIGITS, params, C, names=self.NAMES)

    def test_mismatch_that_reordering_would_cure_says_so(self):
        text = text_of(lambda weight, bias: weight @ bias, normal(2, 3), normal(3))
        with pytest.raises(HloCallError, match=r"(?s)args\[0\]\['bias'\] is f32\[3\].*names=.*OrderedDict"):
            hlo_call(text, {"weight": normal(2, 3), "bias": normal(3)})

    @pytest.mark.parametrize("names", [["a", "b"], "abc", [1, 2, 3], 3])
    def test_names_must_be_one_string_for_each_parameter(self, names):
        with pytest.raises(HloCallError, match="names"):
            load(DIGITS, names=names)


class ArrayLike:
    def __array__(self, dtype=None, copy=None):
        return np.float32([1, 2])


class TestTypes:
    @pytest.mark.parametrize(
        ("type", "given", "want"),
        [
            ("bf16", 0.5, ml_dtypes.bfloat16(0.5)),
            ("f8E4M3FN", 2, ml_dtypes.float8_e4m3fn(2)),
            ("complex<f32>", 2, np.complex64(2)),
            ("i4", -8, ml_dtypes.int4(-8)),
            ("i4", np.int64(7), ml_dtypes.int4(7)),
            ("ui32", 2**32 - 1, np.uint32(2**32 - 1)),
            ("ui32", np.int64(2**32 - 1), np.uint32(2**32 - 1)),
            ("i8", jnp.uint32(5), np.int8(5)),
            ("i1", True, np.True_),
            ("i64", np.int64(-7), np.int32(-7)),
            ("f32", np.float64(0.1), np.float32(0.1)),
            ("f32", np.array(1.5, ">f4"), np.float32(1.5)),
            ("2xf32", ArrayLike(), np.float32([1, 2])),
            ("0xi8", np.zeros(0, np.int64), np.zeros(0, np.int8)),
        ],
    )
    def test_accepted(self, type, given, want):
        got = hlo_call(identity(type), given)
        assert got.dtype == want.dtype
        assert np.array_equal(got, want)

    @pytest.mark.parametrize(
        ("type", "given", "says"),
        [
            ("i32", 1.0, "float"),
            ("f32", 1j, "complex"),
            ("i1", 2, "int"),
            ("i8", 128, "128, which does not fit"),
            ("ui8", np.int32(-1), "-1, which does not fit"),
            ("ui8", jnp.int32(256), "256, which does not fit"),
            ("i64", 2**40, "jax_enable_x64"),
            ("f32", np.int32(1), "astype"),
            ("i32", np.True_, "astype"),
            ("bf16", np.float32(1), "astype"),
            ("f32", "1.0", "str"),
            ("f32", np.array(None), "object"),
            ("f64", 1.0, "jax_enable_x64"),
            ("ui64", 1, "jax_enable_x64"),
            ("complex<f64>", 1, "jax_enable_x64"),
        ],
    )
    def test_refused(self, type, given, says):
        with pytest.raises(HloCallError, match=says):
            hlo_call(identity(type), given)

    def test_f64_is_not_narrowed_while_x64_is_on(self):
        with jax.enable_x64(True), pytest.raises(HloCallError, match="f64"):
            hlo_call(identity("2xf32"), np.zeros(2))

    def test_python_scalar_keeps_its_role_under_jit_and_grad(self):
        module = load(identity("bf16"))
        assert jax.jit(module)(2).dtype == ml_dtypes.bfloat16
        assert jax.grad(module)(0.5) == 1

    def test_prng_key_is_passed_as_its_data(self):
        key = jax.random.key(3)
        assert_close(jax.jit(load(text_of(jax.random.uniform, key)))(key), jax.random.uniform(key))

    def test_i64_result_is_int32_until_it_does_not_fit(self):
        with jax.enable_x64(True):
            text = text_of(lambda i: i * i, np.int64(0))
            assert hlo_call(text, 2**20) == 2**40
        assert hlo_call(text, 5).dtype == np.int32
        with pytest.raises(HloCallError, match="jax_enable_x64"):
            hlo_call(text, 2**20)

    def test_arguments_are_never_donated(self):
        text = jax.jit(jnp.sin, donate_argnums=0).lower(normal(3)).as_text()
        x = jnp.asarray(normal(3))
        hlo_call(text, x)
        assert not x.is_deleted()
