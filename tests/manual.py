"""Finds the manual's examples and runs them. As a script, it runs the one with a given name.

| block | meaning |
| --- | --- |
| `python` | one that imports hlocall starts an example, and the blocks after it continue that example |
| `print(...)  # text` | the line must print that text, in which `...` stands for anything |
| `text title="Error"` | the Python block before it must raise an `HloCallError` with this message |
| `text title="Output"` | the Python block before it must print this |
| `console` | each `$ hlocall ...` must print the lines below it |
"""

import contextlib
import doctest
import inspect
import io
import pathlib
import re
import shlex
import sys
from typing import NamedTuple

import hlocall
from hlocall._cli import main

ROOT = pathlib.Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
_MEMBERS = [name for name in vars(hlocall.Module) if not name.startswith("_") or name == "__call__"]
PUBLIC = {name: getattr(hlocall, name) for name in hlocall.__all__}
PUBLIC |= {f"Module.{name}": getattr(hlocall.Module, name) for name in _MEMBERS}
TEXTS = {page.name: page.read_text(encoding="utf-8") for page in PAGES}
TEXTS |= {name: inspect.getdoc(member) for name, member in PUBLIC.items()}


class Block(NamedTuple):
    kind: str
    code: str
    line: int


def blocks_of(text):
    return [
        Block(match[2], re.sub(f"(?m)^{match[1]}", "", match[3]), text.count("\n", 0, match.start(3)))
        for match in re.finditer(r"^( *)```([^\n]*)\n(.*?)^\1```$", text, re.DOTALL | re.MULTILINE)
    ]


def imports_of(blocks):
    code = "".join(block.code for block in blocks if block.kind == "python")
    lines = re.findall(r"^(?:from|import) (\w+(?:, \w+)*)(?: import (\w+))?", code, re.MULTILINE)
    return [(package, member) for packages, member in lines for package in packages.split(", ")]


def _examples():
    for name, text in TEXTS.items():
        examples = []
        for block in blocks_of(text):
            if block.kind in ("python", "console", 'text title="Error"', 'text title="Output"'):
                if not examples or "hlocall" in dict(imports_of([block])):
                    examples.append([])
                examples[-1].append(block)
        yield from ((f"{name}-{number}", blocks) for number, blocks in enumerate(examples, 1))


EXAMPLES = dict(_examples())


def check_output(shown, printed):
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    is_same = doctest.OutputChecker().check_output(shown.strip(), printed.strip(), flags)
    assert is_same, f"The manual shows\n{shown}\nbut the example gives\n{printed}"


def _run_commands(block):
    for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block.code, re.MULTILINE):
        program, *arguments = shlex.split(command)
        assert program == "hlocall"
        with contextlib.redirect_stdout(printed := io.StringIO()), contextlib.redirect_stderr(printed):
            status = main(arguments)
        check_output(shown, printed.getvalue())
        assert bool(status) == ("hlocall: error:" in shown)


def _run_python(name, block, next_block, scope):
    code = compile("\n" * block.line + block.code, name, "exec")
    if next_block.kind == 'text title="Error"':
        try:
            exec(code, scope)
        except hlocall.HloCallError as error:
            return check_output(next_block.code, f"{type(error).__name__}: {error}")
        raise AssertionError(f"The manual shows an error at line {next_block.line}, but the example raises none.")
    with contextlib.redirect_stdout(printed := io.StringIO()):
        exec(code, scope)
    comments = "\n".join(re.findall(r"^ *print\(.*\)  # (.*)", block.code, re.MULTILINE))
    check_output(next_block.code if next_block.kind == 'text title="Output"' else comments, printed.getvalue())


def run(name, blocks):
    scope = {"__name__": "__main__"}
    for block, next_block in zip(blocks, [*blocks[1:], Block("", "", 0)], strict=True):
        if block.kind == "python":
            _run_python(name, block, next_block, scope)
        elif block.kind == "console":
            _run_commands(block)


if __name__ == "__main__":
    run(sys.argv[1], EXAMPLES[sys.argv[1]])
