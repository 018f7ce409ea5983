import re
import subprocess
import sys

import pytest

from support import run_fuzzer
from support.requirements import skip_or_fail


@pytest.mark.parametrize("target", ["wire", "documents"])
def test_fuzzing_finds_nothing(target, tmp_path):
    if not run_fuzzer.FUZZER_PYTHON.exists():
        skip_or_fail("atheris is not installed; run .ci/install-fuzzer")
    command = [sys.executable, run_fuzzer.__file__, target, tmp_path / "corpus", "-seed=1", "-max_total_time=8"]
    completed = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert completed.returncode == 0, completed.stdout[-4000:] + completed.stderr[-4000:]
    assert re.search(r"^#\d+\s+NEW", completed.stderr, re.MULTILINE), "it reached no code beyond its seeds"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("lazy import json", "import json"),
        ("lazy from json import dumps", "from json import dumps"),
        ("[*row for row in rows]", "[_item for row in rows for _item in row]"),
        ("{**row for row in rows}", "{_key: _value for row in rows for _key, _value in row.items()}"),
    ],
)
def test_new_syntax_is_backported(source, expected):
    assert run_fuzzer.backport_source(source) == expected
