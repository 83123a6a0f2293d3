"""Raise a threshold on singular values or eigenvalues that float32's rounding would pass, for `Module.astype`.

    is_kept = compare(s, multiply(largest(s), 6.7e-15), GT)
    ->  is_kept = compare(s, multiply(largest(s), 3.6e-6), GT)

A pseudoinverse, a least-squares fit and a rank take a value for zero if it is within rounding of the largest. With
float64's threshold, float32's rounding would count as a singular value, and be inverted.
"""

import numpy as np

from hlocall._ir import Block, Builder, Op, Trait, Value, rewrite_everywhere
from hlocall._ir.dataflow import Dataflow
from hlocall._linalg.matrices import ROUTINE

_OLD_EPS, _NEW_EPS = float(np.finfo(np.float64).eps), float(np.finfo(np.float32).eps)
_SPECTRA = {ROUTINE + "gesvd": "s", ROUTINE + "syevd": "w"}
_SELECTING = "abs convert dynamic_slice gather maximum negate reduce select sort".split()
_JAXS_MARGIN = 10  # `jnp.linalg.pinv` allows for this many roundings for each row or column.


def with_float32_rank_thresholds(entry: Block) -> Block:
    """A threshold of a few float64 roundings becomes as many of float32's, and any other that is too small the most."""
    spectra = {
        x: max(op.operands[0].shape[-2:])
        for op in entry.walk()
        if op.name in _SPECTRA
        for name, x in zip(op["gives"], op.results, strict=True)
        if name == _SPECTRA[op.name] and x.type.dtype == np.float64
    }
    if not spectra:
        return entry
    dataflow, sizes = Dataflow(entry), dict[Value, int]()
    for spectrum, size in spectra.items():
        scaled = dataflow.forward([spectrum], lambda op, x, y: y not in sizes and _scales(op, y))
        sizes.update(dict.fromkeys(scaled, size))
    tests = [op for op in entry.walk() if op.name == "stablehlo.compare" and all(x in sizes for x in op.operands)]
    compared = dataflow.backward([x for op in tests for x in op.operands], lambda op, x, y: x in sizes)

    def raised(builder: Builder, op: Op) -> Op | None:
        def factor(x: Value) -> Value:
            if x.splat is None or not 0 < x.splat < _NEW_EPS:
                return x
            return Value.full(x.type, min(x.splat / _OLD_EPS, _JAXS_MARGIN * sizes[op.results[0]]) * _NEW_EPS)

        is_threshold = op.results[0] in compared and op.results[0] in sizes
        return op.replace(operands=tuple(map(factor, op.operands))) if is_threshold else None

    return rewrite_everywhere(entry, raised, "stablehlo.multiply")


def _scales(op: Op, result: Value) -> bool:
    """Whether the result is only picked from the operands, or is one of them times a number."""
    if op.name == "stablehlo.multiply":
        return any(x.splat is not None for x in op.operands)
    selects = op.name.removeprefix("stablehlo.") in _SELECTING or op.name == "hlocall.split"
    moves = op.has(Trait.MOVES_ELEMENTS) or op.has(Trait.GUARD) or op.has(Trait.CONTROL_FLOW)
    return result.is_floating and (selects or moves)
