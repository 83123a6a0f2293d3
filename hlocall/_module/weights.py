"""Finds the weights that are embedded in a module, and makes parameters of them."""

import collections
import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from hlocall._errors import UnsupportedError
from hlocall._ir import (
    Block,
    Builder,
    Function,
    Op,
    Path,
    Trait,
    Value,
    fresh_copy,
    rewrite_everywhere,
    substitute,
    users,
)

# Which constants a name stands for, in terms of the source alone: a digest, and a count of the equal ones before it.
Selection = dict[str, list[tuple[str, int]]]

_MASKED = -9000  # Masks hold -inf, the lowest float, -1e9 or -1e4, which bfloat16 rounds up.
# A weight is named for the first op that reads it, past any of these. Users store weights under those names, so
# neither table may change.
_SKIPPED = {"broadcast_in_dim", "convert", "dynamic_broadcast_in_dim", "identity", "reshape", "slice", "transpose"}
_SKIPPED |= {"stopped"}  # What `export` leaves of a `stop_gradient`.
_ROLES = {
    **dict.fromkeys(["convolution", "dot", "dot_general", "dynamic_conv"], "kernel"),
    **dict.fromkeys(["dynamic_gather", "gather", "torch_index_select"], "embedding"),
    "add": "bias",
    "multiply": "scale",
}


def find_weights(function: Function, rules: Iterable[Block] = ()) -> dict[str, list[Value]]:
    """The weights by name, in order of first use. A named one may be written out several times.

    A constant stays if one of the function's derivative `rules` holds a copy, which training would leave behind.
    """
    copied = {_digest(x) for body in rules for x in _constants(body) if _is_weight(x)}
    combiners = [region for op in function.body.walk() if op.has(Trait.COMBINES_ELEMENTS) for region in op.regions]
    pinned = {value for region in combiners for value in region.values()}
    groups: dict[object, list[Value]] = {}
    for value in _constants(function.body):
        if value not in pinned and _is_weight(value) and not (copied and _digest(value) in copied):
            groups.setdefault((value.name, _digest(value)) if value.name else value, []).append(value)
    role_of = _roles(function.body)
    taken = {".".join(map(str, keys)) for p in function.paths if p for keys in (p.keys, (p.root, *p.keys))}
    counts: collections.Counter[str] = collections.Counter()
    weights = {}
    for group in groups.values():
        name = group[0].name
        stem = name or role_of(group[0])
        while name is None or name in taken:
            name = f"{stem}_{counts[stem]}"
            counts[stem] += 1
        taken.add(name)
        weights[name] = group
    return weights


def _constants(body: Block) -> list[Value]:
    """The floating constants that are not scalars, in the order in which a run first meets them."""
    seen: set[Block] = set()

    def used(block: Block) -> Iterator[Value]:
        seen.add(block)
        for op in block.ops:
            yield from op.operands
            for region in op.regions:
                if region not in seen:
                    yield from used(region)
        yield from block.results

    return [x for x in dict.fromkeys(used(body)) if x.is_constant and x.shape and x.is_floating]


def _is_weight(value: Value) -> bool:
    if value.type.size != 1 and (value.splat is not None or not value.type.size):
        return False
    array = value.array if value.type.dtype.itemsize > 2 else value.array.astype(np.float32)
    is_splat = array.size > 1 and (array == array.flat[0]).all()
    is_mask = ((array == 0) | (array == 1) | (array.real < _MASKED)).all()
    return not is_splat and not is_mask and bool(np.isfinite(array).all())


def _roles(body: Block) -> Callable[[Value], str]:
    readers = users(body.walk())
    uniform: set[Value] = set()

    def is_uniform(x: Value) -> bool:
        return x in uniform or (x.splat is not None and x.type.size > 1) or not x.shape

    def is_skipped(op: Op) -> bool:
        name = op.name.partition(".")[2]
        return bool(op.results) and (name in _SKIPPED or (name == "multiply" and any(map(is_uniform, op.operands))))

    for op in body.walk():
        uniform.update(op.results if is_skipped(op) and all(map(is_uniform, op.operands)) else ())

    def role_of(x: Value) -> str:
        while op := next((op for op in readers[x] if x in op.operands), None):
            name, position = op.name.partition(".")[2], op.operands.index(x)
            if name in ("call", "while") and op.regions and position < len(op.regions[-1].args):
                x = op.regions[-1].args[position]
            elif is_skipped(op):
                x = op.results[0]
            else:
                return _ROLES.get(name, "weight")
        return "weight"

    return role_of


def _digest(value: Value) -> str:
    """Pickles store this, so it must never change."""
    digest = hashlib.sha256(f"{value.type.dtype.name}{list(value.shape)}".encode())
    digest.update(np.ascontiguousarray(value.array).view(np.uint8))
    return digest.hexdigest()


def _marks(body: Block) -> dict[Value, tuple[str, int]]:
    counts: collections.Counter[str] = collections.Counter()
    marks = {}
    for value in _constants(body):
        if value.splat is None or value.type.size == 1:
            digest = _digest(value)
            marks[value] = digest, counts[digest]
            counts[digest] += 1
    return marks


def selection_of(function: Function, weights: Mapping[str, Sequence[Value]]) -> Selection:
    marks = _marks(function.body)
    return {name: [marks[value] for value in group] for name, group in weights.items()}


def selected(function: Function, selection: Selection) -> dict[str, list[Value]]:
    values = {mark: value for value, mark in _marks(function.body).items()}
    return {name: [values[mark] for mark in marks] for name, marks in selection.items()}


def lift(function: Function, weights: Mapping[str, Sequence[Value]]) -> Function:
    """The function that takes these constants as its first parameters."""
    parameters = tuple(Value(group[0].type) for group in weights.values())
    scope = {value: new for group, new in zip(weights.values(), parameters, strict=True) for value in group}
    body = _pass_captures_to_callees(substitute(function.body, scope.get))
    paths = tuple(Path("weights", (name,)) for name in weights)
    return dataclasses.replace(function, body=body.replace(args=parameters + body.args), paths=paths + function.paths)


def lift_alike(function: Function, lifts: Sequence[Selection], pullback: Function) -> Function:
    """The pullback that takes the weights lifted from its function as its first parameters.

    Its own copy of a weight is known by its content. That is exact only if no other constant has that content, and if
    the pullback holds no constant which its producer may have computed from a weight.
    """
    contents = collections.Counter(digest for digest, _ in _marks(function.body).values())
    copies = collections.defaultdict(list)
    for value, (digest, _) in _marks(pullback.body).items():
        copies[digest].append(value)
        if digest not in contents and value.type.size > 1 and _is_weight(value):
            raise UnsupportedError(f"the vjp holds a constant, a {value.type}, that may be made from a lifted weight.")
    for selection in lifts:
        groups, alike = selected(function, selection), {}
        for name, marks in selection.items():
            digest, first = marks[0][0], groups[name][0]
            if copies[digest] and (contents[digest] > len(marks) or first.type.size == 1):
                raise UnsupportedError(
                    f"the vjp's copy of the lifted weight {name} cannot be told from another constant."
                )
            alike[name] = [first, *copies[digest]]
        function, pullback = lift(function, groups), lift(pullback, alike)
    return pullback


def _pass_captures_to_callees(entry: Block) -> Block:
    """A region may capture the weights that it uses. A callee may not, so it takes them as further arguments."""

    closed = functools.cache(lambda callee: fresh_copy(callee.replace(args=callee.args + callee.captures)))

    def close(builder: Builder, op: Op) -> Op | None:
        return op.replace(operands=op.uses, regions=(closed(op.regions[0]),)) if op.regions[0].captures else None

    return rewrite_everywhere(entry, close, "func.call")
