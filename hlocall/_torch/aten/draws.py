"""Random ops, made of three draws that follow the module's key: uniform and normal float32 numbers, and bits."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hlocall._torch.aten.arrays import Shape, broadcast, full, narrow, operands, total, where
from hlocall._torch.aten.dtypes import BOOL, FLOAT32, INT32, convert, is_complex, is_floating, widened, working_type
from hlocall._torch.aten.faults import nan_unless
from hlocall._torch.aten.indexing import search
from hlocall._torch.aten.markers import marker, special_function, stop_gradient
from hlocall._torch.aten.reductions import cumulative
from hlocall._torch.aten.registry import Out, rule
from hlocall._torch.aten.sorting import argsort

_UINT32 = np.dtype(np.uint32)
_HALF_A_STEP = 2.0**-24  # Uniform float32 draws are multiples of twice this.


def _draw(distribution: str, shape: Shape, dtype: Any = FLOAT32) -> Array:
    return marker(distribution, full(shape, 0, _UINT32 if distribution == "bits" else dtype))


def _standard(distribution: str, out: Out) -> Array:
    """In the working type of the result. A complex number has two draws."""
    if is_complex(out):
        parts = _draw(distribution, (*out.shape, 2), np.finfo(out.dtype).dtype)
        return lax.complex(parts[..., 0], parts[..., 1]) * (1 if distribution == "uniform" else math.sqrt(0.5))
    return _draw(distribution, out.shape, working_type(out.dtype) if is_floating(out) else FLOAT32)


def _open_unit(out: Out) -> Array:
    """Uniform, and neither 0 nor 1."""
    unit = _standard("uniform", out)
    return where(unit == 0, _HALF_A_STEP, unit)


@rule("uniform")
def uniform(out: Out, x: Any = None, low: Any = 0, high: Any = 1) -> Array:
    """Rounding may reach the upper bound, which is excluded. Such a draw becomes the lower bound, as in PyTorch."""
    numbers = convert(_standard("uniform", out) * (high - low) + low, out.dtype)
    return numbers if is_complex(out) else where(numbers == convert(high, out.dtype), low, numbers)


@rule("normal")
def normal(out: Out, mean: Any = 0, deviation: Any = 1, size: Any = None) -> Array:
    mean, deviation = map(stop_gradient, operands(out, mean, deviation))
    return nan_unless(deviation.real >= 0, _standard("normal", out) * deviation + mean)


@rule("bernoulli")
def bernoulli(out: Out, x: Array, p: Any = None) -> Array:
    if isinstance(p, int | float):
        return _draw("uniform", out.shape) < p
    p = broadcast(convert(x if p is None else p, FLOAT32), out.shape)
    return nan_unless((p >= 0) & (p <= 1), convert(_draw("uniform", out.shape) < p, out.dtype))


@rule("native_dropout")
def dropout(out: list[Out], x: Array, rate: float, is_training: bool | None) -> tuple[Array, Array]:
    if is_training is False:
        return x, full(x.shape, True, BOOL)
    is_kept, x = _draw("uniform", x.shape) < 1 - rate, widened(x)
    return x * (convert(is_kept, x.dtype) * (1 / (1 - rate) if rate < 1 else 0)), is_kept


rule("dropout")(lambda out, x, rate, is_training: dropout([out], x, rate, is_training and rate > 0)[0])
rule("rand rand_like")(lambda out, size: uniform(out))
rule("randn randn_like")(lambda out, size: _standard("normal", out))
rule("normal_functional")(lambda out, x, mean, deviation: normal(out, mean, deviation))
rule("log_normal")(lambda out, x, mean, deviation: lax.exp(normal(out, mean, deviation)))
rule("exponential")(lambda out, x, rate: -lax.log1p(-_open_unit(out)) / rate)
rule("geometric")(lambda out, x, p: jnp.maximum(jnp.ceil(lax.log(_open_unit(out)) / jnp.log1p(np.float32(-p))), 1))
rule("cauchy")(
    lambda out, x, median, width: median + width * special_function("tan", math.pi * (_open_unit(out) - 0.5))
)


@rule("rrelu_with_noise_functional")
def random_leaky_relu(out: list[Out], x: Array, noise: Array, low: float, high: float, is_training: bool) -> Any:
    slopes = where(x > 0, 1, uniform(out[0], x, low, high) if is_training else full(x.shape, (low + high) / 2, x.dtype))
    return x * slopes, slopes if is_training else noise


def _integers(out: Out, low: Any, high: Any) -> Array:
    """From 64 bits each, so that the remainder favours no number by more than its range over 2 ** 64."""
    bits = _draw("bits", (2, *out.shape))
    if isinstance(low, int) and isinstance(high, int) and -(2**31) <= low < high < 2**31 and high - low <= 2**16:
        count = high - low
        return convert((bits[0] % count * (2**32 % count) + bits[1] % count) % count, INT32) + low
    words, start = convert(bits, np.uint64), convert(low, np.int64)
    span = convert(high - low, np.uint64) if isinstance(high - low, int) else convert(high - start, np.uint64)
    return convert(((words[0] << 32) | words[1]) % span, np.int64) + start


rule("randint")(lambda out, *args: _integers(out, *(0, *args[:-1])[-2:]))
rule("randint_like")(lambda out, x, *bounds: _integers(out, *(0, *bounds)[-2:]))


@rule("random")
def random_integers(out: Out, x: Array, *bounds: int | None) -> Array:
    """Without an upper bound, up to the largest integer below which the type has no gaps."""
    low, high = (0, 0, *bounds)[-2:] if bounds else (0, None)
    if high is None and is_floating(out):
        high = 2 ** (jnp.finfo(out.dtype).nmant + 1) + 1
    return _integers(out, low, (2 if out.dtype == BOOL else int(np.iinfo(out.dtype).max) + 1) if high is None else high)


@rule("randperm")
def permutation(out: Out, size: Any) -> Array:
    """Two keys, as those of 32 bits would tie in a long permutation."""
    bits = _draw("bits", (2, *out.shape))
    return lax.sort((bits[0], bits[1], lax.iota(INT32, out.shape[0])), num_keys=2)[2]


@rule("multinomial")
def multinomial(out: Out, weights: Array, count: Any, replacement: bool) -> Array:
    weights = widened(stop_gradient(weights))
    sums = total(weights, [-1], True)
    is_valid = jnp.all(weights >= 0) & jnp.all((sums > 0) & (sums < np.inf))
    if replacement and count != 1:
        edges = cumulative("max", where(weights > 0, cumulative("sum", weights, -1), 0), -1)
        points = _open_unit(Out(out.shape, weights.dtype)) * edges[..., -1:]
        return nan_unless(is_valid, search(edges, points, is_right=False))
    scores = weights / -lax.log(_open_unit(Out(weights.shape, weights.dtype)))  # The first to arrive, of a race.
    if count == 1:
        return nan_unless(is_valid, lax.argmax(scores, scores.ndim - 1, INT32))
    return nan_unless(is_valid, narrow(argsort(scores, -1, True), -1, 0, count))


def _sample(distribution: str, *parameters: Array) -> Array:
    """By one of JAX's rejection samplers, which take a key."""
    parameters = tuple(map(widened, parameters))
    return marker("sample", _draw("bits", [2]), *parameters, like=parameters[0], distribution=distribution)


@rule("_standard_gamma")
def gamma(out: Out, shape: Array) -> Array:
    numbers = _sample("gamma", shape)
    return where(numbers < jnp.finfo(out.dtype).tiny, float(jnp.finfo(out.dtype).tiny), numbers)


@rule("_sample_dirichlet")
def dirichlet(out: Out, concentrations: Array) -> Array:
    logarithms, limits = _sample("loggamma", stop_gradient(concentrations)), jnp.finfo(out.dtype)
    weights = lax.exp(logarithms - jnp.max(logarithms, -1, keepdims=True))
    return jnp.clip(convert(weights / total(weights, [-1], True), out.dtype), limits.tiny, 1 - limits.epsneg)


@rule("_dirichlet_grad")
def dirichlet_slope(out: Out, *args: Array) -> Array:
    return marker("special", *operands(out, *args), function="dirichlet_slope")


rule("poisson")(lambda out, rate: nan_unless(rate >= 0, _sample("poisson", stop_gradient(rate))))
rule("binomial")(lambda out, count, p: _sample("binomial", *map(stop_gradient, operands(out, count, p))))
