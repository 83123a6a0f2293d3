"""Files that are not modules. Each sample has the first bytes or the entries that its own program writes."""

import io
import pickle
import tarfile
import zipfile

import numpy as np
import pytest
import safetensors.numpy

from hlocall import HloCallError, load


def archive(*names):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as file:
        for name in names:
            file.writestr(name, "")
    return buffer.getvalue()


FILES = {
    "saved_model.pb": (b"\x08\x01\x12\xa8\x4b\n\xe7\x02", "SavedModel.*from_tensorflow"),
    "saved_model.pbtxt": (b"\xef\xbb\xbfsaved_model_schema_version: 1\r\nmeta_graphs {", "SavedModel.*from_tensorflow"),
    "frozen.pb": (b"\n.\n\x01x\x12\x0bPlaceholder*\x0b", "GraphDef"),
    "model.onnx": (b"\x08\n\x12\x07pytorch\x1a\x062.13.0:", "an ONNX model"),
    "nameless.onnx": (b"\x08\x0c:\x55\n\x0c", "an ONNX model"),
    "model.tflite": (b"\x1c\0\0\0TFL3\x14\0", "TensorFlow Lite"),
    "model.keras": (archive("metadata.json", "config.json", "model.weights.h5"), "Keras model.*load_model"),
    "model.h5": (b"\x89HDF\r\n\x1a\n\0\0", "HDF5.*load_model"),
    "model.pt2": (archive("model/data/weights/data.pkl", "model/archive_format"), r"torch\.export\.load"),
    "script.pt": (archive("script/data.pkl", "script/constants.pkl"), "TorchScript"),
    "state.pt": (archive("state/data.pkl", "state/version"), "PyTorch checkpoint.*no computation"),
    "inputs.npz": (archive("arr_0.npy"), "npz"),
    "cut.zip": (archive("a")[:20], "zip archive"),
    "weights.safetensors": (safetensors.numpy.save({"w": np.ones(3)}), "safetensors.*no computation"),
    "flax.msgpack": (b"\x81\xa6params\x81", "Flax checkpoint"),
    "checkpoint.index": (b"\0\0\x06\x08" + b"\0" * 40 + b"W\xfb\x80\x8b$uG\xdb", "TensorFlow checkpoint"),
    "checkpoint.data": (np.float32([0.3, 0, 1]).tobytes(), "binary data of another kind"),
    "module.pickle": (pickle.dumps({}), "a pickle.*pickle.load"),
    "model.tar": (tarfile.TarInfo("saved_model.pb").tobuf(), "tar archive"),
}
FOLDERS = {
    "saved_model.pb": "SavedModel.*from_tensorflow",
    "model-00001-of-00002.safetensors": "Hugging Face.*from_torch",
    "_CHECKPOINT_METADATA": "Orbax",
    "ckpt-1.data-00000-of-00001": "TensorFlow checkpoint",
    "model.mlir": "a directory",
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_is_told_apart_by_its_content(name):
    content, words = FILES[name]
    with pytest.raises(HloCallError, match=f"not a module but .*{words}"):
        load(content)


@pytest.mark.parametrize("name", FOLDERS)
def test_a_folder_is_told_apart_by_its_entries(name, tmp_path):
    (tmp_path / name).touch()
    with pytest.raises(HloCallError, match=FOLDERS[name]):
        load(tmp_path)
