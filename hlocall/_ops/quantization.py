"""The specification's `quantize` and `dequantize`, on *codes*: stored integers that are held as floats."""

import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import Array, lax

from hlocall._errors import ShapeError
from hlocall._ir import Builder, Op, Trait, Value
from hlocall._ops.custom_derivatives import with_derivative_of
from hlocall._ops.registry import elementwise, expansion
from hlocall._ops.special import exact_quotient


def _spread(builder: Builder, op: Op, numbers: tuple[float, ...], dtype: np.dtype) -> Value:
    """The scale or the zero point of each element."""
    axis, shape = op["quantization"].axis, op.operands[0].shape
    if axis is not None and shape[axis] != len(numbers):
        raise ShapeError(f"With these arguments {op.origin} has {shape[axis]} slices for {len(numbers)} scales.")
    array = np.array(numbers).astype(dtype)
    if len(set(numbers)) == 1:
        return builder.broadcast(Value.of(array[0]), shape)
    return builder.broadcast(Value.of(array), shape, [axis])


@expansion("hlocall.dequantize", attributes="quantization")
def dequantize(builder: Builder, op: Op, codes: Value) -> Value:
    q = op["quantization"]
    steps = builder.apply("subtract", codes, _spread(builder, op, q.zero_points, codes.type.dtype))
    return builder.apply("multiply", builder.convert(steps, q.expressed), _spread(builder, op, q.scales, q.expressed))


@expansion("hlocall.quantize", attributes="quantization")
def quantize(builder: Builder, op: Op, x: Value) -> Value:
    q = op["quantization"]
    steps = (_spread(builder, op, numbers, q.expressed) for numbers in (q.scales, q.zero_points))
    operands = builder.convert(x, q.expressed), *steps
    return builder.emit("hlocall.nearest_code", operands, op.type.with_shape(x.shape), low=q.low, high=q.high)


@expansion(*"stablehlo.uniform_quantize stablehlo.uniform_dequantize quant.qcast quant.dcast quant.scast".split())
def change_of_type(builder: Builder, op: Op, x: Value) -> Value:
    """Linking has put the conversions before and after it."""
    return builder.convert(x, op.type.dtype)


@elementwise("hlocall.nearest_code", attributes="low high", traits=Trait.FINITE_SLOPE)
def nearest_code(op: Op, x: Array, scale: Array, zero_point: Array) -> Array:
    """Its slope is that of `x / scale` inside the range, and zero outside."""
    dtype = op.type.dtype
    steps = lax.add(exact_quotient(lax.stop_gradient(x), scale), zero_point)  # Else some ties would round otherwise.
    steps = lax.convert_element_type(steps, dtype)
    low, high = np.asarray(op["low"], dtype), np.asarray(op["high"], dtype)
    codes = jnp.where(jnp.isnan(steps), np.zeros((), dtype), jnp.round(lax.clamp(low, steps, high)))
    # The value of the last code may come back from `dequantize` a rounding error outside the range.
    slack = np.asarray(min(2 * float(ml_dtypes.finfo(x.dtype).eps) * float(high - low), 0.5), dtype)
    is_inside = (steps >= low - slack) & (steps <= high + slack)
    line = lax.convert_element_type(x, dtype) / lax.convert_element_type(scale, dtype)
    return with_derivative_of(codes, lax.select(is_inside, line, lax.full_like(line, 0)))
