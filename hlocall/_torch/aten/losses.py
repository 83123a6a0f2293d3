"""Losses whose decompositions are slow, or have other gradients than PyTorch's kernels."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hlocall._torch.aten.activations import log_softmax
from hlocall._torch.aten.arrays import along, broadcast, full, iota, operands, reshape, total, where
from hlocall._torch.aten.dtypes import INT32, convert, is_floating, widened
from hlocall._torch.aten.faults import nan_unless
from hlocall._torch.aten.markers import stop_gradient, with_gradient_of
from hlocall._torch.aten.places import Places
from hlocall._torch.aten.reductions import mean_over
from hlocall._torch.aten.registry import Out, rule

_NONE, _MEAN = 0, 1  # PyTorch's numbers for reductions. The third is a sum.
_LEAST_VARIANCE = 1e-12  # What the gradient of the binary cross-entropy divides by, at least.


def _reduced(losses: Array, reduction: int) -> Array:
    axes = tuple(range(losses.ndim))
    return losses if reduction == _NONE else mean_over(losses, axes) if reduction == _MEAN else total(losses, axes)


@rule("nll_loss_forward nll_loss2d_forward")
def negative_log_likelihood(out: Any, x: Array, labels: Array, weights: Any, reduction: int, ignored: int) -> Any:
    axis = min(x.ndim - 1, 1)
    labels = reshape(labels, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))
    is_counted = convert(labels, np.int64 if labels.dtype == np.int64 else INT32) != ignored
    labels = where(is_counted, labels, 0)
    losses = -widened(Places.along(x, axis, labels, is_unique=True).read(x))
    if weights is None:
        weights = convert(is_counted, losses.dtype)
    else:
        weights = where(is_counted, Places.of(weights, {0: labels}).read(widened(stop_gradient(weights))), 0)
        losses *= weights
    losses, weight = where(is_counted, losses, 0), jnp.sum(weights)
    return losses if reduction == _NONE else jnp.sum(losses) / (weight if reduction == _MEAN else 1), weight


@rule("nll_loss_nd")
def negative_log_likelihood_of_any_rank(*args: Any) -> Array:
    return negative_log_likelihood(*args)[0]


@rule("cross_entropy_loss")
def cross_entropy(out: Out, x: Array, target: Array, weights: Array | None, *options: Any) -> Array:
    """The target is a class for each sample, or a probability for each class."""
    reduction, ignored, smoothing = options
    axis = min(x.ndim - 1, 1)
    log_probs, classes = log_softmax(Out(x.shape, x.dtype), x, axis), convert(x.shape[axis], widened(x).dtype)
    weighted = log_probs if weights is None else log_probs * along(widened(weights), axis, x.ndim)
    if is_floating(target):
        target = reshape(widened(target), x.shape) * (1 - smoothing) + smoothing / classes
        return _reduced(-total(weighted * target, [axis]), reduction)
    loss, weight = negative_log_likelihood(out, log_probs, target, weights, reduction, ignored)
    if not smoothing:
        return loss
    spread = -total(weighted, [axis], True)
    spread = where(reshape(convert(target, np.int64), spread.shape) == ignored, 0, spread)
    spread = spread if reduction == _NONE else jnp.sum(spread) / (weight if reduction == _MEAN else 1)
    return (1 - smoothing) * loss + spread * (smoothing / classes)


@rule("binary_cross_entropy")
def binary_cross_entropy(out: Out, x: Array, target: Array, weights: Array | None, reduction: int) -> Array:
    """PyTorch bounds each logarithm below by -100, and the slope in another way."""
    x, target = operands(Out(x.shape, out.dtype), x, reshape(target, x.shape))
    fixed, is_inside = stop_gradient(x), x * (1 - x) >= _LEAST_VARIANCE
    value = (target - 1) * jnp.maximum(lax.log1p(-fixed), -100) - target * jnp.maximum(lax.log(fixed), -100)
    safe = where(is_inside, x, 0.5)
    inside = (target - 1) * lax.log1p(-safe) - target * lax.log(safe)
    at_the_ends = value + (x / 2 - stop_gradient(target)) * x / _LEAST_VARIANCE
    losses = nan_unless((target >= 0) & (target <= 1), with_gradient_of(value, where(is_inside, inside, at_the_ends)))
    return _reduced(losses if weights is None else losses * stop_gradient(widened(weights)), reduction)


@rule("soft_margin_loss")
def soft_margin_loss(out: Out, x: Array, target: Array, reduction: int) -> Array:
    return _reduced(jnp.logaddexp(-widened(x) * widened(target), 0), reduction)


@rule("ctc_loss hlocall_aten::ctc_loss")
def ctc_loss(out: Out, log_probs: Array, targets: Array, lengths: Any, target_lengths: Any, *options: Any) -> Array:
    blank, reduction, zero_infinity = options
    if log_probs.ndim == 2:
        log_probs, targets = log_probs[:, None], reshape(targets, (1, targets.size))
    log_probs, (steps, batch, _) = widened(log_probs), log_probs.shape
    lengths, target_lengths = (
        reshape(
            jnp.stack([convert(n, INT32) for n in x]) if isinstance(x, list | tuple) else convert(x, INT32), [batch]
        )
        for x in (lengths, target_lengths)
    )
    if targets.ndim == 1:  # The targets of the whole batch, one after another.
        places = (jnp.cumsum(target_lengths, dtype=INT32) - target_lengths)[:, None] + iota(targets.shape)
        targets = Places.of(targets, {0: places}).unchecked().read(targets)
    is_valid = (lengths >= 0) & (lengths <= convert(steps, INT32))
    is_valid &= (target_lengths >= 0) & (target_lengths <= convert(targets.shape[1], INT32))
    losses = -_log_likelihood(log_probs, convert(targets, INT32), lengths, target_lengths, blank)
    # PyTorch's gradient is that of the scores before a log-softmax, which adds each probability to it.
    probabilities = where((iota([steps, 1]) < lengths)[..., None], lax.exp(log_probs), 0)
    losses = with_gradient_of(losses, losses + total(probabilities, [0, 2]))
    losses = nan_unless(is_valid, where(losses == np.inf, 0, losses) if zero_infinity else losses)
    if reduction == _MEAN:
        losses /= convert(jnp.maximum(target_lengths, 1), losses.dtype)
    return _reduced(losses, reduction)


def _log_likelihood(log_probs: Array, targets: Array, lengths: Array, target_lengths: Array, blank: int) -> Array:
    """Of all alignments, by the forward algorithm. Its states are the labels, with a blank around each."""
    steps, batch, _ = log_probs.shape
    targets = where(iota(targets.shape, 1) < target_lengths[:, None], targets, blank)
    width = 2 * targets.shape[1] + 1
    pairs = reshape(jnp.stack([jnp.full_like(targets, blank), targets], -1), (batch, width - 1))
    labels = jnp.pad(pairs, ((0, 0), (0, 1)), constant_values=np.int32(blank))
    emissions = Places.along(log_probs, 2, broadcast(labels, (steps, batch, width))).read(log_probs)

    def shifted(x: Array, count: int, fill: Any) -> Array:
        return lax.pad(x, convert(fill, x.dtype), [(0, 0, 0), (count, -count, 0)])

    def step(scores: Array, inputs: tuple[Array, Array]) -> tuple[Array, None]:
        emission, is_running = inputs
        skipped = where(labels != shifted(labels, 2, blank), shifted(scores, 2, -np.inf), -np.inf)
        arriving = _log_sum(jnp.stack([scores, shifted(scores, 1, -np.inf), skipped], -1))
        return where(is_running[:, None], arriving + emission, scores), None

    states, last = iota((batch, width), 1), 2 * target_lengths[:, None]
    start = where(states == 0, 0, full(states.shape, -np.inf, log_probs.dtype))
    scores = lax.scan(step, start, (emissions, iota([steps, 1]) < lengths))[0]
    return _log_sum(where((states == last) | (states == last - 1), scores, -np.inf))


def _log_sum(x: Array) -> Array:
    """Over the last axis. A state that cannot be reached has no NaN in its gradient."""
    shift = stop_gradient(jnp.max(x, -1))
    is_empty = shift == -np.inf
    sums = total(lax.exp(x - where(is_empty, 0, shift)[..., None]), [-1])
    return lax.log(where(is_empty, 1, sums)) + shift
