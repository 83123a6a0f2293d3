"""What each notebook's install cell asks pip for. `nox -s old_jax` and `nox -s pytorch` run the cells for real."""

import importlib.metadata
import json
import pathlib
import re
import shlex
import types

import pytest

NOTEBOOKS = sorted((pathlib.Path(__file__).parent.parent / "notebooks").glob("*.ipynb"))
pytestmark = pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda path: path.stem)


def pip_commands(notebook, installed, monkeypatch):
    found = [types.SimpleNamespace(name=name, version=version) for name, version in installed.items()]
    monkeypatch.setattr(importlib.metadata, "distributions", lambda: found)
    cells = ("".join(cell["source"]) for cell in json.loads(notebook.read_text(encoding="utf-8"))["cells"])
    (cell,), commands = (cell for cell in cells if "%pip" in cell), []
    exec(re.sub(r"%pip (.*)", r"commands.append(f'\1')", cell), {"commands": commands})
    return list(map(shlex.split, commands))


@pytest.mark.parametrize(
    ("plugin", "extra"), [("jax_cuda12_plugin", "cuda12"), ("jax-cuda13-plugin", "cuda13"), ("libtpu", "tpu")]
)
def test_an_old_jax_is_upgraded_with_its_plugin(notebook, plugin, extra, monkeypatch):
    upgrade, install = pip_commands(notebook, {"jax": "0.7.2", "jaxlib": "0.7.2", plugin: "0.7.2"}, monkeypatch)
    assert {"--upgrade", f"jax[{extra}]>=0.10"} <= set(upgrade)
    assert [word for word in install if "0.7.2" in word] == []


def test_a_recent_jax_is_kept(notebook, monkeypatch):
    (install,) = pip_commands(notebook, {"jax": "0.11.1", "jax-cuda12-plugin": "0.11.1"}, monkeypatch)
    assert "jax==0.11.1" in install and "--upgrade" not in install
