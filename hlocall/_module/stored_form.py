"""A bundle as named fields of built-in types. Pickles and saved files hold these fields, and never the IR.

Raise `FORMAT` whenever a field changes, and add a step to `_MIGRATIONS`: every earlier format must go on opening.
"""

import hashlib
import json
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from hlocall._errors import ReadError
from hlocall._ir import Path, Type
from hlocall._linking import Lowerings
from hlocall._module import conditions
from hlocall._module.bundle import Bundle
from hlocall._module.interface import Interface
from hlocall._module.programs import Program
from hlocall._reading import identify
from hlocall._reading.jax_signatures import JaxSignature, exported_signature, lowered_signature

Fields = dict[str, Any]

FORMAT = 3
_STORED_ORDERS = 2  # A live `Exported` has pullbacks of every order, of which this many are stored.
_PLAIN_FIELDS = "layout", "names", "has_own_kinks", "float_type", "is_checkpointed"


def stored(bundle: Bundle) -> Fields:
    """The lowerings are the user's own functions, and the only field that is not data."""
    return {
        "format": FORMAT,
        "program": _stored_program(bundle.program, _STORED_ORDERS if bundle.vjp is None else 0),
        "vjp": bundle.vjp and _stored_program(bundle.vjp, _STORED_ORDERS - 1),
        "lowerings": bundle.program.lowerings,
        "lifts": tuple(tuple((name, tuple(marks)) for name, marks in lift.items()) for lift in bundle.lifts),
        "interface": bundle.interface and bundle.interface._asdict(),
        **{name: getattr(bundle, name) for name in _PLAIN_FIELDS},
    }


def restored(fields: Fields) -> Bundle:
    if fields["format"] > FORMAT:
        raise ReadError(
            f"This Module was stored in format {fields['format']} by a newer hlocall, and this one reads formats up "
            f"to {FORMAT}. Upgrade hlocall."
        )
    for number in range(fields["format"], FORMAT):
        fields = _MIGRATIONS[number](fields)
    return Bundle(
        _restored_program(fields["program"], fields["lowerings"]),
        fields["vjp"] and _restored_program(fields["vjp"], fields["lowerings"]),
        lifts=tuple({name: list(marks) for name, marks in lift} for lift in fields["lifts"]),
        interface=fields["interface"] and Interface(**fields["interface"]),
        **{name: fields[name] for name in _PLAIN_FIELDS},
    )


def identity(bundle: Bundle) -> tuple[str, Lowerings]:
    """Equal for bundles that would be stored alike, whatever form their sources came in."""

    def as_text(x: Any) -> str:
        return hashlib.sha256(x).hexdigest() if isinstance(x, bytes) else repr(x)

    text = json.dumps(stored(bundle) | {"lowerings": None}, default=as_text)
    return as_text(text.encode()), bundle.program.lowerings


def _stored_program(program: Program, orders: int) -> Fields:
    content, signature = program.source.content, program.jax_signature
    pullback: Any = program.stored_pullback
    # JAX cannot pickle these, and serialises an `Exported` only if each of its containers was registered for that.
    if isinstance(content, jax.export.Exported):
        pullback = program.live_pullback if orders > 0 and program.func == "main" and content.has_vjp() else None
        signature, content = exported_signature(content), bytes(content.mlir_module_serialized)
    elif isinstance(content, jax.stages.Lowered):
        signature, content = lowered_signature(content), content.as_text(debug_info=True)
    return {
        "source": content,
        "func": program.func,
        "signature": signature and _stored_signature(signature),
        # The pullback, or the reason why JAX could not build it.
        "pullback": _stored_program(pullback, orders - 1) if isinstance(pullback, Program) else pullback,
    }


def _restored_program(fields: Fields, lowerings: Lowerings) -> Program:
    if not isinstance(fields["source"], str | bytes):
        raise ReadError("The stored module's source is neither text nor bytes.")
    signature, pullback = fields["signature"] and _restored_signature(**fields["signature"]), fields["pullback"]
    pullback = _restored_program(pullback, lowerings) if isinstance(pullback, dict) else pullback
    return Program(identify(fields["source"]), fields["func"], lowerings, signature, pullback)


def _stored_signature(signature: JaxSignature) -> Fields:
    return {
        "types": tuple((type.shape, type.dtype.name) for type in signature.types),
        "paths": tuple((path.root, path.keys) for path in signature.paths),
        "kept": signature.kept,
        "constants": tuple((array.shape, array.dtype.name, array.tobytes()) for array in signature.constants),
        "platforms": signature.platforms,
    }


def _restored_signature(types: Any, paths: Any, kept: Any, constants: Any, platforms: Any) -> JaxSignature:
    return JaxSignature(
        tuple(Type(shape, np.dtype(dtype)) for shape, dtype in types),
        tuple(Path(*path) for path in paths),
        kept,
        tuple(np.frombuffer(data, dtype).reshape(shape) for shape, dtype, data in constants),
        platforms,
    )


def _from_format_1(old: Fields) -> Fields:
    return old | {"vjp": None, "pullback": None}


def _from_format_2(old: Fields) -> Fields:
    """Format 2 lists the parts of a signature and of an interface by position, and has conditions as Python text."""

    def program(old: Fields) -> Fields:
        parts = zip(("types", "paths", "kept", "constants", "platforms"), old["arguments"] or (), strict=False)
        pullback = old["pullback"] and program(old["pullback"])
        return {"source": old["source"], "func": old["func"], "signature": dict(parts) or None, "pullback": pullback}

    old = {"interface": None, "float_type": None, "is_checkpointed": False} | old  # These three may be absent.
    names = "paths", "positional", "fixed", "conditions", "outputs", "updates"
    if interface := dict(zip(names, old["interface"] or (), strict=False)):
        interface["conditions"] = tuple(map(conditions.parse, interface["conditions"]))
    return old | {
        "program": program(old),
        "vjp": old["vjp"] and program(old["vjp"]),
        "lifts": tuple(lift.items() for lift in old["lifts"]),
        "interface": interface or None,
        "has_own_kinks": bool(interface),
    }


_MIGRATIONS: dict[int, Callable[[Fields], Fields]] = {1: _from_format_1, 2: _from_format_2}
