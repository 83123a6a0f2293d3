"""Writes a file whole or not at all."""

import contextlib
import os
import pathlib
from collections.abc import Iterator
from typing import BinaryIO

from hlocall._errors import HloCallError


@contextlib.contextmanager
def written_atomically(path: pathlib.Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once all of it is written."""
    target = path.resolve()
    if target.exists() and not target.is_file():
        raise HloCallError(f"Cannot write {path}: it is not a regular file.")
    draft = target.with_name(f".hlocall-{os.urandom(6).hex()}")
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            draft.chmod(target.stat().st_mode)
        draft.replace(target)
    except OSError as error:
        raise HloCallError(f"Cannot write {path}: {error.strerror or error}.") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
