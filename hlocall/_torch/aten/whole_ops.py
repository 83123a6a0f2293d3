"""Swaps ops that `torch.export` cannot trace for opaque ops that have rules, or for plain PyTorch.

Export steps through a recurrent layer, which fixes its length. The other ops here read numbers from their tensors,
which hold none while they are traced.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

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


def _covariance(x: Tensor, *, correction: int = 1, fweights: Any = None, aweights: Any = None) -> Tensor:
    x = torch.atleast_2d(x if x.is_floating_point() or x.is_complex() else x.to(torch.get_default_dtype()))
    weights = math.prod((w for w in (fweights, aweights) if w is not None), start=torch.ones_like(x[0].real))
    centred = x - (x * weights).sum(1, True) / weights.sum()
    freedom = weights.sum() - correction * (1 if aweights is None else (weights * aweights).sum() / weights.sum())
    return ((centred * weights) @ centred.mH / freedom.clamp(min=0)).squeeze()


def _correlation(x: Tensor) -> Tensor:
    if not (covariance := _covariance(x)).ndim:
        return covariance / covariance
    deviations = covariance.diagonal().real.sqrt()
    ratios = covariance / deviations[:, None] / deviations
    return torch.complex(ratios.real.clamp(-1, 1), ratios.imag.clamp(-1, 1)) if x.is_complex() else ratios.clamp(-1, 1)


def _least_squares(a: Tensor, b: Tensor, rcond: float | None = None, *, driver: str | None = None) -> Any:
    """PyTorch's drivers differ in which results they leave empty."""
    driver = driver or ("gelsy" if a.is_cpu else "gels")
    rcond = rcond if rcond is None or rcond >= 0 else torch.finfo(a.dtype).eps
    is_vector, nothing = b.ndim == 1 or b.shape == a.shape[:-1], a.real.new_zeros(0)
    b = b[..., None] if is_vector else b
    solution = torch.linalg.pinv(a, rtol=rcond) @ b
    has_residuals = driver != "gelsy" and a.shape[-2] > a.shape[-1]
    whole = a.detach().expand(*solution.shape[:-2], -1, -1)
    results = (
        solution[..., 0] if is_vector else solution,
        (a @ solution - b).abs().square().sum(-2) if has_residuals else nothing,
        nothing.long() if driver == "gels" else torch.linalg.matrix_rank(whole, rtol=rcond),
        torch.linalg.svdvals(whole) if driver in ("gelsd", "gelss") else nothing,
    )
    return torch.return_types.linalg_lstsq(results)  # type: ignore[attr-defined, unused-ignore]


def _narrow(input: Tensor, dim: int, start: Any, length: int) -> Tensor:
    """A start that is a tensor stays one."""
    if not isinstance(start, Tensor):
        return input.narrow(dim, start, length)
    start = torch.where(start < 0, start + input.shape[dim], start)
    return input.index_select(dim, start + torch.arange(length, device=start.device))


def _gaussian_loss(
    input: Tensor, target: Tensor, var: Any, full: bool = False, eps: float = 1e-6, reduction: str = "mean"
) -> Tensor:
    """A negative variance, which PyTorch refuses, gives NaN. The gradient passes straight through the bound."""
    var = var if isinstance(var, Tensor) else torch.full_like(input, var)
    var = var[..., None] if var.ndim < input.ndim and var.shape == input.shape[:-1] else var
    var = torch.where(var < 0, math.nan, var.detach().clamp(min=eps)) + (var - var.detach())
    losses = 0.5 * (var.log() + (input - target) ** 2 / var + (math.log(2 * math.pi) if full else 0))
    return losses if reduction == "none" else getattr(losses, reduction)()


def _linear_cross_entropy(input: Tensor, *args: Any, options: Any = None, **kwargs: Any) -> Tensor:
    """The options choose a kernel that works in chunks, and that may keep the logits of 16-bit floats in 32 bits."""
    loss = functional.linear_cross_entropy  # type: ignore[attr-defined, unused-ignore]
    if options is None or input.element_size() != 2:
        return loss(input, *args, **kwargs)
    args, kwargs = pytree.tree_map_only(Tensor, lambda x: x.float() if x.is_floating_point() else x, (args, kwargs))
    return loss(input.float(), *args, **kwargs).to(input.dtype)


_SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    functional.ctc_loss: _ctc_loss,
    getattr(functional, "linear_cross_entropy", None): _linear_cross_entropy,
    functional.gaussian_nll_loss: _gaussian_loss,
    torch.linalg.lstsq: _least_squares,
    **dict.fromkeys([torch.narrow, Tensor.narrow], _narrow),
    **dict.fromkeys([torch.cov, Tensor.cov], _covariance),
    **dict.fromkeys([torch.corrcoef, Tensor.corrcoef], _correlation),
}


class WholeOps(TorchFunctionMode):
    """The mode in which to call `torch.export.export`."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _RECURRENT and isinstance(args[3], bool):  # A packed sequence has one argument more.
            first = [args[1]] if isinstance(args[1], Tensor) else list(args[1])
            return tuple(torch.ops.hlocall_aten.recurrent(_RECURRENT[function], args[0], first, *args[2:]))
        return _SUBSTITUTES.get(function, function)(*args, **kwargs or {})
