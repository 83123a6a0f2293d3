"""Turn each counted loop into a scan, with the rows that it reads as `xs` and the rows that it writes as `ys`.

    while (i = 0, total) i < 3: (i + 1, total + dynamic_slice(x, i))
    ->  hlocall.scan((i, total), xs=x, length=3): (i + 1, total + row)

Any other loop is only marked with a bound on its trips, if it has one.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hlocall._ir import Block, Builder, Op, Trait, Value, backward_slice, each_block, remove_dead_code, rewrite
from hlocall._loops.row_accesses import Rows, find_rows, invariant_ops
from hlocall._loops.trip_counts import count, most_trips
from hlocall._ops import Region, rule


@each_block
def recover_scans(block: Block) -> Block:
    return rewrite(block, _recover, "stablehlo.while")


def _recover(outer: Builder, loop: Op) -> Op | list[Op]:
    if (counted := count(loop)) is None:
        return loop.replace(attributes={"most_trips": most_trips(loop)})
    body = counted.body
    invariant = invariant_ops(counted)
    reads, writes = find_rows(counted, {*body.captures, *invariant})
    touched = [*reads, *writes.values()]
    wanted = [x for rows in touched for x in (rows.op.operands[0], *rows.corner) if isinstance(x, Value)]
    hoisted = dict.fromkeys(backward_slice(wanted, invariant))
    outer.append(*hoisted)
    reverse = 2 * sum(bool(rows.places[0] > rows.places[-1]) for rows in touched) > len(touched)
    stacks = {rows.op: _Stack(outer, rows, reverse) for rows in touched}

    def in_step(op: Op) -> Op:
        if op not in stacks:
            return op
        row, update = stacks[op].row, stacks[op].rows.update
        source, target = (update, row) if update else (row, op.results[0])
        return Op.unary("stablehlo.reshape", source, target, loop.origin)

    def carried(values: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(value for i, value in enumerate(values) if i not in writes)

    xs, ys = ([stacks[rows.op] for rows in side] for side in (reads, writes.values()))
    step = Block(
        (*carried(body.args), *(x.row for x in xs)),
        tuple(in_step(op) for op in body.ops if op not in hoisted),
        (*carried(body.results), *(y.row for y in ys)),
    )
    attributes = {"length": counted.trips, "carries": len(body.args) - len(writes), "reverse": reverse}
    operands = (*carried(loop.operands), *(x.read() for x in xs))
    stacked = [Value(y.type) for y in ys]
    results, regions = (*carried(loop.results), *stacked), (remove_dead_code(step),)
    outer.append(Op("hlocall.scan", operands, results, attributes, regions, loop.origin))
    return [y.write(x, loop.operands[i], loop.results[i]) for i, y, x in zip(writes, ys, stacked, strict=True)]


class _Stack:
    """Moves between a buffer and its rows, stacked in the order in which `scan` wants them.

    It goes through the band, which is the smallest slice of the buffer that holds all of the rows.
    """

    def __init__(self, builder: Builder, rows: Rows, reverse: bool) -> None:
        self.builder, self.rows, self.origin = builder, rows, rows.op.origin
        axis, sizes, trips = rows.axis, list(rows.sizes), len(rows.places)
        before, width, after = sizes[:axis], sizes[axis], sizes[axis + 1 :]
        places = (rows.places[::-1] if reverse else rows.places) - rows.places.min()
        steps = np.diff(places)
        self.descends = bool((steps == -width).all())
        is_tiled = self.descends or (steps == width).all()
        self.places = None if is_tiled else Value.of((places[:, None] + np.arange(width)).ravel().astype(np.int32))
        self.band = [*before, int(places.max()) + width, *after]
        self.joined = [*before, trips * width, *after]
        self.parted = [*before, trips, *[width] * (width > 1), *after]
        self.leading = [axis, *(other for other in range(len(self.parted)) if other != axis)]
        self.type = rows.op.type.with_shape([self.parted[other] for other in self.leading])
        self.row = Value(self.type.with_shape(self.type.shape[1:]))
        self.corner = [x if isinstance(x, Value) else Value.of(np.int32(x)) for x in rows.corner]

    def read(self) -> Value:
        x = self._band_of(self.rows.op.operands[0])
        if self.places:
            x = self._emit("hlocall.take", [x, self.places], self.joined, axis=self.rows.axis)
        x = self.builder.reshape(x, self.parted)
        return self._ordered(self.builder.transpose(x, self.leading))

    def write(self, stack: Value, buffer: Value, result: Value) -> Op:
        x = self.builder.transpose(self._ordered(stack), np.argsort(self.leading).tolist())
        x = self.builder.reshape(x, self.joined)
        if self.places:
            x = self._emit("hlocall.put", [self._band_of(buffer), self.places, x], self.band, axis=self.rows.axis)
        # Written as one update, so that an enclosing loop can recognise it as its own row.
        update = Op("stablehlo.dynamic_update_slice", (buffer, x, *self.corner), (result,), {}, (), self.origin)
        return Op.unary("stablehlo.reshape", x, result, self.origin) if x.shape == result.shape else update

    def _band_of(self, buffer: Value) -> Value:
        if any(isinstance(x, Value) for x in self.rows.corner):
            return self._emit("dynamic_slice", [buffer, *self.corner], self.band, slice_sizes=tuple(self.band))
        ranges = [range(x.splat, x.splat + size) for x, size in zip(self.corner, self.band, strict=True)]
        return self.builder.slice(buffer, ranges)

    def _ordered(self, stack: Value) -> Value:
        return self._emit("stablehlo.reverse", [stack], stack.shape, dimensions=(0,)) if self.descends else stack

    def _emit(self, name: str, operands: Sequence[Value], shape: Sequence[int], **attributes: object) -> Value:
        return self.builder.emit(name, operands, self.type.with_shape(shape), **attributes)


@rule("hlocall.scan", attributes="length carries reverse segment", traits=Trait.CONTROL_FLOW)
def scan(op: Op, body: Region, *operands: Array) -> Sequence[Array]:
    """The operands are the carries and then the xs. So are the body's arguments, and likewise the results with ys."""
    count = op["carries"]

    def step(carries: list[Array], xs: list[Array]) -> tuple[list[Array], list[Array]]:
        results = body(*carries, *xs)
        return results[:count], results[count:]

    loop = functools.partial(_scan_in_segments, op["segment"]) if "segment" in op.attributes else lax.scan
    carries, ys = loop(step, list(operands[:count]), list(operands[count:]), op["length"], op["reverse"])
    return carries + ys


def _scan_in_segments(steps: int, step: Any, carries: list[Array], xs: list[Array], length: int, reverse: bool) -> Any:
    """`lax.scan`, whose gradient keeps the carries only every so many steps. Any steps left over come last."""
    if steps == 1:
        return lax.scan(jax.checkpoint(step, prevent_cse=False), carries, xs, length, reverse)
    count, rest = divmod(length, steps)
    whole, last = (
        (slice(rest, length), slice(rest)) if reverse else (slice(length - rest), slice(length - rest, length))
    )
    segment = jax.checkpoint(functools.partial(lax.scan, step, length=steps, reverse=reverse), prevent_cse=False)
    carries, ys = lax.scan(segment, carries, [x[whole].reshape(count, steps, *x.shape[1:]) for x in xs], count, reverse)
    ys = [y.reshape(count * steps, *y.shape[2:]) for y in ys]
    if not rest:
        return carries, ys
    carries, others = lax.scan(step, carries, [x[last] for x in xs], rest, reverse)
    return carries, [jnp.concatenate([b, a] if reverse else [a, b]) for a, b in zip(ys, others, strict=True)]


@rule("hlocall.take", attributes="axis", traits=Trait.LINEAR)
def take(op: Op, band: Array, places: Array) -> Array:
    return jnp.take(band, places, op["axis"], mode="clip")


@rule("hlocall.put", attributes="axis", traits=Trait.LINEAR)
def put(op: Op, band: Array, places: Array, rows: Array) -> Array:
    return jnp.asarray(band).at[(*[slice(None)] * op["axis"], places)].set(rows, unique_indices=True)
