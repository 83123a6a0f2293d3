"""Parameter names, as producers record them."""

import ast
import json
import re
from collections.abc import Sequence
from typing import Any

from hlocall._ir import Path
from hlocall._reading.lexing import STRING, unquote

# `export` records each parameter's path in this attribute, as JSON: `[root, key, ...]`.
PATH_ATTRIBUTE = "hlocall.path"
# It names a function's pullback in this attribute of the function.
PULLBACK_ATTRIBUTE = "hlocall.vjp"
# It records the rest of a call in this attribute of the function, as JSON: `{"arguments": names, "results": template}`.
STRUCTURE_ATTRIBUTE = "hlocall.structure"
# And in this one, the pullback of the values that a custom rule computes, if that is another.
VALUE_PULLBACK_ATTRIBUTE = "hlocall.value_vjp"
# It says in this attribute of a function where the derivative comes from; see `_export/rules.py`.
GRADIENT_ATTRIBUTE = "hlocall.gradient"
# It stands for a key that was not recorded, on the path of a parameter that is never read. Any name matches it.
UNKNOWN_KEY = "<unknown>"

_LOCATION = re.compile(rf"loc\(({STRING})[()]")
_ROOT = re.compile(r"[^.\[]*")
_KEY = re.compile(r"""\.([^.\[]+)|\[('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")\]|\[<flat index (\d+)>\]|\[:?([^\]]*+)\]""")
_INTEGER = re.compile(r"-?[0-9]{1,18}")


def recorded_path(location: str, attribute: Any) -> Path | None:
    """A name is only a convenience, so one that cannot be read is no name."""
    try:
        if attribute is not None:
            root, *keys = json.loads(attribute)
            return Path(str(root), tuple(key if isinstance(key, int) else str(key) for key in keys))
        if (match := _LOCATION.match(location)) is None:
            return None
        name, is_julia, _ = unquote(match[1]).partition(" (path=")
        # Julia counts the entries of tuples and vectors from 1, and the Python that stands for them from 0.
        return _parse(name, 1 if is_julia else 0)
    except (ValueError, TypeError, SyntaxError):
        return None


def _parse(name: str, first_index: int) -> Path:
    """Read JAX's `params['fc'][0].weight` or Reactant's `arg2.fc.1.weight`."""
    root = _ROOT.findall(name)[0]
    keys: list[str | int] = []
    position = len(root)
    while position < len(name):
        if (match := _KEY.match(name, position)) is None:
            return Path(name)
        word = match[match.lastindex or 0]
        if match[2]:
            keys.append(ast.literal_eval(word))
        else:
            keys.append(int(word) - first_index if _INTEGER.fullmatch(word) else word)
        position = match.end()
    return Path(root, tuple(keys))


def tree_keys(path: Sequence[Any]) -> tuple[str | int, ...]:
    """The keys of a JAX key path: text for a string key or a field, a number for a position."""
    keys = (next((getattr(k, a) for a in ("key", "name", "idx") if hasattr(k, a)), k) for k in path)
    return tuple(key if isinstance(key, int) else str(key) for key in keys)
