"""The custom calls that `from_torch` writes where StableHLO would lose a gradient rule, or JAX needs static sizes.

Stored modules hold these, so none may change its name or its meaning. Those that draw numbers are in `randomness.py`,
`det` and `pinv` in `_linalg`, and those for a custom `backward` in `_pullbacks/custom_backward.py`.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy import special

from hlocall._errors import ShapeError
from hlocall._ir import Builder, Op, Trait, Value
from hlocall._jax.runtime_errors import raise_unless_zero
from hlocall._ops.custom_derivatives import differentiate_as, with_derivative_of
from hlocall._ops.dirichlet import dirichlet_slope
from hlocall._ops.registry import RULES, elementwise, expansion, rule

_CUMULATIVE = {"sum": lax.cumsum, "product": lax.cumprod, "logsumexp": lax.cumlogsumexp, "max": lax.cummax}
_SPECIAL = {name: getattr(special, name) for name in ("gammainc", "gammaincc", "i0e", "log_ndtr", "ndtri")}
_SPECIAL["dirichlet_slope"] = dirichlet_slope
_MOST_SQUARINGS = 32  # Enough for a matrix exponential up to a norm of 2 ** 33. Beyond that it is NaN.


@elementwise("hlocall.stop_gradient", "enzyme.ignore_derivatives", traits=Trait.FINITE_SLOPE)
def stop_gradient(op: Op, operand: Array) -> Array:
    return lax.stop_gradient(operand)


@expansion("@hlocall.stop_gradient")
def marked_stop(builder: Builder, op: Op, operand: Value) -> Value:
    return operand if operand.is_constant else builder.emit("hlocall.stop_gradient", [operand], operand.type)


@elementwise("@hlocall.with_gradient_of", traits=Trait.FINITE_SLOPE)
def with_gradient_of(op: Op, value: Array, other: Array) -> Array:
    return with_derivative_of(value, other)


@elementwise("@hlocall.maximum", "@hlocall.minimum", traits=Trait.FINITE_SLOPE)
def extremum(op: Op, a: Array, b: Array) -> Array:
    """No idiom takes these for a ReLU, so a tie is always shared."""
    return lax.max(a, b) if op.name == "@hlocall.maximum" else lax.min(a, b)


@rule("@hlocall.take")
def take(op: Op, operand: Array, *indices: Array) -> Array:
    """`operand[indices]`, as in NumPy. An index out of range, where PyTorch raises an error, gives NaN."""
    return jnp.asarray(operand).at[indices].get(mode="fill")


@rule("@hlocall.put", attributes="combiner:word")
def put(op: Op, operand: Array, updates: Array, *indices: Array) -> Array:
    """`operand[indices] = updates`, or their sum, maximum or minimum with what is there."""
    operand = jnp.asarray(operand)
    if op["combiner"] != "set":
        return getattr(operand.at[indices], {"sum": "add", "amax": "max", "amin": "min"}[op["combiner"]])(updates)

    def as_in_pytorch(operand: Array, updates: Array, *indices: Array) -> Array:
        """Each of several updates to one place gets the whole gradient."""
        value = lax.stop_gradient(operand).at[indices].set(lax.stop_gradient(updates))
        return with_derivative_of(value, operand.at[indices].set(np.zeros((), operand.dtype)).at[indices].add(updates))

    return differentiate_as(
        lambda x, updates, *indices: x.at[indices].set(updates), as_in_pytorch, operand, updates, *indices
    )


@rule("@hlocall.argsort", attributes="dimension:axis descending")
def argsort(op: Op, operand: Array) -> Array:
    return jnp.argsort(operand, op["dimension"], descending=op["descending"]).astype(op.type.dtype)


@rule("@hlocall.cumulative", attributes="dimension:axis combiner:word")
def cumulative(op: Op, operand: Array) -> Array:
    return _CUMULATIVE[op["combiner"]](jnp.asarray(operand), op["dimension"])


@expansion("@hlocall.pool", attributes="combiner:word sizes strides dilations before after")
def pool(builder: Builder, op: Op, operand: Value) -> Sequence[Value]:
    """A sum or a maximum over windows on the last axes."""
    scalar, is_max = operand.type.with_shape(()), op["combiner"] == "maximum"
    body, args = Builder(builder), (Value(scalar), Value(scalar))
    region = body.block(args, [body.apply(op["combiner"], *args)])
    lowest = -np.inf if scalar.kind == "f" else np.iinfo(scalar.dtype).min

    def whole(name: str, fill: int) -> tuple[int, ...]:
        return (fill,) * (len(operand.shape) - len(op[name])) + tuple(op[name])

    sizes, strides, dilations = (whole(name, 1) for name in ("sizes", "strides", "dilations"))
    padding = np.array([whole("before", 0), whole("after", 0)]).T
    shape = (operand.shape + padding.sum(1) - (np.array(sizes) - 1) * dilations - 1) // strides + 1
    attributes: dict[str, Any] = {"window_dimensions": sizes, "window_strides": strides, "window_dilations": dilations}
    attributes["padding"] = tuple(map(tuple, padding.tolist()))
    operands, result = (operand, Value.full(scalar, lowest if is_max else 0)), Value(scalar.with_shape(shape.tolist()))
    return builder.add(Op("stablehlo.reduce_window", operands, (result,), attributes, (region,), op.origin))


@expansion("@hlocall.function", attributes="op:word")
def function(builder: Builder, op: Op, *operands: Value) -> Value:
    """An elementwise op of CHLO's or StableHLO's, which an exporter would expand into ops with other slopes."""
    if not (names := [name for dialect in ("chlo", "stablehlo") if (name := f"{dialect}.{op['op']}") in RULES]):
        raise NotImplementedError(f"there is no op {op['op']}")
    return builder.emit(names[0], operands, operands[0].type)


@rule("@hlocall.transposed_convolution", attributes="strides dilations before after groups:integer")
def transposed_convolution(op: Op, operand: Array, kernel: Array) -> Array:
    """In PyTorch's layouts. The padding is that of the dilated operand."""
    groups, (channels, _, *window) = op["groups"], kernel.shape
    kernel = jnp.swapaxes(jnp.reshape(kernel, (groups, channels // groups, -1, *window)), 1, 2)
    kernel = lax.rev(kernel.reshape(-1, channels // groups, *window), range(2, 2 + len(window)))
    padding = list(zip(op["before"], op["after"], strict=True))
    return lax.conv_general_dilated(
        operand, kernel, [1] * len(window), padding, op["strides"], op["dilations"], None, groups
    )


@rule("@hlocall.solve")
def solve(op: Op, a: Array, b: Array) -> Array:
    return jnp.linalg.solve(a, b)


@rule("@hlocall.slogdet")
def slogdet(op: Op, a: Array) -> Array:
    return jnp.stack(jnp.linalg.slogdet(a))


@rule("@hlocall.expm")
def expm(op: Op, a: Array) -> Array:
    return jax.scipy.linalg.expm(a, max_squarings=_MOST_SQUARINGS) if a.size else a


@elementwise("@hlocall.special", attributes="function:word")
def special_function(op: Op, *operands: Array) -> Array:
    """A function that CHLO lacks, with JAX's own derivative."""
    if op["function"] not in _SPECIAL:
        raise NotImplementedError(f"there is no function {op['function']}")
    return _SPECIAL[op["function"]](*operands)


@rule("@hlocall.searchsorted", attributes="right")
def searchsorted(op: Op, edges: Array, x: Array) -> Array:
    """Along the last axis. `edges` is a vector, or has the leading axes of `x`."""

    def search(edges: Array, x: Array) -> Array:
        return jnp.searchsorted(edges, x, "right" if op["right"] else "left").astype(op.type.dtype)

    for _ in edges.shape[:-1]:
        search = jax.vmap(search)
    return search(edges, x)


@expansion("@hlocall.reshape")
def reshape(builder: Builder, op: Op, operand: Value) -> Value:
    """Between symbolic shapes that JAX cannot prove to be of one size."""
    if operand.type.size != op.type.size:
        raise ShapeError(f"With these sizes the model would make a {op.type} of a {operand.type}.")
    return builder.emit("reshape", [operand], op.type)


@expansion("@hlocall.slice", attributes="dimension:axis step:integer")
def slice_along(builder: Builder, op: Op, operand: Value, start: Value) -> Value:
    """A slice along one axis, which JAX cannot prove to be in bounds. `start` is computed from sizes alone."""
    axis, first = op["dimension"], int(start.array)
    limit = first + max((op.type.shape[axis] - 1) * op["step"] + 1, 0)
    if not 0 <= first <= limit <= operand.shape[axis]:
        raise ShapeError(
            f"With these sizes the model would read up to index {limit} on axis {axis} of a {operand.type}."
        )
    ranges = [range(first, limit, op["step"]) if i == axis else range(n) for i, n in enumerate(operand.shape)]
    return builder.slice(operand, ranges)


@expansion("@hlocall.fft", attributes="kind:word")
def fft(builder: Builder, op: Op, operand: Value) -> Value:
    """Along the last axis, whose length may be symbolic."""
    length = (op.type if op["kind"] == "IRFFT" else operand).shape[-1]
    return builder.emit("fft", [operand], op.type, fft_type=op["kind"], fft_length=(length,))


@expansion("@hlocall.ragged_dot")
def ragged_dot(builder: Builder, op: Op, *operands: Value) -> Value:
    """`lax.ragged_dot`, which `jax.export` would write as a dense product for every platform but a TPU."""
    axes = {"lhs_batching": (), "rhs_batching": (), "lhs_contracting": (1,), "rhs_contracting": (1,)}
    numbers = {f"{name}_dimensions": x for name, x in {**axes, "lhs_ragged": (0,), "rhs_group": (0,)}.items()}
    return builder.emit("chlo.ragged_dot", operands, op.type, ragged_dot_dimension_numbers=numbers)


@rule("@hlocall.check")
def check(op: Op, is_valid: Array) -> Array:
    """Its operand, which must be true."""

    def explain(code: int) -> ShapeError:
        return ShapeError(
            "PyTorch would raise an error on these arguments: an index is out of range, an integer is divided by zero, "
            "or a probability is not valid. Run the model on them in PyTorch to see which."
        )

    unchecked = "So it cannot check the indices or the divisors from which the model computes an integer result."
    return raise_unless_zero(jnp.logical_not(is_valid).astype(np.int32), explain, unchecked) == 0
