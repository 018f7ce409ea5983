"""A layout for statistics by group, in which additional groups cost neither privacy nor time."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from wardstar.privacy.layouts import MAX_PATIENTS, FixedPointArray


@dataclass(frozen=True)
class Grouped:
    """Each patient belongs to one group, and adds a value within ±1 to one cell of each of that group's tables.

    A patient whose group is `groups + i` adds only to the i-th of the `spare` counts at the end. Other out-of-range
    groups and cells are ignored. A step returns the patients' groups, and (cells, values) for each table.
    """

    groups: int
    sizes: tuple[int, ...]
    """The number of cells per group in each table."""
    weights: tuple[float, ...]
    """The factor by which each table's values are multiplied."""
    spare: int
    resolution = 2.0**-20

    @property
    def width(self) -> int:
        """The number of cells in all groups' tables, plus `spare`."""
        return self.groups * sum(self.sizes) + self.spare

    def get_max_magnitude(self, scale: float) -> float:
        """Return MAX_PATIENTS times the sensitivity."""
        return MAX_PATIENTS * self.get_sensitivity(scale)

    def get_sensitivity(self, scale: float) -> float:
        """Return the L2 norm of `weights`, or 1 for a spare count if that is larger, in fixed-point units."""
        # Values are rounded towards zero, which adds no sensitivity.
        return max(math.hypot(*self.weights), 1) * scale

    def accumulate(
        self, output: Any, patient_count: int, scale: float, accumulator: FixedPointArray, exact: bool
    ) -> None:
        """Clamp, weight and add each patient's values. Raise ValueError if the sum is `exact`."""
        if exact:
            # Without noise, values that depend on the hub's argument could identify a patient.
            raise ValueError("this layout serves private sums only")
        group, tables = output
        if group.shape != (patient_count,):
            raise ValueError("a step must give one group for each patient")
        has_group, start = (group >= 0) & (group < self.groups), 0
        for (cells, values), size, weight in zip(tables, self.sizes, self.weights, strict=True):
            is_counted = has_group & (cells >= 0) & (cells < size) & ~np.isnan(values)
            quantized = (np.where(is_counted, np.clip(values, -1, 1), 0) * (weight * scale)).astype(accumulator.dtype)
            np.add.at(accumulator, np.where(is_counted, group * sum(self.sizes) + start + cells, 0), quantized)
            start += size
        for spare_index in range(self.spare):
            spare_count = np.count_nonzero(group == self.groups + spare_index)
            accumulator[self.width - self.spare + spare_index] = spare_count * int(scale)
