"""Reads `dynamic_shapes`, in any form that `torch.export.export` takes, and also for the tensors inside an object."""

import collections
from collections.abc import Mapping
from typing import Any

import torch

from hlocall._errors import BindingError, UnsupportedError
from hlocall._module.signature import dotted
from hlocall._torch.examples import Example
from hlocall._torch.structures import Keys, parts_of, tensors_of


def dynamic_axes(example: Example, dynamic_shapes: Any) -> list[dict[int, Any]]:
    """For each of the example's inputs, the `torch.export.Dim` of each axis that has one."""
    if isinstance(dynamic_shapes, torch.export.ShapesCollection):
        return [_by_axis(x, dynamic_shapes[x], keys) for keys, x in example.inputs.items()]
    if isinstance(dynamic_shapes, torch.export.AdditionalInputs):
        dynamic_shapes = dynamic_shapes.dynamic_shapes(example.function, example.args, example.kwargs)
    arguments = _arguments(example, dynamic_shapes)
    specs = _specs(arguments, dynamic_shapes, ())
    # The arguments are in the signature's order, and the example's inputs in the order in which they were given.
    by_tensor = collections.defaultdict(list)
    for keys, x in tensors_of(arguments).items():
        by_tensor[id(x)].append(specs.get(keys, {}))
    return [(by_tensor[id(x)] or [{}]).pop(0) for x in example.inputs.values()]


def _arguments(example: Example, dynamic_shapes: Any) -> dict[str, Any]:
    """By name. `*args` and `**kwargs` are each one argument if `dynamic_shapes` has one entry for them."""
    arguments = dict(example.signature.bind(*example.args, **example.kwargs).arguments)
    for name, parameter in example.signature.parameters.items():
        if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL) or name not in arguments:
            continue
        if isinstance(dynamic_shapes, tuple | list):
            place = list(arguments).index(name)
            spec = dynamic_shapes[place] if len(dynamic_shapes) == len(arguments) else None
            is_one = isinstance(spec, tuple | list) or (isinstance(spec, Mapping) and str in map(type, spec))
        else:
            is_one = isinstance(dynamic_shapes, Mapping) and name in dynamic_shapes
        if not is_one:
            rest = arguments.pop(name)
            arguments |= rest if isinstance(rest, dict) else {f"args_{i}": x for i, x in enumerate(rest)}
    return arguments


def _specs(x: Any, spec: Any, keys: Keys) -> dict[Keys, dict[int, Any]]:
    if spec is None:
        return {}
    if isinstance(x, torch.Tensor):
        return {keys: _by_axis(x, spec, keys)}
    if (parts := parts_of(x)) is None:
        raise UnsupportedError(f"Only the sizes of tensors can be dynamic, and {dotted(keys)} is no tensor.")
    if isinstance(spec, tuple | list) and len(spec) == len(parts):
        spec = dict(zip(parts, spec, strict=True))
    if not isinstance(spec, Mapping) or not spec.keys() <= parts.keys():
        raise BindingError(
            f"dynamic_shapes does not fit {dotted(keys) or 'the arguments'}. Give a dict with keys among "
            f"{list(parts)}, or a tuple with an entry for each."
        )
    return {path: axes for key in spec for path, axes in _specs(parts[key], spec[key], (*keys, key)).items()}


def _by_axis(x: torch.Tensor, spec: Any, keys: Keys) -> dict[int, Any]:
    axes = dict(enumerate(spec)) if isinstance(spec, tuple | list) else {} if spec is None else spec
    if not isinstance(axes, Mapping) or not axes.keys() <= set(range(-x.ndim, x.ndim)):
        raise BindingError(
            f"dynamic_shapes has {spec!r} for {dotted(keys)}, which has {x.ndim} axes. Give a dict from axes to "
            "torch.export.Dim."
        )
    return {axis % x.ndim: size for axis, size in axes.items() if size is not None}
