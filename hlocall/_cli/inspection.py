"""`hlocall inspect`."""

import argparse
import dataclasses
import functools
import json
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array

from hlocall import _pipeline
from hlocall._cli.blame import alone
from hlocall._cli.running import GRADIENT_SOURCES, as_written, gradient_source, read_bundle
from hlocall._cli.samples import example_shape
from hlocall._cli.terminal import for_commands, progress, say, table
from hlocall._derivatives.doubts import find_doubts
from hlocall._errors import HloCallError
from hlocall._ir import Block, Function, Op, Trait
from hlocall._jax.utils import floating_vjp
from hlocall._linking import problems
from hlocall._module import display
from hlocall._module.signature import Entry, Signature
from hlocall._ops import RULES, evaluate
from hlocall._options import Options

Findings = dict[Op, str]


def inspect(options: argparse.Namespace) -> int:
    """Show the signature, the ops, the embedded weights, and whatever cannot be run or differentiated."""
    with progress("reading the module"):
        bundle = read_bundle(options)
        function = as_written(bundle).function
    signature = Signature.of(function, bundle.options)
    with progress("trying each op"), jax.enable_x64(True):
        block, unsupported, undifferentiable, error = _findings(function, bundle.options)
        source = "ops" if unsupported or error else gradient_source(bundle, options)
    may_doubt = source == "ops" and not (unsupported or error or bundle.program.has_own_rules)
    doubting = dataclasses.replace(bundle.options, may_lack_rules=True)  # They are listed even if they are accepted.
    doubts = sorted(set(map(str, find_doubts(block, doubting).values()))) if may_doubt else []
    undifferentiable = undifferentiable if source == "ops" else {}
    weights = [
        Entry(name, value.shape[::-1] if signature.is_column_major else value.shape, value.type.dtype)
        for name, (value, *_) in bundle.embedded_weights().items()
        if value.type.size > 1
    ]
    entries = {"inputs": signature.inputs, "outputs": signature.outputs, "weights": weights}
    findings = {"unsupported": unsupported, "not_differentiable": undifferentiable}
    ops = display.op_counts(function.body)
    if options.json:
        report = {
            "module": function.module_name,
            "function": function.name,
            "layout": bundle.layout,
            **{key: [dataclasses.asdict(entry) for entry in value] for key, value in entries.items()},
            "ops": ops,
            **{key: _listed(found) for key, found in findings.items()},
            "gradient": source,
            "doubts": doubts,
            "error": error,
        }
        say(json.dumps(report, indent=2, default=str))
        return 0
    say(f"Function @{function.name}" + (f" of module @{function.module_name}" if function.module_name else ""))
    if bundle.producer.reverses_axes and not options.layout:
        say(f"{bundle.producer.name} reverses the axes of its arrays. To see Julia's shapes, pass --layout col.")
    for key, value in entries.items():
        _section(key, [(i, display.type_of(entry), entry.name or "") for i, entry in enumerate(value)])
    _section("ops", [(count, name) for name, count in ops.items()])
    for key, found in findings.items():
        _section(key, [(f"{op.origin}: {found[op]}",) for op in _in_order(found)])
    say(f"\nGradient: from {GRADIENT_SOURCES[source]}.")
    for doubt in doubts:
        say(f"  In doubt: {doubt}.")
    if error:
        say(f"\nThe module as a whole could not be raised: {error}")
    return 0


def _section(key: str, rows: Sequence[Sequence[object]]) -> None:
    title = {"weights": "embedded weights"}.get(key, key).replace("_", " ").capitalize()
    say(f"\n{title}:\n{table(rows)}" if rows else f"\n{title}: none")


def _in_order(findings: Findings) -> list[Op]:
    return sorted({op.origin._replace(calls=()): op for op in findings}.values(), key=lambda op: op.origin.line or 0)


def _listed(findings: Findings) -> list[dict[str, Any]]:
    return [
        {"op": op.origin.name, "function": op.origin.function, "line": op.origin.line, "reason": findings[op]}
        for op in _in_order(findings)
    ]


def _findings(function: Function, options: Options) -> tuple[Block, Findings, Findings, str | None]:
    """The raised block, the ops that cannot run, those with no derivative, and any fault that is not one op's."""
    block, error = function.body, None
    unsupported = problems(block)
    if not unsupported or function.platform_index:
        try:
            shapes = [example_shape(arg.type) for arg in block.args]
            block, unsupported = _pipeline.run_passes(function, shapes, options), {}
        except HloCallError as failure:
            error = None if unsupported else for_commands(failure)
    undifferentiable: Findings = {}
    verdicts: dict[object, tuple[str | None, bool]] = {}
    for op in block.walk():
        if op not in unsupported and not op.has(Trait.CONTROL_FLOW) and _can_try(op):
            key = op.name, repr(op.attributes), op.regions, *((x.type, x.is_constant) for x in op.operands)
            why, runs = verdicts[key] = verdicts.get(key) or _tried(op)
            if why:
                (undifferentiable if runs else unsupported)[op] = why
    return block, unsupported, undifferentiable, error


def _can_try(op: Op) -> bool:
    is_static = all(value.type.is_static for value in op.uses + op.results)
    return is_static and all(inner.name in RULES for inner in Block((), (op,), ()).walk())


def _tried(op: Op) -> tuple[str | None, bool]:
    """What goes wrong when the op is traced and then differentiated, and whether it got past the first."""
    block = alone(op)
    likes = [jax.ShapeDtypeStruct(arg.shape, arg.type.dtype) for arg in block.args]
    function = functools.partial(evaluate, block)

    def differentiate(args: list[Array]) -> Any:
        results, pull = floating_vjp(function, args)
        return pull(results)

    try:
        jax.eval_shape(function, likes)
    except HloCallError as error:
        return for_commands(error).removeprefix(f"{op.origin} "), False
    try:
        jax.eval_shape(differentiate, likes)
    except Exception as error:  # JAX refuses a derivative with errors of several classes.
        return for_commands(error).removeprefix(f"{op.origin} "), True
    return None, True
