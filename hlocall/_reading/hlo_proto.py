"""Reads from an `HloModuleProto` what XLA leaves out when it turns one into MLIR.

That is the window and the axes of a cuDNN convolution, and the whole layouts at a bitcast or a library call. They go
through the conversion as a frontend attribute.
"""

import json
import re
from typing import Any

from hlocall._errors import UnsupportedError
from hlocall._reading.protobuf import message_classes
from hlocall._reading.worker import DamageError, decoded

CARRIED = "hlocall.hlo"  # The frontend attribute, and then the op's own.

# The fields that are needed of XLA's hlo.proto and xla_data.proto, for which jaxlib has no Python classes.
_MESSAGES = message_classes(
    Wrapper="bytes content=1",
    Module="bytes entry_name=2, Computation[] computations=3, bytes spmd_output=12, bytes[] spmd_parameters=14",
    Computation="Instruction[] instructions=2",
    Instruction="bytes opcode=2, Shape shape=3, Window window=15, Axes axes=16, bytes target=28, int64 id=35, "
    "int64[] operand_ids=36, int64 feature_group_count=50, Precisions precisions=51, int64 batch_group_count=58, "
    "Attributes frontend_attributes=68",
    Shape="int64[] dimensions=3, Shape[] tuple_shapes=4, Layout layout=5",
    Layout="int64[] minor_to_major=1, Tile[] tiles=6",
    Tile="int64[] dimensions=1",
    Window="WindowAxis[] axes=1",
    WindowAxis="int64 window_strides=2, int64 low=3, int64 high=4, int64 rhs_dilation=5, int64 lhs_dilation=6, "
    "int64 window_reversal=7",
    Axes="int64 kernel_i=3, int64 kernel_o=4, int64[] kernel=6, int64 input_b=7, int64 input_f=8, int64 output_b=9, "
    "int64 output_f=10, int64[] input=11, int64[] output=12",
    Precisions="int64[] codes=1",
    Attributes="Attribute[] entries=1",
    Attribute="bytes key=1, bytes value=2",
)
_ACROSS_DEVICES = re.compile(rb"(ragged-)?all-|collective-|reduce-scatter|partition-id")


def prepared(data: bytes) -> bytes:
    """The module in this data, checked, and with the attribute `CARRIED` wherever that is needed."""
    # A dump wraps the module in an `HloProto`, and a snapshot wraps that again, each as its first field.
    # The first field of the module itself is its name, which does not start as a message does.
    while (inner := decoded(_MESSAGES["Wrapper"].FromString, data).content).startswith(b"\n"):
        data = inner
    module = decoded(_MESSAGES["Module"].FromString, data)
    _check_whole(module)
    for computation in module.computations:
        by_id = {instruction.id: instruction for instruction in computation.instructions}
        for instruction in computation.instructions:
            if instruction.opcode == b"bitcast" or instruction.target.startswith(b"__"):
                carried = json.dumps(_layouts(instruction, by_id) | _convolution(instruction))
                instruction.frontend_attributes.entries.add(key=CARRIED.encode(), value=carried.encode())
    return module.SerializeToString()


def _check_whole(module: Any) -> None:
    """Refuse what the SPMD partitioner has made one device's part of a program, if it depends on the others."""
    if module.entry_name.endswith(b"_spmd") or module.HasField("spmd_output") or module.spmd_parameters:
        opcodes = (x.opcode for computation in module.computations for x in computation.instructions)
        if found := next(filter(_ACROSS_DEVICES.match, opcodes), None):
            raise UnsupportedError(
                f"This HLO is one device's part of a program, and its {found.decode(errors='replace')} depends on "
                "the others. Load the module from before it was compiled, which is the whole program."
            )


def _layouts(instruction: Any, by_id: dict[int, Any]) -> dict[str, Any]:
    # Newer XLA puts the computation's number in the high half of an instruction's, but not of an operand's.
    high = instruction.id >> 32 << 32
    operands = [by_id.get(i, by_id.get(high | i)) for i in instruction.operand_ids]
    if any(operand is None for operand in operands):
        raise DamageError("an instruction has an operand that is not in its computation.")
    orders, tiles = zip(*map(_layout, (*operands, instruction)), strict=True)
    return {"operands": orders[:-1], "result": orders[-1], "tiles": tiles}


def _layout(instruction: Any) -> tuple[list[int], list[list[int]]]:
    """The axes of its first result from minor to major, and the shapes of the tiles in which that is stored."""
    shape = instruction.shape
    while shape.tuple_shapes:
        shape = shape.tuple_shapes[0]
    order = list(shape.layout.minor_to_major) or list(range(len(shape.dimensions)))[::-1]
    return order, [list(tile.dimensions) for tile in shape.layout.tiles]


def _convolution(instruction: Any) -> dict[str, Any]:
    """As the attributes of `stablehlo.convolution`."""
    if not instruction.HasField("axes"):
        return {}
    sides, window = [], instruction.window.axes
    for side, letters in ("input", "bf"), ("kernel", "io"), ("output", "bf"):
        labels = {axis: str(i) for i, axis in enumerate(getattr(instruction.axes, side))}
        labels |= {getattr(instruction.axes, f"{side}_{letter}"): letter for letter in letters}
        sides.append(", ".join(labels[axis] for axis in sorted(labels)))
    names = "window_strides", "rhs_dilation", "lhs_dilation", "window_reversal"
    attributes = {name: [getattr(axis, name) for axis in window] for name in names} | {
        "padding": [(axis.low, axis.high) for axis in window],
        "dimension_numbers": "[{}]x[{}]->[{}]".format(*sides),
        "feature_group_count": instruction.feature_group_count or 1,
        "batch_group_count": instruction.batch_group_count or 1,
        "precision_config": [{0: "DEFAULT", 1: "HIGH"}.get(code, "HIGHEST") for code in instruction.precisions.codes],
    }
    return {"convolution": attributes}
