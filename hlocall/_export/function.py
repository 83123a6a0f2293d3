"""`export`: from a JAX function to StableHLO text."""

import contextlib
import inspect
import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optree
from jaxlib.mlir import ir

from hlocall._errors import BindingError, ShapeError
from hlocall._export import portable
from hlocall._export.rules import lower_with_rules
from hlocall._export.structure import template_of
from hlocall._ir import Path
from hlocall._jax.utils import is_key
from hlocall._module import trees
from hlocall._module.module import Layout
from hlocall._module.signature import check_layout
from hlocall._module.trees import Leaf, flatten
from hlocall._module.type_rules import as_numpy
from hlocall._reading.names import PATH_ATTRIBUTE, STRUCTURE_ATTRIBUTE


def export(f: Callable[..., Any], *example_args: Any, layout: Layout = "row", vjp: bool = True) -> str:
    """Lower a JAX function to StableHLO text that any runtime can call, with flat arrays in and out.

    Args:
        f: A function that `jax.jit` can trace. What it closes over becomes constants of the module.
        example_args: Arguments as `hlo_call` takes them, in which a `jax.ShapeDtypeStruct` may stand for an array.
            Each leaf, used or not, becomes one parameter, named by its path.
        layout: "col" reverses the axes of every parameter and result, as a column-major producer would.
        vjp: Whether the text keeps the gradient of `f`: `stop_gradient` and `jax.checkpoint` to every order, and custom
            rules to the second. Other runtimes ignore those marks.

    Returns:
        Text for which `hlo_call(text, *example_args, layout=layout)` gives the leaves of `f(*example_args)`.

    Raises:
        HloCallError: If an argument is not an array, or `f` holds a host callback or a `shard_map`.

    Warns:
        UserWarning: If the text holds a kernel of one device, or an op that only a recent StableHLO knows.

    Examples:
        ```python
        import jax
        import hlocall

        text = hlocall.export(lambda x: x * jax.lax.stop_gradient(x), 0.0)
        print("stablehlo.multiply" in text)  # True
        print(jax.grad(hlocall.load(text))(3.0))  # 3.0
        ```
    """
    check_layout(layout)
    if not callable(f):
        raise BindingError(f"export takes a function first, not a {type(f).__name__}.")
    leaves, tree = flatten((trees.opened(example_args), {}))
    places, roots = Leaf.all_of(tree), _argument_names(f, len(example_args))

    def flat(*arrays: jax.Array) -> Any:
        results = f(*_restored(example_args, tree.unflatten(arrays)[0]))
        return trees.opened((results,))[0]

    likes = [_like(leaf, place.where) for leaf, place in zip(leaves, places, strict=True)]
    paths = [Path(roots[place.argument or 0], place.keys) for place in places]
    return export_flat(
        flat, getattr(f, "__name__", "function"), likes, paths, layout == "col", vjp, roots[: len(example_args)]
    )


def export_flat(
    f: Callable[..., Any],
    name: str,
    likes: list[Any],
    paths: list[Any],
    is_column_major: bool,
    vjp: bool = False,
    arguments: Sequence[str] = (),
    module_name: str | None = None,
) -> str:
    """Export a function from arrays, with the shapes and types of `likes`, to a pytree of arrays."""
    structure: dict[str, Any] = {"arguments": arguments}

    def in_layout(x: Any) -> jax.Array:
        return jnp.transpose(x) if is_column_major else x

    def outward(x: Any) -> jax.Array:
        return in_layout(jax.random.key_data(x) if is_key(x) else jnp.asarray(x))

    def inward(x: jax.Array, like: Any) -> jax.Array:
        if not is_key(like):
            return in_layout(x)
        return jax.random.wrap_key_data(in_layout(x), impl=jax.random.key_impl(jnp.zeros((), like.dtype)))

    def main(*parameters: jax.Array) -> list[jax.Array]:
        structure["results"] = template_of(results := f(*map(inward, parameters, likes)))
        return list(map(outward, jax.tree.leaves(results)))

    with jax.disable_jit(False):
        declared = jax.eval_shape(lambda *xs: list(map(outward, xs)), *likes)
        module, caveats = (lower_with_rules if vjp else portable.lower)(portable.named(name, main), declared)
    for caveat in dict.fromkeys(caveats):
        warnings.warn(caveat, stacklevel=3)
    with module.context:
        entry = ir.SymbolTable(module.operation)["main"]
        tables: list[Any] = [
            {PATH_ATTRIBUTE: ir.StringAttr.get(json.dumps([p.root, *p.keys]))} if p else {} for p in paths
        ]
        entry.attributes["arg_attrs"] = ir.ArrayAttr.get(list(map(ir.DictAttr.get, tables)))
        entry.attributes[STRUCTURE_ATTRIBUTE] = ir.StringAttr.get(json.dumps(structure))
        if module_name is not None:
            module.operation.attributes["sym_name"] = ir.StringAttr.get(module_name)
        if "res_attrs" in entry.attributes:  # They would name the results by their places in our own list.
            del entry.attributes["res_attrs"]
        module.operation.verify()
        return str(module)


def _like(leaf: Any, where: str) -> jax.ShapeDtypeStruct:
    """A leaf's shape and type. Its sharding stays behind."""
    is_known = isinstance(leaf, jax.Array | jax.ShapeDtypeStruct) or type(leaf) in (bool, int, float, complex)
    try:
        aval = jax.typeof(leaf if is_known else as_numpy(leaf, where))
    except OverflowError as error:
        raise ShapeError(f"{where} does not fit an integer of JAX's: {error}") from None
    if not all(isinstance(size, int) for size in aval.shape):
        raise ShapeError(f"{where} has the symbolic shape {aval.shape}. Give fixed sizes, or use jax.export.")
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)


def _argument_names(f: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = inspect.signature(f).parameters.values()
    except (TypeError, ValueError):  # Some built-in functions have no signature.
        parameters = ()  # type: ignore[assignment]
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return names + [f"arg{i}" for i in range(len(names), count)]


def _contents(container: Any) -> list[tuple[Any, int]]:
    items = container.items() if isinstance(container, Mapping) else enumerate(container)
    return [(key, id(item)) for key, item in items]


def _restored(example: Any, opened: Any) -> Any:
    """The arrays of `opened` in the containers of `example`, whose dicts keep their order, as in a plain call."""

    def restore(container: Any, part: Any) -> Any:
        if not isinstance(part, Mapping | list | tuple):
            return part
        if isinstance(container, Mapping):
            plain: Any = {key: _restored(container[key], part[key]) for key in container}
        elif optree.tree_is_leaf(container):
            plain = list(map(_restored, container, part))
        else:
            children, metadata, _, rebuild = optree.tree_flatten_one_level(container)
            parts = part.values() if isinstance(part, Mapping) else part
            return rebuild(metadata, list(map(_restored, children, parts)))
        # Not every class is made from its contents: an NpzFile is made from a file.
        with contextlib.suppress(Exception):
            if _contents(rebuilt := type(container)(plain)) == _contents(plain):
                return rebuilt
        return plain

    return jax.tree.map(restore, example, opened, is_leaf=lambda node: type(node) is dict)
