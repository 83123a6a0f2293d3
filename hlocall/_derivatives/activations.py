"""Idioms: sigmoid, ReLU, ELU and the `erf` of a GELU."""

import numpy as np
from jax import Array, lax

from hlocall._derivatives.idioms import add_idiom, idiom, with_constant
from hlocall._ir import Op, Trait
from hlocall._ir.patterns import Pattern, comparison, node
from hlocall._jax.custom_jvp import custom_jvp
from hlocall._ops import special
from hlocall._ops.custom_derivatives import with_slopes
from hlocall._ops.elementwise import scalar

abs_, add, divide, maximum, minimum, multiply = map(node, "abs add divide maximum minimum multiply".split())
exp, expm1, negate, select, subtract = map(node, "exponential exponential_minus_one negate select subtract".split())

_decay = exp(negate(abs_("x")))
_is_positive = [comparison("GT")("x", 0), comparison("GE")("x", 0)]


@idiom(
    divide(1, add(1, exp(negate("x")))),
    select(_is_positive, divide(1, add(1, _decay)), divide(_decay, add(1, _decay))),
    divide(select(_is_positive, 1, _decay), add(1, _decay)),
)
def sigmoid(op: Op, x: Array) -> Array:
    return special.sigmoids(x)[0]


@idiom(divide("a", add(1, exp("y"))))
def over_one_plus_exp(op: Op, a: Array, y: Array) -> Array:
    """`a * sigmoid(-y)`, but divided as the module does it: the sigmoid alone may underflow."""
    slopes = (lambda result, a, y: special.sigmoids(-y)[0]), (lambda result, a, y: -result * special.sigmoids(-y)[1])
    return with_slopes(lambda a, y: a / (scalar(y, 1) + lax.exp(y)), *slopes)(a, y)


_relu = custom_jvp(lambda x: lax.max(x, scalar(x, 0)))
_relu.defjvps(lambda tangent, result, x: lax.select(x > 0, tangent, lax.full_like(tangent, 0)))
_relu6 = custom_jvp(lambda x: lax.min(lax.max(x, scalar(x, 0)), scalar(x, 6)))
_relu6.defjvps(lambda tangent, result, x: lax.select((x > 0) & (x < 6), tangent, lax.full_like(tangent, 0)))


@idiom(minimum(maximum("x", 0), 6), traits=Trait.ELEMENTWISE | Trait.FINITE_SLOPE)
def relu6(op: Op, x: Array) -> Array:
    return _relu6(x)


@idiom(maximum("x", 0), traits=Trait.ELEMENTWISE | Trait.FINITE_SLOPE)
def relu(op: Op, x: Array) -> Array:
    return _relu(x)


# ELU's tail is `min(a * (exp(x) - 1), 0)` for a positive `a`. Taken first, the minimum keeps `exp` from overflowing.
for _expm1 in expm1, lambda x: subtract(exp(x), 1):
    _tail = _expm1(node("hlocall.left_minimum")("x", 0))
    add_idiom(minimum(_expm1("x"), 0), _tail)
    add_idiom(minimum(with_constant("multiply", lambda a: 0 < a < np.inf)("a", _expm1("x")), 0), multiply("a", _tail))

# How StableHLO expands `chlo.erf` in float32, as torch-mlir has it do: a ratio of two polynomials in x squared.
_ERF_ABOVE = -2.7261424e-10, 2.7706815e-08, -2.101024e-06, -5.6925062e-05, -0.00073499064, -0.0029546, -0.016096033
_ERF_BELOW = -1.45660715e-05, -0.00021337405, -0.001682827, -0.0073733293, -0.014264739
_clamp = node("clamp", lambda op: op.type.dtype == np.float32)
_inner = _clamp(-4, "x", 4)


def _polynomial(factors: tuple[float, ...]) -> Pattern:
    *higher, last = factors
    return add(multiply(_polynomial(tuple(higher)), multiply(_inner, _inner)), last) if higher else last


_ratio = divide(multiply(_inner, _polynomial(_ERF_ABOVE)), _polynomial(_ERF_BELOW))
add_idiom(_clamp(-1, _ratio, 1), node("chlo.erf")("x"))
