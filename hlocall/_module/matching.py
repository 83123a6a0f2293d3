"""Decides which leaf goes to which parameter."""

import collections
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from hlocall._errors import BindingError, Hint
from hlocall._module.key_order import check_key_order
from hlocall._module.signature import Signature
from hlocall._module.trees import Leaf, array_number
from hlocall._reading.names import UNKNOWN_KEY

_LISTED = 12


def match(signature: Signature, leaves: Sequence[Leaf]) -> list[int]:
    """For each parameter, the index of its leaf."""
    parameters = signature.parameters
    sources = _by_name(signature, leaves)
    placed = set(sources.values())
    leaves, spare = _with_numbered_arrays_in_order(signature, leaves, placed)
    vacant = [i for i in range(len(parameters)) if i not in sources]
    # An unmatched name is an error if other leaves of its argument matched, or if by position it meets another name.
    matched_arguments = {None, *(leaves[i].argument for i in placed)}  # A keyword never binds by position.
    keyed = {i for i in vacant if parameters[i].is_keyed}
    landing = dict(zip(spare, vacant, strict=False))
    unknown = {i for i in vacant if (path := parameters[i].path) and UNKNOWN_KEY in path.keys}
    unexpected = [
        leaves[i].name
        for i in spare
        if landing.get(i) not in unknown
        if leaves[i].name and (leaves[i].argument in matched_arguments or landing.get(i) in keyed)
    ]
    if unexpected or (sources and len(spare) != len(vacant)):
        # For the message, assume that nameless leaves were meant for the first and the last unfilled parameters.
        nameless = [i for i in spare if leaves[i].name is None]
        leading = sum(i == place for place, i in enumerate(nameless))
        unfilled = vacant[leading : max(len(vacant) - len(nameless) + leading, 0)]
        missing = [parameters[i].name or f"parameter {i}" for i in unfilled]
        raise BindingError(
            f"The arguments' names do not match the parameters of @{signature.function}, which takes "
            f"{len(parameters)} arrays and was given {len(leaves)}.\n"
            f"  Missing: {_listed(missing)}\n"
            f"  Unexpected: {_listed(unexpected or [leaves[i].where for i in spare[len(vacant) :]])}",
            Hint(
                "\nCorrect the keys, give the parameters your names with names=, or pass a list to bind by position.",
                "\nCorrect the keys, or give the parameters your names with --names.",
            ),
        )
    if len(spare) != len(vacant):
        raise BindingError(
            f"@{signature.function} takes {len(parameters)} arrays, but the arguments hold {len(leaves)}.\n"
            f"  Parameters: {_listed(signature.inputs)}\n"
            f"  Arguments: {_listed(leaf.where for leaf in leaves)}"
        )
    sources |= _by_position(signature, leaves, dict(zip(vacant, spare, strict=True)))
    return [sources[i] for i in range(len(parameters))]


def _with_numbered_arrays_in_order(
    signature: Signature, leaves: Sequence[Leaf], placed: set[int]
) -> tuple[list[Leaf], list[int]]:
    """The leaves, and the indices of those that no name placed. An argument of `arr_1, arr_2, ...` counts as a list."""
    leaves, spare = list(leaves), []
    is_from_jax = bool(signature.parameters) and _is_in_jaxs_order(signature, 0)
    for argument, group in itertools.groupby(range(len(leaves)), lambda i: leaves[i].argument):
        numbers: dict[int, Any] = {i: array_number(leaves[i].name) for i in group}
        if argument is None or not placed.isdisjoint(numbers) or None in numbers.values():
            spare += [i for i in numbers if i not in placed]
            continue
        ordered = sorted(numbers, key=numbers.__getitem__) if leaves[min(numbers)].sorted_depths else list(numbers)
        if is_from_jax and ordered != list(numbers):  # JAX may have traced this very dict, so either may be meant.
            check_key_order(signature, {i: leaves[i] for i in numbers if i < len(signature.parameters)})
        spare += numbers if is_from_jax else ordered
        for i in numbers:
            leaves[i] = Leaf(argument, (), leaves[i].where)
    return leaves, spare


def _by_position(signature: Signature, leaves: Sequence[Leaf], landing: dict[int, int]) -> dict[int, int]:
    """Where a dict with numbers for keys meets numbered parameters, the two are paired in the order of their numbers.

    JAX sorts such keys, while the entries of a Julia `Dict` come in the order of their hashes.
    """
    numbers: dict[tuple[str, int | None], dict[int, Any]] = collections.defaultdict(dict)
    for i, source in landing.items():
        parameter, leaf = signature.parameters[i], leaves[source]
        if parameter.path and not parameter.is_keyed and leaf.name is None:
            numbers[parameter.path.root, leaf.argument][i] = parameter.path.keys
    paired = dict(landing)
    guessed = {i: leaves[source] for i, source in landing.items() if not _is_in_jaxs_order(signature, i)}
    for group in numbers.values():
        sources = [landing[i] for i in group]
        if all(group.values()) and any(leaves[source].is_numbered for source in sources):
            ordered = sorted(sources, key=lambda source: leaves[source].keys)
            paired |= zip(sorted(group, key=group.__getitem__), ordered, strict=True)
            for i in group:
                guessed.pop(i, None)
    check_key_order(signature, guessed)
    return paired


def _is_in_jaxs_order(signature: Signature, index: int) -> bool:
    """Only JAX sorts keys. Had JAX traced the caller's dict and recorded its paths, a leaf would have matched by name.

    HLO without metadata has only its instructions' names, such as `Arg_0`, or `p__a__` for `p['a']`.
    """
    path = signature.parameters[index].path
    is_unrecorded = not path or UNKNOWN_KEY in path.keys or "__" in path.root or path.root.startswith("Arg_")
    return signature.producer.is_jax and is_unrecorded


def _by_name(signature: Signature, leaves: Sequence[Leaf]) -> dict[int, int]:
    """From parameters to the leaves that bear their names. A name that several share is matched in order."""
    sources: dict[int, int] = {}
    # A keyword is matched first, with a parameter's whole path.
    for names_of, keywords_only in (
        (lambda p: p.aliases[:1], True),
        (lambda p: [p.name], False),
        (lambda p: p.aliases, False),
    ):
        waiting: dict[str | None, collections.deque[int]] = collections.defaultdict(collections.deque)
        placed = set(sources.values())
        for i, leaf in enumerate(leaves):
            if leaf.name is not None and i not in placed and (leaf.argument is None or not keywords_only):
                waiting[leaf.name].append(i)
        # A parameter under a key has the first claim to its name, before a whole argument that is called the same.
        for i, parameter in sorted(enumerate(signature.parameters), key=lambda item: not item[1].is_keyed):
            name = next((n for n in names_of(parameter) if waiting.get(n)), None)
            if i not in sources and name is not None:
                sources[i] = waiting[name].popleft()
    return sources


def _listed(items: Iterable[object]) -> str:
    words = list(map(str, items))
    more = f", and {len(words) - _LISTED} more" if len(words) > _LISTED else ""
    return ", ".join(words[:_LISTED]) + more or "none"
