"""The params of `glm` and `cox`, their validation against the declared variables, and a cohort's design matrix."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from wardstar.data.cohorts.cohort import Cohort, Mask
from wardstar.document import Section
from wardstar.errors import InvalidInputError
from wardstar.formula import Design, Family, Formula, MissingStrategy
from wardstar.formula.design import Regressor
from wardstar.formula.syntax import build_formula_error
from wardstar.formula.transforms import build_missing_indicator
from wardstar.method import Declaration, Variables
from wardstar.spec.analysis import Analysis, Column
from wardstar.typing import Floats
from wardstar_methods.shared.follow_up import validate_follow_up

MAX_PRIVATE_PARAMETERS = 100


class ModelParams(Section):
    """Params that all regression models have."""

    formula: str
    weights: Column | None = Field(None, description="A column of weights, with a `range` that starts at 0 or above.")
    missing: MissingStrategy = Field("complete", description="`indicator` keeps the rows that lack a covariate.")
    robust: bool | None = Field(
        None, description="Sandwich errors. Default: with weights, or if a patient has several rows. Always if private."
    )
    heterogeneity: str | None = Field(None, max_length=2000, description="A coefficient to compare between sites.")


class GlmParams(ModelParams):
    """Params of `glm`."""

    formula: str = Field(description="Give the model, such as `disease ~ age + sex`.")
    family: Family = Field(description="Choose gaussian, binomial or poisson.")
    offset: Column | None = Field(None, description="A column added to the linear predictor.")
    exposure: Column | None = Field(
        None, description="For poisson: a column, such as person-years, whose log is added."
    )
    site_effects: bool = Field(False, description="Give each site an intercept of its own, which is not shown.")


class CoxParams(ModelParams):
    """Params of `cox`."""

    formula: str = Field(description="Give the covariates, such as `age + sex`.")
    time: Column = Field(description="Name the column of follow-up times, with a `range` that starts at 0 or above.")
    event: Column = Field(description="Name a column with two `levels`: censored, then the event.")
    site_effects: bool | None = Field(
        None, description="An exact model is always stratified by site. Default if private: where the noise allows."
    )


@dataclass(frozen=True)
class ModelData:
    """The design matrix and the other model inputs, for a selection of a cohort's rows."""

    x: Floats
    """The transposed design matrix: a row of ones, then one row per regressor."""
    y: Floats
    weight: Floats
    offset: Floats
    time: Floats
    patient: NDArray[np.intp]

    def __getitem__(self, rows: slice | NDArray[np.intp]) -> ModelData:
        x = self.x[:, rows] if isinstance(rows, slice) else self.x.take(rows, axis=1)
        return ModelData(x, self.y[rows], self.weight[rows], self.offset[rows], self.time[rows], self.patient[rows])


@dataclass(frozen=True)
class RegressionModel:
    """A parsed model specification: its design, outcome, family and auxiliary columns."""

    params: GlmParams | CoxParams
    variables: Variables
    design: Design
    outcome: str
    family: Family
    """For a Cox model this is poisson, the likelihood that its private fit uses."""
    has_intercept: bool
    """Whether the model has an intercept, either a single one or one per site."""
    time: str | None = None
    offset: str | None = None
    exposure: str | None = None

    @classmethod
    def from_params(cls, params: GlmParams | CoxParams, variables: Variables) -> Self:
        """Parse `params`. Raise InvalidInputError if the formula is invalid or does not suit the type of model."""
        formula = Formula.parse(params.formula)
        if params.site_effects or isinstance(params, CoxParams):
            formula = replace(formula, intercept=True)
            if not formula.terms:
                raise build_formula_error("has no covariate, so there is nothing to estimate; add one")
        design = Design.from_formula(formula, variables, params.missing)
        if isinstance(params, CoxParams):
            if formula.response:
                raise build_formula_error(
                    "is the right side only, such as `age + sex`; `time` and `event` name the outcome"
                )
            return cls(params, variables, design, params.event, "poisson", True, time=params.time)
        if not formula.response:
            raise build_formula_error("has no outcome; write it as `outcome ~ age + sex`")
        offsets = params.offset, params.exposure
        return cls(params, variables, design, formula.response, params.family, formula.intercept, None, *offsets)

    @classmethod
    def from_cohort(cls, cohort: Cohort) -> Self:
        """Return the model for the cohort's approved params, cached on `cohort`."""
        return cohort.cached("model", lambda: cls.from_params(cohort.params, cohort.variables))

    @cached_property
    def regressors(self) -> list[Regressor]:
        """The design's regressors, without the intercept."""
        return [regressor for regressor in self.design.regressors if regressor.parts]

    @cached_property
    def coefficient_names(self) -> list[str]:
        """The name of each row of `ModelData.x`, starting with `intercept`."""
        return ["intercept", *(regressor.name for regressor in self.regressors)]

    @property
    def is_stratified(self) -> bool:
        """Whether each site has a separate intercept or baseline hazard: true unless `site_effects` is false."""
        return self.params.site_effects is not False

    @property
    def is_binary(self) -> bool:
        """Whether this is a GLM with the binomial family or a categorical outcome."""
        return self.family == "binomial" or bool(self.variables[self.outcome].levels and not self.time)

    @property
    def shows_intercept(self) -> bool:
        """Whether the result includes an intercept."""
        return self.has_intercept and not self.is_stratified and not self.time

    @property
    def covariates(self) -> list[str]:
        """The columns on the right side of the formula."""
        return Formula.parse(self.params.formula).covariates

    @property
    def auxiliary_columns(self) -> list[str]:
        """The numeric columns outside the formula: time, offset, exposure and weights, where given."""
        return [name for name in (self.time, self.offset, self.exposure, self.params.weights) if name]

    def find_usable_rows(self, cohort: Cohort) -> Mask:
        """Return the mask of rows that have every value that the model needs, and a positive weight and exposure."""
        usable = self.design.get_usable_rows(cohort.columns, len(cohort.patient))
        for name in (self.outcome, *self.auxiliary_columns):
            usable &= ~build_missing_indicator(name, self.variables[name]).evaluate(cohort.columns[name])
        for name in filter(None, (self.exposure, self.params.weights)):
            usable &= cohort.columns[name] > 0
        return usable

    def compute_outcomes(self, cohort: Cohort) -> NDArray[Any]:
        """Return each row's outcome. In a Cox model, a time beyond its range is censored at the upper bound."""
        if not self.time:
            return cohort.columns[self.outcome]
        _, end = self.variables[self.time].range or (0, 0)
        return np.where(cohort.clipped[self.time] & (cohort.columns[self.time] == end), 0, cohort.columns[self.outcome])

    def build_data(self, cohort: Cohort, rows: slice | NDArray[np.intp]) -> ModelData:
        """Return the model inputs for the selected `rows` of `cohort`."""
        columns, patient = {name: values[rows] for name, values in cohort.columns.items()}, cohort.patient[rows]
        x = np.empty((len(self.coefficient_names), len(patient)))
        x[0] = 1
        for regressor, output_row in zip(self.regressors, x[1:], strict=True):
            output_row[:] = self.design.evaluate_regressor(regressor, columns)

        def get_column(name: str | None, default: float) -> Floats:
            return columns[name] if name else np.broadcast_to(default, len(patient))

        offset = get_column(self.offset, 0.0)
        if self.exposure:
            offset = offset + np.log(columns[self.exposure])
        y = self.compute_outcomes(cohort)[rows].astype(np.float64, copy=False)
        return ModelData(x, y, get_column(self.params.weights, 1.0), offset, get_column(self.time, 0.0), patient)


def find_altered_patients(cohort: Cohort) -> Mask:
    """Return the mask of patients who have a clipped value, or more rows than `rows_per_patient` allows."""
    clipped = np.zeros(len(cohort.patient), bool)
    for flags in cohort.clipped.values():
        clipped |= flags
    is_altered = cohort.capped.copy()
    is_altered[cohort.patient[clipped]] = True
    return is_altered


def declare_columns(params: GlmParams | CoxParams, analysis: Analysis) -> dict[str, Declaration]:
    """Return the required column declarations.

    Raise InvalidInputError for every error that can be detected without data, before any budget is spent.
    """
    model = RegressionModel.from_params(params, analysis.variables)
    if not model.design.regressors:
        raise build_formula_error("has nothing to estimate; add a covariate, or keep the intercept")
    if len(model.coefficient_names) == 1 and not model.shows_intercept:
        raise build_formula_error(
            "has nothing to estimate, as a category of one level has no contrast; add a level or a covariate"
        )
    for name in filter(None, (model.outcome, model.time)):
        if name in model.covariates:
            raise build_formula_error(f"has the outcome `{name}` among its covariates; remove it")
    if params.heterogeneity is not None and params.heterogeneity not in model.coefficient_names[1:]:
        valid_names = ", ".join(model.coefficient_names[1:][:20]) or "a covariate's, once the formula has one"
        raise InvalidInputError.for_field("params.heterogeneity", f"must name a coefficient; use one of {valid_names}")
    if model.exposure and model.family != "poisson":
        raise InvalidInputError.for_field("params.exposure", "is for the poisson family; use `offset`")
    _validate_declarations(model)
    if model.time:
        validate_follow_up(model.variables, model.time)
    if analysis.privacy == "exact":
        if model.time and not model.is_stratified:
            raise InvalidInputError.for_field(
                "params.site_effects", "an exact Cox model is always stratified by site; remove this"
            )
    elif params.robust is False:
        raise InvalidInputError.for_field("params.robust", "a private model always has robust errors; remove this")
    elif len(model.coefficient_names) + bool(params.site_effects) * len(analysis.sites or ()) > MAX_PRIVATE_PARAMETERS:
        raise build_formula_error(
            f"a private model has at most {MAX_PRIVATE_PARAMETERS} coefficients and site effects; "
            "use fewer terms, or `site_effects: false`"
        )
    declarations: dict[str, Declaration] = dict.fromkeys([model.outcome, *model.covariates], "range or levels")
    return declarations | dict.fromkeys(model.auxiliary_columns, "range")


def _validate_declarations(model: RegressionModel) -> None:
    """Validate the declared outcome and the ranges that must be non-negative. The engine reports undeclared columns."""
    if outcome := model.variables.get(model.outcome):
        low, high = outcome.range or (0, 1)
        is_binary = len(outcome.levels or ()) == 2
        field = f"variables.{model.outcome}"
        if model.time and not is_binary:
            raise InvalidInputError.for_field(
                field, "an event needs two levels; write {levels: [censored, event]}, such as [0, 1]"
            )
        if not (is_binary or outcome.range) or (model.family == "binomial" and not 0 <= low < high <= 1):
            required_range = "a range within [0, 1]" if model.family == "binomial" else "a range"
            raise InvalidInputError.for_field(
                field, f"an outcome needs two levels, of which the second counts as 1, or {required_range}"
            )
    count_column = model.outcome if model.family == "poisson" else None
    for name in filter(None, (count_column, model.time, model.exposure, model.params.weights)):
        if (variable := model.variables.get(name)) and variable.range and variable.range[0] < 0:
            raise InvalidInputError.for_field(
                f"variables.{name}", "cannot be negative in this model; start its range at 0"
            )
