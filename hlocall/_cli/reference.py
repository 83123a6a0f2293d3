"""Runs the original module with XLA alone, in a child process: XLA aborts on some modules, and calls what they name."""

import collections
import contextlib
import functools
import multiprocessing
import os
import re
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.extend.backend
import numpy as np
from jax.extend.mlir import refine_polymorphic_shapes
from jaxlib.mlir import ir

from hlocall._jax import jaxlib_compat
from hlocall._module.bundle import Bundle
from hlocall._reading.from_mlir import operations

Place = tuple[str, int]  # An op of one function: its name, and how many of that name come before it.


class CannotRun(Exception):
    """XLA alone cannot run the module, for the reason given."""


class _Function(NamedTuple):
    source: bytes
    name: str
    # What a saved module records of an `Exported` or a `Lowered`: the arguments that @main takes, and its platforms.
    kept: tuple[int, ...] | None
    platforms: tuple[str, ...]


def place_of(name: str, counts: collections.Counter[str]) -> Place:
    counts[name] += 1
    return name, counts[name] - 1


def results(bundle: Bundle, inputs: Sequence[np.ndarray], places: Sequence[Place] = ()) -> list[np.ndarray]:
    """The function's results, or those of the ops at `places`."""
    source, signature = bundle.program.source.content, bundle.program.jax_signature
    if bundle.lifts or bundle.float_type or (signature and signature.constants):
        raise CannotRun("it has only the source, to which hoisted constants, lift_weights or astype make a change")
    recorded = (signature.kept, signature.platforms) if signature else (None, ())
    function = _Function(source.encode() if isinstance(source, str) else source, bundle.function.name, *recorded)
    try:
        _child().send((function, inputs, places))
        answer = _child().recv()
    except (EOFError, OSError):
        _child.cache_clear()
        raise CannotRun("it crashed") from None
    if isinstance(answer, str):
        raise CannotRun(answer)
    return answer


@functools.cache
def _child() -> Any:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    context.Process(target=_serve, args=(theirs,), daemon=True).start()
    theirs.close()
    return ours


def _serve(pipe: Any) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    parent: Any = multiprocessing.parent_process()
    threading.Thread(target=lambda: (parent.join(), os._exit(1)), daemon=True).start()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)
    # jaxlib loads LAPACK when it first lowers a call to it, and crashes if a module calls it before that.
    jax.jit(jax.lax.linalg.cholesky).lower(np.eye(1))
    with contextlib.suppress(EOFError):
        while True:
            pipe.send(_answer(*pipe.recv()))


def _answer(function: _Function, inputs: Sequence[np.ndarray], places: Sequence[Place]) -> list[np.ndarray] | str:
    """The results, or why there are none."""
    try:
        executable, fill = _compiled(function, tuple(x.shape for x in inputs), tuple(places))
        return list(map(np.asarray, executable.execute([jax.device_put(x) for x in fill(inputs)])))
    except Exception as error:
        first = re.search(r"error: (?:\S*:\d+:\d+: )?(.*)", str(error))  # Of MLIR's many lines.
        return (first[1] if first else str(error)).split("\n")[0].split(". ")[0].strip()[:300]


@functools.lru_cache(1)
def _compiled(function: _Function, shapes: Any, places: tuple[Place, ...]) -> tuple[Any, Any]:
    """The executable, and a function from the inputs as hlocall takes them to the arguments of that."""
    with jaxlib_compat.new_context(), ir.Location.unknown():
        source, func, kept, platforms = function
        module, exported = _parse(source)
        if exported is not None:
            kept, platforms = exported.module_kept_var_idx, exported.platforms
        if any(op.name == "mhlo.bitcast" for op in operations(module.operation)):
            raise CannotRun("it would choose new layouts, and so change what a bitcast gives")
        entry = _make_entry(module, func)
        arguments = list(entry.regions[0].blocks[0].arguments)
        if kept is None or func != "main":
            kept, platforms = tuple(range(len(shapes))), ()
        platform = platforms.index("cpu") if "cpu" in platforms else 0
        leading = [np.asarray(platform, f"i{a.type.element_type.width // 8}") for a in arguments[: -len(kept) or None]]
        is_dynamic = any(not argument.type.has_static_shape for argument in arguments)
        for argument, i in zip(arguments[len(leading) :], kept, strict=True):
            _fix_shape(argument, shapes[i])
        _set_results(entry, places)
        code: Any = _without_resources(str(module))
    if is_dynamic:
        code = refine_polymorphic_shapes(code.encode(), enable_shape_assertions=True, validate_static_shapes=True)
    client = jax.extend.backend.get_backend("cpu")
    options = jax.extend.backend.get_compile_options(num_replicas=1, num_partitions=1)
    executable = client.compile_and_load(code, client.devices()[:1], options)
    return executable, lambda inputs: [*leading, *(inputs[i] for i in kept)]


def _parse(source: bytes) -> tuple[ir.Module, Any]:
    """The module as jaxlib alone reads it, and the `Exported` that held it, if one did."""
    exported = None
    if not source.startswith(b"ML\xefR"):
        if b"\0" not in source[:64] and not re.match(rb"\n.{1,200}?\x12", source, re.DOTALL):
            text = source.decode("utf-8-sig")
            if not re.search(r"^\s*(HloModule|ENTRY)\s", text, re.MULTILINE):
                return _without_vhlo(ir.Module.parse(text)), None
            source = jaxlib_compat.hlo_text_to_proto(text)
        if source.startswith(b"\n"):
            source = jaxlib_compat.hlo_to_stablehlo(source)
        else:
            exported = jax.export.deserialize(bytearray(source))
            source = exported.mlir_module_serialized
    if b"StableHLO_v" in source[:32]:
        return jaxlib_compat.deserialize_portable_artifact(source, context=ir.Context.current), exported
    return _without_vhlo(ir.Module.parse(source)), exported


def _without_vhlo(module: ir.Module) -> ir.Module:
    """VHLO comes as text, or as an artifact too old to say that it is one."""
    if not any(view.operation.name.startswith("vhlo.") for view in module.body.operations):
        return module
    return jaxlib_compat.deserialize_portable_artifact(jaxlib_compat.to_bytecode(module), context=module.context)


def _make_entry(module: ir.Module, func: str) -> Any:
    """Make `func` the module's @main, and drop the annotations of Enzyme's that XLA cannot parse."""
    for op in operations(module.operation):
        for name in [name for name in op.attributes if name.startswith("enzyme")]:
            del op.attributes[name]
    symbols = ir.SymbolTable(module.operation)
    entry: Any = symbols[func]
    if func != "main":
        if "main" in symbols:
            symbols["main"].attributes["sym_name"] = ir.StringAttr.get("hlocall.main")
            ir.SymbolTable.replace_all_symbol_uses("main", "hlocall.main", module.operation)
        entry = entry.clone(ir.InsertionPoint(module.body))  # Its callers need it as it is.
        entry.attributes["sym_name"] = ir.StringAttr.get("main")
    for view in module.body.operations:
        if view.operation.name == "func.func":
            view.attributes["sym_visibility"] = ir.StringAttr.get("public" if view == entry else "private")
    for name in {"arg_attrs", "res_attrs"}.intersection(entry.attributes):
        del entry.attributes[name]
    return entry


def _fix_shape(argument: Any, shape: Sequence[int]) -> None:
    """The ops that use it go on seeing its dynamic type, until shapes are refined."""
    if not (dynamic := argument.type).has_static_shape:
        argument.set_type(ir.RankedTensorType.get(shape, dynamic.element_type))
        cast = ir.Operation.create(
            "stablehlo.convert", [dynamic], [argument], ip=ir.InsertionPoint.at_block_begin(argument.owner)
        )
        argument.replace_all_uses_except(cast.result, cast.operation)


def _without_resources(text: str) -> str:
    """XLA takes only constants that are written in place. The first four bytes of a resource are its alignment."""
    code, _, section = text.partition("\n{-#\n")
    resources = dict(re.findall(r'^ *(.*?): "0x\w{8}(\w*)"', section, re.MULTILINE))
    return re.sub(r"dense_resource<([^>]*)>", lambda match: f'dense<"0x{resources[match[1]]}">', code)


def _set_results(entry: Any, places: Sequence[Place]) -> None:
    block = entry.regions[0].blocks[0]
    *ops, terminator = (view.operation for view in block.operations)
    counts: collections.Counter[str] = collections.Counter()
    by_place = {place_of(op.name, counts): op for op in ops}
    values = [result for place in places for result in by_place[place].results] or list(terminator.operands)
    terminator.erase()
    ir.Operation.create("func.return", operands=values, ip=ir.InsertionPoint(block))
    type = ir.FunctionType.get([argument.type for argument in block.arguments], [value.type for value in values])
    entry.attributes["function_type"] = ir.TypeAttr.get(type)
