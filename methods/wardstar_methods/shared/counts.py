"""Counts of patients by level or by bin, and the proportions derived from them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import BaseModel

from wardstar.data.cohorts.cohort import Mask
from wardstar.engine.federation import Federation
from wardstar.errors import InvalidInputError
from wardstar.exhibits import Cell
from wardstar.method import Estimate
from wardstar.spec.analysis import Analysis
from wardstar.typing import Floats
from wardstar_methods.shared.grouped_query import Contributions
from wardstar_methods.shared.groups import get_levels, to_cells
from wardstar_methods.shared.intervals import estimate_count, estimate_proportion, is_above_noise
from wardstar_methods.shared.patients import Codes, PatientTable
from wardstar_methods.shared.reporting import warn_if_significant

MISSING_LABEL = "(missing)"
MAX_CELLS = 20_000
"""The limit on a result's cells, summed over all groups."""


@dataclass(frozen=True)
class LevelCounts:
    """The measure that counts patients at each level of `column`. A last cell counts those with no level."""

    column: str | None = None
    level_count: int = 0

    @property
    def tables(self) -> list[tuple[int, float]]:
        """One table, with a cell per level and one for missing values."""
        return [(self.level_count + 1, 1.0)]

    @property
    def word_count(self) -> int:
        """The number of cells, each of which is one integer."""
        return self.level_count + 1

    def assign_cells(self, patients: PatientTable) -> Codes:
        """Return each patient's cell index."""
        return patients.compute_level_codes(self.column) if self.column else np.zeros_like(patients.group_codes)

    def compute_contributions(self, patients: PatientTable) -> Contributions:
        """Yield each patient's cell index, with a value of 1."""
        yield self.assign_cells(patients), 1.0

    def compute_exact_sums(self, patients: PatientTable) -> Floats:
        """Return the patient counts by group and cell."""
        width = patients.group_count * self.word_count
        counts = np.bincount(patients.group_codes * self.word_count + self.assign_cells(patients), minlength=width)
        return counts[:width].reshape(patients.group_count, -1).astype(np.float64)


@dataclass(frozen=True)
class BinCounts(LevelCounts):
    """The measure that counts patients in each bin of a numeric column.

    A bin includes its lower edge. The first and last bins also include the values beyond them.
    """

    column: str
    inner_edges: tuple[float, ...] = ()

    @classmethod
    def from_edges(cls, column: str, edges: Any) -> BinCounts:
        """Return the measure for the bins between consecutive `edges`."""
        return cls(column, len(edges) - 1, tuple(edges[1:-1]))

    def assign_cells(self, patients: PatientTable) -> Codes:
        """Return each patient's bin index, or `level_count` if they have no value."""
        values = patients.compute_values(self.column)
        return np.where(np.isnan(values), self.level_count, np.searchsorted(self.inner_edges, values, side="right"))


class Frequency(BaseModel):
    """A cell's count and its proportion of the row. Both are None if the cell is suppressed."""

    count: Estimate | None = None
    proportion: Estimate | None = None

    @property
    def table_cells(self) -> list[Cell]:
        """The table cells [count, proportion, low, high]."""
        return [round(self.count.estimate) if self.count else None, *to_cells(self.proportion)]


def estimate_frequencies(counts: Floats, noise_variance: float, suppressed: Mask) -> list[Frequency]:
    """Return the frequencies of one group's cells. `noise_variance` is that of each count."""
    total, other_noise_variance = counts.sum(), noise_variance * (len(counts) - 1)
    return [
        Frequency()
        if is_suppressed
        else Frequency(
            count=estimate_count(count, noise_variance),
            proportion=estimate_proportion(count, total - count, noise_variance, other_noise_variance)
            if total or noise_variance
            else None,
        )
        for count, is_suppressed in zip(counts.tolist(), suppressed, strict=True)
    ]


def warn_if_below_noise(federation: Federation, counts: Floats, noise_variance: float) -> None:
    """Warn if the total of a row of `counts` is not above its noise, so that its proportions cannot be estimated."""
    total_noise_variance = noise_variance * counts.shape[-1]
    if noise_variance and not all(is_above_noise(total, total_noise_variance) for total in counts.sum(-1).flat):
        federation.warn(
            "A group is too small to tell from the noise, so its proportions are blank and its counts noise."
        )


def validate_result_size(analysis: Analysis, by: str | None, cell_count: int) -> None:
    """Raise InvalidInputError if `cell_count` cells for each level of `by` exceed MAX_CELLS."""
    if cell_count * (len(get_levels(analysis.variables, by)) or 1) > MAX_CELLS:
        hint = "use fewer columns, levels or groups"
        raise InvalidInputError.for_field("params", f"the result would have more than {MAX_CELLS:,} cells; {hint}")


def warn_if_missing(federation: Federation, column: str, counts: Floats, noise_variance: float) -> None:
    """Warn about missing values of `column`, which the last cell in each row of `counts` counts.

    An exact analysis warns only if every value is missing, and gives no number, because the cell may be suppressed.
    """
    if federation.exact:
        if counts.any() and not counts[..., :-1].any():
            federation.warn(f"No patient has a usable `{column}`; check how it is coded, and its `levels` or `range`.")
    else:
        description = f"have no usable `{column}`; check how it is coded"
        warn_if_significant(
            federation, counts[..., -1].sum(), noise_variance * counts[..., -1].size, counts.sum(), description
        )
