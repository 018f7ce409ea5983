"""Derive default hyperparameters from the released feature statistics and the budget. No patient data is read."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wardstar.engine.federation import Federation
from wardstar.engine.messages import DEFAULT_MIN_COHORT
from wardstar.errors import AnalysisFailedError
from wardstar.privacy.layouts import Rows
from wardstar_methods.learning.data.examples import InputEncoder
from wardstar_methods.learning.feature_statistics import ColumnStatistics, FeatureStatistics
from wardstar_methods.learning.models.config import ModelConfig
from wardstar_methods.learning.models.factory import Model
from wardstar_methods.learning.models.network import compute_layer_shapes
from wardstar_methods.learning.models.tasks import Regression, build_task
from wardstar_methods.learning.params import Algorithm, TrainingSettings, TrainParams

MAX_PARAMETERS_PER_ROW = 1 / 3
"""An exact model with more parameters per row could memorise its training rows."""

_MAX_DEFAULT_ROUNDS = 300
_INDICATOR_SCALE = 2.0
"""Gives an indicator that is set in half the rows unit variance, like a standardised numeric feature."""


def get_max_training_rounds(params: TrainParams) -> int:
    """Return `params.rounds`, or the upper bound on its default if it is not set."""
    return _MAX_DEFAULT_ROUNDS if params.rounds is None else params.rounds


def build_model_config(
    federation: Federation,
    params: TrainParams,
    statistics: FeatureStatistics,
    parameter_count_override: int | None = None,
) -> ModelConfig:
    """Choose the model's architecture, input standardisation and regularisation.

    `parameter_count_override` gives the model's size where it does not follow from `params`. Raise AnalysisFailedError
    if an exact model has too many parameters for its training rows.
    """
    variables, statistics_by_column = federation.variables, statistics["columns"]
    inputs, target_statistics = InputEncoder(params.features, variables), statistics_by_column[params.target]
    centre, scale, alias = np.zeros(inputs.width), np.ones(inputs.width), np.arange(inputs.width)
    mean_squared_norm, hidden, rank = 0.0, list(params.hidden or ()), None
    l2 = (12.0 if params.model == "factorisation" else 1.0) if params.l2 is None else params.l2
    output_count = build_task(variables[params.target]).output_count
    max_parameter_count = MAX_PARAMETERS_PER_ROW * statistics["rows"]
    if params.model == "factorisation":
        if item_statistics := statistics_by_column.get(params.features[0]):
            # This scaling equalises the curvature of popular and rare items, so one learning rate suits all.
            scale = ~item_statistics["thin"] / np.sqrt(item_statistics["mean"] + max(l2, 1) / statistics["rows"])
        effective_width = max(int(np.count_nonzero(scale)), 1)
        default_rank = int(np.clip(max_parameter_count // effective_width - 1, 0, 8)) if federation.exact else 0
        rank = default_rank if params.rank is None else params.rank
        parameter_count = effective_width * (rank + 1)
    else:
        for name, column_slice in inputs.column_slices.items():
            if bounds := variables[name].range:
                centre[column_slice] = statistics_by_column[name]["mean"]
                scale[column_slice] = 1 / _get_nonzero_sd(statistics_by_column[name], bounds)
                mean_squared_norm += 1
            else:
                level_aliases, centre[column_slice] = merge_rare_levels(statistics_by_column[name])
                alias[column_slice] = alias[column_slice][level_aliases] if params.rounds != 0 else alias[column_slice]
                scale[column_slice] = _INDICATOR_SCALE
                mean_squared_norm += _INDICATOR_SCALE**2 * float(1 - centre[column_slice] @ centre[column_slice])
        effective_width = len(set(alias)) - len(inputs.levels)
        if params.model == "mlp" and not hidden:
            hidden = [int(np.clip((max_parameter_count - output_count) // (effective_width + 1 + output_count), 2, 32))]
        parameter_count = parameter_count_override or sum(
            rows * columns for rows, columns in compute_layer_shapes(effective_width, hidden, output_count)
        )
    if federation.exact and params.rounds != 0 and parameter_count > max_parameter_count:
        _reject_oversized_model(federation, parameter_count)
    return ModelConfig(
        features=list(params.features),
        target=params.target,
        hidden=hidden,
        rank=rank,
        l2=l2,
        centre=centre,
        scale=scale,
        alias=alias,
        energy=float(mean_squared_norm + 1),
        target_centre=float(target_statistics["mean"][0]),
        target_sd=_get_nonzero_sd(target_statistics, variables[params.target].range or (0, 1)),
    )


def merge_rare_levels(column_statistics: ColumnStatistics) -> tuple[NDArray[Any], NDArray[Any]]:
    """Merge rare levels into the most frequent one.

    Return the alias index of each level, and the merged proportions.
    """
    proportions = column_statistics["mean"]
    level_aliases = np.where(column_statistics["thin"], proportions.argmax(), np.arange(len(proportions)))
    return level_aliases, np.bincount(level_aliases, proportions, len(proportions))


def _get_nonzero_sd(column_statistics: ColumnStatistics, bounds: tuple[float, float]) -> float:
    """Return the column's standard deviation, or the width of `bounds` if the column is constant."""
    return float(
        column_statistics["sd"] if column_statistics["sd"] > 1e-12 * max(map(abs, bounds)) else bounds[1] - bounds[0]
    )


def _reject_oversized_model(federation: Federation, parameter_count: int) -> None:
    problem = f"an exact model may have one parameter for every three training rows, and this has {parameter_count:,}"
    if federation.min_cohort >= DEFAULT_MIN_COHORT:
        raise AnalysisFailedError(f"{problem}; use fewer features or a smaller model, or give an epsilon")
    federation.warn(f"By default, nodes refuse this: {problem}.")


def resolve_settings(
    federation: Federation,
    params: TrainParams,
    statistics: FeatureStatistics,
    model_config: ModelConfig,
    model: Model,
    share: float,
) -> TrainingSettings:
    """Return the training settings, with defaults for all that `params` omits.

    `share` is the budget fraction that is left for the training rounds.
    """
    algorithm = params.resolve_algorithm(federation.exact)
    if federation.exact:
        values = _compute_exact_defaults(federation, params, algorithm, statistics, model_config, model)
    else:
        values = _compute_private_defaults(federation, params, algorithm, statistics, model_config, model, share)
    values |= {
        "algorithm": algorithm,
        "momentum": 0.9 if algorithm in ("fedavgm", "fedadam", "fedsgd") else 0.0,
        "proximal": 0.1 if algorithm == "fedprox" else 0.0,
        "server_learning_rate": 0.15 * _estimate_weight_scale(model_config, model) if algorithm == "fedadam" else 1.0,
    }
    overrides = params.model_dump(
        include=set(TrainingSettings.__dataclass_fields__) - {"batch_size"}, exclude_none=True
    )
    values |= overrides | {"sites_per_round": resolve_sites_per_round(federation, params.sites_per_round)}
    return TrainingSettings(**values)


def resolve_sites_per_round(federation: Federation, requested_count: int | None) -> int | None:
    """Return `requested_count`, raised with a warning to the minimum that the nodes accept even if one site drops out.

    None means all sites.
    """
    min_count = min(federation.min_sites + (federation.analysis.dropouts > 0), len(federation.sites))
    if requested_count is not None and requested_count < min_count:
        federation.warn(
            f"Each round asks {min_count} sites, not {requested_count}, so that the nodes accept every sum."
        )
    return requested_count and max(requested_count, min_count)


def _estimate_weight_scale(model_config: ModelConfig, model: Model) -> float:
    """Return the typical magnitude of the model's weights, relative to those of a dense network."""
    return 1 / float(np.sqrt(np.mean(model_config["scale"] ** 2)) or 1) if model.has_patient_factors else 1.0


def _compute_local_learning_rate(statistics: FeatureStatistics, model_config: ModelConfig, model: Model) -> float:
    """Derive a learning rate from a bound on the curvature of the mean loss.

    A classifier's gradient is also bounded, so it tolerates a larger rate.
    """
    if model.has_patient_factors:
        return 0.5
    curvature = model.task.max_curvature * (model_config["energy"] + max(model_config["hidden"], default=0) / 2)
    rate_multiplier = (1 if isinstance(model.task, Regression) else 3) * (2 if model_config["hidden"] else 1)
    return 1 / (curvature / rate_multiplier + model_config["l2"] / statistics["rows"])


def _compute_exact_defaults(
    federation: Federation,
    params: TrainParams,
    algorithm: Algorithm,
    statistics: FeatureStatistics,
    model_config: ModelConfig,
    model: Model,
) -> dict[str, Any]:
    if algorithm == "fedsgd":
        rounds = params.rounds or _MAX_DEFAULT_ROUNDS
        rate = (
            min(2 / math.sqrt(rounds), 0.4)
            * _estimate_weight_scale(model_config, model)
            / (3 if model_config["hidden"] else 1)
        )
        return {"rounds": rounds, "learning_rate": rate, "evaluate_every": max(rounds // 60, 1)}
    # Use the same step count at every site. Otherwise large sites would count twice: by weight and by step count.
    batches = 4 if model.has_patient_factors else int(np.clip(statistics["rows"] / len(federation.sites) / 64, 10, 100))
    return {
        "rounds": 50,
        "learning_rate": _compute_local_learning_rate(statistics, model_config, model),
        "batches": 1 if params.batch_size else batches,
        "batch_size": None if params.batch_size == "full" else params.batch_size,
    }


def _compute_private_defaults(
    federation: Federation,
    params: TrainParams,
    algorithm: Algorithm,
    statistics: FeatureStatistics,
    model_config: ModelConfig,
    model: Model,
    share: float,
) -> dict[str, Any]:
    patient_count = statistics["patients"]
    rows_per_patient = statistics["rows"] / statistics["patients"]
    sites = federation.sites
    is_local = algorithm != "fedsgd"
    variance = federation.variance_of(Rows(1), share, sites=sites[:1] if is_local else None)
    sigma = math.sqrt(variance * (len(sites) if is_local else 1))
    # The noise norm of a mean gradient, relative to the clip norm, if all of `share` were spent on one gradient.
    relative_noise = sigma * math.sqrt(model.size) / patient_count
    clip, distance = _estimate_clip_and_distance(model_config, model, relative_noise)
    clip = params.clip or clip * math.sqrt(rows_per_patient)

    if is_local:
        rounds = params.rounds or 30
        batch_size = patient_count if params.batch_size == "full" else params.batch_size
        batches = int(np.clip(round(patient_count / len(sites) / batch_size), 1, 1000)) if batch_size else 10
        rate = distance * rows_per_patient / (clip * relative_noise * rounds * batches * (params.local_epochs or 1))
        return {
            "rounds": rounds,
            "evaluate_every": max(rounds // 3, 1),
            "clip": clip,
            "learning_rate": min(
                rate,
                len(model_config["scale"]) / 20
                if model.has_patient_factors
                else _compute_local_learning_rate(statistics, model_config, model),
            ),
            "batches": batches,
            "sample_rate": 1 / batches,
        }
    rounds = params.rounds or int(np.clip(2 / math.sqrt(relative_noise), 5, 20)) * 10
    # Once the noise is three times the clip norm, sampling costs almost no accuracy compared with a full batch.
    default_batch_size = float(np.clip(3 * patient_count / (sigma * math.sqrt(rounds)), 2048, 16384))
    return {
        "rounds": rounds,
        "evaluate_every": max(rounds // 10, 1),
        "clip": clip,
        # Noise dominates Adam's denominator, so at this rate noise alone would move the weights by `distance`.
        "learning_rate": min(distance / math.sqrt(model.size * rounds), 0.4),
        "sample_rate": 1.0
        if params.batch_size == "full"
        else min((params.batch_size or default_batch_size) / patient_count, 1.0),
    }


def _estimate_clip_and_distance(model_config: ModelConfig, model: Model, relative_noise: float) -> tuple[float, float]:
    """Return the clip norm for one row, and the distance that the weights should move. Both grow as noise falls."""
    if model.has_patient_factors:
        return 0.3, float(np.interp(math.log10(relative_noise), [-1.5, -0.7], [0.45, 0.25])) * math.sqrt(model.size)
    clip_multiplier = float(np.interp(math.log10(relative_noise), [-3.5, -2.5, -1], [2, 1.2, 0.6]))
    distance = float(np.interp(math.log10(relative_noise), [-3, -1.8, -0.7], [4, 3, 1.7]))
    typical_gradient = math.sqrt(2 * model_config["energy"] * model.task.max_curvature)
    return clip_multiplier * typical_gradient, distance * model.task.output_count**0.5 * (
        1.5 if model_config["hidden"] else 1
    )
