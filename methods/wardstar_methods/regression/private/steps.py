"""Each patient's contribution to a private fit. The layouts clip it, so no argument can raise a patient's influence."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from wardstar.data.cohorts.cohort import Cohort
from wardstar.formula import Family
from wardstar.formula.prediction import apply_inverse_link
from wardstar.method import Step
from wardstar.privacy.layouts import Cells, Rows
from wardstar.typing import Floats
from wardstar_methods.regression import families, triangle
from wardstar_methods.regression.model import MAX_PRIVATE_PARAMETERS, ModelData, RegressionModel, find_altered_patients

NORM_BIN_EDGES = 2.0 ** (np.arange(-48, 25) / 2)
ALTERED_WEIGHT = 0.25
BASELINE_TERM_COUNT = 2
TIME_KNOT_COUNT = 32
MAX_SCALED_TIME = 2.0
"""The end of a Cox model's transformed time scale."""

_TYPICAL_SCALED_TIME = np.array([MAX_SCALED_TIME / 3])
_BLOCK_SIZE = 1 << 17
_RADAU_QUADRATURE = (((4 - 6**0.5) / 10, (16 - 6**0.5) / 36), ((4 + 6**0.5) / 10, (16 + 6**0.5) / 36), (1.0, 1 / 9))
"""Nodes and weights for integrating over a patient's time at risk. The last node is its end, where an event occurs."""


@dataclass(frozen=True)
class FitState:
    """The hub's current state of the fit, which it sends as the argument of each step.

    The model's columns are those of the design, then those of the baseline hazard, then the site indicators.
    """

    coefficients: Floats
    whitening: Floats
    """The map from the model's columns to the coordinates in which sums are computed."""
    sites: list[str]
    """The sites that have an indicator column."""
    clock: Floats
    """The time transform, as two rows: times, and the approximate cumulative hazard at each.

    On that scale, any baseline hazard is smooth.
    """
    usual_offset: float
    score_unit: float = 1.0
    curvature_unit: float = 1.0
    """A row is downweighted if its covariates could make its score or curvature exceed these units."""
    score_clip: float = 1.0
    curvature_clip: float = 1.0
    """The clipping norms of a patient's total score and curvature, in those units."""
    curvature_share: float = 0.5
    """The fraction of a patient's squared norm that is allocated to the curvature."""

    @property
    def dimension(self) -> int:
        """The number of coordinates in which sums are computed."""
        _, dimension = self.whitening.shape
        return int(dimension)

    @property
    def score_scale(self) -> float:
        """The factor by which scores are multiplied before clipping."""
        return math.sqrt(1 - self.curvature_share) / (self.score_unit * self.score_clip)

    @property
    def curvature_scale(self) -> float:
        """The factor by which curvatures are multiplied before clipping."""
        return math.sqrt(self.curvature_share) / (self.curvature_unit * self.curvature_clip)

    def to_argument(self) -> dict[str, Any]:
        """Return the state in its serializable form."""
        return asdict(self)

    def conform_to(self, model: RegressionModel) -> Self:
        """Return the hub's state with a finite, monotonic `clock`. Raise ValueError if it does not fit `model`.

        Every shape is validated here, so that no later error can depend on the number of rows.
        """
        width = len(model.coefficient_names) + BASELINE_TERM_COUNT * bool(model.time) + len(self.sites)
        if not self.dimension <= width <= MAX_PRIVATE_PARAMETERS + BASELINE_TERM_COUNT:
            # Memory use grows with the row count times the square of the dimension, so running out of it would leak the
            # row count.
            raise ValueError("`whitening` has more coordinates than the model allows, or `sites` is too long")
        return replace(
            self,
            coefficients=self.coefficients.reshape(width),
            whitening=self.whitening.reshape(width, self.dimension),
            clock=np.maximum.accumulate(np.nan_to_num(self.clock.reshape(2, TIME_KNOT_COUNT + 1)), axis=1),
        )


def compute_large_residual(family: Family, mean: Floats) -> Floats:
    """Return a magnitude that few residuals exceed at `mean`.

    For the Gaussian family it is 1, and `score_clip` holds the scale of the residuals.
    """
    if family == "gaussian":
        return np.ones_like(mean)
    return np.maximum(mean, 1 - mean) if family == "binomial" else 1 + 2 * np.sqrt(mean)


def build_baseline_columns(times: Floats) -> list[Floats]:
    """Return the columns of the log baseline hazard, which is quadratic in the transformed `times`."""
    return [times, times * times]


def _expand_rows(model: RegressionModel, state: FitState, data: ModelData) -> Iterator[tuple[list[Floats], Any, Any]]:
    """Yield (extra columns, outcome, exposure): once for a GLM, and for a Cox model once per Poisson quadrature row."""
    if not model.time:
        yield [], data.y, 1.0
        return
    times = np.interp(data.time, *state.clock)
    events = data.y * (data.time <= state.clock[0, -1])
    for node, weight in _RADAU_QUADRATURE:
        yield build_baseline_columns(node * times), events * (node == 1), weight * times


def _add_weighted_columns(columns: Any, weights: Floats, initial: Floats) -> Floats:
    """Return `initial` plus the weighted sum of `columns`.

    This avoids a matrix product, whose rounding can depend on a row's position among the other rows.
    """
    for values, weight in zip(columns, weights, strict=False):
        if weight.any():
            initial = initial + weight[:, None] * values
    return initial


def _compute_row_contributions(model: RegressionModel, state: FitState, data: ModelData, site: str) -> Floats:
    """Return a column per row: the score, the packed curvature, and the squared score norm of a rare event."""
    dimension, family, curvature_share = state.dimension, model.family, state.curvature_share
    transform = np.column_stack([state.coefficients, state.whitening])
    site_term = (
        transform[len(transform) - len(state.sites) + state.sites.index(site)]
        if site in state.sites
        else 0 * transform[0]
    )
    base_projection = _add_weighted_columns(data.x, transform, site_term[:, None] + np.zeros(len(data.y)))

    # The weight depends on the covariates only, so the score stays unbiased. It ignores the row's offset, which can
    # depend on the outcome.
    typical_projection = _add_weighted_columns(
        build_baseline_columns(_TYPICAL_SCALED_TIME) if model.time else [], transform[len(data.x) :], base_projection
    )
    squared_norm = sum(values * values for values in typical_projection[1:])
    typical_mean = apply_inverse_link(family, typical_projection[0] + state.usual_offset)
    if model.time:
        typical_mean = -np.expm1(
            -MAX_SCALED_TIME * typical_mean
        )  # The probability of an event, which ends the time at risk.
    max_squared_score = squared_norm * (compute_large_residual(family, typical_mean) / state.score_unit) ** 2
    leverage = (1 - curvature_share) * max_squared_score + curvature_share * (
        squared_norm * families.compute_variance(family, typical_mean) / state.curvature_unit
    ) ** 2
    weight = data.weight / np.sqrt(np.sqrt(1 + leverage * leverage))

    contributions = np.zeros((dimension + triangle.compute_packed_size(dimension) + 1, len(data.y)))
    rare_residual = compute_large_residual(family, typical_mean) if family == "binomial" else float(family == "poisson")
    contributions[-1] = squared_norm * (weight * rare_residual) ** 2
    for columns, y, exposure in _expand_rows(model, state, data):
        projection = _add_weighted_columns(columns, transform[len(data.x) :], base_projection)
        mean = exposure * apply_inverse_link(family, projection[0] + data.offset)
        contributions[:dimension] += projection[1:] * (weight * (y - mean))
        triangle.add_outer_products(
            projection[1:], weight * families.compute_variance(family, mean), contributions[dimension:-1]
        )
    return contributions


def _compute_patient_contributions(cohort: Cohort, state: FitState) -> Iterator[tuple[slice, Floats, Floats, Floats]]:
    """Yield blocks of patients: their slice, scaled scores, scaled curvatures and rare-event score norms.

    Each array has one column per patient.
    """
    model, dimension = RegressionModel.from_cohort(cohort), state.dimension
    state = state.conform_to(model)
    data = cohort.cached("private", lambda: _build_data_by_patient(model, cohort))
    block_length = max(_BLOCK_SIZE // triangle.compute_packed_size(dimension + 1), 1)
    score_scale, curvature_scale = state.score_scale, state.curvature_scale
    for start in range(0, cohort.size, block_length):
        end = min(start + block_length, cohort.size)
        rows = data[slice(*np.searchsorted(data.patient, [start, end]))]
        with np.errstate(all="ignore"):
            contributions = _compute_row_contributions(model, state, rows, cohort.site)
            if not np.array_equal(rows.patient, np.arange(start, end)):
                contributions = np.array(
                    [np.bincount(rows.patient - start, values, end - start) for values in contributions], float
                )
            parts = (
                contributions[:dimension] * score_scale,
                contributions[dimension:-1] * curvature_scale,
                np.sqrt(contributions[-1]) * score_scale,
            )
        yield slice(start, end), *parts


def _build_data_by_patient(model: RegressionModel, cohort: Cohort) -> ModelData:
    rows = np.flatnonzero(model.find_usable_rows(cohort))
    return model.build_data(cohort, rows[np.argsort(cohort.patient[rows], kind="stable")])


def _compute_norms(columns: Floats) -> Floats:
    with np.errstate(all="ignore"):
        norms: Floats = np.sqrt(np.einsum("ij,ij->j", columns, columns))
    return norms


def compute_score_and_curvature(cohort: Cohort, state: FitState) -> Iterator[Floats]:
    """Yield blocks with one row per patient: the scaled score and the packed curvature."""
    for _, score, curvature, _ in _compute_patient_contributions(cohort, state):
        with np.errstate(all="ignore"):
            # Underestimating the curvature only widens an interval, so it is clipped separately and more tightly than
            # the score.
            curvature /= np.maximum(_compute_norms(curvature) / math.sqrt(state.curvature_share), 1)
        yield np.vstack([score, curvature]).T


def compute_score_products(cohort: Cohort, state: FitState) -> Iterator[Floats]:
    """Yield blocks with one row per patient: the packed outer product of the clipped score, and an altered-data flag.

    The products sum to the middle matrix of the sandwich covariance.
    """
    altered_flags = find_altered_patients(cohort) * ALTERED_WEIGHT
    for patients, score, curvature, _ in _compute_patient_contributions(cohort, state):
        with np.errstate(all="ignore"):
            clip_factor = np.maximum(
                np.hypot(
                    _compute_norms(score), np.minimum(_compute_norms(curvature), math.sqrt(state.curvature_share))
                ),
                1,
            )
            squares = np.zeros_like(curvature)
            triangle.add_outer_products(score / clip_factor, math.sqrt(1 - ALTERED_WEIGHT**2), squares)
        yield np.vstack([squares, altered_flags[patients]]).T


def assign_norm_bins(cohort: Cohort, argument: tuple[FitState, bool]) -> list[NDArray[np.intp]]:
    """Return the histogram bin of each patient's score norm and, if `argument[1]` is true, of their curvature norm."""
    state, include_curvature = argument
    norms = np.zeros((2, cohort.size))
    for patients, score, curvature, rare_event_norms in _compute_patient_contributions(cohort, state):
        norms[:, patients] = np.maximum(_compute_norms(score), rare_event_norms), _compute_norms(curvature)
    return list(np.digitize(norms[: 1 + include_curvature], NORM_BIN_EDGES) - 1)


newton_step = Step(
    compute_score_and_curvature,
    lambda variables, state: Rows(state.dimension + triangle.compute_packed_size(state.dimension)),
    name="score_and_curvature",
    argument_type=FitState,
)
score_products_step = Step(
    compute_score_products,
    lambda variables, state: Rows(triangle.compute_packed_size(state.dimension) + 1),
    name="score_spread",
    argument_type=FitState,
)
norms_step = Step(
    assign_norm_bins,
    lambda variables, argument: Cells((len(NORM_BIN_EDGES) - 1,) * (1 + argument[1])),
    name="sizes",
    argument_type=tuple[FitState, bool],
)
STEPS = (newton_step, score_products_step, norms_step)
