"""The `table1` method: baseline characteristics by group, missing values, and the balance between groups."""

from itertools import zip_longest
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, Field

from wardstar.engine.federation import Federation
from wardstar.errors import InvalidInputError
from wardstar.exhibits import Chart
from wardstar.method import Declaration, Method, Variables
from wardstar.spec.analysis import Analysis, Column
from wardstar.spec.variables import coerce_to_list
from wardstar.typing import Floats
from wardstar_methods.shared.counts import LevelCounts, validate_result_size, warn_if_missing
from wardstar_methods.shared.grouped_query import GroupedQuery, Measure, QueryPlan, QueryResult
from wardstar_methods.shared.groups import (
    INTERVAL_COLUMNS,
    GroupByParams,
    GroupedResults,
    build_methods_paragraph,
    build_series,
    get_levels,
    get_range,
    to_cells,
)
from wardstar_methods.shared.intervals import estimate_count
from wardstar_methods.shared.moments import MEAN_AND_SD_SHARES, PowerSums
from wardstar_methods.shared.suppression import find_suppressed_cells, warn_about_suppression
from wardstar_methods.shared.weighted import WeightedCounts, WeightedMean, Weights
from wardstar_methods.statistics.characteristics import (
    ColumnSummary,
    GroupSummary,
    summarize_categorical_column,
    summarize_numeric_column,
)
from wardstar_methods.statistics.table1_presentation import build_intervals_table, show_table1

MAX_COLUMNS = 200


class Table1Params(GroupByParams):
    """Params of `table1`."""

    columns: Annotated[tuple[Column, ...], BeforeValidator(coerce_to_list)] = Field(
        min_length=1, max_length=MAX_COLUMNS, description="List columns that have a `range` or `levels`."
    )
    weights: Column | None = Field(None, description="A column of weights, whose `range` starts at 0 or above.")


def build_plan(variables: Variables, params: Table1Params) -> QueryPlan:
    """Return a plan with each column's unweighted measure, followed by the weighted ones if there are weights."""
    unweighted = [
        LevelCounts(column, len(levels))
        if (levels := get_levels(variables, column))
        else PowerSums(column, get_range(variables, column), MEAN_AND_SD_SHARES)
        for column in params.columns
    ]
    measures: list[Measure] = [*unweighted]
    monitored_columns = [(measure.column,) for measure in unweighted if isinstance(measure, PowerSums)]
    if not params.weights:
        return QueryPlan(measures, (params.by,), monitored_columns=monitored_columns)
    weights = Weights(params.weights, get_range(variables, params.weights)[1])
    for measure in unweighted:
        measures.append(
            WeightedMean(measure.column, measure.range, weights)
            if isinstance(measure, PowerSums)
            else WeightedCounts(measure, weights)
        )
    return QueryPlan(measures, (params.by,), (params.weights,), [*monitored_columns, (params.weights,)])


def declare_columns(params: Table1Params, analysis: Analysis) -> dict[str, Declaration]:
    """Return the required column declarations. Raise InvalidInputError for negative weights or too large a result."""
    weights = analysis.variables.get(params.weights or "")
    if weights and weights.range and weights.range[0] < 0:
        raise InvalidInputError.for_field(
            f"variables.{params.weights}.range", "a weight cannot be negative; start it at 0"
        )
    validate_result_size(
        analysis, params.by, sum(len(get_levels(analysis.variables, column)) + 1 for column in params.columns)
    )
    return params.declare_columns(
        analysis, *((name, "range or levels") for name in params.columns), (params.weights, "range")
    )


query = GroupedQuery(Table1Params, build_plan)


def run_table1(federation: Federation, params: Table1Params) -> Any:
    """Return each group's characteristics and standardised differences from the first group, and show the tables."""
    query_result, column_count = query.run(federation, params), len(params.columns)
    unweighted, weighted = query_result.plan.measures[:column_count], query_result.plan.measures[column_count:]
    counts = [query_result.sums[measure][:, : measure.tables[0][0]] for measure in unweighted]
    noise_variances = [query_result.noise_variances[measure][0] for measure in unweighted]
    patient_counts, count_noise_variance = _estimate_group_sizes(counts, noise_variances)
    federation.require_cohort(patient_counts.sum())
    query_result.warn_about_data_quality(patient_counts.sum(), may_suppress_cells=True)
    for column, column_counts, variance in zip(params.columns, counts, noise_variances, strict=True):
        warn_if_missing(federation, column, column_counts, variance)

    min_count = federation.min_cohort if federation.exact else 0
    suppressed = [find_suppressed_cells(column_counts, min_count) for column_counts in counts]
    visible = ~find_suppressed_cells(patient_counts, min_count)
    if any(mask.any() for mask in suppressed):
        warn_about_suppression(federation)
    by_column = [
        _summarize_column(query_result, *arguments) for arguments in zip_longest(unweighted, weighted, suppressed)
    ]
    by_group = list(zip(*by_column, strict=True))
    characteristics = [
        {
            name: characteristic
            for _, column_characteristics in group
            for name, characteristic in column_characteristics.items()
        }
        for group in by_group
    ]

    def build_result(group: int) -> GroupSummary:
        return GroupSummary(
            patients=estimate_count(patient_counts[group], count_noise_variance),
            columns={column: summary for column, (summary, _) in zip(params.columns, by_group[group], strict=True)},
            differences={
                name: characteristic.compute_difference(characteristics[0][name])
                for name, characteristic in characteristics[group].items()
                if group and visible[0]
            },
        )

    results = [build_result(group) if is_visible else None for group, is_visible in enumerate(visible)]
    groups = GroupedResults.from_values(federation, params.by, results)
    _show_outputs(federation, params, groups)
    return groups.result


def _estimate_group_sizes(counts: list[Floats], noise_variances: list[float]) -> tuple[Floats, float]:
    """Return the group sizes and their noise variance.

    Every column counts all patients with independent noise, so the columns' totals are averaged by precision.
    """
    totals = [column_counts.sum(axis=1) for column_counts in counts]
    if not any(noise_variances):
        return totals[0], 0
    precisions = [
        1 / (column_counts.shape[1] * variance) for column_counts, variance in zip(counts, noise_variances, strict=True)
    ]
    return np.average(totals, axis=0, weights=precisions), 1 / sum(precisions)


def _summarize_column(
    query_result: QueryResult, unweighted: Any, weighted: Any, suppressed: Any
) -> list[ColumnSummary]:
    return list(
        (summarize_numeric_column if isinstance(unweighted, PowerSums) else summarize_categorical_column)(
            query_result, unweighted, weighted, suppressed
        )
    )


def _show_outputs(federation: Federation, params: Table1Params, groups: GroupedResults[GroupSummary]) -> None:
    show_table1(federation, groups, bool(params.weights))
    stages = ["before", "after"] if params.weights else ["before"]
    first_level = next(iter(groups.by_level))
    if any(group.differences for _, group in groups.list_visible()):
        stage_headers = [f"{stage}{part}" for stage in stages for part in ("", "_low", "_high")]
        federation.show(
            groups.build_table(
                "balance",
                f"Standardised differences from group {first_level}",
                ["characteristic", *(stage_headers if params.weights else ["difference", *INTERVAL_COLUMNS])],
                lambda group: [
                    [name, *(cell for stage in stages for cell in to_cells(getattr(difference, stage)))]
                    for name, difference in group.differences.items()
                ],
            )
        )
    # For a binary column, the first level's difference mirrors the second's, so only the second is plotted.
    redundant_names = {
        f"{name}[{levels[0]}]" for name in params.columns if len(levels := get_levels(federation.variables, name)) == 2
    }
    for level, group in groups.list_visible():
        if plotted := {
            name: difference for name, difference in group.differences.items() if name not in redundant_names
        }:
            points = [
                build_series(
                    plotted,
                    [getattr(difference, stage) for difference in plotted.values()],
                    f"{stage} weighting" * bool(params.weights),
                )
                for stage in stages
            ]
            title = f"Balance of {params.by} {level} against {first_level}"
            federation.show(
                Chart(kind="forest", title=title, y_label="Standardised difference", series=points, reference=0)
            )
    if not federation.exact:
        federation.show(build_intervals_table(federation.variables, groups))
    weighting_note = f" Weighted figures use {params.weights}, with sandwich errors that take the weights as fixed."
    federation.show(
        build_methods_paragraph(
            federation,
            "Numbers were summarised by their mean and standard deviation, and categories by counts and percentages "
            "of the whole group. A standardised difference is the difference from the first group, divided by the "
            f"root of the mean of the two unweighted variances.{weighting_note * bool(params.weights)}",
            "Intervals (95%) allow for sampling.",
            "Intervals (95%) allow for sampling and for the noise.",
        )
    )


method = Method(
    summary="A paper's Table 1, with missing values, standardised differences and, given weights, a balance check.",
    leaves="a masked share of each group's counts and sums of powers for every column, and data-quality counts",
    params=Table1Params,
    run=run_table1,
    steps=query.steps,
    max_rounds=1,
    columns=declare_columns,
)
