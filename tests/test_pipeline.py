"""The switches that show and verify the IR, and whose fault an error is said to be."""

import pathlib
import re

import jax
import numpy as np
import pytest
from jax import lax

from hlocall import HloCallError, _pipeline, hlo_call
from hlocall._errors import InternalError
from hlocall._ops import RULES
from hlocall._reading import worker

X = np.float32([1, 2, 3])


def module(statement, note):
    """`note` makes the text new to the caches."""
    return f"func.func @main(%x: T) -> T {{\n%0 = {statement}\nreturn %0 : T\n}} // {note}".replace(
        "T", "tensor<3xf32>"
    )


def test_the_switch_prints_the_ir_after_each_pass(monkeypatch, capsys):
    monkeypatch.setenv("HLOCALL_PRINT_IR", "1")
    hlo_call(module("stablehlo.sine %x : T", "printed"), X)
    printed = capsys.readouterr().err
    assert re.findall(r"// After (\w+):", printed)[3:] == [
        *(run.__name__ for run in _pipeline.PASSES + _pipeline.WRAPPING_PASSES),
        *["put_channels_last", "choose_convolutions", "choose_pooling", "unbatch_products", "fuse_masked_rows"]
        * (jax.default_backend() == "cpu"),
    ]
    assert printed.endswith("func @main(%0: f32[3]):\n  %1: f32[3] = sine(%0)\n  return %1\n")


def test_the_tests_verify_the_ir_after_each_pass(monkeypatch):
    def lose_ops(block):
        return block.replace(ops=())

    monkeypatch.setattr(_pipeline, "PASSES", [lose_ops])
    with pytest.raises(InternalError, match=r"lose_ops.*never defined"):
        hlo_call(module("stablehlo.sine %x : T", "verified"), X)


def test_every_pass_has_a_direct_test():
    tests = "".join(path.read_text(encoding="utf-8") for path in pathlib.Path(__file__).parent.glob("_*/test_*.py"))
    assert [
        run.__name__ for run in _pipeline.PASSES + _pipeline.WRAPPING_PASSES if f"{run.__name__}(" not in tests
    ] == []


@pytest.mark.parametrize(
    ("name", "statement", "bug"),
    [
        ("stablehlo.sine", "stablehlo.sine %x : T", lambda op, x: op.operands.get(0)),
        ("stablehlo.sine", "stablehlo.sine %x : T", lambda op, x: lax.rev(x, [5])),
        ("stablehlo.sine", "stablehlo.sine %x : T", lambda op, x: x[:2]),
        ("enzymexla.math.sinc", "enzymexla.math.sinc %x : (T) -> T", lambda op, x: op.operands.get(0)),
        ("enzymexla.math.sinc", "enzymexla.math.sinc %x : (T) -> T", lambda op, x: op["misspelt"]),
    ],
)
def test_a_bug_in_a_rule_is_an_internal_error(name, statement, bug, monkeypatch):
    monkeypatch.setitem(RULES, name, RULES[name]._replace(function=bug))
    with pytest.raises(HloCallError, match=r"(?s)Internal error.*line 2.*not a fault of the module"):
        hlo_call(module(statement, id(bug)), X)


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("enzymexla.rotate %x {amount = 1} : (T) -> T", "lacks the attribute dimension"),
        ("enzymexla.wrap %x {dimension = 4, lhs = 0, rhs = 0} : (T) -> T", "its dimension is 4, which is no axis"),
        ("enzymexla.math.sinc %x, %x : (T, T) -> T", "wrong number of operands"),
    ],
)
def test_a_malformed_op_is_the_fault_of_the_module(statement, message):
    with pytest.raises(HloCallError, match=message) as caught:
        hlo_call(module(statement, ""), X)
    assert not isinstance(caught.value, InternalError)


def test_a_bug_in_the_reader_is_an_internal_error():
    with pytest.raises(InternalError, match=r"the reader.*AttributeError"):
        worker.isolated("module", 0, getattr, (), "get")
