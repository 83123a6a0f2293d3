"""Track whether a run reaches a host callback. None is ever called, as its address belongs to another process.

    y = if(p, hlocall.callback(x), x)
    ->  y, status = if(p, (0, line), (x, 0)); return hlocall.nan_if(status, y), status

A callback on a branch is usually a check that raises an error, such as Equinox's `error_if`. Compiled code cannot,
so the block gets one more result, a status, and its other results are NaN unless that is 0.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from hlocall._ir import Block, Op, Trait, Type, Value, kind
from hlocall._ir.state import thread_state
from hlocall._ops.elementwise import convert, scalar, select
from hlocall._ops.registry import rule

CALLBACK = "hlocall.callback"
NO_LINE = -1  # A status is the line of the first callback that was reached, or this.

_STATUS = Type((), np.dtype(np.int32))


def track_callbacks(entry: Block) -> Block:
    if (first := next((op for op in entry.walk() if op.name == CALLBACK), None)) is None:
        return entry

    def tracked(op: Op, status: Value) -> Op:
        return op.replace(name="hlocall.reached", operands=(status,), results=(*op.results, Value(_STATUS)))

    # With a callback's results missing a loop might never end, so none goes on after one is reached.
    block, status = thread_state(entry, Value.full(_STATUS, 0), CALLBACK, tracked, lambda b, x: b.compare(x, "EQ", 0))
    results = tuple(Value(x.type) for x in block.results)
    spoil = Op("hlocall.nan_if", (status, *block.results, *block.args), results, {}, (), first.origin)
    return block.replace(ops=(*block.ops, spoil), results=(*results, status))


@rule(CALLBACK, "@AllocateBuffer")
def zeros(op: Op, *operands: Array) -> Sequence[Array]:
    """For results that are never seen, or may hold anything."""
    return [jnp.zeros(x.shape, x.type.dtype) for x in op.results]


@rule("hlocall.reached")
def reached(op: Op, status: Array) -> Sequence[Array]:
    return [*zeros(op)[:-1], select(status == np.int32(0), np.int32(op.origin.line or NO_LINE), status)]


@rule("hlocall.nan_if", traits=Trait.LINEAR)
def nan_if_rule(op: Op, status: Array, *operands: Array) -> Sequence[Array]:
    return nan_if(status, operands[: len(op.results)], operands[len(op.results) :])


def nan_if(status: Array, results: Sequence[Array], args: Sequence[Array]) -> list[Array]:
    """The results, or else NaN with a NaN derivative in each argument. An integer gets its least value."""
    failed = status != np.int32(0)
    # A factor that is 0 unless it failed, so that no NaN or infinity is made in either direction.
    factor = select(failed, np.float32(np.nan), np.float32(0))
    nan = factor * sum((convert(jnp.sum(x), factor.dtype) for x in args if kind(x.dtype) in "fc"), np.float32(0))

    def spoilt(x: Array) -> Array:
        if kind(x.dtype) in "fc":
            return convert(nan, x.dtype)
        return scalar(x, 0 if kind(x.dtype) == "b" else jnp.iinfo(x.dtype).min)

    return [select(failed, spoilt(x), x) for x in results]
