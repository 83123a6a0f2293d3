"""The one way in which a pass makes new blocks from old ones."""

import functools
from collections.abc import Callable, Mapping, Sequence

from hlocall._ir.builder import Builder
from hlocall._ir.nodes import Block, Op, Origin, Value

Pass = Callable[[Block], Block]
Replace = Callable[[Builder, Op], Op | Sequence[Op] | None]


def rewrite(block: Block, replace: Replace, *names: str) -> Block:
    """Replace each op of one block, or each that has one of these names, by `replace(builder, op)`.

    That gives None to keep the op, or else the ops that now define its results. What it emits through the builder comes
    before them. `builder.definitions` goes on showing the old ops, so that one rewrite does not hide a larger one.
    """
    if names and not any(op.name in names for op in block.ops):
        return block
    builder = Builder()
    builder.definitions.update(block.definitions)
    for op in block.ops:
        builder.origin = op.origin
        new = replace(builder, op) if not names or op.name in names else None
        builder.append(*([op] if new is None else [new] if isinstance(new, Op) else new))
    return block if tuple(builder.ops) == block.ops else block.replace(ops=tuple(builder.ops))


def rewrite_everywhere(entry: Block, replace: Replace, *names: str) -> Block:
    return each_block(lambda block: rewrite(block, replace, *names))(entry)


def each_block(transform: Pass, enter: Callable[[Op], bool] = lambda op: True) -> Pass:
    """The pass that transforms each block once, inner ones first. It goes into the ops that `enter` accepts."""

    @functools.wraps(transform)
    def run(entry: Block) -> Block:
        done: dict[Block, Block] = {}

        def visit_op(op: Op) -> Op:
            regions = tuple(map(visit, op.regions)) if op.regions and enter(op) else op.regions
            return op if regions == op.regions else op.replace(regions=regions)

        def visit(block: Block) -> Block:
            if block not in done:
                ops = tuple(map(visit_op, block.ops))
                done[block] = transform(block if ops == block.ops else block.replace(ops=ops))
            return done[block]

        return visit(entry)

    return run


def substitute(entry: Block, new_value: Callable[[Value], Value | None]) -> Block:
    """The block with `new_value(value)`, unless that is None, wherever a value in or under it is defined or used."""
    new_value = functools.cache(new_value)

    def new(values: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(new_value(x) or x for x in values)

    def in_op(op: Op) -> Op:
        operands, results = new(op.operands), new(op.results)
        is_same = (operands, results) == (op.operands, op.results)
        return op if is_same else op.replace(operands=operands, results=results)

    def in_block(block: Block) -> Block:
        parts = new(block.args), tuple(map(in_op, block.ops)), new(block.results)
        return block if parts == (block.args, block.ops, block.results) else Block(*parts, block.name)

    return each_block(in_block)(entry)


def fresh_copy(block: Block, args: Sequence[Value] | None = None) -> Block:
    """A copy that defines values of its own, and so may stand beside the block. Its arguments are `args`, if given."""
    copies = {x: Value(x.type) for x in (*block.args, *block.definitions)}
    return substitute(block, (copies if args is None else copies | dict(zip(block.args, args, strict=True))).get)


def inline(builder: Builder, block: Block, args: Sequence[Value]) -> tuple[Value, ...]:
    """Append a copy of a block's ops that reads these arguments, and give its results."""
    copy = fresh_copy(block, args)
    builder.append(*copy.ops)
    return copy.results


def conversions(sources: Sequence[Value], targets: Sequence[Value], origin: Origin) -> list[Op]:
    """Ops that give each target from its source, unless it is that source or a constant."""
    pairs = zip(sources, targets, strict=True)
    return [Op.unary("stablehlo.convert", x, y, origin) for x, y in pairs if y is not x and not y.is_constant]


def replace_uses(op: Op, new: Mapping[Value, Value]) -> Op:
    """The op, reading other values in the place of some, in its regions too."""
    if new.keys().isdisjoint(op.uses):
        return op
    (reading,) = substitute(Block((), (op.replace(results=()),), ()), new.get).ops
    return reading.replace(results=op.results)
