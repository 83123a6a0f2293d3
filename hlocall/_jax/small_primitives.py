"""Defines a JAX primitive from its rules."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

_TABLES: dict[str, Any] = {
    "jvp": ad.primitive_jvps,
    "transpose": ad.primitive_transposes,
    "batch": batching.primitive_batchers,
}


def new_primitive(name: str, abstract: Callable[..., Any], *, multiple_results: Any = False, **rules: Any) -> Any:
    """It needs a rule to `lower` it, a JAX function to `run`, or both. The other rules are named as in `_TABLES`."""
    primitive = Primitive(name)
    primitive.multiple_results = multiple_results
    primitive.def_abstract_eval(abstract)
    primitive.def_impl(run := rules.pop("run", functools.partial(_compiled_alone, primitive)))
    mlir.register_lowering(primitive, rules.pop("lower", None) or mlir.lower_fun(run, multiple_results))
    for key, rule in rules.items():
        _TABLES[key][primitive] = rule
    return primitive


@jax.disable_jit(False)
def _compiled_alone(primitive: Primitive, *args: Any, **params: Any) -> Any:
    return jax.jit(functools.partial(primitive.bind, **params))(*args)


def batch_size(args: Sequence[Any], axes: Sequence[int | None]) -> int:
    return next(x.shape[axis] for x, axis in zip(args, axes, strict=True) if axis is not None)
