"""Turn a program for many devices into one for a single device, which plays them all.

    y = sdy.manual_computation(x) { block: return all_reduce(block, replica_groups=[[0, 1]]) }
    ->  y = hlocall.on_devices(x) { block = hlocall.to_blocks(x); return hlocall.from_blocks(all_reduce(block)) }

Devices are numbered `replica * partitions + partition`. A module with no `shard_map` is one device's program, so if its
devices communicate, its parameters and results gain a leading axis with a row for each.
"""

from typing import Any

import numpy as np

from hlocall import _limits
from hlocall._errors import ReadError, UnsupportedError
from hlocall._ir import Block, Builder, Op, Origin, Type, Value, inline, rewrite_everywhere
from hlocall._ops import RULES

_MANUAL = "sdy.manual_computation"
_IDS = ("stablehlo.replica_id", "stablehlo.partition_id")
_AMONG_SOME = ("stablehlo.collective_broadcast", "stablehlo.collective_permute")
# Given a channel, these work among the partitions of each replica. The others then span all partitions.
_WITHIN_REPLICAS = ("stablehlo.all_to_all", *_AMONG_SOME)


def for_one_device(entry: Block, devices: int) -> Block:
    """`devices` is how many the module says that it has."""
    names = [name for name, rule in RULES.items() if "devices" in rule.attributes]
    if not any(op.name == _MANUAL or op.name in names for op in entry.walk()):
        return entry
    entry = rewrite_everywhere(entry, _open, _MANUAL)
    ops = [op for op in entry.walk() if op.name in names]
    replicas, partitions = _grid(ops, devices)
    _limits.check_devices(count := replicas * partitions)

    def with_tables(builder: Builder, op: Op) -> Op:
        tables: dict[str, Any] = {"devices": count}
        if op.name in _IDS:
            tables["ids"] = tuple(divmod(device, partitions)[_IDS.index(op.name)] for device in range(count))
        elif "tilings" not in op.attributes:
            tables["groups"] = _groups(op, replicas, partitions)
        return op.with_attributes(**tables)

    program = rewrite_everywhere(entry, with_tables, *names)
    return program if count == 1 else _on_devices(program, count, not any("tilings" in op.attributes for op in ops))


def _open(builder: Builder, op: Op) -> list[Op]:
    """Shardy's region, as GSPMD has it: in line, between the ops that cut arrays and put them together."""
    (body,) = op.regions
    blocks = tuple(Value(arg.type) for arg in body.args)
    # Another attribute may change the result, so it stays, to be refused.
    others = {key: x for key, x in op.attributes.items() if key not in ("in_shardings", "out_shardings", "manual_axes")}
    builder.append(Op("hlocall.to_blocks", op.operands, blocks, {"tilings": op["in_shardings"]}, (), op.origin))
    results, attributes = inline(builder, body, blocks), {**others, "tilings": op["out_shardings"]}
    return [Op("hlocall.from_blocks", results, op.results, attributes, (), op.origin)]


def _has_channel(op: Op) -> bool:
    return op.get("channel_handle", {}).get("handle", 0) > 0


def _listed(op: Op) -> list[list[int]]:
    """A short group is padded with -1."""
    table = np.asarray(op.get("replica_groups", op.get("source_target_pairs", ())), np.int64)
    if table.size and table.ndim != 2:
        raise ReadError(f"The groups of {op.origin} are not a table.")
    return [group for row in table.tolist() if (group := [i for i in row if i != -1])] if table.size else []


def _grid(ops: list[Op], devices: int) -> tuple[int, int]:
    """How many replicas and partitions have to be played."""
    replicas = max(1, *(op.get("replicas", 1) for op in ops))
    partitions = max(1, devices // replicas)
    if not any("tilings" in op.attributes for op in ops):
        if any(op.name == _IDS[1] or _has_channel(op) for op in ops):
            return replicas, partitions
        # HLO need not say how many replicas it has, but a collective that involves them all lists them all.
        whole = [op for op in ops if "replicas" not in op.attributes and op.name not in _AMONG_SOME]
        # Partitions that never meet are those of a program that XLA has yet to partition, which is one for them all.
        return max([replicas, *(sum(map(len, _listed(op))) for op in whole)]), 1
    sizes = {len(tiling["blocks"]) for op in ops for tiling in op.get("tilings", ())} - {1}
    if devices == 1:  # HLO need not say.
        partitions = max(sizes or [i + 1 for op in ops for group in _listed(op) for i in group], default=1)
    if sizes - {replicas * partitions} or min(replicas, partitions) > 1:
        raise UnsupportedError(
            f"The module has {replicas} replica(s) of {partitions} partition(s), and meshes of {sorted(sizes)}. "
            "A mesh must be either all of its partitions or all of its replicas."
        )
    return replicas, partitions


def _groups(op: Op, replicas: int, partitions: int) -> tuple[tuple[int, ...], ...]:
    """The specification's process groups."""
    grid = np.arange(replicas * partitions).reshape(replicas, partitions)
    # A listed number picks a row. Each column then makes a group, unless the columns are joined into one.
    if op.get("use_global_device_ids"):
        rows, is_joined = grid.reshape(-1, 1), False
    elif _has_channel(op) and op.name in _WITHIN_REPLICAS:
        rows, is_joined = grid.T, False
    else:
        rows, is_joined = grid, _has_channel(op)
    is_pairs = op.name == "stablehlo.collective_permute"
    listed = _listed(op) or [list(range(len(rows)))] * (not is_pairs)
    members = sorted(i for group in listed for i in group)
    if members and not 0 <= members[0] <= members[-1] < len(rows):
        raise UnsupportedError(
            f"{op.origin} names the devices {members[0]} to {members[-1]}, where the module has {len(rows)}. "
            "Its attributes mhlo.num_replicas and mhlo.num_partitions say how many there are."
        )
    is_partial = len(members) < len(rows) and op.name != "stablehlo.collective_broadcast"
    is_uneven = len(set(map(len, listed))) > 1 and op.name != "stablehlo.all_reduce"
    if not is_pairs and (is_partial or is_uneven or len(set(members)) < len(members)):
        raise ReadError(f"The groups of {op.origin} do not share out the module's {len(rows)} devices evenly.")
    columns = [rows[group].T.reshape(1, -1) if is_joined else rows[group].T for group in listed]
    return tuple(tuple(column) for table in columns for column in table.tolist())


def _on_devices(program: Block, count: int, are_rows: bool) -> Block:
    def outside(x: Value) -> Value:
        return Value(Type((count, *x.shape), x.type.dtype) if are_rows else x.type)

    args, results = tuple(map(outside, program.args)), tuple(map(outside, program.results))
    origin, attributes = Origin("the mesh", program.name, None), {"devices": count, "are_rows": are_rows}
    op = Op("hlocall.on_devices", args, results, attributes, (program.replace(name=""),), origin)
    return Block(args, (op,), results, program.name)
