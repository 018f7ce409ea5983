"""External dependencies of some tests. If one is missing the test is skipped, except in CI, where it fails."""

import importlib.util
import os
import shutil
from pathlib import Path

import pytest

REPOSITORY_ROOT = Path(__file__).parents[2]


def skip_or_fail(reason):
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def require_shared_path(relative):
    path = REPOSITORY_ROOT.parent / "shared" / relative
    if not path.exists() and os.environ.get("WARDSTAR_TEST_WITHOUT_DATA"):
        pytest.skip(f"../shared/{relative} is absent")
    return path if path.exists() else skip_or_fail(f"../shared/{relative} is absent")


def require_program(name):
    return shutil.which(name) or skip_or_fail(f"`{name}` is not on PATH")


def require_module(name):
    """Import a package that is too large for the `test` extra or conflicts with it. `.ci/run` installs it."""
    if importlib.util.find_spec(name) is None:
        skip_or_fail(f"{name} is not installed")
    return importlib.import_module(name)
