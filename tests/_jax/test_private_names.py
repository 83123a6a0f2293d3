"""A private name of JAX's that has moved breaks only the feature that needs it."""

import pathlib
import re
import subprocess
import sys

import jax
import numpy as np
import pytest
from helpers import text_of

import hlocall
from hlocall._jax import compat, jaxlib_compat

X = np.float32([1, 2])
SOURCE = "".join(pathlib.Path(file.__file__).read_text(encoding="utf-8") for file in (compat, jaxlib_compat))
NAMES = re.findall(r'"(jax(?:lib)?\.[\w.]+):(\w+)[\w.]*"', SOURCE)


def test_the_package_imports_without_any_of_them():
    assert len(NAMES) > 8
    script = f"""
import importlib, jax, jax.extend.core, jax.experimental.jet, jax.ad_checkpoint, jax.scipy.special
for module, name in {[*NAMES, ("jax.experimental.jet", "jet_rules")]}:
    vars(importlib.import_module(module)).pop(name, None)
import hlocall
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.fixture
def without_private_names(monkeypatch):
    """JAX's own code needs the names, so they are hidden from hlocall alone."""
    resolve = jaxlib_compat.pkgutil.resolve_name
    monkeypatch.setattr(jaxlib_compat.pkgutil, "resolve_name", lambda name: resolve(name.replace("._src.", "._gone.")))
    jaxlib_compat.private.cache_clear()
    yield
    jaxlib_compat.private.cache_clear()


def test_a_plain_module_runs_without_them(without_private_names):
    module = hlocall.load(text_of(lambda x: x * x * 7, X))
    assert jax.vmap(jax.grad(lambda x: module(x).sum()))(X[None]).tolist() == [[14, 28]]


def test_a_feature_that_needs_one_names_it(without_private_names):
    module = hlocall.load(
        text_of(lambda x: jax.lax.while_loop(lambda x: x.sum() < 77, lambda x: 2 * x, x), X), vjp=False
    )
    assert module(X).tolist() == [32, 64]
    with pytest.raises(hlocall.HloCallError, match=r"jax\._src.*jvp_jaxpr.*older JAX"):
        jax.jvp(module, [X], [X])
