"""Make a function again of a callee that was inlined more than once, so that JAX traces and lowers it once.

    y = (the ops of @f, of x); z = (the ops of @f, of y)
    ->  y = func.call(@f, x); z = func.call(@f, y)

A gradient must not depend on how a module is cut into functions, so the other passes see every callee inlined. Exact:
two runs of ops share a function only if they still compute the same from their inputs.
"""

import collections
import itertools
from collections.abc import Sequence

from hlocall._ir import Block, Op, Trait, each_block, rewrite
from hlocall._ir.outlining import outlined, outlined_runs
from hlocall._ir.value_numbering import ValueNumbers

_FEWEST_OPS = 13  # A call costs JAX about as much as this many ops.


def share_callees(entry: Block) -> Block:
    return each_block(lambda block: _shared(block, 0), lambda op: op.has(Trait.CONTROL_FLOW))(entry)


def share_checkpoints(entry: Block) -> Block:
    """Make one function of equal segments, such as a model's layers. Its ops keep the first segment's origins."""
    callees: dict[Op, Block] = {}
    for ops in _repeats({op: op.regions[0] for op in entry.ops if op.name == "hlocall.checkpoint"}):
        callees |= dict.fromkeys(ops, outlined("func.call", ops[:1], ops[0].results).regions[0])
    return rewrite(entry, lambda _, op: op.replace(name="func.call", regions=(callees[op],)) if op in callees else None)


def _repeats(regions: dict[Op, Block]) -> list[list[Op]]:
    """Each group of two or more keys whose regions compute the same."""
    numbers, alike = ValueNumbers(), collections.defaultdict(list)
    for op, region in regions.items():
        alike[tuple(x.type for x in region.args), numbers.of_region(region, {})].append(op)
    return [ops for ops in alike.values() if len(ops) > 1]


def _shared(block: Block, depth: int) -> Block:
    """Share the calls at this depth of the original's nesting, and then the deeper ones."""
    if sum(len(op.origin.calls) > depth for op in block.ops) < 2 * _FEWEST_OPS:
        return block
    runs = [list(run) for _, run in itertools.groupby(block.ops, lambda op: op.origin.calls[: depth + 1])]
    is_long = [len(run) >= _FEWEST_OPS and len(run[0].origin.calls) > depth for run in runs]
    calls = outlined_runs("func.call", block, list(itertools.compress(runs, is_long)))
    callees: dict[Op, Block] = {}
    for firsts in _repeats({first: call.regions[0] for first, call in calls.items()}):
        callees |= dict.fromkeys(firsts, _shared(calls[firsts[0]].regions[0], depth + 1))

    def replaced(run: list[Op]) -> Sequence[Op]:
        if run[0] not in callees:
            return run
        origin = run[0].origin._replace(calls=run[0].origin.calls[:depth])
        return [calls[run[0]].replace(regions=(callees[run[0]],), origin=origin)]

    return _shared(block.replace(ops=tuple(op for run in runs for op in replaced(run))), depth + 1)
