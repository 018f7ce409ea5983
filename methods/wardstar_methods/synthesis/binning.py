"""Derive a column's bins from its noisy histogram. This reads only released counts, so it spends no budget."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np

from wardstar.data.cohorts.cohort import Mask
from wardstar.typing import Floats
from wardstar_methods.synthesis.columns import DiscretizedColumn
from wardstar_methods.synthesis.counting import EXTRA_SLOT_COUNT, MISSING_SLOT, OTHER_SLOT
from wardstar_methods.synthesis.one_way_marginals import NoisyHistogram
from wardstar_methods.synthesis.rules import Rules

RARE_LEVEL_SDS = 2.0
"""A level whose count is below this many standard deviations of noise may be pooled."""

_PRESENCE_THRESHOLD_SDS = 3.5
"""A column is taken to have missing values or unknown levels if their count exceeds this many deviations of noise."""
_PRIOR_SUPPORT = np.array([0.01, 0.03, 0.1, 0.25, 0.5, 1, 1.5, 2, 3, 4, 5, 6, 7, 8])


@dataclass(frozen=True)
class BinnedColumn:
    """A column with its bins assigned, and the noisy count and variance of each bin."""

    column: DiscretizedColumn
    counts: Floats
    variances: Floats
    denoised_counts: Floats
    """Strictly positive estimates of the counts, with less noise."""


def bin_columns(
    histograms: list[NoisyHistogram], rules: Rules, *, bin_count: int, should_pool: Callable[[str], bool]
) -> list[BinnedColumn]:
    """Bin each histogram. `should_pool` says, by column name, whether rare levels share a bin.

    Numeric columns that rules link get fewer than `bin_count` bins if the rules would otherwise exceed the model's size
    limit.
    """
    linked_bin_count = bin_count
    while True:
        binned = [
            _bin_column(
                histogram,
                rules,
                bin_count=linked_bin_count if rules.is_linked(histogram.column.name) else bin_count,
                pool_rare_levels=should_pool(histogram.column.name),
            )
            for histogram in histograms
        ]
        if linked_bin_count == 1 or rules.is_within_size_limit([binned_column.column for binned_column in binned]):
            return binned
        linked_bin_count = linked_bin_count * 2 // 3


def _bin_column(histogram: NoisyHistogram, rules: Rules, *, bin_count: int, pool_rare_levels: bool) -> BinnedColumn:
    column, deviations = histogram.column, np.sqrt(histogram.variances)
    is_retained = rules.compute_allowed_slots(column)
    is_detected = histogram.counts > _PRESENCE_THRESHOLD_SDS * deviations
    is_retained[[OTHER_SLOT, MISSING_SLOT]] &= is_detected[[OTHER_SLOT, MISSING_SLOT]]
    denoised_counts = _denoise_counts(histogram.counts / deviations) * deviations
    if column.edges:
        denoised_counts[:-EXTRA_SLOT_COUNT] *= _compute_tail_weights(
            histogram.counts[:-EXTRA_SLOT_COUNT] > 3 * deviations[:-EXTRA_SLOT_COUNT]
        )
        groups = _group_adjacent_intervals(
            np.where(is_retained, denoised_counts, 0)[:-EXTRA_SLOT_COUNT], bin_count, 4 * deviations.max()
        )
    else:
        is_rare = pool_rare_levels & (denoised_counts < RARE_LEVEL_SDS * deviations)
        groups = [-1 if is_rare[slot] else slot for slot in range(len(column.levels))]

    bin_by_key: dict[Hashable, int] = {}
    keys = zip([*groups, "other", "missing", "undecided"], rules.classify_slots(column), strict=True)
    slot_bins = np.array(
        [
            bin_by_key.setdefault(key, len(bin_by_key)) if retained else -1
            for key, retained in zip(keys, is_retained, strict=True)
        ]
    )

    def sum_by_bin(values: Floats) -> Floats:
        return np.bincount(slot_bins[is_retained], values[is_retained]).astype(np.float64)

    weights = np.where(is_retained, denoised_counts / sum_by_bin(denoised_counts)[slot_bins], 1)
    binned = column.model_copy(update={"bins": tuple(slot_bins.tolist()), "weights": tuple(weights.tolist())})
    return BinnedColumn(
        binned, sum_by_bin(histogram.counts), sum_by_bin(histogram.variances), sum_by_bin(denoised_counts)
    )


def compute_default_bin_count(patient_count: float, noise_sd: float) -> int:
    """Return a bin count, from 3 to 48, at which two numeric columns' joint table stays above noise of `noise_sd`."""
    return int(np.clip(round(math.sqrt(patient_count / noise_sd) / 2), 3, 48))


def _denoise_counts(counts: Floats) -> Floats:
    """Return posterior means for unit-variance noise, under a prior that is fitted to the column's small counts.

    Clipping at zero would instead add a bias of 0.4 standard deviations to every empty slot.
    """
    is_small = counts < 6
    likelihood = np.exp(-((np.maximum(counts[is_small], -6)[:, None] - _PRIOR_SUPPORT) ** 2) / 2)
    prior = np.ones(len(_PRIOR_SUPPORT))
    for _ in range(50):
        posterior = likelihood * prior
        posterior /= posterior.sum(axis=1, keepdims=True)
        prior = posterior.sum(axis=0) + 0.1
    denoised = counts.copy()
    denoised[is_small] = posterior @ _PRIOR_SUPPORT
    return denoised


def _compute_tail_weights(is_significant: Mask) -> Floats:
    """Return weights that decay outside the span of significant intervals.

    Otherwise a wide range would fill with outliers.
    """
    slots, significant_slots = np.arange(len(is_significant)), np.flatnonzero(is_significant)
    if not len(significant_slots):
        return np.ones(len(is_significant))
    factors: Floats = 0.5 ** np.clip(np.maximum(significant_slots[0] - slots, slots - significant_slots[-1]) - 1, 0, 20)
    return factors


def _group_adjacent_intervals(counts: Floats, bin_count: int, min_count: float) -> list[int]:
    """Return a group index for each interval, so that groups have about equal counts.

    A heavy interval uses only one group.
    """
    target_count = float(counts.sum()) / bin_count
    for _ in range(20):
        target_count = max(np.minimum(counts, target_count).sum() / bin_count, min_count)
    groups, group, group_total = [], 0, 0.0
    for count, remaining in zip(counts, np.cumsum(counts[::-1])[::-1], strict=True):
        if group_total + count / 2 > target_count and min(group_total, remaining) > min_count / 2:
            group, group_total = group + 1, 0.0
        groups.append(group)
        group_total += count
    return groups
