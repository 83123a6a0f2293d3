"""Finds what a dynamic module leaves open: the shapes of results, and the values of sizes."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from hlocall._errors import ShapeError, UnsupportedError
from hlocall._ir import Builder, Op, Trait, Type, Value, subgraph
from hlocall._ir.types import listed
from hlocall._jax import compat
from hlocall._ops import RULES, Region, apply, evaluate

_SCALAR_OPERANDS = {"stablehlo.select": (0,), "stablehlo.clamp": (0, 2)}  # The operands that may have rank 0.


def add_inferred(builder: Builder, op: Op) -> Sequence[Value]:
    """Add an op whose operands are static, but whose results are as the module declares them."""
    shapes = _result_shapes(op)
    types = [value.type.with_shape(shape) for value, shape in zip(op.results, shapes, strict=False)]
    check_types(op, op.results, types)
    return builder.add(op.replace(results=tuple(map(Value, types))))


def check_types(op: Op, declared: Sequence[Value], actual: Sequence[Type]) -> None:
    pairs = list(zip(declared, actual, strict=False))
    if len(declared) != len(actual) or not all(d.type.admits(a.shape) and d.type.dtype == a.dtype for d, a in pairs):
        wanted = listed(value.type for value in declared)
        raise ShapeError(f"With these arguments {op.origin} has {listed(actual)} where the module declares {wanted}.")


def _result_shapes(op: Op) -> list[tuple[int, ...]]:
    if op.name not in RULES:
        return [value.shape for value in op.results]  # It is about to be reported as unsupported.
    if op.has(Trait.ELEMENTWISE):
        # Not left to `lax`, which would stretch a size of 1.
        optional = _SCALAR_OPERANDS.get(op.name, ())
        shapes = {x.shape for position, x in enumerate(op.operands) if x.shape or position not in optional}
        if len(shapes) != 1:
            types = listed(value.type for value in op.operands)
            raise ShapeError(f"With these arguments the operands of {op.origin} have different sizes: {types}.")
        return list(shapes)
    if op.name == "stablehlo.reshape" and op.type.is_static and op.type.size != op.operands[0].type.size:
        raise ShapeError(f"With these arguments {op.origin} is asked to make a {op.type} of a {op.operands[0].type}.")

    def abstract(values: Sequence[Value]) -> tuple[Any, ...]:
        return tuple(jax.ShapeDtypeStruct(value.shape, value.type.dtype) for value in values)

    regions = [Region(region, abstract(region.captures)) for region in op.regions]
    with jax.enable_x64(True):
        results = jax.eval_shape(lambda *args: apply(op, *args), regions, abstract(op.operands))
    return [result.shape for result in results]


def constant_value(builder: Builder, value: Value) -> np.ndarray | None:
    """The content of a value that depends on constants alone."""
    if value.is_constant:
        return value.array
    block = subgraph((), [value], builder.definitions)
    if block.captures or not all(op.name in RULES for op in block.ops):
        return None
    with compat.eval_context(), jax.enable_x64(True):
        return np.asarray(jax.jit(lambda: evaluate(block, ()))()[0])


def sizes(builder: Builder, op: Op, value: Value) -> Any:
    """An operand that decides a shape, as a Python int or nested lists of them."""
    if (array := constant_value(builder, value)) is None:
        raise data_dependent(f"The shape of the result of {op.origin} depends on data")
    return array.tolist()


def data_dependent(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"{what}, which JAX cannot express. Export the model with a fixed size there, padding and masking if need be."
    )


def add_as(builder: Builder, op: Op, name: str, operands: Sequence[Value], **attributes: Any) -> Sequence[Value]:
    """Add the op again under another name, with the attributes that the new one shares."""
    shared = {key: value for key, value in op.attributes.items() if key in RULES[name].attributes}
    return add_inferred(builder, op.replace(name=name, operands=tuple(operands), attributes=shared | attributes))
