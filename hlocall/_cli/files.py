"""Arrays from files to a module's parameters, and results back to files."""

import contextlib
import os
import pathlib
import re
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import jax
import numpy as np
import safetensors

from hlocall._cli.terminal import unwinding_on_signals
from hlocall._errors import BindingError, HloCallError
from hlocall._ir import DTYPES, kind
from hlocall._module.key_order import check_key_order
from hlocall._module.matching import match
from hlocall._module.signature import Signature
from hlocall._module.trees import Leaf, array_number
from hlocall._module.type_rules import check_types, conform
from hlocall._writing import written_atomically

# Plainer words for NumPy's refusals, by what they mention.
_REFUSALS = {
    "pickle": "it holds Python objects, which are never unpickled",
    "'<f1'": "NumPy cannot read back the float8_e5m2 that it wrote. Save it as float32, or as safetensors",
}
_SAFETENSORS_DTYPES = {
    **{name.upper().replace("UI", "U"): dtype for name, dtype in DTYPES.items()},
    **{"BOOL": DTYPES["i1"], "C64": DTYPES["complex<f32>"], "F8_E4M3": DTYPES["f8E4M3FN"]},
    **{"F8_E5M2": DTYPES["f8E5M2"], "F8_E8M0": DTYPES["f8E8M0FNU"]},
}


def read_inputs(paths: Sequence[pathlib.Path], signature: Signature) -> list[np.ndarray]:
    """The arrays in these files: one for each parameter, of its type and in the caller's layout."""
    leaves, arrays, keys = [], [], []
    names = {parameter.name for parameter in signature.parameters}
    for number, path in enumerate(paths):
        for key, array in _read(path).items():
            is_named = key in names or not (key == "" or _position(key) is not None)
            leaves.append(Leaf(number, (key,) if is_named else (), f"{key} in {path}" if key else str(path)))
            arrays.append(array)
            keys.append(key)
    sources = match(signature, leaves)
    _refuse_guesses(signature, [leaves[source] for source in sources], [keys[source] for source in sources])
    wheres = [leaves[source].where for source in sources]
    inputs = [
        conform(_recovered(arrays[source], signature.inputs[i].dtype), wheres[i], signature, i)
        for i, source in enumerate(sources)
    ]
    check_types(signature, list(map(jax.typeof, inputs)), wheres)
    return inputs


def _refuse_guesses(signature: Signature, leaves: Sequence[Leaf], keys: Sequence[str]) -> None:
    """A file's keys have no order that can be trusted, unless they are positions. Each parameter has its leaf here."""
    pairs = enumerate(zip(leaves, signature.parameters, strict=True))
    unmatched = {i: leaf for i, (leaf, p) in pairs if not leaf.name or leaf.name not in (p.name, *p.aliases)}
    unordered = {leaf.argument for leaf in unmatched.values() if leaf.name}
    guessed = {i: leaf for i, leaf in unmatched.items() if leaf.argument in unordered}
    check_key_order(signature, {i: leaf._replace(keys=(keys[i],), sorted_depths=(0,)) for i, leaf in guessed.items()})


def _position(key: str) -> int | None:
    return array_number(key) if key.startswith("arr_") else array_number(f"arr_{key}")


def _read(path: pathlib.Path) -> dict[str, np.ndarray]:
    try:
        with path.open("rb") as file:
            start = file.read(9)
            file.seek(0)
            if start.startswith(b"\x93NUMPY"):
                return {"": np.load(file, allow_pickle=False)}
            if start.startswith(b"PK"):
                return _read_npz(file)
            if start[8:] == b"{":
                return _read_safetensors(file)
            raise ValueError("it is not a .npz, .npy or .safetensors file")
    except Exception as error:  # Each library has errors of its own for a damaged file.
        reason = next((words for sign, words in _REFUSALS.items() if sign in str(error)), error)
        raise BindingError(f"Cannot read {path}: {getattr(error, 'strerror', None) or reason}.") from None


def _read_npz(file: BinaryIO) -> dict[str, np.ndarray]:
    arrays = dict(np.load(file, allow_pickle=False))
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise ValueError("it is an archive of something else, such as a PyTorch checkpoint. Save it as safetensors")
    # An archive keeps the order in which it was written, but Reactant writes its numbered arrays in no order.
    is_numbered = len({re.sub(r"\d+\Z", "#", key) for key in arrays}) == 1
    return _by_number(arrays) if is_numbered else arrays


def _read_safetensors(file: BinaryIO) -> dict[str, np.ndarray]:
    """Its NumPy loader lacks the narrow floats."""
    arrays = {}
    for name, entry in safetensors.deserialize(file.read()):
        if entry["dtype"] not in _SAFETENSORS_DTYPES:
            raise ValueError(f"{name} has the element type {entry['dtype']}, which no module takes")
        arrays[name] = np.frombuffer(entry["data"], _SAFETENSORS_DTYPES[entry["dtype"]]).reshape(entry["shape"])
    return _by_number(arrays)


def _by_number(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    def rank(key: str) -> list[Any]:
        return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", key))]

    return {key: arrays[key] for key in sorted(arrays, key=rank)}


def storable(dtype: np.dtype) -> np.dtype:
    """NumPy's files have no name for bfloat16 and its like. These types hold each of their values exactly."""
    if dtype.type.__module__ == "numpy":
        return dtype
    return np.dtype({"f": np.float32, "i": np.int8, "u": np.uint8}[kind(dtype)])


def _recovered(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """An array in the parameter's type, if that is what the file means. If not, binding refuses it."""
    if array.dtype == np.float64 and dtype == np.float32:  # As in Python, even if another parameter needs x64.
        return array.astype(dtype)
    if storable(dtype) != dtype and array.dtype == f"V{dtype.itemsize}":  # What `np.save` makes of such a type.
        return array.view(dtype)
    if storable(dtype) != dtype and array.dtype == storable(dtype):
        narrow = array.astype(dtype)
        return narrow if np.array_equal(narrow.astype(array.dtype), array, equal_nan=True) else array
    return array


def check_output(output: pathlib.Path, inputs: Sequence[pathlib.Path]) -> None:
    """Refuse to write over an input, under whichever name or link."""
    for path in inputs:
        with contextlib.suppress(OSError):  # One of the two does not exist.
            if path.samefile(os.path.realpath(output)):
                raise HloCallError(f"Cannot write {output}: it is the input {path}. Give -o another name.")


@contextlib.contextmanager
def output_file(path: pathlib.Path) -> Iterator[BinaryIO]:
    """A file that is written whole or not at all, even if a signal ends the command."""
    with unwinding_on_signals(), written_atomically(path) as file:
        yield file
