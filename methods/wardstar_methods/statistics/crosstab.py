"""The `crosstab` method: a contingency table of two categorical columns, with a test of independence."""

import math
from typing import Any

import numpy as np
from pydantic import BaseModel, Field
lazy from scipy.special import chdtrc

from wardstar.engine.federation import Federation
from wardstar.errors import InvalidInputError
from wardstar.exhibits import Cell, Chart
from wardstar.method import Declaration, Method, Variables
from wardstar.spec.analysis import Analysis, Column
from wardstar.typing import Floats
from wardstar_methods.shared.counts import (
    Frequency,
    LevelCounts,
    estimate_frequencies,
    validate_result_size,
    warn_if_below_noise,
)
from wardstar_methods.shared.grouped_query import GroupedQuery, QueryPlan
from wardstar_methods.shared.groups import (
    INTERVAL_COLUMNS,
    GroupByParams,
    GroupedResults,
    build_methods_paragraph,
    build_series,
    get_levels,
)
from wardstar_methods.shared.intervals import is_above_noise
from wardstar_methods.shared.suppression import suppress_small_cells

MAX_CELLS = 1000
"""The limit on the cells of one table. The test solves a linear system of that size."""


class CrosstabParams(GroupByParams):
    """Params of `crosstab`."""

    rows: Column = Field(description="Name a column that has `levels` under `variables`.")
    columns: Column = Field(
        description="Name a second column that has `levels`. Proportions add up to 1 along each row."
    )


class ChiSquare(BaseModel):
    """The result of a chi-square test."""

    statistic: float
    df: int
    p_value: float


class Crosstab(BaseModel):
    """One group's contingency table, by row level and column level."""

    cells: dict[str, dict[str, Frequency]]
    test: ChiSquare | None
    """None if the table has no degrees of freedom, or if the test would reveal a suppressed cell."""


def build_plan(variables: Variables, params: CrosstabParams) -> QueryPlan:
    """Return a plan that counts the levels of `params.columns` for each level of `params.by` and `params.rows`."""
    counts = LevelCounts(params.columns, len(get_levels(variables, params.columns)))
    return QueryPlan([counts], (params.by, params.rows), (params.columns,))


def declare_columns(params: CrosstabParams, analysis: Analysis) -> dict[str, Declaration]:
    """Return the required column declarations. Raise InvalidInputError if the result would have too many cells."""
    declarations = params.declare_columns(analysis, (params.rows, "levels"), (params.columns, "levels"))
    cell_count = math.prod(len(get_levels(analysis.variables, column)) for column in (params.rows, params.columns))
    if cell_count > MAX_CELLS:
        raise InvalidInputError.for_field(
            "params", f"the table would have more than {MAX_CELLS:,} cells; merge some levels"
        )
    validate_result_size(analysis, params.by, cell_count)
    return declarations


query = GroupedQuery(CrosstabParams, build_plan)


def compute_independence_test(table: Floats, noise_variance: float) -> ChiSquare | None:
    """Return the chi-square test of independence, or None if `table` has fewer than two rows or columns.

    The residuals are weighted by their covariance from sampling and noise. With no noise, this is Pearson's test.
    """
    if not noise_variance:
        table = table[table.any(axis=1)][:, table.any(axis=0)]
    if min(table.shape) < 2:
        return None
    df = (table.shape[0] - 1) * (table.shape[1] - 1)
    if not is_above_noise(table.sum(), noise_variance * table.size):
        return ChiSquare(statistic=0, df=df, p_value=1)

    def compute_contrast(totals: Floats) -> tuple[Floats, Floats]:
        """Return the matrix that removes a margin from the counts, and its sampling covariance.

        The last level is dropped because the others determine it.
        """
        proportions = np.maximum(totals, 0) / np.maximum(totals, 0).sum()
        contrast = np.eye(len(proportions)) - proportions[:, None]
        covariance = np.diag(proportions) - np.outer(proportions, proportions)
        return contrast[:-1], covariance[:-1, :-1]

    row_contrast, row_covariance = compute_contrast(table.sum(axis=1))
    column_contrast, column_covariance = compute_contrast(table.sum(axis=0))
    residuals = (row_contrast @ table @ column_contrast.T).ravel()
    sampling_covariance = np.kron(row_covariance, column_covariance)
    noise_covariance = np.kron(row_contrast @ row_contrast.T, column_contrast @ column_contrast.T)
    total_covariance = table.sum() * sampling_covariance + noise_variance * noise_covariance
    statistic = max(float(residuals @ np.linalg.solve(total_covariance, residuals)), 0)
    return ChiSquare(statistic=statistic, df=df, p_value=chdtrc(df, statistic))


def run_crosstab(federation: Federation, params: CrosstabParams) -> Any:
    """Return each group's contingency table and test, and show them."""
    query_result = query.run(federation, params)
    (measure,) = query_result.plan.measures
    tables, noise_variance = query_result.sums[measure][..., :-1], query_result.noise_variances[measure][0]
    federation.require_cohort(tables.sum())
    query_result.warn_about_data_quality(tables.sum())
    warn_if_below_noise(federation, tables, noise_variance)
    row_levels, column_levels = (get_levels(federation.variables, column) for column in (params.rows, params.columns))
    results = [
        Crosstab(
            cells={
                level: dict(zip(column_levels, estimate_frequencies(row, noise_variance, row_suppressed), strict=True))
                for level, row, row_suppressed in zip(row_levels, table, suppressed, strict=True)
            },
            test=None if suppressed.any() else compute_independence_test(table, noise_variance),
        )
        for table, suppressed in zip(tables, suppress_small_cells(federation, tables), strict=True)
    ]
    if federation.exact and any(
        result.test and _is_sparse(table) for result, table in zip(results, tables, strict=True)
    ):
        federation.warn("A cell is expected to hold fewer than 5 patients, so the p-value is rough; merge some levels.")
    groups = GroupedResults.from_values(federation, params.by, results)
    _show_outputs(federation, params, groups)
    return groups.result


def _is_sparse(table: Floats) -> bool:
    expected = np.outer(table.sum(axis=1), table.sum(axis=0)) / table.sum()
    return bool(expected[expected > 0].min() < 5)


def _show_outputs(federation: Federation, params: CrosstabParams, groups: GroupedResults[Crosstab]) -> None:
    def build_rows(result: Crosstab) -> list[list[Cell]]:
        return [
            [row_level, column_level, *frequency.table_cells]
            for row_level, row in result.cells.items()
            for column_level, frequency in row.items()
        ]

    title = f"{params.columns} for each level of {params.rows}"
    federation.show(
        groups.build_table(
            "crosstab", title, [params.rows, params.columns, "patients", "proportion", *INTERVAL_COLUMNS], build_rows
        ),
        groups.build_table(
            "test",
            "Test of independence",
            list(ChiSquare.model_fields),
            lambda result: [list(dict(result.test).values()) if result.test else [None] * 3],
        ),
    )
    for level, result in groups.list_visible():
        bars = [
            build_series(row, [frequency.proportion for frequency in row.values()], row_level)
            for row_level, row in result.cells.items()
        ]
        heading = groups.format_title(title, level)
        federation.show(Chart(kind="bar", title=heading, x_label=params.columns, y_label="Proportion", series=bars))
    federation.show(
        build_methods_paragraph(
            federation,
            f"Patients with both values were counted by {params.rows} and {params.columns}.",
            "Row proportions have Wilson's intervals (95%). Independence was tested by Pearson's chi-square, without "
            "a continuity correction.",
            "Row proportions have Wilson's intervals (95%), widened for the noise. Independence was tested by a "
            "chi-square statistic whose covariance includes the noise.",
        )
    )


method = Method(
    summary="A table of two categories, with a test of their independence.",
    leaves="a masked share of each group's patients in each cell, and data-quality counts",
    params=CrosstabParams,
    run=run_crosstab,
    steps=query.steps,
    max_rounds=1,
    columns=declare_columns,
)
