"""Every encoding of a module, the syntax that jaxlib lacks, and the names and lines that a source records."""

import collections
import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, lowered, normal, text_of
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from samples import ENCODINGS, MHLO, encoded, reencoded

from hlocall import HloCallError, hlo_call, load

TABLE = normal(3, 4, seed=9)
X, W = normal(2, 3), normal(3, 4)


def model(w, x):
    y = jnp.tanh(x @ (w + TABLE))
    return jax.lax.scan(lambda total, row: (total + jnp.sort(row), total.max()), y[0], y)


def loss(f):
    return jax.value_and_grad(lambda *args: sum(jnp.sin(y).sum() for y in jax.tree.leaves(f(*args))))


def names(source):
    return [entry.name for entry in load(source, layout="row").inputs]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_encoding_gives_values_and_gradients(encoding, tmp_path):
    source = encoded(encoding, model, W, X)
    assert_close(loss(load(source))(W, X), loss(model)(W, X))
    if isinstance(source, str | bytes):
        (tmp_path / "model").write_bytes(source.encode() if isinstance(source, str) else source)
        assert [entry.shape for entry in load(tmp_path / "model").inputs] == [W.shape, X.shape]


@pytest.mark.parametrize("wrap", [bytearray, memoryview])
def test_any_buffer_serves_as_bytes(wrap):
    assert_close(hlo_call(wrap(encoded("bytecode", jnp.sin, X)), X), np.sin(X))


@pytest.mark.parametrize("as_bytecode", [False, True])
def test_mhlo(as_bytecode):
    def plain(x):
        y = jnp.pad(x.T @ x, ((1, 0), (0, 0)))[::2]
        return jnp.where(y > 0, y, jnp.exp(y)).sum(1) * np.float32([2, 3])

    source = reencoded(MHLO) if as_bytecode else MHLO
    assert_close(loss(load(source))(X), loss(plain)(X))


@pytest.mark.parametrize("header", ["HloModule m...\n", "/* no header */\n"])
def test_hlo_text_with_tuples_and_dots_that_elide_nothing(header):
    text = """ENTRY e {
      p = (f32[2], f32[]) parameter(0), metadata={op_name="constant({...})"}
      a = f32[2] get-tuple-element(p), index=0  // and so on ...
      b = f32[] get-tuple-element(p), index=1
      ROOT t = (f32[], (f32[2])) tuple(b, (f32[2]) tuple(a))
    }"""
    assert_close(hlo_call(header + text, X[0, :2], 5.0), (5, X[0, :2]))


@pytest.fixture(params=["object", "serialised"])
def export(request):
    def make(f, *args, platforms=("cpu",), **kwargs):
        exported = jax.export.export(jax.jit(f), platforms=platforms)(*args, **kwargs)
        return exported if request.param == "object" else bytes(exported.serialize())

    return make


def test_export_takes_the_arguments_that_jax_dropped(export):
    f = lambda unused, params, x: x * params["b"]
    args = normal(5), {"a": X, "b": 2 * X}, X + 1
    source = export(f, *args)
    assert names(source) == ["arg0", "a", "b", "x"]
    assert_close(
        jax.grad(lambda *a: hlo_call(source, *a).sum(), (0, 1, 2))(*args),
        jax.grad(lambda *a: f(*a).sum(), (0, 1, 2))(*args),
    )


def test_export_with_keyword_arguments(export):
    source = export(lambda x, *, scale, shift: x * scale + shift, X, shift=X, scale=X)
    assert_close(hlo_call(source, X, {"shift": X + 1, "scale": 3 * X}), 3 * X * X + X + 1)


def test_export_with_symbolic_shapes(export):
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 3"), np.float32)
    module = load(export(lambda unused, x: x.reshape(-1) * x.shape[0], spec, spec, platforms=("cpu", "cuda")))
    assert [entry.shape for entry in module.inputs] == [(None, 3)] * 2
    assert_close(module(X, X), 2 * X.ravel())


def test_export_with_keys(export):
    f, key = lambda unused, key: jax.random.normal(key, (3,)), jax.random.key(7)
    source = export(f, key, key)
    assert_close(hlo_call(source, key, key), f(key, key))


def test_export_with_a_mesh(export):
    sharding = NamedSharding(Mesh(jax.devices("cpu")[:2], ("rows",)), PartitionSpec("rows"))
    f = lambda x: jax.lax.with_sharding_constraint(jnp.sin(x), sharding).sum(0)
    assert_close(hlo_call(export(f, jax.device_put(X, sharding)), X), np.sin(X).sum(0))


Pair = collections.namedtuple("Pair", "weight bias")
jax.export.register_namedtuple_serialization(Pair, serialized_name="test_sources.Pair")


def test_export_with_a_pytree_class_that_only_the_caller_knows(export):
    source = export(lambda pair, x: x * pair.weight + pair.bias, Pair(X, X), X)
    assert names(source) == ["weight", "bias", "x"]
    assert_close(hlo_call(source, {"weight": 2 * X, "bias": X + 1}, X), 2 * X * X + X + 1)


def test_export_whose_signature_contradicts_its_module():
    exported = jax.export.export(jax.jit(lambda a, b: b))(X, W)
    with pytest.raises(HloCallError, match="do not match"):
        load(dataclasses.replace(exported, module_kept_var_idx=(0,)))


def test_lowered_supplies_the_constants_that_jax_hoists_and_its_text_never_takes_an_argument_for_them():
    big, other, key = normal(1000), jnp.asarray(normal(1000, seed=1)), jax.random.split(jax.random.key(0), 500)
    f = lambda unused, x: x * big + other + jax.random.normal(key[3])
    low, x = jax.jit(f).lower(big, big), normal(1000, seed=2)
    assert_close(hlo_call(low, 0 * x, x), f(0, x))
    if "jax.const" in low.as_text():
        with pytest.raises(HloCallError, match=r"jax.const.*Lowered"):
            load(low.as_text())
    else:
        assert_close(hlo_call(low.as_text(), x), f(0, x))


@pytest.mark.parametrize("encoding", ["text with locations", "bytecode", "artifact", "lowered"])
def test_names_from_jax(encoding):
    keys = ["a.b", 'it\'s "so"', "größe", "x]['y", "back\\slash\n", "0"]
    params = {"odd": dict.fromkeys(keys, X), "list": [X, {"w": X}], "ints": {-1: X}}
    source = encoded(encoding, lambda params, x: sum(jax.tree.leaves(params)) + x, params, X)
    assert names(source) == ["ints.-1", "list.0", "list.1.w", *(f"odd.{key}" for key in sorted(keys)), "x"]


def with_names(*locations):
    parameters = ", ".join(f'%a{i}: tensor<f32> loc("{name}")' for i, name in enumerate(locations))
    return f"func.func @main({parameters}) -> tensor<f32> {{ return %a0 : tensor<f32> }}"


@pytest.mark.parametrize(
    "location, name",
    [
        ("arg2.layer_1.weight (path=(:args, 2, 1, 1))", "layer_1.weight"),
        ("arg2.layers.1.bias (path=(:args, 2, 1, 1, 2))", "layers.0.bias"),
        ("arg2.layers[2].π (path=(:args, 2, 1, 2, 1))", "layers.1.π"),
        ("arg1[w] (path=(:args, 1, :w))", "w"),
        ("arg3 (path=(:args, 3))", "arg3"),
        ("p[<flat index 1>].w", "1.w"),
        ("p['unclosed", "p['unclosed"),
        ("p['\\\\N{']", None),
    ],
)
def test_names_from_locations(location, name):
    assert names(with_names(location, "other")) == [name, "other"]


def test_a_python_tuple_stands_for_a_julia_tuple():
    text = with_names("arg1.layers.2.w (path=(:args, 1, 1, 2, 1))", "arg1.layers.1.w (path=(:args, 1, 1, 1, 1))")
    assert hlo_call(text, {"layers": ({"w": 10.0}, {"w": 20.0})}) == 20


@pytest.mark.parametrize(
    "symbol", ['"*_broadcast_scalar"', '"Const{typeof(f)}(f) // loc(a: b)"', '"\\CF\\80 \\22\\FF"', '"π"']
)
def test_quoted_symbols(symbol):
    text = f"""
    module @"reactant_f!..." {{
      func.func private @{symbol}(%x: tensor<f32>) -> tensor<f32> {{
        %0 = stablehlo.sine %x : tensor<f32>
        return %0 : tensor<f32>
      }}
      func.func @main(%x: tensor<3xf32>, %y: tensor<f32>) -> (tensor<3xf32>, tensor<f32>) {{
        %0 = enzyme.batch @{symbol}(%x) {{batch_shape = array<i64: 3>}} : (tensor<3xf32>) -> tensor<3xf32>
        %1 = call @{symbol}(%y) : (tensor<f32>) -> tensor<f32>
        return %0, %1 : tensor<3xf32>, tensor<f32>
      }}
    }}"""
    assert_close(hlo_call(text, X[0], 1.0), (np.sin(X[0]), np.sin(1)))


@pytest.mark.parametrize(
    "statement, config",
    [
        ("enzymexla.op %x, %x : T", {}),
        ("enzymexla.op %x, %x : T, T -> T", {}),
        ("enzymexla.op(%x, %x) : (T, T) -> (T) loc(#loc)", {}),
        ("enzymexla.op %x, %x, mode = TANH : (T, T) -> T", {"mode": "TANH"}),
        ("enzymexla.op %x, %x, mode = <TANH>, n = -2 : (T, T) -> T", {"mode": "TANH", "n": -2}),
        ("enzymexla.op %x, %x <shape = [2, 3], uplo = F> : (T, T) -> T", {"shape": [2, 3], "uplo": "F"}),
        ("enzymexla.op %x, %x <{n = 6 : i64}> {enzymexla.bounds = [#enzymexla<guaranteed NO>], on} : (T, T) -> T", {"n": 6, "on": True}),
        ("enzyme.op %x,\n %x {\n a = [#enzyme<activity enzyme_dup>, // why: not\n #enzyme.activity<enzyme_const>],\n enzyme.hint\n}\n : (T, T)\n -> T", {"a": ["enzyme_dup", "enzyme_const"]}),
        ('enzyme.op %x, %x {s = "a: }\\22", side = #enzymexla.side<right>} : (T, T) -> T', {"s": 'a: }"', "side": "right"}),
        ('"enzymexla.op"(%x, %x) <{amount = 2 : si32}> {\n enzymexla.non_negative.x = 1\n} : (T, T) -> T', {"amount": 2}),
        ("stablehlo.from_the_future %x, %x, dims = [1] : T", {"dims": [1]}),
    ],
)  # fmt: skip
def test_ops_that_jaxlib_does_not_know_are_read_in_their_printed_syntax(statement, config):
    text = f"llvm.module_flags [#llvm.flag<warning, 2 : i32>] func.func @main(%x: T) -> T {{ %0 = {statement} return %0 : T }} #loc = loc(unknown)"
    seen = []
    lowerings = {re.search(r"[\w.]+", statement)[0]: lambda a, b, /, **config: (seen.append(config), a * b)[1]}
    assert_close(hlo_call(re.sub(r"\bT\b", "tensor<2x3xf32>", text), X, lowerings=lowerings), X * X)
    assert seen == [config]


BEFORE_THE_FAULT = {
    "locations": '%a = stablehlo.sine %x : tensor<600xf32> loc(callsite("f.py":90:1 at\n "g.py":91:2))',
    "bridged op": "%a = enzymexla.math.gelu %x,\n approximation = TANH\n : (tensor<600xf32>)\n -> tensor<600xf32>",
    "cut constant": f'%a = stablehlo.constant\n dense<"0x{"00" * 2400}">\n : tensor<600xf32>',
    "comment": '// loc( "\n// %b = enzyme.batch {',
}
FAULTS = {
    "syntax": "%b = stablehlo.sine %x %x",
    "verifier": "%b = stablehlo.reshape %x : (tensor<600xf32>) -> tensor<7xf32>",
    "no rule": '%b = "my.op"(%x) : (tensor<600xf32>) -> tensor<600xf32>',
    "no rule, bridged": "%b = enzymexla.nothing %x\n : tensor<600xf32>",
    "elided": "%b = stablehlo.constant dense_resource<__elided__> : tensor<600xf32>",
    "type": "%b = stablehlo.convert %x : (tensor<600xf32>) -> tensor<600xf6E2M3FN>",
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("before", BEFORE_THE_FAULT)
def test_errors_give_the_true_line(before, fault):
    head = f"func.func @main(%x: tensor<600xf32>) {{\n{BEFORE_THE_FAULT[before]}\n"
    line = head.count("\n") + 1
    with pytest.raises(HloCallError, match=rf"line {line}\b"):
        load(f'{head}{FAULTS[fault]} loc("other.py":77:1)\nreturn\n}}'.replace("\n", "\r\n"))


def test_line_in_text_that_jax_printed_with_locations():
    text = lowered(model, W, X).as_text(debug_info=True).replace("stablehlo.tanh", "my.tanh")
    with pytest.raises(HloCallError, match=rf"my.tanh \(line {text[: text.index('my.tanh')].count(chr(10)) + 1}\)"):
        load(text)


@pytest.mark.parametrize("spell", [str, reencoded])
def test_vhlo_that_is_not_marked_as_an_artifact(spell):
    with jax.interpreters.mlir.make_ir_context():
        text = str(jax.interpreters.mlir.ir.Module.parse(encoded("artifact", jnp.sin, X)))
    assert "vhlo.sine" in text
    assert_close(hlo_call(spell(text), X), np.sin(X))


def test_a_module_inside_a_module():
    assert_close(hlo_call(f"module {{ {text_of(jnp.sin, X)} }}", X), np.sin(X))
