"""Enzyme's transformations of a function, as JAX's own."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from hlocall._ir import Op, Value
from hlocall._ops.evaluator import Region
from hlocall._ops.failures import MalformedOpError
from hlocall._ops.registry import rule

# `conventions.py` acts on `strong_zero`.
_ATTRIBUTES = "activity:word_list ret_activity:word_list strong_zero width:integer"


@rule("enzyme.batch", attributes="batch_shape:integer_list")
def batch(op: Op, fn: Region, *inputs: Array) -> Sequence[Array]:
    if len(inputs) != len(fn.block.args):
        raise MalformedOpError(f"its function takes {len(fn.block.args)} operands.")
    function: Callable[..., list[Array]] = fn.__call__
    for size in reversed(op["batch_shape"]):
        function = jax.vmap(function, axis_size=size)
    return function(*inputs)


class _Activity(NamedTuple):
    role: str  # const, active or dup.
    is_returned: bool


def _activities(op: Op, attribute: str, values: Sequence[Value], roles: str) -> list[_Activity]:
    known = {f"enzyme_{role}{end}": _Activity(role, not end) for role in roles.split() for end in ("", "noneed")}
    if unknown := [name for name in op[attribute] if name not in known]:
        raise NotImplementedError(f"its {attribute} has {unknown[0]}, which is none of {', '.join(known)}.")
    if len(op[attribute]) != len(values):
        raise MalformedOpError(f"its {attribute} has {len(op[attribute])} entries, not {len(values)}.")
    return [known[name] for name in op[attribute]]


class _Problem:
    """A function at a point, seen as a function of only the arguments whose activity is `role`."""

    def __init__(self, op: Op, fn: Region, inputs: Sequence[Array], role: str) -> None:
        self.op, self.fn, self.role = op, fn, role
        activities = _activities(op, "activity", fn.block.args, f"const dup {role}")
        self.outputs = _activities(op, "ret_activity", fn.block.results, f"const dup {role}")
        seeds = sum(output.role == "active" for output in self.outputs)
        if len(inputs) != (count := sum(1 + (a.role == "dup") for a in activities) + seeds):
            raise MalformedOpError(f"its activities call for {count} operands.")
        self.primals: list[Array] = []
        self.shadows: list[Array] = []
        remaining: Iterator[Array] = iter(inputs)
        for activity in activities:
            self.primals.append(next(remaining))
            if activity.role == "dup":
                self.shadows.append(next(remaining))
        self.seeds = list(remaining)
        self.moving = [position for position, activity in enumerate(activities) if activity.role == role]
        if any(fn.block.args[position].type.kind not in "fc" for position in self.moving):
            raise NotImplementedError("it differentiates with respect to an integer. Mark that argument `Const`.")
        self.point = [self.primals[position] for position in self.moving]
        self.moved = [i for i, x in enumerate(fn.block.results) if self.outputs[i].role == role and x.is_floating]

    def __call__(self, *point: Array) -> tuple[list[Array], list[Array]]:
        """The results that are differentiated, and all of them."""
        given = dict(zip(self.moving, point, strict=True))
        results = self.fn(*(given.get(position, x) for position, x in enumerate(self.primals)))
        return [results[position] for position in self.moved], results

    def widened(self, function: Callable[..., Any], out_axes: Any = 0) -> Callable[..., Any]:
        """With a width over 1, every derivative has a leading axis of that size."""
        width = self.op.get("width", 1)
        return function if width == 1 else jax.vmap(function, out_axes=out_axes, axis_size=width)


@rule("enzyme.fwddiff", attributes=_ATTRIBUTES)
def fwddiff(op: Op, fn: Region, *inputs: Array) -> Sequence[Array]:
    problem = _Problem(op, fn, inputs, "dup")

    def push(tangents: list[Array]) -> tuple[list[Array], list[Array]]:
        _, slopes, values = jax.jvp(problem, problem.point, tangents, has_aux=True)
        given = dict(zip(problem.moved, slopes, strict=True))
        return values, [given.get(position, jnp.zeros_like(value)) for position, value in enumerate(values)]

    values, slopes = problem.widened(push, (None, 0))(problem.shadows)
    results = []
    for output, value, slope in zip(problem.outputs, values, slopes, strict=True):
        results += [value] * output.is_returned + [slope] * (output.role == "dup")
    return results


@rule("enzyme.autodiff", attributes=f"{_ATTRIBUTES} atomic_add")
def autodiff(op: Op, fn: Region, *inputs: Array) -> Sequence[Array]:
    """In reverse mode a `dup` value's shadow is memory to add to. A tensor has none, so there it is a constant."""
    problem = _Problem(op, fn, inputs, "active")
    _, pullback, values = jax.vjp(problem, *problem.point, has_aux=True)
    seeded = (position for position, output in enumerate(problem.outputs) if output.role == "active")
    seeds = dict(zip(seeded, problem.seeds, strict=True))

    def pull(cotangents: list[Array]) -> list[Array]:
        # Enzyme's complex cotangents are the conjugates of JAX's.
        return list(map(jnp.conj, pullback(list(map(jnp.conj, cotangents)))))

    gradients = problem.widened(pull)([seeds[position] for position in problem.moved])
    return [value for value, output in zip(values, problem.outputs, strict=True) if output.is_returned] + gradients
