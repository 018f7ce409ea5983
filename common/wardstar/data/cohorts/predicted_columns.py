"""The columns under an analysis's `predict`, each computed per row and limited to its declared range."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from wardstar.data.cohorts.cohort import Cohort
from wardstar.errors import InvalidInputError
from wardstar.formula.design import Design
from wardstar.formula.prediction import predict
from wardstar.formula.syntax import Formula
from wardstar.spec.analysis import Analysis
from wardstar.spec.predicted import Predicted
from wardstar.spec.variables import Variable


def list_model_inputs(model: Predicted) -> list[str]:
    """Return the columns that `model` reads: its covariates and, for a weight, the treatment."""
    formula = Formula.parse(model.formula)
    return [*formula.covariates, *([formula.response] if formula.response and model.gives != "prediction" else [])]


def validate_predictions(analysis: Analysis) -> None:
    """Raise InvalidInputError if an entry of `predict` is invalid or is used by a filter, definition or model."""
    filter_columns = {column for where in analysis.filters.values() for column in where}
    for name, model in analysis.predict.items():
        _validate_model(name, model, analysis.variables)
        is_name_used = name in (*filter_columns, *analysis.derive, *analysis.list_columns_read())
        if is_name_used or analysis.predict.keys() & list_model_inputs(model):
            problem = "is computed last, so no filter, definition or other model can use it or have its name"
            raise InvalidInputError.for_field(f"predict.{name}", problem)


def _validate_model(name: str, model: Predicted, variables: Mapping[str, Variable]) -> None:
    field_path, variable = f"predict.{name}", variables.get(name)
    if not (variable and variable.range) or variable.dated:
        raise InvalidInputError.for_field(
            f"variables.{name}", f"needs the range to keep it in; write `{name}: {{range: [0, 10]}}`"
        )
    try:
        names = Design.from_formula(model.formula, variables, model.missing).names
    except InvalidInputError as error:
        raise InvalidInputError.for_field(field_path, str(error)) from None
    if unknown_names := model.coefficients.keys() - set(names):
        raise InvalidInputError.for_field(
            field_path, f"the formula has no coefficient `{min(unknown_names)}`; it has {', '.join(names)}"
        )
    treatment = variables.get(Formula.parse(model.formula).response or "")
    is_propensity_model = model.family == "binomial" and treatment and len(treatment.levels or ()) == 2
    if model.gives != "prediction" and not is_propensity_model:
        raise InvalidInputError.for_field(
            field_path, "a weight needs a binomial model of a treatment with two `levels`"
        )


def add_predicted_columns(
    cohort: Cohort, models: Mapping[str, Predicted], requested_columns: Collection[str]
) -> Cohort:
    """Return `cohort` with the predicted columns, restricted to `requested_columns`.

    The restriction hides the models' inputs from a method that did not request them.
    """
    columns, clipped = dict(cohort.columns), dict(cohort.clipped)
    for name in models.keys() & set(requested_columns):
        values, variable = _compute_model_column(models[name], cohort), cohort.variables[name]
        assert variable.range is not None
        outside = (values < variable.range[0]) | (values > variable.range[1])
        if variable.outside == "missing":
            values[outside], outside = np.nan, np.zeros_like(outside)
        if variable.fill is not None:
            values[np.isnan(values)] = variable.fill
        columns[name], clipped[name] = np.clip(values, *variable.range), outside
    return replace(
        cohort,
        columns={name: columns[name] for name in requested_columns},
        clipped={name: clipped[name] for name in requested_columns if name in clipped},
    )


def _compute_model_column(model: Predicted, cohort: Cohort) -> NDArray[np.float64]:
    design = Design.from_formula(model.formula, cohort.variables, model.missing)
    prediction = predict(design, model.family, model.coefficients, cohort.columns, len(cohort.patient))
    if model.gives == "prediction":
        return prediction
    treatment = cohort.columns[Formula.parse(model.formula).response or ""]
    with np.errstate(divide="ignore", invalid="ignore"):
        untreated, treated = {
            "ate_weight": (1 / (1 - prediction), 1 / prediction),
            "att_weight": (prediction / (1 - prediction), np.where(np.isnan(prediction), np.nan, 1)),
            "overlap_weight": (prediction, 1 - prediction),
        }[model.gives]
    weights: NDArray[np.float64] = np.select([treatment == 0, treatment == 1], [untreated, treated], np.nan)
    return weights
