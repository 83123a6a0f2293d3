"""Replace each idiom, a tree of ops that spells a known function, by one op with that function's derivative.

    y = divide(1, add(1, exponential(negate(x))))
    ->  y = logistic(x)

The idioms themselves are in the files beside this one. docs/derivatives.md lists them for users.
"""

import collections
import inspect
from collections.abc import Callable
from typing import Any

from hlocall._ir import Block, Builder, Op, Trait, Value, each_block, remove_dead_code, rewrite
from hlocall._ir.patterns import Bindings, Node, Pattern, matches, node
from hlocall._ops import RULES, rule
from hlocall._ops.monoids import monoid_of

# Patterns and their replacements, by the name of the pattern's last op. The first match wins.
_IDIOMS: dict[str, list[tuple[Node, Any]]] = collections.defaultdict(list)


def add_idiom(pattern: Node, replacement: Node | Callable[[Builder, Bindings, Op], Op]) -> None:
    """Replace a pattern by ops that already have rules: a tree in the type of its result, or what a function emits."""
    _IDIOMS[pattern.name].append((pattern, replacement))


def idiom(*patterns: Node, attributes: str = "", traits: Trait = Trait.ELEMENTWISE) -> Callable[..., Any]:
    """Make a function the rule of a new op, `hlocall.<its name>`, which replaces these patterns.

    Its parameters after `op` are named as in the patterns. `attributes` are what their `Node.test`s bind.
    """

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        name, (_, *operands) = f"hlocall.{function.__name__}", inspect.signature(function).parameters
        for pattern in patterns:
            add_idiom(pattern, node(name)(*operands))
        return rule(name, attributes=attributes, traits=traits)(function)

    return register


@each_block
def recover_idioms(block: Block) -> Block:
    return remove_dead_code(rewrite(block, _recover, *_IDIOMS))


def _recover(builder: Builder, op: Op) -> Op | None:
    for pattern, replacement in _IDIOMS[op.name] if op.type.kind == "f" else ():
        for bound in matches(builder, pattern, op.results[0]):
            is_tree = isinstance(replacement, Node)
            return _instantiate(builder, replacement, bound, op) if is_tree else replacement(builder, bound, op)
    return None


def _instantiate(builder: Builder, tree: Node, bound: Bindings, old: Op) -> Op:
    """Emit the inner ops of `tree`, and give its root as the op that replaces `old`."""

    def operand(part: Pattern) -> Value:
        if isinstance(part, Node):
            return builder.emit(part.name, list(map(operand, part.operands)), old.type)
        return bound[part] if isinstance(part, str) else Value.full(old.type, part)

    attributes = {key: bound[key] for key in RULES[tree.name].attributes if key in bound}
    return old.replace(name=tree.name, operands=tuple(map(operand, tree.operands)), attributes=attributes)


def with_constant(name: str, test: Callable[[Any], Any]) -> Callable[..., Node]:
    """A pattern for an op with a splat operand that passes a test."""
    return node(name, lambda op: any(x.splat is not None and test(x.splat) for x in op.operands))


def reduction(name: str, start: float) -> Callable[[Pattern], Node]:
    """A function from a pattern to one for its reduction by the monoid of this name, which binds "axes"."""

    def reduced_axes(op: Op) -> Any:
        monoid = monoid_of(op.regions[0])
        is_same = monoid is not None and monoid.name == name and op.type.dtype == op.operands[0].type.dtype
        return is_same and {"axes": tuple(sorted(op["dimensions"]))}

    return lambda x: node("reduce", reduced_axes)(x, start)


def _new_axes(op: Op) -> Any:
    kept = op["broadcast_dimensions"]
    return list(kept) == sorted(kept) and {"axes": tuple(a for a in range(len(op.type.shape)) if a not in kept)}


sum_of = reduction("add", 0)
expand = node("broadcast_in_dim", _new_axes)  # Along "axes", which it binds.
