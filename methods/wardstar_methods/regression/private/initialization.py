"""The initial state of a private fit, computed at no privacy cost from dummy data that match the cohort profile."""

import math
from dataclasses import dataclass

import numpy as np

from wardstar.typing import Floats
from wardstar_methods.regression import families
from wardstar_methods.regression.model import RegressionModel
from wardstar_methods.regression.private import steps
from wardstar_methods.regression.private.distributions import BinnedDistribution
from wardstar_methods.regression.private.profiling import EVENT_TIME_KEY, CohortProfile, is_only_zero
from wardstar_methods.regression.private.steps import (
    BASELINE_TERM_COUNT,
    MAX_SCALED_TIME,
    TIME_KNOT_COUNT,
    FitState,
)

_RARE_FRACTION = 0.1
"""The fraction of dummy patients with a missing value, or with values that were too rare to detect through the noise.
"""


@dataclass(frozen=True)
class InitialState:
    """The state from which a private fit starts, and the scales that its optimiser needs."""

    frame: FitState
    """The initial state. Its whitening gives the dummy data a curvature of 1 in every direction."""
    stride: float
    """The length, in those coordinates, of a step that changes the linear predictor by 1, or by the scale of a Gaussian
    outcome.
    """
    residual: float
    """The magnitude of a large residual, divided by the typical standard deviation."""
    load: float
    """The mean number of rows per patient times the mean weight."""
    is_bounded: bool
    """Whether the covariates alone determine the norm of a patient's curvature."""


def compute_initial_state(
    model: RegressionModel, profile: CohortProfile, sites: list[str], baseline_term_count: int
) -> InitialState:
    """Return the initial coefficients, whitening and clipping norms for `model`.

    Each of `sites` gets an indicator column. A Cox model fits the first `baseline_term_count` baseline terms, and holds
    the others at 0.
    """
    rng, family = np.random.default_rng(0), model.family
    row_count = max(2000, 40 * (len(model.coefficient_names) + len(sites)))
    probabilities = (np.arange(row_count) + 0.5) / row_count

    def get_distribution(name: str) -> BinnedDistribution:
        return profile.distributions.get(name) or BinnedDistribution.from_range(*model.variables[name].range or (0, 1))

    def generate_dummy_column(name: str) -> Floats:
        variable = model.variables[name]
        is_missing = rng.random(row_count) < _RARE_FRACTION * (model.params.missing == "indicator")
        if variable.levels:
            return np.where(
                is_missing & (variable.fill is None), -1, rng.integers(len(variable.levels), size=row_count)
            )
        values = _mix_with_uniform(get_distribution(name), _RARE_FRACTION).compute_quantiles(
            rng.permutation(probabilities)
        )
        return np.where(is_missing & (variable.fill is None), np.nan, values)

    covariates = {name: generate_dummy_column(name) for name in model.covariates}
    columns = [model.design.evaluate_regressor(regressor, covariates) for regressor in model.regressors]
    min_sds = [
        _compute_min_sd(values, *regressor.bounds) for regressor, values in zip(model.regressors, columns, strict=True)
    ]
    time_transform, time_at_risk = np.zeros((2, TIME_KNOT_COUNT + 1)), 1.0
    if model.time:
        times = _mix_with_uniform(get_distribution(model.time), 1)
        events = _mix_with_uniform(profile.distributions.get(EVENT_TIME_KEY) or times, 1)
        time_transform = _build_time_transform(times, events, profile.event_fraction)
        time_at_risk = max(
            float(np.interp(times.compute_quantiles(probabilities), *time_transform).mean()), MAX_SCALED_TIME / 10
        )
        columns += steps.build_baseline_columns(
            np.interp(events.compute_quantiles(rng.permutation(probabilities)), *time_transform)
        )
    site_indices = rng.permutation(row_count) % (len(sites) + 1)
    columns += [site_indices == index for index in range(len(sites))]

    offsets = get_distribution(model.offset).compute_quantiles(probabilities) if model.offset else np.zeros(row_count)
    if family == "poisson":
        offset = float(np.logaddexp.reduce(offsets)) - math.log(row_count)
        offset += math.log(get_distribution(model.exposure).mean) if model.exposure else 0
    else:
        offset = float(offsets.mean())
    mean, outcome_sd = profile.event_fraction, math.sqrt(profile.event_fraction * (1 - profile.event_fraction))
    if model.variables[model.outcome].range:
        rare_fraction = min(2 * profile.unit_noise_sd / math.sqrt(profile.spent_share) / profile.patient_count, 0.5)
        outcome = _mix_with_uniform(get_distribution(model.outcome), rare_fraction)
        mean, outcome_sd = outcome.mean, outcome.sd
        if family != "gaussian":
            mean = rare_fraction if is_only_zero(get_distribution(model.outcome)) else mean
            mean = min(mean, 1 - rare_fraction) if family == "binomial" else mean
    coefficients = np.zeros(len(columns) + 1)
    if model.has_intercept:
        coefficients[0] = families.apply_link(family, mean / time_at_risk) - offset

    curvature = float(families.compute_variance(family, np.array(mean)))
    fixed_indices = (
        range(len(model.coefficient_names) + baseline_term_count, len(model.coefficient_names) + BASELINE_TERM_COUNT)
        if model.time
        else ()
    )
    free_indices = [index for index in range(len(coefficients)) if index not in fixed_indices]
    matrix = np.reshape([columns[index - 1] for index in free_indices[1:]], (-1, row_count))
    whitening = (
        np.eye(len(coefficients))[:, free_indices]
        @ _compute_whitening(matrix, min_sds, model.has_intercept)
        / math.sqrt(curvature)
    )
    weight_per_patient = profile.rows_per_patient * (
        get_distribution(model.params.weights).mean if model.params.weights else 1
    )
    is_bounded = profile.rows_per_patient == 1 and not model.auxiliary_columns
    outcome_scale = (
        math.hypot(outcome_sd, float(offsets.std()), mean * (not model.has_intercept)) if family == "gaussian" else 1
    )
    base_clip = weight_per_patient * (1 if is_bounded else 1.5)
    residual = float(steps.compute_large_residual(family, np.array(mean)))
    score_clip = (
        base_clip * {"gaussian": 2 * outcome_scale, "binomial": 1, "poisson": (1 + residual) / 2.5 / residual}[family]
    )
    return InitialState(
        FitState(
            coefficients, whitening, sites, time_transform, offset, score_clip=score_clip, curvature_clip=base_clip
        ),
        stride=outcome_scale * math.sqrt(curvature),
        residual=residual / math.sqrt(curvature),
        load=weight_per_patient,
        is_bounded=is_bounded,
    )


def _build_time_transform(times: BinnedDistribution, events: BinnedDistribution, event_fraction: float) -> Floats:
    """Return times and the scaled Nelson-Aalen cumulative hazard at equally spaced quantiles of the event times.

    The last few events lie beyond the last knot.
    """
    spacing = 1 / (TIME_KNOT_COUNT + 1)
    probabilities = np.linspace(spacing, 1 - spacing, TIME_KNOT_COUNT, dtype=np.float64)
    midpoints = events.compute_quantiles(np.subtract(probabilities, spacing / 2))
    ends = events.compute_quantiles(probabilities)
    at_risk_fractions = 1 - np.interp(midpoints, times.edges, np.append(0, np.cumsum(times.counts)) / times.total)
    hazards = np.cumsum(1 / np.maximum(at_risk_fractions, event_fraction * (1 - probabilities + spacing / 2)))
    return np.pad([ends, hazards * MAX_SCALED_TIME / hazards[-1]], ((0, 0), (1, 0)))


def _mix_with_uniform(distribution: BinnedDistribution, fraction: float) -> BinnedDistribution:
    """If only zeros were detected, spread `fraction` of the mass over the range, where other values may lie."""
    if not is_only_zero(distribution):
        return distribution
    return BinnedDistribution(
        distribution.edges,
        (1 - fraction) * distribution.counts / distribution.total
        + fraction * np.diff(distribution.edges) / np.ptp(distribution.edges),
    )


def _compute_min_sd(values: Floats, low: float, high: float) -> float:
    """Return a floor on the standard deviation of a column that is almost always 0 in the dummy data, otherwise 0.

    An example is a `cut` interval beyond the dummy values.
    """
    if np.count_nonzero(values) > len(values) / 100:
        return 0.0
    return (float(np.abs(values).max()) or high - low or 1) / 10


def _compute_whitening(columns: Floats, min_sds: list[float], has_intercept: bool) -> Floats:
    centre = columns.mean(axis=1) * has_intercept
    centred = columns - centre[:, None]
    covariance = centred @ centred.T / columns.shape[1] + np.diag(
        np.pad(min_sds, (0, len(columns) - len(min_sds))) ** 2
    )
    scale = np.maximum(np.sqrt(np.diag(covariance)), 1e-12 * np.abs(centre))
    values, vectors = np.linalg.eigh(covariance / np.outer(scale, scale))
    slopes = vectors / np.sqrt(np.maximum(values, 1e-9)) @ vectors.T / scale[:, None]
    whitening = np.eye(len(columns) + 1)
    whitening[0, 1:], whitening[1:, 1:] = -centre @ slopes, slopes
    return whitening if has_intercept else whitening[:, 1:]
