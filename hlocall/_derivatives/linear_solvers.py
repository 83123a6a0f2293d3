"""Give the result of JAX's `cg`, `bicgstab` or `gmres` the derivative of the solution, as JAX does.

    r = subtract(b, A(x0)); x = while(x0, r, ...)
    ->  y = while(stopped gradients); x = hlocall.solution(y, b), whose region is A

The slope of the iterations is not the solution's: at `b = 0` the loop takes no trip, and that slope is zero.

A loop is taken for such a solver if it starts from the residual of a linear map, stops by a tolerance that is made from
the norm of `b`, and gives nothing but what it makes of `x0`. The derivative also checks the result's residual.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.sparse import linalg

from hlocall._errors import UnsupportedError
from hlocall._ir import Block, Builder, Op, Trait, Value, dependents, reachable, users
from hlocall._ir.dataflow import is_linear
from hlocall._ir.rewriter import each_block, fresh_copy, rewrite, substitute
from hlocall._jax.runtime_errors import raise_unless_zero
from hlocall._ops import Region, rule
from hlocall._ops.custom_derivatives import ACCEPT_OPS, differentiate_as, with_derivative_of

_MOST_OPS = 2000  # Between the first guess and the loop.
_LARGEST_RESIDUAL = 1e-2  # Relative to `b`, of a result that counts as a solution.
_TOLERANCES = {4: 1e-6, 8: 1e-11}  # For the solves of a derivative, by the bytes of a real number.


@each_block
def recover_linear_solvers(block: Block) -> Block:
    if not any(op.name == "stablehlo.while" for op in block.ops):
        return block
    readers, position = users(block.ops), {op: i for i, op in enumerate(block.ops)}

    def replace(builder: Builder, loop: Op) -> list[Op] | None:
        used = [i for i, x in enumerate(loop.results) if readers[x] or x in block.results]
        guesses = [loop.operands[i] for i in used]
        if not used or len(set(guesses)) < len(used) or not all(x.is_floating and x.type.is_static for x in guesses):
            return None
        before = block.ops[max(0, position[loop] - _MOST_OPS) : position[loop]]
        if (system := _system(loop, guesses, before)) is None:
            return None
        stopped = {x: builder.emit("hlocall.stop_gradient", [x], x.type) for x in loop.uses if x.is_floating}
        (own,) = fresh_copy(substitute(Block((), (loop,), ()), stopped.get)).ops
        (sides, linear_map), restarts = system, any(op.name == loop.name for op in loop.regions[1].walk())
        operands, results = (*(own.results[i] for i in used), *sides), tuple(loop.results[i] for i in used)
        return [own, Op("hlocall.solution", operands, results, {"restarts": restarts}, (linear_map,), loop.origin)]

    return rewrite(block, replace, "stablehlo.while")


def _system(loop: Op, guesses: Sequence[Value], before: Sequence[Op]) -> tuple[list[Value], Block] | None:
    """The right-hand sides, and the linear map as a block that captures its coefficients."""
    definitions = {x: op for op in before for x in op.results}

    def operands_of(x: Value) -> Sequence[Value]:
        return definitions[x].uses if x in definitions else ()

    needed = set(reachable(loop.uses, operands_of))
    measured = set(_measured(reachable(_tolerances(loop), operands_of), definitions))
    varying = dependents(guesses, before)
    differences = (op for op in before if op.name == "stablehlo.subtract" and op.results[0] in needed)
    residuals = [op for op in differences if op.operands[0] in measured and op.operands[1] in varying][-len(guesses) :]
    if [op.type for op in residuals] != [x.type for x in guesses]:
        return None
    sides, images = zip(*(op.operands for op in residuals), strict=True)
    inner = set(reachable(images, lambda x: [] if x in guesses else filter(varying.__contains__, operands_of(x))))
    ops = tuple(op for op in before if any(x in inner and x not in guesses for x in op.results))
    linear_map = fresh_copy(Block(tuple(guesses), ops, images))
    is_whole = inner.issuperset(guesses) and not any(op.name == loop.name for op in linear_map.walk())
    return (list(sides), linear_map) if is_whole and is_linear(linear_map, linear_map.args) else None


def _tolerances(loop: Op) -> list[Value]:
    """The values from outside that the condition reads, and that no trip changes."""
    cond, body = loop.regions
    read = {x for op in cond.ops for x in op.uses}
    carried = zip(loop.operands, cond.args, body.args, body.results, strict=True)
    return [*cond.captures, *(x for x, seen, arg, result in carried if seen in read and arg is result)]


def _measured(values: Sequence[Value], definitions: dict[Value, Op]) -> Iterator[Value]:
    """The arrays whose squared norms are among these values, as `jnp.vdot` writes one."""
    for op in filter(None, map(definitions.get, values)):
        if op.name == "stablehlo.dot_general":
            lhs, rhs = (_unflattened(x, definitions) for x in op.operands)
            yield from lhs & rhs


def _unflattened(x: Value, definitions: dict[Value, Op]) -> set[Value]:
    op = definitions.get(x)
    is_view = op is not None and (op.has(Trait.ONLY_CHANGES_AXES) or op.name in ("stablehlo.real", "stablehlo.imag"))
    return {x} | (_unflattened(op.operands[0], definitions) if op and is_view else set())


@rule("hlocall.solution", attributes="restarts")
def solution(op: Op, linear_map: Region, *operands: Array) -> Sequence[Array]:
    """The operands are the loop's results, and then the right-hand sides."""

    def implicitly(linear_map: Region, found: list[Array], sides: list[Array]) -> list[Array]:
        def apply(xs: list[Array]) -> list[Array]:
            return list(map(jnp.asarray, linear_map(*xs)))

        solve = functools.partial(_solve, op)
        found = lax.stop_gradient(found)
        # One Newton step from a solution goes nowhere, but has the solution's derivatives, as the system is linear.
        step = lax.custom_linear_solve(apply, jax.tree.map(lax.sub, sides, apply(found)), solve, solve)
        return with_derivative_of(found, _if_solution(op, *lax.stop_gradient((apply(found), sides)), step))

    count, arrays = len(op.results), list(map(jnp.asarray, operands))
    return differentiate_as(lambda _, found, sides: found, implicitly, linear_map, arrays[:count], arrays[count:])


def _solve(op: Op, apply: Callable[[Any], Any], sides: list[Array]) -> list[Array]:
    """The module's own loop cannot serve, as it has no transpose. Scaling keeps a small `b` from underflowing."""
    size = functools.reduce(jnp.maximum, [jnp.abs(b).max(initial=0) for b in sides])
    scale = jnp.where(size > 0, size, 1)
    sides = [b / scale.astype(b.dtype) for b in sides]
    solver = functools.partial(linalg.gmres, solve_method="incremental") if op["restarts"] else linalg.bicgstab
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        xs, _ = solver(apply, sides, tol=_TOLERANCES.get(size.dtype.itemsize, _LARGEST_RESIDUAL / 2))
    return [x * scale.astype(x.dtype) for x in _if_solution(op, apply(xs), sides, xs)]


def _if_solution(op: Op, images: list[Array], sides: list[Array], xs: list[Array]) -> list[Array]:
    """`xs`, if the images are near the right-hand sides. Otherwise an error, or NaN where none can be raised."""

    def norm(arrays: Any) -> Array:
        return jnp.linalg.norm(jnp.stack([jnp.linalg.norm(x.ravel()).astype(np.float32) for x in arrays]))

    def explain(code: int) -> UnsupportedError:
        return UnsupportedError(
            f"{op.origin} is a linear solver, and has no derivative here: it has not converged, or the solve for its "
            "derivative has not. Pass the producer's pullback as vjp=.",
            ACCEPT_OPS,
        )

    size = norm(sides)
    has_failed = ~(norm(map(lax.sub, images, sides)) <= _LARGEST_RESIDUAL * size) & jnp.isfinite(size) & (size > 0)
    is_solved = raise_unless_zero(has_failed.astype(np.int32), explain, without_host=None) == 0
    return [x * jnp.where(is_solved, 1, np.nan).astype(x.dtype) for x in xs]
