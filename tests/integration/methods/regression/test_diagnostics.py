"""Tests of the errors and warnings for models that cannot be fitted or may not be released."""

import numpy as np
import pytest

from support.regression_models import (
    FAMILIES,
    NUMERIC,
    VARIABLES,
    assert_coefficients_match,
    fit_model,
    get_coefficient_field,
    has_warning,
    make_budget,
    make_params,
    make_patients,
    split_by_site,
)
from wardstar.errors import AnalysisFailedError, InvalidInputError
from wardstar_methods.regression import heterogeneity

FRAME = make_patients()
FOUR_ARMS = VARIABLES | {"arm": {"levels": ["a", "b", "c", "d"]}}


def assign_arm_d(row_count):
    return FRAME.assign(arm=np.where(FRAME.index < row_count, "d", FRAME.arm))


@pytest.mark.parametrize("rows", [40, 600])
def test_perfect_separation(rows):
    frame = make_patients(rows).assign(binomial=lambda rows: (rows.x > 0.2) * 1)
    with pytest.raises(AnalysisFailedError, match="perfect separation: `x` predict"):
        fit_model(split_by_site(frame), VARIABLES, **make_params("binomial", "x + shift"))


@pytest.mark.parametrize("kind", ["binomial", "poisson", "cox"])
def test_quasi_separation_does_not_affect_other_coefficients(kind):
    frame = assign_arm_d(20)
    frame.loc[frame.arm == "d", ["binomial", "poisson", "event"]] = 0
    outcome = fit_model(split_by_site(frame), FOUR_ARMS, **make_params(kind))
    assert (outcome.result["status"], outcome.result["converged"]) == ("quasi-separation", False)
    assert outcome.result["undetermined"] == ["arm[d]"] and has_warning(outcome, "separation: `arm[d]`")
    baseline = fit_model(split_by_site(frame[frame.arm != "d"]), VARIABLES, **make_params(kind))
    for field in ("estimate", "std_error"):
        np.testing.assert_allclose(
            get_coefficient_field(outcome, field).drop("arm[d]"), get_coefficient_field(baseline, field), rtol=1e-5
        )


def test_strong_effect_is_not_reported_as_separation():
    rng = np.random.default_rng(0)
    frame = FRAME.assign(binomial=(40 * FRAME.x + rng.logistic(size=len(FRAME)) > 0) * 1)
    outcome = fit_model(split_by_site(frame), VARIABLES, **make_params("binomial", "x"))
    assert outcome.result["converged"] and 20 < get_coefficient_field(outcome, "estimate").x < 90


@pytest.mark.parametrize("kind", [*FAMILIES, "cox"])
def test_collinearity(kind):
    frame = FRAME.assign(both=2 * FRAME.x - FRAME["shift"] + 7)
    with pytest.raises(AnalysisFailedError, match="collinearity: `both` is collinear with `x`, `shift`;"):
        fit_model(split_by_site(frame), VARIABLES | {"both": NUMERIC}, **make_params(kind, "x + arm + shift + both"))


@pytest.mark.parametrize(
    ("values", "site_effects", "partner"),
    [(0.1, False, "a constant"), (0.0, False, "a constant"), (FRAME.site.str[1].astype(int) / 7, True, "the sites'")],
)
def test_constant_column_is_reported_as_collinear(values, site_effects, partner):
    with pytest.raises(AnalysisFailedError, match=f"`x` is collinear with {partner}"):
        fit_model(
            split_by_site(FRAME.assign(x=values)), VARIABLES, **make_params("binomial"), site_effects=site_effects
        )


@pytest.mark.parametrize("levels", [["a", "b", "none", "c"], ["unused", "a", "b", "c"]])
@pytest.mark.parametrize("kind", ["binomial", "cox"])
def test_empty_level_is_dropped_with_warning(kind, levels):
    baseline = fit_model(split_by_site(FRAME), VARIABLES, **make_params(kind, "x * arm"))
    outcome = fit_model(
        split_by_site(FRAME), VARIABLES | {"arm": {"levels": levels}}, min_cohort=5, **make_params(kind, "x * arm")
    )
    assert list(outcome.result["coefficients"]) == list(baseline.result["coefficients"])
    assert_coefficients_match(
        outcome, get_coefficient_field(baseline, "estimate"), get_coefficient_field(baseline, "std_error")
    )
    assert has_warning(outcome, "No patient has `arm[")


def test_columns_that_are_missing_together_share_an_indicator():
    frame = FRAME.copy()
    frame.loc[:40, ["x", "shift"]] = np.nan
    outcome = fit_model(split_by_site(frame), VARIABLES, **make_params("gaussian", "x + shift"), missing="indicator")
    assert list(outcome.result["coefficients"]) == ["intercept", "x", "x[missing]", "shift"]
    assert has_warning(outcome, "`shift[missing]` is left out, as it is collinear with `x[missing]`")


SMALL_SUBSET = FRAME.index < 4
SMALL_COUNT_IN_ARM_D = assign_arm_d(40).assign(binomial=np.where(FRAME.index < 40, SMALL_SUBSET, FRAME.binomial))


@pytest.mark.parametrize(
    ("frame", "extra_params", "message"),
    [
        (FRAME[SMALL_SUBSET], {}, "at least 5 patient"),
        (
            FRAME[:20],
            {"formula": "gaussian ~ x + shift + time + weight + sqrt(time) + sqrt(weight)"},
            "too few patients for 7 parameters",
        ),
        (assign_arm_d(4), {}, "the term `arm` has a group of fewer than 5"),
        (FRAME.assign(arm=np.where(SMALL_SUBSET, "a", FRAME.arm.replace("a", "d"))), {}, "the term `arm` has a group"),
        (FRAME.assign(x=np.where(SMALL_SUBSET, 3, 7)), {}, "the term `x` is based on fewer than 5"),
        (FRAME.assign(x=np.where(SMALL_SUBSET, np.nan, FRAME.x)), {"missing": "indicator"}, "the term `x` has a group"),
        (FRAME.assign(binomial=SMALL_SUBSET * 1), make_params("binomial"), "one outcome of `binomial` occurs in fewer"),
        (SMALL_COUNT_IN_ARM_D, make_params("binomial", "arm"), "the term `arm` has a group in which one outcome"),
        (
            SMALL_COUNT_IN_ARM_D.assign(binomial=1 - SMALL_COUNT_IN_ARM_D.binomial),
            make_params("binomial", "arm + cut(x, 0)"),
            "in which one",
        ),
        (SMALL_COUNT_IN_ARM_D, make_params("binomial"), "the term `arm` has a group in which one outcome"),
        (SMALL_COUNT_IN_ARM_D.assign(event=SMALL_COUNT_IN_ARM_D.binomial), make_params("cox"), "in which one outcome"),
        (
            SMALL_COUNT_IN_ARM_D.assign(poisson=SMALL_COUNT_IN_ARM_D.binomial),
            make_params("poisson"),
            "in which one outcome",
        ),
        (FRAME.assign(weight=np.where(SMALL_SUBSET, 1000, 1e-6)), {"weights": "weight"}, "under the weights is fewer"),
        (
            FRAME.assign(x=np.where(SMALL_SUBSET, 1, FRAME.site == "s1")),
            {"site_effects": True},
            "the term `x` is based on",
        ),
    ],
)
def test_disclosure_limits(frame, extra_params, message):
    with pytest.raises(AnalysisFailedError, match=message):
        fit_model(
            split_by_site(frame),
            FOUR_ARMS,
            min_cohort=5,
            **extra_params if "event" in extra_params else make_params("gaussian") | extra_params,
        )


def test_limits_count_patients_not_rows():
    frame = assign_arm_d(40).assign(site="s0", id=FRAME.index // 10)
    with pytest.raises(AnalysisFailedError, match="the term `arm` has a group"):
        fit_model(split_by_site(frame), FOUR_ARMS, patient="id", min_cohort=5, **make_params("gaussian"))
    outcome = fit_model(split_by_site(frame), FOUR_ARMS, patient="id", min_cohort=4, **make_params("gaussian"))
    assert outcome.result["patients"] == 60


@pytest.mark.parametrize(
    ("frame", "message"), [(FRAME.assign(x=np.nan), "no row has every"), (FRAME.assign(binomial=1), "is the same for")]
)
def test_no_usable_rows_or_constant_outcome_fails(frame, message):
    with pytest.raises(AnalysisFailedError, match=message):
        fit_model(split_by_site(frame), VARIABLES, **make_params("binomial"))


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"family": "binomial", "formula": "x + arm"}, "has no outcome"),
        ({"family": "binomial", "formula": "arm ~ x"}, "needs two levels"),
        ({"family": "binomial", "formula": "poisson ~ x"}, r"a range within \[0, 1\]"),
        ({"family": "poisson", "formula": "gaussian ~ x"}, "cannot be negative"),
        ({"family": "gaussian", "formula": "x ~ x"}, "among its covariates"),
        ({"family": "gaussian", "formula": "x ~ 0"}, "nothing to estimate"),
        ({"family": "gaussian", "formula": "y ~ x"}, "variables.y: needs its range"),
        (make_params("gaussian") | {"weights": "shift"}, "cannot be negative"),
        (make_params("gaussian") | {"exposure": "time"}, "is for the poisson family"),
        (make_params("gaussian") | {"heterogeneity": "arm"}, r"use one of x, arm\[b\], arm\[c\]"),
        (make_params("cox", "time ~ x"), "right side only"),
        (make_params("cox", "1"), "has no covariate"),
        (make_params("cox") | {"event": "poisson"}, "an event needs two levels"),
        (make_params("cox") | {"site_effects": False}, "always stratified"),
        (make_params("cox") | {"robust": False, "privacy": make_budget(1)}, "always has robust"),
    ],
)
def test_invalid_params_are_rejected(params, message):
    with pytest.raises(InvalidInputError, match=message):
        fit_model(split_by_site(FRAME), VARIABLES, **params)


def test_clipping_range_cannot_isolate_outcome():
    frame = FRAME.assign(gaussian=[97.3] + [50.0] * (len(FRAME) - 1))
    with pytest.raises(AnalysisFailedError, match="differs from a bound of its range"):
        fit_model(
            split_by_site(frame),
            VARIABLES | {"gaussian": {"range": [90, 100]}},
            min_cohort=5,
            **make_params("gaussian"),
        )


def test_outputs_name_event_level_and_warn_about_miscoded_levels():
    variables = VARIABLES | {"binomial": {"levels": [1, 0]}, "arm": {"levels": ["a", "b"]}}
    outcome = fit_model(split_by_site(FRAME), variables, **make_params("binomial"))
    assert outcome.exhibits[0].title == "Logistic regression of binomial = 0"
    assert "`binomial = 0`" in outcome.exhibits[-1].text
    assert has_warning(outcome, "check each column's levels")


def test_heterogeneity_warning_mentions_site_separation():
    frame = make_patients(1200, sites=4)
    frame.loc[(frame.site == "s0") & (frame.arm == "b"), "binomial"] = 0
    outcome = fit_model(split_by_site(frame), VARIABLES, **make_params("binomial"), heterogeneity="arm[b]")
    assert has_warning(outcome, "leaves out 1 site(s) with no estimate")
    assert has_warning(outcome, "its own fit separates")


def test_cox_rejects_outside_missing_for_time():
    with pytest.raises(InvalidInputError, match="followed longest"):
        fit_model(
            split_by_site(FRAME), VARIABLES | {"time": {"range": [0, 10], "outside": "missing"}}, **make_params("cox")
        )


def test_hub_cannot_lower_site_min_cohort(monkeypatch):
    compare = heterogeneity.compare_sites
    monkeypatch.setattr(heterogeneity, "compare_sites", lambda *arguments: compare(*arguments[:-1], 1))
    sites = split_by_site(FRAME) | {"small": FRAME[:15]}
    outcome = fit_model(sites, VARIABLES, min_cohort=20, heterogeneity="x", **make_params("gaussian", "x"))
    assert list(outcome.result["heterogeneity"]["by_site"]) == ["s0", "s1", "s2"]


def test_cox_reports_stratification_and_wrong_time_unit():
    params = {"time": "time", "event": "event", "formula": "x"}
    assert "Stratified by site" in fit_model(split_by_site(FRAME), VARIABLES, **params).exhibits[0].note
    with pytest.raises(AnalysisFailedError, match="the unit of `time`"):
        fit_model(split_by_site(FRAME.assign(time=FRAME.time + 1e6)), VARIABLES, **params)
