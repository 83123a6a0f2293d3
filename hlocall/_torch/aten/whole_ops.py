"""Swaps ops that `torch.export` cannot trace as they are for opaque ones, which have rules.

Export steps through a recurrent layer, which fixes its length, and reads the lengths of a CTC loss from their tensors.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from hlocall._torch.aten.recurrent import CELLS

_library = torch.library.Library("hlocall_aten", "DEF")
_library.define(
    "recurrent(str kind, Tensor x, Tensor[] first, Tensor[] weights, bool has_bias, int layers, float rate, "
    "bool is_training, bool is_bidirectional, bool is_batch_first) -> Tensor[]",
    tags=[torch.Tag.nondeterministic_seeded],  # So PyTorch does not try to run it on constants.
)
_library.define(
    "ctc_loss(Tensor log_probs, Tensor targets, Tensor lengths, Tensor target_lengths, int blank, int reduction, "
    "bool zero_infinity) -> Tensor"
)
_RECURRENT = {getattr(torch, kind): kind for kind in CELLS}


@torch.library.register_fake("hlocall_aten::recurrent", lib=_library)
def _recurrent_shapes(kind: str, x: Tensor, first: Sequence[Tensor], weights: Any, *options: Any) -> list[Tensor]:
    width = first[0].shape[-1] * (2 if options[-2] else 1)
    return [x.new_empty((*x.shape[:-1], width)), *(x.new_empty(part.shape) for part in first)]


@torch.library.register_fake("hlocall_aten::ctc_loss", lib=_library)
def _ctc_shape(log_probs: Tensor, targets: Any, lengths: Any, target_lengths: Any, *options: Any) -> Tensor:
    return log_probs.new_empty(() if options[1] else log_probs.shape[1:-1])


def _ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    lengths = (
        x if isinstance(x, Tensor) else torch.stack([targets.new_full((), n, dtype=torch.int64) for n in x])
        for x in (input_lengths, target_lengths)
    )
    how = ["none", "mean", "sum"].index(reduction)
    return torch.ops.hlocall_aten.ctc_loss(log_probs, targets, *lengths, blank, how, zero_infinity)


class WholeOps(TorchFunctionMode):
    """The mode in which to call `torch.export.export`."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is functional.ctc_loss:
            return _ctc_loss(*args, **kwargs or {})
        if function in _RECURRENT and isinstance(args[3], bool):  # A packed sequence has one argument more.
            first = [args[1]] if isinstance(args[1], Tensor) else list(args[1])
            return tuple(torch.ops.hlocall_aten.recurrent(_RECURRENT[function], args[0], first, *args[2:]))
        return function(*args, **kwargs or {})
