"""How an imported model is called: as it was in its framework, with `params` and `buffers` in front.

Every field is stored, so each must be data that JSON can hold, and none may need the framework.
"""

import collections
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from hlocall._errors import BindingError, ShapeError
from hlocall._ir import Type
from hlocall._module.conditions import Term, check
from hlocall._module.signature import dotted
from hlocall._module.trees import attributes_of, opened
from hlocall._module.type_rules import check_key
from hlocall._reading.names import tree_keys

# A template is ("result", index), ("constant", value), ("tuple" or "list", parts), ("dict", keys, parts), or
# ("namedtuple", (name, fields), parts).
Template = tuple[Any, ...]
PLAIN = (bool, int, float, complex, str, type(None))  # The types of a constant, and of an argument that is fixed.
# The path of a parameter that takes two uint32s drawn from `rng`. A module with a pullback can draw only from that.
KEY_PATH = "rng", ()
_RESERVED = ("params", "buffers", "rng")  # The module's own arguments.


def example_arguments(args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments that a front end was given for a model, checked. One array stands for a tuple of it."""
    if not isinstance(args := (args,) if hasattr(args, "shape") else args, tuple | list):
        raise BindingError(f"args must be a tuple of the model's arguments, not a {type(args).__name__}.")
    if taken := set(_RESERVED).intersection(kwargs or ()):
        raise BindingError(f"The module has its own argument {taken.pop()}. Give the model's by position.")
    return tuple(args), dict(kwargs or {})


def positional_names(names: Sequence[str], count: int) -> tuple[str, ...]:
    """For `Interface.positional`: the model's own names, and more if the example has `count` arguments."""
    return tuple(x + "_" * (x in _RESERVED) for x in (*names, *(f"args_{i}" for i in range(count - len(names)))))


class Interface(NamedTuple):
    paths: tuple[tuple[str, tuple[str | int, ...]], ...]  # The root and the keys of each of the module's parameters.
    positional: tuple[str, ...]  # The names of the model's arguments that may be given by position.
    fixed: tuple[tuple[str, Any], ...]  # The leaves of the example that are not tensors, by their dotted names.
    conditions: tuple[Term, ...]  # What tracing assumed of the dynamic sizes.
    outputs: Template
    updates: tuple[tuple[str, int], ...]  # The buffers that a call changes, and which result each becomes.

    def buffer_positions(self) -> tuple[frozenset[int], frozenset[int]]:
        """Which of the module's parameters are buffers, and which of its results."""
        parameters = frozenset(i for i, (root, _) in enumerate(self.paths) if root == "buffers")
        return parameters, frozenset(i for _, i in self.updates)

    def keywords(self, args: Sequence[Any], named: dict[str, Any]) -> dict[str, Any]:
        """All the arguments of a call by name, without those that were fixed."""
        fixed, named = dict(self.fixed), dict(named)
        names = iter(["params", "buffers", *self.positional])
        for arg in args:
            # A fixed argument may be left out.
            is_array = hasattr(arg, "shape") and arg.shape
            name = next((name for name in names if name not in fixed or not is_array), None)
            if name is None or name in named:
                raise BindingError(
                    f"Call this module as module({', '.join(['params', 'buffers', *self.positional])}): it was given "
                    + (f"{len(args)} arguments by position." if name is None else f"{name} twice.")
                )
            named[name] = arg
        if missing := [name for name in ("params", "buffers") if not hasattr(named.get(name), "keys")]:
            raise BindingError(f"Call this module as module(params, buffers, ...): {missing[0]} must be a dict.")

        def unless_fixed(path: Any, leaf: Any) -> Any:
            if (name := dotted(tree_keys(path))) not in fixed:
                return leaf
            if hasattr(leaf, "shape") or leaf != fixed[name]:
                raise BindingError(
                    f"{name} is no tensor, so it was fixed at {fixed[name]!r} when the model was imported. Leave it "
                    "out, or import the model again with another value."
                )
            return None

        inputs = {name: x for name, x in named.items() if name not in ("params", "buffers")}
        if not fixed and all(hasattr(x, "shape") for x in jax.tree.leaves(inputs)):
            return named
        return named | jax.tree.map_with_path(unless_fixed, _with_objects_opened(inputs))

    def key_argument(self, rng: Any) -> dict[str, Any]:
        """The keyword for `KEY_PATH`, if the module has that parameter."""
        if KEY_PATH not in self.paths[-1:]:
            return {}
        if rng is None:
            raise BindingError("This model draws random numbers. Pass it a key to draw from: rng=jax.random.key(0).")
        check_key(rng)
        return {"rng": jax.random.bits(rng, (2,), "uint32")}

    def check_fixed_sizes(self, types: Sequence[Type], shapes: Sequence[Any]) -> None:
        for (root, keys), type, shape in zip(self.paths, types, shapes, strict=True):
            if root not in ("params", "buffers") and len(shape) == len(type.shape) and not type.admits(shape):
                raise ShapeError(
                    f"{dotted((root, *keys))} has the shape {shape}, but the model was imported for {type}, the "
                    "example's size. Import the model again for these sizes."
                )

    def check_sizes(self, shapes: Sequence[Sequence[int]]) -> None:
        check(self.conditions, {dotted((root, *keys)): x for (root, keys), x in zip(self.paths, shapes, strict=True)})

    def returned(self, results: Sequence[Any], buffers: Any) -> tuple[Any, dict[str, Any]]:
        return _filled(self.outputs, results), {**buffers, **{name: results[i] for name, i in self.updates}}


def _with_objects_opened(tree: Any, outer: tuple[int, ...] = ()) -> Any:
    """An object, such as a cache, becomes a dict of those of its attributes that are arrays or plain values."""

    def open_leaf(leaf: Any) -> Any:
        if id(leaf) not in outer and (attributes := attributes_of(leaf)):
            return _with_objects_opened(attributes, (*outer, id(leaf)))
        return leaf if not outer or hasattr(leaf, "shape") or isinstance(leaf, PLAIN) else None

    return jax.tree.map(open_leaf, opened((tree,))[0])


def _filled(template: Template, results: Sequence[Any]) -> Any:
    kind, *fields, parts = template
    if kind in ("result", "constant"):
        return results[parts] if kind == "result" else parts
    values = [_filled(part, results) for part in parts]
    if kind == "dict":
        return dict(zip(fields[0], values, strict=True))
    return _namedtuple(*fields[0])(*values) if kind == "namedtuple" else values if kind == "list" else tuple(values)


_namedtuple: Any = functools.cache(collections.namedtuple)
