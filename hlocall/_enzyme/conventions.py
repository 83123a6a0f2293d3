"""Give a function that Enzyme differentiates Enzyme's slopes, since its derivative is a value of the module.

    enzyme.autodiff(func(x): maximum(x, 0))
    ->  enzyme.autodiff(func(x): hlocall.enzyme.maximum(x, 0))

Each new op has a StableHLO op's value, and the derivative that Enzyme gives it on a kink or at an infinite slope.
"""

import functools
from collections.abc import Sequence

from jax import Array, lax
from jax.interpreters import ad, batching

from hlocall._ir import Block, Builder, Op, Trait, each_block, rewrite
from hlocall._jax.custom_jvp import custom_jvp
from hlocall._jax.small_primitives import batch_size, new_primitive
from hlocall._ops.custom_derivatives import slopes_of, with_slopes
from hlocall._ops.elementwise import scalar, select
from hlocall._ops.evaluator import Region
from hlocall._ops.monoids import sole_op
from hlocall._ops.registry import RULES, elementwise, rule

_EXTREMA = {"stablehlo.maximum", "stablehlo.minimum"}
_KINKED = {*_EXTREMA, "stablehlo.clamp", "stablehlo.sqrt"}


@each_block
def apply_enzyme_conventions(block: Block) -> Block:
    return rewrite(block, _within_derivative, "enzyme.autodiff", "enzyme.fwddiff")


def _within_derivative(builder: Builder, derivative: Op) -> Op:
    is_forward = derivative.name == "enzyme.fwddiff"

    def convert(builder: Builder, op: Op) -> Op | None:
        if _is_extremum(op) and not is_forward:
            return op.replace(name="hlocall.enzyme.reduce")
        if op.name in _KINKED and op.type.kind == "f":
            return op.replace(name=op.name.replace("stablehlo.", "hlocall.enzyme."))
        if derivative.get("strong_zero") and _may_be_singular(op):
            return op.replace(name="hlocall.enzyme.strong_zero", attributes={"op": op})
        return None

    def enter(op: Op) -> bool:
        # A reduction's rule goes by what its body is, so that stays. But in forward mode Enzyme follows the first of
        # several extrema that tie, as a fold of its own `maximum` does.
        return not op.has(Trait.COMBINES_ELEMENTS) or (is_forward and _is_extremum(op))

    convert_all = each_block(lambda block: rewrite(block, convert), enter)
    return derivative.replace(regions=tuple(map(convert_all, derivative.regions)))


def _is_extremum(op: Op) -> bool:
    return op.name == "stablehlo.reduce" and op.type.kind == "f" and sole_op(op.regions[0]) in _EXTREMA


def _may_be_singular(op: Op) -> bool:
    """`abs` and `sign` are left out, as `strong_zero` takes only holomorphic functions."""
    if not op.has(Trait.ELEMENTWISE) or op.has(Trait.FINITE_SLOPE) or op.name.startswith("hlocall."):
        return False
    is_of_one_type = op.results[0].is_floating and all(x.type == op.type for x in op.operands)
    return is_of_one_type and op.name not in ("stablehlo.abs", "stablehlo.sign")


@elementwise("hlocall.enzyme.maximum")
def maximum(op: Op, x: Array, y: Array) -> Array:
    return select((x < y) | (y != y), y, x)


@elementwise("hlocall.enzyme.minimum")
def minimum(op: Op, x: Array, y: Array) -> Array:
    return select((y < x) | (y != y), y, x)


@elementwise("hlocall.enzyme.clamp")
def clamp(op: Op, low: Array, operand: Array, high: Array) -> Array:
    return minimum(op, maximum(op, operand, low), high)


@elementwise("hlocall.enzyme.sqrt", attributes="result_accuracy")
def sqrt(op: Op, x: Array) -> Array:
    """Its slope at 0 is 0."""
    is_zero = x == scalar(x, 0)
    return select(is_zero, lax.stop_gradient(x), lax.sqrt(select(is_zero, scalar(x, 1), x)))


@rule("hlocall.enzyme.reduce", attributes="dimensions")
def reduce(op: Op, body: Region, operand: Array, init_value: Array) -> Array:
    """A largest or smallest element. Each one that ties with it gets the whole cotangent."""
    axes = tuple(sorted(op["dimensions"]))

    def extreme(operand: Array, init_value: Array) -> Array:
        return RULES["stablehlo.reduce"].function(op, body, operand, init_value)[0]

    function = custom_jvp(extreme)

    def jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
        result = function(*primals)
        ties = select(primals[0] == lax.expand_dims(result, axes), tangents[0], scalar(result, 0))
        return result, lax.reduce_sum(ties, axes)

    function.defjvp(jvp)
    return function(operand, init_value)


def _strong_product(tangent: Array, slope: Array) -> Array:
    return select(tangent == scalar(tangent, 0), scalar(tangent, 0), tangent * slope)


def _batch(operands: Sequence[Array], axes: Sequence[int | None]) -> tuple[Array, int]:
    return _strong_product_p.bind(*map(batching.bdim_at_front, operands, axes, [batch_size(operands, axes)] * 2)), 0


# The product of two arrays of one type, but zero wherever the first is. As a primitive, it stays so when transposed.
_strong_product_p = new_primitive(
    "hlocall_strong_product", lambda _, x: x.update(weak_type=False), run=_strong_product, batch=_batch
)
ad.defbilinear(
    _strong_product_p,
    lambda cotangent, tangent, slope: _strong_product_p.bind(cotangent, slope),
    lambda cotangent, tangent, slope: _strong_product_p.bind(tangent, cotangent),
)


@elementwise("hlocall.enzyme.strong_zero", attributes="op")
def strong_zero(op: Op, *operands: Array) -> Array:
    """An elementwise function, holomorphic if complex, where a zero tangent stays zero at any slope, to any order."""
    function, times = functools.partial(RULES[op["op"].name].function, op["op"]), _strong_product_p.bind
    return with_slopes(function, *slopes_of(function, len(operands), times), times=times)(*operands)
