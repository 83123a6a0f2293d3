"""Run long attention a block of queries at a time, so that no array holds all of its scores.

    s = dot(q, k); p = softmax(select(mask, s * scale, -inf)); y = dot(p, v)
    ->  y = hlocall.row_blocks(q, k, v) {the same ops on 256 queries, the mask's included}

Attention is any product whose operand comes from another product through a softmax, with any work on single rows
between them: scales, masks, biases, caps, dropout and changes of axes. Exact, but for the order of a gradient's sums.
"""

import collections
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from hlocall._ir import Block, Builder, Op, Value, each_block, remove_dead_code, rewrite, users
from hlocall._ops.contraction import dot_numbers
from hlocall._tuning import row_blocks
from hlocall._tuning.row_blocks import RowSlice, free_axes

SOFTMAXES = {"hlocall.softmax", "hlocall.safe_softmax"}
_FASTER = 1024  # From this length on, a CPU's gradient gains too.
Definitions = Mapping[Value, Op]


class Weights(NamedTuple):
    """An operand of a product, taken for attention's weights."""

    product: Op
    side: int  # Which operand.
    queries: int  # Its longest free axis.
    keys: int  # Its one summed axis.

    @property
    def value(self) -> Value:
        return self.product.operands[self.side]

    @property
    def result_axis(self) -> int:
        """The axis of the product's result that counts the queries."""
        free = free_axes(self.product)
        after = len(free[1]) if self.side == 0 else 0
        return len(self.product.type.shape) - after - len(free[self.side]) + free[self.side].index(self.queries)


def possible_weights(product: Op) -> Iterator[Weights]:
    summed = dot_numbers(product["dot_dimension_numbers"])[0]
    for side, (x, free) in enumerate(zip(product.operands, free_axes(product), strict=True)):
        if free and len(summed[side]) == 1 and x.type.size and product.type.size:
            yield Weights(product, side, max(reversed(free), key=x.shape.__getitem__), summed[side][0])


def rewrite_attention(entry: Block, replace: Callable[[Builder, Weights, Definitions], Op | None]) -> Block:
    """Replace each product for which `replace` gives an op. A mask may be defined outside a loop, and read inside."""
    everywhere = {x: op for op in entry.walk() for x in op.results}

    def in_block(block: Block) -> Block:
        definitions = collections.ChainMap(block.definitions, everywhere)

        def first(builder: Builder, op: Op) -> Op | None:
            return next(filter(None, (replace(builder, x, definitions) for x in possible_weights(op))), None)

        return rewrite(block, first, "stablehlo.dot_general")

    rewritten = each_block(in_block)(entry)
    return entry if rewritten is entry else each_block(remove_dead_code)(rewritten)


def attend_in_blocks(entry: Block, saves_memory: bool = True) -> Block:
    """Unless it `saves_memory`, only a CPU gets blocks, and only where they are faster as they stay in its caches."""
    readers = functools.cache(lambda: users(entry.walk()))
    returned = functools.cache(lambda: {x for block in entry.blocks() for x in block.results})

    def in_blocks(builder: Builder, weights: Weights, definitions: Definitions) -> Op | None:
        queries, keys = weights.value.shape[weights.queries], weights.value.shape[weights.keys]
        if (queries < 2 * row_blocks.ROWS or keys < row_blocks.ROWS) if saves_memory else min(queries, keys) < _FASTER:
            return None
        rows = RowSlice(weights.product, weights.result_axis, keys, definitions)
        ops = set(filter(None, rows.inner.values()))
        names = collections.Counter(op.name for op in ops)
        has_softmax = names.keys() & SOFTMAXES or {"stablehlo.exponential", "stablehlo.reduce"} <= names.keys()
        if not has_softmax or names["stablehlo.dot_general"] < 2:
            return None
        if not saves_memory:  # Scores that something else reads would be computed twice.
            floats = [x for op in ops - {weights.product} for x in op.results if x.type.size >= weights.value.type.size]
            if any(x.is_floating and (x in returned() or not ops.issuperset(readers()[x])) for x in floats):
                return None
        return rows.in_blocks(builder, only_on_cpu=not saves_memory)

    return rewrite_attention(entry, in_blocks)
