"""`hlo_call` and `load`."""

import warnings
from collections.abc import Sequence
from typing import Any, Literal

from hlocall._linking import Lowerings, link_warnings
from hlocall._module.loading import Request
from hlocall._module.module import Layout, Module, loaded
from hlocall._reading import Source


def hlo_call(
    text: Source,
    *args: Any,
    layout: Layout | None = None,
    func: str = "main",
    names: Sequence[str] | None = None,
    lowerings: Lowerings | None = None,
    vjp: Source | Literal[False] | None = None,
    rng: Any = None,
) -> Any:
    """Call a StableHLO module as a JAX function: `load(text, ...)(*args, rng=rng)`.

    `args` are pytrees of JAX arrays, NumPy arrays, Python scalars or anything with `__array__`. Their leaves go to the
    module's parameters by name where both have one, and otherwise in order. One result comes back as an array, and
    several as a tuple.
    """
    return _load(text, layout, func, names, lowerings, vjp)(*args, rng=rng)


def load(
    text: Source,
    *,
    layout: Layout | None = None,
    func: str = "main",
    names: Sequence[str] | None = None,
    lowerings: Lowerings | None = None,
    vjp: Source | Literal[False] | None = None,
) -> Module:
    """Read a module once, to call it many times.

    Args:
        text: StableHLO, MHLO or HLO text; the bytes of those, of MLIR bytecode, a portable artifact, an
            `HloModuleProto` or a serialised `jax.export.Exported`; a `Path` to such a file; an `Exported`; or a
            `Lowered`.
        layout: "row" (or None) passes arrays as they are. "col" reverses the axes of every argument and result, for a
            module from a column-major producer such as Julia.
        func: The function to call. If there is no "main", the only public function serves.
        names: The names of the module's parameters, in order, in place of any that it records.
        lowerings: JAX functions that replace ops, by op name, custom-call target, composite name or "@function". Each
            is called as `fn(*operands, **config)`.
        vjp: Where the derivative comes from. None is the pullback that the source records, or else the ops. A source is
            that module: from the inputs and a cotangent for each floating result, to a gradient for each floating
            input. False is the ops, with no warning where they may have lost a rule of the producer's.

    Raises:
        HloCallError: If the source is not a whole, valid module, or holds ops that cannot run.
    """
    return _load(text, layout, func, names, lowerings, vjp)


def _load(text: Source, layout: Any, func: Any, names: Any, lowerings: Any, vjp: Any) -> Module:
    request = Request.of(text, layout, func, names, lowerings, vjp)
    module, notes = loaded.get(request.key(), lambda: _with_warnings(request), request.source.size)
    for note in notes:
        warnings.warn(note, stacklevel=3)
    return module


def _with_warnings(request: Request) -> tuple[Module, list[str]]:
    module = Module(bundle := request.bundle())
    request.check_layout_is_known(bundle)
    programs = [bundle.program, *([bundle.vjp] if bundle.vjp else [])]
    return module, link_warnings([program.function.body for program in programs], request.lowerings)
