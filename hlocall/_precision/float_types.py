"""Change a block's main float type, for `Module.astype`. This changes values by rounding, on purpose.

To 32 or 64 bits, every value of the old type gets the new one. To 16 bits the work stays in float32, and only the
boundary and the products are narrow:

    func(x: f32, w: f32): y = softmax(dot(x, w))
    ->  func(x: bf16, w: bf16): y = convert(softmax(convert(dot(x, w), f32)), bf16)

So no sum overflows, and linear algebra needs no 16-bit kernel. XLA fuses the conversions with the work between them.
"""

import collections
import functools
import math
import warnings
from collections.abc import Container, Mapping, Sequence

import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import Array

from hlocall._derivatives.doubts import tolerance_loops
from hlocall._ir import DTYPES, Block, Builder, Op, Origin, Trait, Type, Value, remove_dead_code
from hlocall._ir.dataflow import Dataflow
from hlocall._ir.rewriter import conversions, each_block, inline, rewrite, rewrite_everywhere, substitute
from hlocall._ops.contraction import dot_numbers
from hlocall._ops.custom_derivatives import with_derivative_of
from hlocall._ops.registry import elementwise
from hlocall._precision.rank_thresholds import with_float32_rank_thresholds

FLOAT_TYPES = [DTYPES[name] for name in ("f16", "bf16", "f32", "f64")]
_F32, _F64 = FLOAT_TYPES[2:]
_COMPLEX = {_F32: DTYPES["complex<f32>"], _F64: DTYPES["complex<f64>"]}
_HUGE = 1e9  # A constant this large is taken for a mask's.
# What these compute depends on their types, so they keep them.
_BOUND_TO_TYPES = {
    *("stablehlo.bitcast_convert", "stablehlo.rng", "stablehlo.rng_bit_generator", "chlo.next_after"),
    *(f"hlocall.{name}" for name in "custom_call keyed_rng lowering opaque_bitcast rescaled truncated".split()),
}
_PRODUCTS = """stablehlo.convolution stablehlo.dot stablehlo.dot_general stablehlo.einsum chlo.ragged_dot
@hlocall.transposed_convolution""".split()
_READING_ANGLES = "stablehlo.complex stablehlo.cosine stablehlo.sine stablehlo.tan chlo.tan".split()
_ONLY_COPY = "stablehlo.dynamic_slice stablehlo.gather stablehlo.torch_index_select hlocall.split @hlocall.take".split()


def main_float_type(entry: Block) -> np.dtype | None:
    """The type of most elements of the parameters, or else of the results, or else of all values."""
    for values in entry.args, entry.results, entry.values():
        counts: collections.Counter[np.dtype] = collections.Counter()
        for x in values:
            if x.is_floating and (dtype := np.dtype(ml_dtypes.finfo(x.type.dtype).dtype)) in FLOAT_TYPES:
                counts[dtype] += max(1, abs(x.type.size))
        if counts:
            return counts.most_common(1)[0][0]
    return None


def boundary_types(old: np.dtype, new: np.dtype) -> dict[np.dtype, np.dtype]:
    """What each type of parameter or result becomes. No complex type is narrower than 32 bits a part."""
    return {old: new} | ({_COMPLEX[old]: _COMPLEX.get(new, _COMPLEX[_F32])} if old in _COMPLEX else {})


def change_float_type(
    entry: Block, old: np.dtype, new: np.dtype, kept_args: Container[int] = (), kept_results: Container[int] = ()
) -> Block:
    """The parameters and the results with these positions keep their types."""
    inside = boundary_types(old, _F64 if new == _F64 else _F32)
    if new == _F64:  # A 16-bit model keeps its sums in float32, whose rounding must go too.
        inside |= boundary_types(_F32, _F64)
    if ml_dtypes.finfo(new).eps > ml_dtypes.finfo(old).eps:
        for loop in tolerance_loops(entry)[:1]:
            warnings.warn(
                f"{loop.origin} ends on a comparison of floats. In {new.name} it may never reach a tolerance that was "
                f"set for {old.name}.",
                stacklevel=1,
            )
    block = _retyped(with_float32_rank_thresholds(entry) if old == _F64 != new else entry, inside)
    outside = boundary_types(old, new)

    def seen(values: Sequence[Value], kept: Container[int]) -> list[np.dtype]:
        return [x.type.dtype if i in kept else outside.get(x.type.dtype, x.type.dtype) for i, x in enumerate(values)]

    args = [Value(Type(x.shape, dtype)) for x, dtype in zip(entry.args, seen(entry.args, kept_args), strict=True)]
    builder = Builder()
    builder.origin = Origin("a parameter or a result", entry.name, None)
    results = inline(builder, block, [builder.convert(x, y.type.dtype) for x, y in zip(args, block.args, strict=True)])
    block = builder.block(args, results, entry.name)
    masked = _masked_values(block, new)
    if new.itemsize == 2:
        block = each_block(functools.partial(_with_narrow_products, new, masked, _precise_products(block)))(block)
    builder.ops = list(block.ops)
    pairs = zip(block.results, seen(entry.results, kept_results), strict=True)
    return builder.block(args, [_rounded(builder, x, dtype, masked) for x, dtype in pairs], entry.name)


def _retyped(entry: Block, types: Mapping[np.dtype, np.dtype]) -> Block:
    kept: set[Value] = set()

    def keep_types(builder: Builder, op: Op) -> list[Op]:
        """Conversions around the op, which do nothing until the values outside them change their types."""
        operands, results = (tuple(Value(x.type, x.data) for x in values) for values in (op.operands, op.results))
        kept.update(operands + results)
        before, after = conversions(op.operands, operands, op.origin), conversions(results, op.results, op.origin)
        return [*before, op.replace(operands=operands, results=results), *after]

    def new_value(x: Value) -> Value:
        dtype = types.get(x.type.dtype, x.type.dtype)
        if dtype == x.type.dtype or x in kept:
            return x
        return Value(Type(x.shape, dtype), None if x.data is None else _constant_in(x.data, dtype))

    return substitute(rewrite_everywhere(entry, keep_types, *_BOUND_TO_TYPES), new_value)


def _constant_in(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A finite constant stays finite. A scalar that is not 0, or is less than 1, stays so, as it may guard a pole."""
    if array.dtype == _F64:
        info = np.finfo(dtype)
        sizes = np.clip(abs(array), info.tiny if array.ndim == 0 else 0, info.max)
        if array.ndim == 0 and sizes < 1:
            sizes = min(sizes, 1 - float(info.epsneg))
        array = np.where(np.isfinite(array) & (array != 0), np.copysign(sizes, array), array)
    return np.asarray(array).astype(dtype)


def _overflows(x: Value, dtype: np.dtype, least: float = 0) -> bool:
    if x.data is None or x.type.kind != "f":
        return False
    sizes = abs(x.data.astype(np.float32 if x.type.dtype.itemsize < 4 else x.type.dtype))
    return bool((np.isfinite(sizes) & (sizes > float(ml_dtypes.finfo(dtype).max)) & (sizes >= least)).any())


def _masked_values(entry: Block, dtype: np.dtype) -> set[Value]:
    """The values that may hold a mask's constant which `dtype` cannot."""
    if dtype.itemsize > 2:
        return set()
    names = [f"stablehlo.{name}" for name in "add convert maximum minimum multiply negate select subtract".split()]

    def passes(op: Op, *edge: Value) -> bool:
        traits = Trait.GUARD, Trait.MOVES_ELEMENTS, Trait.CONTROL_FLOW
        return op.name in (*names, "hlocall.log_softmax") or any(map(op.has, traits))

    masking = [op for op in entry.walk() if passes(op) and any(_overflows(x, dtype, _HUGE) for x in op.operands)]
    starts = [x for op in masking for x in op.results]
    return Dataflow(entry).forward(starts, passes) | {x for x in entry.results if _overflows(x, dtype, _HUGE)}


def _rounded(builder: Builder, x: Value, dtype: np.dtype, masked: set[Value]) -> Value:
    widening = builder.made_by(x, "stablehlo.convert")
    if widening and widening.operands[0].type.dtype == dtype and x.type.dtype == _F32:
        return widening.operands[0]
    if x in masked and x.type.dtype != dtype:
        return builder.emit("hlocall.saturate", [x], Type(x.shape, dtype))
    if x.data is not None:
        return Value(Type(x.shape, dtype), x.data.astype(dtype))
    return builder.convert(x, dtype)


@elementwise("hlocall.saturate", traits=Trait.FINITE_SLOPE)
def saturate(op: Op, x: Array) -> Array:
    """A conversion that leaves a finite number finite."""
    limit = float(jnp.finfo(op.type.dtype).max)
    return with_derivative_of(jnp.where(jnp.isinf(x), x, jnp.clip(x, -limit, limit)), x).astype(op.type.dtype)


def _with_narrow_products(dtype: np.dtype, masked: set[Value], precise: set[Op], block: Block) -> Block:
    """Narrow values are also moved as they are, so that no weight is copied in float32 on its way to a product."""
    narrow: dict[Value, Value] = {}  # For a float32 value, the same numbers in `dtype`.

    def replace(builder: Builder, op: Op) -> list[Op] | None:
        floats = [x for x in op.operands if x.is_floating]
        if op.name == "stablehlo.convert" and (op.operands[0].type.dtype, op.type.dtype) == (dtype, _F32):
            narrow[op.results[0]] = op.operands[0]
        if not floats or any(x.type.dtype != _F32 for x in (*floats, *op.results)):
            return None
        only_copies = (op.has(Trait.MOVES_ELEMENTS) or op.name in _ONLY_COPY) and all(x in narrow for x in floats)
        is_product = op.name in _PRODUCTS and op not in precise and not _is_plain_sum(op)
        if not only_copies and (not is_product or any(x in masked or _overflows(x, dtype) for x in floats)):
            return None
        operands = tuple(
            narrow.get(x) or _rounded(builder, x, dtype, masked) if x.is_floating else x for x in op.operands
        )
        narrow.update({x: Value(Type(x.shape, dtype)) for x in op.results})
        attributes = {key: x for key, x in op.attributes.items() if key not in ("algorithm", "precision_config")}
        inner = op.replace(operands=operands, results=tuple(narrow[x] for x in op.results), attributes=attributes)
        return [inner, *conversions(inner.results, op.results, op.origin)]

    return remove_dead_code(rewrite(block, replace))


def _precise_products(entry: Block) -> set[Op]:
    """The products that stay in float32, because 16 bits would save nothing or lose what the producer asked for.

    An outer product sums nothing, so it is no faster in 16 bits. The highest precision is a request if some product
    goes without it. If all have it, it was the producer's default, and is kept only for an angle: the error of a sine
    grows with the size of its argument.
    """
    products = [op for op in entry.walk() if op.name in _PRODUCTS]
    highest = {op for op in products if "HIGHEST" in (op.get("precision_config") or ())}
    if highest and len(highest) == len(products):
        periodic = (x for op in entry.walk() if op.name in _READING_ANGLES for x in op.operands)
        angles = Dataflow(entry).backward(periodic, lambda op, x, y: x.is_floating and op.name not in _PRODUCTS)
        highest = {op for op in highest if op.results[0] in angles}
    return highest | set(filter(_is_outer_product, products))


def _is_outer_product(op: Op) -> bool:
    if op.name != "stablehlo.dot_general":
        return False
    return all(op.operands[0].shape[axis] == 1 for axis in dot_numbers(op["dot_dimension_numbers"])[0][0])


def _is_plain_sum(op: Op) -> bool:
    """Whether it is a product of two vectors, as a squared norm may be."""
    if op.name != "stablehlo.dot_general":
        return op.type.size == 1
    batch = dot_numbers(op["dot_dimension_numbers"])[1][0]
    return op.type.size == math.prod(op.operands[0].shape[axis] for axis in batch)
