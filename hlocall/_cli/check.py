"""`hlocall check`."""

import argparse
import collections
import dataclasses
import functools
from collections.abc import Callable

import jax
import numpy as np

from hlocall import _pipeline
from hlocall._cli import blame, reference
from hlocall._cli.files import read_inputs
from hlocall._cli.numerics import Arrays, GradientCheck, Verdict, compiled, difference, rounding_of
from hlocall._cli.running import GRADIENT_SOURCES, as_written, declared, flat_call, gradient_source, read_bundle
from hlocall._cli.samples import MOST_TRIPS, capped, example_shape, samples
from hlocall._cli.terminal import Progress, for_commands, progress, say
from hlocall._derivatives import doubts
from hlocall._errors import HloCallError, UnsupportedError
from hlocall._ir import Block, Function, Op
from hlocall._ir.host_arrays import nudged
from hlocall._jax.boundary import check_status
from hlocall._module.bundle import Bundle
from hlocall._module.module import Module
from hlocall._module.signature import Signature
from hlocall._ops.callbacks import CALLBACK, track_callbacks
from hlocall._options import Options

_NEIGHBOURS = 3
_STOPS_GRADIENTS = "enzyme.ignore_derivatives"


class _Failure(HloCallError):
    """The check found a fault."""


def check(options: argparse.Namespace) -> int:
    """Compare the module's results with those of XLA alone, and its gradient with finite differences."""
    with progress("reading the module"):
        bundle = read_bundle(options)
        function = as_written(bundle).function
        _pipeline.check(function)
    if kernel := next((op for op in function.body.walk() if op.name == "hlocall.custom_call"), None):
        raise UnsupportedError(f"{kernel.origin} is native code, which check does not run.")
    # Finite differences need float64, which some accelerators lack, and others round a product's operands to TF32.
    if jax.config.jax_platforms and "cpu" not in jax.config.jax_platforms:
        jax.config.update("jax_platforms", f"{jax.config.jax_platforms},cpu")
    with jax.default_device(jax.devices("cpu")[0]), jax.enable_x64(True), jax.default_matmul_precision("highest"):
        signature = Signature.of(function, bundle.options)
        given = declared(read_inputs(options.inputs, signature), signature) if options.inputs else None
        try:
            _check(bundle, function, given, gradient_source(bundle, options))
        except _Failure as failure:
            were_random = not given and bool(function.body.args)
            advice = "\nThe inputs were random. To use real ones, give INPUTS." * were_random
            raise _Failure(*failure.args, advice) from None
    return 0


def _check(bundle: Bundle, function: Function, given: Arrays | None, source: str) -> None:
    with progress("compiling and running the module"):
        shapes = [x.shape for x in given] if given else [example_shape(x.type) for x in function.body.args]
        block = _pipeline.run_passes(function, shapes, blame.on_cpu(as_written(bundle).options))
        raised, block = block, track_callbacks(block)
        inputs, results = (given, compiled(block)(given)) if given else _random_run(block)
    if block is not raised:
        check_status(results[-1])
    say(f"Values: {_check_values(bundle, function, block, inputs, results)}")
    if (index := next((i for i, y in enumerate(results) if blame.has_nan(y)), None)) is not None:
        spoilt = any(map(blame.has_nan, inputs))
        cause = _cause(lambda state: blame.nan_value(block, inputs, state), "An input holds NaN." if spoilt else "")
        raise _Failure(f"Result {index} holds NaN. {cause}")
    if not blame.has_gradient(block):
        say("Gradient: there is none, as that takes a floating input and a floating result.")
    elif source != "ops":
        say(f"Gradient: from {GRADIENT_SOURCES[source]}; {_check_pullback(bundle, block, inputs)}")
    else:
        say(f"Gradient: {_check_gradient(function, block, inputs)}")
        for doubt in dict.fromkeys(doubts.find_doubts(raised, bundle.options).values()):
            doubts.report(function.name, doubt)


def _random_run(block: Block) -> tuple[Arrays, Arrays]:
    """The first random inputs whose results are finite, or else are not NaN, or else the first of all."""
    endless: list[Op] = []
    has_loop = bool(block.args) and any(op.name == "stablehlo.while" for op in block.walk())
    run, trial = compiled(block), compiled(capped(block, endless.append))
    kept: dict[bool, tuple[Arrays, Arrays]] = {}
    for inputs in samples([arg.type for arg in block.args]):
        if has_loop:
            overruns = len(endless)
            trial(inputs)
            jax.effects_barrier()
            if len(endless) > overruns:
                continue
        results = run(inputs)
        if all(map(blame.is_finite, results)):
            return inputs, results
        kept.setdefault(any(map(blame.has_nan, results)), (inputs, results))
    if not kept:
        raise _Failure(f"Nothing was checked, as {endless[0].origin} was still going after {MOST_TRIPS:,} trips.")
    return kept[min(kept)]


def _cause(search: Callable[[Progress], Op | None], otherwise: str = "") -> str:
    with progress("looking for the op at fault") as state:
        op = search(state)
    return f"The first op at fault is {op.origin}." if op else otherwise or "No single op could be found at fault."


def _check_values(bundle: Bundle, function: Function, block: Block, inputs: Arrays, results: Arrays) -> str:
    if callback := next((op for op in function.body.walk() if op.name == CALLBACK), None):
        return f"NOT COMPARED, as XLA alone would follow the address in {callback.origin}."
    eps, with_xla = rounding_of(block), functools.partial(reference.results, bundle)
    try:
        with progress("running the module with XLA alone"):
            wanted = with_xla(inputs)
            if len(wanted) != len(results):
                raise reference.CannotRun(f"it gives {len(wanted)} results for {len(results)}")
            if not any(difference(got, want, eps) for got, want in zip(results, wanted, strict=True)):
                return "agree with XLA alone."
            rng = np.random.default_rng(0)
            near = [with_xla([nudged(x, 2 * eps, rng) for x in inputs]) for _ in range(_NEIGHBOURS)]
    except reference.CannotRun as reason:
        return f"NOT COMPARED, as XLA alone cannot run this module: {reason}"
    for i, (got, want, *neighbours) in enumerate(zip(results, wanted, *near, strict=True)):
        if how := difference(got, want, eps, neighbours):
            raise _Failure(f"Result {i} {how}. {_cause(lambda _: blame.wrong_value(bundle, function, inputs))}")
    return "agree with XLA alone, as far as rounding the inputs lets them be known."


def _check_pullback(bundle: Bundle, block: Block, inputs: Arrays) -> str:
    """A producer's rule may differ from finite differences on purpose, so only a gradient that is not finite fails."""
    module = Module(dataclasses.replace(bundle, layout="row"))
    with progress("compiling and running the gradient"):
        test = GradientCheck(block, inputs, lambda args: flat_call(module)(*args))
    for index, gradient in test.gradients.items():
        if not blame.is_finite(gradient):
            raise _Failure(f"The pullback's gradient of {module._signature.describe(index)} is not finite.")
    with progress("taking finite differences") as state:
        verdicts = collections.Counter(test.judge(index)[0] for index in state.over(list(test.gradients)))
    line = f"it agrees with finite differences for {verdicts[Verdict.AGREES]} of {verdicts.total()} floating inputs."
    cause = "by a rule of the producer's, or as it is another function's pullback"
    return f"{line}\n  For {differing} it differs: {cause}." if (differing := verdicts[Verdict.DIFFERS]) else line


def _check_gradient(function: Function, block: Block, inputs: Arrays) -> str:
    try:
        with progress("compiling and running the gradient"):
            test = GradientCheck(block, inputs)
    except (UnsupportedError, NotImplementedError) as error:
        return f"NOT COMPARED: {for_commands(error)}"
    describe = Signature.of(function, Options()).describe
    for index, gradient in test.gradients.items():
        if not blame.is_finite(gradient):
            cause = _cause(lambda state: blame.nan_gradient(block, inputs, test.cotangents, state))
            what = "NaN" if np.isnan(gradient).any() else "an infinity"
            raise _Failure(f"The gradient of {describe(index)} holds {what}. {cause}")
    if stop := next((op for op in block.walk() if op.name == _STOPS_GRADIENTS), None):
        return f"finite, but NOT COMPARED, as {stop.origin} makes it differ from finite differences on purpose."
    with progress("taking finite differences") as state:
        verdicts = {index: test.judge(index) for index in state.over(list(test.gradients))}
    for index, (verdict, figures) in verdicts.items():
        if verdict is Verdict.DIFFERS:
            cause = _cause(lambda state: blame.wrong_gradient(block, inputs, state))
            raise _Failure(f"The gradient of {describe(index)} is wrong: {figures}. {cause}")
    counts = collections.Counter(verdict for verdict, _ in verdicts.values())
    agreeing = len(verdicts) - counts[Verdict.UNCLEAR]
    if not agreeing:
        return "finite, but NOT COMPARED, as the module is not smooth enough at these inputs."
    lines = [f"agrees with finite differences for {agreeing} of {len(verdicts)} floating inputs."]
    if rounded := counts[Verdict.AGREES_IN_64_BITS]:
        lines.append(f"For {rounded} it does so only when computed in 64 bits: rounding costs it over 0.1%.")
    if unclear := counts[Verdict.UNCLEAR]:
        lines.append(f"For {unclear} it is NOT COMPARED, as the module is not smooth enough there.")
    return "\n  ".join(lines)
