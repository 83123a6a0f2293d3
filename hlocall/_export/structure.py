"""The structure of a function's results, as data that JSON can hold, for a caller that wants them nested again."""

import itertools
from collections.abc import Mapping
from typing import Any

import jax

from hlocall._reading.names import tree_keys


def template_of(results: Any) -> tuple[Any, ...]:
    """A `Template`, as `_module/interface.py` describes it. Results are numbered as `jax.tree.leaves` lists them."""
    numbers = itertools.count()

    def template(node: Any) -> tuple[Any, ...]:
        if node is None:
            return "constant", None
        if jax.tree_util.all_leaves([node]):
            return "result", next(numbers)
        children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
        keys, parts = tuple(tree_keys(path)[0] for path, _ in children), tuple(template(x) for _, x in children)
        if isinstance(node, Mapping):
            return "dict", keys, parts
        if keys and all(isinstance(key, str) for key in keys):  # The fields of a named tuple or of a dataclass.
            return "namedtuple", (type(node).__name__, keys), parts
        return "list" if isinstance(node, list) else "tuple", parts

    return template(results)
