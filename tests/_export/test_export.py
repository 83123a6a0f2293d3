import collections
import json
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, normal, text_of, xla
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

import hlocall
from hlocall import HloCallError, export, hlo_call
from hlocall._reading import read

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X, Y, Z = (normal(2, 3, seed=seed) for seed in range(3))
SQUARE = normal(3, 3) + 3 * np.eye(3, dtype=np.float32)
Pair = collections.namedtuple("Pair", "second first")


class Layers(list):
    pass


class Scaled(collections.abc.Mapping):
    """A mapping whose constructor does not take a mapping."""

    def __init__(self, w):
        self.table = {"w": w}

    def __getitem__(self, key):
        return self.table[key]

    def __iter__(self):
        return iter(self.table)

    def __len__(self):
        return 1


def weighed(*args):
    """A sum that changes if any two leaves change places."""
    return sum(leaf * 3.0**i for i, leaf in enumerate(jax.tree.leaves(args)))


CALLS = {
    "nested": (lambda p, x: p["b"]["w"] * x - p["a"], ({"b": {"w": X}, "a": Y}, Z)),
    "unused": (lambda p, x, y: p["a"] + y, ({"a": X, "unused": normal(5)}, Y, Z)),
    "scalars": (lambda x, s, n, b: jnp.where(b, x.astype(jnp.bfloat16) * s, n), (X, 0.5, 3, True)),
    "wide_numpy": (lambda x, i: jnp.asarray(x)[i], (X.astype(np.float64), np.array([1, 0, 1]))),
    "deque": (lambda d: next(iter(d)) - 2 * d[-1]["w"], (collections.deque([X, {"w": Y}]),)),
    "mapping": (lambda m: m["z"] - 2 * m["a"][0], (types.MappingProxyType({"z": X, "a": [Y]}),)),
    "own_mapping": (lambda m: 2 * m["w"], (Scaled(X),)),
    "list_subclass": (lambda layers: layers[0] - 2 * layers[1], (Layers([X, Y]),)),
    "namedtuple": (lambda p: p.first - 2 * p.second, (Pair(X, Y),)),
    "order_of_a_dict": (lambda p: weighed(*p.values()), ({"z": X, "a": Y},)),
    "none": (lambda a, p: p["w"], (None, {"w": X, "b": None})),
    "shared_names": (weighed, ({"w": X, "b": Y}, {"w": Z}, {"b": X, "w": Y})),
    "key_named_as_an_argument": (lambda x, p: weighed(x, p), (X, {"x": Y})),
    "one_name_twice": (weighed, ({"a.b": X, "a": {"b": Y}},)),
    "key_named_as_a_list": (lambda a, p: weighed(a, p), ([X], {"a": [Y]})),
    "int_keys": (weighed, ({10: X, 2: Y}, {"layers": {10: X, 2: Z}})),
    "key": (lambda key, x: x + jax.random.normal(key, x.shape), (jax.random.key(1), X)),
    "keys": (jax.vmap(jax.random.uniform), (jax.random.split(jax.random.key(1), 3),)),
    "no_arguments": (lambda: jnp.arange(6.0).reshape(2, 3), ()),
    "several_results": (lambda x: {"b": x.T, "a": (x.sum(), 2)}, (X,)),
}


@pytest.mark.parametrize("layout", ["row", "col"])
@pytest.mark.parametrize("case", CALLS)
def test_round_trip_equals_the_function(case, layout):
    f, args = CALLS[case]
    got = hlo_call(export(f, *args, layout=layout), *args, layout=layout)
    assert_close(jax.tree.leaves(got), jax.tree.leaves(f(*args)))


def test_any_key_is_a_name():
    keys = [
        'a"b',
        "it's",
        "two\nlines",
        "a.b",
        "größe 模型",
        "",
        "back\\slash",
        "}>) loc(",
        "// no",
        ': "0x00',
        "\0\ud800",
    ]
    params = {key: normal(2, seed=i) for i, key in enumerate(keys)}
    text = export(weighed, params)
    assert [entry.name for entry in hlocall.load(text).inputs] == sorted(keys)
    assert_close(hlo_call(text, collections.OrderedDict(params)), weighed(params))
    assert_close(xla(text)(*jax.tree.leaves(params)), [weighed(params)])


def test_whole_arguments_take_the_names_in_the_signature():
    text = export(lambda params, x, *rest: x, {"fc": [X]}, jax.ShapeDtypeStruct((2,), np.int8), Y)
    assert list(map(str, hlocall.load(text).inputs)) == ["fc.0: f32[2,3]", "x: i8[2]", "arg2: f32[2,3]"]


def test_column_major_module_takes_and_gives_reversed_arrays():
    a = normal(2, 3, 4)
    assert_close(xla(export(lambda a: jnp.cumsum(a, 0), a, layout="col"))(a.T), [np.cumsum(a, 0).T])


def test_a_key_comes_back_as_its_data():
    key = jax.random.key(3, impl="rbg")
    assert_close(hlo_call(export(jax.random.split, key), key), jax.random.key_data(jax.random.split(key)))


@pytest.mark.parametrize("array", [np.asarray, jnp.asarray])
def test_large_closed_over_constants_stay_inside(array):
    table = array(normal(64, 64))
    inner = jax.jit(lambda x: lax.scan(lambda x, _: (jnp.tanh(x @ table), None), x, length=2)[0])
    assert_close(xla(export(inner, normal(64)))(normal(64)), [inner(normal(64))])


PORTABLE = {
    "lgamma": lambda a: lax.lgamma(a * a) + lax.digamma(a * a + 1),
    "recent_ops": lambda a: jnp.exp2(a) + jnp.log2(a * a) + jax.nn.gelu(a, approximate=False),
    "solve": lambda a: jnp.linalg.solve(a, a.T),
    "cholesky": lambda a: jnp.linalg.cholesky(a @ a.T),
    "qr": lambda a: jnp.linalg.qr(a)[1] ** 2,
    "complex_convolution": lambda a: jnp.convolve(lax.complex(a[0], a[1]), lax.complex(a[2], a[0])),
    "cumulative": lambda a: lax.cumlogsumexp(a) + jnp.cumprod(a, 1),
}


@pytest.mark.parametrize("case", PORTABLE)
def test_no_kernel_of_one_device_is_used_where_jax_can_do_without(case):
    f = PORTABLE[case]
    text = export(f, SQUARE)
    assert not re.search(r"_ffi|sdy\.|stablehlo\.(exp2|log2|fma)", text)
    assert_close([*xla(text)(SQUARE), hlo_call(text, SQUARE)], [f(SQUARE)] * 2)


def test_a_kernel_of_one_device_is_warned_of():
    with pytest.warns(UserWarning, match="tied to one device.*syev") as caught:
        text = export(jnp.linalg.eigvalsh, SQUARE)
    assert caught[0].filename == __file__
    assert_close(hlo_call(text, SQUARE), jnp.linalg.eigvalsh(SQUARE))


@pytest.mark.skipif(not hasattr(lax, "fma"), reason="this JAX has no fma")
def test_a_recent_op_is_warned_of():
    with pytest.warns(UserWarning, match="stablehlo.fma"):
        export(lax.fma, X, Y, Z)


def test_shardings_stay_behind():
    rows = NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), ("data",)), PartitionSpec("data"))
    x = normal(8, 2)
    f = jax.jit(lambda x: lax.with_sharding_constraint(jnp.sin(x), rows) * 2, in_shardings=rows, out_shardings=rows)
    text = export(f, jax.device_put(x, rows))
    assert "sdy" not in text
    assert_close(xla(text)(x), [np.sin(x) * 2])


def test_gradient_of_an_imported_loop_runs_on_xla_alone():
    def grow(x):
        return lax.while_loop(lambda y: y < 100, lambda y: y * x, x)

    module = hlocall.load(text_of(grow, np.float32(3)), vjp=False)
    assert_close(xla(export(jax.grad(module), np.float32(3)))(np.float32(3)), [5 * 3.0**4])


def printing(x, ordered=False):
    jax.debug.print("{}", x, ordered=ordered)
    return x


def sharded(x):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("data",))
    return jax.shard_map(jnp.sin, mesh=mesh, in_specs=PartitionSpec("data"), out_specs=PartitionSpec("data"))(x)


REFUSALS = {
    "pure_callback": (lambda: export(lambda x: jax.pure_callback(np.sin, jax.typeof(x), x), X), "calls back"),
    "print": (lambda: export(printing, X), "calls back"),
    "ordered_print": (lambda: export(lambda x: printing(x, True), X), "calls back"),
    "shard_map": (lambda: export(sharded, X), "shard_map"),
    "string": (lambda: export(weighed, {"w": "text"}), r"args\[0\]\['w'\] is a str"),
    "symbolic": (lambda: export(weighed, jax.ShapeDtypeStruct(jax.export.symbolic_shape("b"), "f4")), "symbolic"),
    "layout": (lambda: export(weighed, X, layout="F"), "col"),
    "not_a_function": (lambda: export(X, X), "function"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_refusal_names_the_cause(case):
    attempt, says = REFUSALS[case]
    with pytest.raises(HloCallError, match=says):
        attempt()


def test_the_structure_of_the_call_is_recorded():
    def f(unused, x, default=1):
        return {'b"\\': [x, None], "a": Pair(x, {3: x}), "c": ()}

    structure = json.loads(read(export(f, None, X)).functions["main"].structure)
    pair = ["namedtuple", ["Pair", ["second", "first"]], [["result", 0], ["dict", [3], [["result", 1]]]]]
    results = ["dict", ["a", 'b"\\', "c"], [pair, ["list", [["result", 2], ["constant", None]]], ["tuple", []]]]
    assert structure == {"arguments": ["unused", "x"], "results": results}
