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
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from hlocall._jax.custom_jvp import custom_jvp
from hlocall._jax.sealed_jaxpr import tracing
from hlocall._jax.utils import marked, merge_lists, unmarked
from hlocall._ops.linear_map import LinearMap

Function = Callable[..., Sequence[Array]]
FindKernel = Callable[[Any], Function | None]  # From a lowering's `ModuleContext` to the kernel, if its device has one.


def with_kernel(plain: Function, find: FindKernel, *args: Array) -> Array:
    """The one result of `plain(*args)`, or of the kernel. Neither may close over a tracer."""
    jaxpr = jax.make_jaxpr(plain)(*args)  # Now, under the settings of the module's other ops.
    choice = _Choice(jaxpr_as_fun(jaxpr), find, jax.config.jax_enable_x64, jaxpr.out_avals)

    def jvp(primals: Sequence[Array], tangents: Sequence[Any]) -> Any:
        moving = [not isinstance(t, SymbolicZero) for t in tangents]

        def of_moving(f: Function, primals: Sequence[Array]) -> Callable[..., Array]:
            return lambda *xs: f(*merge_lists(moving, unmarked(primals, moving), xs))[0]

        def push(primals: list[Array], vector: list[Array]) -> list[Array]:
            return [jax.jvp(of_moving(choice.plain, primals), marked(primals, moving), vector)[1]]

        def pullback(f: Function) -> Function:
            return lambda y, *primals: jax.vjp(of_moving(f, primals), *marked(primals, moving))[1](y)

        def pull(primals: list[Array], vector: list[Any]) -> list[Any]:
            gradients = choice.transformed(pullback, marked(jaxpr.in_avals, moving))
            return [None] * sum(moving) if vector[0] is None else gradients(*vector, *primals)

        def change(primals: list[Array], vector: list[Array], tangents: list[Any]) -> list[Array]:
            return _jvp_of(lambda *primals: push(list(primals), vector), primals, tangents)

        linear = LinearMap(push, pull, change, jaxpr.out_avals)
        return value(*primals), linear(primals, marked(tangents, moving))[0]

    value: Any = custom_jvp(lambda *args: choice(*args)[0])
    value.defjvp(jvp, symbolic_zeros=True)
    return value(*args)


def _jvp_of(f: Function, primals: Sequence[Array], tangents: Sequence[Any]) -> list[Array]:
    """The tangents of the results. An argument's tangent is None where it is zero."""
    moving = [t is not None for t in tangents]
    fixed = unmarked(primals, moving)
    return list(
        jax.jvp(lambda *xs: f(*merge_lists(moving, fixed, xs)), marked(primals, moving), marked(tangents, moving))[1]
    )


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


_choice_p = Primitive("hlocall_kernel")
_choice_p.multiple_results = True
_choice_p.def_abstract_eval(lambda *avals, choice: list(choice.results))


@_choice_p.def_impl
def _run(*args: Array, choice: _Choice) -> list[Array]:
    with jax.disable_jit(False):
        return jax.jit(lambda *args: choice(*args))(*args)


def _lower(ctx: Any, *args: Any, choice: _Choice) -> Any:
    function = choice.plain
    with tracing(choice.x64):
        with contextlib.suppress(NotImplementedError):  # A kernel may lack these shapes, or a rule for `vmap`.
            if kernel := choice.find(ctx.module_context):
                function = jaxpr_as_fun(jax.make_jaxpr(kernel)(*ctx.avals_in))
        return mlir.lower_fun(function)(ctx, *args)


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, choice: _Choice) -> Any:
    real = [None if isinstance(t, ad.Zero) or t.dtype == jax.dtypes.float0 else t for t in tangents]
    return choice(*primals), _jvp_of(choice.plain, primals, real)


def _batch(args: Sequence[Array], axes: Sequence[int | None], *, choice: _Choice) -> Any:
    size = next(x.shape[axis] for x, axis in zip(args, axes, strict=True) if axis is not None)
    results = [jax.core.ShapedArray((size, *aval.shape), aval.dtype) for aval in choice.results]
    return choice.transformed(functools.partial(jax.vmap, in_axes=tuple(axes)), results)(*args), [0] * len(results)


def _transpose(cotangents: Sequence[Any], *args: Any, choice: _Choice) -> list[Any]:
    """A pullback is linear in its cotangent, which is its first argument."""
    like = jax.ShapeDtypeStruct(args[0].aval.shape, args[0].aval.dtype)
    transpose = jax.linear_transpose(lambda y: list(choice.plain(y, *args[1:])), like)
    return [*transpose([jnp.asarray(ad.instantiate_zeros(x)) for x in cotangents]), *[None] * len(args[1:])]


mlir.register_lowering(_choice_p, _lower)
ad.primitive_jvps[_choice_p] = _jvp
ad.primitive_transposes[_choice_p] = _transpose
batching.primitive_batchers[_choice_p] = _batch
