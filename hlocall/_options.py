"""What decides how a module is compiled, besides its ops and the types of its arguments."""

import dataclasses

import numpy as np


@dataclasses.dataclass(frozen=True)
class Options:
    is_column_major: bool = False
    has_own_kinks: bool = False  # The ops spell out the producer's slopes on kinks, so no pass may change those.
    is_from_jax: bool = False  # JAX has no reverse rule for a loop that ends on a test, so that had a custom one.
    divides_exactly: bool = False  # The producer's own results come from a framework's kernels, and not from XLA.
    may_lack_rules: bool = False  # Nothing keeps the producer's own derivatives, and the user has not accepted that.
    float_types: tuple[np.dtype, np.dtype] | None = None  # The main float type, and the type that `astype` asked for.
    kept_types: tuple[frozenset[int], frozenset[int]] = frozenset(), frozenset()  # Parameters and results it spares.
    is_checkpointed: bool = False
    mesh: tuple[tuple[str, int], ...] = ()  # The axes of the arguments' mesh, with sizes, that XLA partitions over.
    platform: str = ""  # Whose code to take from a module for several platforms. The default is the first one's.
