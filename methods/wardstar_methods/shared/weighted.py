"""Weighted means and proportions with sandwich standard errors.

Weights are treated as fixed and scaled to at most 1.
"""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from wardstar.method import Estimate
from wardstar.typing import Floats
from wardstar_methods.shared.counts import LevelCounts
from wardstar_methods.shared.grouped_query import Contributions, QueryResult
from wardstar_methods.shared.intervals import estimate_proportion, inflate_variance, make_uninformative_estimate
from wardstar_methods.shared.moments import (
    WORDS_PER_TOTAL,
    NoisyMoments,
    Range,
    compute_power_sums,
    compute_scale,
    normalize_values,
    shift_power_sum,
)
from wardstar_methods.shared.multiword_sum import decode_fractions, encode_fractions
from wardstar_methods.shared.patients import PatientTable
from wardstar_methods.shared.reporting import Z_95
from wardstar_methods.shared.suppression import find_suppressed_cells


@dataclass(frozen=True)
class Weights:
    """A column of weights and the upper bound of its declared range."""

    column: str
    max_weight: float

    def get_normalized(self, patients: PatientTable) -> Floats:
        """Return each patient's weight divided by `max_weight`."""
        return patients.compute_values(self.column) / self.max_weight


@dataclass(frozen=True)
class WeightedMean:
    """The measure for a weighted mean.

    It sums w and w·x for the mean, then w², w²·x and w²·x² for its standard error.
    """

    column: str
    range: Range
    weights: Weights
    tables = ((1, 0.35), (1, 0.5), (1, 0.05), (1, 0.05), (1, 0.05))
    word_count = 5 * WORDS_PER_TOTAL

    def compute_contributions(self, patients: PatientTable) -> Contributions:
        """Yield w times the Chebyshev polynomials of degrees 0 and 1, then w² times those of degrees 0 to 2."""
        values = normalize_values(patients.compute_values(self.column), self.range)
        weights = self.weights.get_normalized(patients)
        cells = np.where(np.isnan(values), -1, 0)
        yield from ((cells, weights * term) for term in (1, values))
        yield from ((cells, weights**2 * term) for term in (1, values, 2 * values**2 - 1))

    def compute_exact_sums(self, patients: PatientTable) -> Floats:
        """Return each group's five encoded sums over the patients who have a value."""
        all_values = patients.compute_values(self.column) / compute_scale(self.range)
        all_weights = self.weights.get_normalized(patients)
        rows = []
        for member_indices in patients.list_group_members():
            indices_with_value = member_indices[~np.isnan(all_values[member_indices])]
            values, weights = all_values[indices_with_value], all_weights[indices_with_value]
            sums = [*compute_power_sums(values, weights, 1), *compute_power_sums(values, weights**2, 2)]
            rows.append(encode_fractions(sums, WORDS_PER_TOTAL))
        return np.array(rows)

    def read_means(self, query_result: QueryResult) -> list[Estimate | None]:
        """Return each group's weighted mean.

        An exact mean is None if the group's total weight is 0 or its effective sample size is below `min_cohort`.
        """
        if query_result.federation.exact:
            return [
                self._estimate_exact(decode_fractions(sums, WORDS_PER_TOTAL), query_result.federation.min_cohort)
                for sums in query_result.sums[self]
            ]
        return [self._estimate_noisy(sums, query_result.noise_variances[self]) for sums in query_result.sums[self]]

    def _estimate_exact(self, sums: list[Fraction], min_cohort_size: int) -> Estimate | None:
        weight_sum, weighted_sum, *squared_weight_sums = sums
        if (
            not weight_sum
            or compute_effective_sample_size(float(weight_sum), float(squared_weight_sums[0])) < min_cohort_size
        ):
            return None
        value = float(weighted_sum / weight_sum) * compute_scale(self.range)
        variance = shift_power_sum(squared_weight_sums, -weighted_sum / weight_sum, 2) / weight_sum**2
        std_error = math.sqrt(max(variance, 0)) * compute_scale(self.range)
        return Estimate(
            estimate=value, std_error=std_error, interval=(value - Z_95 * std_error, value + Z_95 * std_error)
        )

    def _estimate_noisy(self, sums: Floats, noise_variances: Floats) -> Estimate:
        moments = NoisyMoments(sums[:2], noise_variances[:2], self.range)
        squared_weight_moments = NoisyMoments(sums[2:], noise_variances[2:], self.range)
        return moments.estimate_mean(squared_weight_moments) or make_uninformative_estimate(*self.range)


@dataclass(frozen=True)
class WeightedCounts:
    """The measure for weighted proportions: the sum of the weights in each cell, then that of the squared weights."""

    counts: LevelCounts
    weights: Weights

    @property
    def tables(self) -> list[tuple[int, float]]:
        """A table of weights with 90% of the budget, and a table of squared weights with 10%."""
        return [(self.counts.word_count, 0.9), (self.counts.word_count, 0.1)]

    @property
    def word_count(self) -> int:
        """The words of two encoded totals per cell."""
        return 2 * self.counts.word_count * WORDS_PER_TOTAL

    def compute_contributions(self, patients: PatientTable) -> Contributions:
        """Yield each patient's cell index with their normalised weight, and then with its square."""
        cells, weights = self.counts.assign_cells(patients), self.weights.get_normalized(patients)
        yield from ((cells, weights**power) for power in (1, 2))

    def compute_exact_sums(self, patients: PatientTable) -> Floats:
        """Return each group's encoded sums of weights by cell, followed by those of squared weights."""
        cells = self.counts.assign_cells(patients)
        weights = self.weights.get_normalized(patients)
        cell_count = self.counts.word_count
        totals = [
            np.concatenate(
                [np.bincount(cells[member_indices], weights[member_indices] ** power, cell_count) for power in (1, 2)]
            )
            for member_indices in patients.list_group_members()
        ]
        return np.array([encode_fractions(map(Fraction, row.tolist()), WORDS_PER_TOTAL) for row in totals])

    def read_proportions(self, query_result: QueryResult) -> list[list[Estimate | None]]:
        """Return the weighted proportions by group and cell. None marks a suppressed cell or a group with no weight."""
        federation, sums = query_result.federation, query_result.sums[self]
        if federation.exact:
            sums = np.array([decode_fractions(row, WORDS_PER_TOTAL) for row in sums], np.float64)
        weights, squares = np.hsplit(sums, 2)
        suppressed = np.zeros(weights.shape, bool)
        if federation.exact:
            suppressed = find_suppressed_cells(
                np.vectorize(compute_effective_sample_size)(weights, squares), federation.min_cohort
            )
            suppressed |= ~weights.any(axis=1, keepdims=True)
        noise_variances = query_result.noise_variances[self][0], query_result.noise_variances[self][-1]
        return [
            [
                None if is_suppressed else _estimate_weighted_proportion(row, row_squares, cell, *noise_variances)
                for cell, is_suppressed in enumerate(row_suppressed)
            ]
            for row, row_squares, row_suppressed in zip(weights, squares, suppressed, strict=True)
        ]


def _estimate_weighted_proportion(
    weights: Floats, squares: Floats, cell: int, noise_variance: float, squares_noise_variance: float
) -> Estimate:
    def sum_rounded(values: Any) -> float:
        """Sum to 11 significant digits, because the rounding error in later digits depends on the suppressed cells."""
        return float(f"{np.sum(values):.11g}")

    def estimate_mean_weight(weight_sum: float, square_sum: float, cell_count: int) -> float:
        """Return the weighted mean of the weights, or the maximum of 1 if `weight_sum` is not positive."""
        return (
            min(inflate_variance(square_sum, cell_count * squares_noise_variance) / weight_sum, 1)
            if weight_sum > 0
            else 1
        )

    other_cell_count = len(weights) - 1
    cell_weight = sum_rounded(weights[cell])
    other_weight = sum_rounded(np.delete(weights, cell))
    fraction = min(max(cell_weight / (cell_weight + other_weight), 0), 1) if cell_weight + other_weight > 0 else 0
    cell_mean_weight = estimate_mean_weight(cell_weight, sum_rounded(squares[cell]), 1)
    other_mean_weight = estimate_mean_weight(other_weight, sum_rounded(np.delete(squares, cell)), other_cell_count)
    return estimate_proportion(
        cell_weight,
        other_weight,
        noise_variance,
        other_cell_count * noise_variance,
        (1 - fraction) * cell_mean_weight + fraction * other_mean_weight,
    )


def compute_effective_sample_size(weight_sum: float, squared_weight_sum: float) -> int:
    """Return Kish's effective sample size, rounded down.

    It is the number of equally weighted patients that gives the same precision.
    """
    return math.floor(weight_sum**2 / squared_weight_sum + 1e-9) if squared_weight_sum else 0
