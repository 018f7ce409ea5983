"""The only layout whose sensitivity is not enforced, for sums that are clipped in the sandbox of user code."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from wardstar.privacy.layouts import BLOCK_SIZE, MAX_PATIENTS, FixedPointArray, validate_clip

_FLOAT32_MARGIN = 1.001
"""A factor that covers the error of clipping and summing in float32."""


@dataclass(frozen=True)
class Declared:
    """One vector per site, with a declared but unenforced L2 sensitivity of `clip` to one patient."""

    width: int
    clip: float
    resolution: float = 2.0**-20

    def __post_init__(self) -> None:
        validate_clip(self.clip)

    def get_max_magnitude(self, scale: float) -> float:
        """Return the bound for MAX_PATIENTS patients at `clip` each, plus one unit of rounding."""
        return MAX_PATIENTS * self.clip * scale + 1

    def get_sensitivity(self, scale: float) -> float:
        """Return `clip` in fixed-point units, with margins for float32 error and rounding."""
        # The totals with and without a patient each have a rounding error of up to 0.5 per entry.
        return _FLOAT32_MARGIN * self.clip * scale + math.sqrt(self.width)

    def accumulate(
        self, output: Any, patient_count: int, scale: float, accumulator: FixedPointArray, exact: bool
    ) -> None:
        """Round the site's total into `accumulator`, replacing NaN with zero and clamping each entry to the bound."""
        if output.shape != (self.width,):
            raise ValueError(f"a step must give {self.width} numbers")
        bound = MAX_PATIENTS * self.clip
        for start in range(0, self.width, BLOCK_SIZE):
            block = np.clip(np.nan_to_num(output[start : start + BLOCK_SIZE].astype(np.float64)), -bound, bound)
            np.rint(block * scale, out=accumulator[start : start + BLOCK_SIZE], casting="unsafe")
