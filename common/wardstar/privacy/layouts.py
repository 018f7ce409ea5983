"""Layouts: the shapes that a step's output may have. Sensitivity is enforced by layouts and nowhere else.

A layout is public: it depends on the analysis and the step's argument, never on the data.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from wardstar.errors import InvalidInputError, RefusalCode, SiteRefusedError

MAX_PATIENTS = 2**24
"""The limit on patients at one site. Encodings are sized so that a sum over this many cannot overflow."""

FixedPointArray = NDArray[np.signedinteger[Any]]
BLOCK_SIZE = 1 << 16
"""The number of values processed at a time, chosen so that they stay in the CPU cache."""


def validate_clip(clip: float) -> None:
    """Raise InvalidInputError unless `clip` is a number from 1e-12 to 1e12.

    Far below this range the squares in a norm underflow, so a row many times larger than `clip` would have norm zero.
    """
    if not (isinstance(clip, int | float) and 1e-12 <= clip <= 1e12):
        raise InvalidInputError.for_field("clip", "must be a number from 1e-12 to 1e12")


class Layout(Protocol):
    """The shape of a step's output, and the rule that bounds each patient's contribution to it.

    `scale` is the number of fixed-point units per unit of the real values.
    """

    @property
    def width(self) -> int:
        """The number of entries in the sum."""

    @property
    def resolution(self) -> float:
        """The largest acceptable value of one fixed-point unit."""

    def get_max_magnitude(self, scale: float) -> float:
        """Return the largest absolute value of an entry in one site's sum, in fixed-point units."""

    def get_sensitivity(self, scale: float) -> float:
        """Return the L2 sensitivity of the sum to one patient, in fixed-point units and including rounding."""

    def accumulate(
        self, output: Any, patient_count: int, scale: float, accumulator: FixedPointArray, exact: bool
    ) -> None:
        """Bound, quantize and sum a step's `output` into `accumulator`, which must start at zero."""


@dataclass(frozen=True)
class Rows:
    """One row of numbers per patient, as one array or in blocks, with each row clipped to an L2 norm of `clip`."""

    width: int
    clip: float = 1.0
    resolution: float = 2.0**-20

    def __post_init__(self) -> None:
        validate_clip(self.clip)

    def get_max_magnitude(self, scale: float) -> float:
        """Return the bound for MAX_PATIENTS patients, each at `clip` plus one unit of rounding."""
        return MAX_PATIENTS * (self.clip * scale + 1)

    def get_sensitivity(self, scale: float) -> float:
        """Return `clip` in fixed-point units, plus the largest norm of a row's rounding error."""
        return self.clip * scale + math.sqrt(self.width) / 2  # Rounding changes each entry by at most 0.5.

    def accumulate(
        self, output: Any, patient_count: int, scale: float, accumulator: FixedPointArray, exact: bool
    ) -> None:
        """Clip, round and add each row, treating a non-finite row as zero. If `exact`, round only the total."""
        blocks: Iterable[Any] = [output] if isinstance(output, np.ndarray) else output
        unrounded, row_count = np.zeros(self.width), 0
        for block in blocks:
            if block.ndim != 2 or block.shape[1] != self.width:
                raise ValueError(f"a step must give rows of {self.width} numbers")
            row_count += len(block)
            for start in range(0, len(block), rows_per_block := max(BLOCK_SIZE // self.width, 1)):
                rows = self._clip_rows(block[start : start + rows_per_block]) * scale
                if exact:
                    unrounded += np.ascontiguousarray(rows.T).sum(axis=1)
                else:
                    accumulator += np.rint(rows).astype(accumulator.dtype).sum(axis=0, dtype=accumulator.dtype)
        if row_count != patient_count:
            raise ValueError("a step must give one row for each patient")
        accumulator += np.rint(unrounded).astype(accumulator.dtype)

    def _clip_rows(self, block: NDArray[Any]) -> NDArray[np.float64]:
        rows = block.astype(np.float64)
        with np.errstate(over="ignore", invalid="ignore"):
            norms = np.sqrt(np.einsum("ij,ij->i", rows, rows))
        non_finite = ~np.isfinite(norms)
        rows[non_finite] = norms[non_finite] = 0
        rows *= (self.clip / np.maximum(norms, self.clip))[:, None]
        return rows


@dataclass(frozen=True)
class Entries:
    """Sparse rows as three arrays (patient, column, value), with each patient's row clipped to an L2 norm of `clip`.

    Entries whose column is out of range are ignored.
    """

    width: int
    clip: float = 1.0
    resolution: float = 2.0**-20

    def __post_init__(self) -> None:
        validate_clip(self.clip)

    def get_max_magnitude(self, scale: float) -> float:
        """Return the bound for MAX_PATIENTS patients at `clip` each."""
        return MAX_PATIENTS * self.clip * scale

    def get_sensitivity(self, scale: float) -> float:
        """Return `clip` in fixed-point units."""
        return self.clip * scale  # Entries are rounded towards zero, which adds no sensitivity.

    def accumulate(
        self, output: Any, patient_count: int, scale: float, accumulator: FixedPointArray, exact: bool
    ) -> None:
        """Merge a patient's entries in the same column, then clip and add each row. A non-finite row adds nothing."""
        patient, column, value = (np.ravel(part) for part in np.broadcast_arrays(*output))
        in_range = (column >= 0) & (column < self.width)
        keys, key_indices = np.unique(
            patient[in_range].astype(np.int64) * self.width + column[in_range], return_inverse=True
        )
        patient, column = np.divmod(keys, self.width)
        value = np.bincount(key_indices, value[in_range], len(keys))
        with np.errstate(over="ignore", invalid="ignore"):
            norms = np.sqrt(np.bincount(patient, value * value, patient_count))[patient]
            clipped = np.where(np.isfinite(norms), value * (self.clip / np.maximum(norms, self.clip)), 0)
        np.add.at(accumulator, column, (clipped * scale).astype(accumulator.dtype))


class Tally:
    """Precomputed counts of patients per cell, which a step can cache for a table that is queried repeatedly."""

    def __init__(self, cells: NDArray[Any], size: int) -> None:
        self.shape = cells.shape
        self.counts = np.bincount(cells[(cells >= 0) & (cells < size)], minlength=size)


@dataclass(frozen=True)
class Cells:
    """For each of several tables, one cell index per patient or a Tally of them. Out-of-range indices are ignored."""

    sizes: tuple[int, ...]
    resolution = 1.0

    @property
    def width(self) -> int:
        """The number of cells in all tables."""
        return sum(self.sizes)

    def get_max_magnitude(self, scale: float) -> float:
        """Return the count of a cell that holds MAX_PATIENTS patients, in fixed-point units."""
        return MAX_PATIENTS * scale

    def get_sensitivity(self, scale: float) -> float:
        """Return the norm of one count in each table, in fixed-point units."""
        return math.sqrt(len(self.sizes)) * scale

    def accumulate(
        self, output: Sequence[Any], patient_count: int, scale: float, accumulator: FixedPointArray, exact: bool
    ) -> None:
        """Write each table's counts to its slice of `accumulator`."""
        start = 0
        for cells, size in zip(output, self.sizes, strict=True):
            if cells.shape != (patient_count,):
                raise ValueError("a step must give one cell for each patient")
            tally = cells if isinstance(cells, Tally) else Tally(cells, size)
            accumulator[start : start + size] = tally.counts.reshape(size) * int(scale)
            start += size


@dataclass(frozen=True)
class Total:
    """One vector per site, with each entry within ±`bound`.

    It has no sensitivity bound, so it serves only exact analyses and outputs that a site has already made private.
    """

    width: int
    bound: float
    resolution: float = 2.0**-20

    def get_max_magnitude(self, scale: float) -> float:
        """Return `bound` in fixed-point units, plus one unit of rounding."""
        return self.bound * scale + 1

    def get_sensitivity(self, scale: float) -> float:
        """Raise ValueError, because one patient's effect on a total is unbounded."""
        raise ValueError("a site's total cannot be made private; use Rows, Entries or Cells")

    def accumulate(
        self, output: Any, patient_count: int, scale: float, accumulator: FixedPointArray, exact: bool
    ) -> None:
        """Round the site's total into `accumulator`. Raise SiteRefusedError if an entry is NaN or outside ±`bound`."""
        if output.shape != (self.width,):
            raise ValueError(f"a step must give {self.width} numbers")
        # `scale` is a power of two, so the multiplication is exact in both float32 and float64.
        precision = np.float32 if output.dtype == np.float32 and scale < 2.0**100 else np.float64
        scratch = np.empty(min(BLOCK_SIZE, self.width), precision)
        for start in range(0, self.width, BLOCK_SIZE):
            block = output[start : start + BLOCK_SIZE]
            if not (-self.bound <= float(block.min()) and float(block.max()) <= self.bound):
                raise SiteRefusedError(RefusalCode.OUT_OF_BOUNDS)
            scaled = np.multiply(block, scale, out=scratch[: len(block)], dtype=precision)
            np.rint(scaled, out=accumulator[start : start + BLOCK_SIZE], casting="unsafe")
