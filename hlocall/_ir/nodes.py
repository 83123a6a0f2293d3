"""Values, ops, blocks and functions. Nothing here is changed once built, and nothing holds an MLIR or a JAX object.

Unlike in MLIR, constants are values and not ops, tuples are flattened, and tokens have no value at all.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from hlocall._ir.traits import TRAITS, Trait
from hlocall._ir.types import Type, is_wide


class Value:
    """An SSA value, equal only to itself. A splat keeps one element in `data`, whatever its shape."""

    __slots__ = ("data", "name", "type")

    def __init__(self, type: Type, data: np.ndarray | None = None, name: str | None = None) -> None:
        self.type = type
        self.data = data
        self.name = name  # Of a constant, as it was read. Copies need not keep it.

    @classmethod
    def of(cls, array: Any) -> Value:
        """A constant."""
        array = np.asarray(array)
        is_splat = array.size == 1 or (array.size > 1 and not any(array.strides))
        return cls(Type.of(array), np.array(array[(0,) * array.ndim]) if is_splat else array)

    @classmethod
    def full(cls, type: Type, fill: Any) -> Value:
        return cls(type, np.asarray(fill, type.dtype))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type.shape

    @property
    def is_constant(self) -> bool:
        return self.data is not None

    @property
    def splat(self) -> Any:
        """The one element of a splat constant, or None."""
        return self.data[()] if self.data is not None and self.data.ndim == 0 else None

    @property
    def array(self) -> np.ndarray:
        """A constant at its full shape. For a splat this is a view that takes no memory."""
        assert self.data is not None
        return self.data if self.data.shape == self.shape else np.broadcast_to(self.data, self.shape)

    @property
    def is_floating(self) -> bool:
        """Whether it is real or complex, and so can have a derivative."""
        return self.type.kind in "fc"


def as_tuples(value: Any) -> Any:
    """Nested lists in the form that an attribute has."""
    return tuple(map(as_tuples, value)) if isinstance(value, list) else value


class Symbol(str):
    """An attribute that names a function."""


class Origin(NamedTuple):
    """Where an op stands in the user's module. Ops that replace it keep its origin."""

    name: str
    function: str
    line: int | None  # Binary modules have no lines.
    calls: tuple[int, ...] = ()  # A number for each call that the op was inlined from, the outermost first.

    @property
    def is_verified(self) -> bool:
        """Whether MLIR has checked the op against its specification. It knows nothing of a custom call's target."""
        return self.name.startswith("stablehlo.") and " " not in self.name

    @property
    def place(self) -> str:
        name = self.function.encode(errors="backslashreplace").decode()  # A symbol need not be UTF-8, as a scope must.
        return f"{name}:{self.line}" if self.line else name

    def __str__(self) -> str:
        return f"{self.name} (line {self.line})" if self.line else f"{self.name} (in @{self.function})"


@dataclasses.dataclass(frozen=True, slots=True, eq=False, repr=False)
class Op:
    name: str
    operands: tuple[Value, ...]
    results: tuple[Value, ...]
    attributes: Mapping[str, Any]
    regions: tuple[Block, ...]
    origin: Origin

    @classmethod
    def unary(cls, name: str, operand: Value, result: Value, origin: Origin, **attributes: Any) -> Op:
        return cls(name, (operand,), (result,), attributes, (), origin)

    def __getitem__(self, attribute: str) -> Any:
        return self.attributes[attribute]

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.attributes.get(attribute, default)

    def has(self, trait: Trait) -> bool:
        return trait in TRAITS.get(self.name, Trait.NONE)

    def replace(self, **changes: Any) -> Op:
        return dataclasses.replace(self, **changes)

    def with_attributes(self, **more: Any) -> Op:
        return self.replace(attributes={**self.attributes, **more})

    @property
    def type(self) -> Type:
        """The type of the first result."""
        return self.results[0].type

    @property
    def uses(self) -> tuple[Value, ...]:
        """The operands, then what the regions read from around them."""
        return self.operands + tuple(value for region in self.regions for value in region.captures)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Block:
    """A function's or a region's body. Calls to one function share one block."""

    args: tuple[Value, ...]
    ops: tuple[Op, ...]
    results: tuple[Value, ...]
    name: str = ""  # That of the function whose body this is.

    def replace(self, **changes: Any) -> Block:
        return dataclasses.replace(self, **changes)

    @functools.cached_property
    def captures(self) -> tuple[Value, ...]:
        """The values, constants aside, that are used here and defined outside."""
        defined = {*self.args, *(result for op in self.ops for result in op.results)}
        used = (*(value for op in self.ops for value in op.uses), *self.results)
        return tuple(dict.fromkeys(value for value in used if value.data is None and value not in defined))

    @functools.cached_property
    def definitions(self) -> dict[Value, Op]:
        """For each result of this block's own ops, the op that gives it."""
        return {result: op for op in self.ops for result in op.results}

    def unguarded(self, value: Value) -> Value:
        """The operand of the guard that gives this value, or else the value itself."""
        op = self.definitions.get(value)
        return op.operands[-1] if op and op.has(Trait.GUARD) else value

    def blocks(self) -> Iterator[Block]:
        """This block and each one under it, once."""
        seen, pending = {self}, [self]
        while pending:
            block = pending.pop()
            yield block
            for op in block.ops:
                fresh = [region for region in op.regions if region not in seen]
                seen.update(fresh)
                pending += fresh

    @functools.cached_property
    def is_wide(self) -> bool:
        """Whether JAX needs `jax_enable_x64` for a value in or under this block."""
        return any(is_wide(x.type.dtype) for x in self.values())

    def walk(self) -> Iterator[Op]:
        return (op for block in self.blocks() for op in block.ops)

    def values(self) -> Iterator[Value]:
        """Every value in and under this block, some more than once."""
        for block in self.blocks():
            yield from block.args + block.results
            for op in block.ops:
                yield from op.operands + op.results


class Path(NamedTuple):
    """A parameter as its producer names it: `params['fc'][0]` has the root "params" and the keys ("fc", 0)."""

    root: str
    keys: tuple[str | int, ...] = ()


@dataclasses.dataclass(frozen=True, eq=False)
class Function:
    """A body, and what its producer recorded about calling it. Once linked, it holds all that it calls."""

    body: Block
    is_public: bool
    paths: tuple[Path | None, ...]  # One for each of the body's arguments.
    platform_index: Value | None = None  # The value through which `jax.export` picks a platform's code.
    hoisted: int = 0  # How many of the arguments stand for constants whose values JAX left out of the module.
    pullback: str | bool = False  # The function of the module that is its pullback, or True if its `Exported` has one.
    value_pullback: str = ""  # The pullback of the values that its custom rule computes, if that is another.
    structure: str = ""  # What `export` recorded of its arguments and results, as JSON.
    gradient: str = ""  # What `export` recorded of its derivative rule.
    module_name: str = ""
    devices: int = 1  # How many replicas and partitions its module was lowered for.
    platforms: tuple[str, ...] = ()  # The names that `platform_index` counts, once linked and if they are known.

    @property
    def name(self) -> str:
        return self.body.name


@dataclasses.dataclass(frozen=True)
class ParsedModule:
    """All that one source holds, before an entry function is chosen."""

    functions: Mapping[str, Function]
    registrations: tuple[Op, ...]  # The module's `enzymexla.lowering.register` ops.
    platforms: tuple[str, ...] = ()
