"""Means and variances by group. Exact analyses sum powers, and private analyses sum Chebyshev polynomials."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Protocol

import numpy as np
lazy from scipy.special import stdtrit

from wardstar.method import Estimate, Variables
from wardstar.typing import Floats
from wardstar_methods.shared.grouped_query import Contributions, QueryPlan, QueryResult
from wardstar_methods.shared.groups import get_range
from wardstar_methods.shared.intervals import (
    clip_estimate,
    compute_fieller_interval,
    inflate_variance,
    is_above_noise,
    make_uninformative_estimate,
)
from wardstar_methods.shared.multiword_sum import decode_fractions, encode_fractions
from wardstar_methods.shared.patients import PatientTable
from wardstar_methods.shared.reporting import Z_95
from wardstar_methods.shared.suppression import exclude_disclosive_groups, select_reportable_groups

Range = tuple[float, float]

WORDS_PER_TOTAL = 12
"""Fourth powers need this many words when the declared range is far wider than the values."""

MEAN_SHARES = (0.28, 0.61, 0.11)
MEAN_AND_SD_SHARES = (0.3, 0.35, 0.35)
VARIANCE_SHARES = (0.25, 0.17, 0.52, 0.03, 0.03)
"""The budget share of the polynomial of each degree, starting at degree 0."""

_CHEBYSHEV = np.array([[8, 0, 0, 0, 0], [0, 8, 0, 0, 0], [4, 0, 4, 0, 0], [0, 6, 0, 2, 0], [3, 0, 4, 0, 1]]) / 8
"""Row k expresses x^k in Chebyshev polynomials.

They span [-1, 1], whereas an even power spans only [0, 1], so their signal-to-noise ratio is higher.
"""


class Moments(Protocol):
    """The moments of one column in one group."""

    @property
    def patient_count(self) -> float:
        """The number of patients with a value. It is noisy in a private analysis."""

    def estimate_mean(self) -> Estimate | None:
        """Return the mean, or None if there are too few patients."""

    def estimate_variance(self) -> Estimate | None:
        """Return the sample variance, or None if there are too few patients."""


@dataclass(frozen=True)
class PowerSums:
    """The measure for a column's moments: the counts of patients with and without a value, then sums by degree."""

    column: str
    range: Range
    shares: tuple[float, ...]
    word_count = 2 + 4 * WORDS_PER_TOTAL

    @property
    def tables(self) -> list[tuple[int, float]]:
        """Two cells for degree 0, which count patients with and without a value, and one per higher degree."""
        return [(1 if degree else 2, share) for degree, share in enumerate(self.shares)]

    def compute_contributions(self, patients: PatientTable) -> Contributions:
        """Yield the counts' cells, then each Chebyshev polynomial of the values, which are scaled to [-1, 1]."""
        values = normalize_values(patients.compute_values(self.column), self.range)
        yield np.isnan(values).astype(np.intp), 1.0
        previous, polynomial = np.ones_like(values), values
        for _ in self.shares[1:]:
            yield 0, polynomial
            previous, polynomial = polynomial, 2 * values * polynomial - previous

    def compute_exact_sums(self, patients: PatientTable) -> Floats:
        """Return each group's two counts, followed by its encoded sums of the powers 1 to 4."""
        rows = []
        for member_indices in patients.list_group_members():
            values = patients.compute_values(self.column)[member_indices]
            values = values[~np.isnan(values)] / compute_scale(self.range)
            _, *sums = compute_power_sums(values, np.ones(len(values)), 4)
            rows.append([len(values), len(member_indices) - len(values), *encode_fractions(sums, WORDS_PER_TOTAL)])
        return np.array(rows)

    def read_moments(self, query_result: QueryResult) -> list[Moments]:
        """Return the moments of each group, in order."""
        rows = query_result.sums[self].reshape(-1, query_result.sums[self].shape[-1])
        if query_result.federation.exact:
            return [
                ExactMoments([Fraction(int(row[0])), *decode_fractions(row[2:], WORDS_PER_TOTAL)], self.range)
                for row in rows
            ]
        return [
            NoisyMoments(np.delete(row, 1), np.delete(query_result.noise_variances[self], 1), self.range)
            for row in rows
        ]


@dataclass(frozen=True)
class ExactMoments:
    """Moments from exact sums of the powers 0 to 4 of the values, which were divided by `compute_scale(range)`."""

    sums: Sequence[Fraction]
    range: Range

    @property
    def patient_count(self) -> float:
        """The sum of power 0."""
        return float(self.sums[0])

    def estimate_mean(self) -> Estimate | None:
        """Return the mean with Student's t interval, or None without patients. One patient gives the whole range."""
        if (count := self.patient_count) < 2:
            return (
                make_uninformative_estimate(*self.range, float(self.sums[1]) * compute_scale(self.range))
                if count
                else None
            )
        value = float(self.sums[1] / self.sums[0]) * compute_scale(self.range)
        std_error = math.sqrt(self._compute_central_moment(2) / (count - 1)) * compute_scale(self.range)
        margin = float(stdtrit(count - 1, 0.975)) * std_error
        return Estimate(estimate=value, std_error=std_error, interval=(value - margin, value + margin))

    def estimate_variance(self) -> Estimate | None:
        """Return the sample variance.

        Its error accounts for kurtosis, and its interval is symmetric on the log scale.
        """
        if (count := self.patient_count) < 2:
            return None
        variance = self._compute_central_moment(2) * count / (count - 1)
        kurtosis = self._compute_central_moment(4) / variance**2 if variance else 1
        relative_error = math.sqrt(max(kurtosis - (count - 3) / (count - 1), 0) / count)
        value, factor = variance * compute_scale(self.range) ** 2, math.exp(Z_95 * relative_error)
        return Estimate(estimate=value, std_error=value * relative_error, interval=(value / factor, value * factor))

    def _compute_central_moment(self, power: int) -> float:
        return max(float(shift_power_sum(self.sums, -self.sums[1] / self.sums[0], power) / self.sums[0]), 0)


@dataclass(frozen=True)
class NoisyMoments:
    """Moments from noisy sums of Chebyshev polynomials."""

    sums: Floats
    """The sum of each polynomial of the values, which are scaled to [-1, 1]."""
    noise_variances: Floats
    range: Range

    @property
    def patient_count(self) -> float:
        """The noisy sum of degree 0, which can be negative."""
        return float(self.sums[0])

    def estimate_mean(self, squared_weight_moments: NoisyMoments | None = None) -> Estimate | None:
        """Return the mean with Fieller's interval, or None if there are too few patients.

        If the sums are weighted, `squared_weight_moments` holds the same sums with squared weights.
        """
        count, total = self.sums[:2]
        if not is_above_noise(count, self.noise_variances[0]) or (squared_weight_moments is None and count < 2):
            return None
        sampling_variance = inflate_variance(*(squared_weight_moments or self).compute_central_sum(self.scaled_mean, 2))
        if squared_weight_moments is None:
            sampling_variance = min(sampling_variance, count) * count / (count - 1)
        variance = sampling_variance + self.noise_variances[1]
        std_error = math.sqrt(variance + self.scaled_mean**2 * self.noise_variances[0]) / count
        midpoint, radius = compute_midpoint_and_radius(self.range)
        low, high = (
            midpoint + radius * limit
            for limit in compute_fieller_interval(self.scaled_mean * count, count, variance, self.noise_variances[0])
        )
        return clip_estimate(midpoint + radius * total / count, radius * std_error, (low, high), self.range)

    def estimate_variance(self) -> Estimate | None:
        """Return the sample variance with its noise and sampling error, or None if the count is too small."""
        count = self.patient_count
        if count < 2 or not is_above_noise(count, self.noise_variances[0]):
            return None
        squares, squares_noise = self.compute_central_sum(self.scaled_mean, 2)
        variance, max_square = min(max(squares / (count - 1), 0), 1), (1 + abs(self.scaled_mean)) ** 2
        # The noisy count appears in the sum of squares as well as in the denominator.
        noise_variance = squares_noise + self.noise_variances[0] * (
            (1 / 2 + self.scaled_mean**2 - variance) ** 2 - (1 / 2 + self.scaled_mean**2) ** 2
        )
        fourth_powers = count * variance * max_square
        if len(self.sums) > 4:
            fourth_powers = min(fourth_powers, inflate_variance(*self.compute_central_sum(self.scaled_mean, 4)))
        sampling_variance = max(fourth_powers - count * variance**2, 0)
        margin = (
            Z_95 * math.sqrt(noise_variance + sampling_variance) / (count - Z_95 * math.sqrt(self.noise_variances[0]))
        )
        # A sample without extreme values underestimates both the variance and its error, so raise the upper limit.
        skew_margin = Z_95**2 * sampling_variance / count**2 / (variance + margin)
        max_variance = compute_midpoint_and_radius(self.range)[1] ** 2
        interval = max_variance * (variance - margin), max_variance * (variance + margin + skew_margin)
        return clip_estimate(
            max_variance * variance,
            max_variance * math.sqrt(noise_variance + sampling_variance) / count,
            interval,
            (0, max_variance),
        )

    @property
    def scaled_mean(self) -> float:
        """The mean of the scaled values, clipped to [-1, 1], or 0 if the noisy count is not positive."""
        return float(min(max(self.sums[1] / self.sums[0], -1), 1)) if self.sums[0] > 0 else 0.0

    def compute_central_sum(self, centre: float, power: int) -> tuple[float, float]:
        """Return the sum of `(x - centre) ** power` over the scaled values x, and its noise variance."""
        coefficients = shift_power_sum(_CHEBYSHEV, -centre, power)[: len(self.sums)]
        return float(coefficients @ self.sums), float(coefficients**2 @ self.noise_variances)


def build_moments_plan(
    variables: Variables, column: str, shares: tuple[float, ...], *grouping: str | None
) -> QueryPlan:
    """Return the query plan for the moments of `column` in each group. `shares` divides the budget between degrees."""
    return QueryPlan([PowerSums(column, get_range(variables, column), shares)], grouping, (column,), [(column,)])


def read_group_moments(query_result: QueryResult) -> list[Moments | None]:
    """Return each group's moments from a `build_moments_plan` query. None marks a suppressed or empty group."""
    (powers,) = query_result.plan.measures
    assert isinstance(powers, PowerSums)
    visible = exclude_disclosive_groups(
        query_result, (powers.column,), select_reportable_groups(query_result, query_result.sums[powers][..., 0])
    )
    return [
        moments if is_visible else None
        for moments, is_visible in zip(powers.read_moments(query_result), visible.flat, strict=True)
    ]


def compute_midpoint_and_radius(bounds: Range) -> tuple[float, float]:
    """Return the midpoint and the half-width of `bounds`."""
    return (bounds[0] + bounds[1]) / 2, (bounds[1] - bounds[0]) / 2


def normalize_values(values: Floats, bounds: Range) -> Floats:
    """Map `values` linearly from `bounds` to [-1, 1]."""
    midpoint, radius = compute_midpoint_and_radius(bounds)
    return (values - midpoint) / radius


def compute_scale(bounds: Range) -> float:
    """Return the smallest power of two above the magnitude of both `bounds`. Division by it causes no rounding."""
    return math.ldexp(1, math.frexp(max(map(abs, bounds)))[1])


def compute_power_sums(values: Floats, weights: Floats, degree: int) -> list[Fraction]:
    """Return the weighted sums of the powers 0 to `degree` of `values`.

    They are fractions because a pooled variance is a small difference between large sums.
    """
    centre = float(np.median(values)) if len(values) else 0.0
    central_sums = [Fraction(float(weights @ (values - centre) ** power)) for power in range(degree + 1)]
    return [shift_power_sum(central_sums, Fraction(centre), power) for power in range(degree + 1)]


def shift_power_sum(sums: Any, offset: Any, power: int) -> Any:
    """Return the sum of `(x + offset) ** power`, given the sums of the powers of x."""
    return sum(math.comb(power, degree) * sums[degree] * offset ** (power - degree) for degree in range(power + 1))
