"""Runs a program for many devices on one: each device is a row of a `jax.vmap`, and a collective reads the other rows.

Linking gives each op here the number of `devices`, and its `groups` as lists of their numbers. A value that is the same
on every device is not batched, so work outside a `shard_map` is done once.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hlocall._ir import Op
from hlocall._jax import compat
from hlocall._ops.elementwise import convert, select
from hlocall._ops.evaluator import Region
from hlocall._ops.failures import MalformedOpError
from hlocall._ops.monoids import monoid_of
from hlocall._ops.registry import rule

_AXIS = "hlocall.devices"
_COMMON = "channel_handle devices groups replicas"
_TILED = "backend_config devices tilings"
_GROUPED = f"{_COMMON} replica_groups use_global_device_ids"


@rule("hlocall.on_devices", attributes="devices are_rows")
def on_devices(op: Op, program: Region, *operands: Array) -> Sequence[Array]:
    """If `are_rows`, the operands and results have a row for each device. Else they are the same on all."""
    run = jax.vmap(program.__call__, 0 if op["are_rows"] else None, axis_name=_AXIS, axis_size=op["devices"])
    return run(*operands) if op["are_rows"] else [x[0] for x in run(*operands)]


def _axis(op: Op) -> contextlib.AbstractContextManager[Any]:
    """JAX may trace the derivative of a loop after the `vmap` has ended, and batches it by the axis's name then."""
    return compat.with_named_axis(_AXIS, op["devices"])


def _all(op: Op, x: Array) -> Array:
    """The value on every device, as rows."""
    with _axis(op):
        return lax.all_gather(x, _AXIS) if op["devices"] > 1 else lax.expand_dims(x, [0])


def _own(op: Op, table: Any) -> Any:
    """This device's entry of a table of integers."""
    table = np.asarray(table, np.int32)
    if (table == table[0]).all():
        return table[0]
    with _axis(op):
        return _row(table, lax.axis_index(_AXIS))


def _row(rows: Any, index: Any) -> Array:
    return lax.dynamic_index_in_dim(rows, index, keepdims=False)


def _rows(rows: Array, table: Any) -> Array:
    table = np.asarray(table, np.int32)
    if np.array_equal(table.ravel(), np.arange(len(rows))):
        return rows.reshape(*table.shape, *rows.shape[1:])
    return jnp.asarray(rows).at[table].get(mode="promise_in_bounds")


def _in_groups(op: Op, x: Array, combine: Callable[[Array], Array]) -> tuple[Array, Any]:
    """What `combine` makes of the rows of this device's group, and this device's place there.

    It is worked out once for each group. Only an `all_reduce` may have groups of different sizes.
    """
    groups, rows = sorted(op["groups"], key=len), _all(op, x)
    tables = [[group for group in groups if len(group) == size] for size in sorted(set(map(len, groups)))]
    combined = jnp.concatenate([jax.vmap(combine)(_rows(rows, table)) for table in tables])
    which, place = np.zeros((2, op["devices"]), np.int32)
    for i, group in enumerate(groups):
        which[list(group)], place[list(group)] = i, range(len(group))
    return _row(combined, _own(op, which)), _own(op, place)


def _reduced(body: Region | None, rows: Array) -> Array:
    """With no initial value, and in the body's type, which may be wider. No body stands for a sum."""
    if body is None:
        return jnp.sum(rows, 0, rows.dtype)
    rows = convert(rows, body.block.args[0].type.dtype)
    if monoid := monoid_of(body.block):
        return monoid.reduce(rows, (0,))
    return lax.scan(lambda total, row: (body.mapped(total, row)[0], None), rows[0], rows[1:])[0]


def _cut(x: Array, axis: int, count: int) -> Array:
    if x.shape[axis] % count:
        raise MalformedOpError(f"its axis {axis} cannot be cut into {count} parts.")
    return jnp.moveaxis(x.reshape(*x.shape[:axis], count, x.shape[axis] // count, *x.shape[axis + 1 :]), axis, 0)


def _joined(rows: Array, axis: int) -> Array:
    shape = rows.shape[1:]
    return jnp.moveaxis(rows, 0, axis).reshape(*shape[:axis], len(rows) * shape[axis], *shape[axis + 1 :])


def _zeros(op: Op, x: Array) -> Array:
    """What a device gets that receives nothing. For quantized codes, `zero_point` is the code that stands for 0."""
    return jnp.full_like(x, op.get("zero_point", 0))


def _or_zeros(op: Op, x: Array, receivers: Sequence[int]) -> Array:
    is_receiver = np.isin(np.arange(op["devices"]), receivers)
    return x if is_receiver.all() else select(jnp.asarray(_own(op, is_receiver) != 0), x, _zeros(op, x))


def _with_roots(op: Op, operands: Sequence[Array]) -> list[tuple[Array, Any]]:
    """Each operand with the place in its group of the device that sends or receives it."""
    if not op.get("has_dynamic_root"):
        return [(x, np.int32(0)) for x in operands]
    return [(x, operands[-1][i]) for i, x in enumerate(operands[:-1])]


@rule("stablehlo.replica_id", "stablehlo.partition_id", attributes="devices ids replicas")
def device_id(op: Op) -> Array:
    return convert(jnp.asarray(_own(op, op["ids"])), np.dtype(np.uint32))


@rule("stablehlo.all_gather", attributes=f"{_GROUPED} all_gather_dim")
def all_gather(op: Op, *operands: Array) -> Sequence[Array]:
    return [_in_groups(op, x, functools.partial(_joined, axis=op["all_gather_dim"]))[0] for x in operands]


@rule("stablehlo.all_reduce", attributes=_GROUPED)
def all_reduce(op: Op, body: Region, *operands: Array) -> Sequence[Array]:
    totals = [_in_groups(op, x, functools.partial(_reduced, body))[0] for x in operands]
    return [convert(total, result.type.dtype) for total, result in zip(totals, op.results, strict=True)]


@rule("stablehlo.cross-replica-sum", attributes=_GROUPED)
def cross_replica_sum(op: Op, operand: Array) -> Array:
    return _in_groups(op, operand, functools.partial(_reduced, None))[0]


@rule("stablehlo.reduce_scatter", attributes=f"{_GROUPED} scatter_dimension")
def reduce_scatter(op: Op, body: Region, operand: Array) -> Array:
    total, place = _in_groups(op, operand, functools.partial(_reduced, body))
    return convert(_row(_cut(total, op["scatter_dimension"], len(op["groups"][0])), place), op.type.dtype)


@rule("stablehlo.all_to_all", attributes=f"{_GROUPED} concat_dimension split_count split_dimension")
def all_to_all(op: Op, *operands: Array) -> Sequence[Array]:
    count = len(op["groups"][0])
    if op.get("split_count", len(operands)) != count:
        raise MalformedOpError(f"it does not make a part for each of the {count} devices of a group.")

    def received(parts: Array) -> Array:
        return _row(*_in_groups(op, parts, lambda rows: jnp.swapaxes(rows, 0, 1)))

    if "split_count" not in op.attributes:  # In XLA's other form the operands are the parts.
        return list(received(jnp.stack(operands)))
    return [_joined(received(_cut(x, op["split_dimension"], count)), op["concat_dimension"]) for x in operands]


@rule("stablehlo.collective_permute", attributes=f"{_COMMON} source_target_pairs zero_point")
def collective_permute(op: Op, operand: Array) -> Array:
    """Its groups are pairs of a source and a target."""
    sources = {target: source for source, target in op["groups"]}
    received = _row(_all(op, operand), _own(op, [sources.get(device, 0) for device in range(op["devices"])]))
    return _or_zeros(op, received, list(sources))


@rule("stablehlo.collective_broadcast", attributes=f"{_GROUPED} has_dynamic_root zero_point")
def collective_broadcast(op: Op, *operands: Array) -> Sequence[Array]:
    members = [device for group in op["groups"] for device in group]
    sent = [_row(_in_groups(op, x, lambda rows: rows)[0], root) for x, root in _with_roots(op, operands)]
    return [_or_zeros(op, x, members) for x in sent]


@rule("stablehlo.collective_reduce", attributes=f"{_GROUPED} has_dynamic_root zero_point")
def collective_reduce(op: Op, body: Region, *operands: Array) -> Sequence[Array]:
    """Only the root gets the total."""
    results = []
    for (x, root), result in zip(_with_roots(op, operands), op.results, strict=True):
        total, place = _in_groups(op, x, functools.partial(_reduced, body))
        results.append(convert(select(jnp.equal(place, root), total, _zeros(op, total)), result.type.dtype))
    return results


def _counts(tiling: dict[str, Any], x: Array) -> tuple[int, ...]:
    counts = tiling["counts"] or (1,) * x.ndim
    if len(counts) != x.ndim:
        raise MalformedOpError(f"its sharding is for {len(counts)} axes.")
    return counts


@rule("hlocall.to_blocks", "@SPMDFullToShardShape", "@xla.sdy.GlobalToLocalShape", attributes=_TILED)
def to_blocks(op: Op, *operands: Array) -> Sequence[Array]:
    """This device's block of each array."""
    results = []
    for x, tiling in zip(operands, op["tilings"], strict=True):
        counts = _counts(tiling, x)
        if any(size % count for size, count in zip(x.shape, counts, strict=True)):
            raise NotImplementedError(f"it cuts an array of the shape {x.shape} into {counts} unequal parts.")
        shape = [size // count for size, count in zip(x.shape, counts, strict=True)]
        parts = jnp.reshape(x, [n for pair in zip(counts, shape, strict=True) for n in pair])
        blocks = parts.transpose(*range(0, parts.ndim, 2), *range(1, parts.ndim, 2)).reshape(math.prod(counts), *shape)
        results.append(_row(blocks, _own(op, tiling["blocks"])))
    return results


@rule("hlocall.from_blocks", "@SPMDShardToFullShape", "@xla.sdy.LocalToGlobalShape", attributes=_TILED)
def from_blocks(op: Op, *operands: Array) -> Sequence[Array]:
    """The arrays of which this device's team holds the blocks. A block that several hold is the first one's."""
    results, devices = [], op["devices"]
    for x, tiling in zip(operands, op["tilings"], strict=True):
        counts = _counts(tiling, x)
        teams = np.broadcast_to(range(devices) if tiling["teams"] is None else tiling["teams"], devices)
        holders = np.full((teams.max() + 1, math.prod(counts)), devices)
        np.minimum.at(holders, (teams, np.broadcast_to(tiling["blocks"], devices)), np.arange(devices))
        blocks = _row(_rows(_all(op, x), holders), _own(op, teams)).reshape((*counts, *x.shape))
        parts = blocks.transpose([axis + side for axis in range(x.ndim) for side in (0, x.ndim)])
        results.append(parts.reshape([count * size for count, size in zip(counts, x.shape, strict=True)]))
    return results


@rule("sdy.manual_computation", attributes="in_shardings manual_axes out_shardings")
def manual_computation(op: Op, *args: Any) -> Sequence[Array]:
    """This only marks it as supported, so that its region is linked."""
    raise AssertionError("linking puts the region in line")
