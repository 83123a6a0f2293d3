"""Ops that work on each element by itself."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hlocall._ir import Op, Trait, kind
from hlocall._jax import compat
from hlocall._ops import integers, special
from hlocall._ops.custom_derivatives import differentiate_as
from hlocall._ops.registry import RULES, elementwise, rule


def convert(x: Array, dtype: np.dtype) -> Array:
    if kind(x.dtype) == "c" and kind(dtype) != "c":
        x = lax.real(x)
    if kind(x.dtype) == "f" and kind(dtype) in "iu" and not x.ndim:
        # JAX converts a constant scalar with NumPy, which wraps around where XLA saturates.
        return lax.squeeze(convert(lax.expand_dims(x, [0]), dtype), [0])
    return x if x.dtype == dtype else lax.convert_element_type(x, dtype)


def widened(x: Array) -> Array:
    """A float of fewer than 32 bits becomes float32."""
    return jnp.asarray(x, np.float32 if kind(x.dtype) == "f" and x.dtype.itemsize < 4 else x.dtype)


def select(pred: Array, on_true: Any, on_false: Any) -> Array:
    """`lax.select`, for operands that may be scalars."""
    shape = lax.broadcast_shapes(pred.shape, on_true.shape, on_false.shape)
    on_true, on_false = (x if x.shape == shape else lax.broadcast(x, shape) for x in (on_true, on_false))
    return lax.select(pred, on_true, on_false)


def scalar(like: Any, number: float) -> Any:
    return np.asarray(number, like.dtype)


def _lexicographic(relation: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    def compare(a: Array, b: Array) -> Array:
        real = lax.real(a), lax.real(b)
        return select(lax.eq(*real), relation(lax.imag(a), lax.imag(b)), relation(*real))

    return compare


def _alike(dialect: str, names: str) -> dict[str, Callable[..., Array]]:
    """Ops whose function in `lax` has the same name."""
    return {f"{dialect}.{name}": getattr(lax, name) for name in names.split()}


_WITH_ACCURACY: dict[str, Callable[..., Array]] = {
    **_alike("stablehlo", "cbrt exp2 log rsqrt sqrt tan tanh"),
    "stablehlo.cosine": lax.cos,
    "stablehlo.exponential": lax.exp,
    "stablehlo.exponential_minus_one": lax.expm1,
    "stablehlo.log2": compat.log2,
    "stablehlo.log_plus_one": lax.log1p,
    "stablehlo.logistic": special.logistic,
    "stablehlo.sine": lax.sin,
}

_BINARY: dict[str, Callable[..., Array]] = {
    **_alike("stablehlo", "add atan2 shift_left shift_right_arithmetic shift_right_logical"),
    **{f"stablehlo.{name}": getattr(lax, f"bitwise_{name}") for name in ("and", "or", "xor")},
    "stablehlo.divide": lax.div,
    "stablehlo.maximum": lax.max,
    "stablehlo.minimum": lax.min,
    "stablehlo.multiply": lax.mul,
    "stablehlo.power": special.power,
    "stablehlo.remainder": lax.rem,
    "stablehlo.subtract": lax.sub,
}

_OTHERS: dict[str, Callable[..., Array]] = {
    **_alike("stablehlo", "abs ceil complex floor imag is_finite real sign"),
    **_alike("chlo", "acos acosh asin asinh atan atanh bessel_i1e conj cosh digamma erf erf_inv erfc lgamma"),
    **_alike("chlo", "sinh square tan"),
    "stablehlo.count_leading_zeros": lax.clz,
    "stablehlo.fma": compat.fma,
    "stablehlo.negate": lax.neg,
    "stablehlo.not": lax.bitwise_not,
    "stablehlo.popcnt": lax.population_count,
    "stablehlo.round_nearest_afz": functools.partial(lax.round, rounding_method=lax.RoundingMethod.AWAY_FROM_ZERO),
    "stablehlo.round_nearest_even": functools.partial(lax.round, rounding_method=lax.RoundingMethod.TO_NEAREST_EVEN),
    "chlo._asin_acos_kernel": special.asin_acos_kernel,
    "chlo.is_inf": jnp.isinf,
    "chlo.is_neg_inf": jnp.isneginf,
    "chlo.is_pos_inf": jnp.isposinf,
    "chlo.mulhi": integers.multiply_high,
    "chlo.next_after": special.next_after,
    "chlo.polygamma": special.polygamma,
    "chlo.zeta": special.zeta,
}

_TRAITS = {
    Trait.COMMUTATIVE: "add and maximum minimum multiply or xor".split(),
    Trait.FINITE_SLOPE: "add complex conj imag maximum minimum negate real subtract".split(),
    Trait.LINEAR: "add complex conj imag negate real subtract".split(),
    Trait.BILINEAR: ["multiply"],
    Trait.PIECEWISE_CONSTANT: "ceil floor round_nearest_afz round_nearest_even sign".split(),
    Trait.TAKES_SCALARS: [name.partition(".")[2] for name in _BINARY],
}

# Where an op means something else for some kinds of element, or JAX's function does not take them.
_BY_KIND: dict[str, dict[str, Callable[..., Array]]] = {
    "stablehlo.add": {"b": lax.bitwise_or},
    "stablehlo.multiply": {"b": lax.bitwise_and},
    "stablehlo.maximum": {"c": lambda a, b: select(_lexicographic(lax.gt)(a, b), a, b)},
    "stablehlo.minimum": {"c": lambda a, b: select(_lexicographic(lax.lt)(a, b), a, b)},
    "stablehlo.power": {"i": integers.power, "u": integers.power},
    "stablehlo.imag": {"f": jnp.zeros_like},
    "stablehlo.real": {"f": lambda x: x},
    "stablehlo.sign": {"c": special.complex_sign},
    "chlo.acosh": {"c": special.complex_acosh},
    "chlo.conj": {"f": lambda x: x},
}


def _plain(name: str, function: Callable[..., Array], op: Op, *operands: Array) -> Array:
    dtype = operands[0].dtype
    function = _BY_KIND.get(name, {}).get(kind(dtype), function)
    return integers.in_bytes(function, *operands) if integers.is_narrow(dtype) else function(*operands)


def _accurate(function: Callable[..., Array], op: Op, operand: Array) -> Array:
    request = dict(op.get("result_accuracy", {}))
    mode = request.pop("mode", "DEFAULT")
    accuracy = (
        lax.Tolerance(**request) if mode == "TOLERANCE" else None if mode == "DEFAULT" else lax.AccuracyMode[mode]
    )
    if function is lax.cbrt and kind(operand.dtype) == "c":
        return special.power(operand, scalar(operand, 1 / 3))
    return function(operand, accuracy=accuracy)


for _name, _function in (_BINARY | _OTHERS).items():
    _traits = Trait(sum(trait.value for trait, names in _TRAITS.items() if _name.partition(".")[2] in names))
    elementwise(_name, traits=_traits)(functools.partial(_plain, _name, _function))
for _name, _function in _WITH_ACCURACY.items():
    elementwise(_name, attributes="result_accuracy")(functools.partial(_accurate, _function))

_RELATIONS = {"EQ": lax.eq, "NE": lax.ne, "LT": lax.lt, "LE": lax.le, "GT": lax.gt, "GE": lax.ge}
_TOTAL_ORDER = {
    "EQ": lax.eq_to_p.bind,
    "NE": lambda a, b: ~lax.eq_to_p.bind(a, b),
    "LT": lax.lt_to_p.bind,
    "LE": lax.le_to_p.bind,
    "GT": lambda a, b: lax.lt_to_p.bind(b, a),
    "GE": lambda a, b: lax.le_to_p.bind(b, a),
}


@elementwise("stablehlo.compare", attributes="comparison_direction compare_type", traits=Trait.TAKES_SCALARS)
def compare(op: Op, lhs: Array, rhs: Array) -> Array:
    direction = op["comparison_direction"]
    if op.get("compare_type") == "TOTALORDER" and kind(lhs.dtype) == "f":
        return _TOTAL_ORDER[direction](lhs, rhs)
    if kind(lhs.dtype) == "c" and direction not in ("EQ", "NE"):
        return _lexicographic(_RELATIONS[direction])(lhs, rhs)
    return _RELATIONS[direction](lhs, rhs)


@elementwise("stablehlo.select", traits=Trait.FINITE_SLOPE | Trait.LINEAR)
def select_rule(op: Op, pred: Array, on_true: Array, on_false: Array) -> Array:
    return lax.select(pred, on_true, on_false)


@elementwise("stablehlo.clamp", traits=Trait.FINITE_SLOPE)
def clamp(op: Op, low: Array, operand: Array, high: Array) -> Array:
    def by_parts(low: Array, operand: Array, high: Array) -> Array:
        return RULES["stablehlo.minimum"].function(op, RULES["stablehlo.maximum"].function(op, operand, low), high)

    def by_choice(low: Array, operand: Array, high: Array) -> Array:
        # `lax.clamp`'s own derivative is wrong where low > high. On a bound, the bound has the slope.
        raised = select((operand <= low) | (low != low), low, operand)
        return select((raised >= high) | (high != high), high, raised)

    # Not `lax.clamp`, which cannot batch the bounds of a scalar.
    operands = low, operand, high
    return differentiate_as(by_parts, by_choice, *operands) if op.type.kind == "f" else by_parts(*operands)


@elementwise("stablehlo.convert", traits=Trait.FINITE_SLOPE | Trait.LINEAR)
def convert_rule(op: Op, operand: Array) -> Array:
    return convert(operand, op.type.dtype)


@elementwise("stablehlo.reduce_precision", attributes="exponent_bits mantissa_bits", traits=Trait.LINEAR)
def reduce_precision(op: Op, operand: Array) -> Array:
    return lax.reduce_precision(operand, op["exponent_bits"], op["mantissa_bits"])


def _broadcasting(name: str, op: Op, *operands: Array) -> Array:
    """A `chlo.broadcast_*` op: NumPy's broadcasting, unless it says where the axes of the lower rank go."""
    rank = max(x.ndim for x in operands)
    placed = op.get("broadcast_dimensions")
    axes = [placed if placed and x.ndim < rank else range(rank - x.ndim, rank) for x in operands]
    expanded = [lax.expand_dims(x, sorted({*range(rank)} - {*a})) for x, a in zip(operands, axes, strict=True)]
    return RULES[name].function(op, *jnp.broadcast_arrays(*expanded))


_ALSO_BROADCAST = "stablehlo.compare stablehlo.complex stablehlo.select chlo.next_after chlo.polygamma chlo.zeta"
for _name in *_BINARY, *_ALSO_BROADCAST.split():
    _short, _attributes = _name.partition(".")[2], " ".join(["broadcast_dimensions", *RULES[_name].attributes])
    rule(f"chlo.broadcast_{_short}", attributes=_attributes)(functools.partial(_broadcasting, _name))
