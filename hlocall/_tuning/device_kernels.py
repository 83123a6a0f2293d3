"""A function with a faster kernel on some devices, where the kernel has only a value and a first reverse derivative.

The choice is made when JAX lowers. Forward mode and higher orders are those of the plain function, on every device.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import jaxpr_as_fun
from jax.interpreters import ad, mlir

from hlocall._jax.custom_jvp import with_jvp
from hlocall._jax.sealed_jaxpr import tracing
from hlocall._jax.small_primitives import batch_size, new_primitive
from hlocall._jax.utils import marked, merge_lists, of_marked, partial_jvp, real_tangents
from hlocall._ops.linear_map import LinearMap

Function = Callable[..., Sequence[Array]]
FindKernel = Callable[[Any], Function | None]  # From a lowering's `ModuleContext` to the kernel, if its device has one.


def with_kernel(plain: Function, find: FindKernel, *args: Array) -> Array:
    """The one result of `plain(*args)`, or of the kernel. Neither may close over a tracer."""
    jaxpr = jax.make_jaxpr(plain)(*args)  # Now, under the settings of the module's other ops.
    choice = _Choice(jaxpr_as_fun(jaxpr), find, jax.config.jax_enable_x64, jaxpr.out_avals)

    def jvp(primals: Sequence[Array], tangents: Sequence[Any]) -> Any:
        moving = [not isinstance(t, SymbolicZero) for t in tangents]

        def push(primals: list[Array], vector: list[Array]) -> list[Array]:
            return _jvp_of(choice.plain, primals, merge_lists(moving, [None] * len(moving), vector))

        def pullback(f: Function) -> Function:
            return lambda y, *xs: jax.vjp(of_marked(lambda xs: f(*xs)[0], xs, moving), *marked(xs, moving))[1](y)

        def pull(primals: list[Array], vector: list[Any]) -> list[Any]:
            gradients = choice.transformed(pullback, marked(jaxpr.in_avals, moving))
            return [None] * sum(moving) if vector[0] is None else gradients(*vector, *primals)

        def change(primals: list[Array], vector: list[Array], tangents: list[Any]) -> list[Array]:
            return _jvp_of(lambda *primals: push(list(primals), vector), primals, tangents)

        linear = LinearMap(push, pull, change, jaxpr.out_avals)
        return value(*primals), linear(primals, marked(tangents, moving))[0]

    value = with_jvp(lambda *args: choice(*args)[0], jvp)
    return value(*args)


def _jvp_of(f: Function, primals: Sequence[Array], tangents: Sequence[Any]) -> list[Array]:
    """The tangents of the results. An argument's tangent is None where it is zero."""
    return list(partial_jvp(lambda xs: f(*xs), primals, tangents)[1])


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Choice:
    plain: Function
    find: FindKernel
    x64: bool
    results: Sequence[Any]  # Their avals.

    def __call__(self, *args: Array) -> list[Array]:
        return _choice_p.bind(*args, choice=self)

    def transformed(self, transform: Callable[[Function], Function], results: Sequence[Any]) -> "_Choice":
        def find(context: Any) -> Function | None:
            return (kernel := self.find(context)) and transform(kernel)

        return _Choice(transform(self.plain), find, self.x64, results)


def _lower(ctx: Any, *args: Any, choice: _Choice) -> Any:
    function = choice.plain
    with tracing(choice.x64):
        with contextlib.suppress(NotImplementedError):  # A kernel may lack these shapes, or a rule for `vmap`.
            if kernel := choice.find(ctx.module_context):
                function = jaxpr_as_fun(jax.make_jaxpr(kernel)(*ctx.avals_in))
        return mlir.lower_fun(function)(ctx, *args)


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, choice: _Choice) -> Any:
    return choice(*primals), _jvp_of(choice.plain, primals, real_tangents(tangents))


def _batch(args: Sequence[Array], axes: Sequence[int | None], *, choice: _Choice) -> Any:
    results = [jax.core.ShapedArray((batch_size(args, axes), *aval.shape), aval.dtype) for aval in choice.results]
    return choice.transformed(functools.partial(jax.vmap, in_axes=tuple(axes)), results)(*args), [0] * len(results)


def _transpose(cotangents: Sequence[Any], *args: Any, choice: _Choice) -> list[Any]:
    """A pullback is linear in its cotangent, which is its first argument."""
    like = jax.ShapeDtypeStruct(args[0].aval.shape, args[0].aval.dtype)
    transpose = jax.linear_transpose(lambda y: list(choice.plain(y, *args[1:])), like)
    return [*transpose([jnp.asarray(ad.instantiate_zeros(x)) for x in cotangents]), *[None] * len(args[1:])]


_RULES = {"lower": _lower, "jvp": _jvp, "transpose": _transpose, "batch": _batch}
_choice_p = new_primitive("hlocall_kernel", lambda *avals, choice: choice.results, multiple_results=True, **_RULES)
