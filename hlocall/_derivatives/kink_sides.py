"""Differentiates an expression whose kinks are hit together, by its slope on one side.

The leaves are moved in a fixed direction, and each tie goes to the operand that this moves ahead. The direction is
reversed where that keeps the first kink's own convention, such as ReLU's slope of 0. The result is the derivative of
one smooth piece of the function, to every order. So it is the true one wherever the function is smooth.
"""

import collections
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hlocall._derivatives.expressions import spelling
from hlocall._ir import Block, Op, Trait, Value, kind
from hlocall._jax.utils import marked, merge_lists, unmarked
from hlocall._ops import Region, apply
from hlocall._ops.custom_derivatives import differentiate_as, with_derivative_of
from hlocall._ops.elementwise import select
from hlocall._ops.registry import elementwise

Moving = tuple[Array, Any]  # A value, and the rate at which it moves: None unless it is floating.

_UPWARD = {"GT": True, "GE": True, "LT": False, "LE": False}
# Each of these is its operand, raised to some bounds and lowered to others. A bound is a number or an operand's
# position. Those whose convention at a tie is one of the two sides come first.
_BOUNDED: dict[str, tuple[int, list[tuple[bool, float | int]]]] = {
    "hlocall.relu": (0, [(True, 0.0)]),
    "hlocall.relu6": (0, [(True, 0.0), (False, 6.0)]),
    "hlocall.left_minimum": (0, [(False, 1)]),
    "stablehlo.clamp": (1, [(True, 0), (False, 2)]),
    "stablehlo.abs": (0, []),
    "stablehlo.maximum": (0, [(True, 1)]),
    "stablehlo.minimum": (0, [(False, 1)]),
    "hlocall.clip": (0, [(True, 1), (False, 2)]),
}
SIGN = "stablehlo.sign"
UNALIGNED = "hlocall.unaligned_kinks"
_JUMPS = ("stablehlo.compare", SIGN)  # On a side these have other values than on the kink itself.
_ORDER = [_JUMPS[0], *_BOUNDED, _JUMPS[1]]
# XLA copies the search for a side into each kernel that reads it. For an expression of more ops than this, compiling
# those copies takes minutes, so the search runs apart.
_MOST_FUSED = 100


def priority(op: Op) -> int | None:
    """None unless the op has a kink. Of several that are hit, the lowest keeps its convention."""
    if op.name not in _ORDER or op.operands[0].type.kind != "f":
        return None
    return None if op.name == _JUMPS[0] and op["comparison_direction"] not in _UPWARD else _ORDER.index(op.name)


@elementwise("hlocall.left_minimum", traits=Trait.FINITE_SLOPE)
def left_minimum(op: Op, a: Array, b: Array) -> Array:
    """At a tie, the slopes are those just to the left of it, where `a < b`."""
    return select(lax.gt(a, b) | lax.ne(b, b), b, a)


@elementwise(UNALIGNED, traits=Trait.FINITE_SLOPE | Trait.LINEAR)
def unaligned_kinks(op: Op, x: Array) -> Array:
    """Marks the end of an expression with too many kinks to align, so that its gradient comes with a warning."""
    return x


@elementwise("hlocall.aligned_kinks", attributes="directions")
def aligned_kinks(op: Op, expression: Region, *leaves: Array) -> Array:
    """The region gives the expression's value, and then those of its kinks in the order of their priority."""
    block, walk = expression.block, functools.partial(_Walk, expression.block, op["directions"])

    def value(*leaves: Array) -> Array:
        return Region(block)(*leaves)[0]

    def find_sign(fixed: Sequence[Array]) -> Array:
        first = walk(fixed, jnp.ones(op.type.shape, np.int8))
        sign = jnp.where(first.hits > 1, jnp.where(first.is_against, np.int8(-1), np.int8(1)), np.int8(0))
        if any(block.definitions[x].name in _JUMPS for x in block.results[1:]):
            # Where the function jumps, or has a case of its own for this point, no side stands for it.
            side = walk(fixed, sign)
            sign = jnp.where(~_jumps(block, fixed, side) & jnp.isfinite(side.result[1]), sign, np.int8(0))
        return sign

    def one_sided(*leaves: Array) -> Array:
        fixed = lax.stop_gradient(leaves)
        if len(block.ops) <= _MOST_FUSED:
            sign = find_sign(fixed)
        else:  # A loop of one trip or none. A branch would become a `select` under `vmap`, and be fused after all.
            start = _is_any_hit(block, fixed), jnp.zeros(op.type.shape, np.int8)
            _, sign = lax.while_loop(lambda state: state[0], lambda _: (jnp.array(False), find_sign(fixed)), start)
        return with_derivative_of(value(*fixed), walk(leaves, sign).result[0])

    return differentiate_as(value, one_sided, *leaves)


def _is_any_hit(block: Block, leaves: Sequence[Array]) -> Array:
    """Whether any element ties at any kink. If none does, no side is taken."""
    kinks = [block.definitions[x] for x in block.results[1:]]
    values = iter(Region(block.replace(results=tuple(x for op in kinks for x in op.operands)))(*leaves))
    ties = []
    for op in kinks:
        compared: list[Any] = [next(values) for _ in op.operands]
        if len(compared) == 1:
            compared += [bound for _, bound in _BOUNDED.get(op.name, (0, []))[1]] or [0.0]
        ties += [a == b for a, b in itertools.combinations(compared, 2)]
    return jnp.any(functools.reduce(jnp.logical_or, ties))


class _Walk:
    """Evaluates an expression with its leaves moving in `sign` times their directions."""

    def __init__(self, block: Block, directions: Sequence[float], leaves: Sequence[Array], sign: Array) -> None:
        self.hits = jnp.zeros(sign.shape, np.int32)  # How many kinks are hit.
        self.weights = _weights(block)
        moving: dict[Any, Moving] = {
            arg: (x, sign.astype(x.dtype) * np.asarray(direction, x.dtype) if arg.is_floating else None)
            for arg, x, direction in zip(block.args, leaves, directions, strict=True)
        }
        verdicts = dict.fromkeys(block.results[1:])
        for op in block.ops:
            operands = [moving.get(x) or _at_rest(_constant(x)) for x in op.operands]
            moving[op.results[0]] = _plainly(op, operands)
            if op.results[0] in verdicts:
                moving[op.results[0]], verdicts[op.results[0]] = self._from_side(op, operands, moving[op.results[0]])
        self.values, self.result = {x: value for x, (value, _) in moving.items()}, moving[block.results[0]]
        self.is_against = jnp.zeros(sign.shape, bool)  # Whether the first kink to take a side broke its convention.
        for takes_side, is_against in reversed(verdicts.values()):  # type: ignore[misc]
            self.is_against = jnp.where(takes_side, is_against, self.is_against)

    def _from_side(self, op: Op, operands: list[Moving], plain: Moving) -> tuple[Moving, tuple[Array, Array]]:
        """A kink's result; where it takes a side; and where that side is not the one that it takes alone."""
        sides = []

        def is_ahead(a: Moving, b: Moving) -> Array:
            is_tie = a[0] == b[0]
            self.hits += is_tie.astype(np.int32) * self.weights[op]
            sides.append(is_tie & ((a[1] > b[1]) | (a[1] < b[1])))
            return (a[0] > b[0]) | (is_tie & (a[1] > b[1]))

        def number(bound: float) -> Moving:
            return _at_rest(jnp.full_like(operands[0][0], bound))

        if op.name == "stablehlo.compare":
            result: Any = is_ahead(*operands) == _UPWARD[op["comparison_direction"]], None
        elif op.name == SIGN:
            result = _choose(is_ahead(operands[0], number(0)), number(1), number(-1))
        elif op.name == "stablehlo.abs":
            result = _choose(is_ahead(operands[0], number(0)), operands[0], jax.tree.map(lax.neg, operands[0]))
        else:
            start, bounds = _BOUNDED[op.name]
            result = operands[start]
            for is_floor, bound in bounds:
                limit = number(bound) if isinstance(bound, float) else operands[bound]
                result = _choose(is_ahead(result, limit) == is_floor, result, limit)
        takes_side, part = functools.reduce(jnp.logical_or, sides), op.name not in _JUMPS
        return _choose(takes_side, result, plain), (takes_side, result[part] != plain[part])


def _weights(block: Block) -> dict[Op, int]:
    """How many kinks each op counts for. A copy that differs only by guards counts for none, a sign for each use."""
    originals: dict[Value, Value] = {}
    first: dict[Any, Op] = {}
    for op in block.ops:
        operands = [originals.get(x, x) for x in op.operands]
        is_guard = op.has(Trait.GUARD)
        originals[op.results[0]] = operands[1] if is_guard else first.setdefault(spelling(op, operands), op).results[0]
    uses = collections.Counter(originals.get(x) for op in first.values() for x in op.operands)
    weights = dict.fromkeys(block.ops, 0)
    return weights | {op: max(uses[op.results[0]], 1) if op.name == SIGN else 1 for op in first.values()}


def _jumps(block: Block, leaves: Sequence[Array], side: _Walk) -> Array:
    """Where the value on a side is not that on the kink. A difference ends at an op that leaves only rounding."""
    values = dict(zip(block.args, leaves, strict=True))
    differs: dict[Value, Array] = {}
    for op in block.ops:
        operands = [values[x] if x in values else _constant(x) for x in op.operands]
        values[x := op.results[0]] = apply(op, list(map(Region, op.regions)), operands)[0]
        causes = [differs[y] for y in op.operands if y in differs]
        if causes or op.name in _JUMPS:
            a, b = values[x], side.values[x]
            is_near = jnp.isclose(a, b, 4 * float(jnp.finfo(a.dtype).eps), 0) if x.is_floating else a == b
            is_near &= op.name != "hlocall.jax_function"  # Its value may be a leaf, which is the same on every side.
            differs[x] = ~is_near & (True if op.name in _JUMPS else functools.reduce(jnp.logical_or, causes))
    return differs.get(block.results[0], jnp.zeros(block.results[0].shape, bool))


def _plainly(op: Op, operands: list[Moving]) -> Moving:
    def function(*xs: Array) -> Array:
        return apply(op, list(map(Region, op.regions)), xs)[0]

    values = [x for x, _ in operands]
    if not op.results[0].is_floating:
        return function(*values), None
    if op.has(Trait.GUARD):  # It ends a gradient, but its operand still moves, and a kink may read that.
        return function(*values), operands[1][1]
    mask = [rate is not None for _, rate in operands]
    fixed = lax.stop_gradient(values)
    rates = [rate for _, rate in operands if rate is not None]
    _, rate = jax.jvp(lambda *xs: function(*merge_lists(mask, unmarked(fixed, mask), xs)), marked(fixed, mask), rates)
    return function(*values), rate


def _constant(x: Value) -> Array:
    return jnp.broadcast_to(x.splat, x.shape)


def _at_rest(x: Array) -> Moving:
    return x, jnp.zeros_like(x) if kind(x.dtype) in "fc" else None


def _choose(pred: Array, a: Moving, b: Moving) -> Moving:
    return jax.tree.map(functools.partial(select, pred), a, b)
