"""Gives a raised module the derivative of its recorded pullback, in both modes and to any order."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from hlocall._errors import UnsupportedError
from hlocall._ir import Block, Function, Op, Origin, Trait, Type, Value
from hlocall._ir.dataflow import is_linear
from hlocall._jax import primitive
from hlocall._jax.custom_jvp import with_jvp
from hlocall._jax.utils import is_floating, marked, merge_lists, unmarked
from hlocall._ops import evaluate
from hlocall._ops.callbacks import nan_if
from hlocall._ops.custom_derivatives import ACCEPT_OPS, differentiate_as, symbolic_jvp, zero_tangent
from hlocall._ops.linear_map import Map, from_transpose
from hlocall._pullbacks import forward_mode
from hlocall._pullbacks.agreement import agrees_with_ops
from hlocall._pullbacks.cotangents import split_at_cotangents
from hlocall._pullbacks.signature import check_fit, floating_part, placeholders
from hlocall._pullbacks.zero_cotangents import with_zeros
from hlocall._tuning import share_work

FindPullback = Callable[[], "Pullback | Unusable"]  # It is called only once a derivative is wanted.
Raised = Callable[..., list[Array]]


class Passes(NamedTuple):
    """The two halves of `_pipeline`, with their options filled in."""

    prepare: Callable[..., Block]
    tune: Callable[[Block], Block]


class Pullback(NamedTuple):
    function: Function
    next: FindPullback | None  # Its own pullback.
    covered: Sequence[bool]  # For each input, whether it gives the gradient.
    lifted: int = 0  # How many of the first inputs were constants.
    of_values: FindPullback | None = None  # For a second derivative, if the rule does not call its own function.


class Unusable(NamedTuple):
    """A recorded pullback that cannot serve. The ops serve instead only if they are shown to lose no rule."""

    reason: str
    witnesses: Sequence[tuple[Function, Pullback]] = ()  # It is enough that one of these agrees with its own ops.


def differentiable(
    function: Function, block: Block, find: FindPullback | None, passes: Passes, parent: "_Rule | None" = None
) -> Raised:
    """`block`, which the passes made of `function`, as a JAX function. It has one more result if it has a status.

    If the function is itself a pullback, `parent` is the rule that it belongs to.
    """
    tracked, shapes = passes.tune(block), [x.shape for x in block.args]

    @functools.cache
    def find_rule() -> _Rule | Unusable:
        found = find() if find else Unusable("No pullback of a higher order is recorded.")
        return _Rule(function, block, found, passes, parent) if isinstance(found, Pullback) else found

    @functools.cache
    @jax.enable_x64(True)
    def has_witness() -> bool:
        unusable = find_rule()
        assert isinstance(unusable, Unusable)
        return bool(parent and parent.agrees_with_ops) or any(
            _Rule(f, passes.prepare(f, shapes), pullback, passes).agrees_with_ops for f, pullback in unusable.witnesses
        )

    def jvp(primals: Sequence[Array], tangents: Sequence[Any]) -> tuple[list[Array], list[Any]]:
        is_real, rule = [not isinstance(t, SymbolicZero) for t in tangents], find_rule()
        if not jax.config.jax_enable_x64 and isinstance(rule, _Rule) and rule.pullback.function.body.is_wide:
            in_64_bits = functools.partial(primitive.call_with_x64, True, f"@{function.name}", raised)
            return symbolic_jvp(lambda *args: in_64_bits(args), primals, tangents)
        if isinstance(rule, Unusable):
            # In its cotangents alone, a pullback that is linear op by op has the derivative of those ops.
            varied = marked(block.args, is_real)
            is_exact = parent and not any(is_real[: parent.inputs]) and is_linear(block, varied)
            if any(is_real) and not is_exact and not has_witness():
                raise _lost_rule(parent.function if parent else function, rule.reason, bool(parent))
            return symbolic_jvp(lambda *args: evaluate(tracked, args), primals, tangents)
        rule.check_covers(is_real)
        if not any(wanted := marked(is_real, rule.is_covered)) or not any(rule.is_floating):
            return (values := raised(*primals)), list(map(zero_tangent, values))
        values, slopes = rule.jvp(primals, marked(marked(tangents, rule.is_covered), wanted), wanted)
        # The values came with the residuals, but their own derivative is again a recorded one.
        again = differentiable(function, block, other, passes) if (other := rule.pullback.of_values) else raised
        values = values[: len(tracked.results)]
        values = differentiate_as(lambda values, _: values, lambda _, args: again(*args), values, primals)
        mask = list(map(is_floating, values))
        return values, merge_lists(mask, list(map(zero_tangent, unmarked(values, mask))), slopes)

    raised = with_jvp(lambda *args: evaluate(tracked, args), jvp)
    return raised


def _lost_rule(function: Function, reason: str, is_higher_order: bool) -> UnsupportedError:
    return UnsupportedError(
        f"The producer's {'higher derivative' if is_higher_order else 'gradient'} of @{function.name} is not known.",
        reason,
        "The ops cannot stand in, as they are not shown to agree with the pullback.",
        "A jax.export.Exported keeps as many orders as its vjp_order." * is_higher_order,
        ACCEPT_OPS,
    )


def _in_own_dtype(refined: Value, declared: Value) -> Value:
    """The module's own type, as before any `astype`, with the shape of this call."""
    return Value(declared.type.with_shape(refined.shape))


class _Rule:
    """A function and its pullback, for one list of shapes."""

    def __init__(
        self, function: Function, block: Block, pullback: Pullback, passes: Passes, parent: "_Rule | None" = None
    ) -> None:
        self.function, self.block, self.pullback, self.passes = function, block, pullback, passes
        self.inputs: int = parent.inputs if parent else len(block.args)  # The other arguments are cotangents.
        self.is_covered = pullback.covered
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
        # Again, now that dynamic sizes are known.
        check_fit(self.function.name, "give", joint.results[len(values) :], marked(self.block.args, self.is_covered))
        return joint

    def check_covers(self, has_tangent: Sequence[bool]) -> None:
        """A constant's `stop_gradient` leaves no trace in a pullback, so the ops cannot stand in for lifted weights."""
        for i in (i for i, is_real in enumerate(has_tangent) if is_real and not self.is_covered[i]):
            if i < self.pullback.lifted:
                raise UnsupportedError(
                    f"The pullback of @{self.function.name} has no gradient for lifted weights, which were constants.",
                    "Export the weights as arguments, or use hlocall.export, whose rules cover constants too.",
                    ACCEPT_OPS,
                )
            raise UnsupportedError(
                f"The vjp gives no gradient for parameter {i} of @{self.function.name}, a {self.block.args[i].type}.",
                "Write a pullback that covers it, or keep gradients from it with jax.lax.stop_gradient.",
                ACCEPT_OPS,
            )

    def with_placeholders(self, cotangents: Sequence[Any], zeros: Callable[[Type], Any]) -> list[Any]:
        mask = [type is not None for type in self.placeholders]
        return merge_lists(mask, cotangents, [zeros(type) for type in self.placeholders if type is not None])

    def covered(self, gradients: Sequence[Any]) -> list[Any]:
        return floating_part(gradients, self.pullback.function.body.results)

    @functools.cached_property
    def pull_whole(self) -> Map:
        """The pullback as a function with a derivative of its own, from the inputs and the cotangents."""
        function, types = self.pullback.function, [x.type for x in marked(self.block.results, self.is_floating)]
        shapes = [x.shape for x in (*self.block.args, *self.with_placeholders(types, lambda type: type))]
        block = self.passes.prepare(function, shapes)
        raised = differentiable(function, block, self.pullback.next, self.passes, self)

        def pull(inputs: list[Array], cotangents: list[Array]) -> list[Array]:
            results = raised(*inputs, *self.with_placeholders(cotangents, forward_mode.zeros))
            return self.covered(results[: len(block.results)])

        return pull

    @functools.cached_property
    def agrees_with_ops(self) -> bool:
        return agrees_with_ops(self.block, self.joint, self.is_covered, self.passes.tune)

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
        # Transposing a loop would store its history, and so undo the producer's checkpoints.
        is_transposable = is_linear(backward, cotangents) and not any(op.has(Trait.CONTROL_FLOW) for op in backward.ops)
        linear_map = from_transpose(pull, differentiable_pull, push, avals, is_transposable)
        slopes = linear_map([*primals, *residuals, *status], tangents)
        return [*map(jnp.asarray, computed[:count]), *status], slopes
