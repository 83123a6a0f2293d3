"""What each op does to a bounded array, so that the padding reaches neither a value nor a gradient.

An elementwise op keeps padding in its place, so it gets no mask, which would hide an idiom. Any other has its operands
masked, which keeps their padding out of its results, and its results masked, which does the same for cotangents.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from hlocall._errors import ShapeError
from hlocall._ir import DYNAMIC, Block, Builder, Op, Trait, Value
from hlocall._ops import Rule, expansion
from hlocall._ops.contraction import conv_numbers, dot_numbers
from hlocall._ops.registry import rule
from hlocall._shapes import bounded_arrays
from hlocall._shapes.bounded_arrays import LENGTH, Lengths, bounded, length, lengths_of, masked, positions
from hlocall._shapes.inference import add_inferred

Results = Sequence[Value] | None  # None if the op cannot work on these bounded operands.

_BOUNDED_RULES: dict[str, Rule] = {}


def _bounded_rule(*names: str) -> Callable[[Callable[..., Results]], Callable[..., Results]]:
    return rule(*(name if "." in name else f"stablehlo.{name}" for name in names), table=_BOUNDED_RULES)


def add_bounded(builder: Builder, op: Op) -> Results:
    """The results of an op that has a bounded operand and can take it."""
    if not any(map(lengths_of, op.operands)):
        return None
    if op.name == "stablehlo.set_dimension_size":
        return set_dimension_size(builder, op, *op.operands)
    if op.has(Trait.ELEMENTWISE):
        return _elementwise(builder, op, *op.operands)
    return _BOUNDED_RULES[op.name].function(builder, op, *op.operands) if op.name in _BOUNDED_RULES else None


def _bound(x: Value) -> list[int]:
    """The shape of a declared value's buffer."""
    return [bound if size == DYNAMIC else size for size, bound in zip(x.shape, x.type.bounds or x.shape, strict=True)]


def _add(b: Builder, op: Op, operands: Sequence[Value], **changes: Any) -> Sequence[Value]:
    results = tuple(Value(x.type.with_shape(_bound(x))) for x in op.results)
    return add_inferred(b, op.replace(operands=tuple(operands), results=results, **changes))


def _masked_results(b: Builder, op: Op, results: Sequence[Value], lengths: Lengths) -> list[Value]:
    return [bounded(op, masked(b, x, lengths), lengths) for x in results]


def _with_zero_padding(b: Builder, op: Op, lengths: Lengths) -> list[Value]:
    """For an op to which zeros in its operands' padding make no difference."""
    return _masked_results(b, op, _add(b, op, [masked(b, x) for x in op.operands]), lengths)


def _moved(lengths: Lengths, axes: Sequence[int], offset: int = 0) -> Lengths:
    """The lengths of the axes that survive, where `axes` lists them in their new order."""
    return {offset + axes.index(axis): size for axis, size in lengths.items() if axis in axes}


def _others(x: Value, axes: Iterable[int]) -> list[int]:
    return sorted({*range(len(x.shape))} - {*axes})


def _joint(b: Builder, operands: Iterable[Value]) -> Lengths:
    """The lengths of arrays that go together. One that is not bounded is as long as the others."""
    joint: Lengths = {}
    for x in operands:
        for axis, size in lengths_of(x).items():
            joint[axis] = size if joint.get(axis, size) is size else b.apply("maximum", joint[axis], size)
    return joint


def _missing(x: Value) -> float:
    """What is read past an array's end, where TensorFlow would stop with an error."""
    return np.nan if x.type.kind in "fc" else 0


@expansion("stablehlo.set_dimension_size", attributes="dimension")
def set_dimension_size(b: Builder, op: Op, operand: Value, size: Value) -> Sequence[Value]:
    axis = op["dimension"]
    if size.is_constant and not 0 <= size.splat <= operand.shape[axis]:
        raise ShapeError(f"{op.origin} gives a {operand.type} the size {size.splat}, which it cannot hold.")
    buffer, lengths = masked(b, operand), lengths_of(operand) | {axis: size}
    if size.is_constant and (size.splat == operand.shape[axis] or _bound(op.results[0])[axis] != operand.shape[axis]):
        buffer = bounded_arrays.without_padding(b, bounded(op, buffer, {axis: lengths.pop(axis)}))
    return _masked_results(b, op, [buffer], lengths)


@_bounded_rule("get_dimension_size")
def _get_dimension_size(b: Builder, op: Op, operand: Value) -> Results:
    return [length(operand, op["dimension"])]


def _elementwise(b: Builder, op: Op, *operands: Value) -> Results:
    lengths, shape = _joint(b, operands), max(x.shape for x in operands)

    def aligned(x: Value) -> Value:
        buffer = bounded_arrays.buffer_of(x) if x.shape else b.broadcast(x, shape)
        if lengths_of(x) == lengths or buffer.is_constant:
            return buffer
        for axis, size in lengths_of(x).items():
            if size is not lengths[axis]:  # As in XLA, a length of 1 stretches to that of the other operands.
                first = b.slice(buffer, [range(1 if a == axis else n) for a, n in enumerate(x.shape)])
                stretched = b.broadcast(first, x.shape, range(len(x.shape)))
                buffer = masked(b, buffer, {axis: size}, b.select(b.compare(size, "EQ", 1), stretched, _missing(x)))
        return masked(b, buffer, lengths)

    return [bounded(op, _add(b, op, list(map(aligned, operands)))[0], lengths)]


@_bounded_rule("broadcast_in_dim")
def _broadcast(b: Builder, op: Op, operand: Value) -> Results:
    return _with_zero_padding(b, op, {op["broadcast_dimensions"][axis]: n for axis, n in lengths_of(operand).items()})


@_bounded_rule("transpose")
def _transpose(b: Builder, op: Op, operand: Value) -> Results:
    return _with_zero_padding(b, op, _moved(lengths_of(operand), op["permutation"]))


@_bounded_rule("reshape", "dynamic_reshape")
def _reshape(b: Builder, op: Op, operand: Value, output_shape: Value | None = None) -> Results:
    shape, before = _bound(op.results[0]), lengths_of(operand)
    axes = [axis for axis, size in enumerate(op.type.shape) if size == DYNAMIC]
    old, new = ([axis for axis, size in enumerate(sizes) if size != 1] for sizes in (operand.shape, shape))
    keeps_axes = [operand.shape[axis] for axis in old] == [shape[axis] for axis in new] and before.keys() <= {*old}
    if DYNAMIC in shape or not axes:
        return None
    if output_shape:
        wanted = b.convert(output_shape, LENGTH.dtype)
        lengths = {axis: b.element(wanted, axis) for axis in axes}
    elif keeps_axes:
        lengths = {new[old.index(axis)]: size for axis, size in before.items()}
    elif len(axes) == 1:
        sizes = (length(operand, axis) for axis in range(len(operand.shape)))
        total = functools.reduce(functools.partial(b.apply, "multiply"), sizes)
        lengths = {axes[0]: b.apply("divide", total, math.prod(shape) // shape[axes[0]])}
    else:
        return None
    buffer = masked(b, operand)
    if keeps_axes and {new[old.index(axis)] for axis in before} == lengths.keys():
        return _masked_results(b, op, [b.reshape(buffer, shape)], lengths)
    # Each entry's place among those that exist, and from that its place in the operand's buffer.
    place = source = Value.full(LENGTH.with_shape(shape), 0)
    for axis, size in enumerate(shape):
        place = b.apply("add", b.apply("multiply", place, lengths.get(axis, size)), positions(b, shape, axis))
    for axis in reversed(range(len(operand.shape))):
        count = b.apply("maximum", length(operand, axis), 1)
        offset = b.apply("multiply", b.apply("remainder", place, count), math.prod(operand.shape[axis + 1 :]))
        source = b.apply("add", source, offset)
        place = b.apply("divide", place, count)
    flat = b.reshape(buffer, [operand.type.size])
    numbers = {"collapsed_slice_dims": (0,), "start_index_map": (0,), "index_vector_dim": len(shape)}
    result = b.emit("gather", [flat, source], flat.type.with_shape(shape), dimension_numbers=numbers, slice_sizes=(1,))
    return _masked_results(b, op, [result], lengths)


def _strides_in(b: Builder, size: Value, start: int, stride: int) -> Value:
    """The length of `range(start, size, stride)`."""
    return b.apply("divide", b.apply("maximum", b.apply("add", size, stride - 1 - start), 0), stride)


@_bounded_rule("slice")
def _slice(b: Builder, op: Op, operand: Value) -> Results:
    lengths: Lengths = {}
    fixed: Lengths = {}
    for axis, size in lengths_of(operand).items():
        start, limit, stride = (op[name][axis] for name in ("start_indices", "limit_indices", "strides"))
        if op.type.shape[axis] != DYNAMIC and start > 0 and limit == operand.shape[axis]:
            return None  # TensorFlow counts `x[-1]` from the bound, and so reads the padding.
        count = _strides_in(b, b.apply("minimum", size, limit), start, stride)
        (lengths if op.type.shape[axis] == DYNAMIC else fixed)[axis] = count
    (result,) = _add(b, op, [masked(b, operand)])
    return _masked_results(b, op, [masked(b, result, fixed, _missing(result))], lengths)


@_bounded_rule("dynamic_slice")
def _dynamic_slice(b: Builder, op: Op, operand: Value, *start_indices: Value) -> Results:
    spanned = {a: n for a, n in lengths_of(operand).items() if op["slice_sizes"][a] == operand.shape[a]}
    return _with_zero_padding(b, op, spanned)


@_bounded_rule("dynamic_update_slice")
def _dynamic_update_slice(b: Builder, op: Op, operand: Value, update: Value, *start_indices: Value) -> Results:
    if any(update.shape[axis] != operand.shape[axis] for axis in lengths_of(update)):
        return None
    old = masked(b, operand)
    (new,) = _add(b, op, [old, masked(b, update), *start_indices])
    return _masked_results(b, op, [masked(b, new, lengths_of(update), old)], lengths_of(operand))


@_bounded_rule("concatenate")
def _concatenate(b: Builder, op: Op, *inputs: Value) -> Results:
    axis, lengths = op["dimension"], _joint(b, inputs)
    (result,) = _add(b, op, [masked(b, x) for x in inputs])
    if axis in lengths:  # Each input is written again, over the padding of the one before.
        zero = lengths[axis] = Value.full(LENGTH, 0)
        for x in inputs:
            starts = [lengths[axis] if a == axis else zero for a in range(len(x.shape))]
            result = b.emit("dynamic_update_slice", [result, masked(b, x), *starts], result.type)
            lengths[axis] = b.apply("add", lengths[axis], length(x, axis))
    return _masked_results(b, op, [result], lengths)


def _extended(b: Builder, size: Value, low: int, high: int, dilation: int) -> Value:
    gaps = b.apply("multiply", b.apply("maximum", b.apply("subtract", size, 1), 0), dilation - 1)
    return b.apply("maximum", b.apply("add", b.apply("add", size, gaps), low + high), 0)


@_bounded_rule("pad")
def _pad(b: Builder, op: Op, operand: Value, padding_value: Value) -> Results:
    low, high, interior = op["edge_padding_low"], op["edge_padding_high"], op["interior_padding"]
    lengths = {a: _extended(b, n, low[a], high[a], interior[a] + 1) for a, n in lengths_of(operand).items()}
    return _masked_results(b, op, _add(b, op, [masked(b, operand, fill=padding_value), padding_value]), lengths)


@_bounded_rule("reverse")
def _reverse(b: Builder, op: Op, operand: Value) -> Results:
    (result,) = _add(b, op, [masked(b, operand)])
    for axis in lengths_of(operand).keys() & {*op["dimensions"]}:  # The padding has come first, and is rolled away.
        shape = [size * 2 if a == axis else size for a, size in enumerate(result.shape)]
        twice = b.emit("concatenate", [result, result], result.type.with_shape(shape), dimension=axis)
        starts = [Value.full(LENGTH, 0)] * len(shape)
        starts[axis] = b.apply("subtract", Value.full(LENGTH, result.shape[axis]), length(operand, axis))
        result = b.emit("dynamic_slice", [twice, *starts], result.type, slice_sizes=result.shape)
    return _masked_results(b, op, [result], lengths_of(operand))


def _window_count(b: Builder, size: Value, window: int, axis: int, op: Op, dilations: str) -> Value:
    """How many windows fit. `dilations` names the attributes for the operand's and the window's."""

    def entry(name: str, default: Any) -> Any:
        return op[name][axis] if op.get(name) else default

    base, spacing, stride = (entry(name, 1) for name in (*dilations.split(), "window_strides"))
    low, high = entry("padding", (0, 0))
    return _strides_in(b, _extended(b, size, low, high, base), (window - 1) * spacing, stride)


@_bounded_rule("reduce", "reduce_window")
def _reduce(b: Builder, op: Op, *operands: Value) -> Results:
    inputs, init_values = operands[: len(op.results)], operands[len(op.results) :]
    joint = _joint(b, inputs)
    if op.name == "stablehlo.reduce":
        lengths = _moved(joint, _others(inputs[0], op["dimensions"]))
    else:
        window, dilations = op["window_dimensions"], "base_dilations window_dilations"
        lengths = {axis: _window_count(b, size, window[axis], axis, op, dilations) for axis, size in joint.items()}
    filled = [masked(b, x, joint, init) for x, init in zip(inputs, init_values, strict=True)]
    return _masked_results(b, op, _add(b, op, [*filled, *init_values]), lengths)


@_bounded_rule("convolution")
def _convolution(b: Builder, op: Op, lhs: Value, rhs: Value) -> Results:
    (batch, feature, *spatial), kernel, output = conv_numbers(op["dimension_numbers"])
    if lengths_of(rhs) or op["batch_group_count"] != 1 or feature in lengths_of(lhs):
        return None
    lengths = _moved(lengths_of(lhs), [batch], output[0])
    for i, size in _moved(lengths_of(lhs), spatial).items():
        lengths[output[2 + i]] = _window_count(b, size, rhs.shape[kernel[2 + i]], i, op, "lhs_dilation rhs_dilation")
    return _with_zero_padding(b, op, lengths)


@_bounded_rule("dot", "dot_general")
def _dot(b: Builder, op: Op, lhs: Value, rhs: Value) -> Results:
    plain = {"lhs_contracting_dimensions": (len(lhs.shape) - 1,), "rhs_contracting_dimensions": (0,)}
    summed, batches = dot_numbers(op.get("dot_dimension_numbers", plain))
    left, right = map(operator.add, batches, summed)
    # A zero on one side alone would not hide an infinity on the other.
    of_lhs = {left[i]: size for i, size in _moved(lengths_of(rhs), right).items()} | lengths_of(lhs)
    of_rhs = {right[i]: size for i, size in _moved(lengths_of(lhs), left).items()} | lengths_of(rhs)
    kept = [*batches[0], *_others(lhs, left)]
    lengths = _moved(of_lhs, kept) | _moved(of_rhs, _others(rhs, right), len(kept))
    return _masked_results(b, op, _add(b, op, [masked(b, lhs, of_lhs), masked(b, rhs, of_rhs)]), lengths)


@_bounded_rule("gather")
def _gather(b: Builder, op: Op, operand: Value, start_indices: Value) -> Results:
    numbers = op["dimension_numbers"]
    offsets = numbers.get("offset_dims", ())
    batch = _others(op.results[0], offsets)
    window = _others(operand, [*numbers.get("collapsed_slice_dims", ()), *numbers.get("operand_batching_dims", ())])
    spanned = {a: n for a, n in lengths_of(operand).items() if op["slice_sizes"][a] == operand.shape[a]}
    listed = _moved(lengths_of(start_indices), _others(start_indices, [numbers.get("index_vector_dim", 0)]))
    lengths = {batch[i]: n for i, n in listed.items()} | {offsets[i]: n for i, n in _moved(spanned, window).items()}
    return _with_zero_padding(b, op.replace(attributes=_without_index_hints(op)), lengths)


def _without_index_hints(op: Op) -> dict[str, Any]:
    """The attributes, less what they promise of the indices, which does not hold of their padding."""
    return {key: value for key, value in op.attributes.items() if key not in ("indices_are_sorted", "unique_indices")}


@_bounded_rule("scatter")
def _scatter(b: Builder, op: Op, *operands: Value) -> Results:
    count, numbers = len(op.results), op["scatter_dimension_numbers"]
    inputs, indices, updates = operands[:count], operands[count], operands[count + 1 :]
    batch, of_updates = _others(updates[0], numbers.get("update_window_dims", ())), _joint(b, updates)
    if not of_updates.keys() <= {*batch} or not numbers.get("scatter_dims_to_operand_dims"):
        return None
    listed = _others(indices, [numbers.get("index_vector_dim", 0)])
    of_indices = {listed[i]: size for i, size in _moved(of_updates, batch).items()} | lengths_of(indices)
    # An update that falls outside is dropped.
    outside = masked(b, indices, of_indices, min(np.iinfo(indices.type.dtype).max, 1 << 30))
    results = _add(b, op, [masked(b, x) for x in (*inputs, outside, *updates)], attributes=_without_index_hints(op))
    return _masked_results(b, op, results, _joint(b, inputs))


@_bounded_rule("sort")
def _sort(b: Builder, op: Op, *inputs: Value) -> Results:
    lengths, shape = _joint(b, inputs), inputs[0].shape
    axis, results = op.get("dimension", -1) % len(shape), [masked(b, x, lengths) for x in inputs]
    if axis not in lengths:
        return _masked_results(b, op, _add(b, op, results), lengths)
    # Sort a flag that marks the padding along with the inputs. A second, stable sort by it puts the padding last.
    flag = masked(b, Value.full(LENGTH.with_shape(shape), 0), {axis: lengths[axis]}, 1)
    (comparator,), lhs, rhs, inner = op.regions, Value(LENGTH), Value(LENGTH), Builder(b)
    args = (*comparator.args, lhs, rhs)
    is_before = inner.compare(lhs, "LT", rhs)
    results.append(flag)
    for region in (Block(args, comparator.ops, comparator.results), inner.block(args, [is_before])):
        outputs, attributes = tuple(Value(x.type) for x in results), {"dimension": axis, "is_stable": True}
        results = list(b.add(Op(op.name, tuple(results), outputs, attributes, (region,), op.origin)))
    return _masked_results(b, op, results[:-1], lengths)


@_bounded_rule("chlo.top_k", "@mhlo.topk")
def _top_k(b: Builder, op: Op, operand: Value) -> Results:
    return None if len(operand.shape) - 1 in lengths_of(operand) else _with_zero_padding(b, op, lengths_of(operand))
