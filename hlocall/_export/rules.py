"""Lowers a function with its derivative rules, which JAX's own lowering erases.

Each equation with a rule becomes a call of a private function, whose attribute `hlocall.gradient` says what the rule
is. Other runtimes ignore the attribute, and `_module/own_rules.py` reads it.

| equation | its function |
| --- | --- |
| `stop_gradient` | the identity, marked "stopped" |
| `jax.checkpoint` | the body, marked "checkpoint" |
| a custom rule | the primal ops, marked "pullback". `hlocall.vjp` names the pullback, which names its own |
| a custom rule that JAX cannot transpose | the primal ops, behind identities that are marked "refused: why" |

The rest stays plain ops, so forward mode, every order, `lift_weights` and `checkpointed` work on it as on any module.
"""

import dataclasses
import functools
import operator
import pathlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func

from hlocall._errors import InternalError
from hlocall._export import portable
from hlocall._jax.jaxlib_compat import to_bytecode
from hlocall._jax.small_primitives import new_primitive
from hlocall._jax.utils import is_floating, is_key, pullback_of
from hlocall._reading.from_mlir import operations
from hlocall._reading.names import GRADIENT_ATTRIBUTE, PULLBACK_ATTRIBUTE, VALUE_PULLBACK_ATTRIBUTE

_ORDERS = 2  # How many pullbacks a custom rule gets.
_JAXS_FOLDER = str(pathlib.Path(jax.__file__).parent)
# The custom rules of JAX's library that `_derivatives` recovers from the ops, whatever their types and shapes.
_RECOVERED_RULES = {"_logaddexp_jvp", "_logaddexp2_jvp", "_logsumexp_impl_jvp", "_softmax_jvp"}
_RECOVERED_FUNCTIONS: dict[str, Any] = {"relu": jax.nn.relu, "relu6": jax.nn.relu6}  # Their rules have no names.
_CUSTOM = {"custom_jvp_call", "custom_vjp_call", "custom_linear_solve"}
_HOMES = core.primitives, lax, lax.linalg
# The primitives whose derivative is that of their ops, unless those hold a loop. Any other may have a rule of its own.
_PLAIN = {
    *(x.name for home in _HOMES for x in vars(home).values() if isinstance(x, core.Primitive)),
    *"device_put ffi_call jit layout_constraint name reshard shard_map sharding_constraint split".split(),
} - _CUSTOM


@dataclasses.dataclass(frozen=True)
class _Callee:
    name: str
    bytecode: bytes = dataclasses.field(repr=False, compare=False)
    text: str = dataclasses.field(repr=False)  # Equal callees are written once.
    results: tuple[Any, ...]


def _lower_call(ctx: Any, *operands: Any, callee: _Callee) -> Sequence[Any]:
    """JAX caches a lowering by its parameters, so a module gets each callee once."""
    module, symbols = ctx.module_context.module, ctx.module_context.symbol_table
    name = mlir.merge_mlir_modules(module, callee.name, ir.Module.parse(callee.bytecode), symbols)
    return func.CallOp(symbols[name].type.results, name, list(operands)).results


_call_p = new_primitive(
    "hlocall_marked_call", lambda *avals, callee: callee.results, multiple_results=True, lower=_lower_call
)


def lower_with_rules(function: Callable[..., Any], avals: Sequence[Any]) -> tuple[ir.Module, list[str]]:
    """As `portable.lower`, for a function from arrays to a list of arrays."""
    module, caveats = portable.lower(_Marker().marked_function(function, avals), avals)
    _mark(module, "ops")
    return module, caveats


class _Marker:
    def __init__(self) -> None:
        self.jaxprs: dict[Any, Any] = {}  # A function that is called twice stays one function.
        self.identities: dict[Any, _Callee] = {}

    def marked_function(self, function: Callable[..., Any], avals: Sequence[Any]) -> Callable[..., Any]:
        jaxpr = self.jaxpr(jax.make_jaxpr(function)(*avals))
        return portable.named(function.__name__, lambda *xs: core.jaxpr_as_fun(jaxpr)(*xs))

    def parameter(self, x: Any) -> Any:
        if type(x) in (tuple, list):
            return type(x)(map(self.parameter, x))
        return self.jaxpr(x) if isinstance(x, core.Jaxpr | core.ClosedJaxpr) else x

    def jaxpr(self, jaxpr: Any) -> Any:
        if not isinstance(jaxpr, core.Jaxpr):
            inner = self.jaxpr(jaxpr.jaxpr)
            return self.jaxprs.setdefault(jaxpr, jaxpr if inner is jaxpr.jaxpr else jaxpr.replace(jaxpr=inner))
        if jaxpr not in self.jaxprs:
            zeros: set[Any] = set()
            eqns = [self.equation(eqn, zeros) for eqn in jaxpr.eqns]
            self.jaxprs[jaxpr] = jaxpr.replace(eqns=eqns)
        return self.jaxprs[jaxpr]

    def equation(self, eqn: Any, zeros: set[Any]) -> Any:
        """`zeros` gathers the variables that are known to be zero."""
        name, avals = eqn.primitive.name, [x.aval for x in eqn.invars]
        if not any(map(_is_inexact, avals)) or not any(_is_inexact(x.aval) for x in eqn.outvars) or _is_recovered(eqn):
            return eqn
        is_zero = [not np.any(x.val) if isinstance(x, core.Literal) else x in zeros for x in eqn.invars]
        if name in ("broadcast_in_dim", "convert_element_type") and is_zero[0]:
            zeros.update(eqn.outvars)
        if name == "stop_gradient":
            callee = self.identity("stopped", avals[0])
        elif name == "max" and any(is_zero):
            # JAX shares a tie between the operands, and `max(x, 0)` alone would be taken for a ReLU, which does not.
            guards = [functools.partial(self.through, "stopped") if zero else lambda x: x for zero in is_zero]
            callee = _callee(name, lambda *xs: _apply(eqn, *map(operator.call, guards, xs)), avals)
        elif name in ("checkpoint", "remat2"):
            body = self.marked_function(lambda *xs: jax.core.eval_jaxpr(eqn.params["jaxpr"], (), *xs), avals)
            callee = _callee("checkpoint", body, avals, "checkpoint")
        elif name not in _PLAIN or _hides_a_loop(eqn):
            callee = self.with_pullbacks(eqn, avals)
        else:
            return eqn.replace(params={key: self.parameter(x) for key, x in eqn.params.items()})
        return eqn.replace(primitive=_call_p, params={"callee": callee}, effects=frozenset())

    def identity(self, mark: str, aval: Any) -> _Callee:
        if (mark, aval) not in self.identities:
            self.identities[mark, aval] = _callee(mark.partition(":")[0], lambda x: [x], [aval], mark)
        return self.identities[mark, aval]

    def through(self, mark: str, x: Any) -> Any:
        return _call_p.bind(x, callee=self.identity(mark, jax.typeof(x)))[0] if _is_inexact(x) else x

    def with_pullbacks(self, eqn: Any, avals: Sequence[Any]) -> _Callee:
        name, count = _function_name(eqn), eqn.params.get("num_consts", 0) * (eqn.primitive.name in _CUSTOM)

        def primal(*xs: Any) -> Any:
            return _apply(eqn, *map(lax.stop_gradient, xs[:count]), *xs[count:])

        def values(*xs: Any) -> Any:
            """As the rule computes them. A `custom_vjp` does so by its `fwd`, whose derivative is that of its ops."""
            return jax.vjp(primal, *xs)[0]

        pullbacks, fault = _pullbacks(primal, avals, _ORDERS)
        of_values = [] if fault else _pullbacks(values, avals, _ORDERS - 1)[0]
        chains = {PULLBACK_ATTRIBUTE: pullbacks}
        if not of_values:  # Then JAX has no second derivative, and neither may the module.
            chains[PULLBACK_ATTRIBUTE] = pullbacks[:1]
        elif str(of_values[0]) != str(pullbacks[0]):
            chains[VALUE_PULLBACK_ATTRIBUTE] = of_values
        if fault:
            reason, count = f"JAX cannot make the pullback of {name} ({fault})", len(avals)
        else:
            reason = f"The rule of {name} does not cover the arrays that {name} closes over"
        inner = _callee(name, primal, avals, "" if fault else "pullback", chains)
        refuse = functools.partial(self.through, f"refused: {reason}")
        if not any(map(_is_inexact, avals[:count])):
            return inner
        return _callee(name, lambda *xs: _call_p.bind(*map(refuse, xs[:count]), *xs[count:], callee=inner), avals)


def _pullbacks(function: Callable[..., Any], avals: Sequence[Any], orders: int) -> tuple[list[ir.Module], str]:
    """The pullback, its own pullback and so on, as far as JAX can make them. If it can make none, the reason."""
    modules: list[ir.Module] = []
    for _ in range(orders):
        cotangents = filter(_is_inexact, jax.eval_shape(function, *avals))
        function, avals = pullback_of(function, len(avals)), [*avals, *cotangents]
        try:
            modules.append(portable.lower(function, avals)[0])
        except (TimeoutError, InternalError):
            raise
        except Exception as error:  # It runs the user's own rules.
            return modules, "" if modules else f"{type(error).__name__}: {error}".partition("\n")[0][:200]
    return modules, ""


def _callee(
    name: str,
    function: Callable[..., Any],
    avals: Sequence[Any],
    mark: str = "",
    chains: Mapping[str, Sequence[ir.Module]] | None = None,
) -> _Callee:
    module = portable.lower(portable.named("callee", function), avals)[0]
    for attribute, pullbacks in (chains or {}).items():
        portable.add_pullbacks(module, pullbacks, attribute)
    if mark:
        _mark(module, mark)
    results = tuple(jax.make_jaxpr(function)(*avals).out_avals)
    return _Callee(name, to_bytecode(module), str(module), results)


def _mark(module: ir.Module, mark: str) -> None:
    with module.context:
        ir.SymbolTable(module.operation)["main"].attributes[GRADIENT_ATTRIBUTE] = ir.StringAttr.get(mark)


def _apply(eqn: Any, *operands: Any) -> list[Any]:
    """An equation as a function of its operands."""
    identity = jax.make_jaxpr(lambda *xs: xs)(*(x.aval for x in eqn.invars)).jaxpr
    eqns = [eqn.replace(invars=identity.invars)]
    return jax.core.eval_jaxpr(identity.replace(outvars=eqn.outvars, eqns=eqns, effects=eqn.effects), (), *operands)


def _is_inexact(x: Any) -> bool:
    return hasattr(x, "dtype") and not is_key(x) and x.dtype != jax.dtypes.float0 and is_floating(x)


def _function_name(eqn: Any) -> str:
    inner = eqn.params.get("call_jaxpr")
    return portable.identifier(inner.jaxpr.debug_info.func_name if inner else eqn.primitive.name) or "function"


def _is_recovered(eqn: Any) -> bool:
    """A user's rule may wrap one of JAX's functions, so the function's name alone does not tell."""
    if eqn.primitive.name != "custom_jvp_call":
        return False
    rule = eqn.params["jvp_jaxpr_fun"].debug_info
    if rule.func_name in _RECOVERED_RULES:
        return (rule.func_filename or "").startswith(_JAXS_FOLDER)

    def jvp_steps(function: Callable[..., Any]) -> list[Any]:
        """The primitives and the literals of its JVP, but for the broadcasts that `vmap` adds."""
        jaxpr = jax.make_jaxpr(lambda x, t: jax.jvp(function, [x], [t]))(*[eqn.invars[0].aval] * 2)
        steps = [(e.primitive.name, [x.val for x in e.invars if isinstance(x, core.Literal)]) for e in jaxpr.eqns]
        return [step for step in steps if step != ("broadcast_in_dim", [])]

    known = _RECOVERED_FUNCTIONS.get(_function_name(eqn))
    if known is None or len(eqn.invars) != 1:
        return False
    return jvp_steps(known) == jvp_steps(lambda x: _apply(eqn, x)[0])


_loops: dict[Any, bool] = {}  # By primitive and element types.


def _hides_a_loop(eqn: Any) -> bool:
    """Whether a primitive is lowered to iterations, as `igamma` is, whose slope is not the primitive's."""
    if eqn.primitive.name in ("jit", "scan", "while", "cond", "shard_map"):
        return False
    avals = [x.aval for x in eqn.invars]
    if (key := (eqn.primitive, *(x.dtype for x in avals))) not in _loops:
        module = portable.lower(lambda *xs: _apply(eqn, *xs), avals)[0]
        _loops[key] = any(op.name == "stablehlo.while" for op in operations(module.operation))
    return _loops[key]
