"""The `variance` method: the variance and standard deviation of a column over patients."""

from typing import Any

from wardstar.engine.federation import Federation
from wardstar.exhibits import Chart
from wardstar.method import Estimate, Method
from wardstar_methods.shared.dates import append_date_unit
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
from wardstar_methods.shared.intervals import compute_square_root, make_uninformative_estimate
from wardstar_methods.shared.moments import (
    VARIANCE_SHARES,
    Moments,
    build_moments_plan,
    compute_midpoint_and_radius,
    read_group_moments,
)


class VarianceParams(GroupByParams):
    """Params of `variance`."""

    column: NumericColumn


class Variance(Estimate):
    """The estimate of a variance, with the standard deviation and the sample size."""

    sd: Estimate
    patients: int


query = GroupedQuery(
    VarianceParams, lambda variables, params: build_moments_plan(variables, params.column, VARIANCE_SHARES, params.by)
)


def run_variance(federation: Federation, params: VarianceParams) -> Any:
    """Return the sample variance of `params.column` in each group, and show its outputs."""
    column = params.column
    moments = read_group_moments(query.run(federation, params))
    if any(group and not group.estimate_variance() for group in moments):
        federation.warn("There are too few patients to say more about the variance than its range allows.")
    uninformative = make_uninformative_estimate(
        0, compute_midpoint_and_radius(get_range(federation.variables, column))[1] ** 2
    )

    def build_result(group: Moments) -> Variance:
        variance = group.estimate_variance() or uninformative
        sd = (
            make_uninformative_estimate(*compute_square_root(variance).interval)
            if variance is uninformative
            else compute_square_root(variance)
        )
        return Variance(**dict(variance), sd=sd, patients=max(round(group.patient_count), 0))

    groups = GroupedResults.from_values(
        federation, params.by, (build_result(group) if group else None for group in moments)
    )
    federation.show(
        groups.build_table(
            "variance",
            append_date_unit(federation.variables[column], f"Variance of {column}"),
            ["patients", "variance", *INTERVAL_COLUMNS, "sd", "sd_low", "sd_high"],
            lambda variance: [[variance.patients, *to_cells(variance), *to_cells(variance.sd)]],
        )
    )
    if params.by:
        sd_series = build_series(
            groups.by_level, [variance.sd if variance else None for variance in groups.by_level.values()]
        )
        title = groups.format_title(f"Standard deviation of {column}")
        federation.show(
            Chart(
                kind="forest",
                title=title,
                y_label=append_date_unit(federation.variables[column], column),
                series=[sd_series],
            )
        )
    federation.show(
        build_methods_paragraph(
            federation,
            f"The sample variance of {column} was taken over the patients with a value, clipped to its declared range.",
            "Intervals (95%) are symmetric in the logarithm and use the fourth moment, so they assume no normality.",
            "Intervals (95%) allow for the noise, and use the fourth moment, so they assume no normality.",
        )
    )
    return groups.result


method = Method(
    summary="The variance and standard deviation of a column over patients.",
    leaves="a masked share of each group's patients, sums of the column's powers, and data-quality counts",
    params=VarianceParams,
    run=run_variance,
    steps=query.steps,
    max_rounds=1,
    columns=lambda params, analysis: params.declare_columns(analysis, (params.column, "range")),
)
