"""Tells what a file is that is not a module, and how to get a module from it."""

import io
import pathlib
import re
import zipfile

from hlocall._errors import Hint, ReadError

_THEN_SAVE = Hint("", "In Python, module.save(path) then writes a file that the commands open.")
_SAVED_MODEL = "a TensorFlow SavedModel. Import its folder with hlocall.from_tensorflow(folder, args).", _THEN_SAVE
_KERAS = "Import it with hlocall.from_tensorflow(keras.saving.load_model(path), args).", _THEN_SAVE
_WEIGHTS = (
    "Weights alone hold no computation. Load them into their model, and import that with hlocall.from_torch or "
    "hlocall.from_tensorflow, or hlocall.export if it is written in JAX.",
    Hint("To call a module on them, pass them as its arguments.", "To run a module on them, name the module first."),
)
_Kind = tuple[str | Hint, ...]  # What the file is, and then advice.

# By a regular expression for the file's first bytes. A serialised `Exported` matches none: its third byte is 0.
_BY_START: dict[bytes, _Kind] = {
    rb"\xff\xfe|\xfe\xff|\0\0\xfe\xff": ("UTF-16 or UTF-32 text. Save it as UTF-8.",),
    rb"\x1f\x8b\x08": ("gzip data. Decompress it first.",),
    rb"\xfd7zXZ|BZh\d1AY|\x28\xb5\x2f\xfd": ("compressed data. Decompress it first.",),
    rb".{257}ustar[\0 ][0 ]": ("a tar archive. Unpack it first.",),
    rb"PK\x03\x04": ("a zip archive. Pass the module itself.",),
    rb"\x93NUMPY": ("a NumPy array. Pass the module first, then its arguments.",),
    rb"\x08\x01\x12|(\xef\xbb\xbf)?\s*saved_model_schema_version:": _SAVED_MODEL,
    rb"\x08[\x02-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]": (
        "an ONNX model. Convert it to StableHLO with torch-mlir's importer: see docs/other-producers.md.",
    ),
    rb"\n[\x80-\xff]{0,4}[\x01-\x7f]\n[\x01-\x7f][\w./-]+\x12.[A-Z]\w*[\n\x22*]": (  # An HloProto has 0x1a last.
        "a TensorFlow GraphDef. Make a function of it with tf.compat.v1.wrap_function and tf.graph_util."
        "import_graph_def, and import that with hlocall.from_tensorflow.",
        _THEN_SAVE,
    ),
    rb"..\0\0TFL3": ("a TensorFlow Lite model. Import the model that it was converted from.",),
    rb"..\0\0ET\d\d": ("an ExecuTorch program. Import the model that it was made from with hlocall.from_torch.",),
    rb"\x89HDF\r\n": ("an HDF5 file, such as a Keras model or its weights.", *_KERAS),
    rb'....\0\0\0\0\{ *"': ("a safetensors file of weights.", *_WEIGHTS),
    rb"GGUF": ("a GGUF file of weights.", *_WEIGHTS),
    rb"[\x81-\x8f][\xa1-\xbf]\w": ("a MessagePack file, such as a Flax checkpoint.", *_WEIGHTS),
    rb"\x80[\x02-\x05][^\0]": (
        "a pickle, such as an old PyTorch checkpoint. Opening one runs code, so hlocall never does. If it holds a "
        "hlocall.Module and you trust it, open it with pickle.load.",
        _THEN_SAVE,
    ),
    rb"7JL|HDF5-based Julia": ("a file of Julia's values. Pass the module that Reactant's @code_hlo prints.",),
}
_TABLE_END = bytes.fromhex("57fb808b247547db")  # Of a LevelDB table, which the index of a checkpoint is.

# By a regular expression for the name of one entry. The first that matches any entry wins.
_ARCHIVES: dict[str, _Kind] = {
    r"model\.weights\.(h5|npz)": ("a Keras model.", *_KERAS),
    r"([^/]*/)?(archive_format|serialized_exported_program\.json)": (
        "a program from torch.export. Import it with hlocall.from_torch(torch.export.load(path).module(), args).",
        _THEN_SAVE,
    ),
    r"[^/]*/constants\.pkl": (
        "a TorchScript archive, which torch.export cannot trace. Import its Python model with hlocall.from_torch.",
        _THEN_SAVE,
    ),
    r"[^/]*/data\.pkl": ("a PyTorch checkpoint.", *_WEIGHTS),
    r".*\.npy": ("a .npz archive of arrays. Pass the module first, then its arguments.",),
    r"(.*/)?saved_model\.pb": ("a zip archive that holds a SavedModel. Unpack it for hlocall.from_tensorflow.",),
}
_FOLDERS: dict[str, _Kind] = {
    r"saved_model\.pb(txt)?": _SAVED_MODEL,
    r"model\.weights\.h5": ("a Keras model.", *_KERAS),
    r"model(-\d+-of-\d+)?\.safetensors|pytorch_model.*\.bin": (
        "a Hugging Face checkpoint. Open it with from_pretrained, and import that model with hlocall.from_torch.",
        _THEN_SAVE,
    ),
    r"_(CHECKPOINT_)?METADATA": ("an Orbax checkpoint.", *_WEIGHTS),
    r".*\.data-\d+-of-\d+": ("a TensorFlow checkpoint.", *_WEIGHTS),
}


def refuse_foreign_file(content: bytes) -> None:
    kind = next((kind for start, kind in _BY_START.items() if re.match(start, content[:512], re.DOTALL)), None)
    if content.startswith(b"PK\x03\x04"):
        kind = _by_entries(_ARCHIVES, _archive_entries(content)) or kind
    if content.endswith(_TABLE_END):
        kind = "the index of a TensorFlow checkpoint.", *_WEIGHTS
    if kind:
        raise ReadError("This is not a module but", *kind)


def refuse_folder(path: pathlib.Path) -> None:
    if path.is_dir():
        kind = _by_entries(_FOLDERS, [entry.name for entry in path.iterdir()])
        raise ReadError(f"Cannot read {path} as a module: it is", *kind or ["a directory. Pass the module's own file."])


def _by_entries(kinds: dict[str, _Kind], names: list[str]) -> _Kind | None:
    return next((kind for pattern, kind in kinds.items() if any(re.fullmatch(pattern, x) for x in names)), None)


def _archive_entries(content: bytes) -> list[str]:
    try:
        return zipfile.ZipFile(io.BytesIO(content)).namelist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return []
