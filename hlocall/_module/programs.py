"""One function of one source, and the way from that function to the pullback which its source records."""

import dataclasses
import functools

import jax

from hlocall import _pipeline
from hlocall._errors import UnsupportedError
from hlocall._ir import Function, is_wide
from hlocall._jax import compat
from hlocall._linking import Lowerings
from hlocall._reading import Content, identify
from hlocall._reading.jax_signatures import JaxSignature, exported_signature


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    source: Content
    func: str = "main"
    lowerings: Lowerings = dataclasses.field(default_factory=dict)
    # A live `Exported` or `Lowered` cannot be stored. Its module is stored, and these two fields keep the rest.
    jax_signature: JaxSignature | None = None
    stored_pullback: "Program | str | None" = None  # Text says why the producer could not make the pullback.

    @functools.cached_property
    def function(self) -> Function:
        """The linked function, which may yet hold ops that cannot run."""
        return _pipeline.read_and_link(self.source, self.jax_signature, self.func, self.lowerings)

    @property
    def records_pullback(self) -> bool:
        return bool(self.function.pullback or self.stored_pullback)

    @property
    def has_own_rules(self) -> bool:
        """Whether `export` marked every derivative rule, so that the derivative of the other ops is the producer's."""
        return self.function.gradient == "ops"

    @property
    def has_marks(self) -> bool:
        """Whether it calls a function that `export` marked with a rule."""
        return any("gradient" in op.attributes for op in self.function.body.walk())

    def pullback(self) -> "Program":
        """The recorded pullback, which must exist."""
        if isinstance(self.function.pullback, str):
            return dataclasses.replace(self, func=self.function.pullback)
        if not self.stored_pullback and not isinstance(self.source.content, jax.export.Exported):
            return dataclasses.replace(self, source=self.source._replace(order=self.source.order + 1))
        if isinstance(pullback := self.stored_pullback or self.live_pullback, str):
            raise UnsupportedError(pullback)
        return pullback

    @functools.cached_property
    def live_pullback(self) -> "Program | str":
        """The pullback of a live `Exported`, or the reason why JAX cannot build it.

        JAX traces the function again, and needs `jax_enable_x64` as it was then, which nothing records.
        """
        exported = self.source.content
        guess, errors = any(is_wide(x.dtype) for x in exported_signature(exported).types), []
        for x64 in guess, not guess:
            try:
                with compat.eval_context(), jax.enable_x64(x64), jax.disable_jit(False):
                    return Program(identify(exported.vjp()), lowerings=self.lowerings)
            except TimeoutError:
                raise
            except Exception as error:  # It runs the producer's own rules.
                errors.append(f"{type(error).__name__}: {error}".partition("\n")[0][:200])
        return f"JAX cannot make the pullback ({errors[0]})."
