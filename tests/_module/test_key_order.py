"""A dict binds by position only where its arrays cannot change places unnoticed."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, lowered, normal, text_of

from hlocall import HloCallError, hlo_call, load

MATRICES = normal(11, 2, 2)
PRODUCT = np.linalg.multi_dot(list(MATRICES))


def chain(*matrices):
    return jnp.linalg.multi_dot(matrices)


def echo(*types, producer="model"):
    """A module with no names, which returns its parameters."""
    types = [f"tensor<{type}>" for type in types]
    names = [f"%x{i}" for i in range(len(types))]
    parameters, results = ", ".join(map("{}: {}".format, names, types)), ", ".join(types)
    return f"module @{producer} {{ func.func @main({parameters}) -> ({results}) {{ return {', '.join(names)} : {results} }} }}"


def from_another_producer(text):
    return text.replace("module @jit_", "module @model_", 1)


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("rename", [str, from_another_producer], ids=["JAX", "another"])
def test_the_numbered_arrays_of_a_file_bind_by_number(tmp_path, first, rename):
    np.savez(tmp_path / "x.npz", **{f"arr_{i + first}": MATRICES[i] for i in reversed(range(11))})
    assert_close(hlo_call(rename(text_of(chain, *MATRICES)), np.load(tmp_path / "x.npz")), PRODUCT)


@pytest.mark.parametrize(
    "text",
    [from_another_producer(text_of(chain, *MATRICES)), lowered(chain, *MATRICES)],
    ids=["nameless", "with paths"],
)
def test_a_dict_of_numbered_arrays_binds_by_number_under_jit(text):
    assert_close(jax.jit(load(text))({f"arr_{i + 1}": x for i, x in enumerate(MATRICES)}), PRODUCT)


def test_numbered_keys_are_refused_where_jax_may_have_traced_that_dict():
    with pytest.raises(HloCallError, match="names="):
        hlo_call(text_of(chain, *MATRICES), {f"arr_{i}": x for i, x in enumerate(MATRICES)})


@pytest.mark.parametrize(
    ("types", "tree"),
    [
        (["2xf32", "2xf32"], {"scale": normal(2), "bias": normal(2)}),
        (["2xf32", "2xf32"], collections.defaultdict(list, scale=normal(2), bias=normal(2))),
        (["2xf32", "2xf32"], [{"norm": {"scale": normal(2), "bias": normal(2)}}]),
        (["2xf32", "2xf32"], {2: normal(2), 1: normal(2)}),
        (["2xf32", "3xf32"] * 2, {name: [normal(2), normal(3)] for name in ("layer_2", "layer_10")}),
        (["?xf32", "2xf32"], {"b": normal(2), "a": normal(2)}),
        (["2xi32", "2xui8"], {"b": np.uint8([1, 2]), "a": np.int32([1, 2])}),
        (["f32", "i32"], {"b": 1, "a": 2}),
    ],
    ids="flat defaultdict nested numbers layers dynamic integers scalars".split(),
)
def test_entries_that_could_change_places_are_refused(types, tree):
    with pytest.raises(HloCallError, match=r"could change places.*names="):
        hlo_call(echo(*types), tree)


def test_positions_that_jax_recorded_say_nothing_of_a_dict():
    with pytest.raises(HloCallError, match="could change places"):
        hlo_call(lowered(lambda *xs: xs[0] - xs[1], *MATRICES[:2]), {"scale": MATRICES[0], "bias": MATRICES[1]})


@pytest.mark.parametrize("dialect", ["stablehlo", "hlo"])
def test_text_from_jax_without_paths_takes_a_dict_in_sorted_order(dialect):
    tree = {"scale": MATRICES[0], "bias": MATRICES[1]}
    text = lowered(lambda p: p["scale"] - p["bias"], tree).as_text(dialect)
    assert_close(hlo_call(text, tree), MATRICES[0] - MATRICES[1])


def test_entries_that_their_types_tell_apart_still_bind():
    tree = {"a": {"b": normal(4), "w": normal(3, 4)}, "z": {"b": normal(4, seed=1), "w": normal(4, 4)}}
    want = tree["a"]["b"], tree["a"]["w"], tree["z"]["b"], tree["z"]["w"]
    assert_close(hlo_call(echo("4xf32", "3x4xf32", "4xf32", "4x4xf32"), tree), want)


def test_the_cures_work():
    text, scale, bias = echo("2xf32", "2xf32"), normal(2), normal(2, seed=1)
    assert_close(hlo_call(text, {"scale": scale, "bias": bias}, names=["scale", "bias"]), (scale, bias))
    assert_close(hlo_call(text, collections.OrderedDict(scale=scale, bias=bias)), (scale, bias))


@pytest.mark.parametrize("type", ["2x2xf32", "2x3xf32"])
def test_a_module_from_reactant_needs_a_layout_unless_it_has_only_vectors(type):
    with pytest.raises(HloCallError, match='layout="col"'):
        load(echo(type, producer="reactant_f"))
    assert_close(hlo_call(echo("2xf32", producer="reactant_f"), MATRICES[0, 0]), MATRICES[0, 0])
