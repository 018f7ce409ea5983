"""Runs fuzz_parsers.py on Python 3.14, the newest version that atheris supports.

    python tests/support/run_fuzzer.py wire|documents CORPUS_DIRECTORY -max_total_time=120

The fuzzer imports a temporary copy of the source in which Python 3.15's syntax is rewritten for 3.14.
Line numbers in its tracebacks refer to that copy. `.ci/install-fuzzer` creates the 3.14 environment.
"""

import ast
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from importlib.metadata import distribution
from pathlib import Path

DIRECTORY = Path(__file__).resolve().parent
ROOT = next(parent for parent in DIRECTORY.parents if (parent / "pyproject.toml").exists())
FUZZER_PYTHON = ROOT / ".tools/fuzz/bin/python"

# Substitutes for the builtins and types that are new in Python 3.15.
SITECUSTOMIZE = """
import builtins
import typing

from typing_extensions import Sentinel, TypeForm


class frozendict(dict):
    def __hash__(self):
        return hash(frozenset(self.items()))


builtins.frozendict, builtins.sentinel = frozendict, Sentinel
typing.TypeForm = TypeForm
"""


class Backporter(ast.NodeTransformer):
    """Makes lazy imports eager, and rewrites unpacking in a comprehension as a nested loop."""

    def visit(self, node):
        self.generic_visit(node)
        match node:
            case ast.Import() | ast.ImportFrom():
                node.is_lazy = 0
            case ast.ListComp() | ast.SetComp() | ast.GeneratorExp() if isinstance(node.elt, ast.Starred):
                node.generators.append(ast.comprehension(ast.Name("_item"), node.elt.value, [], 0))
                node.elt = ast.Name("_item")
            case ast.DictComp(value=None):
                items = ast.Call(ast.Attribute(node.key, "items"))
                node.key, node.value = ast.Name("_key"), ast.Name("_value")
                node.generators.append(ast.comprehension(ast.Tuple([node.key, node.value]), items, [], 0))
        return node


def backport_source(source):
    return ast.unparse(Backporter().visit(ast.parse(source)))


def write_backport(output_directory):
    """Write the wheel's packages, its entry points and the fuzz harness to `output_directory`, for Python 3.14."""
    pyproject = tomllib.loads((ROOT / "pyproject.toml").read_text())
    ignore = shutil.ignore_patterns("__pycache__")
    for package in pyproject["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]:
        shutil.copytree(ROOT / package, output_directory / Path(package).name, ignore=ignore)
    for name in ("fuzz_parsers.py", "serialization_samples.py"):
        shutil.copy(DIRECTORY / name, output_directory)
    for path in output_directory.rglob("*.py"):
        path.write_text(backport_source(path.read_text()))
    (output_directory / "sitecustomize.py").write_text(SITECUSTOMIZE)
    installed = distribution("wardstar")
    metadata_directory = output_directory / f"wardstar-{installed.version}.dist-info"
    metadata_directory.mkdir()
    for name in ("METADATA", "entry_points.txt"):
        (metadata_directory / name).write_text(installed.read_text(name))


def run_fuzzer(arguments):
    """Run fuzz_parsers.py with the command-line `arguments`, and return its exit status."""
    if not FUZZER_PYTHON.exists():
        sys.exit(f"{FUZZER_PYTHON} does not exist; run .ci/install-fuzzer")
    with tempfile.TemporaryDirectory(prefix="wardstar-fuzz-") as directory:
        write_backport(Path(directory))
        command = [FUZZER_PYTHON, Path(directory, "fuzz_parsers.py"), *arguments]
        return subprocess.run(command, env=os.environ | {"PYTHONPATH": directory}).returncode


if __name__ == "__main__":
    sys.exit(run_fuzzer(sys.argv[1:]))
