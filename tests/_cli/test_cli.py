"""The command line, in this process but for one test: starting Python costs more than any command."""

import json
import multiprocessing
import pathlib
import pickle
import signal
import subprocess
import sys
import zipfile

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from helpers import assert_close, lowered, normal, text_of, xla
from jax import lax

from hlocall import HloCallError, Module, export, hlo_call, load
from hlocall._cli import files, main, terminal
from hlocall._module.bundle import Bundle
from hlocall._module.interface import Interface
from hlocall._ops import RULES

A, B, X = normal(2, 3), normal(3, 4), np.float32([0.5, -1, 2, 3])


def module(*lines, type="tensor<4xf32>"):
    """A function of %x whose result is %y. Its first op is on line 2."""
    body = "".join(f"  {line}\n" for line in lines)
    return (
        f"func.func @main(%x: T) -> T {{\n{body}  return %y : T\n}}".replace(": T", f": {type}")
        .replace("> T", f"> {type}")
        .replace("(T)", f"({type})")
    )


SQUARE = module("%y = stablehlo.multiply %x, %x : T")
SUBTRACT = module("%y = stablehlo.subtract %x, %z : T").replace("(%x", "(%x: tensor<4xf32>, %z")


@pytest.fixture
def hlocall(tmp_path, monkeypatch, capsys):
    """Runs a command in an empty directory, with `source` as the file `m`."""
    monkeypatch.chdir(tmp_path)

    def command(line, source=None):
        if source is not None:
            pathlib.Path("m").write_bytes(source.encode() if isinstance(source, str) else bytes(source))
        try:
            status = main(line.split())
        except SystemExit as exit:
            status = exit.code
        out, err = capsys.readouterr()
        return status, out, err

    return command


def saved():
    with np.load("out.npz") as archive:
        return [archive[f"arr_{i}"] for i in range(len(archive))]


def test_python_runs_the_package_as_a_command():
    done = subprocess.run([sys.executable, "-m", "hlocall", "--version"], capture_output=True, text=True, check=True)
    assert done.stdout.startswith("hlocall ") and jax.__version__ in done.stdout


def test_inspect_reports_the_signature_the_ops_and_the_weights(hlocall):
    text = export(lambda p: jnp.sin(jnp.sin(p["a\x1b[2J"] @ B)), {"a\x1b[2J": A})
    report = json.loads(hlocall("inspect m --json --layout col", text)[1])
    assert report["inputs"] == [{"name": "a\x1b[2J", "shape": [3, 2], "dtype": "float32"}]
    assert report["outputs"] == [{"name": None, "shape": [4, 2], "dtype": "float32"}]
    assert report["weights"] == [{"name": "kernel_0", "shape": [4, 3], "dtype": "float32"}]
    assert report["ops"] == {"stablehlo.sine": 2, "stablehlo.dot_general": 1}
    assert report["unsupported"] == report["not_differentiable"] == []
    status, out, _ = hlocall("inspect m")
    assert status == 0 and "f32[2,3]  a\\x1b[2J" in out and "2  stablehlo.sine" in out


@pytest.fixture
def replace_rule(monkeypatch):
    return lambda name, f: monkeypatch.setitem(RULES, name, RULES[name]._replace(function=lambda op, *xs: f(*xs)))


def test_inspect_lists_what_cannot_run_and_what_has_no_derivative(hlocall, replace_rule):
    replace_rule("stablehlo.add", lambda x, y: jax.pure_callback(np.add, jax.typeof(x), x, y))
    text = module(
        '%0 = "my.op"(%x) : (T) -> T',
        "%1 = stablehlo.add %0, %x : T",
        "%2 = stablehlo.custom_call @xla_ffi_python_cpu_callback(%1) : (T) -> T",
        "%y = stablehlo.sine %2 : T",
    )
    status, out, _ = hlocall("inspect m --json", text)
    report = json.loads(out)
    assert status == 0 and [found["line"] for found in report["unsupported"]] == [2, 4]
    assert [(found["op"], found["line"]) for found in report["not_differentiable"]] == [("stablehlo.add", 3)]
    assert "my.op (line 2): it has no rule" in hlocall("inspect m")[1]


def digits(*xs):
    return jnp.stack(xs)


@pytest.mark.parametrize("save", [lambda d: np.savez("in", **d), lambda d: safetensors.numpy.save_file(d, "in.npz")])
def test_numbered_arrays_bind_in_the_order_of_their_numbers(hlocall, save):
    values = np.arange(1, 12, dtype=np.float32)
    save({key: np.array(key[4:], np.float32) for key in sorted(f"arr_{i}" for i in range(1, 12))})
    assert hlocall("run m in.npz -o out.npz", text_of(digits, *values)) == (0, "Wrote out.npz:\n  arr_0  f32[11]\n", "")
    assert_close(saved(), [values])


def test_run_binds_several_files_by_name_and_in_order(hlocall):
    f = lambda p, x, i: ((p["z"] - p["fc"]["a"]) @ x, i + 1)
    text = export(f, {"z": A, "fc": {"a": A}}, B, 1, layout="col")
    safetensors.numpy.save_file({"z": A, "fc.a": A * A}, "w.safetensors")
    np.save("x.npy", B.astype(np.float64))
    np.savez_compressed("i.npz", i=7)
    assert hlocall("run m i.npz --layout col w.safetensors x.npy -o out.npz", text)[::2] == (0, "")
    assert_close(saved(), [(A - A * A) @ B, 8])


@pytest.mark.parametrize("text", [lambda: text_of(jnp.subtract, X, X), lambda: SUBTRACT], ids=["jax", "other"])
@pytest.mark.parametrize("keys", [("z", "a"), ("layer_2", "layer_10"), ("z", "arr_0")], ids="+".join)
@pytest.mark.parametrize("save", [lambda d: np.savez("in", **d), lambda d: safetensors.numpy.save_file(d, "in.npz")])
def test_arrays_that_could_change_places_are_not_bound_by_a_guess(hlocall, save, keys, text):
    save(dict(zip(keys, (X, X * X), strict=True)))
    status, _, err = hlocall("run m in.npz -o out.npz", text())
    assert status == 1 and "could change places" in err and "--names" in err and "OrderedDict" not in err
    assert hlocall(f"run m in.npz -o out.npz --names {keys[1]},{keys[0]}")[2] == ""
    assert_close(saved(), [X * X - X])


def test_names_that_the_module_lacks_bind_in_stored_order_where_the_types_prove_it(hlocall):
    np.savez("in", z=A, a=B)
    assert hlocall("run m in.npz -o out.npz", text_of(jnp.matmul, A, B))[::2] == (0, "")
    assert_close(saved(), [A @ B])
    np.savez("in", a=B, z=A)
    status, _, err = hlocall("run m in.npz -o out.npz")
    assert status == 1 and "--names" in err and "OrderedDict" not in err


@pytest.mark.parametrize("type, x", [("f64", X.astype(np.float64) + 1e-12), ("i64", np.arange(4) + 2**31)])
def test_run_turns_on_64_bits(hlocall, type, x):
    np.save("x.npy", x)
    hlocall("run m x.npy -o out.npz", SQUARE.replace("f32", type))
    np.testing.assert_array_equal(saved()[0], x * x, strict=True)
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("type, dtype", [("bf16", ml_dtypes.bfloat16), ("f8E4M3FN", ml_dtypes.float8_e4m3fn)])
@pytest.mark.parametrize("name", ["x.npz", "x.safetensors"])
def test_narrow_floats_survive_the_way_in_and_out(hlocall, type, dtype, name):
    np.savez("x.npz", X.astype(dtype))
    safetensors.numpy.save_file({"x": X.astype(dtype)}, "x.safetensors")
    text = module("%y = stablehlo.negate %x : T", type=f"tensor<4x{type}>")
    assert "stored exactly as float32" in hlocall(f"run m {name} -o out.npz", text)[1]
    np.testing.assert_array_equal(saved()[0], -X, strict=True)
    pathlib.Path("out.npz").rename("first.npz")
    hlocall("run m first.npz -o out.npz")
    np.testing.assert_array_equal(saved()[0], X, strict=True)


class Trap:
    def __reduce__(self):
        return pathlib.Path("unpickled").touch, ()


ERRORS = {
    "inspect absent.mlir": "absent.mlir",
    "inspect x.npy": "NumPy array",
    "inspect m --func other": "--func one of: 'main'",
    "inspect m extra": "unrecognized",
    "": "COMMAND",
    "run m x.npy": "-o",
    "run m x.npy -o out.npz --layout F": "col",
    "run m -o out.npz": "takes 1 arrays",
    "run m absent.npy -o out.npz": "absent.npy: No such file",
    "run m objects.npy -o out.npz": "never unpickled",
    "run m objects.npz -o out.npz": "never unpickled",
    "run m state.pkl -o out.npz": "not a .npz",
    "run m state.pt -o out.npz": "PyTorch checkpoint",
    "run m e5m2.npy -o out.npz": "Save it as float32",
    "run m cut.npz -o out.npz": "cut.npz",
    "run turned x.npy -o out.npz": "x.npy is f32[2,3], but parameter 0 of @main is f32[3,2].\nEvery shape matches with its axes reversed: pass --layout col",
    "run narrow x.npy -o out.npz": "bf16",
    "run m x.npy -o absent/out.npz": "Cannot write absent/out.npz",
    "run m x.npy -o .": "not a regular file",
    "run m x.npy -o out.npy": "wrong name",
    "grad integer -o out.npz": "no floating input",
    "grad dynamic -o out.npz": "Give it INPUTS",
    "julia m -o my-model.jl": "cannot name one in Julia",
    "julia m -o end.jl": "cannot name one in Julia",
    "julia dynamic -o f.jl": "Give it INPUTS",
    **{f"{line} reactant x.npy": "--layout col" for line in ("run -o out.npz", "check", "grad -o g", "julia -o f.jl")},
    "check callback": "host callback",
}


@pytest.mark.parametrize("line", ERRORS)
def test_an_error_is_one_message_and_leaves_the_files_alone(hlocall, line):
    types = {"m": "2x3xf32", "turned": "3x2xf32", "narrow": "2x3xbf16", "integer": "4xi32", "dynamic": "?xf32"}
    for name, type in types.items():
        pathlib.Path(name).write_text(SQUARE.replace("4xf32", type))
    pathlib.Path("callback").write_text(module("%y = stablehlo.custom_call @xla_python_cpu_callback(%x) : (T) -> T"))
    pathlib.Path("reactant").write_text(f"module @reactant_f {{ {pathlib.Path('m').read_text()} }}")
    np.save("x.npy", A)
    np.save("e5m2.npy", A.astype(ml_dtypes.float8_e5m2))
    np.save("objects.npy", np.array([Trap()]))
    np.savez("objects.npz", np.array([Trap()]))
    pathlib.Path("state.pkl").write_bytes(pickle.dumps(Trap()))
    with zipfile.ZipFile("state.pt", "w") as archive:
        archive.writestr("state/data.pkl", pickle.dumps(Trap()))
    pathlib.Path("cut.npz").write_bytes(pathlib.Path("objects.npz").read_bytes()[:100])
    before = sorted(pathlib.Path().iterdir())
    status, out, err = hlocall(line)
    assert status != 0 and out == "" and err.count("hlocall: error: ") == 1 and ERRORS[line] in err
    assert sorted(pathlib.Path().iterdir()) == before


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_write_that_fails_halfway_keeps_the_old_file(hlocall, monkeypatch, error):
    def fail(file, *arrays):
        file.write(b"half")
        raise error

    np.save("x.npy", X)
    pathlib.Path("out.npz").write_text("old")
    monkeypatch.setattr(np, "savez", fail)
    assert hlocall("run m x.npy -o out.npz", SQUARE)[0] != 0
    assert pathlib.Path("out.npz").read_text() == "old" and len(list(pathlib.Path().iterdir())) == 3


def test_sigterm_leaves_no_draft(tmp_path):
    with pytest.raises(SystemExit, match="143"), files.output_file(tmp_path / "out.npz"):
        signal.raise_signal(signal.SIGTERM)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("layout", ["row", "col"])
def test_grad_writes_the_vjp_of_the_floating_inputs_and_results(hlocall, layout):
    f = lambda p, i, b: (i + 1, jnp.sin(p["a"])[i] @ b, b.sum())
    i, c = np.int32([1, 1]), normal(2, 4)
    assert hlocall(f"grad m -o vjp.mlir --layout {layout}", export(f, {"a": A}, i, B))[0] == 0
    text = pathlib.Path("vjp.mlir").read_text()
    assert [entry.name for entry in load(text).inputs] == ["a", "i", "b", "cotangent_1", "cotangent_2"]
    want = jax.vjp(lambda a, b: f({"a": a}, i, b)[1:], A, B)[1]((c, np.float32(2)))
    assert_close(xla(text)(A, i, B, c, np.float32(2)), list(want))


def test_the_output_of_grad_keeps_the_conventions_of_its_producer(hlocall):
    square, pair = SQUARE.replace("4xf32", "2x2xf32"), {"x": X, "z": X}
    assert hlocall("grad m -o vjp.mlir", f"module @reactant_f {{ {square} }}")[0] == 0
    with pytest.raises(HloCallError, match="Reactant"):
        load(pathlib.Path("vjp.mlir"))
    assert hlocall("grad m -o vjp.mlir", SUBTRACT)[0] == 0
    with pytest.raises(HloCallError, match="could change places"):
        hlo_call(pathlib.Path("vjp.mlir"), pair, X)
    assert hlocall("grad m -o vjp.mlir", text_of(jnp.subtract, X, X))[0] == 0
    assert_close(hlo_call(pathlib.Path("vjp.mlir"), pair, X), (X, -X))


def test_the_output_of_grad_keeps_the_rules_for_its_own_derivative(hlocall):
    assert hlocall("grad m -o vjp.mlir", export(lambda x: jnp.sin(x) * lax.stop_gradient(x), X))[0] == 0
    assert_close(jax.grad(lambda x: hlo_call(pathlib.Path("vjp.mlir"), x, X).sum())(X), -np.sin(X) * X * X)


def imported():
    """A model as the frameworks' front ends give it: `w * x`, which adds `x` to its buffer."""
    paths = ("params", ("w",)), ("buffers", ("total",)), ("x", ())
    interface = Interface(paths, ("x",), (), (), ("dict", ("y",), (("result", 0),)), (("total", 1),))
    return Module(Bundle.imported(text_of(lambda w, total, x: (w * x, total + x), X, X, X), interface))


def by_platform(unused, x):
    return lax.platform_dependent(x, cpu=lambda x: X * x, default=jnp.sin)


# Each gives X * x first, on the arrays beside it.
SAVED = {
    "imported": (imported, {"x": -X, "total": X, "w": X}, "agree with XLA"),
    "exported": (
        lambda: load(jax.export.export(jax.jit(by_platform), platforms=["tpu", "cpu"])(A, X)),
        {"x": -X, "arg0": A},
        "agree with XLA",
    ),
    "lifted": (lambda: load(export(lambda x: X * x, X)).lift_weights()[0], {"x": -X, "scale_0": X}, "NOT COMPARED"),
}


@pytest.mark.parametrize("case", SAVED)
def test_every_command_opens_a_saved_module(hlocall, case):
    make, arrays, verdict = SAVED[case]
    make().save("m")
    np.savez("in", **arrays)
    assert {entry["name"] for entry in json.loads(hlocall("inspect m --json")[1])["inputs"]} == arrays.keys()
    assert hlocall("run m in.npz -o out.npz")[::2] == (0, "")
    assert_close(saved()[0], -X * X)
    assert hlocall("grad m -o vjp.mlir")[::2] == (0, "")
    vjp = load(pathlib.Path("vjp.mlir"))
    cotangents = [np.ones(4, np.float32), np.zeros(4, np.float32)][: len(vjp.inputs) - len(arrays)]
    assert_close(vjp(arrays, *cotangents)[-1], X)
    status, out, err = hlocall("check m")
    assert (status, err) == (0, "") and verdict in out and "agrees with finite differences" in out
    assert hlocall("julia m -o model.jl")[0] == 0


def test_the_rules_of_a_saved_model_are_not_judged_by_finite_differences(hlocall):
    text = module(
        "%0 = stablehlo.custom_call @hlocall.stop_gradient(%x) : (T) -> T", "%y = stablehlo.multiply %0, %x : T"
    )
    Module(Bundle.imported(text, Interface((("x", ()),), ("x",), (), (), ("result", 0), ()), has_own_kinks=True)).save(
        "m"
    )
    assert json.loads(hlocall("inspect m --json")[1])["gradient"] == "recorded"
    status, out, _ = hlocall("check m")
    assert status == 0 and "by a rule of the producer's" in out


def test_check_runs_on_the_cpu_in_full_precision(hlocall, replace_rule):
    seen = []

    def multiply(x, y):
        seen.append((jax.config.jax_default_device, jax.config.jax_default_matmul_precision))
        return x * y

    replace_rule("stablehlo.multiply", multiply)
    with jax.default_device(jax.devices()[-1]), jax.default_matmul_precision("tensorfloat32"):
        assert hlocall("check m", SQUARE)[0] == 0
    assert set(seen) == {(jax.devices("cpu")[0], "highest")}


def test_grad_takes_dynamic_sizes_from_example_inputs(hlocall):
    np.save("x.npy", a := A.astype(np.float64))
    hlocall("grad m x.npy --layout col -o vjp.mlir", SQUARE.replace("4xf32", "?x2xf64"))
    assert_close(xla(pathlib.Path("vjp.mlir").read_text())(a.T.copy(), a.T.copy()), [2 * a.T**2])


def layer(a, unused, i):
    return jax.nn.softmax(jax.nn.relu(a @ B))[i], a.argmax()


def grow(x, goes_on):
    return lax.while_loop(goes_on, lambda y: y * x, x)


ARGS = (A, X, np.int32(1))
SOUND = {
    "text": lambda: text_of(layer, *ARGS),
    "hlo_text": lambda: lowered(lambda x: jnp.log(x), X).as_text("hlo"),
    "hlo_proto": lambda: lowered(jnp.sin, X).compiler_ir("hlo").as_serialized_hlo_module_proto(),
    "dynamic_export": lambda: jax.export.export(jax.jit(layer), platforms=["tpu", "cpu"])(
        jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 3"), np.float32), *ARGS[1:]
    ).serialize(),
    "bfloat16": lambda: text_of(lambda x: jnp.tanh(x) * x.sum(), X.astype(jnp.bfloat16)),
    "complex": lambda: text_of(lambda z: jnp.exp(z) * z.conj(), X.astype(np.complex64)),
    "cancelling": lambda: text_of(lambda x: ((jnp.exp(x) - jnp.exp(x).mean()).sum(), x), X),
    "loop_that_is_endless_on_small_inputs": lambda: text_of(lambda x: grow(x, lambda y: y < 50), X[0]),
    "lapack": lambda: text_of(jnp.linalg.cholesky, normal(3, 3)),
    "resource": lambda: (
        module("%c = stablehlo.constant dense_resource<w> : T", "%y = stablehlo.add %x, %c : T")
        + f'\n{{-# dialect_resources: {{builtin: {{w: "0x04000000{X.tobytes().hex()}"}}}} #-}}'
    ),
}


@pytest.mark.parametrize("case", SOUND)
def test_check_passes_a_sound_module(hlocall, case):
    status, out, err = hlocall("check m --no-vjp", SOUND[case]())
    assert (status, err) == (0, "") and "Values: agree" in out and "Gradient: agrees" in out and "NOT" not in out


def test_check_gives_up_on_a_loop_that_random_inputs_never_end(hlocall):
    status, _, err = hlocall("check m", text_of(lambda x: grow(x, lambda y: y != 7), X[0]))
    assert status == 1 and "stablehlo.while (line 3) was still going" in err and "give INPUTS" in err


def test_check_takes_another_function(hlocall):
    text = module("%y = call @other(%x) : (T) -> T") + "\n" + SQUARE.replace("@main", "private @other")
    assert "Values: agree" in hlocall("check m --func other", text)[1]


def test_check_does_not_judge_a_gradient_at_a_kink(hlocall):
    np.save("x.npy", 0 * X)
    status, out, _ = hlocall("check m x.npy", text_of(lambda x: jnp.maximum(x, 0).sum(), X))
    assert status == 0 and "not smooth" in out


def test_check_says_when_xla_alone_cannot_run_the_module(hlocall):
    status, out, _ = hlocall("check m", module("%y = enzymexla.math.relu %x : (T) -> T"))
    assert status == 0 and "NOT COMPARED, as XLA alone cannot run" in out and "Gradient: agrees" in out


def test_check_compares_vhlo_text_with_xla(hlocall):
    artifact = jax.export.export(jax.jit(jnp.sin))(X).mlir_module_serialized
    with jax.interpreters.mlir.make_ir_context():
        text = str(jax.interpreters.mlir.ir.Module.parse(artifact))
    status, out, _ = hlocall("check m", text)
    assert "vhlo.sine" in text and status == 0 and "Values: agree" in out


def test_check_does_not_trust_xla_with_a_bitcast_whose_layouts_it_has_lost(hlocall):
    lines = "x = f32[3,3]{1,0} parameter(0)", "b = f32[3,3]{0,1} bitcast(x)", "ROOT y = f32[3,3]{1,0} copy(b)"
    status, out, _ = hlocall("check m", "\n".join(["HloModule m", "ENTRY main {", *lines, "}"]))
    assert status == 0 and "Values: NOT COMPARED" in out and "Gradient: agrees" in out


def test_check_outlives_the_process_that_runs_xla(hlocall):
    hlocall("check m", SQUARE)
    (child,) = multiprocessing.active_children()
    child.kill()
    child.join()
    assert "cannot run this module: it crashed" in hlocall("check m")[1]
    assert "Values: agree" in hlocall("check m")[1]


def nested(op):
    """A module whose callee has `op` on line 9, between two sound ops."""
    callee = module("%0 = stablehlo.negate %x : T", f"%1 = stablehlo.{op} %0 : T", "%y = stablehlo.tanh %1 : T")
    entry = module("%0 = stablehlo.add %x, %x : T", "%1 = call @f(%0) : (T) -> T", "%y = stablehlo.negate %1 : T")
    return f"{entry}\n{callee.replace('@main', 'private @f')}"


def with_slope(factor):
    function = jax.custom_jvp(lax.sin)
    function.defjvps(lambda tangent, _, x: factor * tangent * lax.cos(x))
    return function


@pytest.mark.parametrize(
    "rule, says",
    [(lambda x: lax.sin(x) * 1.01, "where XLA gives"), (with_slope(1.02), "is wrong"), (with_slope(0.0), "is wrong")],
    ids=["value", "slope", "zero_slope"],
)
def test_check_names_the_op_whose_rule_is_wrong(hlocall, replace_rule, rule, says):
    replace_rule("stablehlo.sine", rule)
    status, _, err = hlocall("check m", nested("sine"))
    assert status == 1 and says in err and "stablehlo.sine (line 9)" in err


def harmless_then_harmful(x):
    y = jnp.where(x > 0, jnp.log(x), x)
    return lax.fori_loop(0, 3, lambda _, y: lax.rsqrt(y + 1.5) - 2.5, y)


@pytest.mark.parametrize(
    "text, x, says, op",
    [
        (nested("log"), X, "Result 0 holds NaN", "stablehlo.log"),
        (nested("sqrt"), np.float32([-1, 0, -1, -1]), "gradient of parameter 0 of @main holds", "stablehlo.sqrt"),
        (text_of(harmless_then_harmful, X), X, "Result 0 holds NaN", "stablehlo.rsqrt"),
    ],
    ids=["value", "gradient", "in_a_loop"],
)
def test_check_names_the_op_that_makes_a_nan(hlocall, text, x, says, op):
    np.save("x.npy", x)
    line = next(number for number, content in enumerate(text.splitlines(), 1) if op in content)
    status, _, err = hlocall("check m x.npy", text)
    assert status == 1 and says in err and f"{op} (line {line})" in err


def test_progress_is_shown_only_on_a_terminal(hlocall, monkeypatch):
    status, plain, err = hlocall("inspect m", SQUARE)
    assert (status, err) == (0, "")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    _, out, err = hlocall("inspect m")
    assert out == plain and "reading the module" in err


def test_a_table_keeps_its_cells_as_text_and_aligns_wide_characters():
    long = "[red]:smile:" * 20
    assert terminal.table([("重", long), ("abc", 1)]) == f"  重   {long}\n  abc  1"


@pytest.mark.parametrize(
    "line",
    [
        "run m x.npz -o x.npz",
        "run m x.npz -o soft",
        "run m soft -o x.npz",
        "run m x.npz -o hard",
        "run m x.npz -o m",
        "grad m -o d/../m",
        "grad m -o absent/../m",
        "grad m --vjp p -o p",
    ],
)
def test_a_command_does_not_overwrite_an_input(hlocall, line):
    np.savez("x.npz", X)
    pathlib.Path("m").write_text(SQUARE)
    pathlib.Path("p").write_text(text_of(jnp.multiply, X, X))
    pathlib.Path("d").mkdir()
    pathlib.Path("soft").symlink_to("x.npz")
    pathlib.Path("hard").hardlink_to("x.npz")
    contents = lambda: [pathlib.Path(name).read_bytes() for name in ("x.npz", "m", "p", "hard")]
    before = contents()
    status, _, err = hlocall(line)
    assert status == 1 and "is the input" in err and contents() == before


def straight_through(x):
    return x + jax.lax.stop_gradient(jnp.round(x) - x)


@pytest.mark.filterwarnings("always::UserWarning")
@pytest.mark.parametrize(
    ("recorded", "options", "source", "slope"),
    [(True, "", "recorded", 1), (False, "--vjp p", "given", 3), (True, "--no-vjp", "ops", 0), (False, "", "ops", None)],
)
def test_every_command_knows_where_the_gradient_comes_from(hlocall, recorded, options, source, slope):
    exported = jax.export.export(jax.jit(straight_through))(X).serialize(vjp_order=int(recorded))
    pathlib.Path("p").write_text(text_of(lambda x, g: 3 * g, X, X))
    is_in_doubt = source == "ops" and not options
    report = json.loads(hlocall(f"inspect m --json {options}", exported)[1])
    assert (report["gradient"], len(report["doubts"])) == (source, source == "ops")
    for command in "grad m -o g", "check m":
        status, out, err = hlocall(f"{command} {options}")
        assert (status, err.count("as --vjp, or accept the gradient of the ops with --no-vjp")) == (is_in_doubt,) * 2
    assert ("For 1 it differs" in out) == (source != "ops")
    assert pathlib.Path("g").exists() != is_in_doubt
    if not is_in_doubt:
        assert_close(hlo_call(pathlib.Path("g"), X, np.ones_like(X)), np.full(4, slope))


def test_check_keeps_a_callback_from_xla_and_still_checks_the_gradient(hlocall):
    f = lambda x: jax.lax.cond(x[0] > 9, lambda: jax.pure_callback(np.sin, jax.typeof(x), x), lambda: x * x)
    status, out, _ = hlocall("check m", text_of(f, X))
    assert status == 0 and "Values: NOT COMPARED" in out and "agrees with finite differences" in out
    np.save("x.npy", X + 10)
    assert "reaches a host callback" in hlocall("check m x.npy")[2]
