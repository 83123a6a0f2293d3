"""Give a smooth function of a norm, such as its square, its second derivative at the zero vector.

    y = exponential(multiply(hlocall.norm_root(s), hlocall.norm_root(s)))
    ->  y = hlocall.function_of_norm(s), whose region is that expression and gives the norm too

A norm has a kink at zero, where it gets the slope 0. That is right for the first derivative of `g(norm)`, but loses the
second. Where `g'(0) = 0`, `g(sqrt(s))` is `g(0) + g''(0) s / 2` to first order in the sum of squares `s`, so it gets
that slope in `s`. Any other `g` has no second derivative there. The first is unchanged, as `s` has no slope at zero.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from hlocall._derivatives.expressions import Expressions, is_inner
from hlocall._ir import Block, Builder, Op, Trait, Value, each_block, subgraph
from hlocall._ops import Region, evaluate
from hlocall._ops.custom_derivatives import differentiate_as, with_slopes
from hlocall._ops.elementwise import convert, scalar, select
from hlocall._ops.registry import elementwise

_ROOT = "hlocall.norm_root"


@each_block
def restore_curvature_of_norms(block: Block) -> Block:
    if not (roots := {op for op in block.ops if op.name == _ROOT}):
        return block
    squares = {op.operands[0] for op in roots}
    expressions = Expressions(block, roots, lambda op: is_inner(op) and op.results[0] not in squares)
    # The norms that each value is a function of, and those in which it is curved.
    norms: dict[Value, frozenset[Op]] = {}
    curved: dict[Value, frozenset[Op]] = {}
    for x, op in expressions.definitions.items():
        of_operands = [frozenset() if expressions.is_leaf(y) else norms[y] for y in op.operands]
        norms[x] = frozenset([op]) if op in roots else frozenset().union(*of_operands)
        curved[x] = _curved_in(op, of_operands).union(*(curved[y] for y in op.operands if not expressions.is_leaf(y)))

    def wrap(builder: Builder, x: Value, user: Op) -> Op | None:
        if not curved[x]:
            return None
        ops = dict.fromkeys(expressions.ops([x]))
        region, operands = expressions.extract(builder, ops, [(x, ())], [op for op in ops if op in curved[x]])
        return Op("hlocall.function_of_norm", tuple(operands), (Value(x.type),), {}, (region,), region.ops[-1].origin)

    return expressions.wrap(wrap)


def _curved_in(op: Op, norms: list[frozenset[Op]]) -> frozenset[Op]:
    """The norms in which an op is not linear by pieces. A division by one is left out: it is not smooth at zero."""
    if op.has(Trait.BILINEAR) or op.name == "stablehlo.divide":
        return norms[0] & norms[1]
    is_straight = op.has(Trait.FINITE_SLOPE) or op.has(Trait.ONLY_CHANGES_AXES) or not op.results[0].is_floating
    return frozenset() if is_straight or op.name == _ROOT else frozenset().union(*norms)


@elementwise("hlocall.function_of_norm")
def function_of_norm(op: Op, expression: Region, *leaves: Array) -> Array:
    block = expression.block

    def value(*leaves: Array) -> Array:
        return Region(block)(*leaves)[0]

    def with_curvature(*leaves: Array) -> Array:
        result, fixed = value(*leaves), lax.stop_gradient(leaves)
        for norm in block.results[1:]:
            (squares,) = block.definitions[norm].operands
            (s,) = evaluate(subgraph(block.args, [squares], block.definitions), leaves)
            of_norm = subgraph((norm, *block.args), block.results[:1], block.definitions)
            result = _plus_slope(result, convert(s, result.dtype), _half_curvature(of_norm, s, fixed))
        return result

    return differentiate_as(value, with_curvature, *leaves)


def _half_curvature(of_norm: Block, squares: Array, leaves: tuple[Array, ...]) -> Array:
    """`g''(0) / 2` where the squares are zero and that is finite, and otherwise 0."""

    def slope(norm: Array) -> Array:
        return jax.jvp(lambda norm: evaluate(of_norm, [norm, *leaves])[0], [norm], [jnp.ones_like(norm)])[1]

    curvature = jax.jvp(slope, [jnp.zeros_like(squares)], [jnp.ones_like(squares)])[1]
    return select((squares == scalar(squares, 0)) & jnp.isfinite(curvature), curvature / 2, scalar(curvature, 0))


_plus_slope = with_slopes(lambda y, s, c: y, lambda result, y, s, c: jnp.ones_like(y), lambda result, y, s, c: c, None)
