"""Gives every op its meaning: calls get their callees, and foreign ops the lowerings that were supplied for them."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from hlocall import _limits
from hlocall._errors import BindingError, Hint, LimitError, ReadError, UnsupportedError
from hlocall._ir import Block, Function, Op, ParsedModule, Path, Symbol, Value
from hlocall._linking.meshes import for_one_device
from hlocall._linking.platforms import without_platform_index
from hlocall._linking.quantized import without_quantized_types
from hlocall._linking.support import BODILESS, may_pass_on, suggestion
from hlocall._ops import RULES, rule_for
from hlocall._ops.callbacks import CALLBACK
from hlocall._reading.annotations import is_label
from hlocall._reading.hlo_proto import CARRIED

Lowerings = Mapping[str, Callable[..., Any]]

_CONFIG = "enzymexla.lowering.config"
# What every custom call may have, and which says nothing of what it computes.
_CALLING_CONVENTION = {
    *("api_version", "call_target_name", "called_computations", "has_side_effect", "hlocall.printed"),
    *("custom_call_schedule", "operand_layouts", "output_operand_aliases", "result_layouts", "result_tilings", CARRIED),
}
_CONFIG_ATTRIBUTES = ("backend_config", "mhlo.backend_config", "mhlo.attributes")


def _entry_function(parsed: ParsedModule, name: str) -> Function:
    if name in parsed.functions:
        return parsed.functions[name]
    public = [function for function in parsed.functions.values() if function.is_public]
    if name == "main" and len(public) == 1:
        return public[0]
    if not parsed.functions:
        raise ReadError("The module is empty: it has no function.")
    choices = ", ".join(repr(function.name) for function in (public or list(parsed.functions.values()))[:20])
    raise BindingError(f"The module has no function {name!r}. Pass", Hint("func=", "--func"), f"one of: {choices}.")


def link(parsed: ParsedModule, func: str, lowerings: Lowerings) -> Function:
    """The function `func`, where each op that names another function has that one as a region."""
    entry = _entry_function(parsed, func)
    if entry.hoisted:
        raise ReadError(
            f"The values of {entry.hoisted} constant(s) are not in this module: JAX made them parameters of "
            f"@{entry.name}, marked `jax.const`. Pass the `Lowered` itself, or make the module with "
            "`jax.export.export` or `hlocall.export`. To pass them as leading arguments instead, delete the marks."
        )
    body, paths = _Linker(parsed, lowerings).function(entry.name, None), _paths(parsed, entry)
    if entry.platform_index is not None:
        body = without_platform_index(body, entry.platform_index, parsed.platforms)
    plain = for_one_device(without_quantized_types(body), entry.devices)
    return dataclasses.replace(
        entry, body=plain, paths=tuple(paths[arg] for arg in body.args), platforms=parsed.platforms
    )


def _paths(parsed: ParsedModule, entry: Function) -> dict[Value, Path | None]:
    paths = dict(zip(entry.body.args, entry.paths, strict=True))
    # `jax.export` wraps the function that has the names.
    for op in entry.body.ops:
        if op.name == "func.call" and op["callee"] == "_wrapped_jax_export_main" and op["callee"] in parsed.functions:
            inner = dict(zip(op.operands, parsed.functions[op["callee"]].paths, strict=False))
            paths = {arg: path or inner.get(arg) for arg, path in paths.items()}
    # TensorFlow gives every parameter the same name, which is no name.
    is_nameless = len(paths) > 1 and len(set(paths.values())) == 1
    return {arg: None if is_nameless or path == Path("XLA_Args") else path for arg, path in paths.items()}


def _with_lists(value: Any) -> Any:
    """A copy for a lowering to keep, with lists for tuples."""
    if isinstance(value, dict):
        return {key: _with_lists(item) for key, item in value.items()}
    return list(map(_with_lists, value)) if isinstance(value, tuple) else value


def _stablehlo_name(name: str) -> str:
    if not name.startswith("mhlo."):
        return name
    short = name.removeprefix("mhlo.").replace("topk", "top_k")
    if short in ("composite", "custom_call"):  # They have no rule, as linking replaces them.
        return f"stablehlo.{short}"
    return next((new for new in (f"stablehlo.{short}", f"chlo.{short}") if rule_for(new)), name)


class _Linker:
    def __init__(self, parsed: ParsedModule, lowerings: Lowerings) -> None:
        self.parsed = parsed
        self.lowerings = lowerings
        self.registrations: dict[str, list[Op]] = {}
        for registration in parsed.registrations:
            self.registrations.setdefault(registration["op_name"], []).append(registration)
        self.functions: dict[str, Block] = {}
        self.open: list[str] = []  # The functions being linked, each calling the next.
        self.nesting = 0  # How many blocks are being linked.
        self.written = 0  # How many ops have been linked.
        self.sizes: dict[Block, int] = {}  # With calls expanded.
        self.depths: dict[Block, int] = {}

    def function(self, name: str, site: Op | None) -> Block:
        if name in self.open:
            chain = " -> ".join(f"@{caller}" for caller in [*self.open[self.open.index(name) :], name])
            raise UnsupportedError(f"The module is recursive, which neither XLA nor JAX can run: {chain}.")
        if name not in self.parsed.functions:
            raise ReadError(f"{site and site.origin} calls @{name}, whose body is not in the module.")
        if name not in self.functions:
            self.open.append(name)
            self.functions[name] = self.block(self.parsed.functions[name].body)
            self.open.pop()
        return self.functions[name]

    def block(self, block: Block) -> Block:
        self.check(self.nesting, 0)
        self.nesting += 1
        linked = block.replace(ops=tuple(map(self.op, block.ops)))
        self.nesting -= 1
        self.written += len(linked.ops)
        regions = [region for op in linked.ops for region in op.regions]
        self.sizes[linked] = len(linked.ops) + sum(self.sizes[region] for region in regions)
        self.depths[linked] = max((self.depths[region] + 1 for region in regions), default=0)
        self.check(self.depths[linked], self.sizes[linked])
        return linked

    def check(self, depth: int, size: int) -> None:
        try:
            _limits.check_depth(depth)
            _limits.check_expansion(size - self.written)
        except LimitError as error:
            raise LimitError(f"@{self.open[-1]}: {error}") from None

    def op(self, op: Op) -> Op:
        op = _as_composite(op)
        name, keys, symbols, attributes = _meaning(op)
        if keys[0] != op.name:
            op = op.replace(origin=op.origin._replace(name=f"{op.name} {keys[0]}"))
        if supplied := [key for key in self.with_originals(keys, name) if key in self.lowerings]:
            config = _with_lists(op.get(_CONFIG, attributes))
            if not isinstance(config, dict):
                raise ReadError(f"{op.origin}: its config must be a dictionary, not {config!r}.")
            shapes = {key: config.pop(key) for key in ["indices_of_shape_operands"] if key in config}
            attributes = {"function": self.lowerings[supplied[0]], "key": supplied[0], "config": config, **shapes}
            return op.replace(name="hlocall.lowering", regions=(), attributes=attributes)
        if registered := self.registered(op, name, keys):
            name, symbols, op = "func.call", [registered], op.replace(regions=())
        elif name.startswith("@") and "callback" in name:
            return op.replace(name=CALLBACK, attributes={}, regions=())
        elif name.startswith("@") and may_pass_on(name, op):
            return op.replace(name="hlocall.custom_call", attributes={"printed": op["hlocall.printed"]})
        elif name == "func.call" and symbols[0] not in self.parsed.functions:
            name = f"{BODILESS}{symbols[0]}"
        rule = rule_for(name)
        if rule is not None and name.startswith("@"):
            # Outside its config, a custom call's labels mean nothing. Its calling convention is given on request.
            attributes = {key: x for key, x in attributes.items() if not (key in op.attributes and is_label(key))}
            asked = rule.attributes.keys() & op.attributes.keys()
            attributes |= {key: op[key] for key in asked if key in _CALLING_CONVENTION or is_label(key)}
        # The regions of an unsupported op are dropped, so that only the op itself is reported.
        regions = (*map(self.block, op.regions), *(self.function(s, op) for s in symbols)) if rule else ()
        if name == "func.call":
            attributes = {"composite": op["name"]} if op.name.endswith(".composite") else {}
            attributes |= {"gradient": mark} if (mark := self.parsed.functions[symbols[0]].gradient) else {}
        return Op(name, op.operands, op.results, attributes, regions, op.origin)

    def with_originals(self, keys: list[str], name: str) -> list[str]:
        """JAX calls its further copies of a function `f_0`, `f_1` and so on. The key for `f` covers those too."""
        original = re.sub(r"_\d+\Z", "", keys[-1])
        return [*keys, original] if name == "func.call" and original[1:] in self.parsed.functions else keys

    def registered(self, op: Op, name: str, keys: list[str]) -> str | None:
        """The function that the module itself registers for this op."""
        candidates = [registration for key in keys for registration in self.registrations.get(key, ())]
        if not candidates or (_CONFIG not in op.attributes and rule_for(name)):
            return None
        wanted = op.get(_CONFIG, {})
        fitting = [r for r in candidates if isinstance(wanted, dict) and _contains(r.get("config", {}), wanted)]
        if len(fitting) != 1:
            offers = "; ".join(f"@{r['fn']} {r.get('config', {})}" for r in (fitting or candidates)[:20])
            raise UnsupportedError(
                f"{op.origin} with the config {wanted} matches {len(fitting)} of the module's registered lowerings, "
                f"where it must match one: {offers}. Mend those, or supply it: {suggestion(keys[0])}"
            )
        return fitting[0]["fn"]


def _contains(config: dict[str, Any], wanted: dict[str, Any]) -> bool:
    return all(key in config and _same(config[key], value) for key, value in wanted.items())


def _same(a: Any, b: Any) -> bool:
    if type(a) is not type(b):
        return False
    if isinstance(a, dict):
        return len(a) == len(b) and _contains(a, b)
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return np.array_equal(a, b) if isinstance(a, np.ndarray) else a == b


def _as_composite(op: Op) -> Op:
    """Before StableHLO had the op, a composite was a custom call whose one computation is its decomposition."""
    if not op.name.endswith("hlo.custom_call") or op["call_target_name"] != "stablehlo.composite":
        return op
    config, called = op.get("composite.backend_config"), op.get("called_computations", ())
    if len(called) != 1 or not isinstance(config, dict) or not isinstance(name := config.get("name"), str):
        return op
    if not isinstance(given := config.get("attributes", {}), dict):
        return op
    attributes = {"name": name, "decomposition": called[0], "composite_attributes": given}
    return op.replace(name="stablehlo.composite", attributes=attributes)


def _meaning(op: Op) -> tuple[str, list[str], Sequence[str], dict[str, Any]]:
    """An op's name in the rule table, its keys in `lowerings=`, the functions that it names, and its attributes."""
    name = _stablehlo_name(op.name)
    if name == "func.call":
        return name, [f"@{op['callee']}"], [op["callee"]], {}
    if op.name == "mhlo.async_start":  # Nothing is left to wait for once the function has run.
        return "func.call", [op.name], [op["called_computation"]], {}
    if name == "stablehlo.composite":
        keys, attributes = [op["name"], f"@{op['decomposition']}"], op.get("composite_attributes", {})
        # `jax.export` wraps CHLO ops so, and their own derivatives are better than their expansions'.
        rule = RULES.get(op["name"]) if op["name"].startswith("chlo.") else None
        if rule is not None and attributes.keys() <= rule.attributes.keys():
            return op["name"], keys, [], _with_named_fields(attributes)
        return "func.call", keys, [op["decomposition"]], attributes
    if name == "stablehlo.custom_call":
        target = op["call_target_name"]
        return f"@{target}", [f"@{target}", target], op.get("called_computations", ()), _custom_call_attributes(op)
    attributes = dict(op.attributes)
    symbols = [attributes.pop("fn")] if isinstance(op.get("fn"), Symbol) else []
    return name, list(dict.fromkeys([op.name, name])), symbols, attributes


def _with_named_fields(attributes: dict[str, Any]) -> dict[str, Any]:
    """A composite cannot hold CHLO's own structure for a ragged product, so it has the fields as a list."""
    if not isinstance(lists := attributes.get("ragged_dot_dimension_numbers"), tuple):
        return attributes
    names = "lhs_batching rhs_batching lhs_contracting rhs_contracting lhs_ragged rhs_group".split()
    fields = {f"{name}_dimensions": tuple(np.ravel(x).tolist()) for name, x in zip(names, lists, strict=False)}
    return {**attributes, "ragged_dot_dimension_numbers": fields}


def _custom_call_attributes(op: Op) -> dict[str, Any]:
    """What a custom call says of its work, with the entries of its config as if they were attributes."""
    attributes: dict[str, Any] = {}
    for key, value in op.attributes.items():
        if key in _CONFIG_ATTRIBUTES and isinstance(value, dict):
            attributes |= value
        elif key not in _CALLING_CONVENTION and not (key in _CONFIG_ATTRIBUTES and value == ""):
            attributes[key] = value
    return attributes
