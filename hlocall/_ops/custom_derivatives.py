"""Ways to give a computation a derivative that JAX lacks, or to refuse one."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import jaxpr_as_fun

from hlocall._errors import Hint, UnsupportedError
from hlocall._ir import Origin
from hlocall._jax import compat
from hlocall._jax.custom_jvp import custom_jvp, with_jvp
from hlocall._jax.utils import marked, merge_lists, unmarked

Function = Callable[..., Any]

ACCEPT_OPS = Hint(
    "To accept the gradient of the ops, which may not be the producer's, pass vjp=False.",
    "To accept the gradient of the ops, which may not be the producer's, pass --no-vjp.",
)


def differentiate_as(forward: Function, substitute: Function, *args: Any) -> Any:
    """`forward(*args)`, with the derivative of `substitute(*args)`, which is a slower way to the same values.

    Neither may close over an array. Symbolic zero tangents are kept, as a real zero times infinity is NaN.
    """
    return with_jvp(forward, functools.partial(symbolic_jvp, substitute))(*args)


def symbolic_jvp(function: Function, primals: Any, tangents: Any) -> Any:
    """`jax.jvp`, with `SymbolicZero`s among the tangents that it takes and gives."""
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*primals)
    tangents = jax.tree.leaves(tangents)
    nonzero_in = [not isinstance(tangent, SymbolicZero) for tangent in tangents]
    jaxpr, nonzero_out = compat.jvp_jaxpr(jaxpr, nonzero_in, False)
    flat = jaxpr_as_fun(jaxpr)(*jax.tree.leaves(primals), *marked(tangents, nonzero_in))
    values, slopes = flat[: len(nonzero_out)], flat[len(nonzero_out) :]
    zeros = list(map(zero_tangent, unmarked(values, nonzero_out)))
    tree: Any = jax.tree.structure(shapes)
    return tree.unflatten(values), tree.unflatten(merge_lists(nonzero_out, zeros, slopes))


def zero_tangent(x: Any) -> SymbolicZero:
    return SymbolicZero(jax.typeof(x).to_tangent_aval())


def with_slopes(forward: Function, *slopes: Function | None, times: Function = operator.mul) -> Function:
    """An elementwise function with these partial derivatives, each `slope(result, *operands)`, or None for zero."""

    def jvp(operands: Any, tangents: Any) -> Any:
        result = function(*operands)
        pairs = zip(slopes, tangents, strict=True)
        terms = [times(t, f(result, *operands)) for f, t in pairs if f and not isinstance(t, SymbolicZero)]
        return result, sum(terms[1:], terms[0]) if terms else zero_tangent(result)

    function = with_jvp(forward, jvp)
    return function


def slopes_of(function: Function, count: int, times: Function = operator.mul) -> list[Function]:
    """For `with_slopes`: the slopes of an elementwise function of JAX's in each of its `count` operands.

    Each order is derived from the function itself, so JAX's own rules inside it hold in a loop as ours do.
    """

    def slope(position: int, result: Any, *operands: Any) -> Any:
        def partial(*xs: Any) -> Any:
            x = xs[position]
            return jax.jvp(lambda x: function(*xs[:position], x, *xs[position + 1 :]), [x], [jnp.ones_like(x)])[1]

        return with_slopes(partial, *slopes_of(partial, count, times), times=times)(*operands)

    return [functools.partial(slope, position) for position in range(count)]


def with_derivative_of(value: Any, other: Any) -> Any:
    """`value`, with the derivatives of `other`."""
    function = custom_jvp(lambda value, other: value)
    function.defjvp(lambda primals, tangents: (function(*primals), tangents[1]))
    return function(jax.lax.stop_gradient(value), other)


def refusing(*sentences: str | Hint) -> Function:
    """A function that raises an error when it is called, to stand for a derivative that is not known."""

    def refuse(*args: Any) -> Any:
        raise UnsupportedError(*sentences)

    return refuse


def undifferentiable(origin: Origin, forward: Function, *args: Any) -> Any:
    """`forward(*args)`, where a tangent that reaches it is an error."""
    advice = "Give it a JAX function through `lowerings=`, or keep gradients from it with `jax.lax.stop_gradient`."
    return differentiate_as(forward, refusing(f"{origin} has no derivative.", advice), *args)
