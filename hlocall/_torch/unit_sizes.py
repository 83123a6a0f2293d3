"""Lets a dynamic size be 1 where the model tests for that, but computes the same either way.

    if batch != positions.shape[0]:
        positions = positions.expand(batch, -1)

Here the test would bar a batch of one. So the model is traced again with that size fixed at 1, and if both traces are
shown to give the same results at that size, the test no longer applies there.
"""

import contextlib
import copy
from collections.abc import Sequence
from typing import Any

import sympy

from hlocall._errors import HloCallError
from hlocall._torch import sizes
from hlocall._torch.capture import Capture, capture
from hlocall._torch.examples import Example

_MOST_TRACES = 4  # Enough for two sizes, alone and together.


def relaxed_questions(captured: Capture, example: Example, axes: Sequence[dict[int, Any]]) -> list[Any]:
    """The model's tests of its sizes, each waived for a size of 1 where that is right."""
    return _relaxed(captured, example, axes, {})


def _relaxed(
    captured: Capture, example: Example, axes: Sequence[dict[int, Any]], traces: dict[Any, Capture | None]
) -> list[Any]:
    if (shapes := sizes.shape_environment(captured.inputs)) is None:
        return []
    questions, further = list(map(shapes.replace, captured.questions)), []
    for symbol in sorted(captured.at_unit_sizes, key=str):
        is_barred = any(fact.subs(symbol, 1) == sympy.false for fact in sizes.guards_of(shapes))
        if is_barred or (small := _at_unit_size(symbol, captured, example, axes)) is None:
            continue
        if (key := tuple(x.shape for x in small[0].inputs.values())) not in traces and len(traces) < _MOST_TRACES:
            traces[key] = None
            with contextlib.suppress(HloCallError):
                traces[key] = capture(*small, has_fingerprint=True)
        if (other := traces.get(key)) and other.fingerprint == captured.at_unit_sizes[symbol]:
            own = sizes.shape_environment(other.inputs)
            facts = [*_relaxed(other, *small, traces), *(sizes.guards_of(own) if own else ())]
            questions = [sympy.Eq(symbol, 1) | fact if symbol in fact.free_symbols else fact for fact in questions]
            further += [sympy.Ne(symbol, 1) | fact for fact in facts]
    return questions + further


def _at_unit_size(
    symbol: Any, captured: Capture, example: Example, axes: Sequence[dict[int, Any]]
) -> tuple[Example, list[dict[int, Any]]] | None:
    """The example cut down to where the symbol is 1, and the axes that are still dynamic."""
    small, left = copy.copy(example), []
    small.inputs = dict(example.inputs)
    for keys, fake, dynamic in zip(example.inputs, captured.inputs, axes, strict=True):
        shape = [sizes.expression(size) for size in fake.shape]
        unit = {axis: size.subs(symbol, 1) for axis, size in enumerate(shape) if symbol in size.free_symbols}
        for axis, size in unit.items():
            if not size.is_Integer or not 0 < size <= small.inputs[keys].shape[axis]:
                return None
            small.inputs[keys] = small.inputs[keys].narrow(axis, 0, int(size))
        left.append({axis: size for axis, size in dynamic.items() if axis not in unit})
    return small, left
