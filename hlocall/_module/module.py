"""`Module`: a linked function with a layout and names, called as a JAX function."""

import dataclasses
import functools
import os
import pathlib
import warnings
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

from hlocall import _pipeline
from hlocall._cache import CACHE_BYTES, Cache
from hlocall._errors import BindingError, UnsupportedError
from hlocall._ir import Type, is_wide
from hlocall._jax import compat, primitive, taylor_mode
from hlocall._jax.boundary import checked_results
from hlocall._jax.sharding import partitioned_axes
from hlocall._module import display, saved_files, stored_form, weights
from hlocall._module.bundle import Bundle
from hlocall._module.matching import match
from hlocall._module.signature import Entry, Signature, seen_dtype
from hlocall._module.trees import Leaf, flatten, is_array, opened
from hlocall._module.type_rules import check_key, check_types, conform
from hlocall._ops.randomness import KEY, first_rng
from hlocall._precision import FLOAT_TYPES
from hlocall._tracing import trace
from hlocall._writing import written_atomically

Layout = Literal["row", "col"]

_REMEMBERED = 32  # How many structures of arguments, and how many lists of their types, each module remembers.
loaded: "Cache[tuple[Module, list[str]]]" = Cache(CACHE_BYTES)  # What `load` gave lately, with its warnings.


class Module:
    """A module as a JAX function. Get one from `load`, `from_torch` or `from_tensorflow`.

    It is immutable and hashable, so it can be given to `jax.jit` or kept as a static field of a layer. Modules with the
    same source and options are equal. A pickle holds the source and the options, and opens in every later release.

    Examples:
        ```python
        import jax
        import hlocall

        square = hlocall.load(hlocall.export(lambda x: x * x, 0.0))
        print(square)  # <Module @main(x: f32[]) -> f32[]>
        print(jax.jit(jax.grad(square))(3.0))  # 6.0
        ```
    """

    __module__ = "hlocall"  # Pickles name the class by this, so they do not depend on a private file.

    def __init__(self, bundle: Bundle) -> None:
        _pipeline.check(bundle.program.function)
        self._bundle = bundle
        self._vjp = bundle.pullback_finder()
        self._signature = Signature.of(bundle.function, bundle.options, callable(self._vjp))
        self._hash = hash(self._signature)
        self._callers: Cache[_Caller] = Cache(_REMEMBERED)
        self._jaxprs: Cache[Any] = Cache(_REMEMBERED)

    @property
    def inputs(self) -> tuple[Entry, ...]:
        """The parameters. Each has a `name`, a `dtype`, and a `shape` in the caller's layout.

        A missing name and a dynamic size are `None`.

        Examples:
            ```python
            import jax.numpy as jnp
            import hlocall

            (entry,) = hlocall.load(hlocall.export(lambda x: x.sum(), jnp.ones((2, 3)))).inputs
            print(entry.name, entry.shape, entry.dtype)  # x (2, 3) float32
            ```
        """
        return self._signature.inputs

    @property
    def outputs(self) -> tuple[Entry, ...]:
        """The results, described as `inputs` are.

        Examples:
            ```python
            import jax.numpy as jnp
            import hlocall

            module = hlocall.load(hlocall.export(lambda x: (x.T, x.sum()), jnp.ones((2, 3))))
            print([entry.shape for entry in module.outputs])  # [(3, 2), ()]
            ```
        """
        return self._signature.outputs

    def __call__(self, /, *args: Any, rng: Any = None, **named: Any) -> Any:
        """Call the module. An imported model is called as `module(params, buffers, *args)`.

        Args:
            args: Pytrees of arrays. Leaves go to parameters by name where both have names, and otherwise in order.
            rng: A JAX key for the numbers that the module draws without a seed of its own, as dropout does.
            named: Each goes to the parameter, or the subtree of parameters, with that name.

        Returns:
            An array for one result, and a tuple for several. An imported model gives `(outputs, buffers)`.

        Examples:
            ```python
            import hlocall

            scale = hlocall.load(hlocall.export(lambda p, x: p["w"] * x, {"w": 0.0}, 0.0))
            print(scale({"w": 2.0}, 3.0), scale(x=3.0, p={"w": 2.0}))  # 6.0 6.0
            ```
        """
        if interface := self._bundle.interface:
            named = interface.keywords(args, named) | interface.key_argument(rng)
            return interface.returned(self._results((), named, rng), named["buffers"])
        results = self._results(args, named, rng)
        return results[0] if len(results) == 1 else tuple(results)

    def _results(self, args: tuple[Any, ...], named: dict[str, Any], rng: Any) -> list[Array]:
        leaves, tree = flatten((args, named))
        has_other_leaves = not all(map(_is_jax_array, set(map(type, leaves))))
        if has_other_leaves and not all(map(is_array, leaves)):
            leaves, tree = flatten(opened((args, named)))
        caller = self._callers.get(tree, lambda: _Caller(self, tree))
        try:
            return caller(leaves, has_other_leaves, rng)
        finally:
            if caller.holds_tracers:  # They belong to the caller's trace, and no cache may outlive that with them.
                self._callers, self._jaxprs = Cache(_REMEMBERED), Cache(_REMEMBERED)
                loaded.discard(lambda entry: entry[0] is self)

    def lift_weights(self, min_size: int = 2) -> tuple["Module", dict[str, Array]]:
        """Turn the floating constants that are embedded in the module into a dict of weights to train.

        Scalars, splats, integer tables and masks stay in place. A weight keeps the name that the module gives it, or
        is named for its first use: `kernel_0`, `bias_0`, `scale_0`, `embedding_0` or `weight_0`.

        Args:
            min_size: Constants with fewer elements than this stay in place too.

        Returns:
            `(lifted, weights)`, where `lifted(weights, *args)` equals `self(*args)`. The weights are in this module's
            layout.

        Examples:
            ```python
            import jax.numpy as jnp
            import hlocall

            bias, x = jnp.array([2.0, 3.0]), jnp.ones(2)
            lifted, weights = hlocall.load(hlocall.export(lambda x: x + bias, x)).lift_weights()
            print(list(weights), lifted(weights, x))  # ['bias_0'] [3. 4.]
            ```
        """
        if self._bundle.interface:
            raise BindingError("An imported model has no weights to lift: it takes them as params.")
        if not hasattr(min_size, "__index__"):
            raise BindingError(f"min_size must be a number of elements, not {min_size!r}.")
        function, options = self._bundle.function, self._bundle.options
        found = {name: g for name, g in self._bundle.embedded_weights().items() if g[0].type.size >= min_size}
        wide = [name for name, g in found.items() if is_wide(seen_dtype(options, g[0].type.dtype))]
        if wide and not jax.config.jax_enable_x64:
            warnings.warn(
                f"These 64-bit constants stay in the module while jax_enable_x64 is off: {', '.join(wide)}.",
                stacklevel=2,
            )
            found = {name: group for name, group in found.items() if name not in wide}
        lifted = self._with(lifts=(*self._bundle.lifts, weights.selection_of(function, found)))
        is_column_major = self._signature.is_column_major
        return lifted, {
            name: jnp.array(g[0].array.T if is_column_major else g[0].array, entry.dtype)
            for (name, g), entry in zip(found.items(), lifted.inputs, strict=False)
        }

    def checkpointed(self) -> "Module":
        """The same function, whose gradient keeps less and computes the rest again.

        The module is cut where little is live, as between layers. A long loop runs in segments, and long attention
        runs a block of queries at a time.

        Raises:
            HloCallError: If the gradient comes from a pullback, which decides for itself what is kept.

        Examples:
            ```python
            import jax
            import jax.numpy as jnp
            import hlocall

            module = hlocall.load(hlocall.export(lambda x: jnp.sin(jnp.sin(x)), 0.0))
            print(jax.grad(module.checkpointed())(0.0))  # 1.0
            ```
        """
        if self._vjp:
            raise UnsupportedError(
                "This module's gradient comes from its pullback, which decides what is kept. Use jax.checkpoint in the "
                "producer, or load it with vjp=False to checkpoint the gradient of its ops."
            )
        return self._with(is_checkpointed=True)

    def astype(self, dtype: Any) -> "Module":
        """The same function, with another type in place of its main float type.

        In 16 bits, only its parameters, results, products and convolutions are narrow. The rest is in float32.

        Args:
            dtype: float16, bfloat16, float32 or float64.

        Examples:
            ```python
            import jax.numpy as jnp
            import hlocall

            module = hlocall.load(hlocall.export(lambda x: x @ x, jnp.eye(2)))
            print(module.astype(jnp.bfloat16)(jnp.eye(2, dtype=jnp.bfloat16)).dtype)  # bfloat16
            ```
        """
        name = getattr(getattr(dtype, "dtype", None), "name", None) or getattr(dtype, "__name__", str(dtype))
        if name not in [known.name for known in FLOAT_TYPES]:
            raise BindingError(f"astype takes float16, bfloat16, float32 or float64, not {dtype!r}.")
        return self._with(float_type=name)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the module to one file, which `load` and the commands open, in every later release too.

        The file holds all that a pickle holds, but opening it runs none of its content as code. It is written whole or
        not at all. Weights that are arguments stay apart: keep them with safetensors or Orbax.

        Raises:
            HloCallError: If the module has `lowerings`, which are code, or the file cannot be written.

        Examples:
            ```python
            import pathlib
            import hlocall

            hlocall.load(hlocall.export(lambda x: x * x, 0.0)).save("square.hlocall")
            print(hlocall.load(pathlib.Path("square.hlocall"))(3.0))  # 9.0
            ```
        """
        content = saved_files.to_bytes(self._bundle)
        with written_atomically(pathlib.Path(path)) as file:
            file.write(content)

    def _with(self, **changes: Any) -> "Module":
        return Module(dataclasses.replace(self._bundle, **changes))

    @functools.cached_property
    def _identity(self) -> Any:
        return stored_form.identity(self._bundle)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Module) and self._identity == other._identity)

    def __hash__(self) -> int:
        return self._hash

    def __getstate__(self) -> dict[str, Any]:
        return stored_form.stored(self._bundle)

    def __setstate__(self, state: dict[str, Any]) -> None:
        Module.__init__(self, stored_form.restored(state))

    def __copy__(self) -> "Module":
        return self

    def __deepcopy__(self, memo: Any) -> "Module":
        return self

    def __repr__(self) -> str:
        return f"<{display.as_line(self._signature)}>"

    def _repr_html_(self) -> str:
        return display.as_html(self._signature, self._bundle.function.body)


@functools.cache
def _is_jax_array(cls: type) -> bool:
    return issubclass(cls, jax.Array | jax.core.Tracer)


class _Caller:
    """Calls a function on the leaves of one structure of arguments. All that can be settled once is settled here."""

    def __init__(self, module: Module, tree: Any) -> None:
        vjp, signature, jaxprs = module._vjp, module._signature, module._jaxprs
        function, options, interface = module._bundle.function, module._bundle.options, module._bundle.interface
        leaves = Leaf.all_of(tree)
        sources = match(signature, leaves)
        wheres = [leaves[source].where for source in sources]
        self.signature = signature
        self.holds_tracers = False  # Those that a lowering closed over.
        self.targets = list(zip(sources, wheres, range(len(sources)), strict=True))
        self.integers = [target for target in self.targets if signature.parameters[target[2]].type.kind in "iu"]

        has_rng = first_rng(function.body) is not None

        def run(call: Any, rng: Any, *arrays: Array) -> list[Array]:
            operands = [arrays[source] for source in sources]
            if interface:
                interface.check_fixed_sizes([x.type for x in signature.parameters], [jnp.shape(x) for x in operands])
            check_types(signature, list(map(jax.typeof, operands)), wheres)
            if interface:
                interface.check_sizes([x.shape for x in operands])
            operands += [] if rng is None or not has_rng else [jax.random.bits(rng, KEY.shape, KEY.dtype)]
            given = tuple(map(Type.of, operands))
            own = dataclasses.replace(options, mesh=partitioned_axes(operands))
            key = given, own, compat.trace_context()
            sealed, captured = jaxprs.get(key, lambda: trace(function, vjp, given, own))
            self.holds_tracers |= bool(captured)
            return call(sealed, [*captured, *operands])

        def hlo_call(rng: Any, *arrays: Array) -> list[Array]:
            return run(primitive.call_openly, rng, *arrays)

        self.jitted, self.run = jax.jit(hlo_call), run

    def __call__(self, leaves: list[Any], has_other_leaves: bool, rng: Any) -> Any:
        for source, where, index in self.targets if has_other_leaves else self.integers:
            leaves[source] = conform(leaves[source], where, self.signature, index)
        if rng is not None:
            check_key(rng)
        if compat.is_in_taylor_mode():
            results = jax.jit(functools.partial(self.run, taylor_mode.call))(rng, *leaves)
        else:
            results = self.jitted(rng, *leaves)
        if len(results) > len(self.signature.results):
            return checked_results(results[:-1], results[-1])
        return results
