"""Ops that JAX has no function for, passed on to XLA as they are."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import mlir
from jaxlib.mlir import ir

from hlocall._ir import Op
from hlocall._jax.small_primitives import new_primitive
from hlocall._jax.utils import merge_lists, unmarked
from hlocall._ops.custom_derivatives import undifferentiable


def _abstract(*operands: Any, types: Any, **params: Any) -> list[Any]:
    return [jax.core.ShapedArray(*type) for type in types]


def _lower(ctx: Any, *operands: Any, name: str, attributes: Any, types: Any) -> Any:
    results = [ir.RankedTensorType.get(shape, mlir.dtype_to_ir_type(dtype)) for shape, dtype in types]
    parsed = {key: ir.Attribute.parse(text) for key, text in attributes}
    return ir.Operation.create(name, results, operands, parsed).results


def _batch(operands: Sequence[Array], axes: Sequence[int | None], **params: Any) -> Any:
    """Nothing is known of how the op treats an extra axis, so it runs once for each row."""
    is_mapped = [axis is not None for axis in axes]
    stacks = [jnp.moveaxis(x, axis, 0) for x, axis in zip(operands, axes, strict=True) if axis is not None]
    shared = unmarked(operands, is_mapped)
    results = lax.map(lambda rows: _opaque_p.bind(*merge_lists(is_mapped, shared, rows), **params), stacks)
    return results, [0] * len(results)


_opaque_p = new_primitive("hlocall_opaque", _abstract, multiple_results=True, lower=_lower, batch=_batch)


def opaque(op: Op, name: str, attributes: Mapping[str, str], operands: Sequence[Array]) -> Sequence[Array]:
    """The results of the MLIR op `name`, given its printed attributes. They have the types of `op`'s."""
    types = tuple((result.shape, result.type.dtype) for result in op.results)
    params = {"name": name, "attributes": tuple(attributes.items()), "types": types}
    return undifferentiable(op.origin, lambda *operands: _opaque_p.bind(*operands, **params), *operands)
