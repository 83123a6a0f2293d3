"""Recognise functions of JAX's own library, and give them back the derivatives that JAX gave them.

    func @sinc(x): return select(x == 0, 1, sine(pi * x) / (pi * x))
    ->  func @sinc(x): y = (those ops, of hlocall.stop_gradient(x)); return hlocall.jax_function(y, x, function="sinc")

A function's name only suggests what it may be. It must compute, op for op, what a release of JAX lowers that library
function to. The value stays the module's own.
"""

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, nn
from jax.scipy import special

from hlocall._derivatives.fingerprints import STORED, fingerprint, written_by_jax
from hlocall._derivatives.inline_functions import find_inline_functions
from hlocall._ir import Block, Builder, Op, Trait, Type, Value, fresh_copy, inline, is_wide, remove_dead_code, subgraph
from hlocall._jax import compat
from hlocall._ops.custom_derivatives import ACCEPT_OPS, refusing, slopes_of, with_slopes
from hlocall._ops.registry import elementwise

# Elementwise functions whose ops, differentiated one by one, give another result somewhere.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(nn, name) for name in "celu log1mexp soft_sign squareplus".split()},
    **{name: getattr(jnp, name) for name in "clip hypot i0 sinc".split()},
    **{name: getattr(special, name) for name in "expi expn gamma kl_div log_ndtr logit ndtr rel_entr".split()},
    **{name: getattr(special, name) for name in "betaln hyp1f1 hyp2f1".split()},
    **{name: getattr(lax, name) for name in "digamma lgamma".split()},
    **compat.RECENT_FUNCTIONS,
    "clip_above": lambda x, high: jnp.clip(x, max=high),
    "frexp": lambda x: jnp.frexp(x)[0],
    "ldexp": jnp.ldexp,
}
# The ops of these depend on their shapes.
WITH_LOOPS = "betaincinv", "expi", "expn", "gammaincinv", "gammainccinv", "hyp1f1", "hyp2f1"
# The library's names for some of its functions.
_CANDIDATES = {
    "clip": ["clip", "clip_above"],
    "digamma_impl": ["digamma"],
    "lgamma_impl": ["lgamma"],
    "_betaincinv_impl": ["betaincinv"],
    "_betaln": ["betaln"],
    "_erfcinv_impl": ["erfcinv"],
    "_expn": ["expn"],
    "_gamma_real_impl": ["gamma"],
    "_gammaincinv_impl": ["gammaincinv", "gammainccinv"],
    "_hyp1f1": ["hyp1f1"],
    "_hyp2f1": ["hyp2f1"],
    "_ndtri_exp": ["ndtri_exp"],
    "_rel_entr": ["rel_entr", "kl_div"],
}


def _ndtri_exp_slope(x: Array, y: Array) -> Array:
    """The normal distribution over its density. Far to the left, `y + x * x / 2` cancels, so a series takes over."""
    is_far = x < (-30 if x.dtype == np.float64 else -8)
    far, near, y = jnp.where(is_far, x, -8), jnp.where(is_far, 0, x), jnp.where(is_far, 0, y)
    series = functools.reduce(lambda total, k: 1 - k * total / (far * far), range(15, 0, -2), jnp.ones_like(x))
    return jnp.where(is_far, -series / far, math.sqrt(2 * math.pi) * jnp.exp(y + near * near / 2))


def _frexp_slope(mantissa: Array, x: Array) -> Array:
    """A power of two. Zero, infinity and NaN are their own mantissas."""
    mantissa, x = lax.stop_gradient((mantissa, x))
    return jnp.where(jnp.isfinite(x) & (mantissa != 0), mantissa / x, 1)


def _expn_slope(result: Array, n: Array, x: Array) -> Array:
    """Minus the function of the next lower order. JAX 0.10 cannot trace its own rule inside another.

    Below order 1 a recurrence gives that. The result tells whether this release has rounded the order down to 0.
    """
    is_rounded = jnp.isclose(result, jnp.exp(-x) / x, 8 * float(jnp.finfo(x.dtype).eps), 0)
    recurred = (jnp.exp(-x) + jnp.where(is_rounded, 1, 1 - n) * result) / jnp.where(n < 1, x, 1)
    return -jnp.where(n < 1, recurred, special.expn(jnp.maximum(n - 1, 0), x))


def _gamma_density(a: Array, x: Array) -> Array:
    is_finite = x != np.inf
    x = jnp.where(is_finite, x, 1)
    return jnp.where(is_finite, jnp.exp(special.xlogy(a - 1, x) - x - lax.lgamma(a)), 0)


def _beta_density(result: Array, a: Array, b: Array, x: Array) -> Array:
    log_beta = lax.lgamma(a) + lax.lgamma(b) - lax.lgamma(a + b)
    return jnp.exp(special.xlogy(a - 1, x) + special.xlog1py(b - 1, -x) - log_beta)


def _missing(derivative: str) -> Callable[..., Array]:
    return refusing(f"JAX has no {derivative}.", ACCEPT_OPS)


_igamma_in_a = with_slopes(
    lax.igamma_grad_a,
    _missing("second derivative of the incomplete gamma function in its first operand"),
    lambda result, a, x: _gamma_density(a, x) * (jnp.log(jnp.where(x == 0, 1, x)) - lax.digamma(a)),
)

# Where releases differ or JAX 0.10 lacks a function: its slope in each operand, from the result and the operands.
_SLOPES: dict[str, list[Callable[..., Array] | None]] = {
    "betainc": [*[_missing("derivative of the incomplete beta function in its first two operands")] * 2, _beta_density],
    "erfcinv": [lambda z, y: -math.sqrt(math.pi) / 2 * jnp.exp(z * z)],
    "exp2m1": [lambda result, x: math.log(2) * jnp.exp2(x)],
    "expn": [None, _expn_slope],
    "frexp": [_frexp_slope],
    "igamma": [lambda result, a, x: _igamma_in_a(a, x), lambda result, a, x: _gamma_density(a, x)],
    "igammac": [lambda result, a, x: -_igamma_in_a(a, x), lambda result, a, x: -_gamma_density(a, x)],
    "ldexp": [lambda result, x, exponent: lax.pow(jnp.full_like(x, 2), exponent), None],
    "log2p1": [lambda result, x: 1 / (math.log(2) * (1 + x))],
    "ndtri_exp": [_ndtri_exp_slope],
}


@elementwise("hlocall.jax_function", attributes="function")
def jax_function(op: Op, value: Array, *operands: Array) -> Array:
    """`value`, with the derivatives of the function of the operands."""
    own = _SLOPES.get(op["function"]) or slopes_of(FUNCTIONS[op["function"]], len(operands))
    slopes = (f and (lambda result, value, *xs, f=f: f(result, *xs)) for f in own)
    return with_slopes(lambda value, *xs: value, None, *slopes)(value, *operands)


@elementwise("hlocall.clip", traits=Trait.FINITE_SLOPE)
def clip(op: Op, x: Array, low: Array, high: Array) -> Array:
    """It has half the slope on a bound, where ReLU and `clamp` have none."""
    return lax.min(high, lax.max(low, x))


def recover_jax_functions(entry: Block, finds_inline: bool = True) -> Block:
    """Outer functions come first, as one that calls another is known only with its callee as it was written."""

    @functools.cache
    def visit(block: Block) -> Block:
        if function := _function_of(block):
            return _with_derivative(function, block)
        in_line = find_inline_functions(block) if finds_inline else {}

        def visit_op(op: Op) -> Op:
            if op.results and op.results[0] in in_line:
                function, operands = in_line[op.results[0]]
                callee = _with_derivative(function, fresh_copy(subgraph(operands, op.results[:1], block.definitions)))
                return Op("func.call", operands, op.results, {}, (callee,), op.origin)
            return op.replace(regions=tuple(map(visit, op.regions))) if op.regions else op

        return block.replace(ops=tuple(map(visit_op, block.ops)))

    return visit(entry)


def _function_of(block: Block) -> str | None:
    name = re.sub(r"_\d+$", "", block.name)
    if name not in FUNCTIONS | _CANDIDATES | _SLOPES or not block.results or block.captures:
        return None
    if block.results[1:] and (name != "frexp" or any(x.is_floating for x in block.results[1:])):
        return None
    types, type = tuple(arg.type for arg in block.args), block.results[0].type
    if not block.ops or type.kind != "f" or not all(x.is_static and x.kind in "biuf" for x in (*types, type)):
        return None
    own = fingerprint(remove_dead_code(block.replace(results=block.results[:1])))
    candidates = installed([f for f in _CANDIDATES.get(name, [name]) if f in FUNCTIONS], types, type.dtype)
    function = STORED.get(own) or next((f for known, f in candidates if known == own), None)
    return function if function in FUNCTIONS or function in _SLOPES else None


def installed(functions: list[str], types: tuple[Type, ...], dtype: np.dtype) -> Iterator[tuple[str, str]]:
    """The fingerprints of what the installed JAX makes of these functions, each with the function's name.

    They come lazily and the likeliest first, as some take seconds to lower.
    """
    x64s = (True,) if any(is_wide(x.dtype) for x in types) else (False, True)
    for x64, platform, keep_unused, name in itertools.product(x64s, ("cpu", "cuda", "tpu"), (False, True), functions):
        # Without keep_unused, JAX also drops the parts of a loop's state that nothing reads.
        if keep_unused or name in WITH_LOOPS:
            yield from ((known, name) for known in _lowered(name, types, dtype, x64, platform, keep_unused))


@functools.lru_cache(maxsize=256)
def _lowered(
    function: str, types: tuple[Type, ...], dtype: np.dtype, x64: bool, platform: str, keep_unused: bool
) -> list[str]:
    # An argument of another type than the result was a Python number.
    args = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.dtype != dtype) for x in types]
    return list(map(fingerprint, written_by_jax(FUNCTIONS[function], args, x64, platform, keep_unused=keep_unused)))


def _with_derivative(function: str, block: Block) -> Block:
    builder, type = Builder(), block.results[0].type
    builder.origin, axes = block.ops[-1].origin, range(len(type.shape))
    converted = [builder.convert(x, type.dtype) for x in block.args]
    operands = [builder.broadcast(x, type.shape, axes[len(axes) - len(x.shape) :]) for x in converted]
    if function.startswith("clip"):
        if len(operands) == 2:  # The bound that is left out is infinite.
            is_above = function == "clip_above"
            operands.insert(1 if is_above else 2, Value.full(type, -np.inf if is_above else np.inf))
        result, others = builder.emit("hlocall.clip", operands, type), []
    else:
        stopped = [builder.emit("hlocall.stop_gradient", [x], x.type) for x in block.args]
        value, *others = inline(builder, block, stopped)
        result = builder.emit("hlocall.jax_function", [value, *operands], type, function=function)
    return builder.block(block.args, [result, *others], block.name)
