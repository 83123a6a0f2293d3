"""Lowers a traced function to a module that needs no JAX, and no particular device, to run."""

import hashlib
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jaxlib.mlir import ir

from hlocall._errors import UnsupportedError
from hlocall._jax import compat
from hlocall._jax.jaxlib_compat import to_bytecode
from hlocall._reading.from_mlir import operations, symbol_name
from hlocall._reading.names import PULLBACK_ATTRIBUTE

# JAX has no rules for a platform of this name, so every primitive takes the rule that is not any one device's.
_NO_PLATFORM = "portable"
# Custom calls that XLA itself expands, on every device.
_EXPANDED = {"ApproxTopK", "ProductOfElementaryHouseholderReflectors", "Qr"}
_PULLBACK_PREFIX = "vjp."
_PLACEMENTS = {"sdy.sharding_constraint", "sdy.reshard", "@Sharding", "@LayoutConstraint", "@annotate_device_placement"}
_PLACEMENT_ATTRIBUTES = {"sdy.sharding", "sdy.sharding_rule", "mhlo.sharding", "mhlo.memory_kind"}


def lower(function: Callable[..., Any], avals: Sequence[Any]) -> tuple[ir.Module, list[str]]:
    """The module, and a sentence for each way in which it is still not portable."""
    likes = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in avals]
    traced = jax.jit(function, keep_unused=True).trace(*likes)
    try:
        module = compat.lower_for_export(traced, _NO_PLATFORM)
    except (NotImplementedError, ValueError):  # Some primitive has only rules for real devices.
        module = compat.lower_for_export(traced, jax.export.default_export_platform())
    # Other runtimes never call a pullback.
    functions = [op for op in module.body.operations if not symbol_name(op).startswith(_PULLBACK_PREFIX)]
    names = {_name(op) for function in functions for op in operations(function.operation)}
    if any(name.startswith("@") and "callback" in name for name in names) or names & {"stablehlo.send"}:
        raise UnsupportedError(
            "The function calls back into Python, which no other process could do. "
            "Take out its jax.debug.print, pure_callback or io_callback."
        )
    if names & {"sdy.manual_computation", "@SPMDFullToShardShape"}:
        raise UnsupportedError("The function holds a shard_map, which needs its mesh. Export the function inside it.")
    _unshard(module)
    caveats = []
    if kernels := sorted(name for name in names - _PLACEMENTS if name.startswith("@") and name[1:] not in _EXPANDED):
        caveats.append(
            f"The exported module is tied to one device: it calls {', '.join(kernels)}, so it runs only where those "
            "kernels are registered with XLA. hlo_call runs jaxlib's own kernels anywhere."
        )
    if recent := sorted(names & compat.RECENT_OPS):
        caveats.append(f"The exported module holds {', '.join(recent)}, which only a recent StableHLO can parse.")
    return module, caveats


def add_pullbacks(module: ir.Module, pullbacks: Sequence[ir.Module], attribute: str = PULLBACK_ATTRIBUTE) -> None:
    """Move a pullback of @main into the module, then that pullback's own, and so on. Each function names the next."""
    # Merging modules renames a function whose name is taken. By the digest, the taken name is then an equal function's.
    digest = hashlib.sha256("".join(map(str, [attribute, *pullbacks])).encode()).hexdigest()[:16]
    with module.context, ir.Location.unknown():
        primal = ir.SymbolTable(module.operation)["main"]
        for order, pullback in enumerate(pullbacks, 1):
            source, prefix = ir.Module.parse(to_bytecode(pullback)), f"{_PULLBACK_PREFIX}{digest}.{order}."
            functions = list(source.body.operations)
            for function in functions:
                ir.SymbolTable.replace_all_symbol_uses(name := symbol_name(function), prefix + name, source.operation)
                ir.SymbolTable.set_symbol_name(function, prefix + name)
                ir.SymbolTable.set_visibility(function, "private")
            for function in functions:
                module.body.append(function)
            primal.attributes[attribute] = ir.FlatSymbolRefAttr.get(f"{prefix}main")  # So it is no dead code.
            primal = ir.SymbolTable(module.operation)[f"{prefix}main"]
            attribute = PULLBACK_ATTRIBUTE


def identifier(name: str) -> str:
    return re.sub(r"\W", "", name, flags=re.ASCII)


def named(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """A new function, after which JAX names a module. No cache of JAX's outlives it."""

    def renamed(*args: Any) -> Any:
        return function(*args)

    renamed.__name__ = identifier(name)
    return renamed


def _name(op: Any) -> str:
    return f"@{op.attributes['call_target_name'].value}" if op.name == "stablehlo.custom_call" else op.name


def _unshard(module: ir.Module) -> None:
    """Drop the hints of where arrays live. They change no value, and name devices that the reader may not have."""
    with module.context:
        for op in reversed(list(operations(module.operation))):
            if (name := _name(op)) in _PLACEMENTS or name == "sdy.mesh":
                for result, operand in zip(op.results, op.operands, strict=False):
                    result.replace_all_uses_with(operand)
                op.erase()
                continue
            for key in _PLACEMENT_ATTRIBUTES.intersection(op.attributes):
                del op.attributes[key]
            for key in {"arg_attrs", "res_attrs"}.intersection(op.attributes):
                kept = ({x.name: x.attr for x in t if x.name not in _PLACEMENT_ATTRIBUTES} for t in op.attributes[key])
                op.attributes[key] = ir.ArrayAttr.get(list(map(ir.DictAttr.get, kept)))
        module.operation.attributes["mhlo.num_partitions"] = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), 1)
