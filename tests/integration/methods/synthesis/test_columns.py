import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import ks_2samp

from support.synthesis_factories import (
    CATEGORICAL_VARIABLES,
    VARIABLES,
    build_federation,
    make_analysis,
    make_patients,
    run_synthesis,
    split_into_sites,
)
from wardstar.errors import InvalidInputError

REAL = make_patients(12_000)
RULES = [{"sex": "male", "pregnant": 1}, {"age": {"at_least": 50}, "pregnant": 1}]


@pytest.fixture(scope="module", params=["hub", "sites"])
def synthetic_table(request):
    return run_synthesis(split_into_sites(REAL), noise_by=request.param, impossible=RULES)[1]


def test_columns_keep_their_types_and_labels(synthetic_table):
    assert synthetic_table.schema.types == [
        pa.string(),
        pa.int64(),
        pa.int64(),
        pa.float64(),
        pa.date32(),
        *[pa.string()] * 2,
    ]
    rows = synthetic_table.to_pandas()
    assert set(rows.sex) == {"Female", "Male"}
    assert set(rows.country) == {"PT"}
    assert rows.crp.round(1).equals(rows.crp)


def test_missing_rates_match_real_data(synthetic_table):
    missing = synthetic_table.to_pandas().isna().mean()
    assert missing.pop("crp") == pytest.approx(0.2, abs=0.02)
    assert not missing.any()


def test_numeric_and_date_distributions_are_preserved_in_wide_range(synthetic_table):
    rows = synthetic_table.to_pandas()
    assert ks_2samp(rows.age, REAL.age).statistic < 0.04
    assert ks_2samp(rows.crp.dropna(), REAL.crp.dropna()).statistic < 0.08
    assert rows.admitted.between(datetime.date(2019, 12, 1), datetime.date(2022, 1, 1)).mean() > 0.95
    np.testing.assert_allclose(rows.groupby("ill").crp.median(), REAL.groupby("ill").crp.median(), rtol=0.25)


def test_impossible_combinations_are_excluded_exactly(synthetic_table):
    pregnant = synthetic_table.to_pandas().query("pregnant == 1")
    assert set(pregnant.sex) == {"Female"}
    assert pregnant.age.max() == 49


def test_multi_column_rule_coarsens_bins_to_fit_size_limit():
    real = pd.DataFrame(np.random.default_rng(0).random((5000, 4)), columns=list("abcd"))
    rule, variables = {name: {"above": 0.5} for name in real}, {name: {"range": [0, 1]} for name in real}
    options = {"algorithm": "naive-bayes", "bins": 40, "model_size": 0.1, "impossible": [rule]}
    outcome, rows = run_synthesis([real], variables, 10, **options)
    assert outcome.result["model_cells"] <= 0.1 * 2**20 / 8
    assert (rows.to_pandas() > 0.5).sum(axis=1).max() == 3


def test_rows_satisfy_where_and_exclude_missing_codes():
    variables = {"age": {"range": [0, 110], "missing": [60]}, "sex": VARIABLES["sex"]}
    where = {"where": {"age": {"above": 40}, "sex": "female"}}
    rows = run_synthesis(split_into_sites(REAL), variables, 0.3, fields=where, rows=50_000)[1].to_pandas()
    assert (rows.age.min(), set(rows.sex), 60 in set(rows.age)) == (41, {"Female"}, False)


def test_point_mass_and_declared_decimals_are_preserved():
    rng = np.random.default_rng(0)
    real = pd.DataFrame({"dose": np.where(rng.random(9000) < 0.7, 0, rng.uniform(0, 50, 9000))})
    variables = {"dose": {"range": [-100, 100]}}
    inferred, declared = (
        run_synthesis(split_into_sites(real), variables, decimals=decimals)[1].to_pandas().dose
        for decimals in ({}, {"dose": 2})
    )
    assert (inferred == 0).mean() == pytest.approx(0.7, abs=0.02)
    assert not inferred.round(4).equals(inferred)
    assert declared.round(2).equals(declared)


@settings(max_examples=25)
@given(st.floats(-1e100, 1e100), st.floats(1e-90, 1e99), st.booleans())
def test_values_stay_within_any_range(low, width, is_integer):
    high = min(low + max(width, abs(low) * 1e-9), 1e100)
    low = min(low, high - abs(high) * 1e-9)
    values = np.linspace(low, high, 500)
    real = pd.DataFrame({"x": values.round() if is_integer else values})
    rows = run_synthesis([real], {"x": {"range": [low, high]}}, 5, algorithm="naive-bayes")[1].to_pandas().x
    assert rows.between(low, high).all()


def test_patient_counts_once_via_random_row():
    visits = [(n, "yes" if visit else "no", "a") for n in range(3000) for visit in range(4)]
    real = pd.DataFrame(visits + [(-1, "no", "b")] * 5000, columns=["id", "ill", "ward"])
    variables = {name: CATEGORICAL_VARIABLES[name] for name in ("ill", "ward")}
    outcome, rows = run_synthesis([real], variables, 8, fields={"patient": "id", "rows_per_patient": 5000})
    rows = rows.to_pandas()
    assert outcome.result["patients"] == pytest.approx(3001, abs=10)
    assert (rows.ward == "b").mean() < 0.005
    assert (rows.ill == "yes").mean() == pytest.approx(0.75, abs=0.03)


def test_only_mostly_unreadable_column_gets_warning():
    variables = {"admitted": {"range": [2019, 2023]}, "crp": VARIABLES["crp"]}
    outcome, _ = run_synthesis(split_into_sites(REAL), variables, algorithm="naive-bayes")
    assert [warning.split()[0] for warning in outcome.warnings if "unreadable" in warning] == ["`admitted`"]


def test_miscoded_columns_are_reported():
    variables = {"ward": {"levels": ["a", "b"]}, "age": {"range": [0, 50]}}
    outcome, rows = run_synthesis(split_into_sites(REAL), variables, fields={"where": {"crp": {"above": 0}}})
    assert set(rows.to_pandas().ward) == {"a", "b", "other"}
    for finding in ("`ward` that is none of its levels", "`age` clipped", "left out by `where`"):
        assert any(finding in warning for warning in outcome.warnings)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (make_analysis() | {"privacy": "exact"}, "can copy single patients; write `privacy:"),
        (make_analysis({}), "variables: is empty"),
        (make_analysis({f"c{n}": CATEGORICAL_VARIABLES["sex"] for n in range(201)}), "at most 200 columns"),
        (make_analysis(columns=["weight"]), "variables.weight: needs its range or levels"),
        (make_analysis(rows=10**8), "from 1 to 14,285,714 rows"),
        (make_analysis(workload=[["age", "wieght"]]), "workload: `wieght` is not among"),
        (make_analysis(target="death"), "target: `death` is not among"),
        (make_analysis(decimals={"sex": 0}), "does not hold numbers"),
        (make_analysis(impossible=[{"sex": "mail"}]), "`mail` is not a level"),
        (make_analysis(impossible=[{"admitted": {"above": 5}}]), "holds dates"),
        (make_analysis(impossible=[{}]), "empty entry"),
        (make_analysis(impossible=[{"sex": "male"}, {"sex": "female", "age": {"at_least": 0}}]), "rules out every row"),
        (make_analysis(fields={"where": {"age": {"above": 200}}}), "where.age: leaves no value"),
        (
            make_analysis(impossible=[{"crp": [n + part / 10 for n in range(5000)]} for part in range(4)]),
            "name over 12,000 of its numbers",
        ),
        (make_analysis(algorithm="aim", noise_by="sites"), "leave `algorithm` out"),
        (make_analysis(algorithm="aim", participation=0.5), "participation: needs `algorithm`"),
        (make_analysis(algorithm="scout", local_steps=2), "local_steps: needs `algorithm`"),
        (make_analysis(algorithm="aim", rounds=0), "whole number from 1"),
    ],
)
def test_invalid_input_is_refused_before_spending_budget(spec, message):
    with pytest.raises(InvalidInputError, match=message):
        build_federation(spec, split_into_sites(REAL[:9]))
