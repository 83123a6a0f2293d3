"""Applies the derivative rules that `export` marked on a module's functions. `_export/rules.py` lists the marks.

    y = func.call(@stopped, x)   ->   y = hlocall.stop_gradient(x)

A function with a pullback is run as a module of its own, in the place of a lowering.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from jax import Array

from hlocall._cache import Cache
from hlocall._ir import Block, Builder, Function, Op, Trait, Type, Value, rewrite_everywhere
from hlocall._jax import compat, primitive
from hlocall._module.programs import Program
from hlocall._module.pullback_sources import pullback_finder
from hlocall._ops.custom_derivatives import ACCEPT_OPS, differentiate_as, refusing
from hlocall._ops.registry import elementwise, expansion
from hlocall._options import Options
from hlocall._tracing import trace


def with_own_rules(program: Program) -> Function:
    callee = functools.cache(lambda name: _Callee(dataclasses.replace(program, func=name)))

    def apply(builder: Builder, op: Op) -> Op | None:
        mark, _, reason = op.get("gradient", "").partition(": ")
        is_identity = len(op.operands) == 1 and [x.type for x in op.results] == [op.operands[0].type]
        if mark == "stopped" and is_identity:
            return op.replace(name="hlocall.stopped", attributes={}, regions=())
        if mark == "refused" and is_identity:
            return op.replace(name="hlocall.refuse_gradient", attributes={"reason": reason}, regions=())
        if mark == "checkpoint":
            return op.replace(name="hlocall.checkpoint", attributes={})
        if mark == "pullback":
            attributes = {"function": callee(name := op.regions[0].name), "key": f"@{name}", "config": {}}
            return op.replace(name="hlocall.lowering", attributes=attributes, regions=())
        return None

    body = rewrite_everywhere(program.function.body, apply, "func.call")
    return dataclasses.replace(program.function, body=body)


def rule_bodies(function: Function) -> Iterator[Block]:
    """The functions that `with_own_rules` took out of this one, and their pullbacks."""
    callees = [op["function"] for op in function.body.walk() if isinstance(op.get("function"), _Callee)]
    for program in (callee.program for callee in dict.fromkeys(callees)):
        yield program.function.body
        while program.records_pullback:
            yield (program := program.pullback()).function.body


@expansion("hlocall.stopped")
def stopped(builder: Builder, op: Op, operand: Value) -> Value:
    """The gradient stops before a broadcast, so that the shift of a softmax is still seen to be one."""
    if broadcast := builder.made_by(operand, "stablehlo.broadcast_in_dim"):
        inner = stopped(builder, op, broadcast.operands[0])
        return builder.add(broadcast.replace(operands=(inner,), results=(Value(operand.type),)))[0]
    return builder.emit("hlocall.stop_gradient", [operand], operand.type)


@elementwise("hlocall.refuse_gradient", attributes="reason", traits=Trait.FINITE_SLOPE)
def refuse_gradient(op: Op, operand: Array) -> Array:
    refuse = refusing(f"The producer's gradient is not known. {op['reason']}.", ACCEPT_OPS)
    return differentiate_as(lambda x: x, refuse, operand)


class _Callee:
    """A function of the module, as a JAX function that has the derivative of its pullback."""

    def __init__(self, program: Program) -> None:
        self.program, self.vjp = program, pullback_finder(program)
        self.jaxprs: Cache[Any] = Cache(8)

    def __call__(self, *operands: Array) -> list[Array]:
        function, given = self.program.function, tuple(map(Type.of, operands))
        options = Options(is_from_jax=True)
        sealed, _ = self.jaxprs.get((given, compat.trace_context()), lambda: trace(function, self.vjp, given, options))
        return primitive.call_openly(sealed, list(operands))[: len(function.body.results)]
