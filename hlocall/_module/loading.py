"""The front end for files and text: from the arguments of `load` to a bundle."""

import dataclasses
import inspect
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, Literal, NamedTuple

from hlocall._errors import BindingError, Hint, ReadError
from hlocall._linking import Lowerings
from hlocall._module import saved_files
from hlocall._module.bundle import Bundle
from hlocall._module.programs import Program
from hlocall._module.signature import check_layout
from hlocall._reading import Content, Source, identify


class Request(NamedTuple):
    """The arguments of `load`, checked."""

    source: Content
    layout: str | None
    func: str
    names: tuple[str, ...] | None
    lowerings: Lowerings
    vjp: Content | Literal[False] | None

    @classmethod
    def of(cls, source: Source, layout: Any, func: Any, names: Any, lowerings: Any, vjp: Any) -> "Request":
        check_layout(layout)
        if not isinstance(func, str):
            raise BindingError(f"func must be the name of a function, not {func!r}.")
        names = tuple(names) if isinstance(names, Iterable) and not isinstance(names, str) else names
        if names is not None and not (isinstance(names, tuple) and all(isinstance(name, str) for name in names)):
            raise BindingError("names must be a list of strings, one for each of the module's parameters.")
        lowerings = {} if lowerings is None else lowerings
        if not isinstance(lowerings, Mapping) or not all(map(callable, lowerings.values())):
            raise BindingError("lowerings must be a dict from names to functions.")
        if vjp is not None and vjp is not False:
            try:
                vjp = identify(vjp)
            except ReadError as error:
                raise ReadError(Hint("vjp= takes the source of a pullback, None or False."), *error.args) from None
        return cls(identify(source), layout, func, names, dict(lowerings), vjp)

    def key(self) -> Hashable:
        """A cache key that is cheaper than hashing the source."""
        # A module holds its lowerings, so their ids are not reused while it is cached. A method is a new object each
        # time that it is looked up, but compares by the ids of its parts.
        functions = tuple((name, f if inspect.ismethod(f) else id(f)) for name, f in self.lowerings.items())
        return self.source.key, self.layout, self.func, self.names, functions, self.vjp and self.vjp.key

    def bundle(self) -> Bundle:
        if self.vjp and saved_files.is_saved(self.vjp.content):
            raise ReadError(Hint("vjp=", "--vjp"), "takes the source of a pullback, not a saved module.")
        vjp = self.vjp and Program(self.vjp, lowerings=self.lowerings)
        if not saved_files.is_saved(self.source.content):
            return Bundle(Program(self.source, self.func, self.lowerings), vjp, self.layout or "row", self.names)
        saved = saved_files.from_bytes(self.source.content, self.lowerings)
        has_other_names = self.func not in ("main", saved.program.func) or self.names not in (None, saved.names)
        if has_other_names or self.layout not in (None, saved.layout):
            raise BindingError(
                "A saved module holds its own layout, function and names. Leave out",
                Hint("layout=, func= and names=.", "--layout, --func and --names."),
            )
        return saved if vjp is None else dataclasses.replace(saved, vjp=vjp)

    def check_layout_is_known(self, bundle: Bundle) -> None:
        """A square array fits either layout, so a producer that reverses axes leaves no default that is safe."""
        if self.layout or saved_files.is_saved(self.source.content) or not bundle.producer.reverses_axes:
            return
        if any(len(x.shape) > 1 for x in bundle.function.body.args + bundle.function.body.results):
            advice = "Pass {} for arrays shaped as in Julia, or {} for arrays shaped as the module declares them."
            raise BindingError(
                f"This module is from {bundle.producer.name}, which reverses the axes of its arrays.",
                Hint(advice.format('layout="col"', 'layout="row"'), advice.format("--layout col", "--layout row")),
            )
