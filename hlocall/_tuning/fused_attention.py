"""Give 16-bit attention to a GPU's fused kernel, where it is plain or causal.

    s = dot(q, k); p = softmax(select(mask, s * scale, -inf)); y = dot(p, v)
    ->  y = hlocall.attention(q, k, v) {the same ops, for any other device and for any other derivative}

The kernel computes `softmax(scale * q @ k) @ v`, with or without the keys that come after each query. So the scores may
only be scaled, and masked by constants. When JAX lowers for such a GPU, each mask is computed and compared with those
two. A causal mask leaves every query its own key, so no row is masked whole. Exact, but for rounding.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from hlocall._derivatives.idioms import expand, sum_of
from hlocall._ir import DTYPES, Block, Builder, Op, Trait, Type, Value, backward_slice, remove_dead_code
from hlocall._ir.outlining import outlined
from hlocall._ir.patterns import matches, node
from hlocall._jax import compat
from hlocall._jax.sharding import MeshAxes
from hlocall._ops import Region, evaluate, rule
from hlocall._ops.contraction import dot_numbers
from hlocall._tuning import cudnn_attention
from hlocall._tuning.attention import SOFTMAXES, Definitions, Weights, rewrite_attention
from hlocall._tuning.device_kernels import with_kernel
from hlocall._tuning.row_blocks import RowSlice, free_axes, operand_axes

Axes = tuple[tuple[int, ...], ...]

_HALVES = DTYPES["bf16"], DTYPES["f16"]
_HIDDEN = -1e30  # A score that is masked with this or less gets no weight.
_TILE, _WIDEST = 128, 128  # What the lengths must be multiples of, and the largest head, on every such GPU.
_MOST_MASK_OPS = 300
_IMPURE = {"stablehlo.rng", "hlocall.lowering", "hlocall.custom_call"}

# A 16-bit softmax as JAX writes it, with its sum in 32 bits.
_WEIGHTS = node("exponential")(node("subtract")("x", expand("shift")))
_NARROW_SOFTMAX = node("divide")(_WEIGHTS, expand(node("convert")(sum_of(node("convert")(_WEIGHTS)))))


class _Scores(NamedTuple):
    """An array on the way from the first product to the second."""

    value: Value
    queries: int  # An axis.
    keys: int
    heads: np.ndarray  # Which head of which sequence is where. It has the array's shape, with 1 for those two axes.


class _Operand(NamedTuple):
    """An operand of a product, and its axes by their roles."""

    value: Value
    summed: Sequence[int]
    shared: Sequence[int]
    free: list[int]

    @classmethod
    def of(cls, product: Op, side: int) -> "_Operand":
        summed, shared = dot_numbers(product["dot_dimension_numbers"])
        return cls(product.operands[side], summed[side], shared[side], free_axes(product)[side])

    def heads(self, queries: int) -> list[int]:
        """The axes that count sequences and heads, in the order of the product's result."""
        return [*self.shared, *(axis for axis in self.free if axis != queries)]


class _Mask(NamedTuple):
    value: Value
    queries: int
    keys: int
    keeps: bool | None  # The value for which a `select` keeps a score, or None for a mask that is added.


@dataclasses.dataclass(frozen=True, eq=False)
class _Probe:
    """A block that computes a mask. For each row, it tells whether that differs from causal, and from keeping all."""

    block: Block

    @functools.cached_property
    def is_causal(self) -> bool | None:
        """False for a mask that keeps every key, and None for any other mask."""
        with compat.eval_context(), jax.debug_nans(False), jax.debug_infs(False):
            differs = jax.jit(lambda result: evaluate(self.block, ())[result].any(), static_argnums=0)
            return True if not differs(0) else None if differs(1) else False


class _Form(NamedTuple):
    axes: Axes  # The transposes that give q, k, v and the result as [*heads, length, size].
    batch: int
    heads: int  # Of the keys. Several heads of the queries may share one.
    scale: float
    probes: tuple[_Probe, ...]


def fuse_attention(entry: Block, mesh: MeshAxes = ()) -> Block:
    return rewrite_attention(entry, functools.partial(_fuse, mesh, {}))


def _fuse(
    mesh: MeshAxes, probes: dict[_Mask, _Probe], builder: Builder, weights: Weights, definitions: Definitions
) -> Op | None:
    second, p = weights.product, weights.value
    queries, keys = p.shape[weights.queries], p.shape[weights.keys]
    if p.type.dtype not in _HALVES or queries % _TILE or keys % _TILE:
        return None
    # The heads are numbered in the order in which the second product has them.
    order = [*_Operand.of(second, weights.side).heads(weights.queries), weights.queries, weights.keys]
    shape = [p.shape[axis] for axis in order[:-2]]
    heads = np.arange(math.prod(shape)).reshape(*shape, 1, 1).transpose(np.argsort(order))
    if not (found := _back_to_product(_Scores(p, weights.queries, weights.keys, heads), builder, definitions)):
        return None
    scores, scale, masks = found
    if (masks and queries != keys) or not (arrays := _arrays(builder.definitions[scores.value], scores, weights)):
        return None
    (q, k, v), axes, heads_of_keys = arrays
    if len({q, k, v}) < 3 or (ops := _slice_from([q, k, v], second, definitions)) is None:
        return None
    probes.update({mask: _probe(mask, definitions) for mask in masks if mask not in probes})
    batch, shared = math.prod(heads_of_keys[:1]), math.prod(heads_of_keys[1:])
    form = _Form(axes, batch, shared, scale, tuple(map(probes.__getitem__, masks)))
    whole = outlined("hlocall.attention", ops, second.results)
    (region,) = whole.regions
    region = region.replace(args=tuple(region.args[whole.operands.index(x)] for x in (q, k, v)))
    return Op(whole.name, (q, k, v), second.results, {"form": form, "mesh": mesh}, (region,), second.origin)


def _arrays(first: Op, scores: _Scores, weights: Weights) -> tuple[list[Value], Axes, list[int]] | None:
    """q, k and v if the kernel takes them, `_Form.axes`, and the sizes of the axes that count the keys' heads."""
    second, (rows, columns) = weights.product, (operand_axes(first, i) or [] for i in (scores.queries, scores.keys))
    side = int(rows[0] is None)
    q, k, v = _Operand.of(first, side), _Operand.of(first, 1 - side), _Operand.of(second, 1 - weights.side)
    queries = rows[side]
    if queries not in q.free or queries is None or k.free != [columns[1 - side]] or len(k.summed) * len(v.free) != 1:
        return None
    values, size = [x.value for x in (q, k, v)], k.value.shape[k.summed[0]]
    is_one_type = {x.type.dtype for x in (*values, *second.results)} == {weights.value.type.dtype}
    is_in_order = (np.diff(scores.heads.ravel()) == 1).all()
    if not (is_one_type and is_in_order) or size % 8 or size > _WIDEST:
        return None
    if v.value.shape[v.free[0]] != size or v.value.type.size != k.value.type.size:
        return None
    rank = len(second.type.shape)
    last = weights.result_axis, rank - 1 if weights.side == 0 else len(v.shared)
    axes = (
        (*q.heads(queries), queries, *q.summed),
        (*k.shared, *k.free, *k.summed),
        (*v.shared, *v.summed, *v.free),
        (*(axis for axis in range(rank) if axis not in last), *last),
    )
    return values, axes, [k.value.shape[axis] for axis in k.shared]


def _back_to_product(
    scores: _Scores, builder: Builder, definitions: Definitions
) -> tuple[_Scores, float, list[_Mask]] | None:
    """Follow the weights back through one softmax, then masks, then scales. Give the first product's result."""
    scale, masks, has_softmax = 1.0, list[_Mask](), False
    while (op := builder.definitions.get(scores.value)) and op.type.kind == "f" and op.type.dtype.itemsize > 1:
        x, queries, keys, heads = scores
        name, constants = op.name.removeprefix("stablehlo."), [y.splat for y in op.operands]
        if name == "dot_general":
            return (scores, scale, masks) if has_softmax and 0 < scale < np.inf else None
        if op.has(Trait.ONLY_CHANGES_AXES):
            x, (queries, *_), (keys, *_) = op.operands[0], *(operand_axes(op, i) or [None] for i in (queries, keys))  # type: ignore[assignment]
            is_sorted = list(dimensions := op.get("broadcast_dimensions", ())) == sorted(dimensions)
            if queries is None or keys is None or x.type.size != op.type.size or not is_sorted:
                return None
            heads = heads.transpose(np.argsort(op["permutation"])) if name == "transpose" else heads
            heads = heads.reshape([1 if i in (queries, keys) else n for i, n in enumerate(x.shape)])
        elif name == "convert" or (op.has(Trait.GUARD) and has_softmax):
            x = op.operands[-1]
        elif not has_softmax:
            spelled = matches(builder, _NARROW_SOFTMAX, x)
            bound: Any = {"x": op.operands[0], **op.attributes} if op.name in SOFTMAXES else next(spelled, None)
            if not bound or tuple(bound["axes"]) != (keys,):
                return None
            x, has_softmax = bound["x"], True
        elif name == "multiply" and constants.count(None) == 1:
            x, scale = op.operands[constants.index(None)], scale * float(constants[1 - constants.index(None)])
        elif name == "divide" and constants[1]:
            x, scale = op.operands[0], scale / float(constants[1])
        elif scale == 1 and (masking := _masking(op, definitions)):
            x, mask, keeps = masking
            masks.append(_Mask(mask, queries, keys, keeps))
        else:
            return None
        scores = _Scores(x, queries, keys, heads)
    return None


def _masking(op: Op, definitions: Definitions) -> tuple[Value, Value, bool | None] | None:
    """The scores, the mask and `_Mask.keeps`, if the op applies a mask that depends on no argument."""
    choices: list[tuple[Value, Value, bool | None]] = []
    if op.name == "stablehlo.add":
        choices = [(x, mask, None) for x, mask in itertools.permutations(op.operands)]
    elif op.name == "stablehlo.select" and op.operands[0].shape:
        sides = zip(itertools.permutations(op.operands[1:]), (True, False), strict=True)
        choices = [(x, op.operands[0], keeps) for (x, fill), keeps in sides if float(fill.splat or 0) <= _HIDDEN]
    return next((choice for choice in choices if _slice_from([], choice[1], definitions) is not None), None)


def _slice_from(inputs: Sequence[Value], last: Op | Value, definitions: Definitions) -> list[Op] | None:
    """The ops up to an op or a value, if they are few, have no effects, and read only these inputs and constants."""
    visits = iter(range(_MOST_MASK_OPS))
    values = last.results if isinstance(last, Op) else [last]
    ops = backward_slice(values, definitions, lambda x: x in inputs or (not x.is_constant and next(visits, -1) < 0))
    block = Block((), tuple(ops), tuple(values))
    return ops if set(block.captures) == set(inputs) and _IMPURE.isdisjoint(op.name for op in block.walk()) else None


def _probe(mask: _Mask, definitions: Definitions) -> _Probe:
    builder, x, queries, keys = Builder(), *mask[:3]
    # Copies along other axes need no look.
    while (op := definitions.get(x)) and op.name == "stablehlo.broadcast_in_dim":
        (rows,), (columns,) = (operand_axes(op, axis) or [None] for axis in (queries, keys))
        if rows is None or columns is None:
            break
        x, queries, keys = op.operands[0], rows, columns
    builder.append(*backward_slice([x], definitions))
    places = (builder.emit("iota", [], Type(x.shape, np.dtype(np.int32)), iota_dimension=i) for i in (keys, queries))
    is_earlier = builder.compare(next(places), "LE", next(places))
    if mask.keeps is None:
        kept, hidden = builder.compare(x, "EQ", 0), builder.compare(builder.convert(x, DTYPES["f32"]), "LE", _HIDDEN)
    else:
        kept, hidden = (x, builder.apply("not", x))[:: 1 if mask.keeps else -1]
    results = []
    for is_right in builder.select(is_earlier, kept, hidden), kept:
        wrong, axes = builder.apply("not", is_right), tuple(i for i in range(len(x.shape)) if i != queries)
        by_row = Value(wrong.type.with_shape([x.shape[queries]]))
        root = Op("hlocall.any", (wrong,), (by_row,), {"axes": axes}, (), builder.origin)
        builder.append(RowSlice(root, 0, x.shape[keys], builder.definitions).in_blocks(builder))
        results.append(by_row)
    return _Probe(remove_dead_code(builder.block((), results)))


@rule("hlocall.attention", attributes="form mesh")
def attention(op: Op, ops: Region, q: Array, k: Array, v: Array) -> Array:
    form: _Form = op["form"]

    def find(context: Any) -> Callable[..., Sequence[Array]] | None:
        kernel = cudnn_attention.find_kernel(context, op["mesh"], form.batch, form.heads, form.scale)
        if kernel is None or any(probe.is_causal is None for probe in form.probes):
            return None

        def fused(*qkv: Array) -> Sequence[Array]:
            turned = (x.transpose(axes) for x, axes in zip(qkv, form.axes, strict=False))
            arrays = (x.reshape(form.batch, -1, *x.shape[-2:]).swapaxes(1, 2) for x in turned)
            y = kernel(any(probe.is_causal for probe in form.probes), *arrays).swapaxes(1, 2)
            return [y.reshape([op.type.shape[axis] for axis in form.axes[3]]).transpose(np.argsort(form.axes[3]))]

        return fused

    return with_kernel(ops.__call__, find, q, k, v)
