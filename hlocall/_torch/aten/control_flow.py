"""PyTorch's branches and loops. A subgraph comes to a rule as a function that gives a list."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hlocall._torch.aten.arrays import reshape
from hlocall._torch.aten.dtypes import BOOL, convert
from hlocall._torch.aten.registry import Out, rule

Graph = Callable[..., list[Any]]


def _like(values: Sequence[Any], likes: Sequence[Any]) -> list[Array]:
    """A Python integer, for which there is no `Out`, is carried in 64 bits."""
    likes = [Out((), np.int64) if like is None else like for like in likes]
    return [reshape(convert(x, like.dtype), like.shape) for x, like in zip(values, likes, strict=True)]


def _truth(predicate: Any) -> Array:
    return reshape(convert(predicate, BOOL), ())


@rule("higher_order::cond")
def cond(out: list[Out], predicate: Any, if_true: Graph, if_false: Graph, operands: Sequence[Any]) -> list[Array]:
    return lax.cond(_truth(predicate), lambda: _like(if_true(*operands), out), lambda: _like(if_false(*operands), out))


@rule("higher_order::while_loop")
def while_loop(out: list[Out], goes_on: Graph, body: Graph, carried: Sequence[Any], fixed: Sequence[Any]) -> Any:
    return lax.while_loop(
        lambda state: _truth(goes_on(*state, *fixed)[0]),
        lambda state: _like(body(*state, *fixed), out),
        _like(carried, out),
    )


@rule("higher_order::scan")
def scan(out: list[Out], body: Graph, carried: Sequence[Array], rows: Sequence[Array], fixed: Sequence[Any]) -> Any:
    def step(state: list[Array], row: list[Array]) -> tuple[list[Array], list[Array]]:
        results = body(*state, *row, *fixed)
        return _like(results[: len(state)], state), results[len(state) :]

    state, stacks = lax.scan(step, list(carried), list(rows))
    return [*state, *stacks]


rule("higher_order::map_impl")(lambda out, body, rows, fixed: scan(out, body, [], rows, fixed))


@rule("higher_order::associative_scan")
def associative_scan(out: list[Out], combine: Graph, rows: Sequence[Array], fixed: Sequence[Any]) -> list[Array]:
    """One row after another, as the subgraph holds for the shape of one row only."""
    stacks = scan(out, lambda *args: combine(*args) * 2, [x[0] for x in rows], [x[1:] for x in rows], fixed)[
        len(rows) :
    ]
    return jax.tree.map(lambda x, stack: jnp.concatenate([x[:1], stack]), list(rows), stacks)


@rule("higher_order::with_effects")
def with_effects(out: Any, token: Array, op: Any, *args: Any, **kwargs: Any) -> list[Any]:
    """A print, or the check of a solver's status. The token only keeps those in order."""
    if op.namespace != "aten" or op._schema.returns:
        raise NotImplementedError(f"{op} has a side effect")
    return [token, None]
