"""Time a small `wardstar simulate` against `python -c 'import numpy'`, and time `wardstar demo`."""

import subprocess
import sys
from pathlib import Path

from harness import reporting
from harness.system import REPOSITORY_ROOT, measure_medians, time_call

WARDSTAR_PATH = Path(sys.executable).with_name("wardstar")
SITE_OPTIONS = [f"--site={path}" for path in sorted(REPOSITORY_ROOT.glob("examples/sites/*.csv"))]


def make_command_timer(*command):
    """Return a function that runs `command` and returns its wall-clock seconds."""
    return lambda: time_call(lambda: subprocess.run(command, check=True, capture_output=True))


if __name__ == "__main__":
    time_simulation = make_command_timer(
        WARDSTAR_PATH, "simulate", REPOSITORY_ROOT / "examples/mean_age.yaml", *SITE_OPTIONS
    )
    simulation_seconds, import_seconds = measure_medians(
        15, time_simulation, make_command_timer(sys.executable, "-c", "import numpy")
    )
    reporting.report_ratio("A small `wardstar simulate`", simulation_seconds, "`import numpy`", import_seconds, 5)
    reporting.report_limit("`wardstar demo`", *measure_medians(3, make_command_timer(WARDSTAR_PATH, "demo")), 20)
