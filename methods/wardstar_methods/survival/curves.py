"""The Kaplan-Meier curve of one group, with its pointwise confidence band and its median."""

import math

import numpy as np
from pydantic import BaseModel
lazy from scipy.optimize import isotonic_regression

from wardstar.typing import Floats
from wardstar_methods.shared.reporting import Z_95
from wardstar_methods.shared.weighted import compute_effective_sample_size
from wardstar_methods.survival.histogram import SurvivalHistogram, compute_tail_sums
from wardstar_methods.survival.steps import CENSORED, EVENT

_DISCRETIZATION_BIAS_FACTOR = 0.25


class CurvePoint(BaseModel):
    """The counts and the survival estimate at one time."""

    time: float
    at_risk: float
    events: float
    censored: float
    estimate: float
    std_error: float
    interval: tuple[float, float]


class Median(BaseModel):
    """The median survival time. None means later than the end of the curve."""

    estimate: float | None
    std_error: None = None
    interval: tuple[float, float | None]


class Curve(BaseModel):
    """One group's survival curve."""

    patients: float
    events: float | None
    """The number of events up to the end of the curve, or None if there is no curve."""
    median: Median
    survival: list[CurvePoint]


def estimate_exact_curve(histogram: SurvivalHistogram, min_count: int) -> Curve:
    """Return the curve of an exact `histogram` whose non-empty cells were merged to at least `min_count` patients."""
    survival, variance = _compute_product_limit(histogram, histogram.reliable_step_count)
    std_errors = np.sqrt(variance)
    # The band is symmetric in log(-log S), which is undefined at 0 and 1.
    interior = np.where((survival > 0) & (survival < 1), survival, 0.5)
    factor = np.exp(np.minimum(Z_95 * std_errors / -(interior * np.log(interior)), 700))
    times = np.union1d([0], np.flatnonzero(histogram.weights.sum(0)))
    points = _build_points(histogram, survival, std_errors, survival**factor, survival ** (1 / factor))
    points = [points[time] for time in times]
    median_index, low, high = (_find_median_index(values) for values in _stack_estimates_and_limits(points))
    # The events of a merged step can lie anywhere in it, so the lower limit moves back by one point.
    low = len(points) - 1 if low is None else max(low - (min_count > 1), 0)
    median = None if median_index is None else points[median_index].time
    if median_index:
        cell = EVENT, times[median_index]
        event_count = compute_effective_sample_size(histogram.weights[cell], histogram.squared_weights[cell])
        median = _interpolate_median(points[median_index - 1], points[median_index], event_count, min_count)
    return _build_curve(points, median, low, high)


def _interpolate_median(before: CurvePoint, after: CurvePoint, event_count: int, min_count: int) -> float:
    """Return the time of the event that takes the curve to 0.5, assuming that pooled events were evenly spaced."""
    required_event_count = math.ceil(event_count * (before.estimate - 0.5) / (before.estimate - after.estimate) - 1e-9)
    return after.time - (after.time - before.time) * max(1 - max(required_event_count, 1) / min_count, 0)


def estimate_private_curve(histogram: SurvivalHistogram) -> Curve:
    """Return the curve of a noisy `histogram`, made non-increasing by isotonic regression.

    It ends where the number at risk is no longer above its noise.
    """
    # Noise can make a step's events exceed its number at risk. The curve must end at that step.
    has_survivors = np.logical_and.accumulate(histogram.at_risk > histogram.events)
    step_count = min(histogram.reliable_step_count, int(has_survivors.sum()) + 1)
    if step_count < 2:
        survival, std_errors = np.ones(1), np.zeros(1)
    else:
        noisy_survival, variance = _compute_product_limit(histogram, step_count)
        variance[1:] += _compute_extra_variance(histogram, noisy_survival)
        survival = np.append(1, np.clip(isotonic_regression(noisy_survival[1:], increasing=False).x, 0, 1))
        std_errors = np.sqrt(variance)
    low = np.minimum.accumulate(np.maximum(survival - Z_95 * std_errors, 0))
    high = np.maximum.accumulate(np.minimum(survival + Z_95 * std_errors, 1)[::-1])[::-1]
    points = _build_points(histogram, survival, std_errors, low, high)
    median_index, start, end = (_find_median_index(values) for values in _stack_estimates_and_limits(points))
    median = None
    if median_index is not None:
        median = float(
            np.interp(0.5, survival[[median_index, median_index - 1]], histogram.grid[[median_index, median_index - 1]])
        )
    return _build_curve(points, median, (start or len(points)) - 1, end)


def _compute_product_limit(histogram: SurvivalHistogram, step_count: int) -> tuple[Floats, Floats]:
    """Return survival and its delta-method variance. Without weights or noise, that is Greenwood's variance."""
    at_risk, events = histogram.at_risk[:step_count], histogram.events[:step_count]
    survivors = at_risk - events
    survival: Floats = np.cumprod(survivors / at_risk, dtype=np.float64)
    # The derivative of log S with respect to a patient who is censored at each time or leaves later, and to one who has
    # the event at that time.
    censoring_slopes = np.cumsum(np.divide(events, at_risk * survivors, out=np.zeros(step_count), where=survivors != 0))
    event_slopes = np.append(0, censoring_slopes[:-1]) - 1 / at_risk
    cell_variances = histogram.squared_weights + histogram.noise_variances
    later_variances = np.append(compute_tail_sums(cell_variances.sum(0))[1:], 0)[:step_count]
    cumulative_variances = np.cumsum(
        cell_variances[CENSORED, :step_count] * censoring_slopes**2
        + cell_variances[EVENT, :step_count] * event_slopes**2
    )
    return survival, survival**2 * (cumulative_variances + later_variances * censoring_slopes**2)


def _compute_extra_variance(histogram: SurvivalHistogram, survival: Floats) -> Floats:
    """Return the variance that the delta method omits, at each time after the first."""
    steps = slice(1, len(survival))
    at_risk, mean_weight = histogram.at_risk[steps], histogram.squared_weights.sum() / histogram.at_risk[0]
    # Noise can mask the few events of an early or late step, so add the variance of two more events.
    hidden_event_variance = 2 * (mean_weight * survival[:-1] / at_risk) ** 2
    # Rounding to the grid is unbiased if events and censorings are uniform within a step, which may not hold in a long
    # one.
    censored = (histogram.weights[CENSORED] / np.maximum(histogram.at_risk, at_risk.min()))[: len(at_risk)]
    discretization_bias = _DISCRETIZATION_BIAS_FACTOR * np.cumsum(histogram.events[steps] / at_risk * censored)
    variance: Floats = hidden_event_variance + (survival[1:] * discretization_bias) ** 2
    return variance


def _build_points(
    histogram: SurvivalHistogram, survival: Floats, std_errors: Floats, low: Floats, high: Floats
) -> list[CurvePoint]:
    counts = np.maximum([np.minimum.accumulate(histogram.at_risk), histogram.events, histogram.weights[CENSORED]], 0)
    at_risk, events, censored = (
        _derive_counts(counts[0].round(), survival) if histogram.noise_variances.any() else counts
    )
    return [
        CurvePoint(
            time=histogram.grid[index],
            at_risk=at_risk[index],
            events=events[index],
            censored=censored[index],
            estimate=survival[index],
            std_error=std_errors[index],
            interval=(low[index], high[index]),
        )
        for index in range(len(survival))
    ]


def _derive_counts(at_risk: Floats, survival: Floats) -> Floats:
    """Return the numbers at risk, events and censorings that are consistent with the fitted curve.

    Noisy cells clipped at 0 would overestimate the totals.
    """
    step_count, previous_survival = len(survival), np.append(1, survival[:-1])
    hazard = 1 - np.divide(survival, previous_survival, out=np.ones(step_count), where=previous_survival > 0)
    events = np.diff(np.cumsum(at_risk[:step_count] * hazard).round(), prepend=0)
    exits = -np.diff(at_risk, append=0)[:step_count]
    return np.array([at_risk[:step_count], events, np.maximum(exits - events, 0)])


def _stack_estimates_and_limits(points: list[CurvePoint]) -> Floats:
    return np.array([(point.estimate, *point.interval) for point in points]).T


def _find_median_index(survival: Floats) -> int | None:
    # The tolerance allows for a product of 0.5 that was rounded up.
    reached = np.flatnonzero(survival <= 0.5 + 1e-12)
    return int(reached[0]) if len(reached) else None


def _build_curve(points: list[CurvePoint], median: float | None, low_index: int, high_index: int | None) -> Curve:
    return Curve(
        patients=points[0].at_risk,
        events=None if len(points) == 1 and not points[0].events else sum(point.events for point in points),
        median=Median(
            estimate=median, interval=(points[low_index].time, None if high_index is None else points[high_index].time)
        ),
        survival=points,
    )
