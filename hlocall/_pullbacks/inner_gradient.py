"""A gradient that a model takes inside its own forward pass, as a force field does of its energy.

    d = @hlocall.perturbation(x); y = f(x + d); g = @hlocall.vjp(d, y, c)
    ->  g = hlocall.vjp(d, c), whose region gives y from d

A perturbation is zero, and serves only to be differentiated by. Pickles hold these two custom calls.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from hlocall._ir import Builder, Op, Value, dependent_part, fresh_copy
from hlocall._ops import Region, expansion, rule


@expansion("@hlocall.perturbation", attributes="number:integer")
def marked_perturbation(builder: Builder, op: Op, like: Value) -> Value:
    """The number keeps two perturbations of one type apart."""
    return builder.emit("hlocall.perturbation", [], like.type, number=op["number"])


@rule("hlocall.perturbation", attributes="number:integer")
def perturbation(op: Op) -> Array:
    return -jnp.zeros(op.type.shape, op.type.dtype)  # Adding -0 changes no number, where adding 0 would change -0.


@expansion("@hlocall.vjp", attributes="inputs:integer")
def marked_vjp(builder: Builder, op: Op, *operands: Value) -> Sequence[Value]:
    """The operands are the perturbations, and then each output followed by its cotangent."""
    inputs, pairs = operands[: op["inputs"]], operands[op["inputs"] :]
    outputs, cotangents = pairs[::2], pairs[1::2]
    region = fresh_copy(dependent_part(inputs, outputs, builder.definitions))
    gradients = tuple(Value(x.type) for x in inputs)
    return builder.add(Op("hlocall.vjp", (*inputs, *cotangents), gradients, {}, (region,), op.origin))


@rule("hlocall.vjp")
def vjp(op: Op, region: Region, *operands: Array) -> Sequence[Array]:
    arrays, count = list(map(jnp.asarray, operands)), len(op.results)
    return jax.vjp(region, *arrays[:count])[1](arrays[count:])
