"""Refuses a model that keeps a state where the graph does not show it, since the module would repeat its first call.

A model may well set attributes: to keep its last attention weights, say, or a mask that it builds once. So a model that
changed any is called a second time. It has no state if that call gives the same results and leaves the same attributes.
"""

import contextlib
import pickle
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from hlocall._errors import UnsupportedError
from hlocall._module.interface import PLAIN
from hlocall._torch.attributes import Snapshot
from hlocall._torch.numbering import Numbering
from hlocall._torch.tape import Tape, draws, on_real_tensors, storage, writes

_GENERATORS: dict[str, Callable[[], Any]] = {
    "Python's random": random.getstate,
    "numpy.random": lambda: pickle.dumps(np.random.get_state(legacy=False)),
}


def check_second_call(
    tape: Tape,
    roots: Sequence[Any],
    changes: Sequence[str],
    inputs: Sequence[fx.Node],
    results: Sequence[Tensor],
    call_again: Callable[[], Sequence[Tensor]],
) -> None:
    """`changes` name what the first call set in the `roots`. The tape is left as it was."""
    numbering = Numbering(tape)

    def summary(results: Sequence[Tensor]) -> tuple[list[Any], dict[str, Any]]:
        numbering.update()

        def described(x: Any) -> Any:
            if isinstance(x, Tensor):
                return numbering.of(tape.node(x)) if tape.place(x) else id(x)
            return repr(x) if isinstance(x, (bytes, torch.SymInt, np.generic, *PLAIN)) else type(x)

        return list(map(described, results)), {name: described(x) for name, x in Snapshot(*roots).items()}

    (results_before, before), first = summary(results), set(tape.graph.nodes)
    (results_after, after) = summary(again := call_again())
    second = [node for node in tape.graph.nodes if node not in first]
    carried = {x for node in second for x in node.all_input_nodes} | {tape.node(x) for x in again}
    unsettled = [name for name in before | after if before.get(name) != after.get(name)]
    if (
        unsettled
        or results_before != results_after
        or not carried.isdisjoint(_varying(tape, inputs) & first - {*inputs})
    ):
        raise UnsupportedError(
            f"The model keeps a state from call to call in {(unsettled or changes)[0]}, which the module would lose. "
            "Make a tensor a buffer, with register_buffer, or take the state as an argument and return it. Use "
            "PyTorch's own random numbers, and take out what only counts or logs."
        )
    for node in reversed(second):
        tape.graph.erase_node(node)


def _varying(tape: Tape, inputs: Sequence[fx.Node]) -> set[fx.Node]:
    """The tensors that would be others in the next call: those computed from the inputs, or from random numbers."""
    nodes, memory = set(inputs), set()
    for node in tape.graph.nodes:
        is_reached = any(x in nodes or storage(x.meta.get("val")) in memory for x in node.all_input_nodes)
        if (is_reached or draws(node)) and not isinstance(node.meta.get("val"), torch.SymInt | int):
            nodes.add(node)
            memory |= {storage(x.meta.get("val")) for x in writes(node)} - {None}
    return nodes


@contextlib.contextmanager
def refusing_other_draws(tape: Tape) -> Iterator[None]:
    """A number from Python's or NumPy's generator, or from a seed that the model sets, would be lost in the graph."""
    before = {name: get_state() for name, get_state in _GENERATORS.items()}
    with on_real_tensors():
        torch_state = torch.get_rng_state()
        if was_seeded := _is_just_seeded():
            torch.rand(())  # Otherwise a model that sets the same seed again would go unseen.
    try:
        yield
    finally:
        with on_real_tensors():
            if (is_seeded := _is_just_seeded()) or was_seeded:
                torch.set_rng_state(torch_state)
    if drawn := [name for name, get_state in _GENERATORS.items() if get_state() != before[name]]:
        raise UnsupportedError(
            f"The model draws from {drawn[0]}, and the module would repeat those numbers in every call. Draw with "
            "torch.rand or the like, and choose with torch.where."
        )
    if is_seeded and any(map(draws, tape.graph.nodes)):
        raise UnsupportedError(
            "The model seeds PyTorch's random generator, whose numbers JAX cannot draw. Keep the numbers in a buffer."
        )


def _is_just_seeded() -> bool:
    return torch.equal(torch.get_rng_state(), torch.Generator().manual_seed(torch.initial_seed()).get_state())
