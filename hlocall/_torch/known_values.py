"""Answers a model that asks for a tensor's value in Python, where the answer does not depend on its arguments."""

import os
from typing import Any

from torch import Tensor, fx

from hlocall._torch.blame import TORCH, caller
from hlocall._torch.tape import Tape, draws, on_real_tensors, storage, writes

READERS = {
    getattr(Tensor, name)
    for name in "__bool__ __int__ __index__ __float__ __complex__ item tolist numpy __array__".split()
}
# Tests of data in PyTorch's own code, by file and function, with the answer that is right for all valid data.
_ASSUMED = {
    ("transformer.py", "_detect_is_causal_mask"): False,  # The mask is then applied, whatever it is.
    ("distribution.py", "__init__"): True,
    ("distribution.py", "_validate_sample"): True,
    ("constraints.py", "check"): True,
    ("geometric.py", "__init__"): True,
    ("continuous_bernoulli.py", "__init__"): True,
}


def assumed_truth() -> bool | None:
    """The answer for the code that now asks for a tensor's truth, if that is one of PyTorch's own tests."""
    asker = caller().f_code
    path, name = asker.co_filename, asker.co_name
    return _ASSUMED.get((os.path.basename(path), name)) if path.startswith(TORCH) else None


def value_of(tape: Tape, x: Tensor) -> Tensor | None:
    """A real tensor with the value of a traced one that depends on constants alone, or else None."""
    if not tape.place(x):
        return None
    needed, memory, steps = {tape.node(x)}, set(), []
    for node in reversed(tape.graph.nodes):
        if node in needed or any(storage(written.meta.get("val")) in memory for written in writes(node)):
            if node.op == "placeholder" or draws(node) or getattr(node.target, "namespace", "aten") != "aten":
                return None
            needed.update(node.all_input_nodes)
            memory |= {storage(node.meta.get("val"))} - {None}
            steps.append(node)
    values: dict[fx.Node, Any] = {}
    with on_real_tensors():
        for node in reversed(steps):
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = tape.constant(node).clone() if node.op == "get_attr" else node.target(*args, **kwargs)
        return None if values[tape.node(x)].is_meta else values[tape.node(x)]
