"""The Gaussian and exponential mechanisms, shared by the hub and the sites."""

import math
from collections.abc import Callable

import numpy as np

from wardstar.errors import AnalysisFailedError
from wardstar.privacy.accounting import require_positive
from wardstar.privacy.fixed_point import FixedPointEncoding
from wardstar.privacy.layouts import FixedPointArray
from wardstar.privacy.noise import NoiseSource
from wardstar.typing import Floats

Score = Callable[[Floats], Floats]


def add_noise(values: FixedPointArray, encoding: FixedPointEncoding, noise: NoiseSource) -> None:
    """Add one draw of discrete Gaussian noise with `encoding.sigma` to each of `values`, in place."""
    values += noise.sample_gaussian(encoding.sigma, len(values)).astype(values.dtype)


def select_candidate(scores: Floats, sensitivity: float, rho: float | None, noise: NoiseSource) -> int:
    """Return the index that the exponential mechanism selects at cost `rho`, or the argmax if `rho` is None.

    Raise AnalysisFailedError if a score is not finite.
    """
    require_positive("sensitivity", sensitivity)
    if not np.isfinite(scores).all():
        raise AnalysisFailedError("a score is not finite, so no choice can be released")
    return int(np.argmax(scores)) if rho is None else noise.sample_index(scores, sensitivity / math.sqrt(2 * rho))
