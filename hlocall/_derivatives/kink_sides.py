"""Differentiates an expression whose kinks are hit together, by its slope on one side.

The leaves are moved in a fixed direction, and each tie goes to the operand that this moves ahead. The direction is
reversed where that keeps the first kink's own convention, such as ReLU's slope of 0. The result is the derivative of
one smooth piece of the function, to every order. So it is the true one wherever the function is smooth.

A search, which is not differentiated, gives each kink a *choice* for each element: the number of the piece that stands
for the kink there, counted from 1, or 0 for the kink's own rule. What is differentiated only selects those pieces.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hlocall._derivatives.expressions import originals
from hlocall._derivatives.fingerprints import exact_fingerprint
from hlocall._ir import Block, Op, Trait, Value, kind
from hlocall._jax.utils import partial_jvp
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
# XLA copies the search into each kernel that reads a choice. For an expression of more ops than this, compiling those
# copies takes long, so the search runs apart.
_MOST_FUSED = 40
_CHOICES_PER_WORD = 15  # XLA also copies the search for each array that it gives, so an int32 holds many choices.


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
    """Marks the end of an expression that is too large to align, so that its gradient comes with a warning."""
    return x


@elementwise("hlocall.aligned_kinks", attributes="directions leaders")
def aligned_kinks(op: Op, expression: Region, *leaves: Array) -> Array:
    """The region gives the expression's value, and then those of its kinks in the order of their priority.

    With `leaders`, the kinks are part of a group that is too large to copy here. Any kink that is hit then takes a
    side, and only that many of the first, which each expression of the group holds, may reverse the direction.
    """
    block, kinks = expression.block, _kinks(expression.block)

    def value(*leaves: Array) -> Array:
        return Region(block)(*leaves)[0]

    def one_sided(*leaves: Array) -> Array:
        fixed, search = lax.stop_gradient(leaves), _Search((exact_fingerprint(block), repr(op.attributes)), op)
        if len(block.ops) <= _MOST_FUSED:
            words = _search(search, fixed)
        else:  # A loop of one trip or none. A branch would become a `select` under `vmap`, and be fused after all.
            start = _is_any_hit(block, fixed), [jnp.zeros(op.type.shape, np.int32)] * len(kinks[::_CHOICES_PER_WORD])
            _, words = lax.while_loop(lambda s: s[0], lambda _: (jnp.array(False), _search(search, fixed)), start)
        choice_of = {kink: _unpacked(words, i) for i, kink in enumerate(kinks)}

        def with_choice(op: Op, operands: list[Array]) -> Array:
            result = _result(op, operands)
            return _chosen(choice_of[op], result, _pieces(op, operands)) if op in choice_of else result

        return with_derivative_of(value(*fixed), _values(block, leaves, with_choice)[block.results[0]])

    return differentiate_as(value, one_sided, *leaves)


def _is_any_hit(block: Block, leaves: Sequence[Array]) -> Array:
    """Whether any element ties at any kink. If none does, no side is taken."""
    kinks = _kinks(block)
    values = iter(Region(block.replace(results=tuple(x for op in kinks for x in op.operands)))(*leaves))
    ties = []
    for op in kinks:
        compared: list[Any] = [next(values) for _ in op.operands]
        if len(compared) == 1:
            compared += [bound for _, bound in _BOUNDED.get(op.name, (0, []))[1]] or [0.0]
        ties += [a == b for a, b in itertools.combinations(compared, 2)]
    return jnp.any(functools.reduce(jnp.logical_or, ties))


@dataclasses.dataclass(frozen=True)
class _Search:
    """Equal for equal expressions, so that JAX traces one search for all the steps of a recurrence."""

    key: tuple[str, str]
    op: Op = dataclasses.field(compare=False)


@functools.partial(jax.jit, static_argnums=0)
def _search(search: _Search, leaves: Sequence[Array]) -> list[Array]:
    """The kinks' choices, packed. A first walk tells where to reverse the direction, and a second takes the sides."""
    op, (block,) = search.op, search.op.regions
    kinks, weights = _kinks(block), _weights(block)
    has_jumps = any(kink.name in _JUMPS for kink in kinks)
    plain = _values(block, leaves, _result) if has_jumps else {}

    @jax.jit
    def in_direction(sign: Array) -> tuple[Array, Array, Array, list[Array]]:
        walk = _Walk(block, op["directions"], leaves, sign)
        hits = sum(tie.astype(np.int32) * weights[kink] for kink in kinks for tie in walk.ties[kink])
        is_valid = jnp.full(op.type.shape, True)
        if has_jumps:  # Where the function jumps, or has a case of its own for this point, no side stands for it.
            is_valid = ~_jumps(block, plain, walk) & jnp.isfinite(walk.moving[block.results[0]][1])
        is_against = jnp.full(op.type.shape, False)  # Whether the first kink to take a side breaks its convention.
        for kink in reversed(kinks[: op.get("leaders")]):
            is_against = select(walk.choices[kink] != 0, walk.is_against[kink], is_against)
        is_met = jnp.greater(hits, 0 if "leaders" in op.attributes else 1)
        return is_met, is_against, is_valid, _packed([walk.choices[kink] for kink in kinks])

    is_met, is_against, _, _ = in_direction(jnp.ones(op.type.shape, np.int8))
    _, _, is_valid, words = in_direction(select(is_against, np.int8(-1), np.int8(1)))
    return [select(is_met & is_valid, word, np.int32(0)) for word in words]


def _packed(choices: Sequence[Array]) -> list[Array]:
    shifted = [choice << 2 * (i % _CHOICES_PER_WORD) for i, choice in enumerate(choices)]
    starts = range(0, len(choices), _CHOICES_PER_WORD)
    return [functools.reduce(lax.bitwise_or, shifted[i : i + _CHOICES_PER_WORD]) for i in starts]


def _unpacked(words: Sequence[Array], i: int) -> Array:
    return (words[i // _CHOICES_PER_WORD] >> 2 * (i % _CHOICES_PER_WORD)) & 3


class _Walk:
    """Evaluates an expression with its leaves moving in `sign` times their directions."""

    def __init__(self, block: Block, directions: Sequence[float], leaves: Sequence[Array], sign: Array) -> None:
        self.ties: dict[Op, list[Array]] = {kink: [] for kink in _kinks(block)}  # One for each of a kink's bounds.
        self.choices: dict[Op, Array] = {}
        self.is_against: dict[Op, Array] = {}  # Where a kink's piece is not what its own rule gives.
        self.moving: dict[Value, Moving] = {
            arg: (x, sign.astype(x.dtype) * direction if arg.is_floating else None)
            for arg, x, direction in zip(block.args, leaves, directions, strict=True)
        }
        for op in block.ops:
            operands = [self.moving.get(x) or _at_rest(_constant(x)) for x in op.operands]
            result = _plainly(op, operands)
            self.moving[op.results[0]] = self._on_side(op, operands, result) if op in self.ties else result

    def _on_side(self, op: Op, operands: list[Moving], plain: Moving) -> Moving:
        values = _pieces(op, [x for x, _ in operands])
        if op.name in _JUMPS:
            pieces = list(map(_at_rest, values))
        else:
            pieces = list(zip(values, _pieces(op, [rate for _, rate in operands], is_rate=True), strict=True))
        self.choices[op] = choice = self._choice(op, operands, pieces)
        if op.name in _JUMPS:
            value = _chosen(choice, plain[0], values)
            self.is_against[op] = value != plain[0]
            return value, plain[1]
        rate = _chosen(choice, plain[1], [rate for _, rate in pieces])
        self.is_against[op] = rate != plain[1]
        return plain[0], rate

    def _choice(self, op: Op, operands: list[Moving], pieces: list[Moving]) -> Array:
        sides = []

        def is_ahead(a: Moving, b: Moving) -> Array:
            self.ties[op].append(is_tie := a[0] == b[0])
            is_faster = a[1] > b[1]
            sides.append(is_tie & (is_faster | (a[1] < b[1])))
            return select(is_tie, is_faster, a[0] > b[0])

        numbers = np.arange(4, dtype=np.int32)
        if bounds := _BOUNDED.get(op.name, (0, []))[1]:
            choice, current = numbers[1], pieces[0]
            for number, (is_floor, _), limit in zip(numbers[2:], bounds, pieces[1:], strict=False):
                stays = is_ahead(current, limit) if is_floor else ~is_ahead(current, limit)
                choice, current = jax.tree.map(functools.partial(select, stays), (choice, current), (number, limit))
        else:
            other = operands[1] if len(operands) > 1 else _at_rest(jnp.zeros_like(operands[0][0]))
            choice = select(is_ahead(operands[0], other), numbers[1], numbers[2])
        return select(functools.reduce(lax.bitwise_or, sides), choice, numbers[0])


def _pieces(op: Op, operands: list[Array], is_rate: bool = False) -> list[Array]:
    """A kink's smooth pieces: where its first operand is ahead and behind, or that operand and each of its bounds."""
    x = operands[0]
    if op.name == "stablehlo.compare":
        is_upward = _UPWARD[op["comparison_direction"]]
        return [jnp.full(x.shape, is_upward), jnp.full(x.shape, not is_upward)]
    if op.name == SIGN:
        return [jnp.full_like(x, 1), jnp.full_like(x, -1)]
    if op.name == "stablehlo.abs":
        return [x, lax.neg(x)]
    start, bounds = _BOUNDED[op.name]
    limits = (jnp.full_like(x, 0 if is_rate else b) if isinstance(b, float) else operands[b] for _, b in bounds)
    return [operands[start], *limits]


def _chosen(choice: Array, plain: Array, pieces: list[Array]) -> Array:
    for number, piece in enumerate(pieces, 1):
        plain = select(lax.eq(choice, np.int32(number)), piece, plain)
    return plain


def _kinks(block: Block) -> list[Op]:
    return [block.definitions[x] for x in block.results[1:]]


def _weights(block: Block) -> dict[Op, int]:
    """How many kinks each op counts for. A copy that differs only by guards counts for none, a sign for each use."""
    original = originals(block.ops)
    distinct = [op for op in block.ops if original[op.results[0]] is op.results[0]]
    uses = collections.Counter(original.get(x) for op in distinct for x in op.operands)
    return dict.fromkeys(block.ops, 0) | {op: max(uses[op.results[0]], 1) if op.name == SIGN else 1 for op in distinct}


def _jumps(block: Block, plain: dict[Value, Array], side: _Walk) -> Array:
    """Where the value on a side is not that on the kink. A difference ends at an op that leaves only rounding."""
    differs: dict[Value, Array] = {}
    for op in block.ops:
        operands = op.operands[-1:] if op.has(Trait.GUARD) else op.operands
        x, causes = op.results[0], [differs[y] for y in operands if y in differs]
        if op.name == "hlocall.jax_function" and causes:  # Its value may be a leaf, which is the same on every side.
            differs[x] = functools.reduce(lax.bitwise_or, causes)
        elif causes or op.name in _JUMPS:
            a, b = plain[x], side.moving[x][0]
            is_near = jnp.isclose(a, b, 4 * float(jnp.finfo(a.dtype).eps), 0) if x.is_floating else a == b
            differs[x] = ~is_near if op.name in _JUMPS else ~is_near & functools.reduce(lax.bitwise_or, causes)
    return differs.get(block.results[0], jnp.zeros(block.results[0].shape, bool))


def _values(block: Block, leaves: Sequence[Array], result: Callable[[Op, list[Array]], Array]) -> dict[Value, Array]:
    values = dict(zip(block.args, leaves, strict=True))
    for op in block.ops:
        values[op.results[0]] = result(op, [values[x] if x in values else _constant(x) for x in op.operands])
    return values


def _result(op: Op, operands: Sequence[Array]) -> Array:
    return apply(op, list(map(Region, op.regions)), operands)[0]


def _plainly(op: Op, operands: list[Moving]) -> Moving:
    values, rates = [x for x, _ in operands], [rate for _, rate in operands]
    if op.has(Trait.GUARD):  # It ends a gradient, but its operand still moves, and a kink may read that.
        return operands[-1]
    if not op.results[0].is_floating:
        return _result(op, values), None
    rates = [None if x.is_constant else rate for x, rate in zip(op.operands, rates, strict=True)]
    return partial_jvp(functools.partial(_result, op), values, rates)


def _constant(x: Value) -> Array:
    return jnp.broadcast_to(x.splat, x.shape)


def _at_rest(x: Array) -> Moving:
    return x, jnp.zeros_like(x) if kind(x.dtype) in "fc" else None
