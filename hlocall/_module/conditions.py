"""Conditions on the sizes of a model's arguments. They are data, so a stored one is never run as code.

    shape['ids'][0] % 2 == 0   is   ("==", ("%", ("size", "ids", 0), 2), 0)

A term is a number, `("size", argument, axis)`, or the name of one of `_FUNCTIONS` followed by its operands.
"""

import ast
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from hlocall._errors import BUGS, ReadError, ShapeError

Term = Any

# Python's syntax for each operator, with its name in a term and its meaning.
_OPERATORS: dict[type, tuple[str, Callable[..., Any]]] = {
    ast.Add: ("+", operator.add),
    ast.Sub: ("-", operator.sub),
    ast.Mult: ("*", operator.mul),
    ast.Div: ("/", operator.truediv),
    ast.FloorDiv: ("//", operator.floordiv),
    ast.Mod: ("%", operator.mod),
    ast.Pow: ("**", lambda a, b: a**b if abs(b) <= 64 and abs(a) < 2**64 else math.pow(a, b)),  # So it stays quick.
    ast.BitAnd: ("&", operator.and_),
    ast.BitOr: ("|", operator.or_),
    ast.BitXor: ("^", operator.xor),
    ast.Eq: ("==", operator.eq),
    ast.NotEq: ("!=", operator.ne),
    ast.Lt: ("<", operator.lt),
    ast.LtE: ("<=", operator.le),
    ast.Gt: (">", operator.gt),
    ast.GtE: (">=", operator.ge),
    ast.And: ("and", lambda *xs: all(xs)),
    ast.Or: ("or", lambda *xs: any(xs)),
    ast.Not: ("not", operator.not_),
    ast.USub: ("-", operator.sub),
}
_MATH = "acos asin atan ceil cos cosh floor log2 pow sin sinh sqrt tan tanh trunc".split()
_CALLS: dict[str, Callable[..., Any]] = {f.__name__: f for f in (abs, float, int, max, min, round)}
_CALLS |= {name: getattr(math, name) for name in _MATH} | {"where": lambda test, a, b: a if test else b}
_FUNCTIONS = dict(_OPERATORS.values()) | _CALLS


def parse(text: str) -> Term:
    """The term for a Python expression in `shape[argument][axis]`. The text is read, and never evaluated."""
    try:
        return _term(ast.parse(text, mode="eval").body)
    except (SyntaxError, *BUGS):
        raise ReadError(f"{text.strip()!r} is not a condition on sizes.") from None


def _term(node: ast.expr) -> Term:
    match node:
        case ast.Constant(int() | float() as number):
            return number
        case ast.Attribute(ast.Name("math"), "inf"):
            return math.inf
        case ast.Subscript(ast.Subscript(ast.Name("shape"), ast.Constant(str(name))), ast.Constant(int(axis))):
            return "size", name, axis
        case ast.BinOp(left, op, right):
            return _OPERATORS[type(op)][0], _term(left), _term(right)
        case ast.UnaryOp(op, operand):
            return _OPERATORS[type(op)][0], *[0] * isinstance(op, ast.USub), _term(operand)
        case ast.BoolOp(op, operands):
            return _OPERATORS[type(op)][0], *map(_term, operands)
        case ast.Compare(first, ops, rest):
            pairs = itertools.pairwise(map(_term, [first, *rest]))
            tests = [(_OPERATORS[type(op)][0], *pair) for op, pair in zip(ops, pairs, strict=True)]
            return tests[0] if len(tests) == 1 else ("and", *tests)
        case ast.IfExp(test, a, b):
            return "where", *map(_term, (test, a, b))
        case ast.Call(ast.Name(name) | ast.Attribute(ast.Name("math"), name), operands, []) if name in _CALLS:
            return name, *map(_term, operands)
    raise ValueError(node)


def check(conditions: Sequence[Term], shapes: Mapping[str, Sequence[int]]) -> None:
    for condition in conditions:
        try:
            holds = _value(condition, shapes)
        except ArithmeticError:  # Such as a division by a size of 0.
            holds = False
        except BUGS:
            raise ReadError(f"{condition!r} is not a condition on this module's sizes.") from None
        if not holds:
            given = ", ".join(f"{name} has the shape {shapes[name]}" for name in dict.fromkeys(_arguments(condition)))
            raise ShapeError(f"The model was traced for sizes with {_text(condition)}, but {given}.")


def _value(term: Term, shapes: Mapping[str, Sequence[int]]) -> Any:
    if isinstance(term, int | float):
        return term
    name, *operands = term
    if name == "size":
        return shapes[operands[0]][operands[1]]
    if name in ("and", "or"):  # One operand may be what keeps the next from dividing by zero.
        return (all if name == "and" else any)(_value(x, shapes) for x in operands)
    return _FUNCTIONS[name](*(_value(x, shapes) for x in operands))


def _arguments(term: Term) -> Iterator[str]:
    if isinstance(term, tuple):
        yield from term[1:2] if term[0] == "size" else itertools.chain(*map(_arguments, term[1:]))


def _text(term: Term, is_operand: bool = False) -> str:
    if not isinstance(term, tuple):
        return str(term)
    name, *operands = term
    if name == "size":
        return f"shape[{operands[0]!r}][{operands[1]}]"
    if name in _CALLS or name == "not":
        return f"{name}({', '.join(map(_text, operands))})"
    text = f" {name} ".join(_text(x, True) for x in operands)
    return f"({text})" if is_operand else text
