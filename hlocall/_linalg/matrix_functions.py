"""Recover the matrix functions that JAX lowers to several kernels: `solve`, `det`, `qr` and `pinv`.

    lu = hlocall.linalg.getrf(a); x = triangular_solve(lu, triangular_solve(lu, b))
    ->  lu, order = hlocall.linalg.getrf(a); x = hlocall.linalg.lu_solve(a, lu, order, b)

Taken whole, their derivatives are cheaper, and are finite at matrices where those of the kernels are not.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator

import numpy as np

from hlocall._ir import Block, Builder, Op, Type, Value, backward_slice, each_block, remove_dead_code, rewrite, subgraph
from hlocall._ir.dataflow import Dataflow
from hlocall._ir.patterns import Bindings, Node, Pattern, matches, node
from hlocall._linalg.matrices import ROUTINE
from hlocall._linalg.spectral import gives_svd
from hlocall._ops.contraction import dot_numbers
from hlocall._ops.monoids import sole_op
from hlocall._shapes.inference import constant_value


def _leading(op: Op, matrix_axes: int = 2) -> tuple[int, ...]:
    return tuple(range(len(op.type.shape) - matrix_axes))


def _is_matmul(op: Op) -> bool:
    batch = _leading(op)
    return dot_numbers(op["dot_dimension_numbers"]) == (((len(batch) + 1,), (len(batch),)), (batch, batch))


def _reduced(combiner: str) -> Callable[..., Node]:
    """Over the last axis."""
    return node(
        "reduce",
        lambda op: sole_op(op.regions[0]) == f"stablehlo.{combiner}" and op["dimensions"] == (len(op.type.shape),),
    )


def _converted(x: Pattern) -> Pattern:
    """Between real and complex, if need be."""
    return [x, node("convert")(x), node("real")(x)]


select, multiply, divide, exp, log, gather = map(node, "select multiply divide exponential log gather".split())
_transposed = node("transpose", lambda op: op["permutation"] == (*_leading(op), *_leading(op, 0)[:-3:-1]))
_by_rows = node("broadcast_in_dim", lambda op: op["broadcast_dimensions"] == _leading(op, 1))
_cut = node("slice", lambda op: not any(op["start_indices"]) and set(op["strides"]) == {1})
_pad_end = node("pad", lambda op: not any((*op["edge_padding_low"], *op["interior_padding"])))

_tests = [node("compare", comparison_direction=direction)("info", 0) for direction in ("EQ", "GE")]
_INFO_TEST = [*_tests, node("broadcast_in_dim")(_tests)]
_Q = node(ROUTINE + "orgqr")([_cut("packed"), _pad_end("packed", 0), "packed"], "tau")
_solve = functools.partial(node, "triangular_solve", left_side=True, transpose_a="NO_TRANSPOSE")
_SOLUTION = _solve(lower=False, unit_diagonal=False)("lu", _solve(lower=True, unit_diagonal=True)("lu", "b"))
# `det` is sign * exp(logarithm), from `slogdet`. It is known by the one test for a zero pivot that guards both.
_diagonal = {"diagonal": gather("lu", "indices")}
_singular = {"singular": _reduced("or")(node("compare", comparison_direction="EQ")(_diagonal, 0), 0)}
_sizes = node("abs")("diagonal")
_logarithm = select("singular", -np.inf, _reduced("add")(_converted(log(_sizes)), 0))
_phase = _reduced("multiply")(divide("diagonal", _converted(_sizes)), 1)
_DETERMINANT = multiply(
    select(_singular, 0, {"signed": [multiply(_phase, "sign"), "sign"]}), _converted(exp(_converted(_logarithm)))
)
_kept = select({"is_kept": node("compare", comparison_direction="GT")("s", "cutoff")}, "s", np.inf)
_scaled_u = divide(_transposed("u"), _by_rows(_converted(_kept)))
_PSEUDOINVERSE = node("dot_general", _is_matmul)(_transposed("vt"), _scaled_u)
# With `hermitian=True` the factors are sorted from an eigenproblem's, in ways that differ between releases of JAX.
_SORTED_PSEUDOINVERSE = node("dot_general", _is_matmul)("left", divide("right", _by_rows(_converted(_kept))))
_MOST_SORTING_OPS = 100


@each_block
def recover_matrix_functions(block: Block) -> Block:
    if not any(op.name.startswith(ROUTINE) for op in block.ops):
        return block
    fusion = _Fusion(block)
    return remove_dead_code(rewrite(rewrite(block, fusion.replacements), fusion.extended))


def _routine(op: Op, name: str, gives: str, *operands: Value) -> Op:
    return op.replace(name=ROUTINE + name, operands=operands, attributes={"gives": (gives,)})


class _Fusion:
    def __init__(self, block: Block) -> None:
        self.builder = Builder()
        self.definitions = block.definitions
        self.has_eigenproblem = any(op.name == ROUTINE + "syevd" for op in block.ops)
        self.extras: dict[Op, dict[str, Value]] = collections.defaultdict(dict)  # More results for a routine to give.

    def extended(self, builder: Builder, op: Op) -> Op:
        if not (extras := self.extras.get(op)):
            return op
        return op.replace(results=(*op.results, *extras.values())).with_attributes(gives=(*op["gives"], *extras))

    def replacements(self, builder: Builder, op: Op) -> list[Op]:
        self.builder = builder
        if (found := self.match(op, _Q, "geqrf", "packed tau")) and self.takes_q(op, *found):
            return []
        if found := self.match(op, _SOLUTION, "getrf", "lu"):
            getrf, bound = found
            order = self.extras[getrf].setdefault("order", Value(Type(bound["lu"].shape[:-1], np.dtype(np.int32))))
            return [_routine(op, "lu_solve", "x", getrf.operands[0], bound["lu"], order, bound["b"])]
        # The next two keep the module's value, and give it a derivative.
        value = op.replace(results=tuple(Value(x.type) for x in op.results))
        if (found := self.match(op, _DETERMINANT, "getrf", "lu")) and self.is_determinant(*found):
            return [value, _routine(op, "det", "det", *found[0].operands, *value.results)]
        if found := self.match(op, _PSEUDOINVERSE, "gesvd", "u s vt"):
            gesvd, bound = found
            return [value, _routine(op, "pinv", "p", *gesvd.operands, *value.results, bound["s"], bound["is_kept"])]
        if found := self.hermitian_pseudoinverse(op):
            syevd, bound = found
            pinv = _routine(op, "pinv", "p", *syevd.operands, *value.results, bound["s"], bound["is_kept"])
            return [value, pinv.with_attributes(lower=syevd["lower"])]
        return [op]

    def hermitian_pseudoinverse(self, op: Op) -> tuple[Op, Bindings] | None:
        """A match whose factors are only moved, sorted and signed from the results of one eigenproblem."""
        is_candidate = self.has_eigenproblem and op.name == _SORTED_PSEUDOINVERSE.name
        for bound in matches(self.builder, _SORTED_PSEUDOINVERSE, op.results[0]) if is_candidate else ():
            factors, visits = (bound["left"], bound["s"], bound["right"]), itertools.count()

            def is_given(x: Value, visits: Iterator[int] = visits) -> bool:
                return bool(self.source(x, "v") or self.source(x, "w")) or next(visits) > _MOST_SORTING_OPS

            sorting = Block((), tuple(backward_slice(factors, self.definitions, is_given)), factors)
            given = {name: x for x in sorting.captures for name in "vw" if self.source(x, name)}
            if len(given) == len(sorting.captures) == 2:
                syevd, other = (self.source(x, name) for name, x in given.items())
                is_one = syevd is not None and syevd is other and syevd.name == ROUTINE + "syevd"
                if syevd and is_one and gives_svd(sorting.replace(args=(given["v"], given["w"]))):
                    return syevd, bound
        return None

    def match(self, op: Op, pattern: Node, routine: str, names: str) -> tuple[Op, Bindings] | None:
        """A match in which these names are the results, so named, of one op of the routine."""
        for bound in matches(self.builder, pattern, op.results[0]) if op.name == pattern.name else ():
            first, *others = (self.source(bound[name], name) for name in names.split())
            if first and first.name == ROUTINE + routine and all(other is first for other in others):
                return first, bound
        return None

    def source(self, value: Value, name: str) -> Op | None:
        """The op that gives `value` by this name, seen through JAX's test of `info`."""
        op = self.definitions.get(value)
        if op and op.name == "stablehlo.select" and self.is_check(*op.operands):
            op = self.definitions.get(value := op.operands[1])
        return op if op and (name, value) in zip(op.get("gives", ()), op.results, strict=False) else None

    def is_check(self, pred: Value, result: Value, otherwise: Value) -> bool:
        """Whether a select gives a kernel's result, or NaN if its `info` is not as it should be."""
        if pred.splat is not None:
            return bool(pred.splat)
        if otherwise.splat is None or not np.isnan(otherwise.splat) or result not in self.definitions:
            return False
        tests = matches(self.builder, _INFO_TEST, pred)
        return any(self.source(bound["info"], "info") is self.definitions[result] for bound in tests)

    def takes_q(self, orgqr: Op, geqrf: Op, bound: Bindings) -> bool:
        """Have `geqrf` give Q itself, unless it does already or rows were added or cut on the way."""
        if orgqr.type.shape[:-1] != bound["packed"].shape[:-1] or "q" in self.extras[geqrf]:
            return False
        self.extras[geqrf]["q"] = orgqr.results[0]
        return True

    def is_determinant(self, getrf: Op, bound: Bindings) -> bool:
        """Whether it is made of LU's diagonal, and of a sign that counts the row swaps and is constant by pieces.

        It is then the determinant times a number that has no slope, which the rule finds.
        """
        lu, gathering = bound["lu"], self.definitions[bound["diagonal"]]
        places = np.arange(lu.type.size, dtype=np.float64).reshape(lu.shape)
        builder, result = Builder(self.builder), Value(Type(gathering.type.shape, places.dtype))
        builder.append(gathering.replace(operands=(Value.of(places), bound["indices"]), results=(result,)))
        gathered = constant_value(builder, result)
        if lu.shape[-1] != lu.shape[-2] or gathered is None or not np.array_equal(gathered, places.diagonal(0, -2, -1)):
            return False
        sign = subgraph(getrf.results, [bound["sign"]], self.definitions).replace(args=())
        sloped = Dataflow(sign).backward(sign.results, lambda op, x, y: x.is_floating and y.is_floating)
        swaps = any(self.source(x, name) is getrf for x in sign.captures for name in ("pivots", "swaps"))
        has_phase = lu.type.kind == "f" or bound["signed"] is not bound["sign"]
        return swaps and has_phase and sloped.isdisjoint(sign.captures)
