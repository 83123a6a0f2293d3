"""A module as plain Python, and the toolkit that every pass uses. None of it imports JAX."""

from hlocall._ir.analysis import (
    backward_slice,
    dependent_part,
    dependents,
    reachable,
    remove_dead_code,
    subgraph,
    users,
)
from hlocall._ir.builder import Builder
from hlocall._ir.nodes import Block, Function, Op, Origin, ParsedModule, Path, Symbol, Value
from hlocall._ir.rewriter import each_block, fresh_copy, inline, replace_uses, rewrite, rewrite_everywhere, substitute
from hlocall._ir.traits import Trait
from hlocall._ir.types import DTYPE_NAMES, DTYPES, DYNAMIC, Type, is_wide, kind
