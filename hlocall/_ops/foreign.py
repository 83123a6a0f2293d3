"""Custom calls and Python lowerings."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from hlocall._ir import Block, Op, is_wide, rewrite_everywhere
from hlocall._jax import primitive
from hlocall._ops.opaque import opaque
from hlocall._ops.registry import RULES, elementwise, rule

# Custom calls that stand for an op.
_SPELLINGS = {
    **{f"@mhlo.{name}": f"chlo.{name}" for name in "acos acosh asin asinh atanh cosh erf sinh tan".split()},
    **{f"@{device}_{name}_ffi": f"chlo.{name}" for device in ("cpu", "cu", "hip") for name in ("lgamma", "digamma")},
}
for _target, _name in _SPELLINGS.items():
    elementwise(_target)(RULES[_name].function)


def with_callers_x64(entry: Block, x64: bool) -> Block:
    return rewrite_everywhere(entry, lambda _, op: op.with_attributes(x64=x64), "hlocall.lowering")


@rule("hlocall.lowering", attributes="function key config x64")
def lowering(op: Op, *operands: Array) -> Sequence[Array]:
    """It is traced with the caller's `jax_enable_x64`, though the module's may be on, unless it has 64-bit types."""

    def function(*operands: Array) -> list[Array]:
        return list(map(jnp.asarray, jax.tree.leaves(op["function"](*operands, **op["config"]))))

    arrays = list(map(jnp.asarray, operands))
    is_wide_op = any(is_wide(x.type.dtype) for x in op.operands + op.results)
    if op.get("x64", True) or not jax.config.jax_enable_x64 or is_wide_op:
        return function(*arrays)
    return primitive.call_with_x64(False, op["key"], function, arrays)


@rule("hlocall.custom_call", attributes="printed")
def custom_call(op: Op, *operands: Array) -> Sequence[Array]:
    return opaque(op, "stablehlo.custom_call", op["printed"], operands)
