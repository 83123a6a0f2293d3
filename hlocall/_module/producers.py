"""What a module's name tells of the program that wrote it. Everything else asks for a convention, never for a name."""

import re
from typing import NamedTuple


class Producer(NamedTuple):
    name: str
    module_names: str  # A regular expression for the start of its modules' names.
    is_jax: bool = False  # JAX flattens a dict by sorted key, and has no reverse rule for a loop that ends on a test.
    reverses_axes: bool = False
    keeping_unused: str = ""  # How to keep the parameters that a function does not read, if this producer drops them.


_PRODUCERS = (
    Producer(
        "JAX",
        r"(p?jit|pmap|xla_computation)[_(.]",
        is_jax=True,
        keeping_unused="JAX drops an unused parameter from a module's text unless it is lowered with keep_unused=True.",
    ),
    Producer("Reactant", "reactant_", reverses_axes=True),
    Producer("its producer", ""),
)


def producer_of(module_name: str) -> Producer:
    return next(producer for producer in _PRODUCERS if re.match(producer.module_names, module_name))
