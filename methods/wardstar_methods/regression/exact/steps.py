"""Site-side steps, which compute the sums for an exact fit."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from wardstar.data.cohorts.cohort import Cohort, Mask
from wardstar.formula.design import Regressor
from wardstar.method import Step
from wardstar.typing import Floats
from wardstar_methods.regression import triangle
from wardstar_methods.regression.exact.likelihoods import CoxLikelihood, GlmLikelihood
from wardstar_methods.regression.model import RegressionModel, find_altered_patients
from wardstar_methods.shared.multiword_sum import build_float_layout, encode_floats
from wardstar_methods.shared.patients import find_patients_off_bounds


class FitCounts(NamedTuple):
    """The counts and totals from the first round, for disclosure checks, warnings and starting values."""

    row_count: float
    patient_count: float
    site_count: float
    with_outcome: float
    """The number of patients with an outcome above 0."""
    without_outcome: float
    """The number of patients with an outcome below 1."""
    above_lower_bound: float
    below_upper_bound: float
    off_both_bounds: float
    """The number of patients who count in both `above_lower_bound` and `below_upper_bound` of the outcome's range."""
    altered: float
    incomplete: float
    undecided: float
    weight_sum: float
    squared_weight_sum: float
    outcome_sum: float
    offset_sum: float


def list_indicator_cells(model: RegressionModel) -> list[Regressor]:
    """Return a regressor for every subgroup that a term distinguishes.

    This includes reference levels, which have no design column.
    """
    candidates = (*model.regressors, *model.design.references)
    return [cell for cell in candidates if any(part.kind != "number" for part in cell.parts)]


def count_disclosed_outcomes(model: RegressionModel) -> int:
    """Return how many outcome counts per cell a released fit discloses.

    The first is the number of patients above the lowest outcome, and the second the number below the highest. A
    coefficient's variance reveals its cell's event count, and other terms barely obscure it.
    """
    return 1 if model.time or (model.family == "poisson" and not model.is_binary) else 2


class _SiteData:
    """A site's usable rows, centred on their local means so that a large origin loses no precision."""

    def __init__(self, cohort: Cohort) -> None:
        self.model = model = RegressionModel.from_cohort(cohort)
        self.usable = model.find_usable_rows(cohort)
        rows = np.flatnonzero(self.usable)
        if model.time:
            rows = rows[np.lexsort((model.compute_outcomes(cohort)[rows], -cohort.columns[model.time][rows]))]
        self.data = model.build_data(cohort, slice(None) if self.usable.all() and not model.time else rows)
        self.row_counts = np.bincount(self.data.patient, minlength=cohort.size)
        self.is_clustered = self.row_counts.max(initial=0) > 1
        self.centre = np.zeros(len(model.coefficient_names))
        for index, values in enumerate(self.data.x[1:], 1):
            self.centre[index] = values.sum() / max(len(values), 1)
            values -= self.centre[index]
        self.likelihood = CoxLikelihood(self.data) if model.time else GlmLikelihood(model, self.data)

    def count_patients(self, rows: Mask) -> int:
        return int(np.count_nonzero(np.bincount(self.data.patient[rows]) if self.is_clustered else rows))

    def build_shift_matrix(self, centre: Floats) -> Floats:
        """Return the map from this site's centring to the hub's `centre`. A site intercept absorbs the difference."""
        shift = np.eye(len(self.centre))
        if not self.model.is_stratified:
            shift[1:, 0] = (self.centre - centre)[1:]
        return shift


def _make_step(name: str, argument_type: Any, compute_totals: Callable[..., Floats]) -> Step:
    """Wrap `compute_totals` as a step that encodes its output.

    `argument_type` is a tuple type: the number of totals, followed by vectors with one entry per coefficient.
    """

    def compute_contribution(cohort: Cohort, argument: tuple[int, *tuple[Floats, ...]]) -> Floats:
        with np.errstate(all="ignore"):
            site = cohort.cached("exact", lambda: _SiteData(cohort))
            vectors = (vector.reshape(len(site.centre)) for vector in argument[1:])
            return encode_floats(compute_totals(site, cohort, *vectors))

    return Step(
        compute_contribution,
        lambda variables, argument: build_float_layout(argument[0]),
        name=name,
        argument_type=argument_type,
    )


@partial(_make_step, "tally", tuple[int])
def compute_counts(site: _SiteData, cohort: Cohort) -> Floats:
    """Return a `FitCounts`, the sum of each design column, and each indicator cell's patient counts.

    A cell has its total count, followed by `count_disclosed_outcomes` counts by outcome.
    """
    data, model, present = site.data, site.model, site.row_counts > 0
    weights = np.bincount(data.patient, data.weight) if model.params.weights else site.row_counts * 1.0
    above, below, within = (int(mask.sum()) for mask in find_patients_off_bounds(cohort, model.outcome, site.usable))
    counts = FitCounts(
        row_count=len(data.y),
        patient_count=int(present.sum()),
        site_count=float(present.any()),
        with_outcome=site.count_patients(data.y > 0),
        without_outcome=site.count_patients(data.y < 1),
        above_lower_bound=above,
        below_upper_bound=below,
        off_both_bounds=within,
        altered=int((find_altered_patients(cohort) & present).sum()),
        incomplete=int(np.count_nonzero(np.bincount(cohort.patient[~site.usable]))),
        undecided=int(cohort.undecided.sum()),
        weight_sum=weights.sum(),
        squared_weight_sum=float(weights @ weights),
        outcome_sum=(data.weight * data.y).sum(),
        offset_sum=(data.weight * (np.exp(data.offset) if model.family == "poisson" else data.offset)).sum(),
    )
    outcomes = cohort.columns[model.outcome]
    lower_bound, upper_bound = cohort.variables[model.outcome].range or (0, 1)
    masks = [site.usable, site.usable & (outcomes > lower_bound), site.usable & (outcomes < upper_bound)]
    masks = masks[: 1 + count_disclosed_outcomes(model)]
    cell_masks = (model.design.evaluate_regressor(cell, cohort.columns) != 0 for cell in list_indicator_cells(model))
    subgroup_masks = (rows & mask for rows in cell_masks for mask in masks)
    sizes = [
        np.count_nonzero(np.bincount(cohort.patient[rows]) if site.is_clustered else rows) for rows in subgroup_masks
    ]
    return np.concatenate([counts, site.centre * counts.row_count, sizes])


@partial(_make_step, "spread", tuple[int, Floats])
def compute_dispersion(site: _SiteData, cohort: Cohort, centre: Floats) -> Floats:
    """Return each design column's sum of squares about `centre`, and the numbers of patients above and below it."""
    statistics = []
    for values, origin in zip(site.data.x, centre - site.centre, strict=True):
        squares = values @ values + len(values) * origin**2
        if site.model.is_stratified:
            # Only within-site differences inform the coefficient, so it is based on the smaller side at each site.
            statistics.append((squares, *[min(site.count_patients(values > 0), site.count_patients(values < 0))] * 2))
        else:
            statistics.append((squares, site.count_patients(values > origin), site.count_patients(values < origin)))
    return np.array(statistics, np.float64).T.ravel()


@partial(_make_step, "derivatives", tuple[int, Floats, Floats])
def compute_derivatives(site: _SiteData, cohort: Cohort, centre: Floats, coefficients: Floats) -> Floats:
    """Return the deviance, the score and the packed information matrix at `coefficients`, in the hub's centring."""
    shift = site.build_shift_matrix(centre)
    deviance, score, information = site.likelihood.compute_derivatives(coefficients @ shift)
    if site.model.is_stratified:
        information[0, 1:] = information[1:, 0] = 0
    return np.concatenate([[deviance], shift @ score, triangle.pack_matrix(shift @ information @ shift.T)])


@partial(_make_step, "squared_scores", tuple[int, Floats, Floats])
def compute_score_products(site: _SiteData, cohort: Cohort, centre: Floats, coefficients: Floats) -> Floats:
    """Return the sum of outer products of per-patient scores at `coefficients`, as a packed triangle.

    This is the middle matrix of the cluster-robust covariance.
    """
    shift = site.build_shift_matrix(centre)
    scores = site.likelihood.compute_scores(coefficients @ shift)
    if site.is_clustered:
        scores = np.array([np.bincount(site.data.patient, values) for values in scores])
    return triangle.pack_matrix(shift @ (scores @ scores.T) @ shift.T)


STEPS = (compute_counts, compute_dispersion, compute_derivatives, compute_score_products)
