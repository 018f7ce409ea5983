"""Tests of exact fits against statsmodels and lifelines on the pooled rows."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from statsmodels.stats.meta_analysis import combine_effects

from support import clinical_datasets, requirements
from support.regression_models import (
    BINARY,
    FAMILIES,
    POSITIVE,
    VARIABLES,
    assert_coefficients_match,
    fit_model,
    get_coefficient_field,
    has_warning,
    make_params,
    make_patients,
    split_by_site,
)
from wardstar.engine.coordinator import SitesLostError
from wardstar.engine.simulated_sites import InProcessTransport
from wardstar.simulation.runner import simulate

pytestmark = pytest.mark.filterwarnings("ignore:Starting with pandas")

REFERENCE_FAMILIES = {
    "gaussian": sm.families.Gaussian,
    "binomial": sm.families.Binomial,
    "poisson": sm.families.Poisson,
}
HEART_VARIABLES = {
    "age": POSITIVE,
    "chol": POSITIVE,
    "thalach": POSITIVE,
    "sex": BINARY,
    "disease": BINARY,
    "cp": {"levels": [1, 2, 3, 4]},
}


def fit_reference_glm(family, formula, frame, weights=None, offset=None, **options):
    model = smf.glm(formula, frame, family=REFERENCE_FAMILIES[family](), var_weights=weights, offset=offset)
    # statsmodels computes the covariance at the second-to-last iterate, so refit from the converged parameters.
    return model.fit(start_params=model.fit(tol=1e-12).params, tol=1e-12, **options)


def assert_matches_reference(outcome, reference, order):
    assert_coefficients_match(outcome, reference.params[order], reference.bse[order])
    np.testing.assert_allclose(
        outcome.result["covariance"], reference.cov_params().loc[order, order], rtol=1e-5, atol=1e-12
    )


def fit_reference_cox(frame, covariates, **options):
    columns = [*covariates, "time", "event", "site", *(options.get(role) for role in ("weights_col", "cluster_col"))]
    fitter = requirements.require_module("lifelines").CoxPHFitter()
    tolerances = {"precision": 1e-12, "r_precision": 1e-15}
    return fitter.fit(
        frame[list(filter(None, columns))], "time", "event", strata="site", fit_options=tolerances, **options
    )


def test_heart_with_a_column_empty_at_one_site():
    frame, sites = clinical_datasets.load_heart()
    outcome = fit_model(sites, HEART_VARIABLES, family="binomial", formula="disease ~ cp + age + chol + sex * thalach")
    reference = fit_reference_glm("binomial", "disease ~ C(cp) + age + chol + sex * thalach", frame)
    assert_matches_reference(outcome, reference, reference.params.index)
    assert list(outcome.result["coefficients"])[:2] == ["intercept", "cp[2]"]
    assert outcome.result["rows"] == reference.nobs and outcome.result["converged"]
    assert outcome.result["deviance"] == pytest.approx(reference.deviance)
    assert has_warning(outcome, f"{len(frame) - reference.nobs:.0f} patient(s) lack a value")


def test_heart_with_indicators_or_a_fill_value():
    frame, sites = clinical_datasets.load_heart()
    frame = frame.assign(gap=frame.chol.isna() * 1.0, chol=frame.chol.fillna(0), thalach=frame.thalach.fillna(140))
    variables = HEART_VARIABLES | {"thalach": POSITIVE | {"fill": 140}}
    outcome = fit_model(
        sites, variables, family="binomial", formula="disease ~ age + chol + thalach", missing="indicator"
    )
    reference = fit_reference_glm("binomial", "disease ~ age + chol + gap + thalach", frame)
    assert list(outcome.result["coefficients"]) == ["intercept", "age", "chol", "chol[missing]", "thalach"]
    assert_matches_reference(outcome, reference, reference.params.index)
    assert outcome.result["rows"] == 920


def test_heart_linear_with_site_effects_has_the_intervals_of_least_squares():
    frame, sites = clinical_datasets.load_heart()
    outcome = fit_model(
        sites, HEART_VARIABLES, family="gaussian", formula="thalach ~ age + log1p(chol)", site_effects=True
    )
    reference = smf.ols("thalach ~ site + age + np.log1p(chol)", frame.dropna(subset="chol")).fit()
    order = slice(-2, None)
    assert_coefficients_match(outcome, reference.params[order], reference.bse[order])
    np.testing.assert_allclose(
        get_coefficient_field(outcome, "interval").tolist(), reference.conf_int()[order], rtol=1e-6
    )


def test_diabetes_is_clustered_by_patient():
    frame, sites = clinical_datasets.load_diabetes()
    used = ["patient_nbr", "time_in_hospital", "num_medications", "insulin"]
    variables = {"time_in_hospital": POSITIVE, "num_medications": POSITIVE}
    variables["insulin"] = {"levels": ["Down", "No", "Steady", "Up"]}
    formula = "time_in_hospital ~ insulin + num_medications"
    sites = {name: rows[used] for name, rows in sites.items()}
    outcome = fit_model(sites, variables, patient="patient_nbr", family="poisson", formula=formula)
    reference = fit_reference_glm(
        "poisson", formula, frame[used], cov_type="cluster", cov_kwds={"groups": frame.patient_nbr}
    )
    assert_matches_reference(outcome, reference, reference.params.index)
    assert (outcome.result["rows"], outcome.result["patients"], outcome.result["robust"]) == (101_766, 71_518, True)


@pytest.mark.parametrize("days", [1, 91], ids=["days", "tied quarters"])
def test_lung_with_levels_absent_at_most_sites(days):
    frame, _ = clinical_datasets.load_lung()
    frame = frame.assign(event=(frame.status == frame.status.max()) * 1, time=np.ceil(frame.time / days))
    variables = {"time": {"range": [0, 5000]}, "event": BINARY, "age": POSITIVE, "ph_ecog": {"levels": [0, 1, 2]}}
    outcome = fit_model(split_by_site(frame), variables, **make_params("cox", "age + ph_ecog"))
    frame = frame[frame.ph_ecog < 3].assign(one=frame.ph_ecog == 1, two=frame.ph_ecog == 2)
    reference = fit_reference_cox(frame, ["age", "one", "two"])
    assert_coefficients_match(outcome, reference.params_, reference.standard_errors_)
    assert outcome.result["deviance"] == pytest.approx(-2 * reference.log_likelihood_)


def test_times_beyond_the_range_are_censored_at_its_end():
    frame = make_patients()
    outcome = fit_model(split_by_site(frame), VARIABLES | {"time": {"range": [0, 8]}}, **make_params("cox", "x"))
    reference = fit_reference_cox(
        frame.assign(time=frame.time.clip(upper=8), event=frame.event * (frame.time <= 8)), ["x"]
    )
    assert_coefficients_match(outcome, reference.params_, reference.standard_errors_)


def test_brca_by_region():
    frame, sites = clinical_datasets.load_brca()
    variables = {"time": {"range": [0, 10_000]}, "event": BINARY, "age": POSITIVE, "race_white": BINARY}
    outcome = fit_model(sites, variables, **make_params("cox", "age + race_white"))
    reference = fit_reference_cox(frame, ["age", "race_white"])
    assert_coefficients_match(outcome, reference.params_, reference.standard_errors_)


@pytest.mark.parametrize("site_effects", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_weights_and_offset(family, site_effects):
    frame = make_patients()
    params = make_params(family, "arm + x") | {"weights": "weight", "offset": "shift", "site_effects": site_effects}
    formula = f"{family} ~ {'site + ' * site_effects}arm + x"
    reference = fit_reference_glm(family, formula, frame, frame.weight, frame["shift"], cov_type="HC0")
    assert_matches_reference(
        fit_model(split_by_site(frame), VARIABLES, **params), reference, reference.params.index[3 * site_effects :]
    )


def test_exposure_and_no_intercept():
    frame = make_patients()
    outcome = fit_model(split_by_site(frame), VARIABLES, **make_params("poisson", "0 + arm + x"), exposure="weight")
    reference = fit_reference_glm("poisson", "poisson ~ 0 + arm + x", frame, offset=np.log(frame.weight))
    assert_matches_reference(outcome, reference, reference.params.index)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("clustered", [False, True])
def test_weighted_cox(clustered):
    frame = make_patients(300).assign(id=lambda rows: rows.site + (rows.index // (9 if clustered else 1)).astype(str))
    outcome = fit_model(
        split_by_site(frame), VARIABLES, patient="id", **make_params("cox", "x + shift"), weights="weight"
    )
    frame = frame.sort_values(["site", "time"], ignore_index=True)
    reference = fit_reference_cox(
        frame, ["x", "shift"], weights_col="weight", robust=True, cluster_col="id" if clustered else None
    )
    assert_coefficients_match(outcome, reference.params_, reference.standard_errors_)


def test_robust_cox_with_ties_is_the_infinitesimal_jackknife():
    """lifelines ignores ties in its score residuals, so the reference is computed by finite differences."""
    frame = make_patients(30, sites=2).assign(time=lambda rows: np.ceil(rows.time / 5))

    def fit_with_weights(weights):
        return fit_model(
            split_by_site(frame.assign(weight=weights)), VARIABLES, **make_params("cox", "x"), weights="weight"
        )

    outcome = fit_with_weights(frame.weight)
    perturbed_estimates = [
        get_coefficient_field(fit_with_weights(frame.weight * (1 + 1e-6 * (frame.index == row))), "estimate").x
        for row in frame.index
    ]
    influence = (np.array(perturbed_estimates) - get_coefficient_field(outcome, "estimate").x) / 1e-6
    assert get_coefficient_field(outcome, "std_error").x == pytest.approx(np.linalg.norm(influence), rel=1e-4)
    with pytest.warns():
        reference = fit_reference_cox(frame, ["x"], weights_col="weight")
    assert get_coefficient_field(outcome, "estimate").x == pytest.approx(reference.params_.x, rel=1e-6)


@pytest.mark.parametrize("kind", [*FAMILIES, "cox"])
def test_wide_range_and_rescaling_lose_no_precision(kind):
    frame = make_patients().assign(x=lambda rows: np.round(rows.x * 1024) / 1024)
    baseline = fit_model(split_by_site(frame), VARIABLES, **make_params(kind))
    wide_variables = VARIABLES | {"x": {"range": [-1e90, 1e90]}, "gaussian": {"range": [-1e90, 1e90]}}
    for origin, unit in ((2.0**32, 1), (0, 1e-15), (0, 1e15)):
        rescaled = fit_model(
            split_by_site(frame.assign(x=origin + frame.x * unit)), wide_variables, **make_params(kind)
        )
        for field in ("estimate", "std_error"):
            assert get_coefficient_field(rescaled, field).x * unit == pytest.approx(
                get_coefficient_field(baseline, field).x, rel=1e-8
            )


@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_site_without_events_does_not_affect_stratified_fit(family):
    sites = split_by_site(make_patients())
    baseline = fit_model(sites, VARIABLES, **make_params(family), site_effects=True)
    sites["quiet"] = make_patients(50, seed=1).assign(binomial=0, poisson=0)
    sites["empty"] = make_patients().iloc[:0]
    outcome = fit_model(sites, VARIABLES, **make_params(family), site_effects=True)
    assert_coefficients_match(
        outcome, get_coefficient_field(baseline, "estimate"), get_coefficient_field(baseline, "std_error")
    )


@pytest.mark.parametrize("kind", ["binomial", "cox"])
def test_heterogeneity_equals_meta_analysis_of_site_fits(kind):
    frame = make_patients(1500, sites=4).assign(x=lambda rows: rows.x * np.where(rows.site == "s0", -1, 1))
    sites = split_by_site(frame) | {"tiny": make_patients(4)}
    outcome = fit_model(sites, VARIABLES, **make_params(kind, "x + shift"), heterogeneity="x")
    if kind == "cox":
        site_estimates = [
            fit_reference_cox(rows, ["x", "shift"]).summary.loc["x", ["coef", "se(coef)"]]
            for rows in split_by_site(frame).values()
        ]
    else:
        fits = [fit_reference_glm(kind, "binomial ~ x + shift", rows) for rows in split_by_site(frame).values()]
        site_estimates = [(reference.params.x, reference.bse.x) for reference in fits]
    estimates, std_errors = np.array(site_estimates, float).T
    reference, actual = combine_effects(estimates, std_errors**2, method_re="dl"), outcome.result["heterogeneity"]
    np.testing.assert_allclose(
        [actual["q"], actual["i_squared"], actual["tau_squared"], actual["p_value"]],
        [reference.q, reference.i2, reference.tau2, reference.test_homogeneity().pvalue],
        rtol=1e-5,
    )
    random_effects = actual["random_effects"]
    np.testing.assert_allclose(
        [random_effects["estimate"], random_effects["std_error"]],
        [reference.mean_effect_re, reference.sd_eff_w_re],
        1e-6,
    )
    np.testing.assert_allclose(pd.DataFrame(actual["by_site"]).loc["estimate"].astype(float), estimates, rtol=1e-6)
    assert actual["sites"] == 4 and has_warning(outcome, "leaves out 1 site")


def test_fit_after_dropout_equals_fit_without_that_site(monkeypatch):
    sites, exchange = split_by_site(make_patients()), InProcessTransport.exchange_messages

    def exchange_with_dropout(transport, message, aggregator):
        if message.request.round > 3 and "s2" in message.request.sites:
            raise SitesLostError(["s2"])
        exchange(transport, message, aggregator)

    monkeypatch.setattr(InProcessTransport, "exchange_messages", exchange_with_dropout)
    analysis = {"method": "glm", "variables": VARIABLES, "params": make_params("gaussian"), "privacy": "exact"}
    outcome = simulate(analysis | {"dropouts": 1}, sites)
    del sites["s2"]
    assert outcome.result == simulate(analysis, sites).result
