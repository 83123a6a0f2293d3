"""Random inputs for a module of which nothing is known but its types."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from hlocall._ir import DYNAMIC, Block, Builder, Op, Type, each_block, rewrite
from hlocall._ir.host_arrays import drawn
from hlocall._ops import Region

MOST_TRIPS = 10_000
_DYNAMIC_SIZE = 4
# The ranges of floats and of integers, to be tried in turn until every result is finite.
_RANGES = [((-1, 1), (1, 4)), ((0.1, 0.9), (0, 2)), ((0.1, 0.9), (1, 2)), ((1.1, 3), (0, 1))]


def example_shape(type: Type) -> tuple[int, ...]:
    bounds = type.bounds or [DYNAMIC] * len(type.shape)
    fitting = (_DYNAMIC_SIZE if bound == DYNAMIC else min(bound, _DYNAMIC_SIZE) for bound in bounds)
    return tuple(fit if size == DYNAMIC else size for size, fit in zip(type.shape, fitting, strict=True))


def samples(types: Sequence[Type]) -> Iterator[list[np.ndarray]]:
    """Lists of inputs, from one range after another. They are the same on every run."""
    rng = np.random.default_rng(0)

    def draw(type: Type, floats: tuple[float, float], integers: tuple[int, int], is_small: bool) -> np.ndarray:
        shape = example_shape(type)
        if type.kind not in "fc":
            return np.asarray(rng.integers(*((0, 2) if type.kind == "b" else integers), shape)).astype(type.dtype)
        x = drawn(functools.partial(rng.uniform, *floats), shape, complex if type.kind == "c" else float)
        # A matrix may be a layer's weights, and large ones would saturate or overflow a deep network.
        if is_small and len(shape) > 1 and x.size:
            x = x / (x.size / min(shape)) ** (0.5 if floats[0] < 0 else 1)
        return np.asarray(x).astype(type.dtype)

    for is_small in (True, False):
        for floats, integers in _RANGES:
            yield [draw(type, floats, integers, is_small) for type in types]
    yield [_definite(draw(type, *_RANGES[1], True)) for type in types]


def capped(block: Block, overran: Callable[[Op], None]) -> Block:
    """The block with every loop cut off after `MOST_TRIPS`, as random inputs may keep one going for ever."""

    def loop(op: Op, *uses: Array) -> list[Array]:
        arrays = dict(zip(op.uses, uses, strict=True))
        cond, body = (Region(region, tuple(arrays[value] for value in region.captures)) for region in op.regions)

        def goes_on(counted: Any) -> Array:
            return cond(*counted[1])[0] & (counted[0] < MOST_TRIPS)

        start = 0, list(uses[: len(op.operands)])
        trips, state = lax.while_loop(goes_on, lambda counted: (counted[0] + 1, body(*counted[1])), start)
        lax.cond(trips < MOST_TRIPS, lambda: None, lambda: jax.debug.callback(lambda: overran(op)))
        return state

    def cap(builder: Builder, op: Op) -> Op:
        attributes = {"function": functools.partial(loop, op), "config": {}}
        return Op("hlocall.lowering", op.uses, op.results, attributes, (), op.origin)

    # Enzyme's ops may differentiate their regions, which a loop of this form does not allow.
    return each_block(lambda b: rewrite(b, cap, "stablehlo.while"), lambda op: not op.name.startswith("enzyme"))(block)


def _definite(x: np.ndarray) -> np.ndarray:
    """A square matrix of small entries, made fit for a Cholesky factorisation."""
    if x.ndim < 2 or x.shape[-1] != x.shape[-2] or x.dtype.kind not in "fc":
        return x
    return (x + x.conj().swapaxes(-1, -2) + 4 * np.eye(x.shape[-1])).astype(x.dtype)
