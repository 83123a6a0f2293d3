"""What tracing assumed of the dynamic sizes. With other sizes the model may take another path.

PyTorch records most of that as guards. But it takes every dynamic size for 2 or more, and so answers some questions
with no guard at all. Ops ask thousands of those, for strides and broadcasts, where the answer changes no value. The few
that matter are recovered here: those of the model's own code, and those that decide the shape of a result.
"""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.utils._sympy.printers import PythonPrinter

from hlocall._module import conditions
from hlocall._module.signature import dotted
from hlocall._torch.blame import frames, is_model_code
from hlocall._torch.structures import Keys

aten = torch.ops.aten
_TRUTH = torch.SymBool.__bool__.__code__


@contextlib.contextmanager
def recording_questions(inputs: Sequence[Tensor], questions: list[Any]) -> Iterator[None]:
    """Add to the list each test of a dynamic size in the model's own code, with the answer that it got."""
    if (shapes := shape_environment(inputs)) is None:  # It belongs to this export alone.
        yield
        return
    evaluate = shapes.evaluate_sym_node

    def recording(node: Any, *args: Any, **kwargs: Any) -> Any:
        answer = evaluate(node, *args, **kwargs)
        asker = next((frame.f_back for frame in itertools.islice(frames(), 6) if frame.f_code is _TRUTH), None)
        while asker and asker.f_code.co_filename == torch.__file__:  # As in `if size:`.
            asker = asker.f_back
        if asker and is_model_code(asker.f_code.co_filename):
            questions.append(node.expr if answer else sympy.Not(node.expr))
        return answer

    shapes.evaluate_sym_node = recording
    try:
        yield
    finally:
        del shapes.evaluate_sym_node


def barred_from_one(inputs: Sequence[Tensor], questions: Sequence[Any]) -> set[Any]:
    """The symbols for which a size of 1 would give one of the questions another answer."""
    facts = set(map(shape_environment(inputs).replace, questions)) if questions else set()
    return {symbol for fact in facts for symbol in fact.free_symbols if fact.subs(symbol, 1) == sympy.false}


def assumed_by_ops(graph: fx.Graph) -> Iterator[Any]:
    """The facts behind the shapes of results: that a squeezed axis is not 1, and that an index is inside its axis."""
    for node in graph.nodes:
        packet = getattr(node.target, "overloadpacket", None)
        if packet not in (aten.squeeze, aten.squeeze_, aten.slice, aten.select):
            continue
        x, *rest = fx.map_arg(node.args, lambda operand: operand.meta["val"])
        shape = list(map(expression, x.shape))
        if packet in (aten.squeeze, aten.squeeze_):
            axes = range(len(shape)) if not rest else rest[0] if isinstance(rest[0], list) else [rest[0]]
            yield from (sympy.Ne(shape[axis], 1) for axis in axes if shape and shape[axis].free_symbols)
        elif rest and (size := shape[rest[0]]).free_symbols:
            bounds = [x + (packet is aten.select and x >= 0) for x in rest[1:3] if isinstance(x, int)]
            least = x.shape[rest[0]].node.shape_env.bound_sympy(size).lower
            yield from (size >= abs(bound) for bound in bounds if 1 < abs(bound) <= least)


def size_conditions(inputs: Mapping[Keys, Tensor], facts: Sequence[Any]) -> tuple[conditions.Term, ...]:
    """The guards on these traced inputs, and further facts. Decompositions add guards, so this comes after them."""
    sizes = {
        sympy.Symbol(f"shape[{dotted(keys)!r}][{axis}]", integer=True): size.node
        for keys, tensor in inputs.items()
        for axis, size in enumerate(tensor.shape)
        if isinstance(size, torch.SymInt)
    }
    if not sizes:
        return ()
    known: dict[Any, Any] = {}  # Export's symbols, in terms of the shapes.
    for given, size in sorted(sizes.items(), key=lambda item: not item[1].expr.is_Symbol):
        for symbol in size.expr.free_symbols - known.keys():
            known[symbol] = sympy.floor(sympy.solve(size.expr - given, symbol)[0])
    shapes = shape_environment(inputs.values())
    found = [sympy.Eq(given, size.expr) for given, size in sizes.items()]
    for symbol in known:
        limits = shapes.var_to_range[symbol]
        found += [known[symbol] >= 1]
        found += [symbol >= limits.lower] * bool(limits.lower > 2)
        found += [symbol <= limits.upper] if limits.upper.is_Integer else []
    found = [fact.xreplace(known) for fact in (*found, *guards_of(shapes), *map(shapes.replace, facts))]
    # What is left has a number from data, as in `torch._check(n > 0)`.
    texts = (PythonPrinter().doprint(x) for x in found if x.free_symbols and x.free_symbols <= sizes.keys())
    return tuple(map(conditions.parse, dict.fromkeys(texts)))


def guards_of(shapes: Any) -> list[Any]:
    """Those of a `ShapeEnv`, less the answers that a size is not 0 or 1."""
    guards = [*shapes.guards, *(x for asserts in shapes.deferred_runtime_asserts.values() for x in asserts)]
    facts = (shapes.replace(guard.expr) for guard in guards)
    return [fact for fact in facts if not (isinstance(fact, sympy.Ne) and fact.rhs in (0, 1))]


def shape_environment(tensors: Iterable[Tensor]) -> Any:
    """PyTorch's `ShapeEnv` for the sizes of these traced tensors, or None if all are static."""
    return next((size.node.shape_env for x in tensors for size in x.shape if isinstance(size, torch.SymInt)), None)


def expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)
