"""Validate a warm start from a released model, and measure data drift since that model was trained."""

import math

import numpy as np
from pydantic import BaseModel

from wardstar.engine.federation import Federation
from wardstar.errors import InvalidInputError
from wardstar_methods.learning.data.examples import OTHER_LEVEL, InputEncoder
from wardstar_methods.learning.defaults import merge_rare_levels
from wardstar_methods.learning.feature_statistics import FeatureStatistics
from wardstar_methods.learning.model_file import ColumnSummary, ModelCard
from wardstar_methods.learning.params import TrainParams
from wardstar_methods.learning.scores import Scores

_DRIFT_THRESHOLDS = {"standard deviations": 0.25, "share": 0.1}


class ColumnShift(BaseModel):
    """The change in one column's mean since the earlier model was trained."""

    column: str
    """The column's name. For a categorical column, it includes the level whose proportion changed most."""
    then: float
    now: float
    shift: float
    unit: str
    noise: float
    drifted: bool


class Drift(BaseModel):
    """The change in test scores and column means since the earlier model was trained."""

    then: Scores | None
    """The earlier model's scores on its original test split."""
    now: Scores | None
    """The same model's scores on the current test split."""
    columns: list[ColumnShift]


def resolve_warm_start_params(
    federation: Federation, params: TrainParams, earlier_card: ModelCard, emit_warnings: bool
) -> TrainParams:
    """Return `params` with omitted `hidden`, `rank` and `l2` taken from the earlier model.

    Raise InvalidInputError if the architecture, columns or levels differ. No budget has been spent at this point.
    """
    earlier_params = earlier_card.params
    resolved = params.model_copy(
        update={
            name: getattr(earlier_params, name) for name in ("hidden", "rank", "l2") if getattr(params, name) is None
        }
    )
    for name in ("model", "target", "features", "hidden", "rank"):
        if getattr(resolved, name) != (value := getattr(earlier_params, name)):
            displayed_value = list(value) if isinstance(value, tuple) else value
            raise InvalidInputError.for_field(
                f"params.{name}", f"the model in `start_from` has {displayed_value}; use the same value"
            )
    columns = (*params.features, params.target)
    if InputEncoder(columns, federation.variables).names != InputEncoder(columns, earlier_card.variables).names:
        raise InvalidInputError.for_field(
            "variables", "the model in `start_from` has other levels; declare the same, in its order"
        )
    if emit_warnings and params.test_share > earlier_params.test_share:
        federation.warn("`test_share` is above the earlier model's, which was trained on some of these test patients.")
    if emit_warnings and params.patience and not earlier_params.patience:
        federation.warn("The earlier model had no `patience`, and so was trained on today's validation patients.")
    return resolved


def build_column_summaries(params: TrainParams, statistics: FeatureStatistics) -> dict[str, ColumnSummary]:
    """Return the column summaries to store in the model card, with rare levels merged."""
    columns = [params.target] if params.model == "factorisation" else [*params.features, params.target]
    statistics_by_column = {name: statistics["columns"][name] for name in columns}
    return {
        name: ColumnSummary(
            mean=merge_rare_levels(column_statistics)[1].tolist(),
            sd=column_statistics["sd"],
            noise=column_statistics["noise"],
        )
        for name, column_statistics in statistics_by_column.items()
    }


def measure_drift(
    federation: Federation, earlier_card: ModelCard, summaries: dict[str, ColumnSummary], scores: Scores | None
) -> Drift:
    """Compare `summaries` with those in `earlier_card`, and warn of drifted columns.

    `scores` are the earlier model's scores on the current test split.
    """
    shifts = []
    for name, current in summaries.items():
        if (previous := earlier_card.summaries.get(name)) is None or len(previous.mean) != len(current.mean):
            continue
        levels = federation.variables[name].levels
        index = int(np.abs(np.subtract(current.mean, previous.mean)).round(12)[::-1].argmax())
        index = len(current.mean) - 1 - index  # On a tie, take the later level, which is not the reference level.
        unit, unit_size = ("share", 1.0) if levels else ("standard deviations", previous.sd or current.sd or 1.0)
        shift = (current.mean[index] - previous.mean[index]) / unit_size
        noise = math.hypot(current.noise, previous.noise) / unit_size
        shifts.append(
            ColumnShift(
                column=f"{name}[{(*levels, OTHER_LEVEL)[index]}]" if levels else name,
                then=previous.mean[index],
                now=current.mean[index],
                shift=shift,
                unit=unit,
                noise=noise,
                drifted=abs(shift) > max(_DRIFT_THRESHOLDS[unit], 4 * noise),
            )
        )
    if drifted_columns := [column_shift.column for column_shift in shifts if column_shift.drifted]:
        federation.warn(f"These have drifted since the earlier model was trained: {', '.join(drifted_columns)}.")
    return Drift(then=earlier_card.test, now=scores, columns=shifts)
