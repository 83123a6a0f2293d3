"""PyTorch's symbolic sizes as JAX's. A variable has the same name on both sides."""

import functools
import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import jax
import sympy
import torch

from hlocall._torch.aten.dtypes import numpy_type
from hlocall._torch.aten.registry import Out, Size

_LARGEST_DENOMINATOR = 2**16  # A size times such a fraction is exact in float64, where PyTorch computes it.
_FUNCTIONS: dict[str, Callable[..., Size]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Max": jax.core.max_dim,
    "Min": jax.core.min_dim,
    **dict.fromkeys(["FloorDiv", "CleanDiv"], operator.floordiv),
    **dict.fromkeys(["Mod", "PythonMod"], operator.mod),
    **dict.fromkeys(["Pow", "PowByNatural"], operator.pow),
}
_ROUNDINGS: dict[str, Callable[[Size, Size], Size]] = {
    **dict.fromkeys(["FloorToInt", "TruncToInt", "floor"], operator.floordiv),  # No size is negative.
    **dict.fromkeys(["CeilToInt", "ceiling"], lambda a, b: (a + b - 1) // b),
}


def dimension(size: Any, scope: Any) -> Size:
    """An int, a `torch.SymInt` or its SymPy expression, as a size in JAX's `SymbolicScope`."""
    if isinstance(size, torch.SymInt):
        size = size.node.expr
    return size if isinstance(size, int) else _integer(size, scope)


def like(tensor: torch.Tensor, scope: Any) -> Out:
    return Out(tuple(non_negative(dimension(size, scope)) for size in tensor.shape), numpy_type(tensor.dtype))


@functools.lru_cache(1024)
def non_negative(size: Size) -> Size:
    """JAX takes `n - 2` for the size of an axis only as `max(n - 2, 0)`. PyTorch has made the two equal."""
    return jax.core.max_dim(size, 0)


def static(size: Size) -> int:
    """The size, for a rule that cannot work with a symbolic one."""
    if not isinstance(size, int):
        raise NotImplementedError("it needs a size that is fixed, so leave that axis out of dynamic_shapes")
    return size


def are_static(*sizes: Size) -> bool:
    return all(isinstance(size, int) for size in sizes)


@functools.lru_cache(1024)
def _integer(expression: Any, scope: Any) -> Size:
    name = type(expression).__name__
    if expression.is_Integer:
        return int(expression)
    if expression.is_Symbol:
        return jax.export.symbolic_shape(expression.name, scope=scope)[0]
    if name in _ROUNDINGS:
        return _ROUNDINGS[name](*_ratio(expression.args[0], scope))
    if name not in _FUNCTIONS or ("Pow" in name and not expression.args[1].is_Integer):
        raise NotImplementedError(f"JAX cannot express the size {expression}, so leave that axis out of dynamic_shapes")
    return functools.reduce(_FUNCTIONS[name], (_integer(arg, scope) for arg in expression.args))


def _ratio(expression: Any, scope: Any) -> tuple[Size, Size]:
    """A real expression, as a numerator and a denominator."""
    name = type(expression).__name__
    if isinstance(expression, sympy.Float | sympy.Rational):
        if (fraction := Fraction(float(expression))).denominator > _LARGEST_DENOMINATOR:
            raise NotImplementedError(
                f"JAX cannot round a dynamic size times {float(expression)}. Give an integer size"
            )
        return fraction.numerator, fraction.denominator
    if name not in ("ToFloat", "Mul", "Add", "IntTrueDiv", "FloatTrueDiv"):
        return _integer(expression, scope), 1
    tops, bottoms = zip(*(_ratio(arg, scope) for arg in expression.args), strict=True)
    if name == "Add":
        terms = (top * math.prod(bottoms[:i] + bottoms[i + 1 :]) for i, top in enumerate(tops))
        return sum(terms), math.prod(bottoms)
    return (tops[0] * bottoms[1], bottoms[0] * tops[1]) if "Div" in name else (math.prod(tops), math.prod(bottoms))
