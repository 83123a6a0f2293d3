"""jaxlib's private names, and all that differs between its versions. The reader's process uses it without JAX.

A private name is looked up when it is first used, so that one which has moved breaks only the feature that needs it.
"""

import contextlib
import functools
import io
import pkgutil
from collections.abc import Callable
from typing import Any

import jaxlib
from jaxlib.mlir import ir

from hlocall._errors import UnsupportedError


@functools.cache
def private(name: str, otherwise: Any = None) -> Any:
    """The object "module:attribute" of JAX or jaxlib."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        if otherwise is not None:
            return otherwise
        raise UnsupportedError(
            f"This needs {name}, which JAX {jaxlib.__version__} does not have. Upgrade hlocall, or use an older JAX."
        ) from error


def private_function(name: str, otherwise: Any = None) -> Callable[..., Any]:
    return lambda *args, **kwargs: private(name, otherwise)(*args, **kwargs)


_LIBRARIES = "jaxlib.mlir._mlir_libs"
deserialize_portable_artifact = private_function("jaxlib._jax:mlir.deserialize_portable_artifact")
hlo_to_stablehlo = private_function("jaxlib._jax:mlir.hlo_to_stablehlo")


@functools.cache
def _empty_artifact() -> bytes:
    return private(f"{_LIBRARIES}._stablehlo:serialize_portable_artifact_str")("module {}", "1.0.0")


def new_context() -> ir.Context:
    """A context for one module, as a context keeps every constant that it ever read."""
    context, registry = ir.Context(), ir.DialectRegistry()
    context.enable_multithreading(False)
    context.allow_unregistered_dialects = True
    private(f"{_LIBRARIES}._jax_mlir_ext:register_dialects")(registry)
    context.append_dialect_registry(registry)
    private(f"{_LIBRARIES}._stablehlo:register_dialect")(context)
    # A module that uses none of these dialects is read without them.
    for name in "_mlirHlo:register_mhlo_dialect", "_chlo:register_dialect", "_sdy:register_dialect":
        with contextlib.suppress(UnsupportedError):
            private(f"{_LIBRARIES}.{name}")(context)
    context.load_all_available_dialects()
    with contextlib.suppress(UnsupportedError):  # jaxlib has no binding for `quant`, but loads it to read an artifact.
        deserialize_portable_artifact(_empty_artifact(), context=context)
    return context


def to_bytecode(module: Any) -> bytes:
    module.operation.write_bytecode(stream := io.BytesIO())
    return stream.getvalue()


def hlo_text_to_proto(text: str) -> bytes:
    home = private("jaxlib.xla_client:hlo", otherwise=False) or private("jaxlib._jax")
    return home.hlo_module_from_text(text).as_serialized_hlo_module_proto()
