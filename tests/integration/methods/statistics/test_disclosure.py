"""Tests that an exact result discloses no small count: it must be identical for a different small count."""

from collections import defaultdict
from itertools import product

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from support.descriptive_statistics import simulate_method
from wardstar.errors import AnalysisFailedError
from wardstar_methods.shared.suppression import find_suppressed_cells

VARIABLES = {"sex": ["f", "m", "x"], "arm": ["a", "b"], "age": (0, 100), "dose": (0, 100), "w": (0, 100)}


def simulate_and_dump(method, table, **params):
    """Return the entire outcome as JSON data, including the result, outputs and warnings."""
    return simulate_method(method, [table, table[:0]], VARIABLES, params, min_cohort=5).model_dump(mode="json")


def make_patients(*counts, levels=("f", "m", None)):
    sex = pd.array(np.repeat(np.array([*levels], object), counts), "str")
    position = np.arange(len(sex))
    return pd.DataFrame({"sex": sex, "arm": "a", "age": 20.0 + position * 7 % 41, "dose": position % 9, "w": 2})


@pytest.mark.parametrize("levels", [("f", "m", None), ("f", "m", "x"), ("f", "m", "unheard of")])
@pytest.mark.parametrize(
    ("method", "params"),
    [
        ("count", {"by": "sex"}),
        ("histogram", {"column": "sex"}),
        ("histogram", {"column": "sex", "by": "arm"}),
        ("table1", {"columns": ["age", "sex"]}),
        ("table1", {"columns": ["sex", "dose"], "by": "arm", "weights": "w"}),
    ],
    ids=str,
)
def test_outcome_is_identical_for_every_small_count(method, params, levels):
    first, *others = (
        simulate_and_dump(method, make_patients(20, 21 - small_count, small_count, levels=levels), **params)
        for small_count in (1, 2, 3, 4)
    )
    assert all(other == first for other in others)
    assert "'estimate': 20.0" in str(first["result"])


@pytest.mark.parametrize(
    ("method", "params"),
    [
        ("mean", {"column": "age", "by": "sex"}),
        ("variance", {"column": "age", "by": "sex"}),
        ("quantiles", {"column": "age", "by": "sex"}),
        ("histogram", {"column": "arm", "by": "sex"}),
        ("correlation", {"columns": ["age", "dose"], "by": "sex"}),
        ("pca", {"columns": ["age", "dose"], "by": "sex"}),
        ("compare", {"column": "age", "group": "arm", "by": "sex"}),
        ("crosstab", {"rows": "sex", "columns": "arm"}),
        ("crosstab", {"rows": "arm", "columns": "sex"}),
        ("table1", {"columns": ["age", "arm"], "by": "sex"}),
    ],
    ids=str,
)
def test_small_group_gets_complementary_suppression(method, params):
    outcome_with_one, outcome_with_four = (
        simulate_and_dump(method, make_patients(20, 21 - small_count, small_count, levels="fmx"), **params)
        for small_count in (1, 4)
    )
    assert outcome_with_one == outcome_with_four
    assert "withheld" in " ".join(outcome_with_one["warnings"])
    if "by" in params and method != "histogram":
        assert "20" in str(outcome_with_one["result"]["groups"]["f"])


def test_mean_and_group_size_do_not_disclose_missing_count():
    def simulate_with_missing(small_count):
        table = make_patients(41, 0, 0)
        table["age"] = (
            [np.nan] * small_count + [50.0] * (1 - small_count % 2) + [40.0, 60.0] * ((41 - small_count) // 2)
        )
        return simulate_and_dump("table1", table, columns=["age", "sex"], weights="w")

    first, *others = map(simulate_with_missing, (1, 2, 3, 4))
    assert all(other == first for other in others)
    assert first["result"]["columns"]["age"]["mean"] == {"estimate": 50, "std_error": None, "interval": None}


def test_mean_is_suppressed_in_group_of_six_with_one_missing():
    table = make_patients(6, 0, 0).assign(age=[np.nan, 1, 2, 3, 4, 5])
    assert simulate_and_dump("table1", table, columns="age")["result"]["columns"]["age"]["mean"] is None


def test_small_event_count_suppresses_p_value():
    def simulate_with_events(small_count):
        table = pd.concat([make_patients(30, 0, 0), make_patients(0, 30, 0)])
        table["arm"] = ["b"] * small_count + ["a"] * (30 - small_count) + ["a", "b"] * 15
        analyses = [("compare", {"column": "arm", "group": "sex"}), ("crosstab", {"rows": "sex", "columns": "arm"})]
        variables = VARIABLES | {"sex": ["f", "m"]}
        return [
            simulate_method(method, [table], variables, params, min_cohort=5).model_dump()
            for method, params in analyses
        ]

    assert simulate_with_events(1) == simulate_with_events(4)
    assert simulate_with_events(5)[0]["result"]["p_value"] < 0.05


def test_histogram_warning_omits_clipped_count():
    table = make_patients(41, 0, 0).assign(age=[150] * 20 + [95] + [10] * 20)
    assert not any(
        character.isdigit() for character in "".join(simulate_and_dump("histogram", table, column="age")["warnings"])
    )


def test_dominant_weight_cannot_isolate_patient():
    table = make_patients(20, 20, 0).assign(w=[100] + [0.001] * 39)
    columns = simulate_and_dump("table1", table, columns=["age", "sex"], weights="w")["result"]["columns"]
    assert columns["age"]["weighted_mean"] is columns["sex"]["levels"]["f"]["weighted_proportion"] is None


def test_quantiles_do_not_depend_on_extreme_values():
    def simulate_with_extremes(low, high):
        table = make_patients(60, 0, 0).assign(age=[*low, *np.linspace(30, 70, 52), *high])
        return simulate_and_dump("quantiles", table, column="age", at=[0.001, 0.06, 0.07, 0.5, 0.93, 0.94, 0.999])

    outcome = simulate_with_extremes([1, 2, 3, 4], [91, 92, 93, 94])
    assert outcome == simulate_with_extremes([21, 22, 23, 24], [71, 72, 73, 74])
    assert [estimate is not None for estimate in outcome["result"]["quantiles"]] == [0, 0, 1, 1, 1, 0, 0]


def test_too_many_quantiles_are_suppressed():
    probabilities = np.linspace(0.1, 0.9, 48)
    result = simulate_and_dump("quantiles", make_patients(60, 0, 0), column="age", at=probabilities)["result"]
    assert result["quantiles"] == [None] * 48


@pytest.mark.parametrize("method", ["variance", "quantiles", "histogram"])
def test_cohort_below_minimum_is_rejected(method):
    with pytest.raises(AnalysisFailedError, match="at least 5 patient"):
        simulate_and_dump(method, make_patients(2, 2, 0), column="age")


def iterate_candidate_values(tables, min_count):
    """Yield, for each small cell, its values in all tables that have the same visible cells and the same totals."""
    equivalent_tables = defaultdict(list)
    for table in tables:
        visible = np.where(find_suppressed_cells(table, min_count), -1, table)
        equivalent_tables[visible.tobytes(), table.sum(axis=-1).tobytes()].append(table)
    for group in map(np.array, equivalent_tables.values()):
        for cell in np.argwhere(((group > 0) & (group < min_count)).any(axis=0)):
            if group.sum(axis=-1)[0][tuple(cell[:-1])] >= min_count:
                yield set(group[:, *cell].tolist())


@pytest.mark.parametrize(("cell_count", "total"), [(3, 41), (4, 24), (5, 13), (3, 6)])
def test_small_count_cannot_be_derived_from_total_and_suppression_rule(cell_count, total):
    tables = [
        np.array([*row, total - sum(row)])
        for row in product(range(total + 1), repeat=cell_count - 1)
        if sum(row) <= total
    ]
    candidate_sets = list(iterate_candidate_values(tables, 5))
    assert candidate_sets and all(values >= {1, 2, 3, 4} for values in candidate_sets)


def test_small_count_cannot_be_derived_in_two_group_table():
    rows = [[a, b, 9 - a - b] for a in range(10) for b in range(10 - a)]
    candidate_sets = list(iterate_candidate_values([np.array(pair) for pair in product(rows, rows)], 3))
    assert candidate_sets and all(values >= {1, 2} for values in candidate_sets)


@given(arrays(int, array_shapes(min_dims=1, max_dims=3, min_side=2, max_side=4), elements=st.integers(0, 30)))
def test_small_cell_has_suppressed_complement_in_row_and_column(table):
    suppressed, small = find_suppressed_cells(table, 5), (table > 0) & (table < 5)
    assert suppressed[small].all() and suppressed.any() == small.any()
    rows, small = suppressed.reshape(-1, table.shape[-1]), small.reshape(-1, table.shape[-1])
    assert (rows.sum(axis=1)[small.any(axis=1)] > 1).all()
    assert table.ndim == 1 or (rows.sum(axis=0)[small.any(axis=0)] > 1).all()


@pytest.mark.parametrize("above_range_count", [0, 20], ids=["at the bottom", "at both ends"])
@pytest.mark.parametrize(
    ("method", "params"),
    [
        ("mean", {"column": "age"}),
        ("variance", {"column": "age", "by": "sex"}),
        ("compare", {"column": "age", "group": "arm"}),
        ("correlation", {"columns": ["age", "dose"]}),
        ("table1", {"columns": ["age"], "weights": "w"}),
    ],
    ids=str,
)
def test_clipping_range_cannot_isolate_patient(method, params, above_range_count):
    def simulate_with_interior_values(*ages):
        table = make_patients(41, 0, 0).assign(
            age=[*ages, *[150] * above_range_count, *[-5] * (41 - above_range_count - len(ages))]
        )
        return simulate_and_dump(method, table, **params)

    outcome = simulate_with_interior_values(97.3)
    assert outcome == simulate_with_interior_values(12, 13, 14, 15)
    assert "an end of its range" in " ".join(outcome["warnings"])
    assert "an end of its range" not in " ".join(simulate_with_interior_values(11, 12, 13, 14, 15)["warnings"])


def test_mean_does_not_disclose_small_count_above_range():
    assert (
        simulate_and_dump("mean", make_patients(41, 0, 0).assign(age=[150] + [-5] * 40), column="age")["result"] is None
    )
