"""`hlocall julia`: a Julia function that takes and gives nested arrays, and calls the module through Reactant."""

import argparse
import importlib.resources
import json
import re
import string
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import jax

from hlocall._cli.files import output_file
from hlocall._cli.running import example_types, flat_call, gradient_source, read_module
from hlocall._cli.terminal import progress, say
from hlocall._errors import BUGS, HloCallError, ReadError
from hlocall._export import export_flat
from hlocall._ir import Path
from hlocall._module.bundle import Bundle
from hlocall._module.interface import Template
from hlocall._module.signature import dotted

_KEYWORDS = """baremodule begin break catch const continue do else elseif end export false finally for function global
    if import let local macro module quote return struct true try using while ccall cglobal eval include""".split()
_ESCAPED = re.compile(r'["$\\]|[^ -~\n]')


def julia(options: argparse.Namespace) -> int:
    """Write a Julia function, named as the file is, that calls the module on nested arrays through Reactant."""
    if not _is_identifier(name := options.output.stem):
        raise HloCallError(f"The function is named after {options.output}, but {name!r} cannot name one in Julia.")
    module = read_module(options)
    bundle = module._bundle
    paths = [path or Path(f"arg{i}") for i, path in enumerate(bundle.function.paths)]
    # Exporting it again leaves nothing that Reactant would refuse: no kernel of jaxlib's, and no dynamic size.
    with jax.enable_x64(True), progress("exporting"):
        likes = example_types(options, module._signature)
        text = export_flat(flat_call(module), name, likes, [None] * len(likes), False)
    try:
        names, template = _structure(bundle, paths, len(module.outputs))
        results = _results(template, len(module.outputs))
    except (RecursionError, *BUGS):
        raise ReadError("The module's record of its arguments and results is damaged.") from None
    trees = _trees(names, paths, [like.shape for like in likes])
    parameters = [x if _is_identifier(x) and x != f"{name}_hlocall" else f'var"#{i}"' for i, x in enumerate(trees)]
    call = f"{name}({', '.join(parameters)})"
    listed = [
        f"- {path.root + ''.join(f'[{key!r}]' for key in path.keys)}: {like.dtype}{list(like.shape)}"
        for path, like in zip(paths, likes, strict=True)
    ]
    about = [f"    {call}", "", "The arrays that it takes, as Python would index them:", "", *listed]
    wrapper = importlib.resources.files(__package__).joinpath("wrapper.jl").read_text("utf-8")
    source = string.Template(wrapper).substitute(
        name=name,
        arguments=_tree(trees),
        count=len(paths),
        results=results,
        text=_string(text),
        docstring=_string("\n".join(about)),
        parameters=", ".join(parameters),
    )
    with output_file(options.output) as file:
        file.write(source.encode())
    say(f"Wrote {options.output}, which defines {call}.")
    if gradient_source(bundle, options) != "ops":
        warnings.warn(
            "In Julia, Enzyme differentiates this module's ops, and knows nothing of its own gradient rules. "
            "For its own gradient, wrap the output of `hlocall grad` too.",
            stacklevel=1,
        )
    return 0


def _structure(bundle: Bundle, paths: Sequence[Path], count: int) -> tuple[list[str], Template]:
    """The arguments' names, and the template of the results, whose numbers go on from `count` into the parameters."""
    roots = list(dict.fromkeys(path.root for path in paths))
    if interface := bundle.interface:
        order = ["params", "buffers", *(name for name in interface.positional if name in roots), *roots]
        buffers = {keys[0]: count + i for i, (root, keys) in enumerate(paths) if root == "buffers"}
        buffers |= interface.updates
        returned = "dict", tuple(buffers), tuple(("result", i) for i in buffers.values())
        return list(dict.fromkeys(order)), ("tuple", (interface.outputs, returned))
    if not bundle.program.function.structure:
        return roots, ("result", 0) if count == 1 else ("tuple", tuple(("result", i) for i in range(count)))
    recorded = json.loads(bundle.program.function.structure)
    names = list(map(str, recorded["arguments"]))
    return names if set(roots) <= set(names) else roots, recorded["results"]


def _trees(names: Iterable[str], paths: Sequence[Path], shapes: Sequence[Sequence[int]]) -> dict[str, Any]:
    """For each argument, nested dicts whose leaves are Julia for a parameter's place and size. None if it has none."""
    trees: dict[str, Any] = dict.fromkeys(names)
    for place, (path, shape) in enumerate(zip(paths, shapes, strict=True), 1):
        node: Any = trees
        *way, last = path.root, *path.keys
        for key in way:
            if isinstance(node, dict):
                node[key] = node.get(key) or {}
                node = node[key]
        if not isinstance(node, dict) or node.get(last):
            raise HloCallError(f"Two parameters share the path {dotted((*way, last))}. Tell them apart with --names.")
        node[last] = f"({place}, {_tuple(map(str, shape))})"
    return {name or "arrays": tree for name, tree in trees.items()}


def _tree(node: Any, indent: str = "") -> str:
    if not isinstance(node, dict):
        return node or "nothing"
    lines = (f"{indent}    {_constant(key)} => {_tree(child, indent + '    ')},\n" for key, child in node.items())
    return f"Any[\n{''.join(lines)}{indent}]"


def _results(template: Template, count: int) -> str:
    kind, *fields, parts = template
    if kind == "constant":
        return _constant(parts)
    if kind == "result":
        return f"results[{parts + 1:d}]" if parts < count else f"arrays[{parts - count + 1:d}]"
    values = [_results(part, count) for part in parts]
    if kind in ("tuple", "list"):
        return _tuple(values) if kind == "tuple" else f"Any[{', '.join(values)}]"
    keys = fields[0] if kind == "dict" else fields[0][1]
    if all(isinstance(key, str) and "\0" not in key for key in keys):
        return f"NamedTuple{{{_tuple(f'Symbol({_string(key)})' for key in keys)}}}({_tuple(values)})"
    pairs = (f"{_constant(key)} => {value}" for key, value in zip(keys, values, strict=True))
    return f"Dict{{Any,Any}}({', '.join(pairs)})"


def _tuple(items: Iterable[str]) -> str:
    items = list(items)
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


def _constant(value: Any) -> str:
    if isinstance(value, complex):
        return f"complex({_constant(value.real)}, {_constant(value.imag)})"
    if isinstance(value, int | float):
        return json.dumps(value).replace("Infinity", "Inf")
    return "nothing" if value is None else _string(str(value))


def _string(text: str) -> str:
    """A literal in which nothing is interpolated. It spells every byte that is not printable ASCII or a line break."""

    def escaped(match: re.Match[str]) -> str:
        if match[0] in '"$\\':
            return f"\\{match[0]}"
        return "".join(f"\\x{byte:02x}" for byte in match[0].encode(errors="surrogatepass"))

    return f'"{_ESCAPED.sub(escaped, text)}"'


def _is_identifier(name: str) -> bool:
    return bool(re.fullmatch(r"_*[A-Za-z]\w*", name, re.ASCII)) and name not in _KEYWORDS
