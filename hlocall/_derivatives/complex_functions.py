"""Find the complex `exp`, `log`, `log1p` and `sqrt` that `jax.export` expanded into real ops.

    x = real(z); y = imag(z); w = complex(exp(x) * cos(y), select(y == 0, 0, exp(x) * sin(y)))
    ->  w = exponential(z)

The expansions branch on the axes and the diagonals, where the slope of a branch is not the function's. A candidate is
replaced only if it is, op for op, an expansion that a release of JAX writes.
"""

import functools

import jax
import numpy as np
from jax import lax

from hlocall._derivatives.fingerprints import STORED, fingerprint
from hlocall._ir import Block, Builder, Op, Value, each_block, rewrite
from hlocall._ir.analysis import backward_slice, remove_dead_code
from hlocall._linking import link
from hlocall._reading import read
from hlocall._shapes import refine_shapes

_FUNCTIONS = {"exponential": lax.exp, "log": lax.log, "log_plus_one": lax.log1p, "sqrt": lax.sqrt}
_MOST_VALUES = 400  # No expansion has more, and the search from each op stops here.


@each_block
def recover_complex_functions(block: Block) -> Block:
    recovered = rewrite(block, _recover, "stablehlo.complex")
    return block if recovered is block else remove_dead_code(recovered)


def _recover(builder: Builder, op: Op) -> Op | None:
    if (chain := _candidate(builder.definitions, op)) is None:
        return None
    name = STORED.get(key := fingerprint(chain)) or installed_expansions().get(key, "")
    return op.replace(name=name, operands=chain.args) if name.startswith("stablehlo.") else None


def _candidate(definitions: dict[Value, Op], op: Op) -> Block | None:
    """The real ops that make this result from one complex value, if they branch."""
    seen, waiting, sources = set(op.operands), list(op.operands), []
    while waiting and len(seen) <= _MOST_VALUES:
        if (x := waiting.pop()).type.kind == "c":
            sources.append(x)
        elif x in definitions:
            waiting += (new := [y for y in dict.fromkeys(definitions[x].uses) if y not in seen])
            seen.update(new)
        elif not x.is_constant:
            return None
    if waiting or [x.type for x in sources] != [op.type]:
        return None
    chain = Block(tuple(sources), tuple(backward_slice(op.results, definitions, sources.__contains__)), op.results)
    return chain if any(inner.name == "stablehlo.select" for inner in chain.ops) else None


@functools.cache
@jax.enable_x64(True)
def installed_expansions() -> dict[str, str]:
    """The op that each of the installed JAX's expansions stands for, by its fingerprint."""
    found = {}
    for name, function in _FUNCTIONS.items():
        for dtype in np.complex64, np.complex128:
            exported = jax.export.export(jax.jit(function))(jax.ShapeDtypeStruct((2,), dtype))
            body = link(read(exported.mlir_module()), "main", {}).body
            block = refine_shapes(body, [body.args[0].type])
            if chain := _candidate(block.definitions, block.ops[-1]):
                found[fingerprint(chain)] = f"stablehlo.{name}"
    return found
