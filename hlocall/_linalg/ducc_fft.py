"""Expands DUCC's kernel, which JAX called for every Fourier transform on a CPU until 2024, to `stablehlo.fft`.

The kernel's first operand is a FlatBuffers table that describes the transform. The dynamic form takes the sizes, the
strides and the scale as further operands.
"""

import math
import re
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from flatbuffers import number_types
from flatbuffers.table import Table

from hlocall._errors import ReadError, UnsupportedError
from hlocall._ir import Builder, Op, Value
from hlocall._ops import expansion
from hlocall._shapes.inference import add_as, constant_value

# A table's fields in order, each with its type, in brackets if it is a list.
_TABLES = {
    "@ducc_fft": "dtype:Int8 type:Int8 shape:[Uint64] strides_in:[Uint64] strides_out:[Uint64] axes:[Uint32] "
    "forward:Bool scale:Float64",
    "@dynamic_ducc_fft": "rank:Uint32 dtype:Int8 type:Int8 axes:[Uint32] forward:Bool",
}
_FURTHER_OPERANDS = "shape", "strides_in", "strides_out", "scale"
# By the kinds of the operand and the result, and whether it goes forward.
_TYPES = {("c", "c", True): "FFT", ("c", "c", False): "IFFT", ("f", "c", True): "RFFT", ("c", "f", False): "IRFFT"}


def _table(data: bytes, fields: str) -> dict[str, Any]:
    """A field that is left out is 0, or an empty list."""
    table = Table(data, Table(data, 0).Indirect(0))
    found: dict[str, Any] = {}
    for i, (name, is_list, type) in enumerate(re.findall(r"(\w+):(\[?)(\w+)", fields)):
        flags, slot = getattr(number_types, f"{type}Flags"), 4 + 2 * i
        if is_list:
            found[name] = table.GetVectorAsNumpy(flags, offset).tolist() if (offset := table.Offset(slot)) else []
        else:
            found[name] = table.GetSlot(slot, 0, flags)
    return found


def _settings(builder: Builder, op: Op) -> dict[str, Any]:
    known = [constant_value(builder, x) for x in (*op.operands[:1], *op.operands[2:])]
    arrays = [x for x in known if x is not None]
    if len(arrays) < len(known):
        raise UnsupportedError(f"{op.origin} is not supported: its transform depends on data.")
    try:
        table = _table(arrays[0].tobytes(), _TABLES[op.name])
    except (struct.error, TypeError, ValueError):  # An offset points outside the data.
        raise ReadError(f"The first operand of {op.origin} does not describe a transform.") from None
    return table | {name: x.ravel().tolist() for name, x in zip(_FURTHER_OPERANDS, arrays[1:], strict=False)}


def _strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


@expansion(*_TABLES, attributes="operand_layouts:integer_list_list result_layouts:integer_list_list")
def ducc_fft(builder: Builder, op: Op, *operands: Value) -> Sequence[Value]:
    if len(operands) != (2 if op.name == "@ducc_fft" else 2 + len(_FURTHER_OPERANDS)) or len(op.results) != 1:
        raise ReadError(f"{op.origin} does not have the kernel's operands and result.")
    x, settings = operands[1], _settings(builder, op)
    fft_type = _TYPES.get((x.type.kind, op.type.kind, bool(settings["forward"])))
    shape = op.type.shape if fft_type == "IRFFT" else x.shape
    axes = list(range(len(shape)))
    lengths = shape[len(shape) - len(settings["axes"]) :]
    expected = {
        "axes": axes[-len(lengths) :],
        "shape": list(shape),
        "strides_in": _strides(x.shape),
        "strides_out": _strides(op.type.shape),
    }
    layouts = *op.get("operand_layouts", ())[1:2], *op.get("result_layouts", ())
    scales = np.ravel(settings["scale"]) * (1 if settings["forward"] else math.prod(lengths))
    if (
        fft_type is None
        or not lengths
        or any(settings[name] != value for name, value in expected.items())
        or any(list(layout) != axes[::-1] for layout in layouts)
        or scales.round(12).tolist() != [1]
    ):
        raise UnsupportedError(
            f"{op.origin} is not supported: it is not a transform of the last axes of a row-major array, scaled as "
            "StableHLO's is. Give it a JAX function through `lowerings=`."
        )
    return add_as(builder, op, "stablehlo.fft", [x], fft_type=fft_type, fft_length=lengths)
