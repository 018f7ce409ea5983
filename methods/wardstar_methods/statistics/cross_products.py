"""The measures for a correlation matrix: sums of cross-products, and the sampling error of each correlation."""

from dataclasses import dataclass
from fractions import Fraction
from itertools import combinations
from typing import Any

import numpy as np

from wardstar.typing import Floats
from wardstar_methods.shared.grouped_query import Contributions, QueryResult
from wardstar_methods.shared.moments import WORDS_PER_TOTAL, Range, compute_scale, normalize_values
from wardstar_methods.shared.multiword_sum import decode_fractions, encode_fractions
from wardstar_methods.shared.patients import PatientTable


@dataclass(frozen=True)
class CovarianceEstimate:
    """One group's means and covariances, in scaled units that do not affect correlations."""

    patient_count: float
    means: Floats
    covariance: Floats
    noise_effects: Floats
    """The change in `covariance` caused by one standard deviation of each independent noise term."""


@dataclass(frozen=True)
class CrossProducts:
    """The measure for a covariance matrix: the patient count, then sums of each column, square and pairwise product."""

    columns: tuple[str, ...]
    ranges: tuple[Range, ...]

    @property
    def pairs(self) -> list[tuple[int, int]]:
        """The index pairs (i, j) of the columns, with i < j."""
        return list(combinations(range(len(self.columns)), 2))

    @property
    def tables(self) -> list[tuple[int, float]]:
        """One single-cell table each for the count, every column, every square and every pair."""
        shares = [0.3 * len(self.columns), *[0.5] * (2 * len(self.columns)), *[1] * len(self.pairs)]
        total = sum(shares)
        return [(1, share / total) for share in shares]

    @property
    def word_count(self) -> int:
        """The words of one encoded total per table."""
        return len(self.tables) * WORDS_PER_TOTAL

    def compute_scaled_values(self, patients: PatientTable) -> list[Floats]:
        """Return each column's per-patient values, scaled from its range to [-1, 1]."""
        return [
            normalize_values(patients.compute_values(column), bounds)
            for column, bounds in zip(self.columns, self.ranges, strict=True)
        ]

    def compute_contributions(self, patients: PatientTable) -> Contributions:
        """Yield 1, each scaled column x, each Chebyshev polynomial 2x² − 1, and each pairwise product."""
        values = self.compute_scaled_values(patients)
        yield 0, 1.0
        yield from ((0, column) for column in values)
        yield from ((0, 2 * column**2 - 1) for column in values)
        yield from ((0, values[first] * values[second]) for first, second in self.pairs)

    def compute_exact_sums(self, patients: PatientTable) -> Floats:
        """Return each group's encoded count and sums of values, squares and pairwise products."""
        scales = list(map(compute_scale, self.ranges))
        table = np.column_stack([patients.compute_values(column) for column in self.columns]) / scales
        return np.array(
            [
                encode_fractions(self._sum_products(table[member_indices]), WORDS_PER_TOTAL)
                for member_indices in patients.list_group_members()
            ]
        )

    def _sum_products(self, rows: Floats) -> list[Any]:
        """Return the sums as fractions, because a pooled covariance is a small difference between large sums."""
        centre = np.median(rows, axis=0) if len(rows) else np.zeros(len(self.columns))
        rows, shift = rows - centre, _to_fractions(centre)
        totals = _to_fractions(rows.sum(axis=0))
        products = _to_fractions(rows.T @ rows) + np.outer(shift, totals) + np.outer(totals + len(rows) * shift, shift)
        return [len(rows), *(totals + len(rows) * shift), *np.diag(products), *(products[pair] for pair in self.pairs)]

    def read_covariances(self, query_result: QueryResult) -> list[CovarianceEstimate]:
        """Return the means and covariances of each group."""
        if query_result.federation.exact:
            return [
                self._estimate_exact(np.array(decode_fractions(sums, WORDS_PER_TOTAL)))
                for sums in query_result.sums[self]
            ]
        return [self._estimate_noisy(sums, query_result.noise_variances[self]) for sums in query_result.sums[self]]

    def _estimate_exact(self, sums: Any) -> CovarianceEstimate:
        count, totals, products = self._unpack_sums(sums)
        means = totals / max(count, 1)
        covariance = (products / max(count, 1) - np.outer(means, means)).astype(float)
        return CovarianceEstimate(float(count), means.astype(float), covariance, np.zeros((0, *covariance.shape)))

    def _estimate_noisy(self, sums: Floats, noise_variances: Floats) -> CovarianceEstimate:
        def unpack_chebyshev_sums(sums: Floats) -> tuple[float, Floats, Floats]:
            count, totals, products = self._unpack_sums(sums)
            np.fill_diagonal(products, (np.diag(products) + count) / 2)
            return count, totals, products

        patient_count, totals, products = unpack_chebyshev_sums(sums)
        count = max(patient_count, 1)
        means = np.clip(totals / count, -1, 1)
        mean_products, covariance = np.outer(means, means), products / count - np.outer(means, means)
        noise_effects = [
            (products - np.outer(means, totals) - np.outer(totals, means) + count_noise * (mean_products - covariance))
            / count
            for count_noise, totals, products in map(unpack_chebyshev_sums, np.diag(np.sqrt(noise_variances)))
        ]
        return CovarianceEstimate(patient_count, means, covariance, np.array(noise_effects))

    def _unpack_sums(self, sums: Any) -> tuple[Any, Any, Any]:
        column_count = len(self.columns)
        products = np.diag(sums[1 + column_count : 1 + 2 * column_count])
        upper = np.triu_indices(column_count, 1)
        products[upper] = products.T[upper] = sums[1 + 2 * column_count :]
        return sums[0], sums[1 : 1 + column_count], products


@dataclass(frozen=True)
class SquaredInfluence:
    """The measure that sums the patients' squared influence on each correlation.

    It is for private queries only, and needs the first round's estimates from `build_prior_estimates`.
    """

    products: CrossProducts
    word_count = 0

    @property
    def tables(self) -> list[tuple[int, float]]:
        """One single-cell table per pair of columns, with equal budget shares."""
        pair_count = len(self.products.pairs)
        return [(1, 1 / pair_count)] * pair_count

    def build_prior_estimates(self, means: Floats, sds: Floats, matrices: Floats) -> dict[str, Floats]:
        """Return the step argument for this measure. Every input and output array has one row per group.

        The key `most` holds the largest influence of a patient within the declared ranges.
        """
        first, second = np.transpose(self.products.pairs)
        z_scores = (np.linspace(-1, 1, 9)[:, None, None] - means) / sds
        correlations = matrices[:, first, second]
        influences = _compute_influence(z_scores[:, None, :, first], z_scores[None, :, :, second], correlations)
        max_influences = np.abs(influences).max(axis=(0, 1))
        return {"centres": means, "spreads": sds, "correlations": correlations, "most": max_influences}

    def compute_contributions(self, patients: PatientTable) -> Contributions:
        """Yield each pair's squared influences, relative to the largest influence within the declared ranges."""

        def get_prior_estimate(name: str, size: int) -> Floats:
            # An array of the wrong shape fails here, regardless of which groups have patients.
            return patients.prior_estimates[name].reshape(patients.group_count, size).T

        pairs, group = self.products.pairs, np.minimum(patients.group_codes, patients.group_count - 1)
        means, sds = (get_prior_estimate(name, len(self.products.columns)) for name in ("centres", "spreads"))
        correlations, max_influences = (get_prior_estimate(name, len(pairs)) for name in ("correlations", "most"))
        with np.errstate(all="ignore"):
            z_scores = (np.array(self.products.compute_scaled_values(patients)) - means[:, group]) / sds[:, group]
        for (first, second), correlation, limit in zip(pairs, correlations, max_influences, strict=True):
            with np.errstate(all="ignore"):
                squares = (
                    _compute_influence(z_scores[first], z_scores[second], correlation[group]) / limit[group]
                ) ** 2
            yield 0, squares

    def compute_exact_sums(self, patients: PatientTable) -> Floats:
        """Return an empty row per group, since an exact query does not use this measure."""
        return np.zeros((patients.group_count, 0))


def _compute_influence(first: Floats, second: Floats, correlation: Floats) -> Floats:
    return first * second - correlation * (first**2 + second**2) / 2


def _to_fractions(values: Floats) -> Any:
    return np.frompyfunc(Fraction, 1, 1)(values)
