"""A module that `jax.export` made for several platforms takes their index, and branches on it.

The passes run for each platform with the index as a constant, and JAX keeps one of the results when it lowers.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from hlocall._errors import Hint, UnsupportedError
from hlocall._ir import Block, Builder, Op, Origin, Value, rewrite_everywhere
from hlocall._jax.small_primitives import new_primitive
from hlocall._ops.callbacks import nan_if

Raised = Callable[..., list[Array]]


def without_platform_index(body: Block, index: Value, names: Sequence[str]) -> Block:
    """The block that defines the index itself. `names` are the platforms, which bare text does not record."""
    if not names and any(_looks_up(block, x) for block in body.blocks() for x in block.ops if _is_table(x)):
        raise UnsupportedError(
            "The module has different code for several platforms, and its bare text does not say which is which.",
            Hint("Load the `Exported`, or what its `serialize()` gives.", "Save it with `Exported.serialize()`."),
        )
    origin = Origin("the platform index", body.name, None)
    define = Op("hlocall.identity", (Value.full(index.type, 0),), (index,), {"platforms": tuple(names)}, (), origin)
    return body.replace(args=tuple(arg for arg in body.args if arg is not index), ops=(define, *body.ops))


def _is_table(op: Op | None) -> bool:
    return bool(op and op.name == "stablehlo.case" and all(not region.ops for region in op.regions))


def _looks_up(block: Block, table: Op) -> bool:
    """One table picks among a primitive's equivalent lowerings. `lax.platform_dependent` feeds it to a second."""
    return _is_table(block.definitions.get(table.operands[0]))


def choose_platform(entry: Block, platform: str) -> Block:
    """A platform that the module was not made for gets the first one's code."""

    def choose(builder: Builder, op: Op) -> Op | None:
        if (names := op.get("platforms")) is None:
            return None
        index = Value.full(op.type, names.index(platform) if platform in names else 0)
        return op.replace(operands=(index,), attributes={})

    return rewrite_everywhere(entry, choose, "hlocall.identity")


def by_platform(names: Sequence[str], build: Callable[[str], Raised]) -> Raised:
    """`build(name)`, for the platform that JAX lowers for. Code that cannot run is an error only on its platform."""
    if len(names) < 2:
        return build("")
    functions: dict[str, Raised] = {}
    errors: dict[str, UnsupportedError] = {}
    for name in names:
        try:
            functions[name] = build(name)
        except UnsupportedError as error:
            errors[name] = error
    if not functions:
        raise errors[names[0]]

    def chosen(*args: Array) -> list[Array]:
        likes = max((jax.eval_shape(function, *args) for function in functions.values()), key=len)

        def run(name: str, *args: Array) -> list[Array]:
            if name in errors:  # The results depend on the refusal, and so do their derivatives: neither can drop it.
                zeros = [lax.full(x.shape, 0, x.dtype) for x in likes]
                return nan_if(_refusal_p.bind(sentences=errors[name].args), zeros, args)
            return [*functions[name](*args), lax.full((), 0, np.int32)][: len(likes)]  # Another may have a status.

        branches = {name: functools.partial(run, name) for name in names}
        if "cpu" in names[1:]:  # `export` lowers for a platform of this name, and a CPU's code suits that best.
            branches["portable"] = branches["cpu"]
        return lax.platform_dependent(*args, default=branches.pop(names[0]), **branches)

    return chosen


def _refuse(sentences: tuple[Any, ...]) -> Any:
    raise UnsupportedError(*sentences)


_refusal_p = new_primitive("hlocall_refusal", lambda sentences: jax.core.ShapedArray((), np.int32), run=_refuse)
