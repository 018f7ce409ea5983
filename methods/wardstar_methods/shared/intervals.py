"""95% confidence intervals that remain valid with a noisy denominator, and functions that combine them."""

import math

from wardstar.method import Estimate
from wardstar_methods.shared.reporting import Z_95


def clip_estimate(
    value: float, std_error: float, interval: tuple[float, float], bounds: tuple[float, float]
) -> Estimate:
    """Return an estimate whose value and interval are clipped to `bounds`.

    Noise can move `value` outside `bounds`. The interval then extends at least 1.96 standard errors inwards from the
    nearest bound.
    """
    if value < bounds[0]:
        interval = interval[0], max(interval[1], bounds[0] + Z_95 * std_error)
    elif value > bounds[1]:
        interval = min(interval[0], bounds[1] - Z_95 * std_error), interval[1]
    value, low, high = (min(max(number, bounds[0]), bounds[1]) for number in (value, *interval))
    return Estimate(estimate=value, std_error=std_error, interval=(min(low, value), max(high, value)))


def make_uninformative_estimate(low: float, high: float, value: float | None = None) -> Estimate:
    """Return an estimate whose interval is all of [low, high]. `value` defaults to the midpoint."""
    midpoint, radius = (low + high) / 2, (high - low) / 2
    return Estimate(estimate=midpoint if value is None else value, std_error=radius, interval=(low, high))


def is_uninformative(estimate: Estimate) -> bool:
    """Return whether `estimate` is only the midpoint of a range, as from `make_uninformative_estimate`."""
    low, high = estimate.interval
    return low < high and (estimate.estimate, estimate.std_error) == ((low + high) / 2, (high - low) / 2)


def estimate_count(count: float, noise_variance: float) -> Estimate:
    """Return the estimate of a count in this cohort. Its interval covers the noise only, with no sampling error."""
    std_error = math.sqrt(noise_variance)
    return clip_estimate(count, std_error, (count - Z_95 * std_error, count + Z_95 * std_error), (0, math.inf))


def is_above_noise(total: float, noise_variance: float) -> bool:
    """Return whether `total` exceeds 2.5 standard deviations of its noise, and so can serve as a denominator."""
    return total > 2.5 * math.sqrt(noise_variance)


def inflate_variance(sum_of_squares: float, noise_variance: float) -> float:
    """Return a noisy sum of squares, floored at 0 and raised by half a standard deviation of its noise.

    An underestimated variance loses more coverage than an equally overestimated one gains.
    """
    return max(sum_of_squares, 0) + math.sqrt(noise_variance) / 2


def compute_fieller_interval(
    numerator: float, denominator: float, numerator_variance: float, denominator_variance: float, covariance: float = 0
) -> tuple[float, float]:
    """Return Fieller's interval for `numerator / denominator`. The denominator must be significantly above 0."""
    quadratic = denominator**2 - Z_95**2 * denominator_variance
    return _solve_quadratic(
        quadratic, numerator * denominator - Z_95**2 * covariance, numerator**2 - Z_95**2 * numerator_variance
    )


def estimate_proportion(
    successes: float, failures: float, success_noise: float, failure_noise: float, weight: float = 1.0
) -> Estimate:
    """Estimate `successes / (successes + failures)` with Wilson's interval, widened for the noise.

    `success_noise` and `failure_noise` are noise variances. The sampling variance is `weight` times the binomial
    variance. The estimate is uninformative if the total is not above its noise.
    """
    total = successes + failures
    if not is_above_noise(total, success_noise + failure_noise):
        return make_uninformative_estimate(0, 1)
    proportion, weighted_total = min(max(successes / total, 0), 1), total * weight
    variance = (
        proportion * (1 - proportion) * weighted_total
        + (1 - proportion) ** 2 * success_noise
        + proportion**2 * failure_noise
    )
    # Noise can make `successes` negative or larger than `total`, which no proportion fits, so use the clipped value.
    successes = proportion * total
    interval = _solve_quadratic(
        total**2 + Z_95**2 * (weighted_total - success_noise - failure_noise),
        successes * total + Z_95**2 * (weighted_total / 2 - success_noise),
        successes**2 - Z_95**2 * success_noise,
    )
    return clip_estimate(proportion, math.sqrt(variance) / total, interval, (0, 1))


def combine_estimates(first: Estimate, second: Estimate, first_weight: float = 1, second_weight: float = 1) -> Estimate:
    """Return the weighted sum of two independent estimates.

    Each limit is computed from the inputs' limits on the same side (Zou's MOVER method).
    """
    value = first_weight * first.estimate + second_weight * second.estimate
    lower_margins, upper_margins = zip(
        _compute_margins(first, first_weight), _compute_margins(second, second_weight), strict=True
    )
    std_error = math.hypot(first_weight * first.std_error, second_weight * second.std_error)
    return Estimate(
        estimate=value,
        std_error=std_error,
        interval=(value - math.hypot(*lower_margins), value + math.hypot(*upper_margins)),
    )


def divide_estimates(numerator: Estimate, denominator: Estimate) -> Estimate | None:
    """Return the ratio of two estimates, or None if the denominator's interval includes 0 or lies below it.

    The interval spans all ratios of their limits, so it is valid for any correlation between them.
    """
    if denominator.interval[0] <= 0:
        return None
    value = numerator.estimate / denominator.estimate
    limits = [dividend / divisor for dividend in numerator.interval for divisor in denominator.interval]
    std_error = math.hypot(numerator.std_error, value * denominator.std_error) / denominator.estimate
    return Estimate(estimate=value, std_error=std_error, interval=(min(limits), max(limits)))


def compute_square_root(square: Estimate) -> Estimate:
    """Return the square root of an estimate and of its limits. Negative values count as 0."""
    value, low, high = (math.sqrt(max(number, 0)) for number in (square.estimate, *square.interval))
    std_error = square.std_error / (2 * value) if low else (high - low) / (2 * Z_95)
    return Estimate(estimate=value, std_error=std_error, interval=(low, high))


def compute_p_value(difference: Estimate) -> float:
    """Return a two-sided p-value, which is below 0.05 exactly when the interval of `difference` excludes 0."""
    margin = _compute_margins(difference)[difference.estimate < 0]
    return math.erfc(Z_95 * abs(difference.estimate) / margin / math.sqrt(2)) if margin else 1.0


def _compute_margins(estimate: Estimate, factor: float = 1) -> tuple[float, float]:
    """Return the lower and upper margins of error of `factor` times `estimate`."""
    low, high = sorted(factor * (limit - estimate.estimate) for limit in estimate.interval)
    return -low, high


def _solve_quadratic(quadratic: float, half_linear: float, constant: float) -> tuple[float, float]:
    """Return the interval on which quadratic·x² − 2·half_linear·x + constant is negative."""
    discriminant_root = math.sqrt(max(half_linear**2 - quadratic * constant, 0))
    return (half_linear - discriminant_root) / quadratic, (half_linear + discriminant_root) / quadratic
