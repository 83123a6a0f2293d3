"""Gives two values one number only if the same ops compute them from the same inputs."""

import functools
import hashlib
from collections.abc import Hashable, Sequence

import numpy as np

from hlocall._ir.nodes import Block, Op, Value

Scope = dict[Value, int]


class ValueNumbers:
    """Numbers can be compared only if one of these gave them."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._digest = functools.cache(lambda x: hashlib.sha256(np.asarray(x.data).tobytes()).digest())

    def number(self, *key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def of_values(self, values: Sequence[Value], scope: Scope) -> tuple[int, ...]:
        """A value that is neither a constant nor in the scope is equal only to itself."""
        return tuple(
            scope[x] if x in scope else self.number(x.type, self._digest(x)) if x.is_constant else self.number(x)
            for x in values
        )

    def of_region(self, block: Block, scope: Scope, depth: int = 0) -> tuple[int, ...]:
        args = [self.number("argument", depth, position, arg.type) for position, arg in enumerate(block.args)]
        return self.of_results(block, args, scope, depth)

    def of_results(self, block: Block, args: Sequence[int], scope: Scope, depth: int = 0) -> tuple[int, ...]:
        """The numbers of a block's results. Those of its other values are left in the scope."""
        scope.update(zip(block.args, args, strict=False))
        for op in block.ops:
            scope.update(zip(op.results, self.of_op(op, scope, depth), strict=True))
        return self.of_values(block.results, scope)

    def of_op(self, op: Op, scope: Scope, depth: int) -> tuple[int, ...]:
        operands = self.of_values(op.operands, scope)
        if op.name == "func.call":
            return self.of_results(op.regions[0], operands, {}, depth)
        if op.name == "stablehlo.convert" and op.type == op.operands[0].type:
            return operands
        regions = tuple(self.of_region(region, scope, depth + 1) for region in op.regions)
        is_users_code = op.name in ("hlocall.lowering", "hlocall.custom_call")  # It may have effects, or draw numbers.
        attributes = op if is_users_code else repr(sorted(op.attributes.items()))
        key = self.number(op.name, operands, regions, attributes)
        return tuple(self.number(key, position, x.type) for position, x in enumerate(op.results))
