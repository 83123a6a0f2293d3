"""`Module.save`, and the conditions on sizes that a stored module holds."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from helpers import assert_close, normal, text_of
from jax import lax

from hlocall import HloCallError, export, load
from hlocall._module import conditions

X, W = normal(3), normal(3, 3)


def reopened(module, folder, **options):
    module.save(folder / "model.hlocall")
    return load(folder / "model.hlocall", **options)


def test_a_saved_module_keeps_its_dynamic_sizes_and_its_pullback(tmp_path):
    f = lambda x: (jnp.sin(x) * lax.stop_gradient(x)).sum()
    module = load(jax.export.export(jax.jit(f))(jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32)))
    again = reopened(module, tmp_path)
    assert again == module
    assert_close(jax.grad(again)(X), X * np.cos(X))


def test_a_saved_module_keeps_its_layout_names_and_lifted_weights(tmp_path):
    module, weights = load(text_of(lambda x: x @ W, W), layout="col", names=["é $x"]).checkpointed().lift_weights()
    again = reopened(module, tmp_path)
    assert again.inputs == module.inputs
    assert_close(again(weights, {"é $x": 2 * W}), (2 * W.T @ W).T)
    with pytest.raises(HloCallError, match="its own layout"):
        reopened(module, tmp_path, layout="row")


def test_lowerings_are_not_saved_but_can_be_given_again(tmp_path):
    text, lowerings = export(jnp.tanh, X), {"stablehlo.tanh": jnp.sin}
    with pytest.raises(HloCallError, match="lowerings"):
        load(text, lowerings=lowerings).save(tmp_path / "model.hlocall")
    assert list(tmp_path.iterdir()) == []
    assert_close(reopened(load(text), tmp_path, lowerings=lowerings)(X), np.sin(X))


@pytest.mark.parametrize("damage", [lambda b: b[:-7], lambda b: b.replace(b"tanh", b"sine")], ids=["cut", "changed"])
def test_a_damaged_file_is_refused(tmp_path, damage):
    load(export(jnp.tanh, X)).save(path := tmp_path / "model.hlocall")
    assert safetensors.numpy.load_file(path).keys() == {"fields", "sha256"}
    with pytest.raises(HloCallError, match="damaged"):
        load(damage(path.read_bytes()))


@pytest.mark.parametrize(
    "text",
    [
        "shape['x'][0] % 2 == 0",
        "2 <= shape['x'][0] < shape['x'][1] or not -shape['x'][0] + 9",
        "max(1, shape['x'][0] // 3) ** 2 != math.floor(shape['x'][1] / 2)",
    ],
)
def test_a_condition_means_what_its_python_does(text):
    for shape in np.ndindex(10, 10):
        if eval(text, {"math": math, "shape": {"x": shape}}):
            conditions.check([conditions.parse(text)], {"x": shape})
        else:
            with pytest.raises(HloCallError, match="traced for sizes"):
                conditions.check([conditions.parse(text)], {"x": shape})


@pytest.mark.parametrize("text", ["print(1)", "shape.__class__", "[1][0]", "(lambda: 1)()"])
def test_other_python_is_no_condition(text):
    with pytest.raises(HloCallError, match="not a condition"):
        conditions.parse(text)
