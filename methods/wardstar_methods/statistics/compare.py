"""The `compare` method: the difference between two groups of patients in a mean or a proportion."""

import math
from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel, Field
lazy from scipy.special import stdtr, stdtrit

from wardstar.engine.federation import Federation
from wardstar.errors import InvalidInputError
from wardstar.exhibits import Cell, Chart
from wardstar.method import Declaration, Estimate, Method, Variables
from wardstar.spec.analysis import Analysis, Column
from wardstar_methods.shared.counts import LevelCounts
from wardstar_methods.shared.dates import append_date_unit, format_date_cells
from wardstar_methods.shared.grouped_query import GroupedQuery, QueryPlan, QueryResult
from wardstar_methods.shared.groups import (
    INTERVAL_COLUMNS,
    GroupByParams,
    GroupedResults,
    build_methods_paragraph,
    build_series,
    get_levels,
    to_cells,
)
from wardstar_methods.shared.intervals import combine_estimates, compute_p_value, estimate_proportion
from wardstar_methods.shared.moments import MEAN_SHARES, build_moments_plan, read_group_moments
from wardstar_methods.shared.suppression import suppress_small_cells
from wardstar_methods.statistics.mean import Mean, estimate_means


class CompareParams(GroupByParams):
    """Params of `compare`."""

    column: Column = Field(
        description="Name a column with a `range`, for means, or with two `levels`, for the second's share."
    )
    group: Column = Field(description="Name a column with two `levels`. The difference is the second less the first.")


class Comparison(BaseModel):
    """The estimates of the two groups, and the second minus the first."""

    estimates: dict[str, Mean | None]
    """The estimate by level. None marks a group that is suppressed or has no patients."""
    difference: Estimate | None
    p_value: float | None


def build_plan(variables: Variables, params: CompareParams) -> QueryPlan:
    """Return a plan for proportions if `params.column` has levels, and otherwise for means."""
    if get_levels(variables, params.column):
        return QueryPlan([LevelCounts(params.column, 2)], (params.by, params.group), (params.column,))
    return build_moments_plan(variables, params.column, MEAN_SHARES, params.by, params.group)


def declare_columns(params: CompareParams, analysis: Analysis) -> dict[str, Declaration]:
    """Return the required column declarations. Raise InvalidInputError if a categorical column is not binary."""
    for column in (params.column, params.group):
        if len(get_levels(analysis.variables, column)) not in (0, 2):
            raise InvalidInputError.for_field(
                f"variables.{column}.levels", "must be two; for more, use `crosstab` or `table1`"
            )
    return params.declare_columns(analysis, (params.column, "range or levels"), (params.group, "levels"))


query = GroupedQuery(CompareParams, build_plan)


def run_compare(federation: Federation, params: CompareParams) -> Any:
    """Return the comparison of the two levels of `params.group` within each level of `params.by`, and show it."""
    query_result, outcome_levels = query.run(federation, params), get_levels(federation.variables, params.column)
    arms = (
        _estimate_proportions(query_result)
        if outcome_levels
        else estimate_means(federation, params.column, read_group_moments(query_result))
    )
    exact_test = _run_pooled_z_test if outcome_levels else _run_welch_test

    def compare_arms(first: Mean | None, second: Mean | None) -> Comparison:
        difference = p = None
        if first and second and federation.exact:
            difference, p = exact_test(first, second)
        elif first and second:
            p = compute_p_value(difference := combine_estimates(first, second, -1))
        estimates = dict(zip(get_levels(federation.variables, params.group), (first, second), strict=True))
        return Comparison(estimates=estimates, difference=difference, p_value=p)

    groups = GroupedResults.from_values(federation, params.by, map(compare_arms, arms[::2], arms[1::2], strict=True))
    _show_outputs(federation, params, outcome_levels, groups)
    return groups.result


def _estimate_proportions(query_result: QueryResult) -> list[Mean | None]:
    federation, (measure,) = query_result.federation, query_result.plan.measures
    counts, noise_variance = query_result.sums[measure][..., :2], query_result.noise_variances[measure][0]
    federation.require_cohort(counts.sum())
    query_result.warn_about_data_quality(counts.sum())
    suppressed = suppress_small_cells(federation, counts).any(axis=-1)
    return [
        Mean(
            **dict(estimate_proportion(events, non_events, noise_variance, noise_variance)),
            patients=max(round(events + non_events), 0),
        )
        if not is_suppressed and (events or non_events or noise_variance)
        else None
        for (non_events, events), is_suppressed in zip(counts.reshape(-1, 2), suppressed.flat, strict=True)
    ]


def _run_welch_test(first: Mean, second: Mean) -> tuple[Estimate, float | None]:
    difference = combine_estimates(first, second, -1)
    value, std_error = difference.estimate, difference.std_error
    if min(first.patients, second.patients) < 2 or not std_error:
        return difference, None
    df = 1 / sum((arm.std_error / std_error) ** 4 / (arm.patients - 1) for arm in (first, second))
    margin = float(stdtrit(df, 0.975)) * std_error
    welch = Estimate(estimate=value, std_error=std_error, interval=(value - margin, value + margin))
    return welch, 2 * float(stdtr(df, -abs(value) / std_error))


def _run_pooled_z_test(first: Mean, second: Mean) -> tuple[Estimate, float | None]:
    difference = combine_estimates(first, second, -1)
    pooled = (first.estimate * first.patients + second.estimate * second.patients) / (first.patients + second.patients)
    variance = pooled * (1 - pooled) * (1 / first.patients + 1 / second.patients)
    return difference, math.erfc(abs(difference.estimate) / math.sqrt(2 * variance)) if variance > 0 else None


def _show_outputs(
    federation: Federation, params: CompareParams, outcome_levels: Sequence[str], groups: GroupedResults[Comparison]
) -> None:
    def build_arm_rows(comparison: Comparison) -> list[list[Cell]]:
        return [
            [level, arm.patients if arm else None, *format_date_cells(variable, to_cells(arm))]
            for level, arm in comparison.estimates.items()
        ]

    variable = federation.variables[params.column]
    first, second = get_levels(federation.variables, params.group)
    quantity = f"proportion with {params.column} {outcome_levels[1]}" if outcome_levels else f"mean {params.column}"
    title = append_date_unit(variable, f"Difference in the {quantity}: {params.group} {second} less {first}")
    differences = build_series(
        (level or f"{second} less {first}" for level, _ in groups.list_visible()),
        [comparison.difference for _, comparison in groups.list_visible()],
    )
    federation.show(
        groups.build_table(
            "difference",
            title,
            ["difference", *INTERVAL_COLUMNS, "p_value"],
            lambda comparison: [[*to_cells(comparison.difference), comparison.p_value]],
        ),
        groups.build_table(
            "estimates", f"The {quantity}", [params.group, "patients", "estimate", *INTERVAL_COLUMNS], build_arm_rows
        ),
        Chart(kind="forest", title=groups.format_title(title), y_label="Difference", series=[differences], reference=0),
        build_methods_paragraph(
            federation,
            f"The {quantity} was compared between the two levels of {params.group}, among patients with both values.",
            "The interval (95%) is Newcombe's, and the p-value that of the pooled z test."
            if outcome_levels
            else "The interval (95%) and the p-value are Welch's.",
            "The interval (95%) and the p-value combine the groups' own limits, which allow for sampling and noise.",
        ),
    )


method = Method(
    summary="The difference between two groups in a mean or a proportion, with a p-value.",
    leaves="a masked share of each group's patients, their events or sums of powers, and data-quality counts",
    params=CompareParams,
    run=run_compare,
    steps=query.steps,
    max_rounds=1,
    columns=declare_columns,
)
