"""The rows of a Table 1: each group's summary of a column, and the standardised differences between groups."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from pydantic import BaseModel

from wardstar.data.cohorts.cohort import Mask
from wardstar.method import Estimate
from wardstar_methods.shared.counts import Frequency, LevelCounts, estimate_frequencies
from wardstar_methods.shared.grouped_query import QueryResult
from wardstar_methods.shared.groups import RoundedEstimate, get_levels
from wardstar_methods.shared.intervals import (
    combine_estimates,
    compute_square_root,
    divide_estimates,
    is_uninformative,
    make_uninformative_estimate,
)
from wardstar_methods.shared.moments import PowerSums, compute_midpoint_and_radius
from wardstar_methods.shared.suppression import exclude_disclosive_groups
from wardstar_methods.shared.weighted import WeightedCounts, WeightedMean

OptionalEstimate = Estimate | RoundedEstimate | None
"""None marks a figure that is suppressed or cannot be estimated."""


class NumericSummary(BaseModel):
    """One group's summary of a numeric column."""

    mean: OptionalEstimate
    sd: OptionalEstimate
    weighted_mean: OptionalEstimate
    missing: Frequency


class LevelSummary(Frequency):
    """One group's frequency of one level."""

    weighted_proportion: Estimate | None


class CategoricalSummary(BaseModel):
    """One group's summary of a categorical column."""

    levels: dict[str, LevelSummary]
    missing: Frequency


class StandardizedDifference(BaseModel):
    """The difference from the first group in pooled standard deviations, before and after weighting.

    Both use the unweighted standard deviations, so they are comparable.
    """

    before: OptionalEstimate
    after: OptionalEstimate


class GroupSummary(BaseModel):
    """One group's size, column summaries and standardised differences."""

    patients: Estimate
    columns: dict[str, NumericSummary | CategoricalSummary]
    differences: dict[str, StandardizedDifference]
    """The differences from the first group, by characteristic. Empty for the first group itself."""


@dataclass(frozen=True)
class Characteristic:
    """One group's mean, variance and weighted mean of a numeric column, or of the indicator of one level."""

    mean: Estimate | None
    variance: Estimate | None
    weighted_mean: Estimate | None
    is_rounded: bool = False

    def compute_difference(self, reference: Characteristic) -> StandardizedDifference:
        """Return this characteristic's standardised difference from `reference`."""

        def standardize_difference(mean: Estimate | None, reference_mean: Estimate | None) -> OptionalEstimate:
            if (
                not (mean and reference_mean and self.variance and reference.variance)
                or is_uninformative(mean)
                or is_uninformative(reference_mean)
            ):
                return None
            difference = divide_estimates(
                combine_estimates(reference_mean, mean, -1),
                compute_square_root(combine_estimates(self.variance, reference.variance, 1 / 2, 1 / 2)),
            )
            return _drop_error_if_rounded(difference, self.is_rounded or reference.is_rounded)

        return StandardizedDifference(
            before=standardize_difference(self.mean, reference.mean),
            after=standardize_difference(self.weighted_mean, reference.weighted_mean),
        )


ColumnSummary = tuple[NumericSummary | CategoricalSummary, dict[str, Characteristic]]


def summarize_numeric_column(
    query_result: QueryResult, powers: PowerSums, weighted: WeightedMean | None, suppressed: Mask
) -> Iterator[ColumnSummary]:
    """Yield each group's summary of a numeric column.

    `suppressed` is the mask over each group's counts of patients with and without a value.
    """
    min_cohort_size = query_result.federation.min_cohort
    counts = query_result.sums[powers][:, :2]
    noise_variance = query_result.noise_variances[powers][0]
    weighted_means = weighted.read_means(query_result) if weighted else [None] * len(counts)
    # With `min_cohort` 5, publishing the mean of a group of 6 would reveal that exactly 1 value is missing.
    is_large_enough = (counts[:, 0] >= min_cohort_size) & (counts.sum(axis=1) >= 2 * min_cohort_size - 1)
    visible = exclude_disclosive_groups(query_result, (powers.column,), is_large_enough | ~suppressed.any(axis=1))
    by_group = zip(powers.read_moments(query_result), weighted_means, counts, suppressed, visible, strict=True)
    for moments, weighted_mean, row, row_suppressed, is_visible in by_group:
        characteristic = Characteristic(moments.estimate_mean(), moments.estimate_variance(), weighted_mean)
        if not query_result.federation.exact:
            max_variance = compute_midpoint_and_radius(powers.range)[1] ** 2
            characteristic = Characteristic(
                characteristic.mean or make_uninformative_estimate(*powers.range),
                characteristic.variance or make_uninformative_estimate(0, max_variance),
                weighted_mean,
            )
        elif not is_visible:
            characteristic = Characteristic(None, None, None)
        elif row_suppressed.any():
            characteristic = _round_characteristic(characteristic)
        summary = NumericSummary(
            mean=_drop_error_if_rounded(characteristic.mean, characteristic.is_rounded),
            sd=_drop_error_if_rounded(
                compute_square_root(characteristic.variance) if characteristic.variance else None,
                characteristic.is_rounded,
            ),
            weighted_mean=_drop_error_if_rounded(characteristic.weighted_mean, characteristic.is_rounded),
            missing=estimate_frequencies(row, noise_variance, row_suppressed)[1],
        )
        yield summary, {powers.column: characteristic}


def summarize_categorical_column(
    query_result: QueryResult, counts: LevelCounts, weighted: WeightedCounts | None, suppressed: Mask
) -> Iterator[ColumnSummary]:
    """Yield each group's summary of a categorical column. `suppressed` is the mask over each group's counts."""
    names, rows = get_levels(query_result.federation.variables, counts.column), query_result.sums[counts]
    unweighted: list[Estimate | None] = [None] * counts.word_count
    weighted_rows = weighted.read_proportions(query_result) if weighted else [unweighted] * len(rows)
    for row, weighted_row, row_suppressed in zip(rows, weighted_rows, suppressed, strict=True):
        *level_frequencies, missing = estimate_frequencies(row, query_result.noise_variances[counts][0], row_suppressed)
        levels = {
            name: LevelSummary(
                **dict(frequency), weighted_proportion=weighted_proportion if frequency.proportion else None
            )
            for name, frequency, weighted_proportion in zip(names, level_frequencies, weighted_row, strict=False)
        }
        characteristics = {
            f"{counts.column}[{name}]": Characteristic(
                level.proportion, _estimate_bernoulli_variance(level.proportion), level.weighted_proportion
            )
            for name, level in levels.items()
        }
        yield CategoricalSummary(levels=levels, missing=missing), characteristics


def _estimate_bernoulli_variance(proportion: Estimate | None) -> Estimate | None:
    """Return the estimate of p(1 - p), the variance of a level's indicator, where p is `proportion`."""
    if proportion is None:
        return None
    value, *limits = (p * (1 - p) for p in (proportion.estimate, *proportion.interval))
    upper_limit = 1 / 4 if proportion.interval[0] < 1 / 2 < proportion.interval[1] else max(limits)
    return Estimate(
        estimate=value,
        std_error=abs(1 - 2 * proportion.estimate) * proportion.std_error,
        interval=(min(limits), upper_limit),
    )


def _round_characteristic(characteristic: Characteristic) -> Characteristic:
    """Round the figures to a step of at least 1.5 standard errors of the mean.

    At full precision, a mean of integers reveals its denominator.
    """
    assert characteristic.mean and characteristic.variance
    min_step = 1.5 * characteristic.mean.std_error
    exponent = math.floor(math.log10(min_step)) if min_step else 0
    step = min(step for digit in (1, 2, 5, 10) if (step := digit * 10.0**exponent) >= min_step)

    def round_estimate(value: float, power: int = 1) -> Estimate:
        value = (round(round(value / step) * step, -exponent) if min_step else value) ** power
        return Estimate(estimate=value, std_error=0, interval=(value, value))

    weighted = round_estimate(characteristic.weighted_mean.estimate) if characteristic.weighted_mean else None
    return Characteristic(
        round_estimate(characteristic.mean.estimate),
        round_estimate(math.sqrt(characteristic.variance.estimate), 2),
        weighted,
        is_rounded=True,
    )


def _drop_error_if_rounded(estimate: Estimate | None, is_rounded: bool) -> OptionalEstimate:
    return RoundedEstimate(estimate=estimate.estimate) if estimate and is_rounded else estimate
