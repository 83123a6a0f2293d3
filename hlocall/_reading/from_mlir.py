"""A parsed MLIR module to `_ir`."""

import contextlib
import json
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from jaxlib.mlir import ir

from hlocall import _limits
from hlocall._errors import HloCallError, ReadError, UnsupportedError
from hlocall._ir import Block, Function, Op, Origin, ParsedModule, Symbol, Type, Value
from hlocall._ir.nodes import as_tuples
from hlocall._jax.jaxlib_compat import deserialize_portable_artifact, to_bytecode
from hlocall._reading import names
from hlocall._reading.annotations import is_foreign, is_label
from hlocall._reading.attributes import parse_attribute, parse_fields
from hlocall._reading.blobs import Blobs, DeferredArray, cut_blobs
from hlocall._reading.constants import resource_name, stored_array
from hlocall._reading.generic_form import PLACEHOLDER
from hlocall._reading.global_variables import DEFINITIONS, INDIRECT_LOAD, LOADS, GlobalVariables
from hlocall._reading.hlo_proto import CARRIED
from hlocall._reading.lexing import STRING, closing, split
from hlocall._reading.meshes import mesh_attributes
from hlocall._reading.types import Nested, parse_type
from hlocall._reading.worker import decoded

_CONSTANTS = {"shape.const_shape", *(f"{name}.constant" for name in ("arith", "chlo", "mhlo", "sdy", "stablehlo"))}
# XLA builds the padded or dilated operand, however small the op's result is.
_WIDENING = {"base_dilations", "edge_padding_high", "edge_padding_low", "interior_padding", "lhs_dilation", "padding"}
_MARKS = {  # A function's attributes, by the field of `Function` that each fills.
    "pullback": names.PULLBACK_ATTRIBUTE,
    "value_pullback": names.VALUE_PULLBACK_ATTRIBUTE,
    "structure": names.STRUCTURE_ATTRIBUTE,
    "gradient": names.GRADIENT_ATTRIBUTE,
}
_PARAMETER_MARKS = (names.PATH_ATTRIBUTE, "jax.const", "jax.global_constant")
_OPERANDS = re.compile(rf"{STRING}\(")
_LONGEST_TABLE = 4096  # Of integers that an attribute turns into tuples.

Values = Value | tuple["Values", ...]


def from_mlir(module: ir.Module, blobs: Blobs | None) -> ParsedModule:
    """`blobs` are the constants cut from the module's text; None if it was never text."""
    tops = _modules_with_functions(module.operation)
    # VHLO comes as text, or as an artifact too old to say that it is one.
    if any(op.name.startswith("vhlo.") for top in tops for op in _ops(top.regions[0].blocks[0])):
        return from_mlir(decoded(deserialize_portable_artifact, to_bytecode(module), context=module.context), blobs)
    if len(tops) <= 1:
        return _module(tops[0] if tops else module.operation, blobs, "")
    # Each function is then called `module::function`. A module with no name of its own goes by its position.
    given = [symbol_name(top) if "sym_name" in top.attributes else "" for top in tops]
    prefixes = [f"{name if name and given.count(name) == 1 else i}::" for i, name in enumerate(given)]
    parts = [_module(top, blobs, prefix) for top, prefix in zip(tops, prefixes, strict=True)]
    if len(set(prefixes)) < len(prefixes) or any(part.registrations for part in parts):
        raise UnsupportedError("These modules cannot be told apart, or register lowerings. Pass one at a time.")
    return ParsedModule({name: function for part in parts for name, function in part.functions.items()}, ())


def _modules_with_functions(module: Any) -> list[Any]:
    """The outermost ones. A function can call only those of its own module, so any further in are out of reach."""
    ops = _ops(module.regions[0].blocks[0])
    if any(op.name.startswith("vhlo.") or (op.name == "func.func" and len(op.regions[0].blocks)) for op in ops):
        return [module]
    return [inner for op in ops if op.name == "builtin.module" for inner in _modules_with_functions(op)]


def _module(top: Any, blobs: Blobs | None, prefix: str) -> ParsedModule:
    ops = _ops(top.regions[0].blocks[0])
    name = symbol_name(top) if "sym_name" in top.attributes else ""
    counts = [top.attributes[key] for key in ("mhlo.num_replicas", "mhlo.num_partitions") if key in top.attributes]
    devices = math.prod(count.value for count in counts if isinstance(count, ir.IntegerAttr))
    functions, registrations, converter = {}, [], _Converter(blobs, prefix)
    definitions = (converter.variable(op) for op in ops if _name(op) in DEFINITIONS)
    converter.variables = GlobalVariables(definitions, map(_name, operations(top)))
    for op in ops:
        if op.name == "func.func" and len(op.regions[0].blocks):
            functions[prefix + symbol_name(op)] = converter.function(op, name, devices)
        elif _name(op) == "enzymexla.lowering.register":
            registrations.append(_checked_registration(converter.located(op, 0)))
    return ParsedModule(functions, tuple(registrations))


def _checked_registration(op: Any) -> Op:
    if not all(isinstance(op.get(key), str) for key in ("op_name", "fn")) or not isinstance(op.get("config", {}), dict):
        raise ReadError(f'{op.origin} must name an op, a function and a config: "my.op" @fn ({{"key" = "value"}}).')
    return op


def _name(op: Any) -> str:
    name = op.name
    return op.attributes["name"].value if name == PLACEHOLDER else name


def _ops(block: ir.Block) -> list[Any]:
    return [view.operation for view in block.operations]


def operations(op: Any) -> Iterator[Any]:
    """This op, and every op under it."""
    pending = [op]
    while pending:
        yield (op := pending.pop())
        pending += [inner for region in op.regions for block in region.blocks for inner in _ops(block)]


def symbol_name(op: Any) -> str:
    return op.attributes["sym_name"].value_bytes.decode(errors="surrogateescape")


def _fresh(type: Nested) -> Values:
    return Value(type) if isinstance(type, Type) else tuple(map(_fresh, type))


def _flat(values: Iterable[Values]) -> Iterator[Value]:
    for value in values:
        if isinstance(value, Value):
            yield value
        else:
            yield from _flat(value)


def _printed_alone(op: Any) -> str:
    """The generic form of one op. Printing it in place would number all of its function's values first."""
    copy = op.clone(ip=False).operation
    text = copy.get_asm(print_generic_op_form=True, assume_verified=True)
    copy.erase()
    return text


def _printed(op: Any, name: str) -> str:
    try:
        return str(op.attributes[name])
    except TypeError:
        # The bindings cannot hand over a complex tensor, but they can print the entry that holds it.
        entry = op.attributes[list(op.attributes).index(name)]
        return repr(entry).removeprefix(f"NamedAttribute({name}=")[:-1]


class _Converter:
    def __init__(self, blobs: Blobs | None, prefix: str) -> None:
        self.blobs = blobs
        self.prefix = prefix  # Of the names of the module's functions.
        self.declared: dict[tuple[str, str], bool] = {}  # Whether an op's definition has an attribute, by their names.
        self.name = ""  # Of the function that is being read.
        self.values: dict[Any, Values] = {}
        self.types: dict[Any, Nested] = {}
        self.parsed: dict[str, Any] = {}
        self.variables = GlobalVariables()

    def function(self, op: Any, module_name: str, devices: int) -> Function:
        self.name, self.values = self.prefix + symbol_name(op), {}
        body = self.region(op, op.regions[0], 0).replace(name=self.name)
        arguments = list(op.regions[0].blocks[0].arguments)
        tables = list(op.attributes["arg_attrs"]) if "arg_attrs" in op.attributes else [{}] * len(arguments)
        paths, platform_index, hoisted = [], None, 0
        for argument, table in zip(arguments, tables, strict=True):
            values = list(_flat([self.values[argument]]))
            marks = {key: self.parse(op, str(table[key])) for key in _PARAMETER_MARKS if key in table}
            path = names.recorded_path(str(argument.location), marks.get(names.PATH_ATTRIBUTE))
            paths += [path if len(values) == 1 else None] * len(values)
            hoisted += marks.get("jax.const") is True
            if marks.get("jax.global_constant") == "_platform_index" and len(values) == 1:
                platform_index = values[0]
        is_public = "sym_visibility" not in op.attributes or op.attributes["sym_visibility"].value == "public"
        notes: dict[str, Any] = {"module_name": module_name, "devices": devices}
        notes |= {x: str(self.parse(op, _printed(op, key))) for x, key in _MARKS.items() if key in op.attributes}
        return Function(body, is_public, tuple(paths), platform_index, hoisted, **notes)

    def origin(self, op: Any, name: str) -> Origin:
        return Origin(name, self.name, None if self.blobs is None else getattr(op.location, "start_line", None))

    @contextlib.contextmanager
    def reporting(self, op: Any) -> Iterator[None]:
        try:
            yield
        except HloCallError as error:
            raise type(error)(f"{self.origin(op, _name(op))}: {error}") from None
        except (ValueError, OverflowError) as error:  # MLIR has not checked those of an op that it does not know.
            raise ReadError(f"{self.origin(op, _name(op))}: its attributes cannot be read ({error}).") from None

    def type(self, value: Any) -> Nested:
        key = value.type
        if (type := self.types.get(key)) is None:
            type = self.types[key] = parse_type(_awaited(str(key)))
        return type

    def define(self, values: Iterable[Any]) -> tuple[Value, ...]:
        fresh = {value: _fresh(self.type(value)) for value in values}
        self.values.update(fresh)
        return tuple(_flat(fresh.values()))

    def operands(self, op: Any) -> tuple[Values, ...]:
        try:
            return tuple([self.values[operand] for operand in op.operands])
        except KeyError:
            raise ReadError("an operand is used before it is defined.") from None

    def region(self, owner: Any, region: Any, depth: int) -> Block:
        with self.reporting(owner):
            _limits.check_depth(depth)
            if len(region.blocks) != 1 or not (ops := _ops(region.blocks[0])):
                raise UnsupportedError("a region is not one block of ops, as StableHLO's are.")
            args = self.define(region.blocks[0].arguments)
        *body, terminator = ops
        kept = tuple([op for source in body if (op := self.located(source, depth))])
        with self.reporting(terminator):
            if not terminator.name.endswith(("return", "yield")):
                raise ReadError("it ends a region, where a return must stand.")
            return Block(args, kept, tuple(_flat(self.operands(terminator))))

    def located(self, op: Any, depth: int) -> Op | None:
        regions = tuple([self.region(op, region, depth + 1) for region in op.regions]) if len(op.regions) else ()
        with self.reporting(op):
            return self.op(op, regions)

    def op(self, op: Any, regions: tuple[Block, ...]) -> Op | None:
        name, operands = _name(op), self.operands(op)
        # Passes trust `hlocall.` ops and ops that MLIR has verified, so a module must not be able to pose as either.
        if name.startswith(("hlocall.", "@")) or (name != op.name and op.context.is_registered_operation(name)):
            raise ReadError("a module may not use this name.")
        if name in _CONSTANTS:
            self.values[op.result] = self.constant(op)
        elif name in LOADS and len(op.results) == 1:
            self.values[op.result] = self.loaded(op)
        elif name == INDIRECT_LOAD and [getattr(x, "type", None) for x in operands] == list(map(self.type, op.results)):
            self.values.update(zip(op.results, operands, strict=True))
        elif name in ("stablehlo.tuple", "mhlo.tuple"):
            self.values[op.result] = operands
        elif name in ("stablehlo.get_tuple_element", "mhlo.get_tuple_element"):
            self.values[op.result] = operands[0][op.attributes["index"].value]  # type: ignore[index]
        else:
            results = self.define(op.results)
            attributes = self.attributes(op) | mesh_attributes(op)
            return Op(name, tuple(_flat(operands)), results, attributes, regions, self.origin(op, name))
        return None

    def constant(self, op: Any) -> Value:
        type = self.type(op.result)
        if not isinstance(type, Type):
            raise UnsupportedError("a constant must be a tensor.")
        if (array := stored_array(op, type)) is None:
            array = self.parse(op, _printed(op, "value" if "value" in op.attributes else "shape"))
        data: Any = array if isinstance(array, DeferredArray) else Value.of(np.asarray(array, type.dtype)).data
        return Value(type if type.is_static else Type.of(array), data, resource_name(op))

    def variable(self, op: Any) -> dict[str, Any]:
        with self.reporting(op):
            return self.fields(op, {key: _printed(op, key) for key in op.attributes})

    def loaded(self, op: Any) -> Value:
        fields, type = self.attributes(op), str(op.result.type)
        name = str(fields.get("global", fields.get("fn"))).removeprefix(self.prefix)
        return self.variables.load(name, parse_type(re.sub(r"\A!util\.ptr<(.*)>", r"\1", type)))

    def parse(self, op: Any, text: str) -> Any:
        if text in self.parsed:
            return self.parsed[text]
        blobs = self.blobs or {}
        if self.blobs is None and "dense_resource<" in text:
            blobs = cut_blobs(_printed_alone(op))[1]
        value = parse_attribute(text, blobs)
        value = _prefixed(value, self.prefix) if self.prefix else value
        if len(text) <= _LONGEST_TABLE:
            self.parsed[text] = value
        return value

    def fields(self, op: Any, printed: dict[str, str]) -> dict[str, Any]:
        values = {key: self.parse(op, text) for key, text in printed.items()}
        if op.name == PLACEHOLDER:
            return _prefixed(parse_fields(values["fields"], self.blobs or {}), self.prefix)
        # An unknown op keeps its `<{properties}>` where only the printer sees them.
        return values if op.context.is_registered_operation(op.name) else values | self.parse(op, _properties(op))

    def attributes(self, op: Any) -> dict[str, Any]:
        name = op.name
        printed = {key: _printed(op, key) for key in op.attributes if self.may_matter(op, key)}
        values = self.fields(op, printed)
        values = {key: as_tuples(x.tolist()) if _is_table(x) else x for key, x in values.items() if not is_foreign(key)}
        if name.startswith(("stablehlo.", "mhlo.")):
            for key in _WIDENING.intersection(values):
                _limits.check_widening(key, values[key])
        if name in ("mhlo.bitcast", "stablehlo.custom_call") and (carried := self.carried(op)):
            values[CARRIED] = carried
        return {**values, "hlocall.printed": printed} if name.endswith("hlo.custom_call") else values

    def may_matter(self, op: Any, key: str) -> bool:
        """A custom call keeps its labels, which a lowering may want."""
        if is_foreign(key):
            return False
        if not is_label(key) or op.name.endswith("hlo.custom_call") or not op.context.is_registered_operation(op.name):
            return True
        if (op.name, key) not in self.declared:
            self.declared[op.name, key] = key in [split(entry, "=")[0] for entry in split(_properties(op)[1:-1])]
        return self.declared[op.name, key]

    def carried(self, op: Any) -> dict[str, Any] | None:
        """What `hlo_proto` kept of an HLO instruction. A bitcast that was printed as MHLO has its own layouts."""

        def parsed(key: str, default: Any = None) -> Any:
            return self.parse(op, _printed(op, key)) if key in op.attributes else default

        if isinstance(found := parsed("mhlo.frontend_attributes"), dict) and isinstance(found.get(CARRIED), str):
            return json.loads(found[CARRIED], object_hook=lambda x: {key: as_tuples(x[key]) for key in x})
        layouts = parsed("source_layout"), parsed("result_layout")
        if op.name != "mhlo.bitcast" or not all(map(_is_table, layouts)):
            return None
        source, result = (tuple(layout.ravel().tolist()) for layout in layouts)
        return {"operands": (source,), "result": None if "T(" in str(parsed("xla_shape")) else result}


def _properties(op: Any) -> str:
    """The attributes that an op's definition declares, which MLIR prints apart from the others."""
    text = _printed_alone(op)
    start = closing(text, _OPERANDS.search(text).end() - 1)  # type: ignore[union-attr]
    return text[start + 2 : closing(text, start + 2)] if text.startswith(" <{", start) else "{}"


def _awaited(type: str) -> str:
    """XLA's bundle of an asynchronous op's operands, results and state stands for the results."""
    entries = split(type.partition("<")[2][:-1]) if type.startswith("!mhlo.async_bundle<") else ()
    return entries[1] if len(entries) > 1 else type


def _prefixed(value: Any, prefix: str) -> Any:
    if isinstance(value, dict):
        return {key: _prefixed(item, prefix) for key, item in value.items()}
    if isinstance(value, tuple) and not isinstance(value, DeferredArray):
        return tuple(_prefixed(item, prefix) for item in value)
    return Symbol(prefix + value) if isinstance(value, Symbol) else value


def _is_table(value: Any) -> bool:
    """Whether this is a short list of sizes or flags, which older modules write as a tensor."""
    return isinstance(value, np.ndarray) and value.dtype.kind in "iub" and value.size <= _LONGEST_TABLE
