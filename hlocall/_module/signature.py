"""A module's parameters and results as its caller sees them."""

import dataclasses
import functools
import inspect
from collections.abc import Container, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hlocall._errors import BindingError
from hlocall._ir import DYNAMIC, Block, Function, Path, Type, Value, backward_slice, is_wide
from hlocall._module.producers import Producer, producer_of
from hlocall._options import Options
from hlocall._precision import boundary_types


@dataclasses.dataclass(frozen=True)
class Entry:
    """A parameter or a result. `name` is None if the module records none, and so is a dynamic size in `shape`."""

    name: str | None
    shape: tuple[int | None, ...]
    dtype: np.dtype

    def __str__(self) -> str:
        type = Type(tuple(DYNAMIC if size is None else size for size in self.shape), self.dtype)
        return str(type) if self.name is None else f"{self.name}: {type}"


def check_layout(layout: object) -> None:
    if layout not in ("row", "col", None):
        raise BindingError(f'layout must be "row" or "col", not {layout!r}.')


def positional_parameters(function: Any) -> tuple[str, ...]:
    """The names of a Python function's positional parameters, as far as they are known."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # Some built-in functions have no signature.
        return ()
    return tuple(p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))


def seen_dtype(options: Options, dtype: np.dtype) -> np.dtype:
    """The type that a parameter or a result has after `astype`."""
    return boundary_types(*options.float_types).get(dtype, dtype) if options.float_types else dtype


def dotted(keys: Iterable[str | int]) -> str:
    return ".".join(map(str, keys))


def is_keyed(keys: Iterable[str | int]) -> bool:
    """Whether a path makes a name. Positions alone do not."""
    return any(isinstance(key, str) for key in keys)


def name_of(path: Path) -> str:
    return dotted(path.keys if is_keyed(path.keys) else (path.root, *path.keys))


class Parameter(NamedTuple):
    type: Type  # With its axes in the caller's order.
    path: Path | None
    is_ignored: bool  # Whether it has 64 bits that nothing reads, so that fewer will do.
    other_dtype: np.dtype  # It takes this type too: that of `astype`, if it was spared.

    @property
    def name(self) -> str | None:
        return self.path and name_of(self.path)

    @property
    def is_keyed(self) -> bool:
        return self.path is not None and is_keyed(self.path.keys)

    @property
    def aliases(self) -> list[str]:
        """Its other names: as one of a function's `*args`, and in a dict that holds all of the arguments."""
        if self.path is None:
            return []
        root, keys = self.path
        return [dotted((root, *keys)), *([dotted(keys[1:])] if is_keyed(keys) and isinstance(keys[0], int) else [])]


@dataclasses.dataclass(frozen=True)
class Signature:
    function: str
    parameters: tuple[Parameter, ...]
    results: tuple[Type, ...]
    is_column_major: bool
    producer: Producer

    @classmethod
    def of(cls, function: Function, options: Options, has_pullback: bool = True) -> "Signature":
        """A pullback may read a parameter that its function does not."""

        def seen(values: Sequence[Value], kept: Container[int]) -> list[Type]:
            step = -1 if options.is_column_major else 1
            dtypes = (x.type.dtype if i in kept else seen_dtype(options, x.type.dtype) for i, x in enumerate(values))
            return [Type(x.shape[::step], dtype) for x, dtype in zip(values, dtypes, strict=True)]

        args = function.body.args
        ignored = set() if has_pullback else _unread(function.body, {x for x in args if is_wide(x.type.dtype)})
        types, narrow = seen(args, options.kept_types[0]), (seen_dtype(options, x.type.dtype) for x in args)
        parameters = tuple(map(Parameter, types, function.paths, (x in ignored for x in args), narrow))
        results = tuple(seen(function.body.results, options.kept_types[1]))
        return cls(function.name, parameters, results, options.is_column_major, producer_of(function.module_name))

    @functools.cached_property
    def inputs(self) -> tuple[Entry, ...]:
        return tuple(_entry(parameter.name, parameter.type) for parameter in self.parameters)

    @functools.cached_property
    def outputs(self) -> tuple[Entry, ...]:
        return tuple(_entry(None, type) for type in self.results)

    def describe(self, index: int) -> str:
        name = self.parameters[index].name
        return f"parameter {index}{f' ({name})' if name else ''} of @{self.function}"


def _unread(body: Block, args: set[Value]) -> set[Value]:
    if not args:
        return args
    roots = [*body.results, *(x for op in body.ops if not op.results for x in op.uses)]
    return args - {*roots, *(x for op in backward_slice(roots, body.definitions) for x in op.uses)}


def _entry(name: str | None, type: Type) -> Entry:
    return Entry(name, tuple(None if size == DYNAMIC else size for size in type.shape), type.dtype)
