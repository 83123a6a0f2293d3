"""Reads how an op for a mesh spreads its work, into tables by device. Shardy's and GSPMD's forms give the same ones.

A *tiling* is a dict. An array is cut into `counts[axis]` parts along each axis, and device `d` holds the block
`blocks[d]`, in row-major order. Devices with the same `teams[d]` hold one array between them. There are several teams
inside another `shard_map`. A table with one entry stands for all devices, and `teams` is None if each is on its own.
"""

import functools
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxlib.mlir import ir

from hlocall import _limits
from hlocall._errors import ReadError, UnsupportedError
from hlocall._ir.nodes import as_tuples
from hlocall._reading.lexing import STRING, SYMBOL, closing, split, unquote

Tiling = dict[str, Any]

_AXIS = re.compile(rf"({STRING})(?:\s*=\s*|, size = )(\d+)")
_DEVICE_IDS = re.compile(r"device_ids\s*=\s*(?:dense<)?\[([\d, ]*)\]")
_AXIS_NAME = re.compile(rf"({STRING})(:\()?")
_TILES = re.compile(
    r"\{devices=\[(?P<counts>[\d,]+)\](?:<=\[(?P<shape>[\d,]+)\](?:T\((?P<order>[\d,]+)\))?|(?P<ids>[\d,]+))"
    r"(?: (?P<replicated>last_tile_dim_replicate)| last_tile_dims=\{(?P<last>[\w, ]+)\})?\}"
)
_HLO_TARGETS = {"xla.sdy.GlobalToLocalShape": "in", "xla.sdy.LocalToGlobalShape": "out"}


class _Mesh(NamedTuple):
    names: list[str]
    devices: np.ndarray  # With an axis for each name.


def mesh_attributes(op: Any) -> dict[str, Any]:
    """The attributes to add to those of an op, or to put in their place."""
    name, attributes = op.name, op.attributes
    if name == "sdy.manual_computation":
        printed = {side: str(attributes[f"{side}_shardings"]) for side in ("in", "out")}
        return {f"{side}_shardings": _shardy(op, x, str(attributes["manual_axes"])) for side, x in printed.items()}
    if name.endswith("hlo.custom_call"):
        tilings = _of_custom_call(op, attributes["call_target_name"].value)
        return {} if tilings is None else {"tilings": tilings}
    if not name.startswith(("stablehlo.", "mhlo.")):
        return {}
    if not (name.endswith("_id") or "replica_groups" in attributes or "source_target_pairs" in attributes):
        return {}
    count = _attribute(_module(op), "mhlo.num_replicas")
    found: dict[str, Any] = {"replicas": count.value} if isinstance(count, ir.IntegerAttr) else {}
    if "replica_groups" in attributes and (printed_groups := str(attributes["replica_groups"])).startswith("#"):
        found["replica_groups"] = _groups_along_axes(op, printed_groups)
    return found


def _attribute(op: Any, key: str) -> Any:
    return op.attributes[key] if key in op.attributes else None  # noqa: SIM401


def _module(op: Any) -> Any:
    while op.name != "builtin.module":
        op = op.parent
    return op


def _integers(text: str) -> list[int]:
    return [int(word) for word in re.findall(r"\d+", text)]


def _devices(shape: Sequence[int], ids: Sequence[int] = ()) -> np.ndarray:
    _limits.check_devices(count := math.prod(shape))
    if ids and sorted(ids) != list(range(count)):
        raise ReadError(f"its sharding does not name each of {count} devices once.")
    return np.reshape(ids or np.arange(count), shape)


def _mesh(op: Any, text: str) -> _Mesh:
    """From the mesh itself, or from its name in the module."""
    if re.fullmatch(SYMBOL, text):
        text = _named_mesh(_module(op), unquote(text[1:]))
    axes, ids = _AXIS.findall(text), _DEVICE_IDS.search(text)
    devices = _devices([int(size) for _, size in axes], _integers(ids[1]) if ids else ())
    return _Mesh([unquote(name) for name, _ in axes], devices)


def _named_mesh(module: Any, name: str) -> str:
    for op in module.regions[0].blocks[0].operations:
        if op.operation.name == "sdy.mesh" and op.attributes["sym_name"].value == name:
            return str(op.attributes["mesh"])
    meshes = _frontend_attribute(module, "xla.sdy.meshes") or "{}"
    for entry in split(meshes[1:-1]):
        key, _, mesh = entry.partition("=")
        if unquote(key.strip()) == name:
            return mesh
    raise ReadError(f"the mesh @{name} is not in the module.")


def _frontend_attribute(op: Any, key: str) -> str | None:
    table = _attribute(op, "mhlo.frontend_attributes")
    return getattr(table[key], "value", None) if isinstance(table, ir.DictAttr) and key in table else None


def _axis_names(text: str) -> list[str]:
    return [unquote(name) for name, _ in _AXIS_NAME.findall(text)]


def _groups_along_axes(op: Any, text: str) -> Any:
    """`#stablehlo.replica_group_mesh_axes<mesh = @mesh, axes = [...]>`: a group differs only along those axes."""
    fields = {key.strip(): x.strip() for key, _, x in (f.partition("=") for f in split(text.partition("<")[2][:-1]))}
    if fields.keys() != {"mesh", "axes"} or "sub_axis" in fields["axes"]:
        raise UnsupportedError("its replica groups are neither a table nor whole axes of a mesh.")
    mesh = _mesh(op, fields["mesh"])
    axes = [mesh.names.index(name) for name in _axis_names(fields["axes"])]
    groups = np.moveaxis(mesh.devices, axes, range(-len(axes), 0))
    return as_tuples(groups.reshape(-1, math.prod(mesh.devices.shape[axis] for axis in axes)).tolist())


def _tiling(devices: np.ndarray, cuts: Sequence[Sequence[int]], apart: Sequence[int]) -> Tiling:
    """`cuts` has the axes of `devices` that cut each axis of the array, and `apart` those that tell teams apart."""
    places = np.indices(devices.shape).reshape(devices.ndim, devices.size)[:, np.argsort(devices.ravel())]

    def numbered(axes: Sequence[int]) -> tuple[int, ...]:
        start = np.zeros(devices.size, int)
        return tuple(functools.reduce(lambda n, axis: n * devices.shape[axis] + places[axis], axes, start).tolist())

    counts = tuple(math.prod(devices.shape[axis] for axis in axes) for axes in cuts)
    return {"counts": counts, "blocks": numbered([axis for axes in cuts for axis in axes]), "teams": numbered(apart)}


def _shardy(op: Any, shardings: str, manual_axes: str) -> tuple[Tiling, ...]:
    """`#sdy.sharding_per_value<[<@mesh, [{"a", "b"}, {?}]>, ...]>`. Only the manual axes cut an array."""
    manual, tilings, start = _axis_names(manual_axes), [], shardings.index("[")
    for sharding in split(shardings[start + 1 : closing(shardings, start) - 1]):
        printed_mesh, dimensions, *rest = split(sharding[1:-1])
        is_partial = any(part and unquote(name) in manual for name, part in _AXIS_NAME.findall(dimensions))
        if is_partial or not all(entry.startswith("replicated") for entry in rest):
            raise UnsupportedError(f"the sharding {sharding[:200]} has unreduced axes, or parts of manual ones.")
        mesh = _mesh(op, printed_mesh)
        cuts = [[mesh.names.index(x) for x in _axis_names(d) if x in manual] for d in split(dimensions[1:-1])]
        tilings.append(_tiling(mesh.devices, cuts, [i for i, name in enumerate(mesh.names) if name not in manual]))
    return tuple(tilings)


def _gspmd(op: Any) -> Tiling:
    """An op's `mhlo.sharding`, such as `{devices=[2,1,2]<=[2,2]T(1,0) last_tile_dims={manual}}`."""
    attribute = _attribute(op, "mhlo.sharding")
    if not isinstance(attribute, ir.StringAttr):
        raise UnsupportedError("no `mhlo.sharding` says how the whole array is cut.")
    text = re.sub(r" metadata=\{.*\}(?=\})", "", attribute.value)
    if text in ("{replicated}", "{manual}"):
        return {"counts": (), "blocks": (0,), "teams": None if text == "{manual}" else (0,)}
    match = _TILES.fullmatch(text)
    last = ["replicated"] if match and match["replicated"] else re.findall(r"\w+", (match and match["last"]) or "")
    if match is None or not set(last) <= {"manual", "replicated"}:
        raise UnsupportedError(f"the sharding {text[:200]} does not cut an array into blocks.")
    counts, order = _integers(match["counts"]), _integers(match["order"]) if match["order"] else None
    if match["ids"]:
        devices = _devices(counts, _integers(match["ids"]))
    else:
        devices = _devices(_integers(match["shape"])).transpose(order).reshape(counts)
    rank = len(counts) - len(last)
    return _tiling(devices, [[axis] for axis in range(rank)], [rank + i for i, x in enumerate(last) if x == "manual"])


def _of_custom_call(op: Any, target: str) -> tuple[Tiling, ...] | None:
    if target == "SPMDShardToFullShape":
        return (_gspmd(op),)
    if target == "SPMDFullToShardShape":  # The sharding is that of the op which gives its operand.
        if len(op.operands) != 1 or isinstance(op.operands[0].owner, ir.Block):
            raise UnsupportedError("its operand does not come from a @Sharding, which would say how it is cut.")
        return (_gspmd(op.operands[0].owner),)
    if target in _HLO_TARGETS:  # This is how Shardy's form passes through HLO.
        shardings = _frontend_attribute(op, f"xla.sdy.{_HLO_TARGETS[target]}_shardings")
        axes = _frontend_attribute(op, "xla.sdy.manual_axes")
        if shardings is None or axes is None:
            raise UnsupportedError("it does not say how its arrays are cut.")
        return _shardy(op, shardings, axes)
    return None
