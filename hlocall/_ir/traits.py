"""What a pass may assume of an op. Each op's traits are stated at its rule, and asked for with `op.has(trait)`."""

import enum


class Trait(enum.Flag):
    NONE = 0
    ELEMENTWISE = enum.auto()  # Its result at an index depends only on the operands at that index.
    COMMUTATIVE = enum.auto()
    FINITE_SLOPE = enum.auto()  # Even at a NaN, so it needs no guard. Any other op may be singular, as `sqrt` is.
    TAKES_SCALARS = enum.auto()  # Its rule broadcasts a scalar, so a splat operand is given as its one element.
    MOVES_ELEMENTS = enum.auto()  # Each element of its result is a copy of an operand's, from a fixed place.
    ONLY_CHANGES_AXES = enum.auto()  # A reshape, transpose or broadcast. State `MOVES_ELEMENTS` too.
    LINEAR = enum.auto()  # In its floating operands together, if its regions are. So is any op that moves elements.
    BILINEAR = enum.auto()  # Linear in each of its two operands while the other is held.
    PIECEWISE_CONSTANT = enum.auto()  # Its slope is zero.
    GUARD = enum.auto()  # Its result is its last operand, unchanged. It only holds back some of the gradient.
    ALONG_AXES = enum.auto()  # Like softmax: each row along its `axes` depends on that row of its first operand.
    CONTROL_FLOW = enum.auto()  # It only runs its regions, on whole arrays.
    COMBINES_ELEMENTS = enum.auto()  # Its regions combine or compare scalars, and cannot capture an array.


TRAITS: dict[str, Trait] = {}  # By op name.
