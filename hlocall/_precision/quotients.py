"""Divide exactly where the last bit of a quotient decides a whole number or a comparison.

    y = floor(divide(x, 41))
    ->  y = floor(hlocall.exact_quotient(x, 41))

XLA multiplies by the reciprocal of a constant, and a GPU's own division may be two bits off. Either can make 41 / 41
less than 1, and its floor 0, where PyTorch and TensorFlow give 1. The pass moves no quotient by more than those bits.
"""

import math

from jax import Array

from hlocall._ir import Block, Builder, Op, Trait, Value, rewrite_everywhere
from hlocall._ir.dataflow import Dataflow
from hlocall._ops import special
from hlocall._ops.registry import elementwise

_DIVIDE = "stablehlo.divide"
_JUMPING = "stablehlo.remainder", "@hlocall.searchsorted"
_KEEPING_ROUND = {
    *(f"stablehlo.{name}" for name in ("abs", "multiply", "divide", "sqrt", "power")),
    *("hlocall.integer_power", "@hlocall.take", "@hlocall.cumulative"),
}


def divide_exactly(entry: Block) -> Block:
    if not (divisions := {op for op in entry.walk() if op.name == _DIVIDE and _may_be_inexact(op)}):
        return entry
    decisive = Dataflow(entry).backward((x for op in entry.walk() if _jumps(op) for x in op.operands), _stays_whole)

    def replace(builder: Builder, op: Op) -> Op | None:
        return op.replace(name="hlocall.exact_quotient") if op in divisions and op.results[0] in decisive else None

    return rewrite_everywhere(entry, replace, _DIVIDE)


def _may_be_inexact(division: Op) -> bool:
    """The reciprocal of a power of two is exact."""
    divisor = division.operands[1].splat
    return division.type.kind == "f" and (divisor is None or abs(math.frexp(divisor)[0]) != 0.5)


def _jumps(op: Op) -> bool:
    """Whether a float's last bit can change the result by much. A test of its sign, or for NaN, is left out."""
    if not op.operands or op.operands[0].type.kind != "f" or op.name == "stablehlo.sign":
        return False
    if op.name == "stablehlo.compare":
        bounds = [abs(x.splat) for x in op.operands if x.splat is not None]
        return op.operands[0] is not op.operands[1] and all(0 < bound < math.inf for bound in bounds)
    is_to_integers = op.name == "stablehlo.convert" and op.type.kind in "iu"
    return is_to_integers or op.has(Trait.PIECEWISE_CONSTANT) or op.name in _JUMPING


def _stays_whole(op: Op, source: Value, target: Value) -> bool:
    """Whether the op gives round numbers from round numbers, as a sum does and an exponential does not."""
    traits = Trait.FINITE_SLOPE, Trait.LINEAR, Trait.MOVES_ELEMENTS, Trait.CONTROL_FLOW
    return source.is_floating and (op.name in _KEEPING_ROUND or any(map(op.has, traits)))


@elementwise("hlocall.exact_quotient", traits=Trait.TAKES_SCALARS)
def exact_quotient(op: Op, a: Array, b: Array) -> Array:
    return special.exact_quotient(a, b)
