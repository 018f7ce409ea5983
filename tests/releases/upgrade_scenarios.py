"""Multi-round analyses to interrupt with an upgrade, each with a check of its result."""

import io
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

from support import regression_models
from support.federation import build_script_analysis
from support.learning_factories import run_training
from support.recovery_workload import STATEFUL_SCRIPT
from support.regression_models import assert_coefficients_match, get_coefficient_field, make_budget, make_params
from wardstar_methods.learning import predict

PATIENTS = regression_models.make_patients(1500, sites=2).reset_index(names="id")
SITES = regression_models.split_by_site(PATIENTS)
VARIABLES = {name: regression_models.VARIABLES[name] for name in ("arm", "binomial", "time", "event")}
VARIABLES["x"] = {"range": [-5, 5]}
EPSILON = 200
"""The noise is small enough to compare a private result with the pooled data."""
SCRIPT_ROUNDS = 5


@dataclass(frozen=True)
class Scenario:
    analysis: dict
    interrupted_round: int
    """The nodes answer this round before the upgrade, and the hub releases it afterwards."""
    check_result: Callable
    """Takes the outcome and the content of its files by name."""


def build_analysis(method, privacy, **params):
    return {"method": method, "variables": VARIABLES, "params": params, "privacy": privacy}


def fit_pooled_logistic(**options):
    return smf.logit("binomial ~ x + arm", PATIENTS).fit(disp=False, **options)


def fit_pooled_cox():
    model = smf.phreg("time ~ x + arm", PATIENTS, status="event", strata=PATIENTS.site.to_numpy(), ties="efron")
    return model.fit()


def check_exact_glm(outcome, files):
    expected, order = fit_pooled_logistic(cov_type="HC0"), ["Intercept", "x", "arm[T.b]", "arm[T.c]"]
    assert_coefficients_match(outcome, expected.params[order], expected.bse[order].to_numpy())


def check_private_glm(outcome, files):
    expected = fit_pooled_logistic().params["x"]
    assert get_coefficient_field(outcome, "estimate").x == pytest.approx(expected, abs=0.1)


def check_exact_cox(outcome, files):
    expected, order = fit_pooled_cox(), [2, 0, 1]  # statsmodels puts the categorical terms first.
    assert_coefficients_match(outcome, expected.params[order], expected.bse[order])


def check_private_cox(outcome, files):
    assert get_coefficient_field(outcome, "estimate").x == pytest.approx(fit_pooled_cox().params[2], abs=0.15)


def check_model(outcome, files):
    assert np.abs(predict(files["model.safetensors"], PATIENTS) - fit_pooled_logistic().predict()).mean() < 0.06


def check_exact_model(outcome, files):
    """Also compare with an uninterrupted run, which differs if a checkpoint or a site's control variate is lost."""
    check_model(outcome, files)
    expected, model = run_training(EXACT_TRAINING | {"patient": "id"}, SITES, min_cohort=5)
    np.testing.assert_equal(outcome.result["history"], expected.result["history"])
    np.testing.assert_allclose(predict(files["model.safetensors"], PATIENTS), predict(model, PATIENTS), atol=1e-12)


def check_synthetic_table(outcome, files):
    synthetic = pd.read_csv(io.BytesIO(files["synthetic.csv"]))
    actual, expected = (pd.crosstab(table.arm, table.binomial, normalize=True) for table in (synthetic, PATIENTS))
    np.testing.assert_allclose(actual, expected, atol=0.04)
    assert len(synthetic) == pytest.approx(len(PATIENTS), rel=0.05)


def build_script_scenario(noise, tolerance):
    def check_total(outcome, files):
        assert outcome.result == pytest.approx(len(PATIENTS) * sum(range(SCRIPT_ROUNDS + 1)), abs=tolerance)

    source = STATEFUL_SCRIPT.format(rounds=SCRIPT_ROUNDS, pause=0, noise=noise)
    return Scenario(build_script_analysis(source), 3, check_total)


HUB_NOISE, SITE_NOISE = make_budget(EPSILON), make_budget(EPSILON, "sites")
LOGISTIC = make_params("binomial")
TRAINING = {"model": "logistic", "target": "binomial", "features": ["x", "arm"], "rounds": 16}
EXACT_TRAINING = build_analysis("train", "exact", algorithm="scaffold", **TRAINING)
EXACT_GLM = build_analysis("glm", "exact", robust=True, **LOGISTIC)
SYNTHESIS = {"columns": ["x", "arm", "binomial"]}
AIM = SYNTHESIS | {"algorithm": "aim", "rounds": 4}

SCENARIOS = {
    "exact-glm": Scenario(EXACT_GLM, 3, check_exact_glm),
    "private-glm": Scenario(build_analysis("glm", HUB_NOISE, **LOGISTIC), 2, check_private_glm),
    "site-noise-glm": Scenario(build_analysis("glm", SITE_NOISE, **LOGISTIC), 5, check_private_glm),
    "exact-cox": Scenario(build_analysis("cox", "exact", **make_params("cox")), 3, check_exact_cox),
    "private-cox": Scenario(build_analysis("cox", HUB_NOISE, **make_params("cox")), 5, check_private_cox),
    # Training writes a checkpoint after every 10 training rounds. An exact one takes two rounds.
    "exact-train": Scenario(EXACT_TRAINING, 27, check_exact_model),
    "private-train": Scenario(build_analysis("train", HUB_NOISE, **TRAINING), 16, check_model),
    "synthesize": Scenario(build_analysis("synthesize", HUB_NOISE, **AIM), 5, check_synthetic_table),
    "site-noise-synthesize": Scenario(build_analysis("synthesize", SITE_NOISE, **SYNTHESIS), 4, check_synthetic_table),
    "exact-script": build_script_scenario("", 0),
    "private-script": build_script_scenario("epsilon=50, sensitivity=1", 0.5),
}
