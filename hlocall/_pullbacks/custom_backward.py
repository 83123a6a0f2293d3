"""Gives one value of a module the `backward` of a `torch.autograd.Function`.

    c = @hlocall.cotangent(y); g = (the ops of backward, of c); z = @hlocall.backward(y, c, x, g)
    ->  z = hlocall.custom_backward(y, x), whose region gives g from c

`from_torch` traces the backward in line, on a stand-in for the cotangent. Pickles hold these two custom calls.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from hlocall._ir import Builder, Op, Value, dependent_part
from hlocall._ir.dataflow import is_linear
from hlocall._jax.custom_jvp import with_jvp
from hlocall._jax.utils import marked
from hlocall._ops import Region, expansion, rule
from hlocall._ops.custom_derivatives import differentiate_as, refusing, zero_tangent
from hlocall._ops.linear_map import from_transpose
from hlocall._pullbacks import forward_mode


@expansion("@hlocall.cotangent")
def cotangent(builder: Builder, op: Op, like: Value) -> Value:
    return Value(like.type)  # No op defines it, as it is about to become a region's argument.


@expansion("@hlocall.backward", attributes="function")
def backward(builder: Builder, op: Op, value: Value, cotangent: Value, *pairs: Value) -> Sequence[Value]:
    inputs, gradients = pairs[::2], pairs[1::2]
    region = dependent_part([cotangent], gradients, builder.definitions)
    operands, results = (value, *inputs), (Value(value.type),)
    return builder.add(Op("hlocall.custom_backward", operands, results, op.attributes, (region,), op.origin))


@rule("hlocall.custom_backward", attributes="function")
def custom_backward(op: Op, region: Region, value: Array, *inputs: Array) -> Array:
    block = region.block
    refuse = refusing(f"The backward of {op['function']} is carried over to the first derivative only.")

    def jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
        captures, wanted = primals[0], [not isinstance(t, SymbolicZero) for t in tangents[2]]
        if not any(wanted):
            return primals[1], zero_tangent(primals[1])

        def pull(captures: list[Array], vector: list[Any]) -> list[Array]:
            cotangent = forward_mode.zeros(op.type) if vector[0] is None else vector[0]
            fixed = differentiate_as(lambda captures: captures, refuse, tuple(captures))
            return list(map(jnp.asarray, marked(Region(block, fixed[: len(block.captures)])(cotangent), wanted)))

        def push(pull: forward_mode.Pull, vector: list[Array]) -> list[Array]:
            method = forward_mode.by_transposing if is_linear(block, block.args) else forward_mode.by_elements
            return method(pull, [op.type], vector)

        linear = from_transpose(pull, pull, push, [jax.core.ShapedArray(op.type.shape, op.type.dtype)])
        # A capture may come from work under `no_grad`, so the inputs go along to meet a second derivative.
        return function(*primals), linear([*captures, *primals[2]] if captures else [], marked(tangents[2], wanted))[0]

    function = with_jvp(lambda captures, value, inputs: value, jvp)
    return function(*jax.tree.map(jnp.asarray, (list(region.captures), lax.stop_gradient(value), list(inputs))))
