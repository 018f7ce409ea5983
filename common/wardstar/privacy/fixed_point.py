"""The fixed-point encoding of one sum, which the hub and each site derive from public parameters alone."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from wardstar.errors import InvalidInputError
from wardstar.privacy.layouts import FixedPointArray, Layout

MAX_WIDTH = 250_000_000

_NOISE_HEADROOM_SIGMAS = 40
"""The headroom for noise, in standard deviations. The noise exceeds it with a probability below 1e-340."""

_MIN_SIGMA = 4
"""From this σ on, a sum of discrete Gaussians is within 1e-50 of a discrete Gaussian (Kairouz, Liu and Steinke 2021).
"""


@dataclass(frozen=True)
class FixedPointEncoding:
    """The integer width, scale and noise parameters of one sum."""

    bits: int
    scale: float
    """Fixed-point units per unit of the real values. It is a power of two."""
    sigma: float
    """The standard deviation of one noise draw, in fixed-point units."""
    draw_count: int

    @classmethod
    def from_layout(
        cls, layout: Layout, site_count: int, rho: float | None = None, honest_site_count: int | None = None
    ) -> Self:
        """Return the finest encoding that cannot overflow, in 32 bits if they suffice, else in 64.

        `rho` is None for a sum without noise. With `honest_site_count`, every site draws a noise share, and that many
        shares have the full variance. Raise InvalidInputError if the width is out of range or 64 bits do not suffice.
        """
        if not 0 < layout.width <= MAX_WIDTH:
            raise InvalidInputError(f"a sum has from 1 to {MAX_WIDTH:,} entries, not {layout.width:,}")
        draw_count = 0 if rho is None else site_count if honest_site_count else 1

        def compute_sigma(scale: float) -> float:
            if not rho:
                return 0.0
            # The margin covers floating-point error in the clipping and in this expression.
            return layout.get_sensitivity(scale) / math.sqrt(2 * rho * (honest_site_count or 1)) * (1 + 1e-9)

        def compute_max_magnitude(scale: float) -> float:
            noise_headroom = _NOISE_HEADROOM_SIGMAS * compute_sigma(scale) * math.sqrt(draw_count)
            return site_count * layout.get_max_magnitude(scale) + noise_headroom

        scale = 2.0 ** math.ceil(-math.log2(layout.resolution))
        while draw_count and compute_sigma(scale) < _MIN_SIGMA and compute_max_magnitude(scale) < 2**63:
            scale *= 2
        for bits in (32, 64):
            if compute_max_magnitude(scale) < 2 ** (bits - 1):
                while compute_max_magnitude(2 * scale) < 2 ** (bits - 1):
                    scale *= 2
                return cls(bits, scale, compute_sigma(scale), draw_count)
        raise InvalidInputError("the sum and its noise do not fit 64 bits; use a less extreme epsilon or range")

    @property
    def dtype(self) -> np.dtype[np.signedinteger[Any]]:
        """The little-endian signed integer type of the encoded values."""
        return np.dtype(f"<i{self.bits // 8}")

    @property
    def variance(self) -> float:
        """The variance of the noise in each entry of the released sum, in real units."""
        return self.draw_count * (self.sigma / self.scale) ** 2


def dequantize(encoded: FixedPointArray, scale: float, dtype: DTypeLike = np.float64) -> NDArray[Any]:
    """Convert fixed-point `encoded` values to real values of `dtype`, by dividing by `scale`."""
    values: NDArray[Any] = np.multiply(encoded, 1 / scale, dtype=dtype, casting="unsafe")
    return values
