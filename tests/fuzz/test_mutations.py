"""Damaged modules give a result or an `HloCallError` that is not an internal one, and never end or block the process.

HLOCALL_FUZZ_EXAMPLES sets how many are tried, and HLOCALL_FUZZ_SEED the number of the first. They run in a child process,
which is this file run as a script: `python tests/fuzz/test_mutations.py FIRST COUNT`, with tests/ on PYTHONPATH.
"""

import collections
import dataclasses
import faulthandler
import functools
import os
import pathlib
import random
import re
import subprocess
import sys
import traceback

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import normal, text_of
from jax import lax
from samples import ENCODINGS, MHLO, encoded, reencoded

from hlocall import HloCallError, load
from hlocall._errors import InternalError
from hlocall._ir import Block, Value
from hlocall._linking import link
from hlocall._options import Options
from hlocall._reading import read
from hlocall._tracing import trace

FOREIGN = [
    """#loc = loc("arg1.layers.1.weight (path=(:args, 1, 1))")
module @"reactant_f!..." attributes {mhlo.num_partitions = 1 : i64, mhlo.num_replicas = 1 : i64} {
  llvm.module_flags [#llvm.mlir.module_flag<warning, "Dwarf Version", 2 : i32>]
  func.func private @"*_broadcast_scalar"(%p: tensor<f32>, %q: tensor<f32>) -> (tensor<f32>, tensor<f32>) {
    %0 = stablehlo.multiply %p, %q {enzymexla.no_nan = [#enzymexla<guaranteed UNKNOWN>]} : tensor<f32> loc(#loc)
    return %0, %p : tensor<f32>, tensor<f32>
  }
  func.func @main(%a: tensor<3x2xf32> {tf.aliasing_output = 0 : i32} loc(#loc)) -> tensor<3x2xf32> {
    %0:2 = enzyme.batch @"*_broadcast_scalar"(%a, %a) {batch_shape = array<i64: 3, 2>} : (tensor<3x2xf32>, tensor<3x2xf32>) -> (tensor<3x2xf32>, tensor<3x2xf32>)
    %1:2 = enzyme.batch @"*_broadcast_scalar"(%0#0, %0#1) <batch_shape = [3, 2]> : (tensor<3x2xf32>, tensor<3x2xf32>) -> (tensor<3x2xf32>, tensor<3x2xf32>)
    %2 = enzymexla.math.gelu %1#0, approximation = <TANH> : (tensor<3x2xf32>) -> tensor<3x2xf32> // A comment.
    %3 = enzyme.ignore_derivatives %2 : tensor<3x2xf32> -> tensor<3x2xf32>
    %4 = "enzymexla.rotate"(%3) <{amount = 1 : i32, dimension = 0 : i32}> : (tensor<3x2xf32>) -> tensor<3x2xf32>
    return %4 : tensor<3x2xf32>
  }
}""",
    """func.func private @f(%x: tensor<2xf32>) -> tensor<2xf32> {
  %0 = enzymexla.math.softplus %x : (tensor<2xf32>) -> tensor<2xf32>
  return %0 : tensor<2xf32>
}
func.func @main(%x: tensor<2xf32>, %t: tensor<4x2xf32>, %m: tensor<2x2xf32>, %s: tensor<f32>) -> (tensor<2xf32>, tensor<4x2xf32>, tensor<2x2xf32>, tensor<7x2xf32>) {
  %0 = enzyme.autodiff @f(%x, %x) {activity = [#enzyme<activity enzyme_active>], ret_activity = [#enzyme<activity enzyme_activenoneed>]} : (tensor<2xf32>, tensor<2xf32>) -> (tensor<2xf32>)
  %1:2 = enzyme.fwddiff @f(%0, %t) <activity = [#enzyme.activity<enzyme_dup>],
      ret_activity = [#enzyme.activity<enzyme_dup>], width = 4> : (tensor<2xf32>, tensor<4x2xf32>) -> (tensor<2xf32>, tensor<4x2xf32>)
  %2 = enzymexla.blas.syrk %1#1, %m, %s, %s {output_uplo = #enzymexla.uplo<F>, transpose = #enzymexla.transpose<transpose>, uplo = #enzymexla.uplo<U>} : (tensor<4x2xf32>, tensor<2x2xf32>, tensor<f32>, tensor<f32>) -> tensor<2x2xf32>
  %3 = "enzymexla.wrap"(%t) <{dimension = 0 : i64, lhs = 1 : i64, rhs = 2 : i64}> : (tensor<4x2xf32>) -> tensor<7x2xf32>
  return %1#0, %1#1, %2, %3 : tensor<2xf32>, tensor<4x2xf32>, tensor<2x2xf32>, tensor<7x2xf32>
}""",
    """func.func private @wave(%x: tensor<?xf32>) -> tensor<?xf32> {
  %0 = stablehlo.sine %x : tensor<?xf32>
  return %0 : tensor<?xf32>
}
enzymexla.lowering.register "my.op" @wave ({"op" = "sin", "n" = [1, 2.5]})
"enzymexla.lowering.register"() <{fn = @wave, config = {op = "cos"}, op_name = "my.op"}> : () -> ()
func.func @main(%x: tensor<2xf32> {hlocall.path = "[\\22p\\22, \\22w\\22, 0]"}) -> tuple<tensor<2xf32>, tuple<>> {
  %w = arith.constant dense_resource<w> : tensor<2xf32>
  %c = stablehlo.constant sparse<[[1]], [2.0]> : tensor<2xf32>
  %0 = "my.op"(%x) {enzymexla.lowering.config = {op = "sin"}} : (tensor<2xf32>) -> tensor<2xf32>
  %1 = my.op %w {enzymexla.lowering.config = {op = "cos"}} : tensor<2xf32>
  %2 = stablehlo.clamp %c, %0, %1 : tensor<2xf32>
  %3 = stablehlo.tuple : tuple<>
  %4 = stablehlo.tuple %2, %3 : tuple<tensor<2xf32>, tuple<>>
  return %4 : tuple<tensor<2xf32>, tuple<>>
}
{-# dialect_resources: {builtin: {w: "0x040000000000803F00000040"}} #-}""",
]


def windows(x, kernel):
    y = lax.conv_general_dilated(x, kernel, (2,), [(1, 0)], rhs_dilation=(2,))
    return lax.reduce_window(
        lax.pad(y, 0.0, [(0, 0, 0), (1, 0, 0), (1, -1, 1)]), -np.inf, lax.max, (1, 1, 2), (1, 1, 2), "VALID"
    )


def indexing(x, ids):
    return jnp.sort(x.at[ids].add(x[ids][::-1]) @ x.T * normal(3, 3), 0)[1:, ::2].sum(0)


def control(x):
    step = lambda total, row: (lax.cond(row[0] > 0, jnp.sin, jnp.cos, total + row), total.argmax())
    return lax.scan(step, x[0], x)


def kernels(x):
    return jnp.linalg.cholesky(x), lax.top_k(x, 1)[0], jnp.fft.rfft(x)


@functools.cache
def originals():
    """Three lists: foreign syntax, other text, and binary modules."""
    programs = [
        (windows, normal(1, 2, 7), normal(2, 2, 2)),
        (indexing, normal(3, 2), np.uint32([0, 2])),
        (control, normal(3, 2)),
        (kernels, normal(2, 2)),
    ]
    sources = [
        encoded(name, *program) for program in programs for name in ENCODINGS if name not in ("export", "lowered")
    ]
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 2"), np.float32)
    dynamic = jax.export.export(jax.jit(lambda x: jnp.concatenate([x, x[:1]]).reshape(-1)), platforms=("cpu", "cuda"))(
        spec
    )
    sources += [MHLO, reencoded(MHLO), dynamic.mlir_module(), bytes(dynamic.serialize())]
    return FOREIGN, *([source for source in sources if isinstance(source, kind)] for kind in (str, bytes))


TOKEN = re.compile(r'"[^"\n]*"|[%@#]?[A-Za-z_][\w.]*|%\d+|\d+|->|\S')
NUMBER = re.compile(r"(?<![%#\d.A-Za-wyz_])\d+(?![\d.])")
NUMBERS = [-2, -1, 0, 0, 1, 1, 2, 3, 4, 7, 64, 2**31, 2**40, 2**63 - 1, -(2**63), 2**64]
ODD_TOKENS = [
    *'()[]{}<>,:="\\%@#?*\n\0π',
    "->",
    "//",
    "loc(",
    "{-#",
    "true",
    "[]",
    "{}",
    "1.5",
    "0x",
    "tuple<>",
    "i1",
    "dense<1> : tensor<i1>",
]


def mutate_text(text, rng):
    kind = rng.choices(["number", "replace", "insert", "delete", "line", "cut"], [8, 5, 2, 3, 1, 1])[0]
    if kind == "cut":
        return text[: rng.randrange(len(text) + 1)]
    if kind == "line":
        lines = text.split("\n")
        lines[rng.randrange(len(lines))] = rng.choice(["", rng.choice(lines)])
        return "\n".join(lines)
    if not (spots := list((NUMBER if kind == "number" else TOKEN).finditer(text))):
        return text
    spot, other = rng.choice(spots), rng.choice([rng.choice(spots)[0], rng.choice(ODD_TOKENS)])
    if kind == "number" and text[spot.end() :].startswith("x") and rng.random() < 0.5:
        return re.sub(rf"(?<=[<x]){spot[0]}x", f"{rng.choice([*NUMBERS, '?'])}x", text)  # Most types still agree.
    new = {"number": str(rng.choice(NUMBERS)), "replace": other, "insert": f"{other} {spot[0]}", "delete": ""}[kind]
    return text[: spot.start()] + new + text[spot.end() :]


def mutate_bytes(data, rng):
    at, kind = rng.randrange(len(data) + 1), rng.choices(["flip", "set", "splice", "cut"], [8, 4, 2, 1])[0]
    if kind == "cut":
        return data[:at]
    if kind == "splice":
        return data[:at] + rng.randbytes(rng.randrange(4)) + data[at + rng.randrange(4) :]
    new = [
        byte ^ 1 << rng.randrange(8) if kind == "flip" else rng.choice([0, 1, 3, 127, 255])
        for byte in data[at : at + 1]
    ]
    return data[:at] + bytes(new) + data[at + 1 :]


def mutant(seed):
    rng = random.Random(seed)
    source = rng.choice(rng.choices(originals(), [4, 3, 3])[0])
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        source = (mutate_text if isinstance(source, str) else mutate_bytes)(source, rng)
    return source


def attempt(source):
    """Compile whatever loads. Run it too, unless it may loop for ever or fill the memory, as a valid module may."""
    module = load(source, layout="row")
    types = [jax.ShapeDtypeStruct([2 if n is None else n for n in entry.shape], entry.dtype) for entry in module.inputs]
    compiled = jax.jit(module).lower(*types).compile()
    memory = compiled.memory_analysis()
    if (
        memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes > 2**20
        or " while(" in compiled.as_text()
    ):
        return "compiled"
    jax.block_until_ready(compiled(*(np.ones(type.shape, type.dtype) for type in types)))
    return "ran"


def main(first, count):
    faulthandler.enable()
    outcomes = collections.Counter()
    for seed in range(first, first + count):
        print("seed", seed, flush=True)
        faulthandler.dump_traceback_later(300, exit=True)
        try:
            outcomes[attempt(mutant(seed))] += 1
        except Exception as error:
            if isinstance(error, HloCallError) and not isinstance(error, InternalError):
                outcomes["refused after a crash of the worker" if "parser crashed" in str(error) else "refused"] += 1
            else:
                outcomes["escaped"] += 1
                print("escaped", seed, traceback.format_exc(-3), file=sys.stderr)
    print(dict(outcomes))
    return outcomes["escaped"] > 0


def test_the_foreign_samples_run_as_they_are():
    assert [attempt(text) for text in FOREIGN] == ["ran"] * len(FOREIGN)


def malformed(op):
    """Copies of an op with one attribute, operand or result missing or of another kind."""
    for key in op.attributes.keys() - {"composite"}:
        yield op.replace(attributes={k: v for k, v in op.attributes.items() if k != key})
        yield from (op.replace(attributes={**op.attributes, key: x}) for x in (9, -9, 1.5, "a", (), ((1,),), {"a": 1}))
    scalar = Value.of(np.float32(1))
    for operands in (), op.operands[1:], op.operands[:-1], op.operands * 2, (scalar, *op.operands[1:]):
        yield op.replace(operands=operands)
    yield op.replace(regions=())


def accelerator_kernels(x):
    factors = jnp.linalg.svd(x), jnp.linalg.eigh(x), jnp.linalg.qr(x), jnp.linalg.solve(x, x)
    return factors, lax.approx_max_k(x, 1), kernels(x)


@pytest.mark.parametrize("sample", [0, 1, "cpu", "cuda", "tpu"])
def test_an_op_that_mlir_does_not_verify_is_never_an_internal_error(sample):
    text = FOREIGN[sample] if isinstance(sample, int) else text_of(accelerator_kernels, normal(2, 2), platform=sample)
    function, faults, tried = link(read(text), "main", {}), {}, 0
    for op in {
        op.name: op for op in function.body.walk() if not op.origin.is_verified and op.name != "func.call"
    }.values():
        for copy in malformed(op):
            alone = Block(tuple(x for x in dict.fromkeys(copy.uses) if not x.is_constant), (copy,), copy.results)
            tried += 1
            try:
                trace(dataclasses.replace(function, body=alone), False, [x.type for x in alone.args], Options())
            except InternalError as error:
                faults[str(error).partition("\n")[0]] = copy.attributes
            except HloCallError:
                pass
    assert tried > 20 and not faults, "\n".join(faults)


def test_each_mutant_gives_a_result_or_our_error():
    numbers = os.environ.get("HLOCALL_FUZZ_SEED", "0"), os.environ.get("HLOCALL_FUZZ_EXAMPLES", "150")
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(pathlib.Path(__file__).parents[1]), *sys.path])}
    done = subprocess.run(
        [sys.executable, __file__, *numbers], capture_output=True, text=True, errors="replace", env=env, check=False
    )
    print(last := done.stdout.strip().rpartition("\n")[2])
    assert done.returncode == 0, f"{last}\n{done.stderr[-5000:]}"


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
