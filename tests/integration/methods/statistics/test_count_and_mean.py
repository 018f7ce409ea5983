import csv

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from statsmodels.stats.weightstats import DescrStatsW

from support import requirements
from support.federation import build_mean_analysis
from wardstar import simulate
from wardstar.errors import AnalysisFailedError, InvalidInputError, SourceError

COUNT = {"method": "count", "privacy": "exact"}


def assert_matches_statsmodels(result, values):
    pooled = DescrStatsW(np.asarray(values, float))
    actual = result["estimate"], result["std_error"], *result["interval"], result["patients"]
    assert actual == pytest.approx(
        (pooled.mean, pooled.std_mean, *pooled.tconfint_mean(), len(values)), rel=1e-7, abs=1e-4 * (pooled.std == 0)
    )


def test_exact_mean_of_heart_data_matches_pooled(tmp_path):
    names = ["age", "sex", "cp", "trestbps", "chol", *"abcdefghi"]
    frames = []
    for hospital in ("cleveland", "hungarian", "switzerland", "va"):
        frames.append(
            pd.read_csv(
                requirements.require_shared_path(f"data/tabular/heart-processed.{hospital}.data.gz"), names=names
            )
        )
        frames[-1].to_csv(tmp_path / f"{hospital}.csv", index=False)
    variables = {"chol": {"range": [50, 700], "missing": [0]}}
    analysis = build_mean_analysis(
        "chol", variables=variables, where={"age": {"at_least": 50}, "sex": 1}, privacy="exact"
    )
    outcome = simulate(analysis, sorted(tmp_path.glob("*.csv")))

    pooled = pd.concat(frames).apply(pd.to_numeric, errors="coerce").query("age >= 50 and sex == 1")
    assert_matches_statsmodels(outcome.result, pooled.chol[pooled.chol > 0])
    assert any(
        warning.startswith(f"{(~(pooled.chol > 0)).sum()} patient(s) have no usable `chol`")
        for warning in outcome.warnings
    )


def test_a_patient_with_many_rows_counts_once():
    visits = pd.read_csv(
        requirements.require_shared_path("data/tabular/diabetes130.csv.gz"), usecols=["patient_nbr", "time_in_hospital"]
    )
    sites = [visits[visits.patient_nbr % 3 == site] for site in range(3)]
    analysis = build_mean_analysis("time_in_hospital", (1, 14), patient="patient_nbr", privacy="exact")
    assert_matches_statsmodels(simulate(analysis, sites).result, visits.groupby("patient_nbr").time_in_hospital.mean())
    assert simulate(COUNT | {"patient": "patient_nbr"}, sites).result["interval"] == [71_518, 71_518]

    capped = simulate(analysis | {"rows_per_patient": 2}, sites)
    first_two = visits.groupby("patient_nbr").head(2).groupby("patient_nbr").time_in_hospital.mean()
    assert_matches_statsmodels(capped.result, first_two)
    assert f"{(visits.patient_nbr.value_counts() > 2).sum():,} patient(s)" in capped.warnings[0]


@given(
    st.lists(st.lists(st.integers(0, 100), max_size=6), min_size=2, max_size=4).filter(lambda s: sum(map(len, s)) > 1)
)
def test_the_exact_mean_does_not_depend_on_how_patients_are_split(sites):
    outcome = simulate(build_mean_analysis(privacy="exact"), [{"age": np.array(ages, float)} for ages in sites])
    assert_matches_statsmodels(outcome.result, np.concatenate(sites))


def test_private_interval_spans_range_for_tiny_cohort():
    outcome = simulate(build_mean_analysis(), [{"age": [50.0]}, {"age": np.empty(0)}], seed=3)
    assert outcome.result["interval"] == [0, 100]
    assert "too few patients" in outcome.warnings[-1]


@pytest.mark.parametrize("high", [100, 1e9, 1e15])
def test_exact_mean_loses_no_precision_with_wide_range(high):
    ages = np.random.default_rng(0).normal(50, 0.01, (2, 30))
    assert_matches_statsmodels(
        simulate(build_mean_analysis(bounds=(-high / 2, high), privacy="exact"), [{"age": a} for a in ages]).result,
        ages.ravel(),
    )


@given(st.lists(st.text(st.characters(codec="utf-8"), max_size=8) | st.floats().map(str) | st.just("a; b"), max_size=5))
def test_arbitrary_values_cause_no_error_or_change_in_result_shape(tmp_path_factory, values):
    with (path := tmp_path_factory.mktemp("odd") / "site.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([value] for value in ("age", *values))
    analysis = build_mean_analysis(where={"age": {"above": 0, "none_of": [7]}}, patient="age")
    outcome = simulate(analysis, [path, {"age": pa.array(values, pa.string())}], seed=1)
    assert outcome.result.keys() == {"estimate", "std_error", "interval", "patients"}
    assert np.isfinite([outcome.result["estimate"], *outcome.result["interval"]]).all()


@pytest.mark.parametrize(
    ("ages", "sexes", "warning"),
    [("seventy", "f", "no usable `age`"), ("700", "f", "clipped"), ("70", "2", "left out by `where`")],
)
def test_miscoded_site_warns_from_noisy_counts(ages, sexes, warning):
    variables = {"age": {"range": [0, 100]}, "sex": {"levels": ["f", "m"]}}
    analysis = build_mean_analysis(variables=variables, where={"sex": "F"})
    valid_site = {"age": ["70"] * 500, "sex": [" f"] * 500}
    assert simulate(analysis, [valid_site, valid_site], seed=1).warnings[1:] == []
    assert warning in simulate(analysis, [valid_site, {"age": [ages] * 200, "sex": [sexes] * 200}], seed=1).warnings[-1]


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ({"at_least": 2, "below": 4}, 2),
        ({"above": 2, "at_most": 4}, 2),
        ({"one_of": [1, "X"]}, 2),
        ({"none_of": [1, 2]}, 3),
        (3, 1),
        ([1, 4, 9], 2),
    ],
)
def test_filters_never_pass_a_missing_value(condition, expected):
    sites = [{"v": ["1", "2", "3.0", "4", "x"]}, {"v": ["", "NA", None]}]
    assert simulate(COUNT | {"where": {"V": condition}}, sites).result["estimate"] == expected


def test_values_out_of_range_are_clipped_or_missing_as_declared():
    sites = [{"age": [10, 20]}, {"age": [30, 999]}]
    assert simulate(build_mean_analysis(privacy="exact"), sites).result["estimate"] == pytest.approx(40)
    variables = {"age": {"range": [0, 100], "outside": "missing"}}
    exact_outcome = simulate(build_mean_analysis(privacy="exact", variables=variables), sites)
    assert exact_outcome.result["estimate"] == pytest.approx(20)
    assert (
        simulate(COUNT | {"variables": variables, "where": {"age": {"none_of": [10]}}}, sites).result["estimate"] == 2
    )


@pytest.mark.parametrize("content", ["", "id,age\n"])
def test_an_empty_site_is_no_error(tmp_path, content):
    (tmp_path / "empty.csv").write_text(content)
    sites = [tmp_path / "empty.csv", {"id": range(6), "age": range(6)}]
    assert simulate(build_mean_analysis(privacy="exact", patient="id"), sites).result["estimate"] == pytest.approx(2.5)
    assert simulate(COUNT, sites).result["estimate"] == 6


def test_exact_results_enforce_min_cohort_and_suppress_small_counts():
    sites = [{"age": [1, 2, 3, None]}, {"age": [4]}]
    with pytest.raises(AnalysisFailedError, match="at least 5 patient"):
        simulate(build_mean_analysis(privacy="exact"), sites, min_cohort=5)
    assert (
        simulate(build_mean_analysis(privacy="exact"), sites, min_cohort=4).warnings[-1].startswith("A few patient(s)")
    )


def test_errors_name_the_site_or_the_field():
    with pytest.raises(SourceError, match=r"site lyon: there is no column `age`; the columns are: years"):
        simulate(build_mean_analysis(), {"berlin": {"age": [1]}, "lyon": {"years": [1]}})
    with pytest.raises(InvalidInputError, match=r"variables\.age: needs its range"):
        simulate(build_mean_analysis(variables={}), [{"age": [1]}])
