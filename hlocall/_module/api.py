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
    """Read a module and call it: `load(text, ...)(*args, rng=rng)`.

    Recent modules are remembered, so a repeated call neither parses nor compiles again. The other options are `load`'s.

    Args:
        text: The module, in any form that `load` takes.
        args: Pytrees of JAX arrays, NumPy arrays, Python scalars or anything with `__array__`. A leaf goes to the
            parameter with its name where both have names, and otherwise to the next parameter in order.
        rng: A JAX key for the numbers that the module draws without a seed of its own, as dropout does.

    Returns:
        An array if the module has one result, and otherwise a tuple of arrays.

    Examples:
        ```python
        import jax
        from hlocall import hlo_call

        text = (
            "func.func @main(%x: tensor<f32>) -> tensor<f32> {"
            "  %0 = stablehlo.multiply %x, %x : tensor<f32>"
            "  return %0 : tensor<f32>"
            "}"
        )
        print(hlo_call(text, 3.0))  # 9.0
        print(jax.grad(lambda x: hlo_call(text, x))(3.0))  # 6.0
        ```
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
        text: The module. A string is StableHLO, MHLO or HLO text. Bytes are such text, MLIR bytecode, a portable
            artifact, an `HloModuleProto`, a serialised `jax.export.Exported`, or what `Module.save` wrote. A
            `pathlib.Path` is a file of any of those. An `Exported` or a `Lowered` is taken as it is.
        layout: `"row"` passes arrays as they are. `"col"` reverses the axes of every argument and result, for a
            column-major producer. The default is `"row"`, except that a module from Reactant needs a choice.
        func: The function to call. If there is no `main`, the only public function serves.
        names: The names of the module's parameters, in order, in place of any names that it records.
        lowerings: JAX functions that replace ops, by op name, custom-call target, composite name or `"@function"`.
            Each is called as `fn(*operands, **config)`.
        vjp: Where the gradient comes from. `None` takes the rules that the source records, or else the ops. `False`
            takes the ops, even where they show signs of a lost rule. A second module is the pullback: from the inputs
            and a cotangent for each floating result, to a gradient for each floating input.

    Raises:
        HloCallError: If the source is not a whole, valid module, or holds ops that cannot run.

    Examples:
        ```python
        import jax
        import hlocall

        text = jax.jit(lambda a, b: a - b).lower(0.0, 0.0).as_text()
        subtract = hlocall.load(text, names=["a", "b"])
        print(subtract(5.0, 3.0), subtract({"b": 3.0, "a": 5.0}))  # 2.0 2.0
        ```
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
