"""Aggregation of a cohort's rows to one record per patient, so that a patient with many rows counts once."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from wardstar.data.cohorts.cohort import Cohort, Mask
from wardstar.typing import Floats

Codes = NDArray[np.intp]

EXCLUSION_REASONS = ("incomplete", "ungrouped", "undecided")
"""The reasons why a patient is in no group. Their codes follow the group codes, in this order."""


class PatientTable:
    """One record per patient: the mean of a numeric column over their rows, and the first level of a categorical one.

    A patient's group is the combination of their first levels in `grouping`. Their rows with another level there are
    ignored. A patient who lacks a `required` column is in no group.
    """

    def __init__(
        self,
        cohort: Cohort,
        grouping: Sequence[str],
        required: Sequence[str],
        prior_estimates: Mapping[str, Floats] | None = None,
    ) -> None:
        self.prior_estimates = prior_estimates or {}
        """Estimates that the hub computed from an earlier private round."""
        self._cohort = cohort
        self._row_mask = np.ones(len(cohort.patient), bool)
        self._mean_cache: dict[str, Floats] = {}
        self.group_count = 1
        group_codes, ungrouped, incomplete = np.zeros(cohort.size, np.intp), *np.zeros((2, cohort.size), bool)
        for column in grouping:
            level_codes, level_count = self.compute_level_codes(column), self._count_levels(column)
            self._row_mask &= ~self._has_level(column) | (cohort.columns[column] == level_codes[cohort.patient])
            group_codes, self.group_count = group_codes * level_count + level_codes, self.group_count * level_count
            ungrouped |= level_codes == level_count
        for column in required:
            level_count = self._count_levels(column)
            incomplete |= (
                self.compute_level_codes(column) == level_count
                if level_count
                else np.isnan(self.compute_values(column))
            )
        for code, excluded in enumerate((incomplete, ungrouped, cohort.undecided), self.group_count):
            group_codes[excluded] = code
        self.group_codes: Codes = group_codes

    def compute_level_codes(self, column: str) -> Codes:
        """Return each patient's first level of `column`. The code after the last level means missing or unknown."""
        rows = np.flatnonzero(self._row_mask & self._has_level(column))
        first_rows = np.full(self._cohort.size, len(self._row_mask))
        np.minimum.at(first_rows, self._cohort.patient[rows], rows)
        codes: Codes = np.append(self._cohort.columns[column], self._count_levels(column))[first_rows]
        return codes

    def compute_values(self, column: str) -> Floats:
        """Return each patient's mean of `column`, or NaN if they have no value."""
        if column not in self._mean_cache:
            values = self._cohort.columns[column]
            usable = self._row_mask & ~np.isnan(values)
            with np.errstate(invalid="ignore"):
                means = self._cohort.per_patient(np.where(usable, values, 0)) / self._cohort.per_patient(usable)
            self._mean_cache[column] = means
        return self._mean_cache[column]

    def find_altered(self, columns: Sequence[str]) -> Mask:
        """Return the mask of patients who have a clipped value in `columns`, or rows that were dropped or ignored."""
        rows = np.logical_or.reduce([~self._row_mask, *(self._cohort.clipped[column] for column in columns)])
        return self._cohort.capped | (self._cohort.per_patient(rows) > 0)

    def find_off_bounds(self, column: str) -> list[Mask]:
        """Return the masks of `find_patients_off_bounds` for `column`, over the rows in use."""
        return find_patients_off_bounds(self._cohort, column, self._row_mask)

    def list_group_members(self) -> list[Codes]:
        """Return the patient indices of each group."""
        return [np.flatnonzero(self.group_codes == group) for group in range(self.group_count)]

    def _count_levels(self, column: str) -> int:
        return len(self._cohort.variables[column].levels or ())

    def _has_level(self, column: str) -> Mask:
        codes = self._cohort.columns[column]
        return (codes >= 0) & (codes < self._count_levels(column))


def find_patients_off_bounds(cohort: Cohort, column: str, rows: Mask) -> list[Mask]:
    """Return three masks over patients, from their values of `column` in the selected `rows`.

    They mark those with a value above the lower bound of its range, those with one below the upper bound, and those
    with both.
    """
    values, (low, high) = cohort.columns[column], cohort.variables[column].range or (-np.inf, np.inf)
    above, below = (cohort.per_patient(rows & side) > 0 for side in (values > low, values < high))
    return [above, below, above & below]
