"""The params of the survival methods, their validation, and the public time grid that they define."""

import math
from collections.abc import Mapping
from typing import Self

import numpy as np
from pydantic import Field, model_validator

from wardstar.document import Section
from wardstar.errors import InvalidInputError
from wardstar.method import Declaration, Variables
from wardstar.spec.analysis import Analysis, Column
from wardstar.typing import Floats
from wardstar_methods.shared.follow_up import validate_follow_up
from wardstar_methods.shared.groups import get_range

MAX_GROUPS = 50
MAX_STEPS = 50_000
"""The limit on the grid's steps, summed over all groups."""
MAX_HALVINGS = 4
MAX_SUBDIVISIONS = 20
_DEFAULT_STEP_COUNT = 200


class SurvivalParams(Section):
    """Params of a survival analysis."""

    time: Column = Field(description="Name the time to the event or to censoring. It needs a `range`.")
    event: Column = Field(description="Name a column with two `levels`, of which the second is the event.")
    by: Column | None = Field(None, description="A column with `levels`, one for each group.")
    weights: Column | None = Field(None, description="A column of weights with a `range`, such as propensity weights.")
    step: float | None = Field(None, gt=0, description="The spacing of the time grid. Default: chosen for the cohort.")
    times: list[float] | None = Field(None, min_length=1, description="Times to tabulate. They join the grid.")

    @model_validator(mode="after")
    def _validate_distinct_columns(self) -> Self:
        columns = [name for name in (self.time, self.event, self.by, self.weights) if name]
        if len(set(columns)) < len(columns):
            raise ValueError("one column is named twice; `time`, `event`, `by` and `weights` must all differ")
        return self

    def get_group_names(self, variables: Variables) -> tuple[str, ...]:
        """Return the levels of `by`, or the single name `all` if there is no such column."""
        return variables[self.by].levels or () if self.by else ("all",)

    def get_max_weight(self, variables: Variables) -> float:
        """Return the upper bound of the range of `weights`, or 1 if the analysis is unweighted."""
        return get_range(variables, self.weights)[1] if self.weights else 1.0

    def build_grid(self, variables: Variables, stride: int = 1, halvings: int = 0, subdivisions: int = 1) -> Floats:
        """Return the sorted time grid, which spans the range of `time` and includes each of `times`."""
        return np.union1d(self._build_base_grid(variables, stride, halvings, subdivisions), self.times or [])

    def get_max_subdivisions(self, variables: Variables) -> int:
        """Return the largest number of parts into which a step of the default grid may be split, given MAX_STEPS."""
        limit = (MAX_STEPS // len(self.get_group_names(variables)) - len(self.times or ())) // _DEFAULT_STEP_COUNT
        return next(subdivisions for subdivisions in (MAX_SUBDIVISIONS, 10, 5, 2, 1) if subdivisions <= max(limit, 1))

    def _build_base_grid(self, variables: Variables, stride: int, halvings: int, subdivisions: int) -> Floats:
        """Return the grid without `times`.

        Only the default grid is subdivided or coarsened, never one with a set `step`.

        Coarsening keeps every `stride`-th point of the first 1 / 2**`halvings` of the range. Beyond that, each point is
        twice as far from the start as the previous one.
        """
        start, end = get_range(variables, self.time)
        step = self.step or round_up_step_size((end - start) / _DEFAULT_STEP_COUNT) / subdivisions
        # Round through a decimal string, so that three steps of 0.1 equal the 0.3 parsed from a data file.
        inner_points = [float(f"{start + step * index:.14g}") for index in range(1, math.ceil((end - start) / step))]
        grid = np.unique(np.clip([start, *inner_points, end], start, end))
        if self.step:
            return grid
        uniform_indices = np.arange(0, math.ceil((len(grid) - 1) / 2**halvings) + stride, stride)
        doubling_indices = uniform_indices[-1] * 2 ** np.arange(MAX_HALVINGS + 1)
        return np.unique(grid.take(np.append(uniform_indices, doubling_indices), mode="clip"))


def round_up_step_size(size: float) -> float:
    """Round `size` up to 1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(size))
    return next(digit * power for digit in (1, 2, 5, 10) if digit * power >= size)


def declare_columns(params: SurvivalParams, analysis: Analysis) -> Mapping[str, Declaration]:
    """Return the required column declarations, and validate `params` if all of them are present."""
    roles: dict[str | None, Declaration] = {
        params.time: "range",
        params.event: "levels",
        params.by: "levels",
        params.weights: "range",
    }
    declarations = {name: kind for name, kind in roles.items() if name}
    if all(getattr(analysis.variables.get(name), kind, None) for name, kind in declarations.items()):
        _validate_params(params, analysis.variables)
    return declarations


def _validate_params(params: SurvivalParams, variables: Variables) -> None:
    if len(variables[params.event].levels or ()) != 2:
        raise InvalidInputError.for_field(
            f"variables.{params.event}.levels", "must be two; write them as [censored, event]"
        )
    for name in filter(None, (params.time, params.weights)):
        if variables[name].dated or get_range(variables, name)[0] < 0:
            raise InvalidInputError.for_field(
                f"variables.{name}.range", "must be non-negative numbers; write it as [0, highest]"
            )
    validate_follow_up(variables, params.time)
    start, end = get_range(variables, params.time)
    if params.times and not (start <= min(params.times) and start < max(params.times) <= end):
        raise InvalidInputError.for_field(
            "params.times", f"must lie within the range of `{params.time}`, and go past its start"
        )
    group_count = len(params.get_group_names(variables))
    if group_count > MAX_GROUPS:
        raise InvalidInputError.for_field("params.by", f"has more than {MAX_GROUPS} levels; use a column with fewer")
    step_count = (end - start) / (params.step or math.inf) + len(params.times or ())
    if step_count * group_count > MAX_STEPS:
        field = "params.step" if params.step else "params.times"
        raise InvalidInputError.for_field(
            field, f"gives more than {MAX_STEPS:,} steps over all groups; use a coarser grid"
        )
