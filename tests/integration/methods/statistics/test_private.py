import math
import runpy
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.descriptive_statistics import PRIVACY_BUDGET, simulate_method
from support.requirements import REPOSITORY_ROOT
from wardstar.data.cohorts.encoding import encode_table
from wardstar.engine.coordinator import SitesLostError
from wardstar.engine.simulated_sites import InProcessTransport
from wardstar.engine.validation import ValidatedAnalysis
from wardstar.errors import InvalidInputError
from wardstar.privacy.grouped import Grouped
from wardstar.spec.loading import read_analysis
from wardstar_methods.shared.intervals import estimate_count
from wardstar_methods.statistics import hierarchical_histogram

COVERAGE_BENCHMARK = runpy.run_path(str(REPOSITORY_ROOT / "benchmarks/statistics/coverage.py"))

VARIABLES = {"x": (0, 10), "y": (-5, 5), "w": (0, 3), "arm": ["a", "b"], "ill": [0, 1], "sex": ["f", "m"]}
ANALYSES = [
    ("count", {}),
    ("mean", {"column": "x"}),
    ("variance", {"column": "x"}),
    ("quantiles", {"column": "x"}),
    ("histogram", {"column": "x"}),
    ("crosstab", {"rows": "arm", "columns": "ill"}),
    ("compare", {"column": "x", "group": "arm"}),
    ("compare", {"column": "ill", "group": "arm"}),
    ("correlation", {"columns": ["x", "y"]}),
    ("pca", {"columns": ["x", "y"]}),
    ("table1", {"columns": ["x", "ill"], "weights": "w"}),
]


def make_patients(patient_count, seed=0):
    rng = np.random.default_rng(seed)
    numbers = {
        name: rng.uniform(*domain, patient_count) for name, domain in VARIABLES.items() if isinstance(domain, tuple)
    }
    return pd.DataFrame(
        numbers
        | {name: rng.choice(domain, patient_count) for name, domain in VARIABLES.items() if isinstance(domain, list)}
    )


def iterate_estimates(result):
    if isinstance(result, dict) and "interval" in result:
        yield result
    for part in result.values() if isinstance(result, dict) else result if isinstance(result, list) else ():
        yield from iterate_estimates(part)


@pytest.mark.parametrize("case", COVERAGE_BENCHMARK["find_cases"]("descriptive/"), ids=lambda case: case.name)
def test_intervals_cover_the_population_value(case):
    """Run a small version of the benchmark. At 95% coverage, 60 studies fall below 85% once in a thousand runs."""
    noise_by = "sites" if "skewed" in case.name else "hub"
    assert min(row.covered for row in COVERAGE_BENCHMARK["measure_coverage"](case, 60, 1000, [3], [noise_by])) >= 0.85


@pytest.mark.parametrize(("name", "noise_by"), [("count by", "hub"), ("mean normal", "sites")])
def test_interval_coverage_is_close_to_nominal(name, noise_by):
    (case,) = COVERAGE_BENCHMARK["find_cases"](f"descriptive/{name}")
    assert all(
        0.92 <= row.covered <= 0.98 for row in COVERAGE_BENCHMARK["measure_coverage"](case, 400, 1000, [1], [noise_by])
    )


@pytest.mark.parametrize("noise_by", ["hub", "sites"])
@pytest.mark.parametrize(("method", "params"), ANALYSES, ids=str)
def test_private_result_matches_exact_at_large_epsilon(method, params, noise_by):
    sites = [make_patients(600), make_patients(900, 1)]
    privacy = PRIVACY_BUDGET | {"epsilon": 1e5, "noise_by": noise_by}
    exact, private = (
        simulate_method(method, sites, VARIABLES, params | {"by": "sex"}, p, seed=1) for p in ("exact", privacy)
    )
    pairs = list(zip(iterate_estimates(exact.result), iterate_estimates(private.result), strict=True))
    assert pairs
    for expected, actual in pairs:
        assert actual["estimate"] == pytest.approx(expected["estimate"], abs=0.05 + 0.2 * expected["std_error"])
        assert np.ptp(actual["interval"]) <= 2 * np.ptp(expected["interval"]) + 0.1
    assert {"table", "paragraph"} < {exhibit.kind for exhibit in private.exhibits}


EDGE_CASE_VALUES = st.sampled_from(["", "a", "b", "0", "1", "f", "3", "-1e999", "1e300", "nan", "?", "7,5"])


@pytest.mark.parametrize(("method", "params"), ANALYSES, ids=str)
@settings(max_examples=15)
@given(
    st.lists(st.tuples(*[EDGE_CASE_VALUES] * 7), max_size=6),
    st.booleans(),
    st.integers(0, 1000),
    st.sampled_from([0.1, 1e4]),
)
def test_arbitrary_values_cause_no_error_or_invalid_interval(method, params, rows, grouped, seed, epsilon):
    site = pd.DataFrame(rows, columns=[*VARIABLES, "id"], dtype="str")
    params, privacy = params | {"by": "sex"} if grouped else params, PRIVACY_BUDGET | {"epsilon": epsilon}
    for estimate in iterate_estimates(
        simulate_method(method, [site, site], VARIABLES, params, privacy, seed=seed, patient="id").result
    ):
        assert estimate["interval"][0] <= estimate["estimate"] <= estimate["interval"][1] and estimate["std_error"] >= 0


def test_intervals_are_uninformative_for_tiny_cohort():
    def simulate_tiny_cohort(method, **params):
        return simulate_method(
            method, [make_patients(2), make_patients(1)], VARIABLES, params, PRIVACY_BUDGET, seed=1
        ).result

    assert simulate_tiny_cohort("variance", column="x")["interval"] == [0, 25]
    assert simulate_tiny_cohort("quantiles", column="x", at=0.5)["quantiles"][0]["interval"] == [0, 10]
    assert simulate_tiny_cohort("correlation", columns=["x", "y"])["matrix"]["x"]["y"]["interval"] == [-1, 1]
    assert simulate_tiny_cohort("pca", columns=["x", "y"])["components"][0]["variance"]["interval"] == [1, 2]
    assert simulate_tiny_cohort("crosstab", rows="arm", columns="ill")["test"]["p_value"] == 1
    assert simulate_tiny_cohort("compare", column="x", group="arm")["p_value"] == 1


def test_private_tests_detect_true_difference():
    site = make_patients(500)
    site["ill"] = 1 * (site.x < np.where(site.arm == "a", 3, 6))
    for method, params, get_p_value in [
        ("crosstab", {"rows": "arm", "columns": "ill"}, lambda result: result["test"]["p_value"]),
        ("compare", {"column": "ill", "group": "arm"}, lambda result: result["p_value"]),
        ("compare", {"column": "x", "group": "ill"}, lambda result: result["p_value"]),
    ]:
        assert (
            get_p_value(simulate_method(method, [site, site], VARIABLES, params, PRIVACY_BUDGET, seed=1).result) < 1e-6
        )


def test_miscoded_column_warns():
    sites = [make_patients(500), make_patients(500).assign(ill="yes please", x=99, sex="?")]
    warnings = " ".join(
        simulate_method("table1", sites, VARIABLES, {"columns": ["x", "ill", "y"]}, PRIVACY_BUDGET, seed=1).warnings
    )
    assert "no usable `ill`" in warnings and "`x` clipped" in warnings and "`y`" not in warnings
    assert (
        "no usable `sex`"
        in simulate_method("mean", sites, VARIABLES, {"column": "y", "by": "sex"}, PRIVACY_BUDGET, seed=1).warnings[-1]
    )


def test_hierarchical_histogram_matches_least_squares_fit_and_variance():
    from scipy import sparse
    from scipy.sparse.linalg import cg

    design = sparse.vstack(
        [
            sparse.kron(sparse.eye(n), np.ones((1, hierarchical_histogram.LEAF_COUNT // n)))
            for n in hierarchical_histogram.NODE_COUNTS
        ]
    ).tocsr()
    normal, nodes = design.T @ design, np.random.default_rng(0).normal(size=sum(hierarchical_histogram.NODE_COUNTS))
    fitted = hierarchical_histogram.HierarchicalHistogram.fit(nodes, noise_variance=2)
    assert np.diff(fitted.cumulative_counts) == pytest.approx(cg(normal, design.T @ nodes, rtol=1e-12)[0], abs=1e-8)
    for edge in (0, 1, 300, 2500, hierarchical_histogram.LEAF_COUNT):
        contrast = (np.arange(hierarchical_histogram.LEAF_COUNT) < edge) - 0.3
        assert fitted.compute_noise_variances(0.3)[edge] == pytest.approx(
            2 * contrast @ cg(normal, contrast, rtol=1e-12)[0]
        )


PATIENT = st.tuples(st.integers(-2, 6), st.lists(st.tuples(st.integers(-2, 4), st.floats()), min_size=2, max_size=2))


@given(st.lists(PATIENT, min_size=1, max_size=5), st.tuples(*[st.floats(0.01, 2)] * 2))
def test_one_patient_changes_grouped_sums_by_at_most_the_sensitivity(patients, weights):
    layout, scale = Grouped(2, (3, 1), weights, spare=2), 2.0**20

    def compute_sum(patients):
        tables = [
            (np.array([p[1][t][0] for p in patients], int), np.array([p[1][t][1] for p in patients], float))
            for t in (0, 1)
        ]
        output = np.zeros(layout.width, np.int64)
        layout.accumulate((np.array([p[0] for p in patients], int), tables), len(patients), scale, output, exact=False)
        return output

    assert math.hypot(*(compute_sum(patients) - compute_sum(patients[1:]))) <= layout.get_sensitivity(scale) * (
        1 + 1e-12
    )


def run_site_step(name, table, argument, exact=False):
    """Return a site's sum for an approved correlation by sex, with `argument` overriding the hub's step argument."""
    variables = {"x": {"range": [0, 10]}, "y": {"range": [-5, 5]}, "sex": {"levels": ["f", "m"]}}
    params = {"columns": ["x", "y"], "by": "sex"}
    validated = ValidatedAnalysis.validate_analysis(
        read_analysis({"method": "correlation", "variables": variables, "params": params, "privacy": PRIVACY_BUDGET})
    )
    cohort = replace(
        encode_table(pa.table(table), None, validated.analysis, validated.input_columns).cohort, params=validated.params
    )
    step = next(step for step in validated.method.steps if step.wire_name == name)
    argument = step.parse_argument({"params": params} | argument)
    layout = step.layout(cohort.variables, argument)
    layout.accumulate(
        step.contribute(cohort, argument), cohort.size, 1024, output := np.zeros(layout.width, np.int64), exact
    )
    return output.tolist()


PRIOR_ESTIMATES = {
    "centres": np.zeros((2, 2)),
    "spreads": np.ones((2, 2)),
    "correlations": np.zeros(2),
    "most": np.ones(2),
}


@pytest.mark.parametrize(
    "table", [make_patients(0), make_patients(9).assign(sex="f"), make_patients(9)], ids=["none", "f", "both"]
)
def test_prior_estimate_errors_do_not_depend_on_patients(table):
    run_site_step(
        "private_influence/1",
        table,
        {"guide": PRIOR_ESTIMATES | {"spreads": np.zeros((2, 2)), "most": np.array([np.nan, 0])}},
    )
    with pytest.raises(ValueError, match="reshape"):
        run_site_step("private_influence/1", table, {"guide": PRIOR_ESTIMATES | {"centres": np.zeros((1, 2))}})
    with pytest.raises(ValueError, match="private sums only"):
        run_site_step("private_influence/1", table, {"guide": PRIOR_ESTIMATES}, exact=True)


def test_site_uses_approved_columns_instead_of_step_argument():
    swapped = {"params": {"columns": ["y", "x"], "by": "sex"}}
    assert run_site_step("exact_survey/1", make_patients(9), swapped, True) == run_site_step(
        "exact_survey/1", make_patients(9), {}, True
    )


@pytest.mark.parametrize(
    ("method", "params", "message"),
    [
        ("mean", {"column": "x", "by": "y"}, r"variables\.y: needs its levels"),
        ("mean", {"column": "x", "by": "x"}, "`x` is named twice"),
        ("count", {"by": "many"}, "more than 200; merge"),
        ("quantiles", {"column": "x", "at": [0.5, 1]}, "above 0 and below 1"),
        ("quantiles", {"column": "x", "at": 50}, "above 0 and below 1"),
        ("histogram", {"column": "x", "bins": 0}, "from 1 to 200"),
        ("histogram", {"column": "x", "bins": [0, 6, 5, 10]}, "increasing edges"),
        ("histogram", {"column": "x", "bins": [2, 10]}, "span the range, from 0 to 10"),
        ("histogram", {"column": "arm", "bins": 3}, "has levels"),
        ("histogram", {"column": "x", "bins": 200, "by": "ward"}, "more than 20,000 cells"),
        ("histogram", {"column": "absent"}, "needs its range or levels"),
        ("crosstab", {"rows": "ward", "columns": "day"}, "more than 1,000 cells"),
        ("compare", {"column": "x", "group": "day"}, "must be two"),
        ("correlation", {"columns": ["x", "X"]}, "named twice"),
        ("pca", {"columns": "x"}, r"params\.columns"),
        ("table1", {"columns": ["x"], "weights": "y"}, "cannot be negative"),
    ],
    ids=str,
)
def test_invalid_params_are_rejected_with_hint(method, params, message):
    variables = VARIABLES | {"many": list(range(201)), "ward": list(range(150)), "day": list(range(7))}
    with pytest.raises(InvalidInputError, match=message):
        simulate_method(method, [make_patients(1)], variables, params, PRIVACY_BUDGET)


def test_dropout_between_rounds_does_not_narrow_correlation_interval(monkeypatch):
    rng, exchange = np.random.default_rng(0), InProcessTransport.exchange_messages
    sizes = {"large": 5000, "small": 100, "tiny": 50}
    sites = {name: {"x": rng.uniform(size=size), "y": rng.uniform(size=size)} for name, size in sizes.items()}

    def compute_std_error():
        variables, privacy = dict.fromkeys("xy", (0, 1)), PRIVACY_BUDGET | {"epsilon": 30}
        outcome = simulate_method("correlation", sites, variables, {"columns": ["x", "y"]}, privacy, seed=1, dropouts=1)
        return outcome.result["matrix"]["x"]["y"]["std_error"]

    def exchange_with_dropout(transport, message, aggregator):
        if message.request.round == 2 and "large" in message.request.sites:
            raise SitesLostError(["large"])
        exchange(transport, message, aggregator)

    baseline_error = compute_std_error()
    monkeypatch.setattr(InProcessTransport, "exchange_messages", exchange_with_dropout)
    assert baseline_error < compute_std_error() < 4 * baseline_error


def test_table1_blanks_figures_dominated_by_noise():
    params = {"columns": ["x", "sex"], "by": "arm", "weights": "w"}
    for seed in range(5):
        outcome = simulate_method(
            "table1", [make_patients(20), make_patients(20, 1)], VARIABLES, params, PRIVACY_BUDGET, seed=seed
        )
        assert outcome.frames["table1"].filter(regex="%|weighted").isna().all(axis=None)
        assert any("lost in the noise" in warning for warning in outcome.warnings)
        assert (outcome.frames["intervals"].low < outcome.frames["intervals"].high).all()
    large_outcome = simulate_method(
        "table1", [make_patients(20_000), make_patients(20_000, 1)], VARIABLES, params, PRIVACY_BUDGET, seed=0
    )
    assert "lost in the noise" not in str(large_outcome.warnings)
    assert large_outcome.frames["table1"].iloc[1].notna().all()


def test_negative_noisy_count_keeps_interval_width():
    assert estimate_count(-60, 400).interval == pytest.approx((0, 39.2), abs=0.01)


@pytest.mark.parametrize(("method", "params"), [ANALYSES[4], ANALYSES[5]])
def test_uninformative_proportion_is_blank(method, params):
    outcome = simulate_method(method, [make_patients(1), make_patients(1)], VARIABLES, params, PRIVACY_BUDGET, seed=0)
    assert outcome.frames[method].proportion.isna().all()
    assert any("too small to tell from the noise" in warning for warning in outcome.warnings)
