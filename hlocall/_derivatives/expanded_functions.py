"""Find `erfc`, and the complex `exp`, `log`, `log1p` and `sqrt`, where JAX has expanded them into simpler ops.

    tail = (polynomials of x); y = select(x < 0, 2 - tail, tail)  ->  y = chlo.erfc(x)
    w = complex(exp(real(z)) * cos(imag(z)), select(imag(z) == 0, 0, ...))  ->  w = exponential(z)

The polynomials of `erfc`, which most exact GELUs hold, take twice the time and memory to differentiate. The complex
expansions branch on the axes and the diagonals, where the slope of a branch is not the function's. A candidate is found
by how it ends. It is replaced only if it is, op for op, an expansion that a release of JAX writes.
"""

import functools
from collections.abc import Iterator

import jax
from jax import lax

from hlocall._derivatives.fingerprints import STORED, fingerprint, written_by_jax
from hlocall._ir import Block, Builder, Op, each_block, remove_dead_code, rewrite, subgraph
from hlocall._ir.patterns import comparison, matches, node
from hlocall._shapes import refine_shapes

_MOST_VALUES = 400  # No complex expansion has more, and the search from each op stops here.

abs_, select, subtract, below = node("abs"), node("select"), node("subtract"), comparison("LT")
_REFLECTED = select(below("x", 0), subtract(2, "tail"), "tail")
_ERFC_ENDINGS = [select(below(abs_("x"), 1), subtract(1, "erf"), _REFLECTED), _REFLECTED]


def _erfc_candidates(builder: Builder, op: Op) -> Iterator[Block]:
    for bound in matches(builder, _ERFC_ENDINGS, op.results[0]):
        chain = subgraph([bound["x"]], op.results, builder.definitions)
        if bound["x"].type == op.type and not chain.captures:
            yield chain


def _complex_candidates(builder: Builder, op: Op) -> Iterator[Block]:
    """The real ops that make this result from one complex value, if they branch."""
    seen, waiting, sources = set(op.operands), list(op.operands), []
    while waiting and len(seen) <= _MOST_VALUES:
        if (x := waiting.pop()).type.kind == "c":
            sources.append(x)
        elif x in builder.definitions:
            waiting += (new := [y for y in dict.fromkeys(builder.definitions[x].uses) if y not in seen])
            seen.update(new)
        elif not x.is_constant:
            return
    if not waiting and [x.type for x in sources] == [op.type]:
        chain = subgraph(sources, op.results, builder.definitions)
        yield from [chain] if any(inner.name == "stablehlo.select" for inner in chain.ops) else []


_COMPLEX = {"exponential": lax.exp, "log": lax.log, "log_plus_one": lax.log1p, "sqrt": lax.sqrt}
# By the last op of an expansion: how to find candidates, the functions by their ops' names, and their types.
ENDINGS = {
    "stablehlo.select": (_erfc_candidates, {"chlo.erfc": lax.erfc}, ("float32", "float64", "bfloat16")),
    "stablehlo.complex": (_complex_candidates, {f"stablehlo.{x}": f for x, f in _COMPLEX.items()}, ("c8", "c16")),
}


@each_block
def recover_expanded_functions(block: Block) -> Block:
    return remove_dead_code(rewrite(block, _recover, *ENDINGS))


def _recover(builder: Builder, op: Op) -> Op | None:
    find, functions, _ = ENDINGS[op.name]
    for chain in find(builder, op):
        if (name := STORED.get(key := fingerprint(chain)) or installed_expansions(op.name).get(key)) in functions:
            return op.replace(name=name, operands=chain.args)
    return None


@functools.cache
@jax.enable_x64(True)
def installed_expansions(ending: str) -> dict[str, str]:
    """The op that each of the installed JAX's expansions stands for, by fingerprint. A part may end in the same way."""
    (find, functions, dtypes), found = ENDINGS[ending], dict[str, str]()
    for name, function in functions.items():
        for like in (jax.ShapeDtypeStruct((2,), dtype) for dtype in dtypes):
            for body in written_by_jax(function, [like], True, "cpu", as_hlo=name == "chlo.erfc"):
                builder = Builder()
                builder.append(*refine_shapes(body, [body.args[0].type]).ops)
                *_, last = (op for op in builder.ops if op.name != "stablehlo.convert")
                chains = ((op, chain) for op in builder.ops if op.name == ending for chain in find(builder, op))
                found |= {fingerprint(chain): name if op is last else f"part of {name}" for op, chain in chains}
    return found
