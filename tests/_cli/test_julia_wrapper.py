"""`hlocall julia`, run in Julia. Reactant is played by a stand-in that hands each call to XLA in this process."""

import pathlib
import shutil
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import normal, text_of, xla

import hlocall
from hlocall._cli import main
from hlocall._module.bundle import Bundle
from hlocall._module.interface import Interface

pytestmark = pytest.mark.skipif(not shutil.which("julia"), reason="needs Julia")

# As Reactant's own, it takes text and flat arrays, reverses no axes, and gives a tuple with numbers for scalars.
STAND_IN = r"""
module Reactant
module Ops
function hlo_call(text::String, arrays...; func_name="main")
    write("called.mlir", text)
    println("call ", join((join(size(x), ",") * ":" * join(x, ",") for x in arrays), " "))
    flush(stdout)
    return eval(Meta.parse(readline()))
end
end
end
"""
KEY = 'a"\\ $(error()) \n größe\u202e'
CHECKS = r"""
push!(LOAD_PATH, pwd())
foreach(include, ["nested.jl", "turned.jl", "plain.jl", "imported.jl", "nested.jl"])
function fails(f, words)
    message = try f(); "no error" catch error; sprint(showerror, error) end
    @assert occursin(words, message) message
end
key = Symbol(read("key.txt", String))
weight, bias, x = Float32[1 2; 3 4; 5 6], Float32[1, -1], Float32[1 0 2; 0 3 1]
struct Dense; weight; bias; activation; end
layers = ((; weight, bias), (; bias=2bias, weight=2weight, settings=(;)))
params = (; layers, key => 2f0, numbered=Dict(10 => 3f0, 2 => 5f0))
want = 2 .* (x * weight .+ bias') .- 3 .* (x * 2weight .+ 2bias') .+ 5
as_dicts = Dict("layers" => [Dict(:weight => weight, :bias => bias), Dense(2weight, 2bias, tanh)], String(key) => 2f0, "numbered" => params.numbered)
for given in (params, as_dicts)
    results = nested(given, nothing, x)
    @assert results.y == want && results[key] == [sum(x), nothing] && results.by_number == Dict(7 => (x,))
end
fails(() -> nested((; params..., layers=(layers[1], (; bias))), nothing, x), "params.layers[2].weight is missing")
fails(() -> nested((; params..., layers=(layers..., layers[1])), nothing, x), "params.layers[3] is not a parameter")
fails(() -> nested(params, nothing, x'), "x has the size (3, 2), but the module takes (2, 3)")
fails(() -> nested(params, nothing, "x"), "x is a String")

@assert turned(x, weight) == x * weight
@assert plain(Dict("b" => bias, "a" => 3bias)) == (2bias, 4bias)
outputs, buffers = imported(Dict("fc.w" => bias), (; total=bias, fixed=2bias), 3bias)
@assert outputs == (3bias .* bias, "text") && buffers == (; total=4bias, fixed=2bias)
println("done")
"""


def nested(params, end, x):
    first, second = (x @ layer["weight"] + layer["bias"][None] for layer in params["layers"])
    y = params[KEY] * first - params["numbered"][10] * second + params["numbered"][2]
    return {"y": y, KEY: [x.sum(), None], "by_number": {7: (x,)}}


def answer(line):
    arrays = []
    for word in line.split()[1:]:
        shape, values = (part.split(",") if part else [] for part in word.split(":"))
        arrays.append(np.array(values, np.float32).reshape(tuple(map(int, shape)), order="F").copy())
    results = xla(pathlib.Path("called.mlir").read_text())(*arrays)
    return "".join(f"reshape(Float32{y.ravel('F').tolist()}, {y.shape}){'' if y.ndim else '[]'}, " for y in results)


def test_julia_calls_modules_on_nested_arrays(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    weight, bias, x = normal(3, 2), normal(2), normal(2, 3)
    params = {"layers": [{"weight": weight, "bias": bias}] * 2, KEY: 2.0, "numbered": {10: 1.0, 2: 1.0}}
    paths = ("params", ("fc.w",)), ("buffers", ("total",)), ("buffers", ("fixed",)), ("x", ())
    interface = Interface(paths, ("x",), (), (), ("tuple", (("result", 0), ("constant", "text"))), (("total", 1),))
    model = text_of(lambda w, total, fixed, x: (w * x, total + x), *[bias] * 4)
    hlocall.Module(Bundle.imported(model, interface)).save("imported")
    pathlib.Path("nested").write_text(hlocall.export(nested, params, None, x))
    pathlib.Path("turned").write_text(hlocall.export(jnp.matmul, x, weight, layout="col"))
    pathlib.Path("plain").write_bytes(jax.export.export(jax.jit(lambda a, b: (a - b, a + b)))(bias, bias).serialize())
    for line in "nested", "turned --layout col", "plain --names a,b", "imported":
        assert main(["julia", *line.split(), "-o", f"{line.split()[0]}.jl"]) == 0
    for name, text in {"Reactant.jl": STAND_IN, "checks.jl": CHECKS, "key.txt": KEY}.items():
        pathlib.Path(name).write_bytes(text.encode())
    command = ["julia", "--startup-file=no", "--compiled-modules=no", "--compile=min", "-O0", "checks.jl"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as julia:
        try:
            while (line := julia.stdout.readline()).startswith("call"):
                print(f"({answer(line)})", file=julia.stdin, flush=True)
        finally:
            julia.kill()
    assert line == "done\n"
