"""Sorting by any comparator, which `lax.sort` does not take."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import batching, mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from hlocall._ir import Op, Trait
from hlocall._jax.small_primitives import batch_size, new_primitive
from hlocall._ops.custom_derivatives import differentiate_as
from hlocall._ops.evaluator import Region
from hlocall._ops.registry import rule


def _lower(ctx: Any, *operands: Any, comparator: Any, dimension: int, is_stable: bool) -> Any:
    """`comparator` takes two scalars from each operand."""
    sort = stablehlo.SortOp([x.type for x in operands], operands, dimension=dimension, is_stable=is_stable)
    types = [ir.RankedTensorType.get((), x.type.element_type) for x in operands for _ in "ab"]
    scalars = [aval.update(shape=()) for aval in ctx.avals_in for _ in "ab"]
    block = sort.comparator.blocks.append(*types)
    inner = ctx.replace(primitive=None, avals_in=scalars, avals_out=[scalars[0].update(dtype=np.dtype(bool))])
    with ir.InsertionPoint(block):
        stablehlo.return_(mlir.lower_fun(comparator, multiple_results=True)(inner, *block.arguments))
    return sort.results


def _batch(operands: Sequence[Array], axes: Sequence[int | None], *, dimension: int, **params: Any) -> Any:
    leading = map(batching.bdim_at_front, operands, axes, [batch_size(operands, axes)] * len(axes))
    return _sort_p.bind(*leading, dimension=dimension + 1, **params), [0] * len(operands)


_sort_p = new_primitive(
    "hlocall_sort", lambda *operands, **params: operands, multiple_results=True, lower=_lower, batch=_batch
)


@rule("stablehlo.sort", attributes="dimension is_stable", traits=Trait.COMBINES_ELEMENTS)
def sort(op: Op, comparator: Region, *inputs: Array) -> Sequence[Array]:
    shape, count, block = inputs[0].shape, len(inputs), comparator.block
    dimension = op.get("dimension", -1) % len(shape)
    if any(x.ndim for x in comparator.captures):
        raise NotImplementedError("its comparator reads an array from outside, where XLA allows only its arguments.")

    def compare(*scalars: Array) -> list[Array]:
        return Region(block, scalars[2 * count :: 2][: len(block.captures)])(*scalars[: 2 * count])

    def with_lax(inputs: Sequence[Array], captures: Sequence[Array], *extras: Array) -> list[Array]:
        operands = [*inputs, *(lax.broadcast(x, shape) for x in captures), *extras]
        # The values and their derivative come from two sorts, which must break ties alike.
        results = _sort_p.bind(*operands, comparator=compare, dimension=dimension, is_stable=True)
        return results[:count] + results[count + len(captures) :]

    def by_permutation(inputs: Sequence[Array], captures: Sequence[Array]) -> list[Array]:
        order = with_lax(*lax.stop_gradient((inputs, captures)), lax.broadcasted_iota(np.int32, shape, dimension))[-1]
        return [jnp.take_along_axis(x, order, dimension, mode="promise_in_bounds") for x in inputs]

    return differentiate_as(with_lax, by_permutation, inputs, comparator.captures)


_IGNORED = "aggregate_to_topk is_fallback recall_target reduction_input_size_override"


@rule("@ApproxTopK", attributes=f"reduction_dim:axis top_k:integer {_IGNORED}")
def approx_top_k(op: Op, comparator: Region, *operands: Array) -> Sequence[Array]:
    """The exact answer, which is what XLA gives too, except on a TPU."""
    axis = op["reduction_dim"]
    count = op.type.shape[axis] if op.type.shape[axis] >= 0 else op["top_k"]
    ordered = sort(op.replace(attributes={"dimension": axis}), comparator, *operands[: len(op.results)])
    return [lax.slice_in_dim(x, 0, count, axis=axis) for x in ordered]


@rule("chlo.top_k", "@mhlo.topk", attributes="k:integer largest is_stable")
def top_k(op: Op, operand: Array) -> Sequence[Array]:
    if op.get("largest", True):
        return lax.top_k(operand, op["k"])
    flip = lax.neg if op.type.kind == "f" else lax.bitwise_not
    values, indices = lax.top_k(flip(operand), op["k"])
    return flip(values), indices
