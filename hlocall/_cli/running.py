"""`hlocall run` and `hlocall grad`."""

import argparse
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from hlocall._cli.files import output_file, read_inputs, storable
from hlocall._cli.terminal import progress, say, table
from hlocall._errors import HloCallError, ShapeError, UnsupportedError
from hlocall._export import export_flat
from hlocall._ir import Path, Type, is_wide
from hlocall._jax.utils import is_floating, marked, pullback_of
from hlocall._module.api import load
from hlocall._module.bundle import Bundle
from hlocall._module.loading import Request
from hlocall._module.module import Module
from hlocall._module.signature import Signature

GRADIENT_SOURCES = {
    "ops": "the ops",
    "recorded": "the rules that the file records",
    "given": "the pullback in --vjp",
}


def read_bundle(options: argparse.Namespace) -> Bundle:
    request = Request.of(options.file, options.layout, options.func, options.names, None, options.vjp)
    bundle = request.bundle()
    if options.inputs:
        request.check_layout_is_known(bundle)
    return bundle


def read_module(options: argparse.Namespace) -> Module:
    with progress("reading the module"):
        return load(options.file, layout=options.layout, func=options.func, names=options.names, vjp=options.vjp)


def flat_call(module: Module) -> Callable[..., list[Array]]:
    """The module from one array for each parameter to a list of results, even if it is an imported model."""
    return lambda *arrays: list(module._results(arrays, {}, None))


def example_types(options: argparse.Namespace, signature: Signature) -> list[jax.ShapeDtypeStruct]:
    """The parameters' types, in the caller's layout. The command's INPUTS fix any dynamic size."""
    examples: Any = read_inputs(options.inputs, signature) if options.inputs else signature.inputs
    if any(None in x.shape for x in examples):
        raise ShapeError(f"@{signature.function} has dynamic sizes, and this command needs fixed ones. Give it INPUTS.")
    return [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in examples]


def gradient_source(bundle: Bundle, options: argparse.Namespace) -> str:
    """A key of `GRADIENT_SOURCES`."""
    if options.vjp is not None:
        return "given" if options.vjp else "ops"
    if bundle.vjp is not None:  # A saved module. An imported model's ops may spell out its rules.
        return "recorded" if bundle.vjp or bundle.has_own_kinks else "ops"
    return "recorded" if bundle.program.has_marks or bundle.program.records_pullback else "ops"


def as_written(bundle: Bundle) -> Bundle:
    """The bundle whose function is the file's own ops, with no derivative rule in the place of any."""
    return dataclasses.replace(bundle, vjp=False)


def wide_enough(signature: Signature) -> Any:
    """The context in which arrays have the very types that the module declares."""
    return jax.enable_x64(any(is_wide(entry.dtype) for entry in signature.inputs + signature.outputs))


def declared(arrays: Sequence[np.ndarray], signature: Signature) -> list[np.ndarray]:
    """Arrays in the caller's layout, with their axes as the module declares them."""
    return [x.T if signature.is_column_major else x for x in arrays]


def run(options: argparse.Namespace) -> int:
    """Call the module on arrays from files, and save its results as arr_0, arr_1 and so on."""
    if options.output.suffix in (".npy", ".safetensors"):
        raise HloCallError(f"Results are written as a .npz archive, so {options.output} is the wrong name for them.")
    module = read_module(options)
    with wide_enough(module._signature), progress("compiling and running"):
        inputs = read_inputs(options.inputs, module._signature)
        results = list(map(np.asarray, flat_call(module)(*inputs)))
    stored = [y.astype(storable(y.dtype), copy=False) for y in results]
    with output_file(options.output) as file:
        np.savez(file, *stored)
    rows = [
        (f"arr_{i}", Type.of(y), "" if y.dtype == kept.dtype else f"stored exactly as {kept.dtype}")
        for i, (y, kept) in enumerate(zip(results, stored, strict=True))
    ]
    say(f"Wrote {options.output}:\n{table(rows)}")
    return 0


def grad(options: argparse.Namespace) -> int:
    """Write a module from the inputs and a cotangent for each floating result to each floating input's gradient."""
    with progress("reading the module"):
        # The gradient is declared as the module is, so it is called with the same layout, whichever that is.
        module = Module(dataclasses.replace(bundle := read_bundle(options), layout="row"))
    function, signature = bundle.function, Signature.of(bundle.function, bundle.options)
    moving, moved = list(map(is_floating, module.inputs)), list(map(is_floating, module.outputs))
    if not any(moving) or not any(moved):
        lacking = "result" if any(moving) else "input"
        raise UnsupportedError(f"@{function.name} has no floating {lacking}, so no gradient.")
    vjp = pullback_of(flat_call(module), len(moving))
    with wide_enough(signature), progress("differentiating"):
        order = -1 if signature.is_column_major else 1
        likes = [jax.ShapeDtypeStruct(x.shape[::order], x.dtype) for x in example_types(options, signature)]
        results = marked(jax.eval_shape(flat_call(module), *likes), moved)
        paths = [*function.paths, *(Path(f"cotangent_{i}") for i in marked(range(len(moved)), moved))]
        has_rules = gradient_source(bundle, options) != "ops"  # Then a derivative of the gradient needs them too.
        # The start of a module's name tells its producer, whose order of keys and axes the gradient keeps.
        name = f"{function.module_name}_vjp"
        text = export_flat(vjp, name, likes + results, paths, False, has_rules, module_name=name)
    with output_file(options.output) as file:
        file.write(text.encode())
    say(
        f"Wrote {options.output}, which takes {len(likes)} input(s), then {len(results)} cotangent(s), "
        f"and gives {sum(moving)} gradient(s)."
    )
    return 0
