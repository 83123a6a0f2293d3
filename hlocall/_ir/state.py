"""Threads one more value, such as a random key, through a module's calls, branches and loops, in the order of a run."""

import functools
from collections.abc import Callable

from hlocall._errors import UnsupportedError
from hlocall._ir.builder import Builder
from hlocall._ir.nodes import Block, Op, Value
from hlocall._ir.rewriter import inline, rewrite, rewrite_everywhere
from hlocall._ir.traits import Trait

Update = Callable[[Op, Value], Op]  # From an op and the state, to an op that has the new state as one more result.
Condition = Callable[[Builder, Value], Value]


def thread_state(
    entry: Block, start: Value, name: str, update: Update, loops_while: Condition | None = None
) -> tuple[Block, Value]:
    """The block in which each op called `name` is updated, and the last state.

    If `loops_while(builder, state)` is given, it becomes a part of the condition of every loop.
    """

    @functools.cache
    def holds(block: Block, name: str) -> bool:
        return any(op.name == name or any(holds(region, name) for region in op.regions) for op in block.ops)

    def needs_state(op: Op) -> bool:
        names = [name, "stablehlo.while"] if loops_while and op.has(Trait.CONTROL_FLOW) else [name]
        return op.name in names or any(holds(region, name) for region in op.regions for name in names)

    def through(block: Block, state: Value) -> Block:
        """The block with its last state as one more result."""

        def replace(builder: Builder, op: Op) -> Op | None:
            nonlocal state
            if not needs_state(op):
                return None
            new = update(op, state) if op.name == name else control_flow(op, state)
            state = new.results[0 if new.name == "hlocall.scan" else -1]
            return new

        threaded = rewrite(block, replace)
        return threaded.replace(results=(*threaded.results, state))

    @functools.cache
    def taking_state(block: Block) -> Block:
        return through(block, state := Value(start.type)).replace(args=(*block.args, state))

    def control_flow(op: Op, state: Value) -> Op:
        operands, results = (*op.operands, state), (*op.results, Value(start.type))
        if not op.has(Trait.CONTROL_FLOW):
            inner = next(inner for region in op.regions for inner in region.walk() if inner.name == name)
            raise UnsupportedError(f"The body of {op.origin} holds {inner.origin}, which can run only outside it.")
        if op.name in ("stablehlo.if", "stablehlo.case"):
            return op.replace(results=results, regions=tuple(through(region, state) for region in op.regions))
        body = taking_state(op.regions[-1])
        if op.name == "hlocall.scan":  # Its carries come first.
            body = body.replace(args=_last_first(body.args), results=_last_first(body.results))
            attributes = {**op.attributes, "carries": op["carries"] + 1}
            return Op(op.name, _last_first(operands), _last_first(results), attributes, (body,), op.origin)
        return op.replace(operands=operands, results=results, regions=(*map(condition, op.regions[:-1]), body))

    def condition(cond: Block) -> Block:
        builder, state = Builder(), Value(start.type)
        builder.append(*cond.ops)
        pred = builder.apply("and", *cond.results, loops_while(builder, state)) if loops_while else cond.results[0]
        return builder.block((*cond.args, state), [pred])

    def rotate(builder: Builder, loop: Op) -> Op | None:
        """A condition cannot give a new state. So it is moved before the loop and to the end of the body."""
        cond, body = loop.regions
        if not holds(cond, name):
            return None
        (first,), inner = inline(builder, cond, loop.operands), Builder(builder)
        inner.append(*body.ops)
        results, args = (*body.results, *inline(inner, cond, body.results)), (*body.args, Value(first.type))
        regions = Block(args, (), args[-1:]), Block(args, tuple(inner.ops), results)
        operands = *loop.operands, first
        return loop.replace(operands=operands, results=(*loop.results, Value(first.type)), regions=regions)

    threaded = through(rewrite_everywhere(entry, rotate, "stablehlo.while"), start)
    return threaded.replace(results=threaded.results[:-1]), threaded.results[-1]


def _last_first(values: tuple[Value, ...]) -> tuple[Value, ...]:
    return values[-1:] + values[:-1]
