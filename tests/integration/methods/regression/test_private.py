"""Tests of private fits: interval coverage, and steps in which no patient's value affects another's contribution."""

import runpy
import warnings
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.regression_models import (
    FAMILIES,
    NUMERIC,
    VARIABLES,
    fit_model,
    get_coefficient_field,
    has_warning,
    make_budget,
    make_params,
    make_patients,
    split_by_site,
)
from support.requirements import REPOSITORY_ROOT
from wardstar.data.cohorts.encoding import encode_table
from wardstar.engine.coordinator import SitesLostError
from wardstar.engine.simulated_sites import InProcessTransport
from wardstar.engine.validation import ValidatedAnalysis
from wardstar.errors import SiteRefusedError
from wardstar.simulation.runner import simulate
from wardstar.spec.loading import read_analysis
from wardstar_methods.regression import heterogeneity
from wardstar_methods.regression.model import RegressionModel
from wardstar_methods.regression.private import profiling, steps
from wardstar_methods.regression.private.steps import BASELINE_TERM_COUNT, TIME_KNOT_COUNT, FitState

KINDS = [*FAMILIES, "cox"]


@cache
def load_benchmark(name):
    return runpy.run_path(str(REPOSITORY_ROOT / "benchmarks" / "statistics" / name))


@pytest.mark.parametrize("noise_by", ["hub", "sites"])
@pytest.mark.parametrize("kind", KINDS)
def test_private_fit_matches_exact_at_large_epsilon(kind, noise_by):
    sites = split_by_site(make_patients(3000))
    params = make_params(kind) | {"weights": "weight", "site_effects": kind != "poisson"}
    exact = fit_model(sites, VARIABLES, **params)
    private = fit_model(sites, VARIABLES, make_budget(200, noise_by), **params)
    errors = get_coefficient_field(exact, "std_error")
    assert ((get_coefficient_field(private, "estimate") - get_coefficient_field(exact, "estimate")).abs() / errors).max(
        skipna=False
    ) < 0.6
    np.testing.assert_allclose(get_coefficient_field(private, "std_error"), errors, rtol=0.2)
    assert private.result["converged"] and private.result["rows"] == pytest.approx(3000, abs=30)


@pytest.mark.parametrize("name", ["gaussian clustered", "binomial", "poisson overdispersed", "cox weighted"])
def test_intervals_have_nominal_coverage_and_bounded_width(name):
    harness = load_benchmark("coverage.py")
    case = next(
        harness["Case"](**fields) for fields in load_benchmark("cases/regression.py")["CASES"] if fields["name"] == name
    )
    rows = list(harness["measure_coverage"](case, 50, 1000, [3], ["hub"]))
    assert np.mean([row.covered for row in rows]) >= 0.92
    assert all(row.median_width < 3 for row in rows)


def test_logistic_intervals_are_at_most_twice_the_exact_ones():
    ratios, _ = load_benchmark("accuracy.py")["measure_accuracy"](15)
    assert ratios.max() < 2


def test_narrow_distribution_is_located_in_wide_range():
    sites = split_by_site(make_patients(2000).assign(x=lambda rows: 7.4 + rows.x / 20))
    exact = get_coefficient_field(fit_model(sites, VARIABLES, **make_params("binomial")), "std_error").x
    private = fit_model(sites, VARIABLES | {"x": {"range": [-1e9, 1e9]}}, make_budget(1), **make_params("binomial"))
    assert get_coefficient_field(private, "std_error").x < 2 * exact
    assert abs(get_coefficient_field(private, "estimate").x - 10) < 5 * exact


def test_only_empty_level_and_collinear_columns_are_undetermined():
    frame = make_patients(5000).assign(twin=lambda rows: rows["shift"])
    variables = VARIABLES | {"arm": {"levels": ["a", "b", "c", "none"]}, "twin": NUMERIC}
    outcome = fit_model(
        split_by_site(frame), variables, make_budget(2), **make_params("binomial", "x + arm + shift + twin")
    )
    assert outcome.result["undetermined"] == ["arm[none]", "shift", "twin"] and has_warning(outcome, "collinearity")
    assert get_coefficient_field(outcome, "std_error")["twin"] > 1e5
    assert get_coefficient_field(outcome, "std_error").x < 0.08
    assert outcome.frames["coefficients"].set_index("term").loc["twin"].isna().all()


@pytest.mark.parametrize("rows", [0, 1, 40])
@pytest.mark.parametrize("kind", KINDS)
def test_tiny_cohort_gives_undetermined_coefficients_without_error(kind, rows):
    sites = {name: make_patients().iloc[:rows] for name in "abc"}
    with warnings.catch_warnings(action="error"):
        for seed in range(4):
            outcome = fit_model(sites, VARIABLES, make_budget(0.3), seed=seed, **make_params(kind), heterogeneity="x")
            assert outcome.result["undetermined"] == list(outcome.result["coefficients"])
            assert np.isfinite(get_coefficient_field(outcome, "interval").tolist()).all()


def test_missing_and_clipped_values_warn():
    frame = make_patients(4000)
    frame.loc[:999, "x"], frame.loc[3000:, "x"] = np.nan, 5000
    outcome = fit_model(split_by_site(frame), VARIABLES, make_budget(3), **make_params("binomial"))
    assert has_warning(outcome, "lack a value") and has_warning(outcome, "clipped to its range")


@pytest.mark.parametrize("kind", ["binomial", "cox"])
def test_heterogeneity_is_detected_and_not_confused_with_noise(kind):
    def estimate_heterogeneity(frame, seed):
        params = make_params(kind, "x") | {"heterogeneity": "x"}
        outcome = fit_model(split_by_site(frame), VARIABLES, make_budget(2, "sites"), seed=seed, **params)
        return outcome.result["heterogeneity"]

    homogeneous_results = [estimate_heterogeneity(make_patients(4000, seed, sites=4), seed) for seed in range(10)]
    assert np.mean([result["q"] for result in homogeneous_results]) < 4.5
    heterogeneous_result = estimate_heterogeneity(
        make_patients(8000, sites=4).assign(x=lambda rows: rows.x * np.where(rows.site == "s0", -1, 1)), 0
    )
    assert heterogeneous_result["p_value"] < 0.001 and heterogeneous_result["i_squared"] > 0.8
    assert heterogeneous_result["by_site"]["s0"]["estimate"] < 0 < heterogeneous_result["by_site"]["s1"]["estimate"]


def build_test_cohort(frame, kind):
    params = make_params(kind, "x * arm") | {"weights": "weight", "missing": "indicator"}
    analysis = {"method": "cox" if kind == "cox" else "glm", "variables": VARIABLES, "params": params}
    validated = ValidatedAnalysis.validate_analysis(read_analysis(analysis, privacy=make_budget(1)))
    cohort = encode_table(pa.table(frame), "id", validated.analysis, validated.input_columns).cohort
    return replace(cohort, params=validated.params, site="here")


def collect_contributions(step, cohort, argument):
    output = step.contribute(cohort, step.parse_argument(argument))
    return np.column_stack(output) if isinstance(output, list) else np.vstack(list(output))


EDGE_CASE_VALUES = st.sampled_from([np.nan, np.inf, -1e300, 0.0, 1e-300, 1.0, 999.0])


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.sampled_from(KINDS),
    EDGE_CASE_VALUES,
    EDGE_CASE_VALUES,
    st.sampled_from([1e-3, 1.0, 1e8, 1e200]),
    st.integers(0, 99),
)
def test_patient_contribution_is_independent_of_other_patients(kind, value, entry, size, seed):
    """This must hold for any values of the added patient and any argument from the hub, and raise no warning."""
    rng = np.random.default_rng(seed)
    others = make_patients(40).assign(id=rng.integers(1, 20, 40))
    added_patient = others[:3].assign(id=0, x=value, time=value, gaussian=value, poisson=value, weight=[value, 1, 1])
    before, after = build_test_cohort(others, kind), build_test_cohort(pd.concat([added_patient, others]), kind)
    width = len(RegressionModel.from_cohort(before).coefficient_names) + BASELINE_TERM_COUNT * (kind == "cox") + 1
    whitening, clock = rng.normal(0, size, (width, 3)), rng.normal(5, 5, (2, TIME_KNOT_COUNT + 1))
    whitening[-2, 0] = clock[0, 3] = entry
    state = FitState(rng.normal(0, size, width), whitening, ["here"], clock, 0.0).to_argument()
    edges = {"rows": True, "edges": {"x": np.array([3, entry, -1, 0]), "weight": np.arange(3.0)}}
    step_arguments = [(profiling.histogram_step, edges), (steps.norms_step, [state, True])]
    with warnings.catch_warnings(action="error"):
        for step, argument in [
            *step_arguments,
            (steps.newton_step, state),
            (steps.score_products_step, state),
        ]:
            actual = collect_contributions(step, after, argument)[1:]
            np.testing.assert_allclose(actual, collect_contributions(step, before, argument), rtol=1e-12)


@pytest.mark.parametrize("row_count", [0, 1, 5])
@pytest.mark.parametrize("field", ["usual_offset", "score_unit", "coefficients", "clock"])
def test_malformed_argument_fails_for_any_row_count(field, row_count):
    cohort = build_test_cohort(make_patients(row_count).assign(id=range(row_count)).astype({"site": str}), "binomial")
    width = len(RegressionModel.from_cohort(cohort).coefficient_names)
    state = FitState(np.zeros(width), np.eye(width), [], np.zeros((2, TIME_KNOT_COUNT + 1)), 0.0).to_argument()
    with pytest.raises((SiteRefusedError, ValueError)):
        collect_contributions(steps.newton_step, cohort, state | {field: np.ones(5)})


@pytest.mark.parametrize("row_count", [0, 1])
@pytest.mark.parametrize(("site_count", "dimension"), [(0, 50), (500, 500)])
def test_oversized_argument_is_rejected_for_any_row_count(site_count, dimension, row_count):
    cohort = build_test_cohort(make_patients(row_count).assign(id=range(row_count)).astype({"site": str}), "binomial")
    width = len(RegressionModel.from_cohort(cohort).coefficient_names) + site_count
    state = FitState(
        np.zeros(width), np.ones((width, dimension)), ["s"] * site_count, np.zeros((2, TIME_KNOT_COUNT + 1)), 0.0
    )
    with pytest.raises(ValueError, match="more coordinates"):
        collect_contributions(steps.norms_step, cohort, [state.to_argument(), True])


@pytest.mark.parametrize("kind", ["binomial", "gaussian"])
def test_dropout_in_last_round_does_not_narrow_intervals(kind, monkeypatch):
    frame, exchange = make_patients(4000), InProcessTransport.exchange_messages
    sites = {"large": frame[200:], "small": frame[:100], "tiny": frame[100:200]}
    analysis = {"method": "glm", "variables": VARIABLES, "params": make_params(kind), "privacy": make_budget(10)}

    def exchange_with_dropout(transport, message, aggregator):
        if message.request.step == steps.score_products_step.wire_name and "large" in message.request.sites:
            raise SitesLostError(["large"])
        exchange(transport, message, aggregator)

    baseline_errors = get_coefficient_field(simulate(analysis, sites, seed=1), "std_error")
    monkeypatch.setattr(InProcessTransport, "exchange_messages", exchange_with_dropout)
    outcome = simulate(analysis | {"dropouts": 1}, sites, seed=1)
    assert (get_coefficient_field(outcome, "std_error") > baseline_errors).all()
    assert has_warning(outcome, "A site was lost")


@pytest.mark.parametrize("change", [{"centre": 1e200}, {"stride": 0.0}, {"stride": np.nan}], ids=str)
def test_hostile_argument_cannot_cause_uncharged_site_fit_failure(change, monkeypatch):
    releases = []

    def compare_with_modified_argument(federation, term, pooled, start):
        start |= {name: value for name, value in change.items() if name in start}
        argument = [change.get("centre", pooled), start]
        releases.append(federation.local(heterogeneity.STEPS[0], argument, share=0.4, summed=True))

    monkeypatch.setattr(heterogeneity, "compare_sites", compare_with_modified_argument)
    fit_model(
        split_by_site(make_patients(1500)), VARIABLES, make_budget(5), heterogeneity="x", **make_params("binomial", "x")
    )
    assert [len(release.sites) for release in releases] == [3]


@pytest.mark.parametrize(
    ("is_exact", "start", "problem"),
    [(True, {}, "other privacy mode"), (False, 5, "other privacy mode"), (False, {"stride": np.ones(2)}, "stride")],
)
def test_site_fit_argument_of_wrong_type_is_refused(is_exact, start, problem, monkeypatch):
    state = FitState(np.zeros(2), np.eye(2), [], np.zeros((2, TIME_KNOT_COUNT + 1)), 0.0).to_argument()
    if isinstance(start, dict):
        start = {"frame": state, "stride": 1.0, "residual": 1.0, "load": 1.0, "is_bounded": True} | start

    def compare_with_wrong_argument(federation, *arguments):
        federation.local(heterogeneity.STEPS[0], [0.0, start], share=0.4, summed=True)

    monkeypatch.setattr(heterogeneity, "compare_sites", compare_with_wrong_argument)
    sites, privacy = split_by_site(make_patients(1500)), "exact" if is_exact else make_budget(5)
    with pytest.raises(SiteRefusedError, match=problem):
        fit_model(sites, VARIABLES, privacy, heterogeneity="x", **make_params("binomial", "x"))
