"""Helpers that simulate descriptive methods and compare their estimates."""

import numpy as np
import pytest

from wardstar import simulate

PRIVACY_BUDGET = {"epsilon": 1, "delta": 1e-6}


def simulate_method(method, sites, variables, params, privacy="exact", min_cohort=1, seed=None, **fields):
    """Simulate `method`. Each value of `variables` is a (low, high) tuple or a list of levels."""
    declarations = {
        name: {"range" if isinstance(domain, tuple) else "levels": list(domain)} for name, domain in variables.items()
    }
    analysis = {"method": method, "variables": declarations, "params": params, "privacy": privacy} | fields
    return simulate(analysis, sites, min_cohort=min_cohort, seed=seed)


def flatten_estimate(estimate):
    return estimate["estimate"], estimate["std_error"], *estimate["interval"]


def approx_array(expected):
    return pytest.approx(np.asarray(expected, float), rel=1e-7, abs=1e-9)
