import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st

from support import clinical_datasets, requirements
from wardstar import simulate
from wardstar.errors import AnalysisFailedError, InvalidInputError
from wardstar.report import render
from wardstar_methods.survival import merging


def simulate_survival(method, frame, end=1100, levels=(0, 1), min_cohort=1, variables=(), patient=None, **params):
    declarations = {"time": {"range": [0, end]}, "event": {"levels": [0, 1]}, "arm": {"levels": list(levels)}}
    analysis = {
        "method": method,
        "patient": patient,
        "variables": declarations | {"weight": {"range": [0, 1000]}} | dict(variables),
        "params": {"time": "time", "event": "event", "by": "arm"} | params,
        "privacy": "exact",
    }
    sites = dict(list(frame.groupby("site"))) if "site" in frame else [frame, frame[:0]]
    return simulate(analysis, sites, min_cohort=min_cohort)


def load_lung_frame():
    frame = clinical_datasets.load_lung()[0].dropna(subset="ph_ecog")
    weight = np.random.default_rng(0).lognormal(size=len(frame)) * (1 + frame.time / 300)
    arm = frame.ph_ecog.clip(upper=2).astype(int)
    return frame.assign(event=(frame.status == frame.status.max()).astype(int), arm=arm, weight=weight)


def load_brca_frame():
    frame = clinical_datasets.load_brca()[0]
    arm = np.digitize(frame.age, [50, 65])
    return frame.assign(event=frame.event.astype(int), arm=arm, time=frame.time.clip(lower=0), weight=frame.age / 50)


def round_to_grid(frame, step, end):
    is_event = (frame.event == 1) & (frame.time <= end)
    rounded = np.where(is_event, np.ceil(frame.time / step), np.floor(frame.time / step + 0.5)) * step
    return frame.assign(time=np.minimum(rounded, end), event=is_event.astype(int))


def assert_curves_equal_lifelines(outcome, frame, weights=None):
    lifelines = requirements.require_module("lifelines")
    for arm, rows in frame.groupby("arm"):
        fitted = lifelines.KaplanMeierFitter().fit(rows.time, rows.event, weights=rows[weights] if weights else None)
        steps = outcome.frames["survival"].query(f"group == '{arm}'")
        counts = fitted.event_table.reset_index()[["event_at", "at_risk", "observed", "removed"]]
        # lifelines truncates the weights in its `censored` column to integers.
        counts["removed"] -= counts.observed
        np.testing.assert_allclose(steps[["time", "at_risk", "events", "censored"]], counts, atol=1e-6)
        np.testing.assert_allclose(steps.survival, fitted.survival_function_.iloc[:, 0], atol=1e-6)
        median = outcome.result["curves"][str(arm)]["median"]
        assert (median["estimate"] or np.inf) == fitted.median_survival_time_
        if not weights:
            np.testing.assert_allclose(steps[["low", "high"]], fitted.confidence_interval_, atol=1e-6)
            limits = lifelines.utils.median_survival_times(fitted.confidence_interval_).iloc[0]
            assert [limit or np.inf for limit in median["interval"]] == list(limits)


GRIDS = [
    (load_lung_frame, 1, 1100),
    (load_lung_frame, 30, 720),
    (load_brca_frame, 1, 9000),
    (load_brca_frame, 100, 9000),
]


@pytest.mark.parametrize(("load_frame", "step", "end"), GRIDS)
def test_curves_equal_lifelines(load_frame, step, end):
    frame = load_frame()
    outcome = simulate_survival("kaplan_meier", frame, end, levels=range(3), step=step)
    assert_curves_equal_lifelines(outcome, frame if step == 1 else round_to_grid(frame, step, end))


@pytest.mark.parametrize(("load_frame", "step", "end"), GRIDS)
@pytest.mark.filterwarnings("ignore:Starting with pandas")
def test_logrank_equals_lifelines(load_frame, step, end):
    requirements.require_module("lifelines")
    from lifelines.statistics import multivariate_logrank_test

    frame = load_frame()
    result = simulate_survival("logrank", frame, end, levels=range(4), step=step).result
    frame = frame if step == 1 else round_to_grid(frame, step, end)
    expected = multivariate_logrank_test(frame.time, frame.arm, frame.event)
    assert (result["statistic"], result["p_value"]) == pytest.approx((expected.test_statistic, expected.p_value), 1e-6)
    assert result["df"] == 2
    assert [group["observed"] for group in result["groups"].values()] == list(frame.groupby("arm").event.sum())


@pytest.mark.filterwarnings("ignore:It looks like your weights")
def test_weighted_curves_equal_lifelines_with_jackknife_variance():
    outcome = simulate_survival("kaplan_meier", load_lung_frame(), levels=range(3), step=20, weights="weight")
    frame = round_to_grid(load_lung_frame(), 20, 1100)
    assert_curves_equal_lifelines(outcome, frame, "weight")

    rows, points = frame[frame.arm == 1], outcome.result["curves"]["1"]["survival"]
    times = np.array([point["time"] for point in points])[:, None]
    at_risk, has_event = rows.time.values >= times, (rows.time.values == times) & (rows.event.values == 1)
    perturbed_weights = rows.weight.values[:, None] * (1 + 1e-20j * np.eye(len(rows)))
    influence = np.cumprod(1 - has_event @ perturbed_weights / (at_risk @ perturbed_weights), axis=0).imag / 1e-20
    np.testing.assert_allclose([point["std_error"] for point in points], np.linalg.norm(influence, axis=1), atol=1e-9)


def test_weighted_logrank_equals_robust_cox_score_test():
    result = simulate_survival("logrank", load_lung_frame(), levels=range(3), step=20, weights="weight").result
    frame = round_to_grid(load_lung_frame(), 20, 1100)
    arms, weight = np.eye(3)[frame.arm][:, 1:], frame.weight.values
    residuals = np.zeros_like(arms)
    for time in frame.time.unique():
        at_risk, has_event = (frame.time >= time).values, ((frame.time == time) & (frame.event == 1)).values
        martingale_increments = has_event - at_risk * weight[has_event].sum() / weight[at_risk].sum()
        residuals += (weight * martingale_increments)[:, None] * (arms - np.average(arms[at_risk], 0, weight[at_risk]))
    score = residuals.sum(0)
    assert result["statistic"] == pytest.approx(score @ np.linalg.solve(residuals.T @ residuals, score), 1e-6)


def test_std_errors_equal_greenwood():
    frame = load_lung_frame().assign(arm=0)
    points = simulate_survival("kaplan_meier", frame, step=1, by=None).result["curves"]["all"]["survival"]
    expected = sm.SurvfuncRight(frame.time, frame.event).surv_prob_se
    np.testing.assert_allclose([point["std_error"] for point in points if point["events"]], expected, atol=1e-9)


def reconstruct_patients(outcome):
    rows = [
        {"arm": step.group, "time": step.time, "event": event}
        for step in outcome.frames["survival"].itertuples()
        for event, count in enumerate((step.censored, step.events))
        for _ in range(int(count))
    ]
    return pd.DataFrame(rows)


@pytest.mark.parametrize(("load_frame", "end"), [(load_lung_frame, 1100), (load_brca_frame, 9000)])
def test_merged_curve_is_reproduced_by_cohort_without_small_counts(load_frame, end):
    merged = simulate_survival("kaplan_meier", load_frame(), end, levels=range(3), min_cohort=5)
    reconstructed = reconstruct_patients(merged)
    assert reconstructed.value_counts().min() >= 5
    reproduced = simulate_survival("kaplan_meier", reconstructed, end, levels=range(3), min_cohort=5)
    assert (reproduced.result, reproduced.exhibits, reproduced.warnings) == (
        merged.result,
        merged.exhibits,
        merged.warnings,
    )

    for arm, rows in load_frame().groupby("arm"):
        fitted = requirements.require_module("lifelines").KaplanMeierFitter().fit(rows.time, rows.event)
        steps = merged.frames["survival"].query(f"group == '{arm}' and events > 0")
        assert len(steps) >= rows.event.sum() // 10
        assert (abs(steps.survival - fitted.predict(steps.time).values) < (steps.high - steps.low) / 2).all()


@settings(derandomize=True, max_examples=500, deadline=None)
@given(
    st.lists(st.tuples(*[st.sampled_from([0, 0, 0, 1, 2, 4, 5, 9])] * 2), min_size=2, max_size=12), st.integers(1, 7)
)
def test_merging_removes_small_counts_and_is_idempotent(cells, min_cohort):
    patients = np.array(cells, float).T
    patients[0, 0] += max(min_cohort - patients.sum(), 0)
    merged = merging.merge_cells(patients, merging.compute_merge_targets(patients, min_cohort))
    assert merged.sum() == patients.sum()
    assert ((merged == 0) | (merged >= min_cohort)).all()
    assert (np.cumsum(merged[1]) <= np.cumsum(patients[1])).all(), "no event is invented, or moved earlier"
    assert (merging.merge_cells(merged, merging.compute_merge_targets(merged, min_cohort)) == merged).all()
    assert min_cohort > 1 or (merged == patients).all()


def make_cohort(*groups):
    """Build a frame from (patient count, arm, time, event) tuples."""
    return pd.DataFrame([row for count, *row in groups for _ in range(count)], columns=["arm", "time", "event"])


def test_small_early_censoring_count_preserves_event_steps():
    frame = make_cohort((2, 0, 5, 0), *((6, 0, time, 1) for time in (10, 20, 30)), (80, 0, 100, 0))
    steps = simulate_survival("kaplan_meier", frame, 100, min_cohort=5).frames["survival"]
    assert steps[["time", "events", "censored"]].values.tolist() == [
        *([0, 0, 0], [10, 6, 0], [20, 6, 0], [30, 6, 0], [100, 0, 82])
    ]


def test_small_groups_and_event_counts_are_suppressed():
    frame = make_cohort((20, 0, 10, 1), (20, 0, 50, 0), (2, 1, 30, 1), (30, 1, 50, 0), (9, 2, 9, 1), (3, 3, 20, 1))
    curves = simulate_survival("kaplan_meier", frame, 100, levels=range(4), min_cohort=5)
    assert list(curves.result["curves"]) == ["0", "1"]
    assert [point["time"] for point in curves.result["curves"]["1"]["survival"]] == [0]
    assert [warning[:18] for warning in curves.warnings[:2]] == ["Left out: `2`, `3`", "`1` has too few pa"]
    assert curves.frames["median_survival"].events.isna().tolist() == [False, True]
    groups = simulate_survival("logrank", frame, 100, levels=range(4), min_cohort=5).result["groups"]
    assert [list(group.values()) for group in groups.values()] == [[40, None, None], [32, None, None]]
    only_small = make_cohort((3, 0, 1, 1), (3, 1, 2, 1))
    assert simulate_survival("logrank", only_small, min_cohort=5).result["groups"] == {}
    assert "<svg" in render(simulate_survival("kaplan_meier", only_small, min_cohort=5))
    with pytest.raises(AnalysisFailedError, match="at least 5"):
        simulate_survival("kaplan_meier", make_cohort((4, 0, 1, 1)), min_cohort=5)


@pytest.mark.parametrize("method", ["kaplan_meier", "logrank"])
def test_small_group_cannot_be_derived_from_total(method):
    frames = (
        make_cohort((20, 0, 10, 1), (30 - small_count, 1, 20, 1), (small_count, 2, 30, 1))
        for small_count in range(1, 5)
    )
    first, *others = (simulate_survival(method, frame, 100, levels=range(3), min_cohort=5) for frame in frames)
    assert all((outcome.result, outcome.warnings) == (first.result, first.warnings) for outcome in others)


def test_merging_does_not_bias_survival_or_median():
    rng, arms = np.random.default_rng(0), np.arange(50).repeat(80)
    event, censoring = np.ceil(rng.exponential(40, (2, len(arms))))
    frame = pd.DataFrame({"arm": arms, "time": np.minimum(event, censoring), "event": (event <= censoring) * 1})
    curves = simulate_survival("kaplan_meier", frame, 400, levels=range(50), min_cohort=5, step=1).result["curves"]
    survival_errors, median_ratios = [], []
    for arm, rows in frame.groupby("arm"):
        reference, curve = sm.SurvfuncRight(rows.time, rows.event), curves[str(arm)]
        expected_survival = dict(zip(reference.surv_times, reference.surv_prob, strict=True))
        survival_errors += [
            point["estimate"] - expected_survival[point["time"]] for point in curve["survival"] if point["events"]
        ]
        if curve["median"]["estimate"]:
            median_ratios.append(curve["median"]["estimate"] / reference.quantile(0.5))
    assert abs(np.mean(survival_errors)) < 0.005 and np.nanmean(median_ratios) == pytest.approx(1, abs=0.06)


def test_pooled_censorings_do_not_take_a_curve_to_zero():
    frame = make_cohort((3, 0, 5, 0), (6, 0, 50, 1), (2, 0, 90, 0))
    assert simulate_survival("kaplan_meier", frame, 100, min_cohort=5).frames["survival"].survival.min() > 0


def test_median_is_not_interpolated_for_large_event_count():
    curves = simulate_survival("kaplan_meier", make_cohort((20, 0, 10, 1)), 100, min_cohort=5, by=None).result["curves"]
    assert curves["all"]["median"]["estimate"] == 10


@pytest.mark.parametrize("rows", [[(9, 0, 5, 1)], [(9, 0, 5, 0), (9, 1, 5, 0)], [(3, 0, 5, 1), (3, 1, 5, 1)]])
def test_degenerate_groups_give_p_value_of_one(rows):
    outcome = simulate_survival("logrank", make_cohort(*rows))
    assert (outcome.result["p_value"], outcome.result["df"]) == (1, 0)
    assert any("too few" in warning for warning in outcome.warnings)


def test_a_patient_counts_once_by_their_first_complete_row():
    rows = {"id": [1, 1, 1, 2, 3], "arm": 0, "time": [None, 0.3, 0.1, 0.7, 0.2], "event": ["1", "1", "0", "0", "?"]}
    outcome = simulate_survival("kaplan_meier", pd.DataFrame(rows), 1, patient="id", by=None, step=0.1)
    assert outcome.frames["survival"][["time", "survival"]].values.tolist() == [[0, 1], [0.3, 0.5], [0.7, 0.5]]
    assert [warning[:25] for warning in outcome.warnings[:2]] == [
        "1 patient(s) have several",
        "1 patient(s) have no row ",
    ]


def test_times_param_selects_table_rows():
    frame = make_cohort((1, 0, 10, 1), (1, 0, 40, 1), (2, 0, 90, 1))
    steps = simulate_survival("kaplan_meier", frame, times=[60, 12, 500], by=None).frames["survival"]
    assert steps[["time", "at_risk", "events", "survival"]][:2].values.tolist() == [[12, 3, 1, 0.75], [60, 2, 1, 0.5]]
    assert steps.survival.isna().tolist() == [False, False, True]


@pytest.mark.parametrize(("min_cohort", "survival_tolerance", "median_tolerance"), [(1, 0.005, 10), (5, 0.03, 30)])
def test_times_do_not_coarsen_the_estimate(min_cohort, survival_tolerance, median_tolerance):
    frame = clinical_datasets.load_lung()[0]
    frame = frame.assign(event=(frame.status == frame.status.max()) * 1, arm=(frame.sex == frame.sex.max()) * 1)
    outcome = simulate_survival("kaplan_meier", frame, min_cohort=min_cohort, times=[180, 365, 730])
    for arm, rows in frame.groupby("arm"):
        reference = sm.SurvfuncRight(rows.time, rows.event)
        expected = reference.surv_prob[reference.surv_times.searchsorted([180, 365, 730], side="right") - 1]
        np.testing.assert_allclose(
            outcome.frames["survival"].query(f"group == '{arm}'").survival, expected, atol=survival_tolerance
        )
        assert outcome.result["curves"][str(arm)]["median"]["estimate"] == pytest.approx(
            reference.quantile(0.5), abs=median_tolerance
        )
    assert ("pooled until there are 5" in outcome.exhibits[1].note) == (min_cohort == 5)


@given(st.lists(st.tuples(st.integers(0, 6), st.integers(0, 6)), min_size=2, max_size=12), st.lists(st.integers(0, 11)))
def test_merging_with_report_times_leaves_no_small_count(cells, report_indices):
    patients = np.array(cells, float).T
    patients[0, -1] += 5
    merged = merging.merge_cells(patients, merging.compute_merge_targets(patients, 5, report_indices))
    assert not ((merged > 0) & (merged < 5)).any()
    assert (merging.merge_cells(merged, merging.compute_merge_targets(merged, 5, report_indices)) == merged).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"variables": {"event": {"levels": [0, 1, 2]}}}, "must be two"),
        ({"variables": {"event": {"range": [0, 1]}}}, "needs its levels"),
        ({"variables": {"time": {"range": ["2000-01-01", "2010-01-01"]}}}, "non-negative numbers"),
        ({"variables": {"weight": {"range": [-1, 1]}}, "weights": "weight"}, "non-negative numbers"),
        ({"variables": {"time": {"range": [0, 9], "outside": "missing"}}}, "followed longest"),
        ({"step": 1e-300}, "coarser grid"),
        ({"times": [5000]}, "within the range"),
        ({"by": "event"}, "named twice"),
        ({"levels": range(51)}, "more than 50 levels"),
        ({"levels": [0]}, "has only one level"),
    ],
)
def test_invalid_analysis_is_rejected_with_hint(options, message):
    with pytest.raises(InvalidInputError, match=message):
        simulate_survival("logrank", make_cohort((5, 0, 1, 1)), **options)


@pytest.mark.parametrize(("method", "field"), [("kaplan_meier", "curves"), ("logrank", "groups")])
def test_dominant_weight_cannot_isolate_patient(method, field):
    frame = make_cohort(*((1, arm, time, 1) for arm in range(3) for time in range(10, 410, 10))).assign(weight=1e-3)
    frame.loc[22, "weight"] = 1000
    outcome = simulate_survival(method, frame, levels=range(3), min_cohort=5, weights="weight")
    assert list(outcome.result[field]) == ["2"]
    assert any("given its weights" in warning for warning in outcome.warnings)


def test_wide_range_warns_about_coarse_grid():
    frame = make_cohort((20, 0, 30, 1), (20, 1, 90, 1))
    for method, end, is_coarse in (("kaplan_meier", 1e5, True), ("logrank", 2e6, True), ("logrank", 1e5, False)):
        assert any("first step" in warning for warning in simulate_survival(method, frame, end).warnings) == is_coarse


@pytest.mark.parametrize("change", [{"time": -30}, {"weight": 5000}], ids=str)
def test_a_time_below_its_range_or_a_clipped_weight_is_reported(change):
    valid_frame = make_cohort((20, 0, 30, 1), (20, 0, 500, 0)).assign(weight=1)
    assert not any(
        "its range" in warning
        for warning in simulate_survival("kaplan_meier", valid_frame, 100, weights="weight").warnings
    )
    outcome = simulate_survival(
        "kaplan_meier", pd.concat([valid_frame, valid_frame[:7].assign(**change)]), 100, weights="weight"
    )
    assert outcome.warnings[0].startswith("7 patient(s)")


@pytest.mark.filterwarnings("ignore:Starting with pandas")
def test_default_logrank_grid_resolves_clustered_event_times():
    lifelines, rng = requirements.require_module("lifelines"), np.random.default_rng(0)
    frame = pd.DataFrame({"time": rng.integers(3400, 3650, 300), "event": rng.integers(2, size=300)})
    frame["arm"] = frame.index % 2
    expected = lifelines.statistics.multivariate_logrank_test(frame.time, frame.arm, frame.event)
    assert simulate_survival("logrank", frame, end=3650).result["statistic"] == pytest.approx(
        expected.test_statistic, 1e-6
    )


@pytest.mark.parametrize("method", ["kaplan_meier", "logrank"])
def test_times_in_wrong_unit_warn(method):
    frame = pd.DataFrame({"time": range(400, 500), "event": 1, "arm": [0, 1] * 50})
    assert any(
        "range of `time`, in the same unit" in warning for warning in simulate_survival(method, frame, end=10).warnings
    )
