import runpy
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from support import requirements
from wardstar import simulate
from wardstar.data.cohorts.encoding import encode_table
from wardstar.engine.validation import ValidatedAnalysis
from wardstar.errors import SiteRefusedError
from wardstar.spec.loading import read_analysis
from wardstar_methods.survival import steps

COVERAGE_BENCHMARK = runpy.run_path(str(requirements.REPOSITORY_ROOT / "benchmarks/statistics/coverage.py"))
CASES = {case.name: case for case in COVERAGE_BENCHMARK["find_cases"]("survival/")}


def simulate_case(name, table=None, epsilon=1, patient_count=2000, seed=0, **params):
    case = CASES[name]
    table = case.generate_table(np.random.default_rng(0), patient_count) if table is None else table
    privacy = {"epsilon": epsilon, "delta": 1e-6} if epsilon else "exact"
    analysis = case.analysis | {"privacy": privacy, "params": case.analysis["params"] | params}
    return simulate(analysis, [table, pd.DataFrame(table)[:0]], seed=seed)


@pytest.mark.parametrize("noise_by", ["hub", "sites"])
@pytest.mark.parametrize("name", ["curves", "weighted curves", "logrank", "logrank, weighted"])
def test_interval_coverage_and_logrank_type_i_error(name, noise_by):
    rows = list(COVERAGE_BENCHMARK["measure_coverage"](CASES[name], 150, 1000, epsilons=[1], noise_modes=[noise_by]))
    assert min(row.covered for row in rows) >= 0.9
    assert all(row.median_width < 0.45 for row in rows if "300" in row.quantity)


def test_logrank_detects_confounded_difference_only_without_weights():
    confounded = CASES["logrank, weighted"].generate_table(np.random.default_rng(0), 4000)
    assert simulate_case("logrank", confounded).result["p_value"] < 1e-4
    assert simulate_case("logrank, weighted", confounded).result["p_value"] > 0.05


@pytest.mark.parametrize("name", ["curves", "weighted curves"])
def test_private_curve_matches_exact_at_large_epsilon(name):
    private, exact = (simulate_case(name, epsilon=epsilon, step=100).result["curves"]["1"] for epsilon in (1e7, None))
    for field, tolerance in (("estimate", 1e-4), ("std_error", 3e-3)):
        actual, expected = ([point[field] for point in curve["survival"]] for curve in (private, exact))
        assert actual == pytest.approx(expected, abs=tolerance)


def test_default_grid_adapts_to_cohort_size_and_times():
    def get_curve_times(name, patient_count):
        return [
            point["time"]
            for point in simulate_case(name, patient_count=patient_count).result["curves"]["0"]["survival"]
        ]

    assert 2 * len(get_curve_times("curves", 1000)) < len(get_curve_times("curves", 50_000))
    assert get_curve_times("generous range", 5000)[1] <= 100


@pytest.mark.parametrize("patient_count", [0, 3, 60])
@pytest.mark.parametrize("name", ["curves", "weighted curves", "logrank, four arms", "logrank, weighted"])
@pytest.mark.filterwarnings("error")
def test_tiny_cohort_gives_wide_intervals_without_error(name, patient_count):
    for seed in range(15):
        result = simulate_case(name, patient_count=patient_count, seed=seed).result
        assert 0 <= result.get("p_value", 0) <= 1
        for curve in result.get("curves", {}).values():
            band = np.array(
                [(point["interval"][0], point["estimate"], point["interval"][1]) for point in curve["survival"]]
            )
            assert (np.diff(band, axis=0) <= 0).all() and (np.diff(band, axis=1) >= 0).all()
            assert (band[1:, 2] - band[1:, 0] > 0.1).all()


def test_a_miscoded_event_is_reported():
    table = CASES["curves"].generate_table(np.random.default_rng(0), 1000) | {"died": ["dead"] * 1000}
    assert any("no row with usable" in warning for warning in simulate_case("curves", table).warnings)


def test_hub_can_only_adjust_default_grid_within_limits():
    def count_occupied_cells(stride=1, halvings=0, parts=1, **params):
        analysis = CASES["curves"].analysis
        validated = ValidatedAnalysis.validate_analysis(
            read_analysis(analysis, privacy="exact", params=analysis["params"] | params)
        )
        table = pa.table({"time": np.arange(1, 1001), "died": [1] * 1000, "arm": [0] * 1000})
        cohort = replace(
            encode_table(table, None, validated.analysis, validated.input_columns).cohort, params=validated.params
        )
        grid_spec = {"stride": stride, "halvings": halvings, "parts": parts, "cells": 1}
        return len(np.unique(steps.assign_follow_up_cells(cohort, steps.unweighted_step.parse_argument(grid_spec))))

    assert (
        count_occupied_cells(),
        count_occupied_cells(stride=10),
        count_occupied_cells(stride=10, halvings=2),
        count_occupied_cells(stride=10, step=250),
    ) == (200, 20, 7, 4)
    for grid_spec in ({"stride": 0.5}, {"stride": -1}, {"halvings": -3}, {"parts": 0}, {"parts": 21}):
        with pytest.raises(SiteRefusedError):
            count_occupied_cells(**grid_spec)


def test_counts_match_curve_when_events_are_below_noise():
    table = CASES["curves"].generate_table(np.random.default_rng(0), 600) | {"died": [0] * 600}
    for seed in range(8):
        outcome = simulate_case("curves", table, seed=seed)
        assert any("too few to tell from the noise" in warning for warning in outcome.warnings)
        for curve in outcome.result["curves"].values():
            assert curve["events"] == sum(point["events"] for point in curve["survival"])
            assert not any(point["events"] for point in curve["survival"] if point["estimate"] == 1)
