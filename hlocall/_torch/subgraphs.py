"""Refuses a custom backward in the functions of `torch.cond`, `torch.while_loop` and the like.

TorchDynamo reads those functions without running them. It keeps only the forward, and leaves no `grad_fn` to find.
"""

from typing import Any

import torch
from torch import Tensor, fx
from torch._library.custom_ops import OPDEFS

from hlocall._errors import UnsupportedError
from hlocall._torch.custom_functions import has_backward

_REFUSAL = (
    "A custom backward inside torch.cond, torch.while_loop or the like cannot be carried over. Call it outside, or "
    "write its gradient with detach, as in y.detach() + (x - x.detach())."
)


def with_moving_carries(function: Any, args: Any, zero: Tensor) -> Any:
    """The arguments of a loop, with every float that it carries made to require a gradient, as `zero` does.

    Dynamo leaves no sign of a Function whose inputs need no gradient, as a loop's may not in its first step.
    """
    if function is torch.ops.higher_order.while_loop:
        place = 2
    elif function is torch.ops.higher_order.scan:
        place = 1
    else:
        return args
    carries = [x + zero.to(x) if isinstance(x, Tensor) and x.is_floating_point() else x for x in args[place]]
    return *args[:place], type(args[place])(carries), *args[place + 1 :]


def refuse_rules_in_subgraphs(root: fx.GraphModule) -> None:
    with_backward = {x._opoverload for x in list(OPDEFS.values()) if has_backward(x)}
    for name, part in root.named_modules():
        # Export puts the ops under `autocast` into a subgraph too, after their rules have been carried over.
        if isinstance(part, fx.GraphModule) and any(not x.startswith("submod") for x in name.split(".") if x):
            for node in part.graph.nodes:
                if node.target in with_backward or "autograd_function_apply" in (node.meta.get("stack_trace") or ""):
                    raise UnsupportedError(_REFUSAL)
