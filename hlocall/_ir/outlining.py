"""Moves ops into the region of a new one."""

from collections.abc import Sequence

from hlocall._ir.analysis import users
from hlocall._ir.nodes import Block, Op, Value
from hlocall._ir.rewriter import fresh_copy


def outlined(name: str, ops: Sequence[Op], results: Sequence[Value]) -> Op:
    """An op that gives these results by running a copy of `ops`. Its region captures nothing."""
    block = Block((), tuple(ops), tuple(results))
    region = fresh_copy(block.replace(args=block.captures))
    return Op(name, block.captures, block.results, {}, (region,), ops[0].origin)


def outlined_runs(name: str, block: Block, runs: Sequence[Sequence[Op]]) -> dict[Op, Op]:
    """For the first op of each run of the block's ops, an op that gives all that the rest of the block reads of it."""
    readers, returned = users(block.ops), set(block.results)

    def outputs(run: Sequence[Op]) -> list[Value]:
        members = set(run)
        return [x for op in run for x in op.results if x in returned or not members.issuperset(readers[x])]

    return {run[0]: outlined(name, run, outputs(run)) for run in runs}
