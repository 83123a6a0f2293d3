"""A primitive for a linear map with its own transpose. As a JVP's tangent, it gives a function both modes.

`jax.custom_vjp` rules out forward mode. `linear_call` has no `vmap`, and traces the map even if it is only transposed.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad

from hlocall._jax.small_primitives import batch_size, new_primitive
from hlocall._jax.utils import marked, of_marked, real_tangents
from hlocall._ops.custom_derivatives import differentiate_as

Map = Callable[[list[Any], list[Any]], list[Any]]  # From the coefficients and a vector, to a vector.


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class LinearMap:
    apply: Map
    transpose: Map  # An entry of its vector that is known to be zero is None.
    tangent: Callable[..., list[Any]]  # From the coefficients, a vector, and the coefficients' tangents or None.
    results: Sequence[Any]  # Their avals.
    transposable: Map | None = None  # The values of `transpose`, by ops that JAX can transpose in their turn.

    def __call__(self, coefficients: Sequence[Array], vector: Sequence[Array]) -> list[Array]:
        return _linear_map_p.bind(*coefficients, *vector, map=self, count=len(coefficients))


def from_transpose(
    plain: Map, transpose: Map, untranspose: Callable[..., Any], results: Sequence[Any], is_transposable: bool = False
) -> LinearMap:
    """The map whose value is `untranspose(pull, vector)`, where `pull` is its transpose with the coefficients given.

    `plain` is a cheaper `transpose`, whose derivative in the coefficients may be wrong.
    """

    def tangent(coefficients: list[Array], vector: list[Array], tangents: list[Any]) -> list[Array]:
        """The map's change is linear in the coefficients' tangents, and is again known by its transpose."""
        count, mask = len(coefficients), [t is not None for t in tangents]

        def second(both: list[Array], cotangents: list[Any]) -> list[Array]:
            of_varied = of_marked(lambda coefficients: transpose(coefficients, cotangents), both[:count], mask)
            return list(jax.vjp(of_varied, *marked(both[:count], mask))[1](both[count:]))

        return from_transpose(second, second, untranspose, results)([*coefficients, *vector], marked(tangents, mask))

    def apply(coefficients: list[Array], vector: list[Array]) -> list[Array]:
        return untranspose(functools.partial(plain, coefficients), vector)

    return LinearMap(apply, transpose, tangent, results, plain if is_transposable else None)


def _abstract(*avals: Any, map: LinearMap, count: int) -> list[Any]:
    return list(map.results)


def _apply(*args: Array, map: LinearMap, count: int) -> list[Array]:
    return map.apply(list(args[:count]), list(args[count:]))


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, map: LinearMap, count: int) -> Any:
    coefficients, vector = list(primals[:count]), list(primals[count:])
    real = real_tangents(tangents)
    terms = [map.tangent(coefficients, vector, real[:count])] if any(t is not None for t in real[:count]) else []
    if not terms or any(t is not None for t in real[count:]):
        terms.append(map(coefficients, [ad.instantiate_zeros(t) for t in tangents[count:]]))
    return map(coefficients, vector), [functools.reduce(jnp.add, parts) for parts in zip(*terms, strict=True)]


def _transpose(cotangents: Sequence[Any], *args: Any, map: LinearMap, count: int) -> list[Any]:
    results = map.transpose(list(args[:count]), [None if isinstance(x, ad.Zero) else x for x in cotangents])
    pairs = zip(args[count:], results, strict=True)
    return [None] * count + [y if ad.is_undefined_primal(x) else None for x, y in pairs]


def _batch(args: Sequence[Array], axes: Sequence[Any], *, map: LinearMap, count: int) -> Any:
    size, of_coefficients, of_vector = batch_size(args, axes), list(axes[:count]), list(axes[count:])

    def mapped(function: Callable[..., Any], *more_axes: Any) -> Any:
        return jax.vmap(function, (of_coefficients, *more_axes), axis_size=size)

    def by_rows(coefficients: list[Any], vector: list[Any]) -> list[Any]:
        rows = zip(mapped(map.transpose, 0)(coefficients, vector), of_vector, strict=True)
        return [x.sum(0) if axis is None else jnp.moveaxis(x, 0, axis) for x, axis in rows]

    likes = [(x.shape, x.dtype) for x in args[count:]]

    def at_once(coefficients: list[Any], vector: list[Any]) -> list[Any]:
        """Map the linear map itself and transpose that, so that a shared weight needs no gradient for each row."""
        zeros = [None if x is None else jnp.zeros(y.shape, y.dtype) for x, y in zip(vector, map.results, strict=True)]

        def push(coefficients: list[Any], tangents: list[Any]) -> list[Any]:
            assert map.transposable
            return jax.vjp(functools.partial(map.transposable, coefficients), zeros)[1](tangents)[0]

        pushed = functools.partial(mapped(push, of_vector), coefficients)
        return jax.vjp(pushed, [jnp.zeros(*like) for like in likes])[1](vector)[0]

    results = [jax.core.ShapedArray((size, *aval.shape), aval.dtype) for aval in map.results]
    batched = LinearMap(
        mapped(map.apply, of_vector),
        functools.partial(differentiate_as, at_once, by_rows) if map.transposable and None in of_vector else by_rows,
        mapped(map.tangent, of_vector, of_coefficients),
        results,
        map.transposable and at_once,
    )
    return batched(args[:count], args[count:]), [0] * len(results)


_RULES = {"run": _apply, "jvp": _jvp, "transpose": _transpose, "batch": _batch}
_linear_map_p = new_primitive("hlocall_linear_map", _abstract, multiple_results=True, **_RULES)
