"""A layout for the gradients of dense layers, which clips and sums them without materializing per-patient gradients."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from wardstar.privacy.layouts import MAX_PATIENTS, FixedPointArray, validate_clip
from wardstar.typing import Floats

Factors = tuple[Floats, Floats]
"""Two matrices with one row per record. A record contributes the outer product of its two rows."""

_RIGHT_SCALE = 2.0**12
"""Fixed-point units per unit of a right factor, suitable for values near 1."""
_MAX_CANCELLATION_FACTOR = 32
"""The norms of a patient's records sum to at most this multiple of `clip`, even if the records cancel each other."""
_MAX_RECORDS_PER_PRODUCT = 256
"""The sum of this many records' products stays below 2^53, where float64 represents every integer exactly."""


@dataclass(frozen=True)
class Products:
    """For each patient, several matrices that are sums of outer products, jointly clipped to an L2 norm of `clip`.

    A step returns blocks of records as (patient, [(left, right), …]), sorted by patient, with no patient in two blocks.
    Both factors are rounded to integers first, so the sum has no floating-point error through which one patient could
    change the contributions of others.
    """

    shapes: tuple[tuple[int, int], ...]
    clip: float = 1.0

    def __post_init__(self) -> None:
        validate_clip(self.clip)

    @property
    def width(self) -> int:
        """The number of entries in all matrices."""
        return sum(left * right for left, right in self.shapes)

    @property
    def resolution(self) -> float:
        """A fixed fraction of `clip`, so that rounding is negligible at any `clip`."""
        return self.clip * 2.0**-24

    def get_max_magnitude(self, scale: float) -> float:
        """Return the bound for MAX_PATIENTS patients at `clip` each."""
        return MAX_PATIENTS * self.clip * scale

    def get_sensitivity(self, scale: float) -> float:
        """Return `clip` in fixed-point units. Clipping already leaves room for the rounding error."""
        return self.clip * scale

    def accumulate(
        self,
        output: Iterable[tuple[NDArray[np.intp], Sequence[Factors]]],
        patient_count: int,
        scale: float,
        accumulator: FixedPointArray,
        exact: bool,
    ) -> None:
        """Clip and round each block's factors, and add their products. Raise ValueError for a malformed block."""
        last_patient = -1
        for patient, factors in output:
            expected = [((len(patient), left), (len(patient), right)) for left, right in self.shapes]
            if [(left.shape, right.shape) for left, right in factors] != expected:
                raise ValueError(f"a step must give a pair of factors for each of {self.shapes}")
            if not len(patient):
                continue
            if patient[0] <= last_patient or (np.diff(patient) < 0).any():
                raise ValueError("a step must give its records in order of patient, each patient in one block")
            last_patient, start = patient[-1], 0
            with np.errstate(all="ignore"):
                quantized = self._clip_and_quantize(patient, factors, scale)
            for left, right in quantized:
                total = accumulator[start : (start := start + left.shape[1] * right.shape[1])]
                for offset in range(0, len(patient), _MAX_RECORDS_PER_PRODUCT):
                    records = slice(offset, offset + _MAX_RECORDS_PER_PRODUCT)
                    total += (left[records].T @ right[records]).astype(accumulator.dtype).ravel()

    def _clip_and_quantize(self, patient: NDArray[np.intp], factors: Sequence[Factors], scale: float) -> list[Factors]:
        lefts = [np.asarray(left, np.float64) for left, _ in factors]
        rights = [np.multiply(right, _RIGHT_SCALE, dtype=np.float64) for _, right in factors]
        starts = np.flatnonzero(np.diff(patient, prepend=-1))
        counts = np.diff(starts, append=len(patient))
        squares, rounding_error = np.zeros((2, len(patient)))
        for left, right in zip(lefts, rights, strict=True):
            right_squares = _compute_row_squared_norms(np.rint(right, out=right))
            squares += _compute_row_squared_norms(left) * right_squares
            rounding_error += left.shape[1] / 4 * right_squares  # Rounding changes each left entry by at most 0.5.
        norm_sums, rounding_error = np.add.reduceat(np.sqrt([squares, rounding_error]), starts, axis=1)

        norms = norm_sums.copy()
        # Group patients by their record count, rounded up to a power of four, so that there are few batches.
        groups = np.ceil(np.log2(counts) / 2)
        for group in range(1, int(groups.max()) + 1):
            if len(members := np.flatnonzero(groups == group)):
                offsets = np.arange(counts[members].max())
                is_valid = offsets < counts[members, None]
                records, summed = starts[members, None] + offsets * is_valid, np.zeros(len(members))
                for left, right in zip(lefts, rights, strict=True):
                    summed += _compute_product_squared_norms(left[records] * is_valid[:, :, None], right[records])
                norms[members] = np.sqrt(np.maximum(summed, 0))

        # The margin covers floating-point error in the norms.
        max_norm = self.clip * scale * (1 - 1e-6) - rounding_error
        factor = np.minimum(max_norm / np.maximum(norms, norm_sums / _MAX_CANCELLATION_FACTOR), scale / _RIGHT_SCALE)
        factor = np.repeat(np.where(np.isfinite(norm_sums) & (factor > 0), factor, 0), counts)
        lefts = [np.rint(left * factor[:, None]) for left in lefts]
        if not factor.all():
            for matrix in (*lefts, *rights):
                matrix[factor == 0] = 0
        return list(zip(lefts, rights, strict=True))


def _compute_row_squared_norms(matrix: Floats) -> Floats:
    squares: Floats = np.einsum("ij,ij->i", matrix, matrix)
    return squares


def _compute_product_squared_norms(left: Floats, right: Floats) -> Floats:
    """Return each patient's squared norm of leftᵀ·right, from Gram matrices if that is cheaper than the product."""
    patient_count, record_count, output_count = left.shape
    if record_count * (output_count + right.shape[2]) < output_count * right.shape[2]:
        squares: Floats = np.einsum("prs,prs->p", left @ left.mT, right @ right.mT)
        return squares
    return _compute_row_squared_norms((left.mT @ right).reshape(patient_count, -1))
