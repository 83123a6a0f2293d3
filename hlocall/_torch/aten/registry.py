"""The table that says what each of PyTorch's ops means in JAX.

A rule is called as `rule(out, *args, **kwargs)`. `out` has the shape and the type that PyTorch gives the result, and is
a list if the op has several. The arguments are in the order of the op's schema, with defaults filled in, and without
those that only describe the result. A tensor is a JAX array, and a dynamic size is one of JAX's symbolic sizes.

The evaluator converts each result to its type, so a rule may compute in a wider one. Among several results, a function
stands for one that is computed only if the model reads it, and None for one that the rule cannot give. A rule raises
`NotImplementedError` for a form of its op that it does not cover.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import torch

F = TypeVar("F", bound=Callable[..., Any])
Out = jax.ShapeDtypeStruct
Size = Any  # An int, or one of JAX's symbolic sizes, whose class is private.

RULES: dict[str, Callable[..., Any]] = {}


def rule(*names: str) -> Callable[[F], F]:
    """A name is like "abs" for all the overloads of an ATen op, "max.dim" for one overload, or "library::op"."""

    def register(function: F) -> F:
        RULES.update({name if "::" in name else f"aten::{name}": function for name in " ".join(names).split()})
        return function

    return register


def rule_for(op: Any) -> Callable[..., Any] | None:
    """An overload that writes to its arguments has no rule, as the graph is functional."""
    if isinstance(op, torch._ops.HigherOrderOperator):
        return RULES.get(f"higher_order::{op.name()}")
    if not isinstance(op, torch._ops.OpOverload) or op._schema.is_mutable:
        return None
    return RULES.get(f"{op._schema.name}.{op._overloadname}") or RULES.get(op._schema.name)
