"""The file that `Module.save` writes: a safetensors archive of byte strings, so opening one runs no code.

| entry | content |
| --- | --- |
| `fields` | the stored form, as JSON. `{"bytes": entry}` is a byte string, and `{"complex": [re, im]}` a number |
| `0`, `1`, ... | the byte strings: binary sources, and constants that JAX kept outside a module |
| `sha256` | the digest of all other entries |
"""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.numpy

from hlocall._errors import BUGS, ReadError, UnsupportedError
from hlocall._linking import Lowerings
from hlocall._module import stored_form
from hlocall._module.bundle import Bundle

_METADATA = {"hlocall": "module"}
_HEADER = b'{"__metadata__":{"hlocall":"module"}'  # It follows the 8 bytes that give the header's length.


def is_saved(content: Any) -> bool:
    return isinstance(content, bytes) and content.startswith(_HEADER, 8)


def to_bytes(bundle: Bundle) -> bytes:
    if bundle.program.lowerings:
        raise UnsupportedError(
            "A module with lowerings= cannot be saved, as those are Python functions. Save the module without them, "
            "and give them to `load` again."
        )
    entries: dict[str, bytes] = {}

    def tagged(x: Any) -> dict[str, Any]:
        if isinstance(x, bytes):
            entries[name := str(len(entries))] = x
            return {"bytes": name}
        if isinstance(x, complex):
            return {"complex": [x.real, x.imag]}
        raise UnsupportedError(
            f"The module cannot be saved, as its arguments or results hold {x!r}, which is not data."
        )

    entries["fields"] = json.dumps(stored_form.stored(bundle), default=tagged).encode()
    entries["sha256"] = _digest(entries)
    return safetensors.numpy.save({name: np.frombuffer(x, np.uint8) for name, x in entries.items()}, _METADATA)


def from_bytes(content: bytes, lowerings: Lowerings) -> Bundle:
    def untagged(x: Any) -> Any:
        match x:
            case list():
                return tuple(map(untagged, x))
            case {"bytes": name}:
                return entries[name]
            case {"complex": parts}:
                return complex(*parts)
            case dict():
                return {key: untagged(value) for key, value in x.items()}
        return x

    try:
        entries = {name: bytes(entry["data"]) for name, entry in safetensors.deserialize(content)}
        if entries.pop("sha256") != _digest(entries):
            raise ValueError("its digest does not match its content")
        return stored_form.restored(untagged(json.loads(entries["fields"])) | {"lowerings": lowerings})
    except (safetensors.SafetensorError, RecursionError, *BUGS) as error:
        raise ReadError(f"This saved module is damaged or cut short: {error}") from None


def _digest(entries: Mapping[str, bytes]) -> bytes:
    digests = {name: hashlib.sha256(entries[name]).hexdigest() for name in sorted(entries)}
    return hashlib.sha256(json.dumps(digests).encode()).digest()
