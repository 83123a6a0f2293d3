"""For JAX before 0.12: a `custom_jvp` whose rule outlives the differentiation of a loop around it.

Those releases' partial evaluation replaces a `custom_jvp` by its primal function, as it expects to be making a linear
function. But `scan` also uses partial evaluation on its values, to hoist work out of the loop. So after one reverse
derivative the rules in a loop's body are gone, and a second derivative is that of the primal ops. No primal function
could make up for that, as a rule exists because the derivative of its ops is wrong. So we bind a copy of JAX's
primitive that partial evaluation keeps whole, as JAX 0.12 does with its own.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun, set_current_trace, take_current_trace
from jax.extend.core.primitives import custom_jvp_call_p
from jax.interpreters import ad, mlir

from hlocall._jax.utils import is_floating, marked, merge_lists, unmarked

_JaxsCall = Primitive if TYPE_CHECKING else type(custom_jvp_call_p)


class _Call(_JaxsCall):  # type: ignore[misc, valid-type]
    """Equal to JAX's primitive, so that each table of rules, such as `checkify`'s, has a rule for it."""

    def __eq__(self, other: object) -> bool:
        return other is self or other is custom_jvp_call_p

    def __hash__(self) -> int:
        return hash(custom_jvp_call_p)

    def bind_with_trace(self, trace: Any, args: Sequence[Any], avals: Sequence[Any], params: Any) -> Any:
        is_partial_evaluation = type(trace).__name__ == "JaxprTrace"
        if not is_partial_evaluation or all(trace.to_jaxpr_tracer(x).is_known() for x in args):
            return super().bind_with_trace(trace, args, avals, params)
        traced = jax.make_jaxpr(lambda *args: self.bind(*args, **params))(*avals)
        call = traced.jaxpr.replace(constvars=[], invars=[*traced.jaxpr.constvars, *traced.jaxpr.invars])
        return trace.default_process_primitive(_staged_p, [*traced.consts, *args], {"jaxpr": ClosedJaxpr(call, [])})


class _StagedCall(Primitive):
    """Holds a call that partial evaluation has staged, and gives way to that call when it is bound again.

    Staged work may be transposed, and on these releases JAX's rule for transposing a `custom_jvp` fails.
    """

    multiple_results = True

    def bind_with_trace(self, trace: Any, args: Sequence[Any], avals: Sequence[Any], params: Any) -> Any:
        with set_current_trace(trace):
            return jaxpr_as_fun(params["jaxpr"])(*args)


def _transpose(cotangents: Sequence[Any], *args: Any, jaxpr: Any) -> list[Any]:
    """The transpose of the primal function, as in JAX 0.12."""
    (call,) = jaxpr.eqns
    primal = call.params["call_jaxpr"]
    linear, floating = list(map(ad.is_undefined_primal, args)), list(map(is_floating, primal.out_avals))

    def function(*xs: Any) -> list[Any]:
        given = dict(zip(jaxpr.jaxpr.invars, merge_lists(linear, unmarked(args, linear), xs), strict=True))
        return marked(jaxpr_as_fun(primal)(*map(given.get, call.invars)), floating)

    transpose = jax.linear_transpose(function, *(x.aval for x in marked(args, linear)))
    transposed = transpose(list(map(ad.instantiate_zeros, marked(cotangents, floating))))
    return merge_lists(linear, [None] * len(args), transposed)


_call_p = _Call(custom_jvp_call_p.name)
_staged_p = _StagedCall("hlocall_staged_call")
_staged_p.def_effectful_abstract_eval(lambda *avals, jaxpr: (jaxpr.out_avals, jaxpr.effects))
ad.primitive_transposes[_staged_p] = _transpose
mlir.register_lowering(
    _staged_p,
    lambda ctx, *args, jaxpr: mlir.core_call_lowering(ctx, *args, name="custom_jvp", call_jaxpr=jaxpr),
    cacheable=False,
)


class _Redirect(jax.core.Trace):
    """Passes a `custom_jvp` on to the caller's trace as our primitive."""

    def __init__(self, caller: Any) -> None:
        super().__init__()
        self.caller = caller

    def process_primitive(self, primitive: Any, args: Sequence[Any], params: Any) -> Any:
        with set_current_trace(self.caller):
            return primitive.bind(*args, **params)

    def process_custom_jvp_call(self, _: Any, function: Any, jvp: Any, args: Sequence[Any], **params: Any) -> Any:
        return self.process_primitive(_call_p, args, {"subfuns": (function, jvp), **params})


class LastingJvp(jax.custom_jvp):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with take_current_trace() as caller, set_current_trace(_Redirect(caller)):
            return super().__call__(*args, **kwargs)
