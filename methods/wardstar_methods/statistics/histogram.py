"""The `histogram` method: patient counts by bin of a numeric column, or by level of a categorical one."""

from itertools import pairwise
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, BeforeValidator, Field

from wardstar.document import override_error_message
from wardstar.engine.federation import Federation
from wardstar.errors import InvalidInputError
from wardstar.exhibits import Cell, Chart
from wardstar.method import Declaration, Method, Variables
from wardstar.spec.analysis import Analysis, Column
from wardstar.spec.variables import Variable, parse_iso_date, to_number
from wardstar_methods.shared.counts import (
    MISSING_LABEL,
    BinCounts,
    Frequency,
    LevelCounts,
    estimate_frequencies,
    validate_result_size,
    warn_if_below_noise,
    warn_if_missing,
)
from wardstar_methods.shared.dates import format_date_cells
from wardstar_methods.shared.grouped_query import GroupedQuery, QueryPlan
from wardstar_methods.shared.groups import (
    INTERVAL_COLUMNS,
    MAX_LEVELS,
    GroupByParams,
    GroupedResults,
    build_methods_paragraph,
    build_series,
    get_levels,
    get_range,
)
from wardstar_methods.shared.suppression import suppress_small_cells

DEFAULT_BIN_COUNT = 10

Edge = Annotated[float, BeforeValidator(lambda value: to_number(day) if (day := parse_iso_date(value)) else value)]
Binning = Annotated[
    Annotated[int, Field(ge=1, le=MAX_LEVELS)]
    | Annotated[tuple[Edge, ...], Field(min_length=2, max_length=MAX_LEVELS + 1)],
    override_error_message(f"must be a number of bins from 1 to {MAX_LEVELS}, or their edges, as [0, 40, 65, 100]"),
]


class HistogramParams(GroupByParams):
    """Params of `histogram`."""

    column: Column = Field(description="Name a column that has a `range` or `levels` under `variables`.")
    bins: Binning | None = Field(None, description="For a number: how many equal bins (default 10), or their edges.")


class Histogram(BaseModel):
    """One group's frequencies by bin or level. `edges` is None for a categorical column."""

    edges: list[float] | None
    bins: dict[str, Frequency]
    missing: Frequency


def compute_bin_edges(variables: Variables, params: HistogramParams) -> list[float] | None:
    """Return the bin edges of `params.column`, or None if it is categorical. Default edges of dates are whole days."""
    if get_levels(variables, params.column):
        return None
    if isinstance(params.bins, tuple):
        return list(params.bins)
    low, high = get_range(variables, params.column)
    bin_count = params.bins or DEFAULT_BIN_COUNT
    if variables[params.column].dated:
        return list(map(float, np.unique(np.linspace(low, high, bin_count + 1).round())))
    # Round to 15 significant digits, so that a value of 0.3 is not below an edge of 0.30000000000000004.
    return [float(f"{low + (high - low) * index / bin_count:.15g}") for index in range(bin_count + 1)]


def build_plan(variables: Variables, params: HistogramParams) -> QueryPlan:
    """Return a plan that counts the patients of each group by level or by bin."""
    column, edges = params.column, compute_bin_edges(variables, params)
    if edges is None:
        return QueryPlan([LevelCounts(column, len(get_levels(variables, column)))], (params.by,))
    return QueryPlan([BinCounts.from_edges(column, edges)], (params.by,), monitored_columns=[(column,)])


def declare_columns(params: HistogramParams, analysis: Analysis) -> dict[str, Declaration]:
    """Return the required column declarations. Raise InvalidInputError for invalid `bins` or too large a result."""
    variable = analysis.variables.get(params.column)
    if variable and variable.levels and params.bins:
        raise InvalidInputError.for_field(
            "params.bins", f"`{params.column}` has levels, which are its bins; remove this field"
        )
    if variable and variable.range and (edges := compute_bin_edges(analysis.variables, params)):
        low, high = variable.range
        is_increasing = (np.diff(np.round(edges) if variable.dated else edges) > 0).all()
        if not is_increasing or (isinstance(params.bins, tuple) and (edges[0] > low or edges[-1] < high)):
            span = f"from {variable.format_value(low)} to {variable.format_value(high)}"
            raise InvalidInputError.for_field("params.bins", f"give increasing edges that span the range, {span}")
    bins = params.bins or len(get_levels(analysis.variables, params.column))
    validate_result_size(analysis, params.by, len(bins) if isinstance(bins, tuple) else bins)
    return params.declare_columns(analysis, (params.column, "range or levels"))


query = GroupedQuery(HistogramParams, build_plan)


def _format_bin_labels(variable: Variable, edges: list[float]) -> list[str]:
    edge_labels = format_date_cells(variable, edges) if variable.dated else [f"{edge:.15g}" for edge in edges]
    return list(variable.levels or (f"{low} to {high}" for low, high in pairwise(edge_labels)))


def run_histogram(federation: Federation, params: HistogramParams) -> Any:
    """Return each group's histogram, and show it."""
    query_result, column = query.run(federation, params), params.column
    (measure,) = query_result.plan.measures
    counts, noise_variance = query_result.sums[measure], query_result.noise_variances[measure][0]
    federation.require_cohort(counts.sum())
    query_result.warn_about_data_quality(counts.sum(), may_suppress_cells=True)
    warn_if_missing(federation, column, counts, noise_variance)
    warn_if_below_noise(federation, counts, noise_variance)
    edges = compute_bin_edges(federation.variables, params)
    labels = _format_bin_labels(federation.variables[column], edges or [])
    group_frequencies = [
        estimate_frequencies(row, noise_variance, suppressed)
        for row, suppressed in zip(counts, suppress_small_cells(federation, counts), strict=True)
    ]
    groups = GroupedResults.from_values(
        federation,
        params.by,
        (
            Histogram(edges=edges, bins=dict(zip(labels, bins, strict=True)), missing=missing)
            for *bins, missing in group_frequencies
        ),
    )

    def build_rows(result: Histogram) -> list[list[Cell]]:
        return [
            [label, *frequency.table_cells]
            for label, frequency in (*result.bins.items(), (MISSING_LABEL, result.missing))
        ]

    title = f"Distribution of {column}"
    bars = [
        build_series(labels, [frequency.proportion for frequency in result.bins.values()], level)
        for level, result in groups.list_visible()
    ]
    federation.show(
        groups.build_table("histogram", title, [column, "patients", "proportion", *INTERVAL_COLUMNS], build_rows),
        Chart(
            kind="bar", title=groups.format_title(title), x_label=column, y_label="Proportion of patients", series=bars
        ),
        build_methods_paragraph(
            federation,
            f"Patients were counted by {column}. Proportions are of all patients, those with no value included.",
            "Intervals (95%) are Wilson's.",
            "Intervals (95%) are Wilson's, widened for the noise in the counts.",
        ),
    )
    return groups.result


method = Method(
    summary="How many patients fall in each bin of a number, or have each level of a category.",
    leaves="a masked share of each group's patients in each bin, and data-quality counts",
    params=HistogramParams,
    run=run_histogram,
    steps=query.steps,
    max_rounds=1,
    columns=declare_columns,
)
