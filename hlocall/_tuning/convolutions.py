"""Give a primitive of our own to each convolution for which a CPU has a faster way than XLA's, or in a loop.

    y = convolution(x, w) in [b, 0, 1, f]
    ->  y = hlocall.convolution(x, transpose(w))

The primitive's derivatives and batches are the same primitive, so the way is chosen last, when the platform and the
final shapes are known. Anywhere but on a CPU it is a plain convolution again. Exact, but for the order of the sums.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.ad_checkpoint import Saveable
from jax.extend.core import JaxprEqn, Var
from jax.interpreters import ad, mlir
from jax.interpreters import partial_eval as pe

from hlocall._ir import DTYPES, Block, Builder, Op, Trait, Value, remove_dead_code, rewrite_everywhere
from hlocall._jax.small_primitives import batch_size, new_primitive
from hlocall._jax.utils import unmarked
from hlocall._ops import rule
from hlocall._ops.contraction import conv_numbers, precision_of
from hlocall._tuning.convolution_kernels import Convolution, best_on_cpu, by_groups, in_library_layout, plain

_FLOATS = {DTYPES[name] for name in ("bf16", "f16", "f32", "f64")}


def choose_convolutions(entry: Block, is_column_major: bool) -> Block:
    """It comes after `put_channels_last`. `is_column_major` tells that the entry's arguments are transposes."""
    outermost = set(entry.ops)

    def axes_in_memory(builder: Builder, w: Value) -> list[int]:
        """For each axis of a kernel, its place in the array that the kernel is made from."""
        op, axes = builder.definitions.get(w), list(range(len(w.shape)))
        if op and op.name in ("stablehlo.transpose", "stablehlo.reverse", "stablehlo.convert"):
            inner = axes_in_memory(builder, op.operands[0])
            return [inner[axis] for axis in op.get("permutation", axes)]
        return axes[::-1] if is_column_major and w in entry.args else axes

    def choose(builder: Builder, op: Op) -> Op | list[Op] | None:
        (x, w), axes = op.operands, conv_numbers(op["dimension_numbers"]).rhs_spec
        is_float = x.type.dtype == w.type.dtype == op.type.dtype and op.type.dtype in _FLOATS
        is_empty = 0 in (*x.shape, *w.shape, *op.type.shape)
        if not is_float or is_empty or len(axes) < 3:
            return None
        if op["batch_group_count"] != 1:
            return _as_kernel_gradient(builder, op)
        ones = (1,) * len(axes[2:])
        c = Convolution(
            wanted="y",
            x=x.shape,
            w=tuple(w.shape[axis] for axis in axes),
            y=op.type.shape,
            strides=op.get("window_strides") or ones,
            padding=op.get("padding") or ((0, 0),) * len(ones),
            x_dilations=op.get("lhs_dilation") or ones,
            dilations=op.get("rhs_dilation") or ones,
            has_taps_last=[axes_in_memory(builder, w)[axis] for axis in axes[:2]] == [0, 1],
        )
        if op in outermost and all(best_on_cpu(c._replace(wanted=name)) is plain for name in "xwy"):
            return None
        w = builder.transpose(w, axes)
        if flipped := tuple(axis for axis, flag in enumerate(op.get("window_reversal", ()), 2) if flag):
            w = builder.emit("reverse", [w], w.type, dimensions=flipped)
        attributes = {"convolution": c, "precision_config": op.get("precision_config", ())}
        return op.replace(name="hlocall.convolution", operands=(x, w), attributes=attributes)

    return remove_dead_code(rewrite_everywhere(entry, choose, "stablehlo.convolution"))


def _as_kernel_gradient(builder: Builder, op: Op) -> list[Op] | None:
    """Groups in the batch are how a pullback spells the gradient of a grouped convolution's kernel."""
    if any(op.get("window_reversal", ())):
        return None
    lhs, rhs, (inputs, outputs, *taps) = conv_numbers(op["dimension_numbers"])
    x, y = (builder.transpose(a, (n, *places, f)) for a, (f, n, *places) in zip(op.operands, (lhs, rhs), strict=True))
    order, ones = (outputs, inputs, *taps), (1,) * len(taps)
    gaps, x_gaps, strides = (op.get(name) or ones for name in ("window_strides", "lhs_dilation", "rhs_dilation"))
    w = Value(op.type.with_shape([op.type.shape[axis] for axis in order]))
    # The padding ends where the last tap of the last window does.
    spans, size = np.subtract(w.shape[2:], 1) * gaps + np.subtract(y.shape[1:-1], 1) * strides, np.array(x.shape[1:-1])
    lows = [low for low, _ in op.get("padding") or [(0, 0)] * len(taps)]
    padding = tuple(zip(lows, (spans - (size - 1) * x_gaps - lows).tolist(), strict=True))
    c = Convolution("w", x.shape, w.shape, y.shape, strides, padding, x_gaps, gaps, has_taps_last=True)
    attributes = {"convolution": c, "precision_config": op.get("precision_config", ())}
    back = Op.unary("stablehlo.transpose", w, op.results[0], op.origin, permutation=tuple(np.argsort(order).tolist()))
    return [Op("hlocall.convolution", (x, y), (w,), attributes, (), op.origin), back]


@rule("hlocall.convolution", attributes="convolution precision_config", traits=Trait.BILINEAR)
def convolution(op: Op, x: Array, w: Array) -> Array:
    precision = precision_of(op) or jax.config.jax_default_matmul_precision or lax.Precision.DEFAULT
    return convolution_p.bind(x, w, c=op["convolution"]._replace(precision=precision))


def _abstract(a: Any, b: Any, *, c: Convolution) -> Any:
    return jax.core.ShapedArray(getattr(c, c.wanted), a.dtype)


def _on_cpu(a: Array, b: Array, *, c: Convolution) -> Array:
    """Like XLA's own, it adds up 16-bit floats in 32 bits, and has no use for a precision."""
    wide = a.dtype if a.dtype.itemsize > 2 else np.float32
    way: Any = functools.partial(best_on_cpu(c), c._replace(precision=lax.Precision.DEFAULT))
    if best_on_cpu(c) in (plain, by_groups):
        way = functools.partial(in_library_layout, way)
    return way(a.astype(wide), b.astype(wide)).astype(a.dtype)


def _transpose(cotangent: Any, *operands: Any, c: Convolution) -> list[Any]:
    linear = list(map(ad.is_undefined_primal, operands))
    if isinstance(cotangent, ad.Zero):
        return [None, None]
    arrays = {**dict(zip(c.given, operands, strict=True)), c.wanted: cotangent}
    c = c._replace(wanted=c.given[linear.index(True)])
    result = convolution_p.bind(*map(arrays.get, c.given), c=c)
    return [result if is_linear else None for is_linear in linear]


def _batch(operands: Sequence[Array], axes: Sequence[int | None], *, c: Convolution) -> tuple[Array, int]:
    """With one kernel for all, a batch is more images. Otherwise it is more groups."""
    size, shape = batch_size(operands, axes), getattr(c, c.wanted)
    if not size:
        return jnp.zeros((0, *shape), operands[0].dtype), 0
    is_shared = dict(zip(c.given, axes, strict=True)).get("w", 0) is None
    grown = {"x": 0, "y": 0} if is_shared else c.grouped_axes
    c, merged = c.resized(grown, lambda n: n * size), []
    for name, a, axis in zip(c.given, operands, axes, strict=True):
        if name in grown:
            a = jnp.moveaxis(lax.broadcast(a, [size]) if axis is None else a, axis or 0, grown[name])
        merged.append(a.reshape(getattr(c, name)))
    at = grown[c.wanted]
    return convolution_p.bind(*merged, c=c).reshape(*shape[:at], size, *shape[at:]), at


def _checkpoint(saveable: Any, unknown: Sequence[bool], staged: Sequence[bool], eqn: JaxprEqn) -> Any:
    """A policy of `jax.checkpoint` is asked as about a plain convolution."""
    needed = [var for var in unmarked(eqn.invars, staged) if isinstance(var, Var)]
    if any(unknown):
        return None, eqn, [True], [True], needed
    if saveable(lax.conv_general_dilated_p, *(var.aval for var in eqn.invars)) in (True, Saveable):
        return eqn, None, [False], [False], []
    return eqn, eqn, [False], [True], needed


_RULES = {"run": lambda a, b, *, c: plain(c, a, b), "transpose": _transpose, "batch": _batch}
convolution_p = new_primitive("hlo_convolution", _abstract, **_RULES)
mlir.register_lowering(convolution_p, mlir.lower_fun(_on_cpu, multiple_results=False), platform="cpu")
ad.defjvp(
    convolution_p,
    lambda t, a, b, *, c: convolution_p.bind(t, b, c=c),
    lambda t, a, b, *, c: convolution_p.bind(a, t, c=c),
)
pe.partial_eval_jaxpr_custom_rules[convolution_p] = _checkpoint
