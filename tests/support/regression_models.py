"""Helpers that simulate `glm` and `cox` on data frames."""

import numpy as np
import pandas as pd

from wardstar.simulation.runner import simulate

BINARY = {"levels": [0, 1]}
NUMERIC = {"range": [-1000, 1000]}
POSITIVE = {"range": [0, 1000]}


def fit_model(sites, variables, privacy="exact", patient=None, min_cohort=1, seed=1, **params):
    analysis = {"method": "glm" if "family" in params else "cox", "variables": variables, "params": params}
    analysis |= {"privacy": privacy, "patient": patient}
    return simulate(analysis, sites, min_cohort=min_cohort, seed=None if privacy == "exact" else seed)


def make_budget(epsilon, noise_by="hub"):
    return {"epsilon": epsilon, "delta": 1e-6, "noise_by": noise_by}


def split_by_site(frame):
    return dict(iter(frame.groupby("site")))


def get_coefficient_field(outcome, field):
    return pd.Series({name: estimate[field] for name, estimate in outcome.result["coefficients"].items()})


def assert_coefficients_match(outcome, estimates, std_errors):
    """Compare the outcome with `estimates` and `std_errors`, which are in the order of its coefficients."""
    np.testing.assert_allclose(get_coefficient_field(outcome, "std_error"), std_errors, rtol=1e-6)
    np.testing.assert_allclose(
        (get_coefficient_field(outcome, "estimate").values - np.asarray(estimates)) / std_errors, 0, atol=1e-6
    )


def has_warning(outcome, text):
    return any(text in warning for warning in outcome.warnings)


def make_patients(rows=600, seed=0, sites=3):
    """Generate patients with an outcome for each family, and survival times without ties."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"x": rng.normal(size=rows), "arm": rng.choice(["a", "b", "c"], rows)})
    linear = 0.5 * frame.x - 0.4 * (frame.arm == "b")
    return frame.assign(
        site=[f"s{number}" for number in rng.integers(sites, size=rows)],
        gaussian=linear + rng.normal(size=rows),
        binomial=rng.binomial(1, 1 / (1 + np.exp(-linear))),
        poisson=rng.poisson(np.exp(linear)),
        time=rng.exponential(10 / np.exp(linear)),
        event=rng.binomial(1, 0.7, rows),
        weight=rng.uniform(0.2, 3, rows),
        shift=rng.normal(0, 0.3, rows),
    )


VARIABLES = {
    "x": NUMERIC,
    "arm": {"levels": ["a", "b", "c"]},
    "gaussian": NUMERIC,
    "binomial": BINARY,
    "poisson": POSITIVE,
    "time": POSITIVE,
    "event": BINARY,
    "weight": POSITIVE,
    "shift": NUMERIC,
}
FAMILIES = ["gaussian", "binomial", "poisson"]


def make_params(kind, covariates="x + arm"):
    if kind == "cox":
        return {"time": "time", "event": "event", "formula": covariates}
    return {"family": kind, "formula": f"{kind} ~ {covariates}"}
