"""Site-side steps, which assign each patient to one cell of a histogram by group, outcome and time.

The grid and the columns come from the approved params. The hub can only request a finer or coarser default grid.
"""

from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, Any, TypedDict

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from wardstar.data.cohorts.cohort import Cohort, Mask
from wardstar.errors import RefusalCode, SiteRefusedError
from wardstar.method import Step
from wardstar.privacy.layouts import Cells, Entries, Rows
from wardstar.typing import Floats
from wardstar_methods.shared.multiword_sum import build_fraction_layout, encode_fractions
from wardstar_methods.survival.params import MAX_HALVINGS, SurvivalParams

CENSORED, EVENT = 0, 1

SUMMARY_SCALES = np.array([0.5, 1, 1, *[0.85] * (MAX_HALVINGS + 1)])
"""The scale of each summary entry: the flags altered, unusable and undecided, then the squared weight in each of the
time bins, which halve towards the start of the range.
"""
WEIGHT_SCALES = np.sqrt([[0.85], [0.15]])
"""The scales of the weight and of its square, which divide the budget between them."""

DISCLOSURE_DESCRIPTION = (
    "masked shares of eight totals, and of a table of patients by group, time on a public grid, and outcome"
)


class GridSpec(TypedDict):
    """The argument of the histogram steps: how to coarsen or subdivide the default grid, and the total cell count."""

    stride: Annotated[int, Meta(ge=1)]
    halvings: Annotated[int, Meta(ge=0, le=MAX_HALVINGS)]
    parts: Annotated[int, Meta(ge=1)]
    cells: Annotated[int, Meta(ge=1)]


@dataclass(frozen=True)
class _PatientRows:
    """The first complete row of each patient."""

    rows: NDArray[np.intp]
    usable: Mask
    altered: Mask
    """Whether the patient has several complete rows, a clipped weight, or a time below its range."""
    weights: Floats
    """Each patient's weight as a fraction of the maximum weight, or 0 if they have no complete row."""


def _select_patient_rows(cohort: Cohort) -> _PatientRows:
    params: SurvivalParams = cohort.params
    complete = ~np.isnan(cohort.columns[params.time])
    for name in filter(None, (params.event, params.by)):
        complete &= (cohort.columns[name] >= 0) & (cohort.columns[name] < len(cohort.variables[name].levels or ()))
    row_weights = (
        cohort.columns[params.weights] / params.get_max_weight(cohort.variables) if params.weights else complete * 1.0
    )
    candidates = np.flatnonzero(complete & (row_weights > 0))
    patients, first_indices = np.unique(cohort.patient[candidates], return_index=True)
    weights = np.zeros(cohort.size)
    weights[patients] = row_weights[candidates[first_indices]]
    row_counts = np.bincount(cohort.patient[candidates], minlength=cohort.size)
    clipped = cohort.clipped[params.time] & (cohort.columns[params.time] == params.build_grid(cohort.variables)[0])
    if params.weights:
        clipped |= cohort.clipped[params.weights]
    altered = row_counts > 1
    altered[patients] |= clipped[candidates[first_indices]]
    return _PatientRows(candidates[first_indices], row_counts > 0, altered, weights)


def _assign_cells(cohort: Cohort, grid_spec: GridSpec) -> tuple[NDArray[np.intp], Floats]:
    """Return each patient's cell index, or -1 if they have no complete row, and their normalised weight.

    Refuse the request if `grid_spec` has more `parts` than the approved params allow.
    """
    params: SurvivalParams = cohort.params
    stride, halvings, subdivisions = grid_spec["stride"], grid_spec["halvings"], grid_spec["parts"]
    if subdivisions > params.get_max_subdivisions(cohort.variables):
        raise SiteRefusedError(RefusalCode.BAD_REQUEST, f"the time grid's parts={subdivisions} gives too many steps")
    patients, grid = _select_patient_rows(cohort), params.build_grid(cohort.variables, stride, halvings, subdivisions)
    time = cohort.columns[params.time][patients.rows]
    is_beyond_range = (time > grid[-1]) | (cohort.clipped[params.time][patients.rows] & (time > grid[0]))
    is_event = (cohort.columns[params.event][patients.rows] == EVENT) & ~is_beyond_range
    # Censoring times go to the nearest grid point. Rounding them up would keep patients at risk too long, and
    # overestimate survival.
    nearest = np.searchsorted((grid[:-1] + grid[1:]) / 2, time, side="right")
    group = cohort.columns[params.by][patients.rows] if params.by else 0
    cells = np.full(cohort.size, -1)
    cells[patients.usable] = (group * 2 + is_event) * len(grid) + np.where(is_event, grid.searchsorted(time), nearest)
    return cells, patients.weights


def compute_summary_rows(cohort: Cohort, argument: None) -> Floats:
    """Return one row per patient: data-quality flags, then the squared weight in its time bin.

    The entries are scaled by SUMMARY_SCALES.
    """
    patients = _select_patient_rows(cohort)
    flags = [patients.altered, ~patients.usable & ~cohort.undecided, cohort.undecided]
    start, end = cohort.params.build_grid(cohort.variables)[[0, -1]]
    bin_edges = start + (end - start) / 2 ** np.arange(1, MAX_HALVINGS + 1)
    halvings = (cohort.columns[cohort.params.time][patients.rows, None] <= bin_edges).sum(1)
    squared_weights = np.zeros((cohort.size, MAX_HALVINGS + 1))
    squared_weights[patients.usable, halvings] = patients.weights[patients.usable] ** 2
    rows: Floats = np.column_stack([*flags, squared_weights]) * SUMMARY_SCALES
    return rows


def assign_follow_up_cells(cohort: Cohort, grid_spec: GridSpec) -> list[Any]:
    """Return each patient's cell index, for an unweighted histogram."""
    return [_assign_cells(cohort, grid_spec)[0]]


def compute_weighted_entries(cohort: Cohort, grid_spec: GridSpec) -> tuple[Any, Any, Any]:
    """Return two entries per patient for a private histogram: the scaled weight and the scaled squared weight."""
    cells, weights = _assign_cells(cohort, grid_spec)
    return np.arange(cohort.size), np.stack([2 * cells, 2 * cells + 1]), np.stack([weights, weights**2]) * WEIGHT_SCALES


def compute_exact_weighted_sums(cohort: Cohort, grid_spec: GridSpec) -> Floats:
    """Return the encoded patient counts of all cells, then their sums of weights, then of squared weights."""
    cells, weights = _assign_cells(cohort, grid_spec)
    is_valid = (cells >= 0) & (cells < grid_spec["cells"])
    sums = (np.bincount(cells[is_valid], weights[is_valid] ** power, grid_spec["cells"]) for power in range(3))
    return encode_fractions(Fraction(float(total)) for totals in sums for total in totals)


summary_step = Step(
    compute_summary_rows, lambda variables, argument: Rows(len(SUMMARY_SCALES)), name="survey", argument_type=None
)
unweighted_step = Step(
    assign_follow_up_cells,
    lambda variables, grid_spec: Cells((grid_spec["cells"],)),
    name="follow_up",
    argument_type=GridSpec,
)
weighted_step = Step(
    compute_weighted_entries,
    lambda variables, grid_spec: Entries(2 * grid_spec["cells"]),
    name="weighted_follow_up",
    argument_type=GridSpec,
)
exact_weighted_step = Step(
    compute_exact_weighted_sums,
    lambda variables, grid_spec: build_fraction_layout(3 * grid_spec["cells"]),
    name="exact_weighted_follow_up",
    argument_type=GridSpec,
)
STEPS = (summary_step, unweighted_step, weighted_step, exact_weighted_step)
