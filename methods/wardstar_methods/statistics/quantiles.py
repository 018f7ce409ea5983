"""The `quantiles` method: quantiles of the pooled patients, which no average of per-site quantiles would give."""

import math
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, BeforeValidator, Field
lazy from scipy.stats import binom

from wardstar.document import override_error_message
from wardstar.engine.federation import Federation
from wardstar.exhibits import Chart
from wardstar.method import Estimate, Method, Variables
from wardstar.spec.variables import coerce_to_list
from wardstar.typing import Floats
from wardstar_methods.shared.dates import append_date_unit, convert_to_years, format_date_cells
from wardstar_methods.shared.grouped_query import Contributions, GroupedQuery, QueryPlan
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
from wardstar_methods.shared.moments import Range, normalize_values
from wardstar_methods.shared.patients import PatientTable
from wardstar_methods.shared.reporting import Z_95
from wardstar_methods.shared.suppression import select_reportable_groups
from wardstar_methods.statistics.hierarchical_histogram import NODE_COUNTS, HierarchicalHistogram

Probability = Annotated[
    float, Field(gt=0, lt=1), override_error_message("must lie above 0 and below 1, such as 0.5 for the median")
]


class QuantilesParams(GroupByParams):
    """Params of `quantiles`."""

    column: NumericColumn
    at: Annotated[tuple[Probability, ...], BeforeValidator(coerce_to_list)] = Field(
        (0.25, 0.5, 0.75),
        min_length=1,
        max_length=99,
        description="The probabilities at which to estimate quantiles. Default: the quartiles.",
    )


class Quantiles(BaseModel):
    """One group's quantiles."""

    at: tuple[float, ...]
    quantiles: list[Estimate | None]
    """The estimates in the order of `at`. None marks a suppressed one."""
    patients: int


@dataclass(frozen=True)
class DistributionCounts:
    """The measure for a column's distribution.

    A private query counts the nodes of a hierarchical histogram. An exact query counts the patients at each point of a
    decimal grid, which preserves round numbers, and then the patients whose value was changed by rounding to that grid.
    """

    column: str
    range: Range
    tables = tuple((node_count, 1 / len(NODE_COUNTS)) for node_count in NODE_COUNTS)

    def compute_contributions(self, patients: PatientTable) -> Contributions:
        """Yield each patient's node index at every level of the hierarchical histogram."""
        position = np.nan_to_num(normalize_values(patients.compute_values(self.column), self.range) + 1) / 2
        for node_count in NODE_COUNTS:
            yield np.clip((position * node_count).astype(np.intp), 0, node_count - 1), 1.0

    @property
    def decimals(self) -> int:
        """The number of decimal places that divides the range into 2,000 to 20,000 steps."""
        return math.ceil(math.log10(2000 / (self.range[1] - self.range[0])))

    @property
    def word_count(self) -> int:
        """One count per grid point, and one for the patients whose value was rounded."""
        return int(self._to_grid_indices(np.array(self.range[1]))) + 2

    def compute_exact_sums(self, patients: PatientTable) -> Floats:
        """Return each group's counts by grid point, followed by its count of rounded values."""
        values = patients.compute_values(self.column)
        return np.array(
            [self._count_grid_points(values[member_indices]) for member_indices in patients.list_group_members()],
            np.float64,
        )

    def get_grid_value(self, index: int) -> float:
        """Return the value of the grid point at `index`, clipped to the range."""
        value = round(round(self.range[0], self.decimals) + index * 10.0**-self.decimals, self.decimals)
        return min(max(value, self.range[0]), self.range[1])

    def _count_grid_points(self, values: Floats) -> list[int]:
        is_rounded = np.abs(np.round(values, self.decimals) - values) > 1e-6 * 10.0**-self.decimals
        return [*np.bincount(self._to_grid_indices(values), minlength=self.word_count - 1), int(is_rounded.sum())]

    def _to_grid_indices(self, values: Floats) -> Any:
        steps = (np.clip(values, *self.range) - round(self.range[0], self.decimals)) * 10.0**self.decimals
        return np.maximum(np.rint(steps), 0).astype(np.intp)


def build_plan(variables: Variables, params: QuantilesParams) -> QueryPlan:
    """Return a plan that measures the distribution of `params.column` in each group."""
    column = params.column
    return QueryPlan([DistributionCounts(column, get_range(variables, column))], (params.by,), (column,), [(column,)])


query = GroupedQuery(QuantilesParams, build_plan)


def run_quantiles(federation: Federation, params: QuantilesParams) -> Any:
    """Return each group's quantiles at `params.at`, and show them."""
    column, probabilities = params.column, params.at
    query_result = query.run(federation, params)
    grid = DistributionCounts(column, get_range(federation.variables, column))
    if federation.exact:
        estimates = [
            _estimate_exact_quantiles(counts, grid, probabilities, federation.min_cohort)
            for counts in query_result.sums[grid]
        ]
        patient_counts = query_result.sums[grid][:, :-1].sum(axis=1)
    else:
        histograms = [
            HierarchicalHistogram.fit(node_counts, query_result.noise_variances[grid][0])
            for node_counts in query_result.sums[grid]
        ]
        estimates = [
            [histogram.estimate_quantile(probability, grid.range) for probability in probabilities]
            for histogram in histograms
        ]
        patient_counts = np.array([histogram.patient_count for histogram in histograms])
    groups = GroupedResults.from_values(
        federation,
        params.by,
        (
            Quantiles(at=probabilities, quantiles=group_estimates, patients=max(round(count), 0))
            if is_visible
            else None
            for group_estimates, count, is_visible in zip(
                estimates, patient_counts, select_reportable_groups(query_result, patient_counts), strict=True
            )
        ),
    )
    if any(None in result.quantiles for _, result in groups.list_visible()):
        federation.warn(
            f"An exact quantile is withheld unless it has {federation.min_cohort} patients at or beyond it on each "
            "side, and about as many to each quantile asked for; ask for fewer, nearer the median, or give an epsilon."
        )
    _show_outputs(federation, column, groups)
    return groups.result


def _estimate_exact_quantiles(
    counts: Floats, grid: DistributionCounts, probabilities: tuple[float, ...], min_cohort_size: int
) -> list[Estimate | None]:
    cumulative_counts, patient_count = np.cumsum(counts[:-1]), int(counts[:-1].sum())
    # With a wide range, the rounding error can exceed the sampling error.
    rounding_margin = 10.0**-grid.decimals / 2 if counts[-1] >= min_cohort_size else 0
    min_rank, max_rank = min_cohort_size, patient_count + 1 - min_cohort_size

    def get_order_statistic(rank: int) -> float:
        return grid.get_grid_value(int(np.searchsorted(cumulative_counts, rank)))

    def estimate_quantile(probability: float) -> Estimate | None:
        rank = round(1 + (patient_count - 1) * probability, 9)
        # Too many quantiles per patient would disclose the individual values.
        if not min_rank <= rank <= max_rank or patient_count < len(probabilities) * (min_cohort_size - 1):
            return None
        lower_value, upper_value = get_order_statistic(math.floor(rank)), get_order_statistic(math.ceil(rank))
        # A limit whose rank lies outside [min_rank, max_rank] is replaced by the bound of the range.
        low_rank = int(binom.ppf(0.025, patient_count, probability))
        high_rank = int(binom.isf(0.025, patient_count, probability)) + 1
        low = (
            max(get_order_statistic(low_rank) - rounding_margin, grid.range[0])
            if low_rank >= min_rank
            else grid.range[0]
        )
        high = (
            min(get_order_statistic(high_rank) + rounding_margin, grid.range[1])
            if high_rank <= max_rank
            else grid.range[1]
        )
        return Estimate(
            estimate=lower_value + rank % 1 * (upper_value - lower_value),
            std_error=(high - low) / (2 * Z_95),
            interval=(low, high),
        )

    return [estimate_quantile(probability) for probability in probabilities]


def _show_outputs(federation: Federation, column: str, groups: GroupedResults[Quantiles]) -> None:
    title, variable = f"Quantiles of {column}", federation.variables[column]
    chart_series = [
        convert_to_years(
            variable, build_series((f"{100 * probability:g}%" for probability in result.at), result.quantiles, level)
        )
        for level, result in groups.list_visible()
    ]
    federation.show(
        groups.build_table(
            "quantiles",
            title,
            ["patients", "at", "quantile", *INTERVAL_COLUMNS],
            lambda result: [
                [result.patients, probability, *format_date_cells(variable, to_cells(estimate))]
                for probability, estimate in zip(result.at, result.quantiles, strict=True)
            ],
        ),
        Chart(
            kind="forest",
            title=groups.format_title(title),
            y_label=append_date_unit(variable, column, "year"),
            series=chart_series,
        ),
        build_methods_paragraph(
            federation,
            f"Quantiles of {column} were taken over the pooled patients with a value, clipped to its declared range.",
            "Values were rounded to at most 0.05% of that range, and interpolated linearly. Intervals (95%) lie "
            "between order statistics, allow for that rounding, and assume no distribution.",
            "They were read from a noisy hierarchical histogram of 4,096 bins, made consistent by least squares. "
            "Intervals (95%) invert a test of the cumulative count, and allow for sampling and noise.",
        ),
    )


method = Method(
    summary="Quantiles of a column over patients, such as the median.",
    leaves="a masked share of each group's histogram of the column, in up to 20,000 bins, and data-quality counts",
    params=QuantilesParams,
    run=run_quantiles,
    steps=query.steps,
    max_rounds=1,
    columns=lambda params, analysis: params.declare_columns(analysis, (params.column, "range")),
)
