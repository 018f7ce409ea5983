"""Newton's method on noisy sums, and the covariance of its result.

Low-budget warm-up steps approach the optimum and find the coordinates in which noise has the least effect. The estimate
and its covariance depend on the final steps only, so a poor start widens the intervals but leaves them valid.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from wardstar.formula import Family
from wardstar.method import Step
from wardstar.typing import Floats
from wardstar_methods.regression import triangle
from wardstar_methods.regression.private import steps
from wardstar_methods.regression.private.distributions import BinnedDistribution, denoise_counts
from wardstar_methods.regression.private.initialization import InitialState
from wardstar_methods.regression.private.steps import ALTERED_WEIGHT, NORM_BIN_EDGES, FitState

SumQuery = Callable[[Step, Any, float], tuple[Floats, float]]
"""Runs a step for a budget share, and returns the noisy sum and the standard deviation of its noise."""

_MAX_WARMUP_STEPS = 12
_WARMUP_SHARE, _NORMS_SHARE, _SCORE_PRODUCTS_SHARE = 0.18, 0.1, 0.08
_FINAL_SHARES = (0.25, 0.35, 0.4)
"""The final steps' fractions of the budget that remains for them."""
FINAL_ROUND_COUNT = len(_FINAL_SHARES) + 1
"""The rounds on which the estimate and its covariance depend: the final steps, and the score products."""
MAX_ROUNDS = _MAX_WARMUP_STEPS + 1 + FINAL_ROUND_COUNT

_MIN_CURVATURE = 0.1
"""The floor on the curvature in whitening. A lower one would only downweight the patients of a rare level further."""
_MAX_STEP_LENGTH = 1.5
_PRIOR_SD = 2.0
"""The prior standard deviation in every direction, in units of `InitialState.stride`."""
_UNDETERMINED_VARIANCE_RATIO, _UNDETERMINED_PRIOR_FRACTION = 0.1, 0.2
"""A coefficient is undetermined if its variance exceeds the first fraction of the prior variance, and the prior
accounts for more than the second fraction of it.
"""
_MAX_POOLING_Z_SCORE = 7.0
"""After a step of more than this many noise standard deviations, earlier measurements are too distant to be pooled."""


@dataclass(frozen=True)
class Solution:
    """The final state of a private fit, with its covariance and diagnostics."""

    state: FitState
    covariance: Floats
    undetermined: Any
    """Whether each of the model's columns has an undetermined coefficient."""
    has_converged: bool
    iteration_count: int
    altered: tuple[float, float]
    """The noisy number of patients with altered data, and its noise variance."""


@dataclass(frozen=True)
class _Measurement:
    score: Floats
    curvature: Floats
    score_noise_sd: float
    curvature_noise_sd: float


class NoisyNewtonOptimizer:
    """Fits a model from noisy scores and curvatures, spending the budget fraction `budget`.

    `unit_noise_sd` is the standard deviation of a sum's noise, for a sensitivity of 1 and a budget share of 1.
    """

    def __init__(
        self,
        query_sum: SumQuery,
        family: Family,
        initial_state: InitialState,
        patient_count: float,
        unit_noise_sd: float,
        budget: float,
    ) -> None:
        self._query_sum = query_sum
        self._family = family
        self._initial = initial_state
        self._unit_noise_sd = unit_noise_sd
        self._patient_count, self._budget, self._remaining_share = patient_count, budget, budget
        self._dimension = initial_state.frame.whitening.shape[1]
        # In a large cohort, the efficiency lost by downweighting rows matters more than the noise, so allow larger
        # norms.
        self._clip_headroom = float(
            np.clip((patient_count / (25 * self._dimension * unit_noise_sd**2)) ** 0.2, 0.6, 30)
        )
        self._total_weight = patient_count * initial_state.load * (1 + 2 / self._clip_headroom**6) ** -0.25
        self._transform = np.eye(self._dimension)
        """The map from the initial coordinates to the current ones."""
        self._state = initial_state.frame
        self._iteration_count = 0
        self._clipping_allowance = 0.0
        """An allowance for the contributions lost to clipping, in units of the clipping norm."""
        self._update_whitening(np.eye(self._dimension))

    def run(self, adapt_clipping: bool = True) -> Solution:
        """Run the warm-up and final steps.

        With `adapt_clipping`, measure the clipping norms between them where needed.
        """
        self._run_warmup()
        # The lower the curvature's signal-to-noise ratio, the larger its share of each patient's squared norm.
        curvature_noise_sd = (
            self._unit_noise_sd
            / math.sqrt(self._remaining_share)
            / self._state.curvature_scale
            * math.sqrt(2 * self._dimension)
        )
        self._state = replace(
            self._state, curvature_share=float(np.clip(2.5 * curvature_noise_sd / self._total_weight, 0.2, 0.6))
        )
        if adapt_clipping and not (self._initial.is_bounded and self._family == "binomial"):
            self._adapt_clipping_norms()
        return self._run_final_steps()

    def _query_and_charge(self, step: Step, argument: Any, share: float) -> tuple[Floats, float]:
        self._remaining_share -= share
        return self._query_sum(step, argument, share)

    def _measure_derivatives(self, share: float) -> _Measurement:
        self._iteration_count += 1
        state = self._state
        values, noise_sd = self._query_and_charge(steps.newton_step, state.to_argument(), share)
        score, curvature = values[: self._dimension], triangle.unpack_matrix(values[self._dimension :])
        scales = state.score_scale, state.curvature_scale
        return _Measurement(score / scales[0], curvature / scales[1], noise_sd / scales[0], noise_sd / scales[1])

    def _apply_step(self, step: Floats) -> None:
        if self._family != "gaussian":
            step = step * min(1, _MAX_STEP_LENGTH * self._initial.stride / max(float(np.linalg.norm(step)), 1e-300))
        self._state = replace(self._state, coefficients=self._state.coefficients + self._state.whitening @ step)

    def _update_whitening(self, curvature: Floats) -> None:
        """Update the coordinates and units from `curvature`, the mean per patient in the current coordinates."""
        inverse_transform = np.linalg.inv(self._transform)
        values, vectors = np.linalg.eigh(inverse_transform.T @ curvature @ inverse_transform)
        floored = np.maximum(values, _MIN_CURVATURE * min(1, values[-1]))
        self._transform = vectors / np.sqrt(floored) @ vectors.T
        effective_dimension = float((values / floored).sum())
        self._state = replace(
            self._state,
            whitening=self._initial.frame.whitening @ self._transform,
            score_unit=math.sqrt(effective_dimension) * self._initial.residual * self._clip_headroom,
            curvature_unit=effective_dimension * self._clip_headroom**2,
        )

    def _run_warmup(self) -> None:
        warmup_share, noise_factor = _WARMUP_SHARE * self._budget, math.sqrt(2 * self._dimension) / self._total_weight
        for _ in range(_MAX_WARMUP_STEPS):
            required_share = (self._unit_noise_sd / self._state.curvature_scale * noise_factor / 0.1) ** 2
            share = float(np.clip(required_share, warmup_share / _MAX_WARMUP_STEPS, warmup_share / 4))
            if self._budget - self._remaining_share + share > warmup_share * (1 + 1e-9):
                return
            measurement = self._measure_derivatives(share)
            # Move each eigenvalue towards its expected value of 1, as far as the noise can explain the difference.
            values, vectors = np.linalg.eigh(measurement.curvature / self._total_weight)
            margin_of_error = measurement.curvature_noise_sd * noise_factor
            values = np.maximum(
                np.clip(1, values - 0.5 * margin_of_error, values + 0.7 * margin_of_error), margin_of_error / 2
            )
            score = vectors.T @ measurement.score / self._total_weight
            noise_variance = (measurement.score_noise_sd / self._total_weight) ** 2
            signal_variance = max(float(np.mean(score**2)) - noise_variance, noise_variance / 4)
            step = vectors @ (score * values / (values**2 + noise_variance / signal_variance))
            self._apply_step(step)
            self._update_whitening(vectors * values @ vectors.T)
            if (
                self._iteration_count > 1
                and (np.linalg.norm(step) < 0.1 * self._initial.stride or signal_variance < noise_variance)
                and abs(np.log(values[-1])) < 0.5
            ):
                return

    def _adapt_clipping_norms(self) -> None:
        """Set the clipping norms well above the largest detectable norms, since clipping by outcome biases the fit."""
        state, measure_curvature = self._state, not self._initial.is_bounded
        counts, noise_sd = self._query_and_charge(
            steps.norms_step, [state.to_argument(), measure_curvature], _NORMS_SHARE * self._budget
        )
        scores, *curvatures = (
            BinnedDistribution(NORM_BIN_EDGES, denoise_counts(table, noise_sd, self._patient_count))
            for table in np.split(counts, 1 + measure_curvature)
        )
        share, score_clip, curvature_clip = state.curvature_share, state.score_clip * 1.5, state.curvature_clip
        if scores.total:
            tail_norm = _compute_tail_quantile(scores, 1.5 * noise_sd, 0.15)
            tail_ratio = min(tail_norm / _compute_tail_quantile(scores, 10 * noise_sd, 0.5), 2.5)
            # Up to this clipping norm, the noise in the score and in the score products is well below the sampling
            # error.
            sampling_error = math.hypot(scores.mean, scores.sd) * math.sqrt(self._patient_count / self._dimension)
            harmless_clip = (
                0.4
                * sampling_error
                / max(self._unit_noise_sd, 2 * math.sqrt(self._unit_noise_sd), 1.5)
                / math.sqrt(self._initial.residual)
            )
            score_clip = state.score_clip * max(tail_norm * tail_ratio**1.1, harmless_clip) / math.sqrt(1 - share)
            self._clipping_allowance = noise_sd * max(tail_ratio - 1.4, 0) / 2.5
        if measure_curvature and curvatures[0].total:
            curvature_clip *= _compute_tail_quantile(curvatures[0], 8 * noise_sd, 0.25) / math.sqrt(share)
        self._state = replace(state, score_clip=score_clip, curvature_clip=curvature_clip)

    def _run_final_steps(self) -> Solution:
        shares = np.array(_FINAL_SHARES) * (self._remaining_share - _SCORE_PRODUCTS_SHARE * self._budget)
        prior_covariance = (_PRIOR_SD * self._initial.stride) ** 2 * np.linalg.inv(self._transform.T @ self._transform)
        origin, position = self._state.coefficients, np.zeros(self._dimension)
        measurements: list[_Measurement] = []
        positions: list[Floats] = []
        for share in shares.tolist():
            measurements, positions = [*measurements, self._measure_derivatives(share)], [*positions, position]
            pooled, weights = _pool_measurements(measurements)
            step, step_covariance = _solve_step(pooled, np.zeros_like(prior_covariance), prior_covariance)
            position = weights @ np.array(positions) + step
            offsets = (np.array(positions) - position) @ self._transform.T
            self._state = replace(self._state, coefficients=origin + self._state.whitening @ position)
            if np.any(step**2 > _MAX_POOLING_Z_SCORE**2 * np.diag(step_covariance)):
                measurements, positions = [], []

        state = self._state
        sums, noise_sd = self._query_and_charge(
            steps.score_products_step, state.to_argument(), self._remaining_share * (1 - 1e-9)
        )
        scale = math.sqrt(1 - ALTERED_WEIGHT**2) * state.score_scale**2
        values, vectors = np.linalg.eigh(triangle.unpack_matrix(sums[:-1]))
        meat = vectors * (np.maximum(values, 0) + noise_sd / 4 + self._clipping_allowance**2) @ vectors.T / scale
        _, covariance = _solve_step(pooled, meat, prior_covariance)
        prior_contribution = covariance @ np.linalg.solve(prior_covariance, covariance)

        # The measurements were taken at some distance from the estimate, and the score is not exactly linear.
        nonlinearity = np.linalg.solve(self._transform, (offsets.T * weights) @ offsets) / (2 * self._initial.stride)
        covariance = covariance + nonlinearity @ nonlinearity.T * (self._family != "gaussian")
        covariance, prior_contribution, prior_covariance = (
            state.whitening @ matrix @ state.whitening.T
            for matrix in (covariance, prior_contribution, prior_covariance)
        )
        variances, last_offset = np.diag(covariance), self._initial.frame.whitening @ offsets[-1]
        return Solution(
            state,
            covariance,
            undetermined=(variances > _UNDETERMINED_VARIANCE_RATIO * np.diag(prior_covariance))
            & (np.diag(prior_contribution) > _UNDETERMINED_PRIOR_FRACTION * variances),
            has_converged=bool(np.all(np.abs(last_offset) <= 4 * np.sqrt(variances))),
            iteration_count=self._iteration_count,
            altered=(sums[-1] / ALTERED_WEIGHT, (noise_sd / ALTERED_WEIGHT) ** 2),
        )


def _compute_tail_quantile(distribution: BinnedDistribution, tail_count: float, max_fraction: float) -> float:
    return float(distribution.compute_quantiles(np.array([1 - min(tail_count / distribution.total, max_fraction)]))[0])


def _pool_measurements(measurements: list[_Measurement]) -> tuple[_Measurement, Floats]:
    precisions = np.array([measurement.score_noise_sd**-2 for measurement in measurements])
    weights = precisions / precisions.sum()
    score = weights @ np.array([measurement.score for measurement in measurements])
    curvature = np.tensordot(weights, [measurement.curvature for measurement in measurements], 1)
    last, noise_factor = measurements[-1], math.sqrt(weights[-1])
    return _Measurement(
        score, curvature, last.score_noise_sd * noise_factor, last.curvature_noise_sd * noise_factor
    ), weights


def _solve_step(measurement: _Measurement, meat: Floats, prior_covariance: Floats) -> tuple[Floats, Floats]:
    """Return the step to the estimate, and its covariance.

    With negligible noise in the curvature, this is the sandwich covariance with the score's noise added to `meat`.
    Noise in the curvature multiplies the unknown distance to the true coefficients, so that distance is refined
    iteratively, subject to `prior_covariance`.
    """
    values, vectors = np.linalg.eigh(measurement.curvature)
    curvature, identity = vectors * np.maximum(values, 0) @ vectors.T, np.eye(len(values))
    covariance, step, precision = 0 * prior_covariance, np.zeros(len(values)), np.linalg.inv(prior_covariance)
    for _ in range(20):
        distance_moment = covariance + np.outer(step, step)
        curvature_noise_factor = np.trace(distance_moment) * identity + distance_moment + 2 * covariance
        variance = (
            meat
            + measurement.score_noise_sd**2 * identity
            + measurement.curvature_noise_sd**2 / 2 * curvature_noise_factor
        )
        gain = np.linalg.solve(variance, curvature).T
        covariance = np.linalg.inv(gain @ curvature + precision)
        step = covariance @ gain @ measurement.score
    return step, covariance
