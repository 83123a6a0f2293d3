"""Compares an imported model's results and gradients with its framework's, on the example.

An array passes if it is within a tolerance of the framework's. Rounding can exceed any tolerance, as when a batch norm
over two rows divides by their tiny difference. So an array also passes if the difference is no larger than the *noise*:
the change in the framework's own array when every argument is moved by a few roundings.

Among a large network's ReLUs, one may be so near its kink that the two sides round it to different slopes. A wrong rule
would be wrong at other weights too, so a gradient that is only a little off passes if it agrees at weights nearby.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from hlocall._errors import UnsupportedError
from hlocall._ir.host_arrays import drawn, epsilon, in_64_bits, nudged
from hlocall._jax.utils import is_floating
from hlocall._linking import Lowerings
from hlocall._module.module import Module
from hlocall._module.signature import dotted
from hlocall._module.type_rules import conform

_TOLERANCES = {1e-4: 3e-2, 1e-10: 1e-3, 0: 1e-6}  # For a rounding coarser than the key, the part of an array's norm.
_NUDGES = 3  # How many samples of the noise are taken before an array fails.
_NOISE_FACTOR = 10
_LITTLE = 3e-2  # The part of a gradient's norm that a few kinks may account for.
_NEARBY = 1e-4  # By how much the weights then move. Zeros and the inputs stay, with their exact ties.
_ROUNDINGS = 100  # An array that is this few roundings of the largest number around is zero but for rounding.

Cotangent = Callable[[int, Sequence[int]], np.ndarray]  # From the index and the shape of a float or complex result.


class Outcome(NamedTuple):
    results: Sequence[np.ndarray]  # One for each result of the module: the outputs, and then the changed buffers.
    gradients: Mapping[int, np.ndarray]  # By the index of a parameter of the module. One left out is not compared.


class Reference(Protocol):
    def __call__(self, arrays: Sequence[np.ndarray], cotangent: Cotangent, /) -> Outcome:
        """Run the model in its framework, on one array for each parameter of the module, and leave the model as it was.

        The gradients are those of the sum of `(result * cotangent(index, result.shape)).real` over the float and
        complex outputs, but not over the changed buffers. A complex gradient follows JAX's convention.
        """


def check_against(
    framework: str,
    reference: Reference,
    module: Module,
    arrays: Sequence[Any],
    *,
    rounding: float = 0,
    lowerings: Lowerings | None = None,
) -> None:
    """Raise an error that names the first array in which the module differs from the framework.

    Args:
        framework: The framework's name, for the error.
        reference: The framework's side.
        module: A module with an interface.
        arrays: The example: a NumPy or JAX array for each parameter of the module, in the framework's own types.
        rounding: The epsilon of any format coarser than the module's types in which the framework computes, as TF32.
        lowerings: Stand-ins for the module's random draws, if the reference draws the same numbers.
    """
    example = [np.asarray(x) for x in arrays]
    rounding = max(rounding, epsilon(x.type.dtype for x in module._bundle.function.body.values()))
    tolerance = next((part for least, part in _TOLERANCES.items() if rounding > least), 0)
    if lowerings:
        module = module._with(program=dataclasses.replace(module._bundle.program, lowerings=lowerings))
    cotangent = functools.partial(_cotangent, module)
    expected = reference(example, cotangent)
    in_jax = _in_jax(module, expected.gradients.keys())
    want, got = _named(module, expected), _named(module, in_jax(example))

    @functools.cache
    def noise(side: Callable[..., Outcome], seed: int) -> dict[str, float]:
        generator, start = np.random.default_rng(seed), got if side is in_jax else want
        moved = _named(module, side([nudged(x, rounding, generator) for x in example], cotangent))
        return {name: _distance(moved[name], x, name) for name, x in start.items()}

    def is_noise(side: Callable[..., Outcome], name: str, excess: float) -> bool:
        return any(excess <= _NOISE_FACTOR * noise(side, seed)[name] < np.inf for seed in range(_NUDGES))

    @functools.cache
    def repeated() -> dict[str, np.ndarray]:
        return _named(module, reference(example, cotangent))

    @functools.cache
    def nearby(seed: int) -> dict[str, float]:
        generator, paths = np.random.default_rng(seed), module._bundle.function.paths
        pairs = zip(example, paths, strict=True)
        moved = [nudged(x, _NEARBY, generator) if path and path.root == "params" else x for x, path in pairs]
        ours, theirs = (_named(module, side(moved, cotangent)) for side in (in_jax, reference))
        return {name: _distance(ours[name], x, name) for name, x in theirs.items()}

    sizes = {name: _size(x) for name, x in want.items()}
    largest_gradient = max((size for name, size in sizes.items() if _is_gradient(name)), default=0)
    for name, size in sizes.items():
        distance = _distance(got[name], want[name], name)
        excess = distance - tolerance * (size + 1e-4 * largest_gradient * _is_gradient(name))
        if excess <= 0:
            continue
        floats = (x for x in itertools.chain(example, want.values()) if is_floating(x) and x.size)
        typical = max((_size(x) / x.size**0.5 for x in floats), default=0)
        is_nearly_zero = size + distance <= _ROUNDINGS * rounding * typical * want[name].size ** 0.5
        unsteady = 0.2 if _is_gradient(name) else tolerance  # A GPU adds the terms of a gradient in any order.
        if not is_nearly_zero and _distance(repeated()[name], want[name], name) > unsteady * size:
            raise UnsupportedError(
                f"In {framework}, two calls on the example differ in {name}. The model has a state or draws random "
                f"numbers that {framework} does not trace, and the module would repeat the first call for ever."
            )
        is_little = _is_gradient(name) and distance <= _LITTLE * size
        if is_little and any(nearby(seed)[name] <= distance - excess for seed in range(_NUDGES)):
            continue
        # The framework may happen to cancel exactly where XLA leaves a rounding.
        if not is_noise(reference, name, excess) and not (is_nearly_zero and is_noise(in_jax, name, excess)):
            raise UnsupportedError(
                f"The imported model differs from {framework} on the example, first in {name}: by {distance:.3g}, "
                f"where {framework}'s has the norm {size:.3g}. The model may use a gradient rule or an op that is not "
                "carried over. Please report it. Pass check=False to take the module as it is."
            )


def _in_jax(module: Module, moving: Collection[int]) -> Callable[..., Outcome]:
    assert module._bundle.interface
    _, updates = module._bundle.interface.buffer_positions()

    def outputs(chosen: dict[int, Any], arrays: list[Any]) -> Any:
        results = module._results(tuple(chosen.get(i, x) for i, x in enumerate(arrays)), {}, None)
        return {i: y for i, y in enumerate(results) if i not in updates and is_floating(y)}, results

    @jax.jit
    def both(arrays: list[Any], cotangents: dict[int, Any]) -> Any:
        _, pull, results = jax.vjp(lambda x: outputs(x, arrays), {i: arrays[i] for i in moving}, has_aux=True)
        return results, pull(cotangents)[0]

    def run(given: Sequence[np.ndarray], *_: Any) -> Outcome:
        arrays = [conform(x, "The example", module._signature, i) for i, x in enumerate(given)]
        with jax.default_matmul_precision("highest"), jax.numpy_dtype_promotion("standard"):
            likes = jax.eval_shape(outputs, {}, arrays)[0]
            cotangents = {i: _cotangent(module, i, like.shape) for i, like in likes.items()}
            return Outcome(*jax.tree.map(np.asarray, both(arrays, cotangents)))

    return run


def _cotangent(module: Module, index: int, shape: Sequence[int]) -> np.ndarray:
    normal = functools.partial(np.random.default_rng(index).standard_normal, dtype=np.float32)
    return drawn(normal, shape, module.outputs[index].dtype)


def _named(module: Module, outcome: Outcome) -> dict[str, np.ndarray]:
    """Each array by what an error calls it."""
    interface = module._bundle.interface
    assert interface
    buffers = {index: f"the buffer {name}" for name, index in interface.updates}
    found = {buffers.get(i, f"output {i}"): np.asarray(y) for i, y in enumerate(outcome.results)}
    for i, gradient in outcome.gradients.items():
        root, keys = interface.paths[i]
        name = dotted(keys) if root in ("params", "buffers") else f"the input {dotted((root, *keys))}"
        found[f"the gradient of {name}"] = np.asarray(gradient)
    return found


def _is_gradient(name: str) -> bool:
    return name.startswith("the gradient")


@np.errstate(all="ignore")
def _size(x: np.ndarray) -> float:
    """The norm of the finite elements."""
    return float(np.linalg.norm((x := in_64_bits(x))[np.isfinite(x)]))


@np.errstate(all="ignore")
def _distance(got: np.ndarray, want: np.ndarray, name: str) -> float:
    """A gradient is not judged where the framework's is not finite."""
    if got.shape != want.shape:
        return np.inf
    got, want = (in_64_bits(x) if is_floating(x) else x.astype(np.float64) for x in (got, want))
    is_same = (got == want) | (np.isnan(got) & np.isnan(want)) | (~np.isfinite(want) & _is_gradient(name))
    return float(np.nan_to_num(np.linalg.norm(np.where(is_same, 0, got - want)), nan=np.inf, posinf=np.inf))
