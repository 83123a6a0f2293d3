"""Comparisons that allow for rounding: of values with values, and of a gradient with finite differences."""

import enum
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from hlocall._errors import HloCallError
from hlocall._ir import Block, Type, Value, rewrite_everywhere, substitute
from hlocall._ir.host_arrays import drawn, epsilon, in_64_bits
from hlocall._jax.utils import floating_vjp, is_floating
from hlocall._ops import evaluate

Arrays = Sequence[np.ndarray]

_WIDE = {"f": np.dtype(np.float64), "c": np.dtype(np.complex128)}
_SLOPE_TOLERANCE = 1e-3
_WORST_UNCERTAINTY = 1e-2  # Of a finite difference that still counts, relative to the slope.
_DIRECTIONS = 3  # A kink can spoil one direction by chance, so a gradient is wrong only if it is so in all.


def compiled(block: Block) -> Callable[[Arrays], list[np.ndarray]]:
    function = jax.jit(lambda args: evaluate(block, args))
    return lambda args: list(map(np.asarray, function(list(args))))


def rounding_of(block: Block) -> float:
    return epsilon(value.type.dtype for value in block.values())


@np.errstate(all="ignore")
def difference(got: np.ndarray, want: np.ndarray, eps: float, neighbours: Iterable[np.ndarray] = ()) -> str | None:
    """How `got` differs from `want`, if by more than rounding and than `want` does from its neighbours."""
    if got.shape != want.shape:
        return f"has the shape {got.shape}, where XLA gives {want.shape}"
    got, want, others = in_64_bits(got), in_64_bits(want), list(map(in_64_bits, neighbours))
    is_off = (got != want) & ~((got != got) & (want != want))
    if want.dtype.kind in "fc":
        sizes = np.abs(want[np.isfinite(want)])
        typical = np.median(sizes) if sizes.size else 0
        spread = max((np.max(np.abs(x - want), initial=0, where=np.isfinite(x - want)) for x in others), default=0)
        allowed = min(eps**0.5, 0.25) * (np.abs(want) + typical) + 10 * spread
        is_off &= ~(np.isfinite(want) & (np.abs(got - want) <= allowed))
    elif any((x != want).any() for x in others):  # Such as the places of a sort, where two elements nearly tie.
        is_off &= np.all([x == want for x in others], axis=0)
    if not is_off.any():
        return None
    first = tuple(np.argwhere(is_off)[0].tolist())
    count = f"{is_off.sum()} of {got.size} differ"
    return f"is {got[first]:.7g} at {list(first)}, where XLA gives {want[first]:.7g} ({count})"


def widened(block: Block) -> Block:
    """The same block with 64 bits for every float, where finite differences are exact enough to judge by."""

    def value(old: Value) -> Value:
        data = None if old.data is None else in_64_bits(old.data)
        return Value(Type(old.shape, _WIDE[old.type.kind]), data) if old.is_floating else old

    block = substitute(block, value)
    return rewrite_everywhere(block, lambda _, op: op.replace(name="stablehlo.convert"), "stablehlo.reduce_precision")


class Verdict(enum.Enum):
    AGREES = enum.auto()
    AGREES_IN_64_BITS = enum.auto()  # So the difference is rounding.
    UNCLEAR = enum.auto()  # The function is not smooth enough here for finite differences to tell.
    DIFFERS = enum.auto()


class GradientCheck:
    """The gradient of a random weighted sum of a block's results, which is judged one input at a time."""

    def __init__(self, block: Block, inputs: Arrays, function: Callable[..., Any] | None = None) -> None:
        """The gradient is that of `function`, which has the block's values, or else that of the block."""
        self.function = function
        self.rng = np.random.default_rng(0)
        self.block, self.inputs = block, inputs
        try:
            self.reference, self.point = widened(block), list(map(in_64_bits, inputs))
            self.forward = compiled(self.reference)
            self.middle = self.at(self.point)
        except HloCallError:  # An op depends on the width of its type, as the bit casts in random numbers do.
            self.reference, self.point, self.forward = block, list(inputs), compiled(block)
            self.middle = self.at(self.point)
        self.eps = rounding_of(self.reference)
        self.cotangents = [
            np.where(np.isfinite(y), drawn(self.rng.standard_normal, y.shape, y.dtype), 0).astype(result.type.dtype)
            for y, result in zip(self.middle, filter(is_floating, block.results), strict=True)
        ]
        self.gradients = self.pulled(block, inputs)

    def at(self, point: Arrays) -> list[np.ndarray]:
        return list(map(in_64_bits, filter(is_floating, self.forward(point))))

    def pulled(self, block: Block, inputs: Arrays) -> dict[int, np.ndarray]:
        def gradient(args: Any, cotangents: Any) -> Any:
            results, pull = floating_vjp(self.function or functools.partial(evaluate, block), args)
            return pull([c.astype(y.dtype) for c, y in zip(cotangents, results, strict=True)])

        gradients = jax.jit(gradient)(list(inputs), self.cotangents)
        return dict(zip((i for i, x in enumerate(inputs) if is_floating(x)), map(in_64_bits, gradients), strict=True))

    @functools.cached_property
    def wide_gradients(self) -> dict[int, np.ndarray]:
        is_the_same = self.function or self.reference is self.block
        return self.gradients if is_the_same else self.pulled(self.reference, self.point)

    @np.errstate(all="ignore")
    def judge(self, index: int) -> tuple[Verdict, str]:
        """The verdict on one input's gradient, and the figures if it differs."""
        x, misses, figures = in_64_bits(self.inputs[index]), 0, ""
        for attempt in range(_DIRECTIONS):
            sizes = np.where(np.isfinite(x), np.where(x == 0, 1, np.abs(x)), 0)
            direction = drawn(self.rng.standard_normal, x.shape, x.dtype) * sizes
            # A shorter step crosses fewer kinks.
            want, uncertainty, size = self.slope(index, direction, self.eps**0.4 / 4**attempt)
            for verdict in Verdict.AGREES, Verdict.AGREES_IN_64_BITS:
                terms = (self.gradients if verdict is Verdict.AGREES else self.wide_gradients)[index] * direction
                got, scale = terms.sum().real, np.linalg.norm(terms) + abs(want)
                is_close = abs(got - want) <= _SLOPE_TOLERANCE * scale + 10 * uncertainty
                is_telling = uncertainty <= max(_WORST_UNCERTAINTY * scale, min(self.eps**0.5, 1e-6) * size)
                if is_close and is_telling:
                    return verdict, ""
                if not is_telling:
                    break
            else:
                misses += 1
                figures = f"its slope in a random direction is {got:.6g}, where finite differences give {want:.6g}"
        return (Verdict.DIFFERS, figures) if misses == _DIRECTIONS else (Verdict.UNCLEAR, "")

    def slope(self, index: int, direction: np.ndarray, step: float) -> tuple[float, float, float]:
        """A finite difference of the sum, how far off that may be, and the size of the sum's terms."""
        x = self.point[index]

        def change(distance: float) -> np.ndarray:
            moved = np.asarray(in_64_bits(x) + distance * direction).astype(x.dtype)
            results = self.at([*self.point[:index], moved, *self.point[index + 1 :]])
            return self.weighted(y - middle for y, middle in zip(results, self.middle, strict=True))

        low, half_low, half_high, high = (change(step * fraction) for fraction in (-1, -0.5, 0.5, 1))
        coarse, fine = (high - low) / (2 * step), (half_high - half_low) / step
        # At a kink this is the jump in the slope. A smooth function's curvature cancels out of it.
        kink = (4 * (half_high + half_low) - (high + low)) / step
        size = float(np.linalg.norm(self.weighted(self.middle)))
        uncertainty = np.linalg.norm(coarse - fine) + np.linalg.norm(kink) + self.eps * size / step
        return fine.sum().real, float(uncertainty), size

    def weighted(self, arrays: Iterable[np.ndarray]) -> np.ndarray:
        pairs = zip(map(in_64_bits, self.cotangents), arrays, strict=True)
        return np.concatenate([np.where(c == 0, 0, c * y).ravel() for c, y in pairs])
