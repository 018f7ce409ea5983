"""The 95% normal quantile, and data-quality warnings based on noisy counts."""

import math
from statistics import NormalDist

from wardstar.engine.federation import Federation

Z_95 = NormalDist().inv_cdf(0.975)

UNDECIDED_WARNING = "were left out by `where` over a missing or unknown value; check its columns and levels"

_MIN_WARNING_FRACTION = 0.05


def warn_if_significant(
    federation: Federation, count: float, noise_variance: float, total_count: float, description: str
) -> None:
    """Warn that `count` of `total_count` patients match `description`, if the count is significant.

    A noisy count must exceed both 3.5 standard deviations of its noise and 5% of `total_count`. A nonzero exact count
    is always reported, but without its value if that is below `min_cohort`.
    """
    if federation.exact:
        if count >= 0.5:
            count_text = f"{count:,.0f}" if round(count) >= federation.min_cohort else "A few"
            federation.warn(f"{count_text} patient(s) {description}.")
    elif count > max(3.5 * math.sqrt(noise_variance), _MIN_WARNING_FRACTION * total_count):
        federation.warn(f"About {count:,.0f} patients {description}.")
