"""One site's exact deviance and its derivatives. With site effects, the site's intercept is profiled out locally."""

import math
from typing import NamedTuple

import numpy as np
lazy from scipy.optimize import brentq

from wardstar.formula.prediction import apply_inverse_link
from wardstar.typing import Floats
from wardstar_methods.regression import families
from wardstar_methods.regression.model import ModelData, RegressionModel

_BLOCK_SIZE = 1 << 18
"""The number of values processed at a time, chosen to fit in the CPU cache."""


class Derivatives(NamedTuple):
    """The deviance, with the score and the information matrix of the log-likelihood."""

    deviance: float
    score: Floats
    information: Floats
    """If the intercept is profiled out, entry [0, 0] still holds the total curvature of the rows."""


class GlmLikelihood:
    """The likelihood of a generalised linear model on one site's rows."""

    def __init__(self, model: RegressionModel, data: ModelData) -> None:
        self._family, self._is_profiled, self._data = model.family, model.is_stratified, data
        block_length = max(_BLOCK_SIZE // len(data.x), 512)
        self._blocks = [data[start : start + block_length] for start in range(0, len(data.y), block_length)]
        self._saturated_term = sum(
            block.weight @ families.compute_saturated_term(self._family, block.y) for block in self._blocks
        )

    def compute_derivatives(self, coefficients: Floats) -> Derivatives:
        """Return the derivatives at `coefficients`, with the intercept profiled out if the model is stratified."""
        total = self._compute_unprofiled_derivatives(self._substitute_site_intercept(coefficients))
        if self._is_profiled and (curvature := total.information[0, 0]) > 0:
            centre = total.information[0] / curvature
            total.score[:] -= centre * total.score[0]
            total.information[1:, 1:] -= curvature * np.outer(centre[1:], centre[1:])
        return total

    def compute_scores(self, coefficients: Floats) -> Floats:
        """Return each row's contribution to the score, as one column per row."""
        data, coefficients = self._data, self._substitute_site_intercept(coefficients)
        mean = apply_inverse_link(self._family, coefficients @ data.x + data.offset)
        x, curvature = data.x, data.weight * families.compute_variance(self._family, mean)
        if self._is_profiled and curvature.sum() > 0:
            x = x - (x @ curvature / curvature.sum())[:, None]
        return x * (data.weight * (data.y - mean))

    def _compute_unprofiled_derivatives(self, coefficients: Floats) -> Derivatives:
        half_deviance = self._saturated_term
        score = np.zeros(len(coefficients))
        information = np.zeros((len(coefficients),) * 2)
        for block in self._blocks:
            linear = coefficients @ block.x + block.offset
            mean = apply_inverse_link(self._family, linear)
            half_deviance += block.weight @ families.compute_half_deviance(self._family, block.y, linear, mean)
            score += block.x @ (block.weight * (block.y - mean))
            scaled = block.x * np.sqrt(block.weight * families.compute_variance(self._family, mean))
            information += scaled @ scaled.T
        return Derivatives(2 * float(half_deviance), score, information)

    def _substitute_site_intercept(self, coefficients: Floats) -> Floats:
        if not (self._is_profiled and self._blocks):
            return coefficients
        return np.append(
            self._solve_intercept(coefficients[1:] @ self._data.x[1:] + self._data.offset), coefficients[1:]
        )

    def _solve_intercept(self, linear: Floats) -> float:
        """Return the intercept at which the site's expected outcomes sum to its observed outcomes."""
        weight = self._data.weight / self._data.weight.sum()
        observed, low, high = float(weight @ self._data.y), float(linear.min()), float(linear.max())
        if self._family == "gaussian":
            return observed - float(weight @ linear)
        if not self._data.y.any():
            return -high - 300
        if self._family == "poisson":
            return math.log(observed) - high - float(np.log(weight @ np.exp(linear - high)))
        if (non_event_fraction := float(weight @ (1 - self._data.y))) == 0:
            return -low + 300
        if not math.isfinite(high - low):
            return math.nan

        def compute_excess(intercept: float) -> float:
            return float(weight @ (apply_inverse_link("binomial", linear + intercept) - self._data.y))

        log_odds, margin = math.log(observed / non_event_fraction), 1 + 1e-9 * max(abs(low), abs(high))
        return float(brentq(compute_excess, log_odds - high - margin, log_odds - low + margin, xtol=1e-13, disp=False))


class CoxLikelihood:
    """Efron's partial likelihood. Rows must be sorted by decreasing time, so that each risk set is a prefix of them."""

    def __init__(self, data: ModelData) -> None:
        self._data = data
        self._events = np.flatnonzero(data.y)
        # At each time the events are sorted last, so tied events occupy the rows from `_start` up to `_end`.
        _, first, self._tie_indices, counts = np.unique(
            -data.time[self._events], return_index=True, return_inverse=True, return_counts=True
        )
        self._start, self._tie_sizes = self._events[first][self._tie_indices], counts[self._tie_indices]
        self._end = self._start + self._tie_sizes
        self._efron_fractions = (self._events - self._start) / self._tie_sizes
        self._weight = self._average_over_ties(data.weight[self._events])

    def compute_derivatives(self, coefficients: Floats) -> Derivatives:
        """Return the derivatives of the partial likelihood at `coefficients`."""
        x, observed = self._data.x, self._data.weight * self._data.y
        linear, risk, at_risk, means = self._compute_risk_sets(coefficients)
        expected = risk * self._sum_over_risk_sets(self._weight / at_risk)
        x_scaled, means_scaled = x * np.sqrt(expected), means * np.sqrt(self._weight)
        information = x_scaled @ x_scaled.T - means_scaled @ means_scaled.T
        information[0, 0] = observed.sum()
        deviance = 2 * float(self._weight @ np.log(at_risk) - observed @ linear)
        return Derivatives(deviance, x @ (observed - expected), information)

    def compute_scores(self, coefficients: Floats) -> Floats:
        """Return one column per row: the derivative of the score with respect to the logarithm of that row's weight."""
        _, risk, at_risk, means = self._compute_risk_sets(coefficients)
        hazard, events = self._weight / at_risk, self._events
        scores = self._data.x * -(risk * self._sum_over_risk_sets(hazard))
        for score, x, mean in zip(scores, self._data.x, means, strict=True):
            score += risk * self._sum_over_risk_sets(hazard * mean)
            score[events] += self._data.weight[events] * (x[events] - self._average_over_ties(mean))
        return scores

    def _compute_risk_sets(self, coefficients: Floats) -> tuple[Floats, Floats, Floats, Floats]:
        linear = coefficients[1:] @ self._data.x[1:]
        linear = np.maximum(linear - linear.max(initial=-np.inf), -600)
        risk = self._data.weight * np.exp(linear)
        sums, cumulative_sums = np.empty((len(coefficients), len(self._events))), np.zeros(len(risk) + 1)
        for x, output_row in zip(self._data.x, sums, strict=True):
            np.cumsum(x * risk, out=cumulative_sums[1:])
            start_sums, end_sums = cumulative_sums[self._start], cumulative_sums[self._end]
            output_row[:] = (1 - self._efron_fractions) * end_sums + self._efron_fractions * start_sums
        return linear, risk, sums[0], sums / sums[0]

    def _sum_over_risk_sets(self, by_event: Floats) -> Floats:
        """Return, for each row, the sum of `by_event` over the events whose risk sets contain it."""
        bin_count = len(self._data.y) + 1
        ends = np.bincount(self._end, by_event * (1 - self._efron_fractions), bin_count)
        starts = np.bincount(self._start, by_event * self._efron_fractions, bin_count)
        return np.cumsum((ends + starts)[:0:-1], dtype=np.float64)[::-1]

    def _average_over_ties(self, by_event: Floats) -> Floats:
        means: Floats = np.bincount(self._tie_indices, by_event)[self._tie_indices] / self._tie_sizes
        return means
