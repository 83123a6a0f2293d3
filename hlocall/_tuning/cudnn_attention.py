"""JAX's fused attention, for the GPUs that have it: on any mesh, and under `vmap`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.sharding import PartitionSpec

from hlocall._jax import compat
from hlocall._jax.sharding import MeshAxes, automatic_mesh

_OLDEST_GPU = 8.0  # A compute capability: Ampere's.


def _attend(q: Array, k: Array, v: Array, **settings: Any) -> Array:
    return jax.nn.dot_product_attention(q, k, v, implementation="cudnn", **settings)


def _has_kernel(context: Any) -> bool:
    """An exported module may later run on an older GPU."""
    if context.platforms != ("cuda",) or context.lowering_parameters.for_export or context.backend is None:
        return False
    if not all(float(getattr(gpu, "compute_capability", 0)) >= _OLDEST_GPU for gpu in context.backend.devices()):
        return False
    try:
        jax.eval_shape(_attend, *[jax.ShapeDtypeStruct((1, 128, 1, 64), jnp.bfloat16)] * 3)
    except (RuntimeError, NotImplementedError):  # cuDNN is missing, or too old for this GPU.
        return False
    return True


def find_kernel(context: Any, axes: MeshAxes, batch: int, heads: int, scale: float) -> Callable[..., Array] | None:
    """A function of `is_causal, q, k, v`, each `[batch, length, heads, size]`, or None. `heads` counts those of `k`.

    XLA cannot partition the kernel. So each axis of the mesh must split the batch, or else the heads.
    """
    devices = compat.automatic_devices(context)
    if not _has_kernel(context) or devices is None:
        return None
    if math.prod(dict(axes).values()) != devices or not axes:  # The arguments' types do not tell the mesh.
        axes = (("batch", common := math.gcd(batch, devices)), ("heads", devices // common)) if devices else ()
    left, names = [batch, heads], list[list[str]]([[], []])
    for name, size in axes:
        if left[side := int(left[0] % size > 0)] % size:
            return None
        left[side] //= size
        names[side].append(name)

    def launch(f: Callable[..., Any]) -> Callable[..., Any]:
        if axes:
            spec = PartitionSpec(tuple(names[0]) or None, None, tuple(names[1]) or None)
            f = jax.shard_map(f, mesh=automatic_mesh(axes), in_specs=spec, out_specs=spec, check_vma=False)
        return _with_batch_for_vmap(f)

    def kernel(is_causal: bool, *args: Array) -> Array:
        # Both run the forward kernel that training uses, so XLA keeps one of the two calls.
        vjp = functools.partial(jax.vjp, functools.partial(_attend, scale=scale, is_causal=is_causal))
        value, pull = launch(lambda *qkv: vjp(*qkv)[0]), launch(lambda y, *qkv: vjp(*qkv)[1](y))
        function = jax.custom_vjp(lambda *qkv: value(*qkv))
        function.defvjp(lambda *qkv: (value(*qkv), qkv), lambda qkv, y: pull(y, *qkv))
        return function(*args)

    return kernel


def _with_batch_for_vmap(f: Callable[..., Any]) -> Callable[..., Any]:
    """`f`, where a mapped axis joins the batch as its minor part."""
    function = custom_vmap(lambda *args: f(*args))

    @function.def_vmap
    def mapped(size: int, is_mapped: list[bool], *args: Array) -> Any:
        stacks = (x if flag else lax.broadcast(x, [size]) for x, flag in zip(args, is_mapped, strict=True))
        results = function(*(lax.collapse(x.swapaxes(0, 1), 0, 2) for x in stacks))
        results = jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[1:]).swapaxes(0, 1), results)
        return results, jax.tree.map(lambda x: True, results)

    return function
