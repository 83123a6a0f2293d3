"""Gives a raised module the derivative of its recorded pullback, in both modes and to any order."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from hlocall._derivatives import doubts
from hlocall._ir import Block, Function, Op, Origin, Type, Value
from hlocall._jax.custom_jvp import custom_jvp
from hlocall._jax.linear_map import Map, from_transpose
from hlocall._jax.utils import is_floating, marked, merge_lists, unmarked
from hlocall._ops import evaluate
from hlocall._ops.callbacks import nan_if
from hlocall._ops.custom_derivatives import differentiate_as, symbolic_jvp, zero_tangent
from hlocall._pullbacks import forward_mode
from hlocall._pullbacks.cotangents import is_linear, split_at_cotangents, with_zeros
from hlocall._pullbacks.lifted import pullback_differs
from hlocall._pullbacks.signature import check_fit, floating_part, placeholders
from hlocall._tuning import share_work

FindPullback = Callable[[], "Pullback | None"]  # It is called only once a derivative is wanted.
Raised = Callable[..., list[Array]]


class Passes(NamedTuple):
    """The two halves of `_pipeline`, with their options filled in."""

    prepare: Callable[..., Block]
    tune: Callable[[Block], Block]


class Pullback(NamedTuple):
    function: Function
    next: FindPullback | None  # Its own pullback.
    weights: Sequence[np.ndarray] = ()  # The first inputs, if they were lifted. It gives no gradient for those.


def differentiable(
    function: Function, block: Block, find: FindPullback | None, passes: Passes, is_pullback: bool = False
) -> Raised:
    """`block`, which the passes made of `function`, as a JAX function. It has one more result if it has a status."""
    tracked = passes.tune(block)
    # A pullback compares and rounds its inputs as a matter of course.
    find_doubts = functools.cache(lambda: doubts.find_doubts(block, only_loops=is_pullback))
    find_rule = functools.cache(lambda: find and (pullback := find()) and _Rule(function, block, pullback, passes))

    def by_ops(*args: Array) -> list[Array]:
        return evaluate(tracked, doubts.warning_if_differentiated(function.name, find_doubts(), args))

    def jvp(primals: Sequence[Array], tangents: Sequence[Any]) -> tuple[list[Array], list[Any]]:
        if not (rule := find_rule()):
            return symbolic_jvp(by_ops, primals, tangents)
        is_real = [not isinstance(t, SymbolicZero) for t in tangents]
        lifted = len(rule.pullback.weights)
        if any(wanted := marked(is_real, rule.is_covered)) and any(rule.is_floating):
            values, slopes = rule.jvp(primals, marked(marked(tangents, rule.is_covered), wanted), wanted)
            # The values came with the residuals, but their own derivative is again the recorded one.
            values = values[: len(tracked.results)]
            values = differentiate_as(lambda values, _: values, lambda _, args: raised(*args), values, primals)
            mask = list(map(is_floating, values))
            slopes = merge_lists(mask, list(map(zero_tangent, unmarked(values, mask))), slopes)
        else:
            values = raised(*primals)
            slopes = list(map(zero_tangent, values))
        if not any(is_real[:lifted]):
            return values, slopes
        if rule.differs_from_ops:
            doubts.warn(function.name, "its pullback may have a rule of its own, but does not cover lifted weights")
        _, of_weights = symbolic_jvp(by_ops, primals, [*tangents[:lifted], *map(zero_tangent, primals[lifted:])])
        return values, list(map(_add_tangents, slopes, of_weights))

    raised: Any = custom_jvp(lambda *args: evaluate(tracked, args))
    raised.defjvp(jvp, symbolic_zeros=True)
    return raised if find else by_ops


def _in_own_dtype(refined: Value, declared: Value) -> Value:
    """The module's own type, as before any `astype`, with the shape of this call."""
    return Value(declared.type.with_shape(refined.shape))


def _add_tangents(a: Any, b: Any) -> Any:
    return b if isinstance(a, SymbolicZero) else a if isinstance(b, SymbolicZero) else a + b


class _Rule:
    """A function and its pullback, for one list of shapes."""

    def __init__(self, function: Function, block: Block, pullback: Pullback, passes: Passes) -> None:
        self.function, self.block, self.pullback, self.passes = function, block, pullback, passes
        self.is_covered = [x.is_floating and i >= len(pullback.weights) for i, x in enumerate(block.args)]
        self.is_floating = [x.is_floating for x in block.results]
        self.placeholders = placeholders(block, pullback.function.body)

    @functools.cached_property
    def joint(self) -> Block:
        """From the inputs and the cotangents to the results and the covered inputs' gradients."""
        forward, backward = self.function.body, self.pullback.function.body
        inputs = tuple(map(_in_own_dtype, self.block.args, forward.args))
        cotangents = tuple(marked(list(map(_in_own_dtype, self.block.results, forward.results)), self.is_floating))
        operands = (*inputs, *self.with_placeholders(cotangents, lambda type: Value.full(type, 0)))
        values, gradients = (tuple(Value(x.type) for x in callee.results) for callee in (forward, backward))
        calls = (
            Op("func.call", inputs, values, {}, (forward,), Origin("the function", forward.name, None)),
            Op("func.call", operands, gradients, {}, (backward,), Origin("the pullback", backward.name, None)),
        )
        body = Block(inputs + cotangents, calls, (*values, *self.covered(gradients)), self.function.name)
        index = self.function.platform_index or self.pullback.function.platform_index
        linked = dataclasses.replace(self.function, body=body, platform_index=index)
        joint = self.passes.prepare(linked, [x.shape for x in body.args], wraps=False)
        gradients = *joint.args[: len(self.pullback.weights)], *joint.results[len(values) :]
        check_fit(self.block, joint.replace(results=gradients))  # Again, now that dynamic sizes are known.
        return joint

    def with_placeholders(self, cotangents: Sequence[Any], zeros: Callable[[Type], Any]) -> list[Any]:
        mask = [type is not None for type in self.placeholders]
        return merge_lists(mask, cotangents, [zeros(type) for type in self.placeholders if type is not None])

    def covered(self, gradients: Sequence[Any]) -> list[Any]:
        return floating_part(gradients, self.block.args[len(self.pullback.weights) :])

    @functools.cached_property
    def pull_whole(self) -> Map:
        """The pullback as a function with a derivative of its own, from the inputs and the cotangents."""
        function, types = self.pullback.function, [x.type for x in marked(self.block.results, self.is_floating)]
        shapes = [x.shape for x in (*self.block.args, *self.with_placeholders(types, lambda type: type))]
        block = self.passes.prepare(function, shapes)
        raised = differentiable(function, block, self.pullback.next, self.passes, is_pullback=True)

        def pull(inputs: list[Array], cotangents: list[Array]) -> list[Array]:
            results = raised(*inputs, *self.with_placeholders(cotangents, forward_mode.zeros))
            return self.covered(results[: len(block.results)])

        return pull

    @functools.cached_property
    def differs_from_ops(self) -> bool:
        is_comparable = any(self.is_covered) and any(self.is_floating)
        return is_comparable and pullback_differs(self.block, self.joint, self.pullback.weights)

    def jvp(self, primals: Sequence[Array], tangents: list[Array], wanted: list[bool]) -> tuple[Any, Any]:
        """The results, perhaps with a status, and the floating ones' tangents. `wanted` marks covered inputs."""
        inputs, count, joint = len(primals), len(self.block.results), self.joint
        results = (*joint.results[:count], *marked(joint.results[count:], wanted))
        forward, backward = split_at_cotangents(joint.replace(results=results), inputs, count)
        computed = evaluate(self.passes.tune(share_work(forward)), lax.stop_gradient(list(primals)))
        residuals, status = computed[count : len(forward.results)], computed[len(forward.results) :]
        cotangents = backward.args[inputs + len(residuals) :]

        def pull(coefficients: list[Array], vector: list[Any]) -> list[Array]:
            is_zero = [x is None for x in vector]
            block = self.passes.tune(with_zeros(backward, marked(cotangents, is_zero)))
            args = [*coefficients[: inputs + len(residuals)], *unmarked(vector, is_zero)]
            gradients = evaluate(block, args)[: len(tangents)]
            return nan_if(coefficients[-1], gradients, args) if status else list(map(jnp.asarray, gradients))

        def pull_whole(coefficients: list[Array], vector: list[Any]) -> list[Array]:
            vector = [forward_mode.zeros(y.type) if x is None else x for x, y in zip(vector, cotangents, strict=True)]
            return marked(self.pull_whole(coefficients[:inputs], vector), wanted)

        def differentiable_pull(coefficients: list[Array], vector: list[Any]) -> list[Array]:
            return differentiate_as(pull, pull_whole, coefficients, vector)

        def push(pull: forward_mode.Pull, vector: list[Array]) -> list[Array]:
            method = forward_mode.by_transposing if is_linear(backward, cotangents) else forward_mode.by_elements
            return method(pull, [x.type for x in cotangents], vector)

        avals = [jax.core.ShapedArray(x.shape, x.type.dtype) for x in cotangents]
        slopes = from_transpose(pull, differentiable_pull, push, avals)([*primals, *residuals, *status], tangents)
        return [*map(jnp.asarray, computed[:count]), *status], slopes
