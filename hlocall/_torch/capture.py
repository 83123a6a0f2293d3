"""Runs `torch.export` on a model, as a function from its weights and inputs to a flat list of tensors.

The model is no part of what is exported. Traced tensors take the places of its weights for one call, and a `Recorder`
keeps the gradient rules. Afterwards the model is put back as it was.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hlocall._errors import UnsupportedError
from hlocall._module.interface import PLAIN, Template
from hlocall._module.signature import dotted
from hlocall._torch import aten, sizes, state
from hlocall._torch.attributes import Snapshot
from hlocall._torch.blame import explained, refusal
from hlocall._torch.examples import Example
from hlocall._torch.numbering import Numbering
from hlocall._torch.recorder import NO_HOOKS, Recorder
from hlocall._torch.structures import Keys, leaves_of, template_of
from hlocall._torch.subgraphs import refuse_rules_in_subgraphs
from hlocall._torch.tape import Tape, autograd_nodes, is_inexact, on_real_tensors, storage, unobserved, unrecorded
from hlocall._torch.weights import Installed, check_tensor


@dataclasses.dataclass
class Capture:
    """The program gives the outputs, then each buffer as the call leaves it, and then the tensors of `unwritable`."""

    program: torch.export.ExportedProgram
    outputs: Template
    output_count: int
    unwritable: list[str]  # For each input or constant that must come out as it went in, the error if it does not.
    inputs: list[Tensor]  # As traced, with symbolic sizes.
    questions: list[Any]  # What the model's own code asked about dynamic sizes, as true SymPy relations.
    at_unit_sizes: dict[Any, Any]  # For each symbol that a question bars from being 1, the fingerprint at that size.
    fingerprint: Any = None  # Equal for programs that are sure to be equal.


def capture(example: Example, dynamic_shapes: Sequence[dict[int, Any]], has_fingerprint: bool = False) -> Capture:
    """`dynamic_shapes` has an entry for each of the example's inputs."""
    _refuse_hooks(example.model)
    fields: list[Any] = []

    class Flat(torch.nn.Module):
        def forward(self, weights: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
            results = (trace := _Trace(example, weights, inputs)).run()
            barred = sizes.barred_from_one(inputs, trace.questions)
            at_unit_sizes = {symbol: trace.fingerprint(results, {symbol: 1}) for symbol in barred}
            fingerprint = has_fingerprint and trace.fingerprint(results, {})
            fields.extend([trace.outputs, trace.output_count, trace.unwritable, inputs, trace.questions])
            fields.extend([at_unit_sizes, fingerprint])
            return results

    # Export would take one tensor that is given twice for one input, and would assume the example's strides.
    inputs = [x.detach().clone(memory_format=torch.contiguous_format) for x in example.inputs.values()]
    weights = [x.clone() if x.is_inference() else x.detach() for x in example.weights.tensors.values()]
    shapes = ([None] * len(weights), [axes or None for axes in dynamic_shapes]) if any(dynamic_shapes) else None
    with explained(f"torch.export cannot trace {example.name}."):
        program = torch.export.export(Flat(), (weights, inputs), dynamic_shapes=shapes, strict=False)
    refuse_rules_in_subgraphs(program.graph_module)
    for x in program.constants.values():
        if isinstance(x, Tensor) and (found := example.weights.find(x, "A constant")):
            raise UnsupportedError(f"The model reads {found[0][1]} through a tuple or a global. Use its attribute.")
    return Capture(program, *fields)


class _Trace:
    """One run of the model under the tracer."""

    def __init__(self, example: Example, weights: list[Tensor], inputs: list[Tensor]) -> None:
        self._example, self._weights, self._inputs = example, weights, inputs
        self._tape, self._original = Tape(), Snapshot(example.model, example.function)
        self._names = {id(place.tensor): place.name for place in self._original.tensors()}
        self._recorder = Recorder(self._tape, self._stand_in)
        self._constants: dict[int, tuple[str, Tensor]] = {}  # By the id of a real tensor, an error and a traced copy.
        self.questions: list[Any] = []
        with unrecorded():
            for (root, *_), x in zip(example.tensors, (*weights, *inputs), strict=True):
                x.requires_grad_(is_inexact(x))
                x._is_param = root == "params"  # This is how `isinstance` knows a fake `nn.Parameter`.

    def run(self) -> list[Tensor]:
        roots = self._example.model, self._example.function
        try:
            with state.refusing_other_draws(self._tape), sizes.recording_questions(self._inputs, self.questions):
                with self._recorder:
                    self._installed = Installed(self._example.weights, self._original, self._weights)
                    self._installed.copy_buffers()
                before = Snapshot(*roots)
                results = self._call()
                unwritable = [*self._written_inputs.items(), *self._constants.values()]
                if changes := before.changes():
                    inputs = list(map(self._tape.node, self._inputs))
                    places = [(x, self._tape.place(x)) for x in (*results, *(x for _, x in unwritable))]
                    state.check_second_call(self._tape, roots, changes, inputs, results, self._call_again)
                    for x, place in places:
                        self._tape.move(x, place)
        finally:
            self._original.restore()
        self.unwritable = [error for error, _ in unwritable]
        return [*results, *(x for _, x in unwritable)]

    def fingerprint(self, results: list[Tensor], given_sizes: dict[Any, int]) -> Any:
        numbering = Numbering(self._tape, given_sizes)
        with unobserved():
            numbering.update()
            return self.outputs, [numbering.of(self._tape.node(x)) for x in results]

    def _call(self) -> list[Tensor]:
        """The outputs and the buffers. The model gets copies, so that the program writes to none of its arguments."""
        with aten.WholeOps(), self._recorder:
            arguments = self._example.arguments([x.clone() for x in self._inputs])
            given, outputs = dict(leaves_of(arguments)), list[Tensor]()
            self.outputs = template_of(self._example.call(arguments), outputs)
            buffers = self._installed.take_buffers()
        self.output_count = len(outputs)
        with unobserved():
            self._written_inputs = _lost_writes(given, dict(leaves_of(arguments)), outputs, self._recorder.overwritten)
        return self._recorder.finish([*outputs, *buffers])

    def _call_again(self) -> list[Tensor]:
        with self._recorder:
            self._installed.copy_buffers()
        return self._call()

    def _stand_in(self, x: Tensor) -> Tensor:
        """The traced tensor for a real one: a weight that the model holds in a tuple or a global, or a constant."""
        if id(x) in self._constants:
            return self._constants[id(x)][1]
        name = self._names.get(id(x), "a constant tensor")
        if (weight := self._installed.stand_in(x, name)) is not None:
            return weight
        with on_real_tensors():
            check_tensor(x, name)
            sources = [node.variable for node in autograd_nodes([x]) if hasattr(node, "variable")]
            if any(self._example.weights.find(source, name) for source in sources):
                raise refusal(f"{name} was computed from a parameter, and would not follow it. Compute it in forward.")
        error = f"The model writes to {name}, which the module would lose. Make that a buffer, with register_buffer."
        self._constants[id(x)] = error, x.clone()
        return self._constants[id(x)][1]


def _lost_writes(
    before: dict[Keys, Any], after: dict[Keys, Any], outputs: list[Tensor], overwritten: set[Any]
) -> dict[str, Tensor]:
    """The inputs in which a write would be lost, each by its error. One that the model returns loses nothing."""

    def error(keys: Keys) -> str:
        return (
            f"The model changes its argument {dotted(keys)} in place, which a JAX function cannot do. Return the "
            "argument too, or have the model work on a clone of it."
        )

    returned = set(map(id, outputs))
    tensors = [{keys for keys, x in leaves.items() if isinstance(x, Tensor)} for leaves in (before, after)]
    for keys, x in after.items():
        if isinstance(x, Tensor) and x is not before.get(keys) and id(x) not in returned:
            raise UnsupportedError(error(keys))
        # What comes out could be given to the next call, which would take it for the example's number again.
        if tensors[0] == tensors[1] and isinstance(x, (torch.SymInt, *PLAIN)) and repr(x) != repr(before.get(keys)):
            raise UnsupportedError(
                f"The model changes {dotted(keys)} in its argument. That is no tensor, so the module would take it "
                f"for {before.get(keys)!r} in every call. Keep it in a tensor, as Hugging Face's StaticCache does."
            )
    kept = (keys for keys in before if keys in tensors[0] and after.get(keys) is before[keys])
    return {
        error(k): before[k] for k in kept if id(before[k]) not in returned and storage(before[k]) not in overwritten
    }


def _refuse_hooks(model: torch.nn.Module) -> None:
    for name, part in (*model.named_modules(), *model.named_parameters()):
        if getattr(part, "_backward_hooks", None) or getattr(part, "_backward_pre_hooks", None):
            raise UnsupportedError(f"{name or 'The model'} has a backward hook.", NO_HOOKS)
