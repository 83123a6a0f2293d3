"""Keep the channels of images on the last axis through a whole network, as a CPU's kernels want them.

    y = convolution(x, w) in [b, f, 0, 1]; z = add(y, broadcast(bias, [1]))
    ->  y' = convolution(transpose(x), w) in [b, 0, 1, f]; z' = add(y', broadcast(bias, [3])); z = transpose(z')

Each convolution is turned. So is each later op that reads a turned array and can do its work in any order of axes. A
transpose is left only where something else reads one. Exact, but for the order in which a sum adds its terms.
"""

from collections.abc import Sequence

import numpy as np

from hlocall._ir import Block, Builder, Op, Trait, Value, each_block, remove_dead_code, rewrite
from hlocall._ops.contraction import conv_numbers
from hlocall._ops.monoids import monoid_of
from hlocall._tuning.elementwise_regions import regions_with_shape

Order = tuple[int, ...]  # For each axis of a turned array, the axis of the original.

# The attributes that have one entry for each axis.
_BY_AXIS = {
    "stablehlo.pad": "edge_padding_low edge_padding_high interior_padding",
    "stablehlo.slice": "start_indices limit_indices strides",
    "stablehlo.reduce_window": "window_dimensions window_strides base_dilations window_dilations padding",
}
# The attribute that names one axis or several.
_NAMING_AXES = {"stablehlo.concatenate": "dimension", "stablehlo.reverse": "dimensions", "hlocall.split": "axis"}


def put_channels_last(entry: Block) -> Block:
    return each_block(_turn_block)(entry)


def _turn_block(block: Block) -> Block:
    if not any(op.name == "stablehlo.convolution" for op in block.ops):
        return block
    orders: dict[Value, Order] = {}

    def turn(builder: Builder, op: Op) -> Sequence[Op] | None:
        order = next((orders[x] for x in op.operands if x in orders), None)
        turned: Op | None
        if op.name == "stablehlo.convolution":
            turned, order = _convolution(builder, op)
        elif order and op.name == "stablehlo.transpose":
            orders[op.results[0]] = _places(op["permutation"], order)
            return None
        elif order and op.name == "stablehlo.reduce" and (turned := _reduction(builder, op, order)):
            return [turned]
        elif not order or not (turned := _in_order(builder, op, order)):
            return None
        results = tuple(Value(x.type.with_shape([x.shape[axis] for axis in order])) for x in op.results)
        back, pairs = _places(order, range(len(order))), zip(results, op.results, strict=True)
        ops = [Op.unary("stablehlo.transpose", x, y, op.origin, permutation=back) for x, y in pairs]
        builder.definitions.update(zip(op.results, ops, strict=True))  # So that the next transpose cancels these.
        orders.update(dict.fromkeys(op.results, order))
        return [turned.replace(results=results), *ops]

    return remove_dead_code(rewrite(block, turn))


def _places(order: Sequence[int], axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(order.index, axes))


def _turned(builder: Builder, x: Value, order: Order) -> Value:
    if not x.shape:
        return x
    if op := builder.made_by(x, "stablehlo.broadcast_in_dim"):
        places = _places(order, op["broadcast_dimensions"])
        small = builder.transpose(op.operands[0], np.argsort(places).tolist())
        return builder.broadcast(small, [x.shape[axis] for axis in order], sorted(places))
    return builder.transpose(x, order)


def _convolution(builder: Builder, op: Op) -> tuple[Op, Order]:
    lhs, _, result = ((batch, *spatial, feature) for batch, feature, *spatial in conv_numbers(op["dimension_numbers"]))
    image = f"[{', '.join(['b', *map(str, range(len(lhs) - 2)), 'f'])}]"
    kernel = op["dimension_numbers"].split("[")[2].partition("]")[0]
    attributes = {**op.attributes, "dimension_numbers": f"{image}x[{kernel}]->{image}"}
    return op.replace(operands=(_turned(builder, op.operands[0], lhs), op.operands[1]), attributes=attributes), result


def _reduction(builder: Builder, op: Op, order: Order) -> Op | None:
    """The same results, if the axes that are left stay in order, and the op is a sum or the like."""
    kept = [axis for axis in order if axis not in op["dimensions"]]
    if kept != sorted(kept) or not _is_symmetric(op):
        return None
    attributes = {**op.attributes, "dimensions": tuple(sorted(_places(order, op["dimensions"])))}
    return op.replace(operands=tuple(_turned(builder, x, order) for x in op.operands), attributes=attributes)


def _is_symmetric(op: Op) -> bool:
    return monoid_of(op.regions[0]) is not None


def _in_order(builder: Builder, op: Op, order: Order) -> Op | None:
    """The op on turned operands, or None if it cannot be turned."""
    attributes = dict(op.attributes)
    regions: tuple[Block, ...] | None = op.regions
    if op.name == "stablehlo.reduce_window":
        # Of equal elements in a window, the first has the gradient. It must stay the first.
        sliding = [axis for axis in order if op["window_dimensions"][axis] > 1]
        if sliding != sorted(sliding):
            return None
    if op.name in _BY_AXIS:
        for name in filter(op.get, _BY_AXIS[op.name].split()):
            attributes[name] = tuple(op[name][axis] for axis in order)
    elif name := _NAMING_AXES.get(op.name, ""):
        attributes[name] = _places(order, op[name]) if isinstance(op[name], tuple) else order.index(op[name])
    elif op.has(Trait.ELEMENTWISE):
        regions = regions_with_shape(op, [op.type.shape[axis] for axis in order])
        if regions is None:
            return None
    else:
        return None
    operands = tuple(_turned(builder, x, order) for x in op.operands)
    return op.replace(operands=operands, attributes=attributes, regions=regions)
