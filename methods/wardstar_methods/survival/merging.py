"""Merging of one group's histogram cells until none holds a small count.

Merging is idempotent. Anything published from its output could therefore have come from a cohort with no small count,
so no small count can be derived.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from wardstar.typing import Floats
from wardstar_methods.survival.steps import CENSORED, EVENT

Indices = NDArray[np.intp]


def compute_merge_targets(patient_counts: Floats, min_count: int, report_indices: Sequence[int] = ()) -> Indices:
    """Return, for each cell by outcome and time, the flat index of the cell into which it is merged.

    `patient_counts` must sum to at least `min_count`. `report_indices` are the grid indices at which the curve will be
    read.
    """
    grid_size = patient_counts.shape[1]
    times = np.arange(grid_size)
    event_targets = _pool_counts(patient_counts[EVENT], min_count, report_indices)

    # As on the original grid, patients censored in the second half of a merged step stay at risk until its end.
    censoring_targets = times.copy()
    occupied = np.flatnonzero(patient_counts[EVENT])
    ends, first_indices = np.unique(event_targets[occupied], return_index=True)
    for start, end in zip(occupied[first_indices], ends, strict=True):
        if end < grid_size:
            censoring_targets[(start + end + 1) // 2 : end] = end
    censoring_counts = np.bincount(censoring_targets, patient_counts[CENSORED], grid_size)
    pool_medians = _move_pools_to_median(_pool_counts(censoring_counts, min_count), censoring_counts)
    censoring_targets = pool_medians[censoring_targets]

    censored = np.bincount(censoring_targets, patient_counts[CENSORED], grid_size + 1)
    events = np.bincount(event_targets, patient_counts[EVENT], grid_size + 1)
    last_index = grid_size - 1
    if events[grid_size] or censored[grid_size]:
        # The remainder is too small to publish, so the curve ends at a time when enough patients remain to conceal it.
        survivors = patient_counts.sum() - np.cumsum(events + censored) + censored
        can_end = events > 0 if events[grid_size] else events + censored > 0
        # A report time also qualifies if some follow-up reaches it and no earlier event is in the remainder.
        is_complete = np.cumsum(patient_counts[EVENT] * (event_targets == grid_size)) == 0
        can_end[:grid_size] |= (
            np.isin(times, report_indices) & is_complete & (times <= np.flatnonzero(patient_counts.sum(0))[-1])
        )
        last_index = int(np.flatnonzero((can_end & (survivors >= min_count))[:grid_size]).max(initial=-1))
    cutoff = max(last_index, 0)
    return np.stack(
        [
            np.minimum(censoring_targets, cutoff),
            np.where(event_targets <= last_index, grid_size + event_targets, cutoff),
        ]
    )


def merge_cells(cells: Floats, targets: Indices) -> Floats:
    """Return `cells` with each value added to the cell at its flat index in `targets`."""
    return np.bincount(targets.ravel(), cells.ravel(), cells.size).reshape(cells.shape).astype(np.float64)


def _move_pools_to_median(targets: Indices, counts: NDArray[np.integer | np.floating]) -> Indices:
    """Move each pool of censorings to its median time. At its last time, the extra time at risk would inflate survival.

    The last pool is not moved. Otherwise the curve could fall to 0 although some patients outlived every event.
    """
    pool_sizes = np.bincount(targets, counts)
    cumulative_sizes = np.cumsum(pool_sizes)
    median_times = np.searchsorted(np.cumsum(counts), cumulative_sizes - pool_sizes / 2)
    return np.where(cumulative_sizes[targets] < cumulative_sizes[-1], median_times[targets], targets)


def _pool_counts(counts: NDArray[np.number], min_count: int, report_indices: Sequence[int] = ()) -> Indices:
    """Return, for each time, the last time of its pool. A pool closes when it holds at least `min_count` patients.

    Counts pending at a report time join the last pool closed since the previous report time, which is extended to them.
    Times after the last pool map to `len(counts)`.
    """
    ends: list[int] = []
    pending_count, occupied = 0.0, np.flatnonzero(counts)
    *segments, last_segment = np.split(occupied, np.searchsorted(occupied, sorted(report_indices), side="right"))
    for segment in (*segments, last_segment):
        previous_pool_count = len(ends)
        for time in segment:
            if (pending_count := pending_count + float(counts[time])) >= min_count:
                ends.append(int(time))
                pending_count = 0
        if segment is not last_segment and len(ends) > previous_pool_count:
            ends[-1], pending_count = int(segment[-1]), 0
    return np.array([*ends, len(counts)])[np.searchsorted(ends, np.arange(len(counts)))]
