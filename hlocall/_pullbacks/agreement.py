"""Shows that a pullback holds no rule of the producer's, so that the derivative of the ops may stand in for it.

The two gradients are compared at random points. Between its branch points each gradient is analytic, so agreement at a
random point holds for the whole piece. Therefore the points must take both sides of each `select` that a cotangent
passes, outside counted loops. A pullback that clips, branches or iterates is never shown to agree.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hlocall._ir import Block, Value
from hlocall._ir.dataflow import Dataflow, is_linear
from hlocall._ir.host_arrays import drawn, epsilon
from hlocall._jax import compat
from hlocall._jax.utils import floating_vjp, marked, of_marked
from hlocall._ops import evaluate

# The intervals of the floats. The first points suit logarithms and deep networks, and the later ones seek branches.
_INTERVALS = [(0.1, 0.9), (-0.1, 0.1), (-1, 1), (0, 0.02), (1, 3), *[(-1, 1), (-4, 4), (-10, 10)] * 3]
_FEWEST_POINTS = 3
_OPEN_ENDED = "stablehlo.while", "stablehlo.if", "stablehlo.case"


def agrees_with_ops(block: Block, joint: Block, covered: Sequence[bool], tune: Callable[[Block], Block]) -> bool:
    """`joint` takes the inputs of `block` and cotangents, and gives its results and the `covered` inputs' gradients."""
    count, floating = len(block.args), [x.is_floating for x in block.results]
    if not any(covered) or not any(floating):
        return True
    if any(op.name in _OPEN_ENDED for op in joint.walk()) or not is_linear(joint, joint.args[count:]):
        return False
    dataflow = Dataflow(joint)
    varying, late = dataflow.forward(joint.args[:count]), dataflow.forward(joint.args[count:])
    selects = [op for op in joint.ops if op.name == "stablehlo.select" and op.results[0] in late]
    tests = tuple(op.operands[0] for op in selects if op.operands[0] in varying)
    gradients = joint.results[len(floating) :]
    forward, backward = tune(block), tune(joint.replace(results=gradients + tests))

    @jax.jit
    def both(inputs: list[Any], cotangents: list[Any]) -> Any:
        function = of_marked(lambda inputs: evaluate(forward, inputs)[: len(floating)], inputs, covered)
        recorded = evaluate(backward, [*inputs, *cotangents])
        ours = floating_vjp(lambda varied: function(*varied), marked(inputs, covered))[1](cotangents)
        sides = [(jnp.any(x), ~jnp.all(x)) for x in recorded[len(gradients) :][: len(tests)]]
        return ours, recorded[: len(gradients)], sides

    eps = epsilon(x.type.dtype for x in block.values())
    rng, points, taken = np.random.default_rng(0), 0, np.zeros((len(tests), 2), bool)
    for interval in _INTERVALS:
        inputs = [_sample(rng, x, interval) for x in joint.args[:count]]
        with compat.eval_context(), jax.debug_nans(False), jax.debug_infs(False):
            *pair, sides = jax.device_get(both(inputs, [_sample(rng, x, (-1, 1)) for x in joint.args[count:]]))
        ours, theirs = ([np.asarray(x, np.complex128) for x in arrays] for arrays in pair)
        if not all(np.isfinite(x).all() for x in theirs):  # The point is outside the function's domain.
            continue
        if not _are_close(ours, theirs, eps):
            return False
        points, taken = points + 1, taken | np.reshape(sides, (-1, 2)).astype(bool)
        if points >= _FEWEST_POINTS and taken.all():
            return True
    return False


def _sample(rng: np.random.Generator, x: Value, interval: tuple[float, float]) -> np.ndarray:
    if not x.is_floating:
        return np.asarray(rng.integers(0, 2, x.shape)).astype(x.type.dtype)
    return drawn(functools.partial(rng.uniform, *interval), x.shape, x.type.dtype)


def _are_close(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray], eps: float) -> bool:
    """A gradient that is zero but for rounding is judged by the size of the largest gradient."""
    sizes = [np.linalg.norm(x) for x in theirs]
    distances = [np.linalg.norm(a - b) for a, b in zip(ours, theirs, strict=True)]
    return all(d <= eps**0.5 * size + 8 * eps * max(sizes) for d, size in zip(distances, sizes, strict=True))
