"""Small tools around JAX's transformations: lists split by a mask, derivatives in some arguments, tests of types."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax.extend.core import Literal
from jax.interpreters import ad

from hlocall._ir import Value, kind

T = TypeVar("T")


def marked(items: Sequence[T], mask: Sequence[bool]) -> list[T]:
    return [item for item, mark in zip(items, mask, strict=True) if mark]


def unmarked(items: Sequence[T], mask: Sequence[bool]) -> list[T]:
    return marked(items, [not mark for mark in mask])


def merge_lists(mask: Sequence[bool], unmarked: Sequence[T], marked: Sequence[T]) -> list[T]:
    sides = iter(unmarked), iter(marked)
    return [next(sides[side]) for side in mask]


def of_marked(function: Callable[[list[Any]], T], args: Sequence[Any], mask: Sequence[bool]) -> Callable[..., T]:
    """A function of a list, as a function of the marked arguments alone."""
    return lambda *xs: function(merge_lists(mask, unmarked(args, mask), xs))


def real_tangents(tangents: Sequence[Any]) -> list[Any]:
    """With None for each that is known to be zero."""
    return [None if isinstance(t, ad.Zero) or t.dtype == jax.dtypes.float0 else t for t in tangents]


def partial_jvp(function: Callable[[list[Any]], Any], args: Sequence[Any], tangents: Sequence[Any]) -> Any:
    """`jax.jvp` of a function of a list. An argument whose tangent is None is held."""
    moving = [t is not None for t in tangents]
    return jax.jvp(of_marked(function, args, moving), marked(args, moving), marked(tangents, moving))


def interpret(closed: Any, args: Sequence[Any], run: Callable[[Any, list[Any]], Any]) -> list[Any]:
    """As `eval_jaxpr`, where `run(eqn, operands)` gives an equation's results, or None to leave it as it is."""
    arrays = dict(zip((*closed.jaxpr.constvars, *closed.jaxpr.invars), (*closed.consts, *args), strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [x.val if isinstance(x, Literal) else arrays[x] for x in atoms]

    for eqn in closed.jaxpr.eqns:
        if (results := run(eqn, operands := read(eqn.invars))) is None:
            results = eqn.primitive.bind(*operands, **eqn.params)
        arrays.update(zip(eqn.outvars, jax.tree.leaves(results), strict=True))
    return read(closed.jaxpr.outvars)


def is_key(x: Any) -> bool:
    return hasattr(x, "dtype") and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def is_floating(x: Any) -> bool:
    """Of an array, an entry of a signature or an IR value."""
    return x.is_floating if isinstance(x, Value) else kind(x.dtype) in "fc"


def floating_vjp(function: Callable[[list[Any]], Any], args: Sequence[Any]) -> tuple[list[Any], Callable[..., Any]]:
    """`jax.vjp` of a function of a list, from its floating arguments to its floating results."""
    moving = list(map(is_floating, args))
    part = of_marked(lambda xs: list(filter(is_floating, jax.tree.leaves(function(xs)))), args, moving)
    return jax.vjp(part, *marked(args, moving))


def pullback_of(function: Callable[..., Any], count: int) -> Callable[..., list[Any]]:
    """From the function's `count` arguments and its floating results' cotangents, to the floating ones' gradients."""

    def pullback(*xs: Any) -> list[Any]:
        return list(floating_vjp(lambda args: function(*args), xs[:count])[1](list(xs[count:])))

    return pullback
