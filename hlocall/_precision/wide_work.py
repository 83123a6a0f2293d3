"""Put each stretch of 64-bit work into an op of its own, so that all the rest can run with `jax_enable_x64` off.

    a = dot(x, w); b: f64 = convert(a); c: f64 = sine(b); d: f32 = convert(c); y = tanh(d)
    ->  a = dot(x, w); d = hlocall.wide(a) {convert, sine, convert}; y = tanh(d)

It only groups ops. A group holds the ops that 64-bit values join, and any that lie on a path between two of those.
"""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array

from hlocall._ir import Block, Builder, Op, Trait, Value, constant_folding, is_wide, reachable, remove_dead_code, users
from hlocall._ir.outlining import outlined_runs
from hlocall._ir.rewriter import each_block, replace_uses, rewrite
from hlocall._jax import primitive
from hlocall._ops import Region, rule

_FUNCTIONS: dict[str, Any] = {
    **{name: getattr(np, name) for name in "abs ceil floor log maximum minimum power sqrt tanh".split()},
    **{"cosine": np.cos, "exponential": np.exp, "rsqrt": lambda x: 1 / np.sqrt(x), "sine": np.sin},
}


def _is_wide(x: Value) -> bool:
    return is_wide(x.type.dtype)


def _stays_open(op: Op) -> bool:
    """Whether it is control flow that 64-bit values neither enter nor leave."""
    return op.has(Trait.CONTROL_FLOW) and not any(map(_is_wide, op.uses + op.results))


def _needs_x64(op: Op) -> bool:
    inner = (x for region in op.regions for x in region.values())
    return not _stays_open(op) and (any(map(_is_wide, op.operands + op.results)) or any(map(_is_wide, inner)))


@each_block
def fold_wide_splats(block: Block) -> Block:
    """Work out elementwise functions of 64-bit scalars, such as the `1 / sqrt(64.0)` that scales attention."""
    known: dict[Value, Value] = {}
    if not any(_is_wide(x) for op in block.ops for x in op.operands + op.results):
        return block

    def fold(builder: Builder, op: Op) -> Sequence[Op] | Op | None:
        op = replace_uses(op, known) if known else op
        is_plain = op.has(Trait.ELEMENTWISE) or op.has(Trait.ONLY_CHANGES_AXES)
        if not is_plain or op.regions or not op.operands or any(x.splat is None for x in op.operands):
            return op
        if not _needs_x64(op) or op.results[0] in block.results:
            return op
        if (value := constant_folding.fold(op) or _in_numpy(op)) is None:
            return op
        known[op.results[0]] = value
        return []

    return rewrite(block, fold)


def _in_numpy(op: Op) -> Value | None:
    """On the host, as a device may have no float64. Devices differ on what is not finite, or is nearly zero."""
    function = _FUNCTIONS.get(op.name.removeprefix("stablehlo."))
    if function is None or any(x.type.dtype != np.float64 for x in op.operands):
        return None
    with np.errstate(all="ignore"):
        numbers = [function(*(x.splat for x in op.operands)), *(x.splat for x in op.operands)]
    return Value.full(op.type, numbers[0]) if all(x == 0 or 1e-300 < abs(x) < np.inf for x in numbers) else None


def enclose_wide_work(entry: Block) -> Block:
    """The entry's arguments and results must be narrow."""
    return each_block(_enclose, _stays_open)(entry) if entry.is_wide else entry


def _enclose(block: Block) -> Block:
    if not any(map(_needs_x64, block.ops)):
        return block
    block = _with_own_widenings(block)
    groups = _groups(block, users(block.ops))
    wide = outlined_runs("hlocall.wide", block, [group for group in groups if any(map(_needs_x64, group))])
    ops = ([wide[group[0]]] if group[0] in wide else group for group in groups)
    return block.replace(ops=tuple(op for group in ops for op in group))


def _with_own_widenings(block: Block) -> Block:
    """Give each reader its own copy of a widened integer, which would otherwise join them all into one group."""
    casts = (op for op in block.ops if op.name == "stablehlo.convert" and op.operands[0].type.kind in "biu")
    widenings = {op.results[0]: op for op in casts if _is_wide(op.results[0]) and not _is_wide(op.operands[0])}

    def copy(builder: Builder, op: Op) -> list[Op]:
        copies = {x: Value(x.type) for x in op.uses if x in widenings}
        return [*(widenings[x].replace(results=(y,)) for x, y in copies.items()), replace_uses(op, copies)]

    return remove_dead_code(rewrite(block, copy))


def _groups(block: Block, readers: dict[Value, list[Op]]) -> list[list[Op]]:
    """The ops in an order that can run. Those in one group depend on each other, if a wide value joins both ways."""
    needs: dict[Op, list[Op]] = {
        op: [block.definitions[x] for x in op.uses if x in block.definitions]
        + [reader for x in op.results if _is_wide(x) for reader in readers[x]]
        for op in block.ops
    }
    needed_by = collections.defaultdict(list)
    for op, others in needs.items():
        for other in others:
            needed_by[other].append(op)
    leaders: dict[Op, Op] = {}  # Kosaraju's algorithm for strongly connected components.
    for op in reversed(reachable(block.ops, needs.__getitem__)):
        if op not in leaders:
            leaders.update(dict.fromkeys(reachable([op], lambda x: [y for y in needed_by[x] if y not in leaders]), op))
    members = collections.defaultdict(list)
    for op in block.ops:
        members[leaders[op]].append(op)
    order = reachable(reversed(members), lambda leader: [leaders[y] for x in members[leader] for y in needs[x]])
    return [members[leader] for leader in order]


@rule("hlocall.wide")
def wide(op: Op, body: Region, *operands: Array) -> Sequence[Array]:
    return primitive.call_with_x64(True, str(op.origin), body.__call__, operands)
