"""Replace quantized types by plain ones, as the specification defines each op on them.

    z: q = add(x: q, y: q)
    ->  z = hlocall.quantize(add(hlocall.dequantize(x), hlocall.dequantize(y)))

An integer carries no tangent, so between ops a quantized value is held as *codes*: its stored integers, in a float
type that holds each of them exactly. The entry's parameters and results are the integers themselves.
"""

import functools
from collections.abc import Sequence

import numpy as np

from hlocall._errors import ReadError, UnsupportedError
from hlocall._ir import DTYPES, Block, Op, Origin, Trait, Type, Value
from hlocall._ir.rewriter import conversions
from hlocall._ir.types import Quantization
from hlocall._ops import rule_for
from hlocall._ops.annotations import identity


def _stablehlo(names: str) -> set[str]:
    return {f"stablehlo.{name}" for name in names.split()}


_RESHAPING = _stablehlo("broadcast broadcast_in_dim dynamic_broadcast_in_dim dynamic_reshape reshape transpose")
_PICKING = _stablehlo(
    """all_gather all_to_all collective_broadcast collective_permute dynamic_gather dynamic_pad dynamic_slice
    dynamic_update_slice gather real_dynamic_slice set_dimension_size torch_index_select"""
)
_GIVING_ZEROS = _stablehlo("collective_broadcast collective_permute collective_reduce")
_ORDERING = _stablehlo("clamp compare maximum minimum select")
_PRODUCTS = _stablehlo("convolution dot dot_general dynamic_conv")
_REINTERPRETING = {"stablehlo.bitcast_convert", "quant.scast"}


def without_quantized_types(entry: Block) -> Block:
    if not any(value.type.quantization for value in entry.values()):
        return entry
    lowering, origin = _Lowering(entry), Origin("a quantized parameter or result", entry.name, None)
    body, args = lowering.block(entry), [Value(_stored(x.type)) if x.type.quantization else x for x in entry.args]
    ops = [*conversions(args, body.args, origin), *body.ops]
    results = [
        _then(ops, "stablehlo.convert", codes, _stored(x.type), origin) if x.type.quantization else codes
        for x, codes in zip(entry.results, body.results, strict=True)
    ]
    return Block(tuple(args), tuple(ops), tuple(results), entry.name)


def _stored(type: Type) -> Type:
    return type._replace(quantization=None)


def _then(ops: list[Op], name: str, x: Value, type: Type, origin: Origin, **attributes: Quantization) -> Value:
    ops.append(Op.unary(name, x, result := Value(type), origin, **attributes))
    return result


def _sees_integers(op: Op) -> bool:
    """Whether it reads or writes the storage, as code from outside the module does."""
    is_foreign = op.name.startswith(("@", "hlocall.")) or rule_for(op.name) is None
    return op.name in _REINTERPRETING or (is_foreign and not _hands_on(op))


def _hands_on(op: Op) -> bool:
    """Whether each result is an operand, or a result of a region, as it is."""
    rule = rule_for(op.name)
    is_identity = rule is not None and rule.function is identity
    return is_identity or op.has(Trait.CONTROL_FLOW) or op.name == "stablehlo.optimization_barrier"


def _works_on_codes(op: Op) -> bool:
    """Whether it only moves or orders elements that all have the same meaning."""
    quantizations = [q for x in op.operands + op.results if (q := x.type.quantization)]
    if any(x.is_floating for x in op.operands + op.results):
        return False
    if op.name in _RESHAPING and len({q._replace(axis=None) for q in quantizations}) == 1:
        return True
    meanings = {
        (q.expressed, q.low, q.high, *pair) for q in quantizations for pair in zip(q.scales, q.zero_points, strict=True)
    }
    # Only if the expressed type tells all codes apart do they have the order of their values.
    is_ordered = all(q.expressed.itemsize >= 4 and q.high - q.low < 1 << 16 for q in quantizations)
    moves = op.has(Trait.MOVES_ELEMENTS) or op.name in _RESHAPING | _PICKING
    return len(meanings) == 1 and (moves or (op.name in _ORDERING and is_ordered))


def _inner_types(op: Op) -> tuple[Sequence[Type], Sequence[Type]]:
    """The types in which an op with regions takes its operands and gives its results. A reduction may widen them."""
    operands, results = [x.type for x in op.operands], [x.type for x in op.results]
    if not op.regions:
        return operands, results
    body, count = op.regions[-1], len(op.results)
    args, outputs = [x.type for x in body.args], [x.type for x in body.results]
    if op.name in _stablehlo("reduce reduce_window while map") or op.name == "func.call":
        return args, outputs
    if op.name == "stablehlo.scatter":
        return [*args[:count], operands[count], *args[count:]], outputs
    if op.name == "stablehlo.select_and_scatter":
        return [op.regions[0].args[0].type, *args], outputs
    if op.name in _stablehlo("all_reduce collective_reduce reduce_scatter"):
        return [*args[:1] * count, *operands[count:]], outputs * count
    return operands, outputs if op.name in _stablehlo("case if") else results


def _code_dtype(entry: Block) -> np.dtype:
    """float32, unless an integer may come up that it would round. What `quantize` makes of a float32 is one."""
    given = {*entry.args, *(x for op in entry.walk() if _sees_integers(op) for x in op.results)}

    def fits(numbers: object) -> bool:
        exact = np.asarray(numbers).astype(np.float64)
        return bool((exact.astype(np.float32) == exact).all())

    def needs_more(x: Value) -> bool:
        if (q := x.type.quantization) is None or q.expressed.itemsize == 8:
            return q is not None
        is_long = max(-q.low, q.high) > 1 << 24
        return not fits(q.zero_points) or (is_long and (x in given or (x.is_constant and not fits(x.data))))

    return DTYPES["f64" if any(map(needs_more, set(entry.values()))) else "f32"]


class _Lowering:
    def __init__(self, entry: Block) -> None:
        self.dtype = _code_dtype(entry)
        self.block = functools.cache(self._block)
        self.plain = functools.cache(self._plain)

    def codes_type(self, type: Type) -> Type:
        return Type(type.shape, self.dtype, type.bounds)

    def _plain(self, x: Value) -> Value:
        """What stands for a value: its codes, or the integers of a constant, which take less memory."""
        if x.type.quantization is None:
            return x
        if x.data is None:
            return Value(self.codes_type(x.type))
        # The literal of an unsigned type is signless, so a large one was read as signed.
        return Value(_stored(x.type), x.data.astype(x.type.dtype, copy=False), x.name)

    def read(self, ops: list[Op], x: Value, origin: Origin) -> Value:
        if x.type.quantization and x.is_constant:
            return _then(ops, "stablehlo.convert", self.plain(x), self.codes_type(x.type), origin)
        return self.plain(x)

    def _block(self, block: Block) -> Block:
        ops: list[Op] = []
        for op in block.ops:
            self.op(ops, op)
        results = [self.read(ops, x, Origin("a quantized constant", block.name, None)) for x in block.results]
        return Block(tuple(map(self.plain, block.args)), tuple(ops), tuple(results), block.name)

    def op(self, ops: list[Op], op: Op) -> None:
        regions, origin = tuple(map(self.block, op.regions)), op.origin
        if not any(x.type.quantization for x in op.operands + op.results):
            ops.append(op.replace(regions=regions))
            return
        taken, given = self.working_types(op)
        operands = [
            self.changed(ops, self.read(ops, x, origin), x.type, type, origin)
            for x, type in zip(op.operands, taken, strict=True)
        ]
        inner = [Value(self.held(x.type, type)) for x, type in zip(op.results, given, strict=True)]
        attributes = op.attributes
        if op.name in _PRODUCTS and all(x.type.quantization for x in op.operands[:2]) and "algorithm" not in attributes:
            attributes = {**attributes, "precision_config": ("HIGHEST", "HIGHEST")}  # As integers multiply exactly.
        if op.name in _GIVING_ZEROS and (q := given[0].quantization):  # All of its codes have one meaning.
            attributes = {**attributes, "zero_point": q.zero_points[0]}
        ops.append(Op(op.name, tuple(operands), tuple(inner), attributes, regions, origin))
        for x, value, type in zip(op.results, inner, given, strict=True):
            final = self.changed(ops, value, type, x.type, origin)
            ops.append(Op.unary("hlocall.identity", final, self.plain(x), origin))

    def working_types(self, op: Op) -> tuple[Sequence[Type], Sequence[Type]]:
        """The types in which the op takes its operands and gives its results. Only their elements count."""
        operands, results = [x.type for x in op.operands], [x.type for x in op.results]
        if op.name.endswith("hlo.convert"):
            raise UnsupportedError(
                f"{op.origin} of a quantized type may mean its values or its stored integers. "
                "Write uniform_quantize, uniform_dequantize or bitcast_convert."
            )
        is_all_quantized = all(type.quantization for type in operands + results)
        if op.name in _REINTERPRETING and is_all_quantized and operands[0].dtype == results[0].dtype:
            return operands, results
        if _sees_integers(op):
            return list(map(_stored, operands)), list(map(_stored, results))
        if op.regions or _hands_on(op):
            if len({tuple(x.type.quantization for x in r.results) for r in op.regions if not r.args}) > 1:
                raise ReadError(f"The branches of {op.origin} give differently quantized results.")
            return _inner_types(op)
        if _works_on_codes(op):
            return operands, results
        return list(map(_expressed, operands)), list(map(_expressed, results))

    def held(self, like: Type, element: Type) -> Type:
        return Type(like.shape, self.dtype if element.quantization else element.dtype, like.bounds)

    def changed(self, ops: list[Op], x: Value, old: Type, new: Type, origin: Origin) -> Value:
        """`x`, which holds elements of one type, as elements of another. An integer is taken as a code."""
        if old.quantization == new.quantization:
            return x
        if any(type.kind in "iu" and not type.quantization for type in (old, new)):
            return _then(ops, "stablehlo.convert", x, self.held(x.type, new), origin)
        if q := old.quantization:
            x = _then(ops, "hlocall.dequantize", x, self.held(x.type, _expressed(old)), origin, quantization=q)
        if q := new.quantization:
            x = _then(ops, "hlocall.quantize", x, self.held(x.type, new), origin, quantization=q)
        return x


def _expressed(type: Type) -> Type:
    return Type(type.shape, type.quantization.expressed, type.bounds) if type.quantization else type
