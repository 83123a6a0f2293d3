"""The switches that show and verify the IR, and whose fault an error is said to be."""

import functools
import inspect
import itertools
import pathlib
import re
import runpy
import sys

import numpy as np
import pytest
from jax import lax

from hlocall import HloCallError, _pipeline, hlo_call
from hlocall._errors import InternalError
from hlocall._ops import RULES
from hlocall._reading import worker

X = np.float32([1, 2, 3])
ROWS = [row for stage in _pipeline.PASSES.values() for row in stage]


def module(statement, note):
    """`note` makes the text new to the caches."""
    return f"func.func @main(%x: T) -> T {{\n%0 = {statement}\nreturn %0 : T\n}} // {note}".replace(
        "T", "tensor<3xf32>"
    )


def test_the_switch_prints_the_ir_after_each_pass(monkeypatch, capsys):
    monkeypatch.setenv("HLOCALL_PRINT_IR", "1")
    hlo_call(module("stablehlo.sine %x : T", "printed"), X)
    printed = capsys.readouterr().err
    names = re.findall(r"// After (\w+):", printed)
    assert names == [row.run.__name__ for row in ROWS if row.run.__name__ in names]
    assert {"refine_shapes", "align_kinks", "choose_pooling"} <= set(names)
    assert "add_checkpoints" not in names
    assert printed.endswith("func @main(%0: f32[3]):\n  %1: f32[3] = sine(%0)\n  return %1\n")


def test_the_tests_verify_the_ir_after_each_pass(monkeypatch):
    def lose_ops(block):
        return block.replace(ops=())

    monkeypatch.setitem(_pipeline.PASSES, "tuning", [_pipeline.Pass(lose_ops)])
    with pytest.raises(InternalError, match=r"lose_ops.*never defined"):
        hlo_call(module("stablehlo.sine %x : T", "verified"), X)


def direct_tests(name):
    """The tests that call this name and need no fixture, with each choice of parameters."""
    for path in pathlib.Path(__file__).parent.glob("_*/test_*.py"):
        tests = runpy.run_path(str(path)) if f"{name}(" in path.read_text(encoding="utf-8") else {}
        for test in (x for key, x in tests.items() if key.startswith("test_") and f"{name}(" in inspect.getsource(x)):
            marks = dict(mark.args for mark in getattr(test, "pytestmark", ()) if mark.name == "parametrize")
            for values in itertools.product(*marks.values()):
                if marks.keys() == inspect.signature(test).parameters.keys():
                    yield functools.partial(test, **dict(zip(marks, values, strict=True)))


@pytest.mark.parametrize("name", [row.run.__name__ for row in ROWS])
def test_every_pass_has_a_test_that_fails_without_it(name, monkeypatch):
    def idle(block, *args):
        return block

    for module in [module for key, module in sys.modules.items() if key.startswith("hlocall.")]:
        if name in vars(module):
            monkeypatch.setattr(module, name, idle)
    with pytest.raises((AssertionError, pytest.fail.Exception)):
        for test in direct_tests(name):
            test()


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
