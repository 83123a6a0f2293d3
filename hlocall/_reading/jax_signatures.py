"""What an `Exported` or a `Lowered` knows of its function beyond the module: JAX drops unused arguments."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from hlocall._errors import ReadError
from hlocall._ir import DYNAMIC, Op, Origin, ParsedModule, Path, Type, Value
from hlocall._jax import compat
from hlocall._jax.utils import is_key
from hlocall._reading.names import UNKNOWN_KEY, tree_keys
from hlocall._reading.parsers import read_bytecode
from hlocall._reading.worker import DamageError, decoded


class JaxSignature(NamedTuple):
    types: tuple[Type, ...]  # Of every argument of the original function.
    paths: tuple[Path, ...]
    kept: tuple[int, ...]  # The arguments that are the last parameters of @main.
    constants: tuple[np.ndarray, ...] = ()  # The values of the parameters before those.
    platforms: tuple[str, ...] = ()


_UNREGISTERED = re.compile(r"unregistered type `(.*)`\. Use")


def read_export(data: bytes, order: int) -> ParsedModule:
    """This runs in the worker, which has none of the user's pytree classes."""
    while True:
        try:
            exported = decoded(jax.export.deserialize, bytearray(data))
        except DamageError as error:
            if (unknown := _UNREGISTERED.search(str(error))) is None:
                raise
            _register(unknown[1])
        else:
            for _ in range(order):
                exported = decoded(exported.vjp)
            parsed = read_bytecode([exported.mlir_module_serialized])
            return with_signature(parsed, decoded(exported_signature, exported), exported.has_vjp())


def _register(name: str) -> None:
    """A stand-in for a class of the exporter's. Its children come in order, but their keys are not known."""
    cls = type("StandIn", (list,), {})
    jax.tree_util.register_pytree_with_keys(
        cls, lambda node: ([(UNKNOWN_KEY, child) for child in node], None), lambda _, children: cls(children)
    )
    jax.export.register_pytree_node_serialization(
        cls, serialized_name=name, serialize_auxdata=lambda _: b"", deserialize_auxdata=lambda _: None
    )


def exported_signature(exported: jax.export.Exported) -> JaxSignature:
    types, paths = _arguments(exported.in_tree, exported.in_avals)
    return JaxSignature(types, paths, tuple(exported.module_kept_var_idx), platforms=tuple(exported.platforms))


def lowered_signature(lowered: jax.stages.Lowered) -> JaxSignature:
    # `lowered.in_avals` mixes the hoisted constants in with the arguments.
    types, paths = _arguments(lowered.in_tree, jax.tree.leaves(lowered.args_info))
    constants, kept = compat.lowered_arguments(lowered)
    arrays = (jax.random.key_data(x) if is_key(x) else x for x in constants)
    return JaxSignature(types, paths, tuple(kept), tuple(map(np.asarray, arrays)))


def _arguments(tree: Any, avals: Sequence[Any]) -> tuple[tuple[Type, ...], tuple[Path, ...]]:
    types = []
    for aval in avals:
        if is_key(aval):
            aval = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(aval.shape, aval.dtype))
        dtype = np.dtype(bool) if aval.dtype == jax.dtypes.float0 else aval.dtype  # An integer's cotangent.
        types.append(Type(tuple(size if isinstance(size, int) else DYNAMIC for size in aval.shape), dtype))
    # Each path starts with 0 for a positional argument or 1 for a keyword, and then says which.
    keys = [tree_keys(path) for path, _ in jax.tree.leaves_with_path(tree.unflatten(range(len(avals))))]
    return tuple(types), tuple(Path(str(key[1]) if key[0] else f"arg{key[1]}", key[2:]) for key in keys)


def with_signature(parsed: ParsedModule, signature: JaxSignature, has_pullback: bool = False) -> ParsedModule:
    """Give @main the parameters of the original function."""
    if (main := parsed.functions.get("main")) is None:
        raise ReadError("The exported function's module has no @main.")
    recorded = dict(zip(main.body.args, main.paths, strict=True))
    parameters = [value for value in main.body.args if value is not main.platform_index]
    expected = [*map(Type.of, signature.constants), *map(dict(enumerate(signature.types)).get, signature.kept)]
    if [value.type for value in parameters] != expected or len(set(signature.kept)) < len(signature.kept):
        raise ReadError("The exported function's arguments do not match its module's parameters.")
    kept = dict(zip(signature.kept, parameters[len(signature.constants) :], strict=True))
    args = [kept.get(i) or Value(type) for i, type in enumerate(signature.types)]
    paths = [_path(recorded.get(x), path, x in recorded) for x, path in zip(args, signature.paths, strict=True)]
    origin = Origin("a hoisted constant", main.name, None)
    ops = tuple(
        Op("hlocall.identity", (Value.of(array),), (parameter,), {}, (), origin)
        for array, parameter in zip(signature.constants, parameters, strict=False)
    )
    if main.platform_index is not None:
        args, paths = [main.platform_index, *args], [None, *paths]
    body = main.body.replace(args=tuple(args), ops=ops + main.body.ops)
    main = dataclasses.replace(main, body=body, paths=tuple(paths), hoisted=0, pullback=has_pullback)
    return dataclasses.replace(parsed, functions={**parsed.functions, "main": main}, platforms=signature.platforms)


def _path(recorded: Path | None, from_tree: Path, is_used: bool) -> Path | None:
    """Take the argument's name from the module, and its keys from the pytree, unless that holds a stand-in class."""
    if UNKNOWN_KEY in from_tree.keys and (recorded or is_used):
        return recorded
    if recorded and not from_tree.keys:  # It may be one of `*args`, which only the module numbers.
        return recorded
    return Path((recorded or from_tree).root, from_tree.keys)
