"""Keep the NaN of work that `select` discards out of the gradient.

    y = select(p, sqrt(x), 0)
    ->  y = select(p, sqrt(hlocall.guard(p, x)), 0)

Reverse mode sends a zero into a branch that is not taken, and zero times an infinite slope is NaN. That NaN may travel
through the branch's own elementwise ops. A guard stops it at their inputs, which get no gradient where it is discarded.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hlocall._derivatives import demanded_elements
from hlocall._derivatives.demanded_elements import (
    ALWAYS,
    Condition,
    Demand,
    Feeds,
    Taken,
    carries_tangent,
    is_elementwise,
)
from hlocall._derivatives.expressions import held_values, inverse, moved
from hlocall._ir import Block, Builder, Op, Trait, Type, Value, each_block, rewrite, substitute
from hlocall._ir.analysis import backward_slice, reachable, remove_dead_code
from hlocall._ops.custom_derivatives import differentiate_as
from hlocall._ops.registry import RULES, elementwise, rule


@each_block
def guard_discarded_work(block: Block) -> Block:
    if not any(op.name == "stablehlo.select" for op in block.ops):
        return block
    demands, definitions, held = demanded_elements.find_demands(block), block.definitions, held_values(block)
    guarded: dict[Op, list[int]] = {}
    tainted: set[Value] = set()  # Their cotangents may be NaN where they are not demanded.
    for op in reversed(block.ops):
        demand = ALWAYS if op.results[0] in held else demands.get(op.results[0], ALWAYS)
        if demand != ALWAYS and op.has(Trait.ALONG_AXES) and carries_tangent(op.operands[0]):
            guarded[op] = [0]
        if demand == ALWAYS or not is_elementwise(op) or (not _may_be_singular(op) and op.results[0] not in tainted):
            continue
        for position, operand in enumerate(op.operands):
            if not carries_tangent(operand) or (op.regions and operand.shape != op.type.shape):  # A callee's scalar.
                continue
            is_inner = operand in definitions and is_elementwise(definitions[operand])
            is_only_for_op = demands[operand] == demanded_elements.operand_demand(op, position, demand)
            if is_inner and operand.shape == op.type.shape and is_only_for_op:
                tainted.add(operand)
            else:
                guarded.setdefault(op, []).append(position)
    masks = _Masks(block)

    def add_guards(builder: Builder, op: Op) -> Op | None:
        operands = list(op.operands)
        for position in guarded.get(op, ()):
            demand, operand = demands[op.results[0]], operands[position]
            if op.has(Trait.ALONG_AXES):
                demand = demanded_elements.operand_demand(op, position, demand)
            else:
                operand = builder.filled(op.type, operand)
            mask = masks.of(builder, demand, operand.shape)
            operands[position] = builder.emit("hlocall.guard", [mask, operand], operand.type)
        masks.defined.update(op.results)
        return op.replace(operands=tuple(operands)) if op in guarded else None

    return remove_dead_code(rewrite(block, add_guards)) if guarded else block


def _may_be_singular(op: Op) -> bool:
    if op.name == "stablehlo.multiply":
        return not any(x.data is not None and np.isfinite(x.data).all() for x in op.operands)
    if op.name == "stablehlo.divide":
        return (divisor := op.operands[1].data) is None or not (np.abs(divisor) > 1e-30).all()
    return not op.has(Trait.FINITE_SLOPE)


class _Masks:
    """Emits the boolean array that says where a value is demanded."""

    def __init__(self, block: Block) -> None:
        self.block = block
        self.ranks = {value: i for i, value in enumerate(x for op in block.ops for x in op.operands + op.results)}
        self.ranks_within: dict[Condition, int] = {}
        self.defined: set[Value] = set()  # By the block's ops so far.
        self.early_copies: dict[Value, Value] = {}
        self.masks: dict[tuple[Demand, tuple[int, ...]], Value] = {}

    def of(self, builder: Builder, demand: Demand, shape: tuple[int, ...]) -> Value:
        def parts(key: tuple[Demand, tuple[int, ...]]) -> list[tuple[Demand, tuple[int, ...]]]:
            atoms = () if key in self.masks else (atom for term in self.ordered(key[0]) for atom in term)
            inner = (x for x in atoms if not isinstance(x, Taken))
            return [(x.demand, x.op.type.shape if isinstance(x, Feeds) else key[1]) for x in inner]

        both, either = (functools.partial(builder.apply, name) for name in ("and", "or"))
        for key in reachable([(demand, shape)], parts):
            if key not in self.masks:
                terms = ([self.condition(builder, atom, key[1]) for atom in term] for term in self.ordered(key[0]))
                self.masks[key] = functools.reduce(either, [functools.reduce(both, term) for term in terms])
        return self.masks[demand, shape]

    def condition(self, builder: Builder, atom: Condition, shape: tuple[int, ...]) -> Value:
        type = Type(shape, np.dtype(bool))
        if isinstance(atom, Taken):
            pred = builder.filled(type, self.early(builder, atom.pred))
            return pred if atom.side else builder.apply("not", pred)
        if not isinstance(atom, Feeds):
            return self.masks[atom.demand, shape]
        op, mask = atom.op, self.masks[atom.demand, atom.op.type.shape]
        if back := inverse(op):
            return moved(builder, mask, back)
        if op.has(Trait.MOVES_ELEMENTS):
            return builder.emit("hlocall.moved_to", [mask], type, move=op, position=atom.position)
        axes = op.get("axes", op.get("dimensions"))
        kept = [axis for axis in range(len(shape)) if axis not in axes]
        if mask.shape == shape:
            mask = builder.emit("hlocall.any", [mask], type.with_shape([shape[axis] for axis in kept]), axes=axes)
        return builder.broadcast(mask, shape, kept)

    def ordered(self, demand: Demand) -> list[list[Condition]]:
        """Sets have no fixed order, and one module must lower to the same text in every process."""
        return sorted((sorted(term, key=self.rank) for term in demand), key=lambda term: list(map(self.rank, term)))

    def rank(self, atom: Condition) -> tuple[int, ...]:
        if isinstance(atom, Taken):
            return -self.ranks[atom.pred], atom.side
        if isinstance(atom, Feeds):
            return -self.ranks[atom.op.results[0]], 2 + atom.position
        if atom not in self.ranks_within:
            self.ranks_within[atom] = hash(tuple(tuple(map(self.rank, term)) for term in self.ordered(atom.demand)))
        return 1, self.ranks_within[atom]

    def early(self, builder: Builder, pred: Value) -> Value:
        """A predicate may be defined after the op that it guards, or even from it. Then it is computed twice."""
        copies = self.early_copies
        missing = backward_slice([pred], self.block.definitions, lambda x: x in self.defined or x in copies)
        copies.update({result: Value(result.type) for op in missing for result in op.results})
        builder.append(*substitute(Block((), tuple(missing), ()), copies.get).ops)
        return pred if pred in self.defined else copies.get(pred, pred)


@elementwise("hlocall.guard", traits=Trait.GUARD | Trait.FINITE_SLOPE | Trait.LINEAR)
def guard(op: Op, mask: Array, operand: Array) -> Array:
    """The operand, with no gradient where it is not demanded: not even the NaN of zero times infinity."""
    # A plain call leaves the mask out. It would cost time, and XLA in JAX 0.10 aborts on some such programs.
    return differentiate_as(lambda _, x: x, lambda mask, x: lax.select(mask, x, lax.stop_gradient(x)), mask, operand)


@rule("hlocall.any", attributes="axes")
def any_(op: Op, mask: Array) -> Array:
    return jnp.any(mask, op["axes"])


@rule("hlocall.moved_to", attributes="move position")
def moved_to(op: Op, mask: Array) -> Array:
    """For each element of one operand of an op that only moves elements, whether it goes anywhere that `mask` marks."""
    move, position = op["move"], op["position"]
    others = [jnp.zeros(x.shape, np.float32) for x in move.operands]

    def of_operand(x: Array) -> Array:
        return RULES[move.name].function(move, *others[:position], x, *others[position + 1 :])

    (copies,) = jax.vjp(of_operand, others[position])[1](mask.astype(np.float32))
    return copies > 0
