"""Pooled means, standard deviations and counts of the training rows, for standardisation, defaults and drift."""

import math
from fractions import Fraction
from typing import TypedDict

import numpy as np

from wardstar.data.cohorts.cohort import Mask
from wardstar.engine.federation import Federation
from wardstar.errors import AnalysisFailedError
from wardstar.typing import Floats
from wardstar_methods.learning.data.examples import InputEncoder
from wardstar_methods.learning.feature_statistics_steps import (
    COUNT_WEIGHT,
    FINDING_MESSAGES,
    HEADER_WIDTH,
    exact_step,
    get_max_magnitude,
    private_step,
)
from wardstar_methods.learning.params import TrainParams
from wardstar_methods.shared.multiword_sum import decode_fractions
from wardstar_methods.shared.reporting import warn_if_significant

_REFINED_RADIUS_SDS = 3
"""The clipping radius of the second pass, in standard deviations around the mean."""


class ColumnStatistics(TypedDict):
    """The pooled statistics of one column."""

    mean: Floats
    """The mean of a numeric column, or the proportion of each level and of `<other>`."""
    sd: float
    noise: float
    """The standard deviation of the noise in `mean`."""
    flat: bool
    """Whether a numeric column's variance is zero, or indistinguishable from the noise."""
    thin: Mask
    """For each level, whether it has fewer than `min_cohort` patients. Always false in a private analysis."""


class FeatureStatistics(TypedDict):
    """The pooled statistics of the training rows."""

    patients: float
    rows: float
    columns: dict[str, ColumnStatistics]
    spent: float
    """The budget fraction that computing them consumed."""


def compute_feature_statistics(federation: Federation, params: TrainParams, share: float) -> FeatureStatistics:
    """Return the pooled statistics of the features and the target, and warn of features that appear miscoded.

    A private analysis spends the budget fraction `share`. It spends `share` again on a second pass if a declared range
    is so wide that noise hides the column's variance.
    """
    if federation.exact:
        statistics = _compute_exact_statistics(federation, [*params.features, params.target], params.target)
    else:
        statistics = _compute_private_statistics(federation, params, share)
    if params.model != "factorisation":
        for name in params.features:
            _warn_if_miscoded(federation, name, statistics["columns"][name])
    return statistics


def _warn_if_miscoded(federation: Federation, name: str, column_statistics: ColumnStatistics) -> None:
    """Warn if column `name` holds mostly unknown levels, or only its `fill`.

    Such rows are complete, so no other check reports them.
    """
    variable = federation.variables[name]
    mean = column_statistics["mean"]
    margin_of_error = 3 * column_statistics["noise"]
    if variable.levels:
        is_unknown = mean[-1] - margin_of_error > 0.5 and not column_statistics["thin"][-1]
        is_filled = variable.fill_code is not None and mean[variable.fill_code] >= 1 - margin_of_error > 0.9
    else:
        (low, high), is_unknown = variable.range or (0, 0), False
        tolerance = margin_of_error + 1e-9 * (high - low)
        is_constant = column_statistics["flat"] and column_statistics["sd"] < (high - low) / 50
        is_filled = variable.fill is not None and abs(mean[0] - float(variable.fill)) <= tolerance and is_constant
    if is_unknown:
        federation.warn(f"`{name}` is none of its levels in most rows; check how it is coded.")
    elif is_filled:
        federation.warn(f"`{name}` seems to hold nothing but its `fill`; check how it is coded.")


def _compute_private_statistics(federation: Federation, params: TrainParams, share: float) -> FeatureStatistics:
    columns = [params.target] if params.model == "factorisation" else [*params.features, params.target]
    inputs = InputEncoder(columns, federation.variables)
    centre, radius = np.zeros(inputs.width), np.ones(inputs.width)
    for index, name in enumerate(inputs.numeric_columns):
        low, high = federation.variables[name].range or (0, 0)
        centre[index], radius[index] = (low + high) / 2, (high - low) / 2
    statistics, noise_dominated = _query_noisy_statistics(
        federation, columns, centre, radius, share, emit_warnings=True
    )
    columns_to_refine = [
        name
        for name in noise_dominated
        if _REFINED_RADIUS_SDS * statistics["columns"][name]["sd"] < radius[inputs.column_slices[name]][0] / 2
    ]
    if not columns_to_refine:
        return statistics
    for name in columns_to_refine:
        column_statistics = statistics["columns"][name]
        centre[inputs.column_slices[name]] = column_statistics["mean"]
        radius[inputs.column_slices[name]] = _REFINED_RADIUS_SDS * column_statistics["sd"]
    refined, _ = _query_noisy_statistics(federation, columns, centre, radius, share, emit_warnings=False)
    refined["spent"] += share
    return refined


def _compute_exact_statistics(federation: Federation, columns: list[str], target: str) -> FeatureStatistics:
    inputs = InputEncoder(columns, federation.variables)
    totals = decode_fractions(federation.sum(exact_step, columns, share=1.0).values)
    (patient_count, row_count, *findings), sums = totals[:HEADER_WIDTH], totals[HEADER_WIDTH:]
    _warn_about_findings(federation, float(patient_count), np.array(findings, float), 0)
    if not patient_count:
        raise AnalysisFailedError(
            "no patient has a complete row to train on; check `where` and how the columns are coded"
        )
    federation.require_cohort(int(patient_count))
    statistics_by_column, numeric_count = {}, len(inputs.numeric_columns)
    for index, name in enumerate(inputs.numeric_columns):
        mean = sums[2 * index] / row_count
        mean_square = sums[2 * index + 1] / row_count
        magnitude = get_max_magnitude(federation.variables, name)
        sd = math.sqrt(max(mean_square - mean**2, Fraction(0))) * float(magnitude)
        statistics_by_column[name] = ColumnStatistics(
            mean=np.array([float(mean * magnitude)]),
            sd=sd,
            noise=0.0,
            flat=sd < 1e-12 * magnitude,
            thin=np.zeros(1, bool),
        )
    level_row_counts, level_patient_counts = np.pad(
        np.array(sums[2 * numeric_count :], float).reshape(2, -1), ((0, 0), (numeric_count, 0))
    )
    for name in inputs.levels:
        proportions = level_row_counts[inputs.column_slices[name]] / float(row_count)
        patient_counts = level_patient_counts[inputs.column_slices[name]]
        is_rare = patient_counts < federation.min_cohort
        if name == target and proportions[is_rare].any():
            raise AnalysisFailedError(
                f"a level of `{target}` has fewer than {federation.min_cohort} patients, whom an exact model would "
                "disclose; exclude it with `where`, or give an epsilon"
            )
        statistics_by_column[name] = ColumnStatistics(mean=proportions, sd=0.0, noise=0.0, flat=False, thin=is_rare)
    return FeatureStatistics(
        patients=float(patient_count), rows=float(row_count), columns=statistics_by_column, spent=0.0
    )


def _query_noisy_statistics(
    federation: Federation, columns: list[str], centre: Floats, radius: Floats, share: float, emit_warnings: bool
) -> tuple[FeatureStatistics, list[str]]:
    """Return noisy statistics of `columns`, and the names of the columns whose variance is undetectable.

    That is a variance below 3 standard deviations of its noise.
    """
    inputs, max_rows_per_patient = InputEncoder(columns, federation.variables), federation.analysis.rows_per_patient
    argument = {"columns": columns, "centre": centre, "radius": radius, "rows_per_patient": max_rows_per_patient}
    release = federation.sum(private_step, argument, share=share)
    sigma, sums = math.sqrt(release.variance), release.values
    patient_count = max(float(sums[0]) / COUNT_WEIGHT, sigma, 1.0)
    if emit_warnings:
        _warn_about_findings(federation, patient_count, sums[2:HEADER_WIDTH], release.variance)
    noise = sigma / patient_count
    # Shrink a noise-dominated mean towards the middle of its range, or towards uniform proportions.
    shrinkage_weight = 0.1 / (0.1 + noise**2)
    means, squares = np.split(sums[HEADER_WIDTH:] / patient_count, [inputs.width])
    statistics_by_column, noise_dominated = {}, []
    for index, name in enumerate(inputs.numeric_columns):
        mean = np.clip(shrinkage_weight * means[index], -1, 1)
        variance, variance_noise_sd = (squares[index] + 1) / 2 - mean**2, noise * math.hypot(0.5, 2 * mean)
        if variance < 3 * variance_noise_sd:
            noise_dominated.append(name)
        sd = radius[index] * math.sqrt(
            min(max(variance, 0) + variance_noise_sd, 0.5 if variance < variance_noise_sd else 1)
        )
        unscaled_mean = np.array([centre[index] + radius[index] * mean])
        statistics_by_column[name] = ColumnStatistics(
            mean=unscaled_mean, sd=sd, noise=radius[index] * noise, flat=name in noise_dominated, thin=np.zeros(1, bool)
        )
    for name, levels in inputs.levels.items():
        uniform = np.append(np.full(len(levels), 1 / len(levels)), 0)
        proportions = _project_onto_simplex(
            shrinkage_weight * means[inputs.column_slices[name]] + (1 - shrinkage_weight) * uniform
        )
        statistics_by_column[name] = ColumnStatistics(
            mean=proportions, sd=0.0, noise=noise, flat=False, thin=np.zeros(len(proportions), bool)
        )
    rows_per_patient = (max_rows_per_patient + 1) ** float(np.clip(sums[1] / patient_count - 2 * noise, 0, 1))
    return FeatureStatistics(
        patients=patient_count, rows=patient_count * rows_per_patient, columns=statistics_by_column, spent=share
    ), noise_dominated


def _project_onto_simplex(noisy: Floats) -> Floats:
    """Return the Euclidean projection of `noisy` onto the probability simplex."""
    excess = (np.cumsum(np.sort(noisy)[::-1]) - 1) / np.arange(1, len(noisy) + 1)
    proportions: Floats = np.maximum(noisy - excess.max(), 0)
    return proportions


def _warn_about_findings(federation: Federation, patient_count: float, findings: Floats, variance: float) -> None:
    for count, message in zip(findings, FINDING_MESSAGES, strict=True):
        warn_if_significant(federation, count, variance, patient_count + findings[1:].sum(), message)
