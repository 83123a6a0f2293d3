"""What imports what. The package's folders do so one way, in the order of the table in docs/architecture.md."""

import ast
import itertools
import pathlib
import re
import sys
import tomllib

ROOT = pathlib.Path(__file__).parent.parent
SOURCES = sorted((ROOT / "hlocall").glob("_[!_]*.py")) + sorted((ROOT / "hlocall").glob("_*/*.py"))


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


def test_no_layer_imports_a_later_one():
    table = re.findall(r"^\| (`_.*?) \|", (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8"), re.MULTILINE)
    layers = re.findall(r"(?<=`)_\w+", " ".join(table))
    for path in SOURCES:
        layer = path.relative_to(ROOT).with_suffix("").parts[1]
        used = {name.split(".")[1] for name in imports(path) if name.startswith("hlocall.")}
        assert used <= set(layers[: layers.index(layer) + 1]), path


def test_private_names_of_jax_and_jaxlib_are_never_imported():
    users = [path.name for path in SOURCES if any(re.match(r"jax(lib)?\.(\w+\.)*_", name) for name in imports(path))]
    assert users == []  # The compat files look them up when they are first used.


def test_the_ir_does_not_import_jax():
    assert [name for path in SOURCES if path.parent.name == "_ir" for name in imports(path) if "jax" in name] == []


def test_each_folder_of_the_package_has_one_of_tests():
    assert {path.parent.name for path in ROOT.glob("tests/_*/test_*.py")} == {p.parent.name for p in SOURCES} - {
        "hlocall"
    }


def test_all_that_the_package_and_its_tests_import_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    lines = itertools.chain(project["dependencies"], *project["optional-dependencies"].values())
    declared = {re.match(r"[\w-]+", line)[0].replace("-", "_") for line in lines}
    declared |= {"google"} if "protobuf" in declared else set()
    tests = [path for path in ROOT.glob("tests/**/*.py") if not path.name.startswith("make_")]
    own = {"hlocall", *(part for path in tests for part in (path.stem, path.parent.name))}
    own |= {path.stem for path in ROOT.glob("benchmarks/*.py")}
    imported = {name.partition(".")[0] for path in SOURCES + tests for name in imports(path)}
    assert imported - own - sys.stdlib_module_names - declared == set()
