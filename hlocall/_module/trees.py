"""Opens arguments down to their leaves, and closes them again."""

import collections
import contextlib
import copyreg
import enum
import logging
import re
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np
import optree

from hlocall._errors import BindingError
from hlocall._module.signature import dotted, is_keyed
from hlocall._reading.names import tree_keys

_NAMESPACE = "hlocall"


class Leaf(NamedTuple):
    """A leaf's place among the arguments."""

    argument: int | None  # None for a keyword, whose name is the first of its keys.
    keys: tuple[str | int, ...]
    where: str  # As Python would spell it.
    is_numbered: bool = False  # Whether one of its keys is a dict's, and so no position.
    sorted_depths: tuple[int, ...] = ()  # Which of its keys belong to containers with no order but that of sorting.

    @property
    def name(self) -> str | None:
        return dotted(self.keys) if is_keyed(self.keys) else None

    @classmethod
    def all_of(cls, tree: Any) -> list["Leaf"]:
        """The leaves of the structure of a tuple of arguments and a dict of keywords."""
        args, named = tree.unflatten(range(tree.num_leaves))
        keystr = jax.tree_util.keystr
        return [
            *(
                cls(i, tree_keys(path), f"args[{i}]{keystr(path)}", any(map(_is_dict_key, path)), depths)
                for i, arg in enumerate(args)
                for path, depths in _paths(arg)
            ),
            *(cls(None, tree_keys(p), p[0].key + keystr(p[1:])) for p, _ in jax.tree.leaves_with_path(named)),
        ]


def _is_dict_key(key: Any) -> bool:
    return isinstance(key, jax.tree_util.DictKey)


def _paths(node: Any, path: Any = (), depths: tuple[int, ...] = ()) -> Iterator[tuple[Any, tuple[int, ...]]]:
    """The path of each leaf, with its `sorted_depths`."""
    if jax.tree_util.all_leaves([node]):
        yield path, depths
        return
    children = jax.tree.leaves_with_path(node, is_leaf=lambda x: x is not node)
    keys = [(isinstance(key, str), key) for steps, _ in children for key in tree_keys(steps)]
    is_dict = not isinstance(node, collections.OrderedDict) and all(_is_dict_key(key) for (key,), _ in children)
    is_sorted = is_dict and (isinstance(node, dict) or keys == sorted(keys))
    for steps, child in children:
        yield from _paths(child, path + steps, (*depths, len(path)) if is_sorted else depths)


def array_number(key: object) -> int | None:
    """The position that NumPy's and Reactant's files write as the key `arr_3`."""
    match = re.fullmatch(r"arr_([0-9]{1,18})", key) if isinstance(key, str) else None
    return match and int(match[1])


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def attributes_of(x: Any) -> dict[str, Any] | None:
    """The attributes of an object that only holds data, such as a cache. None for anything else."""
    if hasattr(x, "__array__") or callable(x) or isinstance(x, enum.Enum | ModuleType | logging.Logger):
        return None
    slots = {name: getattr(x, name) for name in copyreg._slotnames(type(x)) if hasattr(x, name)}  # type: ignore[attr-defined]
    return {**getattr(x, "__dict__", {}), **slots} or None


def opened(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """The same arguments, with the containers that JAX takes for leaves turned into dicts and lists."""
    return jax.tree.map(_open, args)


def _open(leaf: Any) -> Any:
    if isinstance(leaf, collections.OrderedDict):  # A subclass, as JAX opens the class itself.
        return opened((collections.OrderedDict(leaf),))[0]
    if isinstance(leaf, np.lib.npyio.NpzFile) and None not in map(array_number, leaf):
        return collections.OrderedDict((key, leaf[key]) for key in sorted(leaf, key=lambda key: array_number(key) or 0))
    if isinstance(leaf, Mapping):
        return opened((dict(leaf),))[0]
    if optree.tree_is_leaf(leaf, namespace=_NAMESPACE):
        return opened((list(leaf),))[0] if isinstance(leaf, list | tuple) else leaf
    children, _, entries, _ = optree.tree_flatten_one_level(leaf, namespace=_NAMESPACE)
    return opened((collections.OrderedDict(zip(entries, children, strict=True)),))[0]


def _contents(container: Any) -> list[tuple[Any, int]]:
    items = container.items() if isinstance(container, Mapping) else enumerate(container)
    return [(key, id(item)) for key, item in items]


def restored(example: Any, opened: Any) -> Any:
    """The arrays of `opened` in the containers of `example`, whose dicts keep their order, as in a plain call."""

    def restore(container: Any, part: Any) -> Any:
        if not isinstance(part, Mapping | list | tuple):
            return part
        if isinstance(container, Mapping):
            plain: Any = {key: restored(container[key], part[key]) for key in container}
        elif optree.tree_is_leaf(container):
            plain = list(map(restored, container, part))
        else:
            children, metadata, _, rebuild = optree.tree_flatten_one_level(container)
            parts = part.values() if isinstance(part, Mapping) else part
            return rebuild(metadata, list(map(restored, children, parts)))
        # Not every class is made from its contents: an NpzFile is made from a file.
        with contextlib.suppress(Exception):
            if _contents(rebuilt := type(container)(plain)) == _contents(plain):
                return rebuilt
        return plain

    return jax.tree.map(restore, example, opened, is_leaf=lambda node: type(node) is dict)


def flatten(args: tuple[Any, ...]) -> tuple[list[Any], Any]:
    try:
        return jax.tree_util.tree_flatten(args)
    except (TypeError, ValueError) as error:
        raise BindingError(f"The arguments are not pytrees that JAX can open: {error}") from error
