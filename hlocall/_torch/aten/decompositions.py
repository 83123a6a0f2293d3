"""Chooses PyTorch's decompositions for the ops that have no rule."""

from collections.abc import Callable
from typing import Any

import torch

from hlocall._torch.aten.registry import rule_for

# Core ATen keeps these whole, though PyTorch can decompose them. The tests hold each against the op itself.
_BEYOND_CORE = {"dist", "max_pool2d_with_indices_backward", "tril_indices", "triu_indices"}


def decomposition_table() -> dict[Any, Callable[..., Any]]:
    """The argument for `ExportedProgram.run_decompositions`."""
    known = torch._decomp.decomposition_table
    table = {op: known[op] for op in known if isinstance(op, torch._ops.OpOverload) and op._opname in _BEYOND_CORE}
    both = [*table.items(), *torch.export.default_decompositions().materialize().items()]
    return {op: function for op, function in both if rule_for(op) is None}
