"""Makes eager PyTorch and an imported module draw the same numbers, so that their results can be compared."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from torch.utils._python_dispatch import TorchDispatchMode

import hlocall
from hlocall._torch.aten import draws
from hlocall._torch.aten.dtypes import convert
from hlocall._torch.aten.evaluator import as_numpy, bind, export
from hlocall._torch.aten.faults import collecting_conditions
from hlocall._torch.aten.registry import RULES
from hlocall._torch.aten.sizes import like

# Eager PyTorch draws in place. The functional op has the same name less its underscore, or one of these.
_FUNCTIONAL = {"normal_": "normal_functional", "rrelu_with_noise": "rrelu_with_noise_functional"}
_FUNCTIONAL["rrelu_with_noise_"] = _FUNCTIONAL["rrelu_with_noise"]


def _fixed(distribution: str, like: Array) -> Array:
    """Numbers that depend only on how many there are."""
    generator = np.random.default_rng(math.prod(like.shape))
    if distribution == "bits":
        return jnp.asarray(generator.integers(2**32, size=like.shape, dtype=np.uint32))
    draw = generator.random if distribution == "uniform" else generator.standard_normal
    return jnp.asarray(draw(like.shape, np.float32), like.dtype)


FIXED_DRAWS = {f"hlocall.{name}": functools.partial(_fixed, name) for name in ("uniform", "normal", "bits")}


class FixedDraws(TorchDispatchMode):
    """Gives each random op the result of its rule, under the lowerings `FIXED_DRAWS`.

    This acts below autograd, so the gradients are still PyTorch's own.
    """

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = _FUNCTIONAL.get(op._opname, op._opname.removesuffix("_"))
        function = RULES.get(f"{op.namespace}::{name}")
        if getattr(function, "__module__", None) != draws.__name__ or torch.Tag.nondeterministic_seeded not in op.tags:
            return op(*args, **kwargs or {})
        leaves, tree = jax.tree.flatten(bind(op, args, kwargs or {}))
        arrays = [as_numpy(x) for x in leaves if isinstance(x, torch.Tensor)]
        with torch.random.fork_rng(devices=[]):
            result = op(*args, **kwargs or {})
        targets = [result, args[1]] if name.startswith("rrelu") else result  # Its backward reads the noise.
        descriptions = tuple(like(x, None) if isinstance(x, torch.Tensor) else x for x in leaves)
        outs = tuple(like(x, None) for x in jax.tree.leaves(targets))
        with jax.enable_x64(True):
            values = _as_module(function, outs, tree, descriptions)(*arrays)
        for target, value in zip(jax.tree.leaves(targets), jax.tree.leaves(values), strict=True):
            wide = np.array(value, np.float32 if target.is_floating_point() and target.itemsize < 4 else None)
            target.copy_(torch.from_numpy(wide))
        return result


@functools.lru_cache(64)
def _as_module(function: Callable[..., Any], outs: Any, tree: Any, descriptions: Any) -> Callable[..., Any]:
    def run(*arrays: Array) -> list[Array]:
        given = iter(arrays)
        args, kwargs = tree.unflatten([next(given) if isinstance(x, jax.ShapeDtypeStruct) else x for x in descriptions])
        with collecting_conditions():
            values = jax.tree.leaves(function(outs if len(outs) > 1 else outs[0], *args, **kwargs))
        return [convert(x, out.dtype).reshape(out.shape) for x, out in zip(values, outs, strict=True)]

    exported = export(run, [x for x in descriptions if isinstance(x, jax.ShapeDtypeStruct)])
    used = {name: draw for name, draw in FIXED_DRAWS.items() if f"@{name}(" in exported.mlir_module()}
    return hlocall.load(exported, lowerings=used, vjp=False)
