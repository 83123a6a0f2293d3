"""Tells one kind of source from another, and hands it to its reader."""

import hashlib
import os
import pathlib
import re
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax

from hlocall._cache import CACHE_BYTES
from hlocall._errors import ReadError
from hlocall._ir import ParsedModule
from hlocall._jax.jaxlib_compat import to_bytecode
from hlocall._reading import parsers
from hlocall._reading.blobs import cut_blobs
from hlocall._reading.foreign_files import refuse_folder, refuse_foreign_file
from hlocall._reading.jax_signatures import exported_signature, lowered_signature, read_export, with_signature
from hlocall._reading.worker import isolated

Source = str | bytes | bytearray | memoryview | os.PathLike[str] | jax.export.Exported | jax.stages.Lowered

_WIDE_TEXT = re.compile(r"[^\x00]{0,3}(?:\x00[\t-~]){4}")  # UTF-16: every other byte is NUL.
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x19]")
_HLO_TEXT = re.compile(r"^[ \t]*+(?:HloModule|ENTRY)\s", re.MULTILINE)
# What people pass by mistake, by how it starts.
_MISTAKES = {
    r"\Z": "The module is empty.",
    r"version https://git-lfs": "This is a Git LFS pointer, not the file that it stands for. Run `git lfs pull`.",
    r"(julia>|>>>|In \[\d*\]:|Out\[\d*\]:|\$ )": (
        "line {line}: this is a REPL prompt. Pass only what it printed, from `module` on."
    ),
    r"```": "line {line}: this is a Markdown fence. Pass only the module inside it.",
    r"b?['\"]+(module|func|#loc|HloModule|ML\\)": (
        "line {line}: this is a quoted string, as a REPL shows one. Pass the string itself, or what `print` gives."
    ),
    r"(?i:<!doctype html|<html)": "This is a web page, not a module. Download the raw file.",
    r"[^\n{}%\"]{1,4096}\.\w++\s*+\Z|[\w./\\:~-]{1,4096}+\s*+\Z": (
        "{text!r} looks like a file name, but a str is read as the module itself. Pass pathlib.Path({text!r})."
    ),
}


class _Identity:
    """A key that keeps its object alive, so that no other object can come by the same `id`."""

    def __init__(self, target: object) -> None:
        self.target = target

    def __hash__(self) -> int:
        return id(self.target)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.target is self.target


class Content(NamedTuple):
    content: Any
    key: Hashable  # It changes whenever the content does.
    size: int  # About how many bytes it holds, and so counts for in a cache.
    order: int = 0  # Of a serialised `Exported`, which of its pullbacks is meant.


def identify(source: Source) -> Content:
    content, key, size = _identify(source)
    return Content(content, key, max(size, CACHE_BYTES // 64))


def _identify(source: Source) -> tuple[Any, Hashable, int]:
    if isinstance(source, str | bytes):
        return source, source, len(source)
    if isinstance(source, jax.export.Exported):
        return source, _Identity(source), len(source.mlir_module_serialized)
    if isinstance(source, jax.stages.Lowered):
        return source, _Identity(source), 0
    if isinstance(source, bytearray | memoryview):
        data = bytes(source)
    elif isinstance(source, os.PathLike):
        try:
            refuse_folder(pathlib.Path(source))
            data = pathlib.Path(source).read_bytes()
        except TimeoutError:  # The caller's own.
            raise
        except (OSError, ValueError) as error:
            raise ReadError(f"Cannot read {os.fspath(source)}: {getattr(error, 'strerror', error)}.") from None
    else:
        given = "None" if source is None else f"a {type(source).__name__}"
        raise ReadError(f"The module must be a str, bytes, a Path, an Exported or a Lowered, not {given}.")
    return data, ("sha256", hashlib.sha256(data).digest()), len(data)


def read(content: Any, order: int = 0) -> ParsedModule:
    """Read the content that `identify` gave."""
    if isinstance(content, jax.stages.Lowered):
        return with_signature(read(to_bytecode(content.compiler_ir())), lowered_signature(content))
    if isinstance(content, jax.export.Exported):
        return with_signature(read(content.mlir_module_serialized), exported_signature(content), content.has_vjp())
    if isinstance(content, str):
        return _read_text(content)
    if content.startswith(b"ML\xefR"):
        return isolated("MLIR bytecode", len(content), parsers.read_bytecode, [content])
    refuse_foreign_file(content)
    if not _CONTROL.search(content, 0, 4096) or _WIDE_TEXT.match(content[:16].decode("latin-1")):
        return _read_text(content)
    if content.startswith(b"\n"):  # The tag of an HloModuleProto's first field, its name.
        return isolated("HloModuleProto", len(content), parsers.read_hlo_proto, [content])
    if int.from_bytes(content[:4], "little") > max(len(content), 2**16):  # The place of a FlatBuffer's root table.
        raise ReadError("This is not a module but binary data of another kind, such as a checkpoint's raw weights.")
    return isolated("binary data, read as a serialised jax.export.Exported,", len(content), read_export, content, order)


def _read_text(content: str | bytes) -> ParsedModule:
    try:
        text, blobs = cut_blobs(content)
        text.encode()
    except (UnicodeDecodeError, UnicodeEncodeError) as error:
        raise ReadError(f"The module is not UTF-8 text ({error.reason}). Save it as UTF-8.") from None
    if _WIDE_TEXT.match(text):
        raise ReadError("This is UTF-16 text read as if it were UTF-8. Save it as UTF-8.")
    text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
    for pattern, message in _MISTAKES.items():
        if match := re.match(rf"(\s*+)(?:{pattern})", text):
            raise ReadError(message.format(line=match[1].count("\n") + 1, text=text[:4096].strip()))
    if _HLO_TEXT.search(text):
        return isolated("HLO text", len(text), parsers.read_hlo_text, text)
    return isolated("MLIR text", len(text), parsers.read_text, text, blobs)
