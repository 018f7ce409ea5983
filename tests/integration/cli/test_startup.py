"""Startup optimizations that rely on undocumented behaviour of httpx and pyarrow.

A test without the optimization fails once the library no longer needs it.
"""

import subprocess
import sys

import pytest


def run_python(*statements):
    source = "\n".join(["import sys", "from wardstar_cli import startup", *statements])
    return subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, check=True).stdout.split()


@pytest.mark.parametrize(("setup", "expected"), [("", "True"), ("startup.configure_startup()", "False")])
def test_httpx_imports_its_command_line_unless_skipped(setup, expected):
    assert run_python(setup, "from httpx import Client", "print('click' in sys.modules)") == [expected]


@pytest.mark.parametrize(("setup", "expected"), [("", "True"), ("startup.defer_pandas_import()", "False")])
def test_pyarrow_imports_pandas_unless_deferred_and_still_converts_to_it(setup, expected):
    assert run_python(
        "startup.has_plug_ins = lambda: False",
        setup,
        "import pyarrow as pa",
        "table = pa.table({'age': pa.array([40])})",
        "print('pandas' in sys.modules, type(table.to_pandas()).__name__)",
    ) == [expected, "DataFrame"]
