"""A `lazy import` that a dataclass's annotation names is resolved at once, which slows every command."""

import subprocess
import sys


def test_defining_a_method_does_not_import_pyarrow():
    code = "import sys, wardstar.engine.validation, wardstar.method; sys.exit('pyarrow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
