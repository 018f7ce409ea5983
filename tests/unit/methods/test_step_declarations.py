"""Every built-in step has a name that survives renaming its function, and an argument that the engine validates."""

import pkgutil
from importlib import import_module
from importlib.metadata import entry_points

import pytest

import wardstar_methods
from wardstar.errors import SiteRefusedError
from wardstar.method import LocalStep, Step


def list_built_in_steps():
    """Return the steps that the methods register, and those that only a local step calls."""
    entries = [
        entry for entry in entry_points(group="wardstar.methods") if entry.module.startswith("wardstar_methods.")
    ]
    modules = pkgutil.walk_packages(wardstar_methods.__path__, "wardstar_methods.")
    # The PyTorch modules define no step, and would import torch.
    values = [vars(import_module(module.name)).values() for module in modules if "pytorch" not in module.name]
    return {step for entry in entries for step in entry.load().steps} | {
        value for module_values in values for value in module_values if isinstance(value, Step | LocalStep)
    }


def test_every_built_in_step_declares_a_name_and_an_argument_type():
    steps = list_built_in_steps()
    assert {"gradient", "training_patients", "usable_patients"} <= {step.name for step in steps}
    for step in steps:
        assert step.name, step.wire_name
        with pytest.raises(SiteRefusedError, match="malformed"):
            step.parse_argument(b"not the argument of any step")
