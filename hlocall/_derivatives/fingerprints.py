"""Tells that two blocks compute one function, op for op and constant for constant, whatever their shapes.

`fingerprints.json` holds those of the functions that each release of JAX lowers, so that any release knows them all.
`tests/_derivatives/make_fingerprints.py` adds those of the installed one.
"""

import hashlib
import importlib.resources
import json
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from hlocall._ir import Block, Op, Trait, Type, Value
from hlocall._ir.value_numbering import Scope, ValueNumbers
from hlocall._linking import link
from hlocall._reading import read

STORED: dict[str, str] = json.loads(importlib.resources.files(__package__).joinpath("fingerprints.json").read_text())


def written_by_jax(
    function: Callable[..., Any], likes: Sequence[Any], x64: bool, platform: str, as_hlo: bool = False, **options: Any
) -> list[Block]:
    """What the installed `jit` and `jax.export` write for a function: nothing, if it does not take such arguments.

    `jax.export` and HLO have CHLO's ops written out. `options` are those of `jit`.
    """
    with jax.enable_x64(x64), jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        jitted = jax.jit(function, **options)
        try:
            lowered = jitted.trace(*likes).lower(lowering_platforms=(platform,))
        except (TypeError, ValueError):
            return []
        exported = jax.export.export(jitted, platforms=[platform])(*likes)
    texts = lowered.as_text(), *([lowered.as_text("hlo")] if as_hlo else []), exported.mlir_module()
    return [link(read(text), "main", {}).body for text in dict.fromkeys(texts)]


def fingerprint(block: Block) -> str:
    """Of a block with one result. Shapes are left out only if it is elementwise, with NumPy's broadcasting.

    An argument that is converted to the result's type counts as one of that type.
    """
    has_only_splats = all(x.splat is not None for x in block.values() if x.is_constant)
    is_elementwise = has_only_splats and all(map(_is_elementwise, block.walk()))
    digests = _ShapeBlind(block.results[0].type.dtype) if is_elementwise else _Digests()
    return f"{digests.number(digests.of_region(block, {})):016x}"


def exact_fingerprint(block: Block) -> str:
    """Of a block with any results, shapes included."""
    digests = _Digests()
    return f"{digests.number(digests.of_region(block, {}), tuple(x.type for x in block.args)):016x}"


def fingerprints_in_line(args: Sequence[Value], ops: Sequence[Op]) -> dict[Value, str]:
    """Of each value that these ops make from the arguments alone, as an elementwise function that may have loops."""
    digests = _InLine()
    scope = {x: digests.number("argument", position, x.type) for position, x in enumerate(args)}
    for op in ops:
        if all(x in scope or x.splat is not None for x in op.uses) and scope.keys().isdisjoint(op.results):
            scope.update(zip(op.results, digests.of_op(op, scope, 0), strict=True))
    return {x: f"{number:016x}" for x, number in scope.items() if x.type == args[0].type}


def _is_elementwise(op: Op) -> bool:
    if op.name == "stablehlo.broadcast_in_dim":
        rank = len(op.type.shape)
        return op["broadcast_dimensions"] == tuple(range(rank - len(op.operands[0].shape), rank))
    if op.name == "stablehlo.bitcast_convert":
        return op.type.shape == op.operands[0].shape
    return op.name == "func.call" or op.has(Trait.ELEMENTWISE)


class _Digests(ValueNumbers):
    """Numbers that are the same in every process."""

    def number(self, *key: Hashable) -> int:
        return int.from_bytes(hashlib.sha256(repr(tuple(map(self.spell, key))).encode()).digest()[:8])

    def spell(self, part: Hashable) -> Hashable:
        return (part.shape, part.dtype.name) if isinstance(part, Type) else part


class _ShapeBlind(_Digests):
    def __init__(self, dtype: np.dtype) -> None:
        super().__init__()
        self.dtype, self.converted = dtype, dict[int, int]()

    def number(self, *key: Hashable) -> int:
        number = super().number(*key)
        if key[0] == "argument":
            self.converted[number] = super().number(*key[:-1], Type((), self.dtype))
        return number

    def spell(self, part: Hashable) -> Hashable:
        return part.dtype.name if isinstance(part, Type) else part

    def of_op(self, op: Op, scope: Scope, depth: int) -> tuple[int, ...]:
        operands = self.of_values(op.operands, scope)
        if op.name == "stablehlo.convert" and op.type.dtype == self.dtype and operands[0] in self.converted:
            return (self.converted[operands[0]],)
        return operands if op.name == "stablehlo.broadcast_in_dim" else super().of_op(op, scope, depth)


class _InLine(_Digests):
    """Blind to shapes, to the broadcast of a scalar, and to the axes of a reduction to one, as in a loop's test."""

    def spell(self, part: Hashable) -> Hashable:
        return part.dtype.name if isinstance(part, Type) else part

    def of_op(self, op: Op, scope: Scope, depth: int) -> tuple[int, ...]:
        if op.name == "stablehlo.broadcast_in_dim" and not op.operands[0].shape:
            return self.of_values(op.operands, scope)
        is_whole = op.name == "stablehlo.reduce" and not op.type.shape
        return super().of_op(op.replace(attributes={}) if is_whole else op, scope, depth)
