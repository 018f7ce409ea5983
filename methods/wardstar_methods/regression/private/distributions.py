"""Approximate distributions, estimated from the cells of a noisy histogram that are significantly above the noise."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from wardstar.typing import Floats

_MAX_RUN_LENGTH = 16
_MAX_NEIGHBOURS = 4
_FIRST_RUN_Z_SCORE, _ADJACENT_RUN_Z_SCORE, _ISOLATED_RUN_Z_SCORE = 4.0, 2.0, 5.0
"""The z-scores that a run of cells must exceed. A false positive far from the other runs would cause the most error."""


def denoise_counts(counts: Floats, noise_sd: float, expected_total: float = 0) -> Floats:
    """Return `counts` with negative values and insignificant cells set to 0.

    Runs of cells are selected in order of significance. Adjacent cells are then added while the total is significantly
    below `expected_total`.
    """
    starts, lengths = np.indices((len(counts), _MAX_RUN_LENGTH)).reshape(2, -1)
    is_in_bounds = starts + lengths < len(counts)
    starts, ends = starts[is_in_bounds], (starts + lengths + 1)[is_in_bounds]
    cumulative_counts = np.append(0, np.cumsum(counts))
    z_scores = (cumulative_counts[ends] - cumulative_counts[starts]) / np.sqrt(ends - starts) / noise_sd
    selected = np.zeros(len(counts) + 1, bool)
    adjacent_thresholds = np.minimum(_ADJACENT_RUN_Z_SCORE + 0.7 * (ends - starts - 1), _FIRST_RUN_Z_SCORE)
    while True:
        cumulative_selected = np.append(0, np.cumsum(selected))
        thresholds = (
            np.where(selected[starts - 1] | selected[ends], adjacent_thresholds, _ISOLATED_RUN_Z_SCORE)
            if selected.any()
            else _FIRST_RUN_Z_SCORE
        )
        eligible = np.flatnonzero((cumulative_selected[ends] == cumulative_selected[starts]) & (z_scores > thresholds))
        if not len(eligible):
            break
        best = eligible[np.argmax(z_scores[eligible])]
        selected[starts[best] : ends[best]] = True
    denoised = np.where(selected[:-1], np.maximum(counts, 0), 0)
    for _ in range(_MAX_NEIGHBOURS):
        neighbours = np.flatnonzero((np.roll(selected, 1) | np.roll(selected, -1))[:-1] & ~selected[:-1])
        if not len(neighbours) or expected_total - denoised.sum() < 2 * noise_sd:
            break
        best = neighbours[np.argmax(counts[neighbours])]
        selected[best], denoised[best] = True, max(counts[best], 0)
    return denoised


@dataclass(frozen=True)
class BinnedDistribution:
    """A distribution given by a histogram, uniform within each bin."""

    edges: Floats
    counts: Floats

    @classmethod
    def from_range(cls, low: float, high: float) -> Self:
        """Return the uniform distribution on [low, high]."""
        return cls(np.array([low, high]), np.ones(1))

    @property
    def total(self) -> float:
        """The sum of the counts."""
        return float(self.counts.sum())

    @property
    def support(self) -> tuple[float, float]:
        """The lower edge of the first non-empty bin and the upper edge of the last."""
        nonempty = np.flatnonzero(self.counts)
        return float(self.edges[nonempty[0]]), float(self.edges[nonempty[-1] + 1])

    @property
    def mean(self) -> float:
        """The count-weighted mean of the bin midpoints."""
        return float(self.counts @ (self.edges[:-1] + self.edges[1:])) / 2 / self.total

    @property
    def sd(self) -> float:
        """The standard deviation, including the variance within bins."""
        midpoints = (self.edges[:-1] + self.edges[1:]) / 2
        return math.sqrt(self.counts @ (midpoints - self.mean) ** 2 / self.total + self.binning_sd**2)

    @property
    def binning_sd(self) -> float:
        """The part of the standard deviation that is due to the width of the bins alone."""
        return math.sqrt(self.counts @ np.diff(self.edges) ** 2 / 12 / self.total)

    def compute_quantiles(self, probabilities: Floats) -> Floats:
        """Return the quantiles at `probabilities`, interpolated linearly within bins."""
        nonempty = np.flatnonzero(self.counts)
        counts, cumulative_counts = self.counts[nonempty], np.cumsum(self.counts[nonempty])
        cell = np.minimum(np.searchsorted(cumulative_counts, probabilities * self.total), len(nonempty) - 1)
        fractions = 1 - (cumulative_counts[cell] - probabilities * self.total) / counts[cell]
        quantiles: Floats = self.edges[nonempty[cell]] + fractions * np.diff(self.edges)[nonempty[cell]]
        return quantiles
