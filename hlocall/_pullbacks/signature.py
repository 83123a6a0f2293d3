"""How a pullback's parameters and results line up with its function's.

It takes the function's inputs and a cotangent for each floating result. It gives a gradient for each floating input, or
for some, if their types tell which. JAX also gives integers a placeholder among the cotangents and the gradients, and a
pullback may have those.
"""

import itertools
from collections.abc import Sequence
from typing import TypeVar

from hlocall._errors import BindingError
from hlocall._ir import DYNAMIC, Block, Function, Type, Value
from hlocall._ir.types import listed
from hlocall._jax.utils import marked

T = TypeVar("T")

_RULE = (
    "A pullback takes the inputs and then a cotangent for each floating result, and gives a gradient for each floating "
    "input, or for some whose types tell which they are."
)


def floating_part(items: Sequence[T], values: Sequence[Value]) -> list[T]:
    """The items that stand for the floating ones of these values."""
    return marked(items, [x.is_floating for x in values])


def placeholders(function: Block, pullback: Block) -> list[Type | None]:
    """For each cotangent that the pullback takes, the type of its placeholder, or None if it is a real one."""
    cotangents = pullback.args[len(function.args) :]
    if len(cotangents) != len(function.results):
        return [None] * len(cotangents)
    pairs = zip(cotangents, function.results, strict=True)
    return [None if y.is_floating else x.type.with_shape(y.shape[: len(x.shape)]) for x, y in pairs]


def covered_inputs(function: Function, pullback: Block, advice: str) -> list[bool]:
    """For each of the function's inputs, whether the pullback gives its gradient. One that does not fit is refused."""
    args, results = function.body.args, function.body.results
    cotangents = pullback.args[len(args) :]
    cotangents = tuple(floating_part(cotangents, results)) if len(cotangents) == len(results) else cotangents
    taken, wanted = [*pullback.args[: len(args)], *cotangents], [*args, *floating_part(results, results)]
    check_fit(function.name, "take", taken, wanted, advice)
    floats = [i for i, x in enumerate(args) if x.is_floating]
    gradients = floating_part(pullback.results, pullback.results)
    choices = _choices([[i] for i in floats], args, gradients) if gradients else []
    if len(choices) > 1 and all(function.paths):  # Enzyme and JAX differentiate whole arguments.
        roots = [path and path.root for path in function.paths]
        arguments = [list(group) for _, group in itertools.groupby(floats, roots.__getitem__)]
        choices = _choices(arguments, args, gradients) or choices
    if len(choices) != 1:
        check_fit(function.name, "give", gradients, [args[i] for i in floats], advice)
    chosen = set(choices[0] if choices else floats)
    return [i in chosen for i in range(len(args))]


def _choices(groups: Sequence[list[int]], args: Sequence[Value], gradients: Sequence[Value]) -> list[list[int]]:
    """Up to two ways to pick groups of arguments that have the gradients' types, in order."""
    ways: dict[int, list[list[int]]] = {0: [[]]}  # By how many gradients they account for.
    left = sum(map(len, groups))
    for group in groups:
        left -= len(group)
        following = {done: picks for done, picks in ways.items() if len(gradients) - done <= left}
        for done, picks in ways.items():
            if _all_agree(gradients[done : (end := done + len(group))], [args[i] for i in group]):
                following[end] = [*following.get(end, []), *(pick + group for pick in picks)][:2]
        ways = following
    return ways.get(len(gradients), [])


def check_fit(function: str, verb: str, actual: Sequence[Value], wanted: Sequence[Value], advice: str = "") -> None:
    if not _all_agree(actual, wanted):
        raise BindingError(
            f"The vjp does not fit @{function}: it must {verb} {listed(x.type for x in wanted)}, but it "
            f"{verb}s {listed(x.type for x in actual)}.",
            _RULE,
            advice,
        )


def _all_agree(actual: Sequence[Value], wanted: Sequence[Value]) -> bool:
    return len(actual) == len(wanted) and all(map(_agree, actual, wanted))


def _agree(a: Value, b: Value) -> bool:
    sizes_agree = all(m == n or DYNAMIC in (m, n) for m, n in zip(a.shape, b.shape, strict=False))
    return sizes_agree and (a.type.dtype, len(a.shape)) == (b.type.dtype, len(b.shape))
