"""The `mean` method: the mean of a column over patients."""

from collections.abc import Sequence
from typing import Any

from wardstar.engine.federation import Federation
from wardstar.exhibits import Chart
from wardstar.method import Estimate, Method
from wardstar_methods.shared.dates import append_date_unit, convert_to_years, format_date_cells
from wardstar_methods.shared.grouped_query import GroupedQuery
from wardstar_methods.shared.groups import (
    INTERVAL_COLUMNS,
    GroupByParams,
    GroupedResults,
    NumericColumn,
    build_methods_paragraph,
    build_series,
    get_range,
    to_cells,
)
from wardstar_methods.shared.intervals import make_uninformative_estimate
from wardstar_methods.shared.moments import MEAN_SHARES, Moments, build_moments_plan, read_group_moments


class MeanParams(GroupByParams):
    """Params of `mean`."""

    column: NumericColumn


class Mean(Estimate):
    """The estimate of a mean, with its sample size."""

    patients: int
    """The number of patients with a value. It is noisy unless the analysis is exact."""


query = GroupedQuery(
    MeanParams, lambda variables, params: build_moments_plan(variables, params.column, MEAN_SHARES, params.by)
)


def estimate_means(federation: Federation, column: str, moments: Sequence[Moments | None]) -> list[Mean | None]:
    """Return the mean for each entry of `moments` that is not None.

    Warn if a group has too few patients. Its interval is then the column's declared range.
    """
    if any(group and (group.patient_count < 2 or not group.estimate_mean()) for group in moments):
        federation.warn("There are too few patients to say more than that the mean lies within its range.")
    uninformative = make_uninformative_estimate(*get_range(federation.variables, column))
    return [
        Mean(**dict(group.estimate_mean() or uninformative), patients=max(round(group.patient_count), 0))
        if group
        else None
        for group in moments
    ]


def run_mean(federation: Federation, params: MeanParams) -> Any:
    """Return the mean of `params.column` in each group, and show its outputs."""
    column, variable = params.column, federation.variables[params.column]
    moments = read_group_moments(query.run(federation, params))
    groups = GroupedResults.from_values(federation, params.by, estimate_means(federation, column, moments))
    title = f"Mean {column}"
    federation.show(
        groups.build_table(
            "mean",
            title,
            ["patients", "mean", *INTERVAL_COLUMNS, "std_error"],
            lambda mean: [[mean.patients, *format_date_cells(variable, to_cells(mean)), mean.std_error]],
        )
    )
    if params.by:
        means = convert_to_years(variable, build_series(groups.by_level, list(groups.by_level.values())))
        label = append_date_unit(variable, column, "year")
        federation.show(Chart(kind="forest", title=groups.format_title(title), y_label=label, series=[means]))
    federation.show(
        build_methods_paragraph(
            federation,
            f"The mean of {column} was taken over the patients with a value, clipped to its declared range.",
            "Intervals (95%) use Student's t distribution.",
            "Intervals (95%) follow Fieller, and allow for sampling and for the noise in the total and the count.",
        )
    )
    return groups.result


method = Method(
    summary="The mean of a column over patients.",
    leaves="a masked share of each group's patients, sums of the column's powers, and data-quality counts",
    params=MeanParams,
    run=run_mean,
    steps=query.steps,
    max_rounds=1,
    columns=lambda params, analysis: params.declare_columns(analysis, (params.column, "range")),
)
