"""Runs jaxlib's parsers on MLIR and HLO, as text or binary. They abort on some input, so this runs in the worker."""

import functools
import re
from collections.abc import Callable, Iterable

import numpy as np
from jaxlib.mlir import ir

from hlocall import _limits
from hlocall._errors import LimitError, ReadError
from hlocall._ir import ParsedModule
from hlocall._jax import jaxlib_compat
from hlocall._reading.blobs import Blobs
from hlocall._reading.dense import ELIDED
from hlocall._reading.from_mlir import from_mlir
from hlocall._reading.generic_form import to_generic_form, without_comments_and_locations
from hlocall._reading.hlo_proto import prepared
from hlocall._reading.lexing import ANY_STRING, line_at
from hlocall._reading.older_syntax import in_current_syntax
from hlocall._reading.worker import DamageError, decoded

_ELIDED_HLO = re.compile(rf"{ANY_STRING}|//[^\n]*|(?<![\w.])(\.\.\.)")
_UNSPECIFIED_API = re.compile(rf"({ANY_STRING})|,[ \t]*+api_version=API_VERSION_UNSPECIFIED\b")
_HLO_HEADER = re.compile(r"^[ \t]*+HloModule\s[^\n]*+(?:(?:(?<=,)\n|\n[ \t]*+,)[^\n]*+)*+", re.MULTILINE)
_COUNT_ATTRIBUTES = {"replica_count": "mhlo.num_replicas", "num_partitions": "mhlo.num_partitions"}
_DEVICE_COUNT = re.compile(rf"{ANY_STRING}|,\s*+({'|'.join(_COUNT_ATTRIBUTES)})\s*+=\s*+(\d{{1,18}})")
_POSITION = re.compile(r'"-":(\d+):\d+')
_NO_BRACKET = re.compile(rf"{ANY_STRING}|->")
_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[({<")], _STEPS[list(b"])}>")] = 1, -1


def read_bytecode(box: list[bytes]) -> ParsedModule:
    """The data is taken out of `box`, so that it is freed before the constants in it are copied."""
    with jaxlib_compat.new_context() as context:
        if b"StableHLO_v" in box[0][:32]:
            return from_mlir(decoded(jaxlib_compat.deserialize_portable_artifact, box.pop(), context=context), None)
        return from_mlir(decoded(ir.Module.parse, box.pop()), None)


def read_hlo_proto(box: list[bytes], counts: Iterable[tuple[str, int]] = ()) -> ParsedModule:
    """`counts` are attributes for the module, which say how many devices it has."""
    box = [decoded(jaxlib_compat.hlo_to_stablehlo, prepared(box.pop()))]
    with jaxlib_compat.new_context():
        module = decoded(ir.Module.parse, box.pop())
        for name, count in counts:
            module.operation.attributes[name] = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), count)
        return from_mlir(module, None)


def read_hlo_text(text: str) -> ParsedModule:
    # XLA accepts an elided constant, and fills it with arbitrary numbers.
    if elided := next((match for match in _ELIDED_HLO.finditer(text) if match[1]), None):
        raise ReadError(f"line {line_at(text, elided.start())}: {ELIDED}.")
    # XLA prints this for a custom call whose producer set no version, but does not parse it.
    text = _UNSPECIFIED_API.sub(lambda match: match[1] or "", text) if "API_VERSION_UNSPECIFIED" in text else text
    return read_hlo_proto([decoded(jaxlib_compat.hlo_text_to_proto, text)], _device_counts(text))


def _device_counts(text: str) -> list[tuple[str, int]]:
    """Those in the header of HLO text. An `HloModuleProto` has no place for them."""
    header = _HLO_HEADER.search(text)
    found = _DEVICE_COUNT.findall(header[0]) if header else ()
    return [(_COUNT_ATTRIBUTES[name], int(count)) for name, count in found if name]


def read_text(text: str, blobs: Blobs) -> ParsedModule:
    plain = without_comments_and_locations(text)
    _check_depth(plain)
    with jaxlib_compat.new_context() as context:
        try:
            module = _parse(plain, functools.cache(context.is_registered_operation))
        except ir.MLIRError as error:
            raise ReadError(_explain(error, text)) from None
        except ValueError as error:  # MLIR could not allocate what the text asks for.
            raise DamageError(error) from None
        return from_mlir(module, blobs)


def _parse(text: str, is_known: Callable[[str], bool]) -> ir.Module:
    """Text that is valid as it stands is never respelled."""
    try:
        return ir.Module.parse(to_generic_form(text, is_known))
    except ir.MLIRError:
        if (respelled := in_current_syntax(text, is_known)) == text:
            raise
    return ir.Module.parse(to_generic_form(respelled, is_known))


def _check_depth(text: str) -> None:
    steps = _STEPS[np.frombuffer(_NO_BRACKET.sub("", text).encode(), np.uint8)]
    if np.cumsum(steps[steps != 0], dtype=np.int32).max(initial=0) > _limits.BRACKET_DEPTH:
        raise LimitError(f"Brackets nest more than {_limits.BRACKET_DEPTH} deep, which is the limit.")


def _explain(error: ir.MLIRError, text: str) -> str:
    if not error.error_diagnostics:
        return f"The module is not valid MLIR: {error}"
    diagnostic = error.error_diagnostics[0]
    message = f"The module is not valid: {diagnostic.message[:1000]}"
    if "custom op" in message and ("is unknown" in message or "not found" in message):
        message = (
            f"The module is not valid: {diagnostic.message[:200].partition(' (tried')[0].partition('; ')[0]}. "
            "If that is an op, print the module in generic form (`--mlir-print-op-generic`)."
        )
    if (position := _POSITION.search(str(diagnostic.location))) is None:
        return message
    number = int(position[1])
    line = "".join(text.split("\n", number)[number - 1 : number]).strip()
    return f"line {number}: {message}\n    {line[:200]}"
