"""The `kaplan_meier` method: survival curves on a public time grid."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator

import numpy as np
from pydantic import BaseModel

from wardstar.engine.federation import Federation
from wardstar.exhibits import Cell, Chart, Counts, Paragraph, Series, Table
from wardstar.method import Method
from wardstar.typing import Floats
from wardstar_methods.shared.groups import get_levels
from wardstar_methods.shared.intervals import is_above_noise
from wardstar_methods.survival import merging
from wardstar_methods.survival.curves import Curve, estimate_exact_curve, estimate_private_curve
from wardstar_methods.survival.histogram import (
    SurvivalHistogram,
    describe_grid,
    query_exact_histogram,
    query_private_histogram,
    select_reportable_groups,
)
from wardstar_methods.survival.params import SurvivalParams, declare_columns, round_up_step_size
from wardstar_methods.survival.steps import DISCLOSURE_DESCRIPTION, EVENT, STEPS

_MAX_TICKS = 9
_EVENTS_NOTE = "Events are those on the curve, and leave out any after its end."


class KaplanMeier(BaseModel):
    """The result of `kaplan_meier`: the curves by group name."""

    curves: dict[str, Curve]


def run_kaplan_meier(federation: Federation, params: SurvivalParams) -> KaplanMeier:
    """Return each group's survival curve, and show the chart and tables."""
    grid, curves = (_estimate_exact_curves if federation.exact else _estimate_private_curves)(federation, params)
    for name, curve in curves.items():
        if curve.events is None:
            federation.warn(f"`{name}` has too few patients or events for a curve.")
    _show_outputs(federation, params, grid, curves)
    return KaplanMeier(curves=curves)


def _estimate_exact_curves(federation: Federation, params: SurvivalParams) -> tuple[Floats, dict[str, Curve]]:
    histogram, patient_counts = query_exact_histogram(federation, params)
    curves, report_indices = {}, histogram.grid.searchsorted(params.times or []).tolist()
    for name, index in select_reportable_groups(federation, params, histogram).items():
        group = histogram[index]
        targets = merging.compute_merge_targets(patient_counts[index], federation.min_cohort, report_indices)
        merged = SurvivalHistogram(
            group.grid,
            merging.merge_cells(group.weights, targets),
            merging.merge_cells(group.squared_weights, targets),
            group.noise_variances,
        )
        curves[name] = estimate_exact_curve(merged, federation.min_cohort)
    return histogram.grid, curves


def _estimate_private_curves(federation: Federation, params: SurvivalParams) -> tuple[Floats, dict[str, Curve]]:
    histogram, groups = query_private_histogram(federation, params), params.get_group_names(federation.variables)
    curves = {name: estimate_private_curve(histogram[index]) for index, name in enumerate(groups)}
    for index, (name, curve) in enumerate(curves.items()):
        event_cells = index, EVENT, slice(len(curve.survival))
        if curve.events is not None and not is_above_noise(
            histogram.weights[event_cells].sum(), histogram.noise_variances[event_cells].sum()
        ):
            federation.warn(f"The events of `{name}` are too few to tell from the noise; read its band, not its curve.")
    return histogram.grid, curves


def _show_outputs(federation: Federation, params: SurvivalParams, grid: Floats, curves: dict[str, Curve]) -> None:
    caveats = _describe_caveats(federation, params)
    median_rows: list[list[Cell]] = [
        [name, curve.patients, curve.events, curve.median.estimate, *curve.median.interval]
        for name, curve in curves.items()
    ]
    survival_rows: list[list[Cell]] = [
        [name, *row] for name, curve in curves.items() for row in _build_rows(curve, params.times)
    ]
    times_note = "Events and censorings are those since the row before. A blank lies past the end of the curve. "
    federation.show(
        _build_chart(federation, params, grid, curves),
        Table(
            name="median_survival",
            title="Median survival, with 95% intervals",
            columns=["group", "patients", "events", "median", "low", "high"],
            rows=median_rows,
            note=f"A missing median or limit lies past the end of the curve. {_EVENTS_NOTE} {caveats}".strip(),
        ),
        Table(
            name="survival",
            title=f"Survival at {'the times asked for' if params.times else 'each step'}, with 95% intervals",
            columns=["group", "time", "at_risk", "events", "censored", "survival", "low", "high"],
            rows=survival_rows,
            note=(times_note * bool(params.times) + caveats).strip(),
        ),
        Paragraph(
            text=" ".join(filter(None, [_describe_estimator(federation, params), describe_grid(params, grid), caveats]))
        ),
    )


def _build_rows(curve: Curve, report_times: list[float] | None) -> Iterator[list[Cell]]:
    points, start = curve.survival, 0
    times = [point.time for point in points]
    for time in sorted(set(report_times or times)):
        end = bisect_right(times, time)
        if time > times[-1]:
            yield [time, *[None] * 6]
            continue
        events, censored = np.reshape([(point.events, point.censored) for point in points[start:end]], (-1, 2)).sum(0)
        last_point, start = points[end - 1], end
        yield [
            time,
            points[bisect_left(times, time)].at_risk,
            events,
            censored,
            last_point.estimate,
            *last_point.interval,
        ]


def _build_chart(federation: Federation, params: SurvivalParams, grid: Floats, curves: dict[str, Curve]) -> Chart:
    observed_times = grid[grid <= max((curve.survival[-1].time for curve in curves.values()), default=grid[0])]
    ticks = observed_times[:: max(1, int(round_up_step_size(len(observed_times) / _MAX_TICKS)))].tolist()
    series = [
        Series(
            label=name,
            x=[point.time for point in curve.survival],
            y=[point.estimate for point in curve.survival],
            low=[point.interval[0] for point in curve.survival],
            high=[point.interval[1] for point in curve.survival],
        )
        for name, curve in curves.items()
    ]
    title = "At risk" + (", weighted" if params.weights else "") + ("" if federation.exact else ", with noise")
    return Chart(
        # A private curve has few, long steps, and a step chart would overstate survival between them.
        kind="step" if federation.exact else "line",
        title=f"Survival by {params.by}" if params.by else "Survival",
        x_label=params.time,
        y_label="Survival, with pointwise 95% band",
        series=series,
        limits=(0, 1),
        counts=Counts(
            title=title,
            x=ticks,
            rows=[[_get_at_risk_count(curve, tick) for tick in ticks] for curve in curves.values()],
        ),
    )


def _get_at_risk_count(curve: Curve, time: float) -> int | None:
    """Return the number of patients still followed and event-free at `time`, or None after the end of `curve`."""
    times = [point.time for point in curve.survival]
    if (index := int(np.searchsorted(times, time))) == len(times):
        return None
    point = curve.survival[index]
    return max(round(point.at_risk - point.events * (index > 0 and point.time == time)), 0)


def _describe_estimator(federation: Federation, params: SurvivalParams) -> str:
    grouping_text = f" within each level of `{params.by}`" if params.by else ""
    variance = "a robust (infinitesimal jackknife) variance" if params.weights else "Greenwood's variance"
    band = f"{variance} on the log-log scale" if federation.exact else f"{variance} plus that of the privacy noise"
    event = get_levels(federation.variables, params.event)[EVENT]
    return (
        f"Survival until `{params.event} = {event}` was estimated by the Kaplan-Meier method{grouping_text}. "
        f"Pointwise 95% bands use {band}, and the median's interval is where the band crosses one half."
    )


def _describe_caveats(federation: Federation, params: SurvivalParams) -> str:
    sentences = ["Counts are sums of weights."] if params.weights else []
    if not federation.exact:
        sentences.append(
            "Counts include noise, and events are those that the fitted curve implies. "
            "A curve ends where the number at risk is lost in the noise."
        )
    elif (min_count := federation.min_cohort) > 1:
        sentences.append(
            f"Events and censorings are each pooled until there are {min_count}, so the curve is too high "
            "between its steps, and the median is interpolated. "
            "Where too few remain, the curve ends, and all who are left count as censored."
        )
    return " ".join(sentences)


method = Method(
    summary="Survival curves with bands, numbers at risk and medians.",
    leaves=DISCLOSURE_DESCRIPTION,
    params=SurvivalParams,
    run=run_kaplan_meier,
    steps=STEPS,
    columns=declare_columns,
    max_rounds=2,
)
