"""Loops whose number of trips depends on data, and reverse mode for them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hlocall import _limits
from hlocall._errors import LimitError
from hlocall._ir import Block, Op, Trait, kind
from hlocall._jax.runtime_errors import raise_unless_zero
from hlocall._jax.small_primitives import new_primitive
from hlocall._ops.custom_derivatives import differentiate_as
from hlocall._ops.elementwise import scalar, select
from hlocall._ops.evaluator import Region
from hlocall._ops.registry import rule

State = list[Array]

_LARGE_STATE_BYTES = 1 << 22


def _largest(args: Sequence[Array], axes: Sequence[int]) -> tuple[Array, None]:
    return _batch_max_p.bind(jnp.max(args[0], initial=0)), None


# The largest of a scalar over every enclosing `vmap`. It is not batched, so a `cond` on it stays a `cond`.
_batch_max_p = new_primitive("hlocall_batch_max", lambda x: x, run=lambda x: x, batch=_largest)


@rule("stablehlo.while", attributes="most_trips", traits=Trait.CONTROL_FLOW)
def while_(op: Op, cond: Region, body: Region, *operands: Array) -> Sequence[Array]:
    regions = (_with_closure_exposed(region, operands) for region in (cond, body))
    return differentiate_as(_run, functools.partial(_replay, op), *regions, list(operands))


def _with_closure_exposed(region: Region, state: Sequence[Array]) -> Any:
    """A user's lowering may close over a tracer. That must be a leaf too, or the loop's own rule would not see it."""
    if not any(op.name == "hlocall.lowering" for op in region.block.walk()):
        return region
    traced = jax.make_jaxpr(region.__call__)(*state)
    return jax.tree_util.Partial(functools.partial(jax.core.eval_jaxpr, traced.jaxpr), traced.consts)


def _run(cond: Region, body: Region, state: State) -> State:
    return lax.while_loop(lambda state: cond(*state)[0], lambda state: body(*state), state)


def _count_trips(cond: Region, body: Region, state: State) -> tuple[Array, State]:
    def advance(counted: tuple[Array, State]) -> tuple[Array, State]:
        return jnp.minimum(counted[0] + 1, _limits.LOOP_TRIPS + 1), body(*counted[1])

    return lax.while_loop(lambda counted: cond(*counted[1])[0], advance, (jnp.int32(0), state))


def _replay(op: Op, cond: Region, body: Region, start: State) -> State:
    """The same loop in a form that has a transpose: count the trips, then take that many steps of nested scans.

    Each level is checkpointed, so reverse mode keeps `width` states a level, however long the loop runs.
    """
    if _depth(op, {}) > _limits.REPLAYED_LOOP_DEPTH:
        raise LimitError(
            f"{op.origin} cannot be differentiated: loops whose lengths depend on data nest more than "
            f"{_limits.REPLAYED_LOOP_DEPTH} deep in it, which is the limit. Give the inner ones fixed lengths."
        )
    trips, end = _count_trips(*lax.stop_gradient((cond, body, start)))
    longest = _batch_max_p.bind(trips)
    # Under vmap a lane that has finished still runs the body. It runs it on the first state, with no gradient to
    # either, as the body may well be singular on the last.
    idle = lax.stop_gradient(start)
    body = jax.tree.map(lambda x: select(trips > 0, x, lax.stop_gradient(x)), body)

    def step(state: State, index: Array) -> State:
        choose = functools.partial(select, index < trips)
        return list(map(choose, body(*map(choose, state, idle)), state))

    width = 64 if sum(x.size * x.dtype.itemsize for x in start) < _LARGE_STATE_BYTES else 16
    advance, span = step, 1
    capacity = max(2, op.get("most_trips") or _limits.LOOP_TRIPS)
    while span < capacity:
        width = min(width, -(-capacity // span))
        advance, span = _repeated(advance, span, width, longest), span * width
    replayed = advance(start, jnp.int32(0))
    if not 0 < (op.get("most_trips") or 0) <= _limits.LOOP_TRIPS:
        replayed = _unless_cut_off(op, trips, replayed)
    return [x if kind(x.dtype) in "fc" else last for x, last in zip(replayed, end, strict=True)]


def _unless_cut_off(op: Op, trips: Array, state: State) -> State:
    """Past its capacity the replay stops early. That is an error, or NaN in a program that cannot raise one."""
    fault = (
        f"{op.origin} cannot be differentiated: it takes more than {_limits.LOOP_TRIPS:,} trips, which is the limit "
        "for a loop whose length depends on data. Give it a fixed length, or give the producer's pullback as its vjp."
    )
    is_cut_off = (trips > _limits.LOOP_TRIPS).astype(np.int32)
    is_whole = raise_unless_zero(is_cut_off, lambda code: LimitError(fault), without_host=None) == 0
    return [x * select(is_whole, scalar(x, 1), scalar(x, np.nan)) if kind(x.dtype) in "fc" else x for x in state]


def _depth(op: Op, known: dict[Block, int]) -> int:
    """How deep such loops nest. Each holds several copies of its body, so compiling is exponential in this."""
    for region in op.regions:
        if region not in known:
            known[region] = max((_depth(inner, known) for inner in region.ops), default=0)
    return (op.name == "stablehlo.while") + max((known[region] for region in op.regions), default=0)


def _repeated(advance: Callable[[State, Array], State], span: int, width: int, end: Array) -> Any:
    """From a function that takes `span` steps from an index, one that takes `width` times as many, up to `end`."""

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def unless_done(state: State, index: Array) -> tuple[State, None]:
        return lax.cond(index < end, advance, lambda state, index: state, state, index), None

    return lambda state, index: lax.scan(unless_done, state, index + span * lax.iota(np.int32, width))[0]
