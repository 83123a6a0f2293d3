"""The one value that a front end gives: what a module is, and how it is called. `save` and `pickle` store it."""

import dataclasses
import functools
from typing import Literal

import numpy as np

from hlocall._errors import BindingError, Hint
from hlocall._ir import Function, Path, Value
from hlocall._module import weights
from hlocall._module.interface import Interface
from hlocall._module.own_rules import rule_bodies, with_own_rules
from hlocall._module.producers import Producer, producer_of
from hlocall._module.programs import Program
from hlocall._module.pullback_sources import pullback_finder
from hlocall._options import Options
from hlocall._precision import main_float_type
from hlocall._pullbacks import FindPullback
from hlocall._reading import Source, identify


@dataclasses.dataclass(frozen=True, eq=False)
class Bundle:
    program: Program
    # The pullback. None stands for the one that the program records, if any, and False for the gradient of the ops.
    vjp: Program | Literal[False] | None = None

    # How it is called.
    layout: str = "row"
    names: tuple[str, ...] | None = None
    lifts: tuple[weights.Selection, ...] = ()  # The constants that have become its first parameters.
    interface: Interface | None = None

    # How it is compiled.
    has_own_kinks: bool = False
    float_type: str | None = None
    is_checkpointed: bool = False

    @classmethod
    def imported(cls, source: Source, interface: Interface, has_own_kinks: bool = False) -> "Bundle":
        """A framework's model, whose ops spell out the framework's gradient rules."""
        return cls(Program(identify(source)), False, interface=interface, has_own_kinks=has_own_kinks)

    @property
    def producer(self) -> Producer:
        return producer_of(self.program.function.module_name)

    @functools.cached_property
    def function(self) -> Function:
        """The program's function, with its marked rules, the caller's names and the lifted weights."""
        has_rules = self.vjp is None and self.program.has_marks
        function = with_own_rules(self.program) if has_rules else self.program.function
        if self.names is not None:
            if len(self.names) != (count := len(function.paths)):
                fault = f"has {len(self.names)} entries, but @{function.name} has {count} parameters."
                raise BindingError(Hint("names=", "--names"), fault)
            function = dataclasses.replace(function, paths=tuple(Path("", (name,)) for name in self.names))
        if self.interface:
            function = dataclasses.replace(function, paths=tuple(Path(*path) for path in self.interface.paths))
        for selection in self.lifts:
            function = weights.lift(function, weights.selected(function, selection))
        return function

    def pullback_finder(self) -> FindPullback | Literal[False] | None:
        return pullback_finder(self.program, self.vjp, self.lifts)

    def embedded_weights(self) -> dict[str, list[Value]]:
        return weights.find_weights(self.function, rule_bodies(self.function))

    @functools.cached_property
    def options(self) -> Options:
        float_types = None
        if self.float_type:
            if (main := main_float_type(self.program.function.body)) is None:
                raise BindingError(f"@{self.function.name} computes with no floats of 16 bits or more.")
            float_types = None if main == self.float_type else (main, np.dtype(self.float_type))
        # 16 bits would save next to nothing on a model's buffers, and ruin rotary frequencies and running statistics.
        is_halved = float_types and (float_types[0], float_types[1].itemsize) == (np.float32, 2)
        return Options(
            is_column_major=self.layout == "col",
            has_own_kinks=self.has_own_kinks or (self.vjp is None and self.program.has_own_rules),
            is_from_jax=self.producer.is_jax,
            divides_exactly=self.interface is not None,
            may_lack_rules=self.pullback_finder() is None,
            float_types=float_types,
            kept_types=self.interface.buffer_positions() if self.interface and is_halved else Options.kept_types,
            is_checkpointed=self.is_checkpointed,
        )
