"""Find the incomplete gamma and beta functions, which JAX writes in line with their loops, and under no name.

A few ops that only such a function has tell where one may be, and what its operands are. The ops around them must then
be, op for op, what a release of JAX writes for that function.
"""

import functools
import itertools
from collections.abc import Iterator

import jax
import numpy as np
from jax import lax

from hlocall._derivatives.fingerprints import STORED, fingerprints_in_line, written_by_jax
from hlocall._ir import Block, Builder, Op, Value
from hlocall._ir.patterns import comparison, matches, node

add, divide, log, multiply, subtract = map(node, "add divide log multiply subtract".split())
# A pattern, the names in it of the function's operands, and the functions that hold it.
_MARKS = [
    (subtract(subtract(multiply("a", log("x")), "x"), "log_gamma"), "ax", ("igamma", "igammac")),
    (comparison("LT")("x", divide(add("a", "one"), add(add("a", "b"), "two"))), "abx", ("betainc",)),
]
_REACH = 600  # No op of a function is further from its mark than this.


def find_inline_functions(block: Block) -> dict[Value, tuple[str, tuple[Value, ...]]]:
    """For each value that is the result of such a function, the function's name and its operands."""
    if not any(op.name == "stablehlo.while" for op in block.ops):
        return {}
    found: dict[Value, tuple[str, tuple[Value, ...]]] = {}
    for i, operands, names in _marks(block):
        values = fingerprints_in_line(operands, block.ops[max(0, i - _REACH) : i + _REACH])
        known = {own: STORED[own] for own in values.values() if STORED.get(own) in names}
        known = known or {own: name for name in names for own in installed(name, operands[0].type.dtype)}
        found |= {x: (known[own], operands) for x, own in values.items() if own in known}
    return found


def _marks(block: Block) -> Iterator[tuple[int, tuple[Value, ...], tuple[str, ...]]]:
    builder = Builder()
    builder.definitions.update({x: op for x, op in block.definitions.items() if _is_plain(op)})
    for i, op in enumerate(block.ops):
        for pattern, roles, names in _MARKS:
            for bound in matches(builder, pattern, op.results[0]) if op.name == pattern.name else ():
                operands = tuple(bound[role] for role in roles)
                if len(set(operands)) == len(operands) and operands[0].type.kind == "f":
                    yield i, operands, names


def _is_plain(op: Op) -> bool:
    """A mark is matched as it was written, and not through a change of axes."""
    return op.name.removeprefix("stablehlo.") in "add compare divide log multiply subtract".split()


@functools.cache
def installed(name: str, dtype: np.dtype) -> set[str]:
    """The fingerprints of what the installed JAX writes for a function, of scalars and of arrays."""
    found, count = set(), 3 if name == "betainc" else 2
    for x64, platform, shape in itertools.product({True, dtype.itemsize == 8}, ("cpu", "cuda", "tpu"), ((), (2,))):
        for body in written_by_jax(getattr(lax, name), [jax.ShapeDtypeStruct(shape, dtype)] * count, x64, platform):
            found.add(fingerprints_in_line(body.args, body.ops)[body.results[0]])
    return found
