"""What tracing assumed of the dynamic sizes. With other sizes the model may take another path.

PyTorch records most of that as guards. But it takes every dynamic size for 2 or more, and so answers some questions
with no guard at all. Ops ask thousands of those, for strides and broadcasts, where the answer changes no value. The few
that matter are recovered here: those of the model's own code, and those that decide the shape of a result.
"""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.utils._sympy.printers import PythonPrinter

from hlocall._errors import BindingError, UnsupportedError
from hlocall._module import conditions
from hlocall._module.signature import dotted
from hlocall._torch.blame import frames, is_model_code
from hlocall._torch.examples import Example
from hlocall._torch.structures import Keys, parts_of, tensors_of

aten = torch.ops.aten
_TRUTH = torch.SymBool.__bool__.__code__


def dynamic_axes(example: Example, dynamic_shapes: Any) -> list[Any]:
    """For each of the example's inputs, its part of `dynamic_shapes`, which is as `torch.export.export` takes it."""
    if isinstance(dynamic_shapes, torch.export.ShapesCollection):
        return [dynamic_shapes[x] for x in example.inputs.values()]
    if isinstance(dynamic_shapes, torch.export.AdditionalInputs):
        dynamic_shapes = dynamic_shapes.dynamic_shapes(example.function, example.args, example.kwargs)
    arguments = example.signature.bind(*example.args, **example.kwargs).arguments
    for name, parameter in example.signature.parameters.items():
        is_nested = (
            name in dynamic_shapes
            if isinstance(dynamic_shapes, Mapping)
            else len(dynamic_shapes or ()) == len(arguments)
        )
        if parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL) and name in arguments and not is_nested:
            rest = arguments.pop(name)
            arguments |= rest if isinstance(rest, dict) else {f"args_{i}": x for i, x in enumerate(rest)}
    found: dict[Keys, Any] = {}

    def visit(x: Any, spec: Any, keys: Keys) -> None:
        if spec is None or isinstance(x, Tensor):
            found[keys] = spec
            return
        if (parts := parts_of(x)) is None:
            raise UnsupportedError(f"Only the sizes of tensors can be dynamic, and {dotted(keys)} is no tensor.")
        if isinstance(spec, tuple | list) and len(spec) == len(parts):
            spec = dict(zip(parts, spec, strict=True))
        if not isinstance(spec, Mapping) or not spec.keys() <= parts.keys():
            raise BindingError(f"dynamic_shapes does not fit {dotted(keys) or 'the arguments'}: {list(parts)}.")
        for key, part in spec.items():
            visit(parts[key], part, (*keys, key))

    visit(arguments, dynamic_shapes, ())
    # `arguments` lists the tensors in the signature's order, and the example in the order in which they were given.
    by_tensor: dict[int, list[Any]] = {}
    for keys, x in tensors_of(arguments).items():
        by_tensor.setdefault(id(x), []).append(found.get(keys))
    return [by_tensor[id(x)].pop(0) for x in example.inputs.values()]


@contextlib.contextmanager
def recording_questions(inputs: Sequence[Tensor], questions: list[Any]) -> Iterator[None]:
    """Add to the list each test of a dynamic size in the model's own code, with the answer that it got."""
    size = next((size for x in inputs for size in x.shape if isinstance(size, torch.SymInt)), None)
    if size is None:
        yield
        return
    shapes = size.node.shape_env  # It belongs to this export alone.
    evaluate = shapes.evaluate_sym_node

    def recording(node: Any, *args: Any, **kwargs: Any) -> Any:
        answer = evaluate(node, *args, **kwargs)
        asker = next((frame.f_back for frame in itertools.islice(frames(), 6) if frame.f_code is _TRUTH), None)
        while asker and asker.f_code.co_filename == torch.__file__:  # As in `if size:`.
            asker = asker.f_back
        if asker and is_model_code(asker):
            questions.append(node.expr if answer else sympy.Not(node.expr))
        return answer

    shapes.evaluate_sym_node = recording
    try:
        yield
    finally:
        del shapes.evaluate_sym_node


def assumed_by_ops(graph: fx.Graph) -> Iterator[Any]:
    """The facts behind the shapes of results: that a squeezed axis is not 1, and that an index is inside its axis."""
    for node in graph.nodes:
        packet = getattr(node.target, "overloadpacket", None)
        if packet not in (aten.squeeze, aten.squeeze_, aten.slice, aten.select):
            continue
        x, *rest = fx.map_arg(node.args, lambda operand: operand.meta["val"])
        shape = list(map(_expression, x.shape))
        if packet in (aten.squeeze, aten.squeeze_):
            axes = range(len(shape)) if not rest else rest[0] if isinstance(rest[0], list) else [rest[0]]
            yield from (sympy.Ne(shape[axis], 1) for axis in axes if shape and shape[axis].free_symbols)
        elif rest and (size := shape[rest[0]]).free_symbols:
            # Only a bound of 2 is answered without a guard.
            reaches = (rest[1] + 1, -rest[1]) if packet is aten.select else [b for b in rest[1:3] if isinstance(b, int)]
            if any(isinstance(reach, int) and abs(reach) == 2 for reach in reaches) and size.is_Symbol:
                yield size >= 2


def size_conditions(
    program: torch.export.ExportedProgram, inputs: Mapping[Keys, Tensor], facts: Sequence[Any]
) -> tuple[conditions.Term, ...]:
    """The conditions of a program whose every decomposition has run, with these further facts."""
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
    shapes = next(iter(sizes.values())).shape_env
    found = [sympy.Eq(given, size.expr) for given, size in sizes.items()]
    for symbol in known:
        limits = shapes.var_to_range[symbol]
        found += [known[symbol] >= 1]
        found += [symbol >= limits.lower] * bool(limits.lower > 2)
        found += [symbol <= limits.upper] if limits.upper.is_Integer else []
    guards = [*shapes.guards, *(x for asserts in shapes.deferred_runtime_asserts.values() for x in asserts)]
    found += [fact for guard in guards if not _is_about_small_sizes(fact := shapes.replace(guard.expr))]
    found = [fact.xreplace(known) for fact in (*found, *map(shapes.replace, facts))]
    # What is left has a number from data, as in `torch._check(n > 0)`.
    texts = (PythonPrinter().doprint(x) for x in found if x.free_symbols and x.free_symbols <= sizes.keys())
    return tuple(map(conditions.parse, dict.fromkeys(texts)))


def _expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def _is_about_small_sizes(fact: Any) -> bool:
    return isinstance(fact, sympy.Ne) and fact.rhs in (0, 1)
