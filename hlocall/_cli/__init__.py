"""The `hlocall` command: its arguments, and how it reports errors."""

import argparse
import importlib.metadata
import os
import pathlib
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import jax

from hlocall._cli.check import check
from hlocall._cli.files import check_output
from hlocall._cli.inspection import inspect
from hlocall._cli.julia import julia
from hlocall._cli.running import grad, run
from hlocall._cli.terminal import for_commands, on_signal, say
from hlocall._errors import BUGS, HloCallError, InternalError

_FILES = ".npz, .npy or .safetensors files, whose arrays bind by name or in order"
_EXAMPLES = "example inputs, needed only to fix dynamic sizes"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"hlocall: error: {message}. See `{self.prog} --help`.\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="hlocall", description="Inspect, run, differentiate, check or wrap a StableHLO module.")
    parser.add_argument("--version", action="version", version=f"hlocall {_version()} (JAX {jax.__version__})")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(function: Any, inputs: str | None = None, output: str | None = None) -> argparse.ArgumentParser:
        sub = commands.add_parser(function.__name__, help=function.__doc__, description=function.__doc__)
        sub.set_defaults(command=function)
        sub.add_argument("file", type=pathlib.Path, metavar="FILE", help="the module, as text or in a binary form")
        if inputs:
            sub.add_argument("inputs", type=pathlib.Path, nargs="*", default=[], metavar="INPUTS", help=inputs)
        if output:
            sub.add_argument("-o", "--output", type=pathlib.Path, required=True, metavar=output, help="where to write")
        sub.add_argument("--layout", choices=["row", "col"], help="col reverses the axes of every input and result")
        sub.add_argument("--func", default="main", metavar="NAME", help="the function to use (default: main)")
        sub.add_argument("--names", type=lambda text: text.split(","), metavar="A,B", help="the parameters' names")
        vjp = sub.add_mutually_exclusive_group()
        vjp.add_argument("--vjp", type=pathlib.Path, metavar="FILE", help="a module that is the pullback of this one")
        vjp.add_argument("--no-vjp", dest="vjp", action="store_const", const=False, help="differentiate the ops")
        return sub

    command(inspect).add_argument("--json", action="store_true", help="print the report as JSON")
    command(run, _FILES, "OUT.npz")
    command(grad, _EXAMPLES, "VJP.mlir")
    command(check, f"{_FILES} (default: random)")
    command(julia, _EXAMPLES, "NAME.jl")
    return parser


def _version() -> str:
    try:
        return importlib.metadata.version("hlocall")
    except importlib.metadata.PackageNotFoundError:
        return "from a checkout"


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser()
    # argparse takes no positional argument after an option, as in `run FILE --layout col INPUTS`.
    options, rest = parser.parse_known_args(argv)
    if rest and ("inputs" not in options or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    options.inputs = [*getattr(options, "inputs", ()), *map(pathlib.Path, rest)]
    return options


def _report(level: str, message: object) -> None:
    say(f"hlocall: {level}: {for_commands(message)}", sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    options = _parse(argv)
    try:
        # Python's own handler would wait for compiled code to return, which an endless loop never does.
        with on_signal(signal.SIGINT, signal.SIG_DFL), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _report("warning", message)
            if "output" in options:
                check_output(options.output, [options.file, *options.inputs, *filter(None, [options.vjp])])
            return options.command(options)
    except BrokenPipeError:  # Such as `| head`. Python would complain again as it flushed.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        _report("error", "interrupted.")
        return 130
    except HloCallError as error:
        _report("error", error)
    except BUGS as error:
        _report("error", InternalError.during("the command", error))
    except Exception as error:
        _report("error", f"{type(error).__name__}: {error}")
    return 1
