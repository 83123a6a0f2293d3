"""Refuses to bind a dict by position where its arrays could change places unnoticed.

JAX opens a plain dict in the order of its sorted keys. Other producers list parameters in the order of declaration, so
`{"scale": a, "bias": b}` would give `b` to the parameter that stands for `scale`.

A wrong order is noticed if it makes a type wrong. That is sure to happen if each entry of the dict holds a type that no
other entry holds, and if the same is true of each dict inside.
"""

import collections
from collections.abc import Hashable, Mapping, Sequence

from hlocall._errors import BindingError, Hint
from hlocall._ir import DYNAMIC, Type
from hlocall._module.signature import Signature
from hlocall._module.trees import Leaf


def check_key_order(signature: Signature, leaves: Mapping[int, Leaf]) -> None:
    """`leaves` maps a parameter's index to a leaf that only its position puts there."""
    dicts: dict[Hashable, dict[int, str | int]] = collections.defaultdict(dict)  # The entry for each parameter.
    for i, leaf in leaves.items():
        for depth in leaf.sorted_depths:
            dicts[leaf.argument, leaf.keys[:depth]][i] = leaf.keys[depth]
    for entries in dicts.values():
        if len(set(entries.values())) == 1:
            continue
        kinds = dict(zip(entries, _kinds([signature.parameters[i].type for i in entries]), strict=True))
        holders: dict[Hashable, dict[str | int, int]] = collections.defaultdict(dict)
        for i, key in entries.items():
            holders[kinds[i]].setdefault(key, i)
        fixed = {key for keys in holders.values() if len(keys) == 1 for key in keys}
        if (loose := next((i for i, key in entries.items() if key not in fixed), None)) is not None:
            a, b, *_ = (leaves[i].where for i in holders[kinds[loose]].values())
            raise BindingError(
                f"@{signature.function} has no parameters of these names, and {a} and {b} could change places "
                "unnoticed, as sorted keys need not be in the order of the parameters.",
                Hint(
                    "List the parameters' names with names=, or pass an OrderedDict or a list in their order.",
                    "List the parameters' names with --names.",
                ),
            )


def _kinds(types: Sequence[Type]) -> list[Hashable]:
    """Equal for any two types that one argument could fit. Integers are converted, and a Python scalar fits many."""
    open_axes = {(len(x.shape), axis) for x in types for axis, size in enumerate(x.shape) if size == DYNAMIC}

    def kind(type: Type) -> Hashable:
        sizes = tuple(None if (len(type.shape), axis) in open_axes else size for axis, size in enumerate(type.shape))
        return sizes, "" if not sizes else "integer" if type.kind in "iu" else type.dtype.name

    return list(map(kind, types))
