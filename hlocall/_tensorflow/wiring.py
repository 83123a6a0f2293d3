"""Gives a module from TensorFlow the parameters and the results that a bundle wants, in a new @main that calls it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxlib.mlir import ir

from hlocall._ir import DTYPE_NAMES
from hlocall._jax import jaxlib_compat

ALIASES = "mhlo.input_output_alias"  # It pairs each variable that a module writes with the result that it becomes.


@dataclasses.dataclass
class Wiring:
    """A module, and how its @main is connected to the flat parameters and results of the model."""

    module: ir.Module
    operands: list[int | np.ndarray]  # For each of its parameters, the index of one of the model's, or a constant.
    results: list[int]  # For each of the model's results, the index of one of its own.
    platforms: tuple[str, ...] = ()  # If there are several, its first parameter is an index into these.

    @property
    def main(self) -> Any:
        return ir.SymbolTable(self.module.operation)["main"]

    def operand_types(self) -> list[Any]:
        return list(self.main.attributes["function_type"].value.inputs)[len(self.platforms) > 1 :]

    def result_types(self) -> list[Any]:
        results = self.main.attributes["function_type"].value.results
        return [results[i] for i in self.results]

    def as_text(self, types: Sequence[str], zeros: dict[int, int] | None = None) -> str:
        """The rewired module, whose parameters have these types.

        `zeros` are further results. A key is a result's place, and its value the parameter whose shape it has.
        """
        with self.module.context, ir.Location.unknown():
            inner, has_index = self.main, len(self.platforms) > 1
            inner_type = inner.attributes["function_type"].value
            inner.attributes["sym_name"] = ir.StringAttr.get("hlocall.model")
            inner.attributes["sym_visibility"] = ir.StringAttr.get("private")
            parameters = [*inner_type.inputs[:has_index], *map(ir.Type.parse, types)]
            outer = ir.Operation.create("func.func", regions=1, ip=ir.InsertionPoint(self.module.body))
            block = outer.regions[0].blocks.append(*parameters)
            args = list(block.arguments)[has_index:]
            with ir.InsertionPoint(block):
                pairs = zip(self.operands, inner_type.inputs[has_index:], strict=True)
                operands = [_cast(args[x], type) if isinstance(x, int) else _constant(x, type) for x, type in pairs]
                callee: Any = {"callee": ir.FlatSymbolRefAttr.get("hlocall.model")}
                call = ir.Operation.create(
                    "func.call", inner_type.results, [*block.arguments[:has_index], *operands], callee
                )
                results = [call.results[i] for i in self.results]
                for place, like in sorted((zeros or {}).items()):
                    results.insert(place, _zeros_like(args[like]))
                ir.Operation.create("func.return", operands=results)
            outer.attributes["sym_name"] = ir.StringAttr.get("main")
            outer.attributes["function_type"] = ir.TypeAttr.get(
                ir.FunctionType.get(parameters, [y.type for y in results])
            )
            if has_index:
                tables = [inner.attributes["arg_attrs"][0], *(ir.DictAttr.get({}) for _ in args)]
                outer.attributes["arg_attrs"] = ir.ArrayAttr.get(tables)
            if ALIASES in self.module.operation.attributes:
                del self.module.operation.attributes[ALIASES]
            return str(self.module)


def parse(source: str | bytes) -> ir.Module:
    """Text from TensorFlow's compiler, or a portable artifact from JAX."""
    context = jaxlib_compat.new_context()
    if isinstance(source, str):
        return ir.Module.parse(source, context)
    return jaxlib_compat.deserialize_portable_artifact(source, context=context)


def tensor_type(array: np.ndarray, is_dynamic: bool = False) -> str:
    sizes = ["?" if is_dynamic else str(size) for size in array.shape]
    return f"tensor<{'x'.join([*sizes, DTYPE_NAMES[array.dtype]])}>"


def _cast(value: ir.Value, type: ir.Type) -> ir.Value:
    """A static size may stand for a dynamic one, and a placeholder of booleans for one of integers."""
    return value if value.type == type else ir.Operation.create("stablehlo.convert", [type], [value]).result


def _constant(array: np.ndarray, type: ir.Type) -> ir.Value:
    static = ir.Type.parse(tensor_type(array))
    value = (
        ir.DenseElementsAttr.get(np.ascontiguousarray(array), type=static)
        if array.dtype != bool
        else ir.DenseElementsAttr.get(array.copy())
    )
    return _cast(ir.Operation.create("stablehlo.constant", [static], attributes={"value": value}).result, type)


def _zeros_like(like: Any) -> ir.Value:
    element = like.type.element_type
    zero = (
        f"#complex.number<:{element.element_type} 0.0, 0.0>"
        if isinstance(element, ir.ComplexType)
        else f"0.0 : {element}"
    )
    return ir.Operation.create("chlo.constant_like", [like.type], [like], {"value": ir.Attribute.parse(zero)}).result
