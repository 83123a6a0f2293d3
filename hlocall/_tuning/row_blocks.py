"""Compute an op, and the large arrays that lead to it, a block of rows at a time.

    p: [T,S] = exp(dot(q, k)); y: [T,D] = dot(p, v)
    ->  y = hlocall.row_blocks(q, k, v) {p: [256,S] = exp(dot(q, k)); dot(p, v)}

Exact to any order: an op goes into the block only if each row of its result comes from the same row of its operands.
Reverse mode computes each block again, so it keeps none of the large arrays.
"""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from hlocall._ir import Block, Builder, Op, Trait, Value
from hlocall._ops import Region, rule
from hlocall._ops.contraction import dot_numbers
from hlocall._ops.elementwise import widened
from hlocall._tuning.elementwise_regions import regions_with_shape

ROWS = 256
_MOST_OPS, _DEEPEST = 300, 60  # Past these an array is computed whole, so that the search takes linear time.

Rows = tuple[Value, int]  # An array, and its axis that counts the rows.


def operand_axes(op: Op, axis: int) -> Sequence[int | None] | None:
    """The axis of each operand that becomes this axis of the result. None if the op mixes the rows along it."""
    shape, operands = op.type.shape, op.operands
    if len(op.results) != 1 or any(region.captures for region in op.regions):
        return None
    if op.has(Trait.ELEMENTWISE):
        fits = all(x.shape in (shape, ()) for x in operands) and regions_with_shape(op, shape) is not None
        return [axis if x.shape else None for x in operands] if fits else None
    match op.name.removeprefix("stablehlo."):
        case "broadcast_in_dim":
            source = dict(zip(op["broadcast_dimensions"], itertools.count())).get(axis)
            return [source if source is not None and operands[0].shape[source] == shape[axis] else None]
        case "transpose":
            return [op["permutation"][axis]]
        case "reshape":
            before, old = math.prod(shape[:axis]), operands[0].shape
            return [i for i, n in enumerate(old) if (math.prod(old[:i]), n) == (before, shape[axis])][:1] or None
        case "slice" | "concatenate" if all(x.shape[axis] == shape[axis] for x in operands):
            return [axis] * len(operands)
        case "reduce" | "hlocall.any":
            kept = [i for i in range(len(operands[0].shape)) if i not in op.get("axes", op.get("dimensions"))]
            return [kept[axis], *[None] * len(operands[1:])]
        case "hlocall.softmax" | "hlocall.safe_softmax" | "hlocall.log_softmax" if axis not in op["axes"]:
            return [axis, axis - sum(i < axis for i in op["axes"])][: len(operands)]
        case "dot_general":
            lhs, rhs = free_axes(op)
            batches = zip(*dot_numbers(op["dot_dimension_numbers"])[1], strict=True)
            return list([*batches, *((i, None) for i in lhs), *((None, i) for i in rhs)][axis])
    return None


def free_axes(product: Op) -> list[list[int]]:
    """For each operand of a `dot_general`, the axes that are neither summed nor shared with the other operand."""
    sides = zip(product.operands, *dot_numbers(product["dot_dimension_numbers"]), strict=True)
    return [[i for i in range(len(x.shape)) if i not in summed + batch] for x, summed, batch in sides]


class RowSlice:
    """The ops that give an op's result row by row: those on arrays with a `width` axis too, and what follows from them.

    A product ends the search, so its operands are computed whole.
    """

    def __init__(self, root: Op, axis: int, width: int, definitions: Mapping[Value, Op]) -> None:
        self.root, self.axis, self.width, self.definitions = root, axis, width, definitions
        self.length = root.type.shape[axis]
        self.inner: dict[Rows, Op | None] = {}
        for x, source in zip(root.operands, operand_axes(root, axis) or (), strict=True):
            if source is not None:
                self._visit(x, source, 0)
        self.inner[root.results[0], axis] = root

    def _visit(self, x: Value, axis: int, depth: int) -> bool:
        if (x, axis) in self.inner or (op := self.definitions.get(x)) is None:
            return bool(self.inner.get((x, axis)))
        is_large = self.width in x.shape[:axis] + x.shape[axis + 1 :]
        axes = [] if op.name == "stablehlo.iota" else operand_axes(op, axis)
        self.inner[x, axis] = None
        if axes is not None and depth < _DEEPEST and len(self.inner) < _MOST_OPS:
            sources = [] if op.name == "stablehlo.dot_general" else zip(op.operands, axes, strict=True)
            follows = [self._visit(y, source, depth + 1) for y, source in sources if source is not None]
            self.inner[x, axis] = op if is_large or any(follows) else None
        return bool(self.inner[x, axis])

    def in_blocks(self, builder: Builder, only_on_cpu: bool = False) -> Op:
        """The op that replaces the root. It has a region for a block, for the rows left over, and maybe for all."""
        rows = min(self.length, next((n for n in range(ROWS, ROWS // 2, -8) if self.length % n == 0), ROWS))
        sizes = filter(None, (rows, self.length % rows, self.length * only_on_cpu))
        regions, (args, *_) = zip(*(self._region(builder, n) for n in sizes), strict=True)
        attributes = {"axes": tuple(axis for _, axis in args), "axis": self.axis, "only_on_cpu": only_on_cpu}
        operands = tuple(x for x, _ in args)
        return Op("hlocall.row_blocks", operands, self.root.results, attributes, regions, self.root.origin)

    def _region(self, outer: Builder, rows: int) -> tuple[Block, list[tuple[Value, int | None]]]:
        """The block for this many rows, and the outer array and axis of each of its arguments."""
        builder, args, copies = Builder(), dict[tuple[Value, int | None], Value](), dict[Rows, Value]()

        def part(x: Value, axis: int | None) -> Value:
            shape = [rows if i == axis else n for i, n in enumerate(x.shape)]
            if x.splat is not None:
                return Value(x.type.with_shape(shape), x.data)
            if axis is None or (op := self.inner.get((x, axis))) is None:
                return args.setdefault((x, axis), Value(x.type.with_shape(shape)))
            if (x, axis) not in copies:
                copies[x, axis] = copy(op, axis, shape)
            return copies[x, axis]

        def copy(op: Op, axis: int, shape: list[int]) -> Value:
            if op.name == "stablehlo.iota" and op["iota_dimension"] == axis:
                places = outer.emit("iota", [], op.type.with_shape([self.length]), iota_dimension=0)
                return builder.broadcast(part(places, 0), shape, [axis])
            operands = tuple(map(part, op.operands, operand_axes(op, axis) or ()))
            attributes, result = dict(op.attributes), Value(op.type.with_shape(shape))
            if op.name == "stablehlo.slice":
                attributes["limit_indices"] = tuple(rows if i == axis else n for i, n in enumerate(op["limit_indices"]))
            regions = regions_with_shape(op, shape) if op.has(Trait.ELEMENTWISE) else op.regions
            builder.append(Op(op.name, operands, (result,), attributes, regions or (), op.origin))
            return result

        builder.origin = self.root.origin
        result = part(self.root.results[0], self.axis)
        return builder.block(list(args.values()), [result]), list(args)


@rule("hlocall.row_blocks", attributes="axes axis only_on_cpu")
def row_blocks(op: Op, *args: Any) -> Array:
    regions, operands = args[: len(op.regions)], map(jnp.asarray, args[len(op.regions) :])
    in_blocks = functools.partial(_in_blocks, op, regions)
    if op["only_on_cpu"]:
        return lax.platform_dependent(list(operands), cpu=in_blocks, default=lambda xs: regions[-1](*xs)[0])
    return in_blocks(list(operands))


def _in_blocks(op: Op, regions: Sequence[Region], operands: list[Array]) -> Array:
    axis, axes = op["axis"], op["axes"]
    rows, length = regions[0].block.results[0].shape[axis], op.type.shape[axis]
    count = length // rows

    def stacked(x: Array, axis: int) -> Array:
        x = lax.slice_in_dim(x, 0, count * rows, axis=axis)
        return jnp.moveaxis(x.reshape(*x.shape[:axis], count, rows, *x.shape[axis + 1 :]), axis, 0)

    # Every block adds to the gradient of an array that all of them read, and 16 bits are too few for that sum.
    shared = [widened(x) if source is None else None for x, source in zip(operands, axes, strict=True)]

    def run(region: Region, parts: Sequence[Any]) -> Array:
        args: Any = (part if whole is None else whole for part, whole in zip(parts, shared, strict=True))
        return region(*map(lax.convert_element_type, args, (x.dtype for x in operands)))[0]

    parts = [None if source is None else stacked(x, source) for x, source in zip(operands, axes, strict=True)]
    step = jax.checkpoint(lambda parts: run(regions[0], parts), prevent_cse=False)
    blocks = jnp.moveaxis(lax.scan(lambda _, parts: (None, step(parts)), None, parts, count)[1], 0, axis)
    result = blocks.reshape(*op.type.shape[:axis], count * rows, *op.type.shape[axis + 1 :])
    if count * rows == length:
        return result
    parts = [
        None if source is None else lax.slice_in_dim(x, count * rows, length, axis=source)
        for x, source in zip(operands, axes, strict=True)
    ]
    return lax.concatenate([result, jax.checkpoint(lambda parts: run(regions[1], parts))(parts)], axis)
