"""Idioms: `logaddexp` and so softplus, `xlogy`, and softmax with its logarithms."""

import functools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hlocall._derivatives.idioms import add_idiom, expand, idiom, sum_of, with_constant
from hlocall._ir import Builder, Op, Trait
from hlocall._ir.patterns import Bindings, Node, Pattern, comparison, node
from hlocall._jax.custom_jvp import custom_jvp
from hlocall._ops import special
from hlocall._ops.custom_derivatives import with_slopes
from hlocall._ops.elementwise import scalar, select

abs_, add, divide, maximum, multiply, negate = map(node, "abs add divide maximum multiply negate".split())
exp, log, log1p, subtract, where = map(node, "exponential log log_plus_one subtract select".split())
above, at_least, at_most, below, equal, unequal = map(comparison, "GT GE LE LT EQ NE".split())


def _times(number: float, x: Pattern) -> Node:
    """A product by `number`, rounded to the type. The constant is bound under a name that nothing else uses."""
    return with_constant("multiply", lambda splat: splat == np.asarray(number, splat.dtype))(f"{number}", x)


def _base_e(exponent: Pattern) -> Node:
    return log1p(exp(exponent))


def _base_2(exponent: Pattern) -> Node:
    return _times(1 / math.log(2), log1p([node("exp2")(exponent), exp(_times(math.log(2), exponent))]))


def _logaddexps(log1p_exp: Callable[[Pattern], Node], checks_nan: bool = True) -> list[Node]:
    """Patterns for `max(a, b) + log1p(exp(-abs(gap)))`: for softplus, where `b` is 0, and for `gap = a - b`."""
    patterns = []
    for b, gap in ({"b": 0}, ["a", negate("a"), subtract(0, "a")]), ("b", subtract("a", "b")):
        finite = add(maximum("a", b), log1p_exp(negate(abs_(gap))))
        patterns.append(where(unequal(gap, gap), add("a", b), finite) if checks_nan else finite)  # JAX checks.
    return patterns


def _with_shares(function: Callable[[Array, Array], Array], scale: float) -> Callable[[Array, Array], Array]:
    """The slope in each operand is its share of the sum. JAX's, `exp(a - result)`, magnifies the result's rounding."""

    def shares(a: Array, b: Array) -> tuple[Array, Array]:
        return special.sigmoids(select(jnp.isinf(a) & lax.eq(a, b), scalar(a, 0), lax.sub(a, b) * scale))

    return with_slopes(function, lambda _, a, b: shares(a, b)[0], lambda _, a, b: shares(a, b)[1])


@idiom(*_logaddexps(_base_e))
def logaddexp(op: Op, a: Array, b: Array) -> Array:
    return _with_shares(jnp.logaddexp, 1)(a, b)


@idiom(*_logaddexps(_base_2))
def logaddexp2(op: Op, a: Array, b: Array) -> Array:
    return _with_shares(jnp.logaddexp2, math.log(2))(a, b)


_ZERO = {"b": 0}
_RELU = [where([above("a", 0), at_least("a", 0)], "a", _ZERO), where([below("a", 0), at_most("a", 0)], _ZERO, "a")]


@idiom(*_logaddexps(_base_e, checks_nan=False), add(_RELU, _base_e(negate(abs_("a")))))
def finite_logaddexp(op: Op, a: Array, b: Array) -> Array:
    """`logaddexp` without its case for two equal infinities."""
    return _with_shares(lambda a, b: lax.max(a, b) + lax.log1p(lax.exp(-lax.abs(a - b))), 1)(a, b)


def _narrowed_xlogy(pole: int, builder: Builder, bound: Bindings, op: Op) -> Op:
    """`x == 0 ? 0 : x * log(y)` is just the product, but where the logarithm is not finite. Only there is it discarded.

    So the slope in `x` at 0 is the logarithm.
    """
    x, y = bound["x"], bound["y"]
    is_singular = builder.apply("or", builder.compare(y, "LE", pole), builder.compare(y, "EQ", np.inf))
    if "or" not in bound:  # With it, a NaN in `y` is passed on.
        is_singular = builder.apply("or", is_singular, builder.compare(y, "NE", y))
    is_discarded = builder.apply("and", builder.compare(x, "EQ", 0), is_singular)
    return op.replace(operands=(is_discarded, builder.filled(op.type, 0), bound["product"]))


for _logarithm, _pole in (log, 0), (log1p, -1):
    _product = {"product": multiply("x", _logarithm("y"))}
    _is_not_zero = [unequal("x", 0), {"or": node("or")(unequal("x", 0), unequal("y", "y"))}]
    for _pattern in where(_is_not_zero, _product, 0), where(equal("x", 0), 0, _product):
        add_idiom(_pattern, functools.partial(_narrowed_xlogy, _pole))


# The next three have the same value for any shift that is constant along `axes`, so the shift has no gradient.
_SHIFTED = subtract("x", expand("shift"))
_NORMALISER = sum_of(exp(_SHIFTED))


def _shifted(op: Op, x: Array, shift: Array) -> Array:
    return lax.sub(x, lax.expand_dims(lax.stop_gradient(shift), op["axes"]))


def _kept_sum(x: Array, axes: Sequence[int]) -> Array:
    return lax.expand_dims(lax.reduce_sum(x, axes), axes)


@functools.partial(custom_jvp, nondiff_argnums=(0,))
def _softmax(axes: Sequence[int], x: Array, shift: Array) -> Array:
    weights = lax.exp(lax.sub(x, lax.expand_dims(shift, axes)))
    return weights / _kept_sum(weights, axes)


@_softmax.defjvp
def _softmax_jvp(axes: Sequence[int], primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    """Reverse mode then keeps the result alone, and not the weights too."""
    y = _softmax(axes, *primals)
    return y, y * (tangents[0] - _kept_sum(y * tangents[0], axes))


@idiom(divide(exp(_SHIFTED), expand(_NORMALISER)), attributes="axes", traits=Trait.ALONG_AXES)
def softmax(op: Op, x: Array, shift: Array) -> Array:
    return _softmax(op["axes"], x, lax.stop_gradient(shift))


@idiom(subtract(_SHIFTED, expand(log(_NORMALISER))), attributes="axes", traits=Trait.ALONG_AXES)
def log_softmax(op: Op, x: Array, shift: Array) -> Array:
    shifted = _shifted(op, x, shift)
    return shifted - lax.log(_kept_sum(lax.exp(shifted), op["axes"]))


@idiom(add(log([_NORMALISER, abs_(_NORMALISER)]), "shift"), attributes="axes", traits=Trait.ALONG_AXES)
def logsumexp(op: Op, x: Array, shift: Array) -> Array:
    return lax.log(lax.reduce_sum(lax.exp(_shifted(op, x, shift)), op["axes"])) + lax.stop_gradient(shift)
