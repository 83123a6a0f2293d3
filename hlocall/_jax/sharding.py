"""Runs a module on arrays whose shardings are part of their types, as on a mesh with explicit axes."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

MeshAxes = tuple[tuple[str, int], ...]  # Names and sizes.


def mesh_of(avals: Sequence[Any]) -> Any:
    return next((x.sharding.mesh for x in avals if not x.sharding.mesh.empty), jax.sharding.get_abstract_mesh())


def automatic_mesh(axes: MeshAxes) -> AbstractMesh:
    return AbstractMesh(tuple(dict(axes).values()), tuple(dict(axes)), (AxisType.Auto,) * len(axes))


def partitioned_axes(args: Sequence[Array]) -> MeshAxes:
    """The axes of these arrays' mesh, if XLA has anything to partition over."""
    mesh = mesh_of(list(map(jax.typeof, args)))
    axes = tuple((name, size) for name, size in mesh.shape.items() if name not in mesh.manual_axes)
    return axes if any(size > 1 for _, size in axes) else ()


def with_automatic_axes(function: Callable[..., Any], args: Sequence[Array], results: Sequence[Any]) -> list[Array]:
    """`function(*args)`, partitioned by XLA. A module says nothing of shardings, so JAX cannot type its inside."""
    avals = list(map(jax.typeof, args))
    mesh = mesh_of(avals)
    if not mesh.explicit_axes:
        return function(*args)
    shardings = [NamedSharding(mesh, _spec(result.shape, avals)) for result in results]
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=shardings)(*args)


def _spec(shape: Sequence[int], avals: Sequence[Any]) -> PartitionSpec:
    """Split a result along each axis that is as long as a split axis of an argument, the later arguments first.

    Any choice gives the same numbers. This one keeps a batch where it is.
    """
    spec: list[Any] = [None] * len(shape)
    taken: set[str] = set()
    for aval in reversed(avals):
        for axis, names in enumerate(aval.sharding.spec):
            mesh_axes = {names} if isinstance(names, str) else set(names or ())
            fitting = [i for i, size in enumerate(shape) if size == aval.shape[axis] and spec[i] is None]
            if mesh_axes and fitting and taken.isdisjoint(mesh_axes):
                is_last = axis == aval.ndim - 1 and axis > 0
                spec[fitting[-1] if is_last else axis if axis in fitting else fitting[0]] = names
                taken |= mesh_axes
    return PartitionSpec(*spec)
