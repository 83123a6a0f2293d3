"""Calls, branches, and regions that only say how XLA should run them."""

import weakref
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from hlocall._ir import Block, Op, Trait
from hlocall._ops.elementwise import select
from hlocall._ops.evaluator import Region, evaluate
from hlocall._ops.registry import rule

_jitted: weakref.WeakKeyDictionary[Block, Any] = weakref.WeakKeyDictionary()


@rule("func.call", attributes="composite gradient", traits=Trait.CONTROL_FLOW)
def call(op: Op, callee: Region, *operands: Array) -> Sequence[Array]:
    """However often a function is called, it is traced, differentiated and lowered once."""
    if callee.block not in _jitted:
        block: Any = weakref.proxy(callee.block)  # The function must not keep its own key alive.

        def function(*args: Array) -> list[Array]:
            return evaluate(block, args)

        _jitted[callee.block] = jax.jit(function)
    return _jitted[callee.block](*operands)


@rule("stablehlo.if", traits=Trait.CONTROL_FLOW)
def if_(op: Op, true_branch: Region, false_branch: Region, pred: Array) -> Sequence[Array]:
    return lax.cond(pred, true_branch.__call__, false_branch.__call__)


@rule("stablehlo.case", traits=Trait.CONTROL_FLOW)
def case(op: Op, *args: Any) -> Sequence[Array]:
    *branches, index = args
    # Any index out of range takes the last branch, where `lax.switch` gives a negative one the first.
    index = select(lax.lt(index, np.int32(0)), np.int32(len(branches) - 1), index)
    return lax.switch(index, [branch.__call__ for branch in branches])


@rule("stablehlo.map", attributes="dimensions")
def map_(op: Op, computation: Region, *inputs: Array) -> Sequence[Array]:
    return computation.mapped(*inputs)


@rule("mhlo.fusion", "stablehlo.async_start", attributes="fusion_kind output_operand_aliases")
def in_place(op: Op, body: Region, *operands: Array) -> Sequence[Array]:
    """A future is read as its value. Its region may take the operands as arguments, or read them from outside."""
    return body(*operands[: len(body.block.args)])


@rule("mhlo.add_dependency")
@rule("mhlo.async_update", "stablehlo.async_done", attributes="called_computation execution_thread")
@rule("mhlo.domain", attributes="entry_metadata exit_metadata kind")
def unchanged(op: Op, *operands: Array) -> Sequence[Array]:
    return operands


@rule("stablehlo.optimization_barrier", traits=Trait.LINEAR)
def optimization_barrier(op: Op, *operands: Array) -> Sequence[Array]:
    return lax.optimization_barrier(operands)
