"""NumPy arrays for the checks that compare two ways to the same numbers."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from hlocall._ir.types import kind


def in_64_bits(x: Any) -> np.ndarray:
    return np.asarray(x).astype({"f": np.float64, "c": np.complex128}.get(kind(x.dtype), x.dtype))


def epsilon(dtypes: Iterable[np.dtype]) -> float:
    """The rounding of the coarsest of these types, or 0 if none of them rounds."""
    return max((float(ml_dtypes.finfo(dtype).eps) for dtype in set(dtypes) if kind(dtype) in "fc"), default=0.0)


def drawn(draw: Callable[..., Any], shape: Sequence[int], dtype: Any) -> np.ndarray:
    """Random floats from `draw(size=shape)`, in both parts of a complex type."""
    real, is_complex = draw(size=tuple(shape)), kind(np.dtype(dtype)) == "c"
    return np.asarray(real + 1j * draw(size=tuple(shape)) if is_complex else real).astype(dtype)


@np.errstate(all="ignore")
def nudged(x: np.ndarray, rounding: float, generator: np.random.Generator) -> np.ndarray:
    """Floats that differ by a few roundings. What that does to a result shows how well the result can be known."""
    if kind(x.dtype) not in "fc":
        return x
    moved = np.asarray(in_64_bits(x) * (1 + rounding * generator.integers(-2, 3, x.shape, np.int8))).astype(x.dtype)
    return np.where(np.isfinite(moved), moved, x)  # A mask may hold the largest number of its type.
