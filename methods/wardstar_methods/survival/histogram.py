"""Hub-side queries for the pooled histogram from which survival curves and tests are computed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from wardstar.data.cohorts.cohort import Mask
from wardstar.engine.federation import Federation
from wardstar.typing import Floats
from wardstar_methods.shared.multiword_sum import decode_fractions
from wardstar_methods.shared.reporting import UNDECIDED_WARNING, warn_if_significant
from wardstar_methods.shared.suppression import find_suppressed_cells
from wardstar_methods.shared.weighted import compute_effective_sample_size
from wardstar_methods.survival import steps
from wardstar_methods.survival.params import SurvivalParams
from wardstar_methods.survival.steps import EVENT

_SUMMARY_SHARE = 0.05
_STRIDES = (1, 2, 3, 4, 5, 10, 15, 20, 25)
_MIN_STEP_COUNT = 8
_TAIL_FRACTION = 0.05
_MIN_AT_RISK_Z_SCORE = 3
"""A number at risk is used as a denominator only if it exceeds this many standard deviations of its noise."""


@dataclass(frozen=True)
class SurvivalHistogram:
    """Sums of patients' weights. Each array but `grid` is indexed by outcome and time, after an optional group axis."""

    grid: Floats
    weights: Floats
    squared_weights: Floats
    """The sum of squared weights in each cell, which is its sampling variance."""
    noise_variances: Floats
    """The noise variance of each cell."""

    def __getitem__(self, groups: int | list[int]) -> SurvivalHistogram:
        return SurvivalHistogram(
            self.grid, self.weights[groups], self.squared_weights[groups], self.noise_variances[groups]
        )

    def pool_groups(self) -> SurvivalHistogram:
        """Return the histogram summed over its groups."""
        return SurvivalHistogram(
            self.grid, self.weights.sum(0), self.squared_weights.sum(0), self.noise_variances.sum(0)
        )

    @property
    def events(self) -> Floats:
        """The weighted number of events at each time."""
        return self.weights[..., EVENT, :]

    @property
    def at_risk(self) -> Floats:
        """The weighted number at risk at each time."""
        return compute_tail_sums(self.weights.sum(-2))

    @property
    def reliable_step_count(self) -> int:
        """For a single group, the number of leading grid times at which the number at risk is above its noise."""
        is_reliable = self.at_risk > _MIN_AT_RISK_Z_SCORE * np.sqrt(compute_tail_sums(self.noise_variances.sum(-2)))
        return int(np.logical_and.accumulate(is_reliable).sum())


def compute_tail_sums(by_time: Floats) -> Floats:
    """Return the sum of each entry and all later ones, along the last axis."""
    return np.cumsum(by_time[..., ::-1], -1)[..., ::-1]


def query_exact_histogram(
    federation: Federation, params: SurvivalParams, subdivisions: int = 1
) -> tuple[SurvivalHistogram, Floats]:
    """Return the exact histogram and the unweighted patient count of each cell. Enforce the minimum cohort size."""
    _query_summary(federation, params)
    grid, grid_spec = _build_grid_spec(federation, params, subdivisions=subdivisions)
    if params.weights:
        summed = federation.sum(steps.exact_weighted_step, grid_spec, share=1 - _SUMMARY_SHARE).values
        patient_counts, weights, squares = np.array(decode_fractions(summed), float).reshape(3, -1, 2, len(grid))
    else:
        summed = federation.sum(steps.unweighted_step, grid_spec, share=1 - _SUMMARY_SHARE).values
        patient_counts = weights = squares = summed.reshape(-1, 2, len(grid))
    federation.require_cohort(patient_counts.sum())
    max_weight = params.get_max_weight(federation.variables)
    histogram = SurvivalHistogram(grid, weights * max_weight, squares * max_weight**2, np.zeros_like(weights))
    if patient_counts.any() and not patient_counts[..., :-1].any() and not patient_counts[:, EVENT].any():
        federation.warn(
            f"Everyone is censored at {grid[-1]:g}; give a range of `{params.time}`, in the same unit as its values."
        )
    if not params.step:
        _warn_if_coarse(federation, params, histogram)
    return histogram, patient_counts


def select_reportable_groups(
    federation: Federation, params: SurvivalParams, histogram: SurvivalHistogram
) -> dict[str, int]:
    """Return the index, by name, of each group that an exact result may show, and warn about the others.

    Further groups are suppressed if the total would reveal a small one.
    """
    names = params.get_group_names(federation.variables)
    effective_sizes = np.array(
        list(
            map(
                compute_effective_sample_size,
                histogram.weights.sum((1, 2)),
                histogram.squared_weights.sum((1, 2)),
                strict=True,
            )
        )
    )
    suppressed = find_suppressed_cells(effective_sizes, federation.min_cohort)
    if suppressed.any():
        qualifier = " in effect, given its weights" * bool(params.weights)
        federation.warn(
            f"Left out: {_format_names(names, suppressed)}. "
            f"A group of fewer than {federation.min_cohort} patients{qualifier} is "
            "withheld, with others from which it could be worked out; use fewer groups, or give an epsilon."
        )
    if (empty := ~suppressed & (effective_sizes == 0)).any():
        federation.warn(f"Left out, with no patients: {_format_names(names, empty)}.")
    return {name: index for index, name in enumerate(names) if effective_sizes[index] and not suppressed[index]}


def _format_names(names: Sequence[str], selected: Mask) -> str:
    return ", ".join(f"`{name}`" for name in compress(names, selected))


def query_private_histogram(federation: Federation, params: SurvivalParams) -> SurvivalHistogram:
    """Return a noisy histogram, on a grid whose resolution is chosen from a first, low-budget summary round."""
    grid, grid_spec = _build_grid_spec(
        federation, params, *_choose_grid_resolution(federation, params, *_query_summary(federation, params))
    )
    release = federation.sum(
        steps.weighted_step if params.weights else steps.unweighted_step, grid_spec, share=1 - _SUMMARY_SHARE
    )
    scales = steps.WEIGHT_SCALES if params.weights else np.ones((1, 1))
    sums = (release.values.reshape(grid_spec["cells"], -1).T / scales).reshape(len(scales), -1, 2, len(grid))
    weights, squares = sums[0], sums[-1].copy()
    noise_variances = np.full_like(weights, release.variance / scales[0, 0] ** 2)
    for cells in (weights, squares, noise_variances):
        # Move events at the first grid time to the next one, so that the curve starts at exactly 1 despite the noise.
        cells[:, EVENT, 1] += cells[:, EVENT, 0]
        cells[:, EVENT, 0] = 0
    max_weight = params.get_max_weight(federation.variables)
    histogram = SurvivalHistogram(
        grid, weights * max_weight, np.maximum(squares, 0) * max_weight**2, noise_variances * max_weight**2
    )
    _warn_if_coarse(federation, params, histogram)
    return histogram


def _warn_if_coarse(federation: Federation, params: SurvivalParams, histogram: SurvivalHistogram) -> None:
    pooled, grid = histogram.pool_groups(), histogram.grid
    if pooled.reliable_step_count and pooled.weights[:, :2].sum() > 0.7 * pooled.at_risk[0] and len(grid) > 2:
        federation.warn(
            f"Most follow-up ends within the grid's first step, at {grid[1]:g}, which makes the result rough; "
            f"narrow the range of `{params.time}`, or give a smaller `step`."
        )


def _query_summary(federation: Federation, params: SurvivalParams) -> tuple[Floats, float]:
    """Run the summary round and warn about data quality.

    Return the sums of squared weights by time bin, and the noise variance that a cell of the histogram will have.
    """
    release = federation.sum(steps.summary_step, share=_SUMMARY_SHARE)
    flag_counts, squared_weights = np.split(release.values / steps.SUMMARY_SCALES, [3])
    names = ", ".join(f"`{name}`" for name in (params.time, params.event, params.by, params.weights) if name)
    descriptions = (
        f"have several rows, of which the first complete one was used, or `{params.time}` below its range"
        + f", or `{params.weights}` clipped to its own" * bool(params.weights),
        f"have no row with usable {names} and are left out; check how these are coded",
        UNDECIDED_WARNING,
    )
    for count, scale, description in zip(flag_counts, steps.SUMMARY_SCALES[:3], descriptions, strict=True):
        warn_if_significant(
            federation, count, release.variance / scale**2, squared_weights.sum() + flag_counts[1:].sum(), description
        )
    return squared_weights, release.variance * _SUMMARY_SHARE / (1 - _SUMMARY_SHARE)


def _choose_grid_resolution(
    federation: Federation, params: SurvivalParams, squared_weights: Floats, noise_variance: float
) -> tuple[int, int]:
    """Return the stride and the number of halvings of the private grid.

    Every step adds noise. The number of steps grows with the square root of the cohort size, so the relative noise
    still decreases.
    """
    affordable_step_count = (
        squared_weights.sum() / len(params.get_group_names(federation.variables)) / (2 * noise_variance)
    )
    target_step_count = math.sqrt(_MIN_STEP_COUNT * max(affordable_step_count, _MIN_STEP_COUNT))
    # With a wide range, concentrate the steps on the part of it in which most follow-up ends.
    halvings = int(
        np.logical_and.accumulate(np.cumsum(squared_weights[:-1]) < _TAIL_FRACTION * squared_weights.sum()).sum()
    )
    max_step_count = (len(params.build_grid(federation.variables)) - 1) / 2**halvings
    return min(_STRIDES, key=lambda stride: abs(math.log(max_step_count / stride / target_step_count))), halvings


def _build_grid_spec(
    federation: Federation, params: SurvivalParams, stride: int = 1, halvings: int = 0, subdivisions: int = 1
) -> tuple[Floats, steps.GridSpec]:
    grid = params.build_grid(federation.variables, stride, halvings, subdivisions)
    cell_count = len(params.get_group_names(federation.variables)) * 2 * len(grid)
    return grid, steps.GridSpec(stride=stride, halvings=halvings, parts=subdivisions, cells=cell_count)


def describe_grid(params: SurvivalParams, grid: Floats) -> str:
    """Return the sentences of a methods paragraph about row selection, the time grid and any weights."""
    return (
        f"Each patient's first complete row was used. Times lay on a public grid of {len(grid) - 1:,} steps from "
        f"{grid[0]:g} to {grid[-1]:g}: an event counted at the end of its step, a censoring at the nearest time on "
        f"the grid, and follow-up was censored at {grid[-1]:g}."
    ) + (f" Patients were weighted by `{params.weights}`, which was taken as known." if params.weights else "")
