"""Tests of the installed distribution, run outside the checkout."""

import json
import subprocess
import sys
import sysconfig
import venv

import pytest

from support import requirements


def run_pip(*arguments):
    command = [sys.executable, "-m", "pip", *arguments, "--quiet", "--no-deps", "--no-build-isolation"]
    subprocess.run(command, check=True)


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_copy_runs_demo_script_and_plug_in(origin, tmp_path):
    if origin == "git" and not (requirements.REPOSITORY_ROOT / ".git").exists():
        requirements.skip_or_fail("this is not a git checkout")
    run_pip(
        "wheel",
        requirements.REPOSITORY_ROOT if origin == "wheel" else f"git+{requirements.REPOSITORY_ROOT.as_uri()}",
        "--wheel-dir",
        tmp_path,
    )
    run_pip("wheel", requirements.REPOSITORY_ROOT / "examples/plugin", "--wheel-dir", tmp_path)
    venv.create(environment := tmp_path / "environment", symlinks=True)
    python = environment / "bin/python"
    run_pip("--python", python, "install", *tmp_path.glob("*.whl"))
    # Reuse the test environment's dependencies. Python ignores nested .pth files, so the checkout is not importable.
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    def run_command(*command):
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout

    assert str(packages) in run_command(python, "-c", "import wardstar; print(wardstar.__file__)")
    assert "Lifetime budget used" in run_command(environment / "bin/wardstar", "demo")
    script = requirements.REPOSITORY_ROOT / "examples/count_patients.py"
    site = requirements.REPOSITORY_ROOT / "examples/sites/lyon.csv"
    assert "Final result" in run_command(environment / "bin/wardstar", "simulate", script, "--site", site)
    (tmp_path / "tests.csv").write_text("id,x\n" + "1,2\n" * 5 + "2,0\n3,1\n")
    fields = {"patient": "id", "variables": {"x": {"range": [0, 9]}}, "params": {"column": "x"}, "privacy": "exact"}
    (tmp_path / "own.yaml").write_text(json.dumps({"method": "positives", **fields}))
    outcome = run_command(environment / "bin/wardstar", "simulate", "own.yaml", "--site", "tests.csv", "--json")
    assert json.loads(outcome)["result"]["total"] == 4
