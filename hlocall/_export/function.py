"""`export`: from a JAX function to StableHLO text."""

import json
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxlib.mlir import ir

from hlocall._errors import BindingError, ShapeError
from hlocall._export import portable
from hlocall._export.rules import lower_with_rules
from hlocall._export.structure import template_of
from hlocall._ir import Path
from hlocall._jax.utils import is_key
from hlocall._module import trees
from hlocall._module.module import Layout
from hlocall._module.signature import check_layout, positional_parameters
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
    places, names = Leaf.all_of(tree), positional_parameters(f)
    roots = [names[i] if i < len(names) else f"arg{i}" for i in range(len(example_args))]

    def flat(*arrays: jax.Array) -> Any:
        results = f(*trees.restored(example_args, tree.unflatten(arrays)[0]))
        return trees.opened((results,))[0]

    likes = [_like(leaf, place.where) for leaf, place in zip(leaves, places, strict=True)]
    paths = [Path(roots[place.argument or 0], place.keys) for place in places]
    return export_flat(flat, getattr(f, "__name__", "function"), likes, paths, layout == "col", vjp, roots)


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
