"""The `correlation` method: Pearson's correlations, all over the same patients so that none can exceed ±1."""

import math
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, Field

from wardstar.data.cohorts.cohort import Mask
from wardstar.engine.federation import Federation
from wardstar.exhibits import Cell, Heatmap
from wardstar.method import Declaration, Estimate, Method, Variables
from wardstar.spec.analysis import Analysis, Column
from wardstar.spec.variables import coerce_to_list
from wardstar.typing import Floats
from wardstar_methods.shared.counts import validate_result_size
from wardstar_methods.shared.grouped_query import GroupedQuery, QueryPlan
from wardstar_methods.shared.groups import (
    INTERVAL_COLUMNS,
    GroupByParams,
    GroupedResults,
    build_methods_paragraph,
    get_range,
    to_cells,
)
from wardstar_methods.shared.intervals import (
    clip_estimate,
    compute_fieller_interval,
    inflate_variance,
    is_above_noise,
    make_uninformative_estimate,
)
from wardstar_methods.shared.reporting import Z_95
from wardstar_methods.shared.suppression import exclude_disclosive_groups, select_reportable_groups
from wardstar_methods.statistics.cross_products import CovarianceEstimate, CrossProducts, SquaredInfluence

MAX_COLUMNS = 50
DISCLOSURE_DESCRIPTION = (
    "a masked share of each group's patients, sums of products of the columns, and data-quality counts"
)

_SAMPLING_ERROR_SHARE = 0.12
"""The budget share of the second round, which measures the sampling error."""


class MatrixParams(GroupByParams):
    """Params of `correlation` and `pca`."""

    columns: Annotated[tuple[Column, ...], BeforeValidator(coerce_to_list)] = Field(
        min_length=2, max_length=MAX_COLUMNS, description="List numeric columns that have a `range` under `variables`."
    )


@dataclass(frozen=True)
class CorrelationMatrix:
    """One group's correlation matrix, with the covariances from which it was computed."""

    covariances: CovarianceEstimate
    has_variance: Mask
    """Whether each column's variance is significantly above 0."""
    sds: Floats
    matrix: Floats

    @classmethod
    def from_covariances(cls, covariances: CovarianceEstimate, count_noise_variance: float) -> CorrelationMatrix:
        """Standardise `covariances`. A column without significant variance gets correlations of 0."""
        variances = np.diag(covariances.covariance)
        noise_variances = np.diag((covariances.noise_effects**2).sum(axis=0))
        has_variance = np.array(list(map(is_above_noise, variances, noise_variances, strict=True))) & is_above_noise(
            covariances.patient_count - 1, count_noise_variance
        )
        sds = np.sqrt(np.where(has_variance, variances, 1))
        matrix = np.clip(covariances.covariance / np.outer(sds, sds), -1, 1) * np.outer(has_variance, has_variance)
        np.fill_diagonal(matrix, 1)
        return cls(covariances, has_variance, sds, matrix)

    @property
    def noise_effects(self) -> Floats:
        """The noise effects on the covariances, divided by the products of the standard deviations."""
        return self.covariances.noise_effects / np.outer(self.sds, self.sds)

    def estimate_exact(self, first: int, second: int) -> Estimate | None:
        """Return the correlation of two columns, by index, with Fisher's interval.

        Return None if either is constant.
        """
        if not (self.has_variance[first] and self.has_variance[second]):
            return None
        value, df = self.matrix[first, second], self.covariances.patient_count - 3
        if df <= 0:
            return make_uninformative_estimate(-1, 1, value)
        # Fisher's interval, computed with the addition formula of tanh, which is also defined at ±1.
        margin = math.tanh(Z_95 / math.sqrt(df))
        interval = (value - margin) / (1 - value * margin), (value + margin) / (1 + value * margin)
        return clip_estimate(value, (1 - value**2) / math.sqrt(df), interval, (-1, 1))

    def estimate_noisy(self, first: int, second: int, influence: float) -> Estimate:
        """Return the correlation of two columns, by index, with Fieller's interval.

        `influence` is the sum of the patients' squared influences on it.
        """
        if not (self.has_variance[first] and self.has_variance[second]):
            return make_uninformative_estimate(-1, 1)
        value = self.matrix[first, second]
        noise_effects = self.covariances.noise_effects
        first_sd, second_sd = self.sds[[first, second]]
        numerator_noise = noise_effects[:, first, second] / (first_sd * second_sd)
        denominator_noise = (
            noise_effects[:, first, first] / first_sd**2 + noise_effects[:, second, second] / second_sd**2
        ) / 2
        sampling_variance = influence / self.covariances.patient_count**2
        interval = compute_fieller_interval(
            value,
            1,
            numerator_noise @ numerator_noise + sampling_variance,
            denominator_noise @ denominator_noise,
            numerator_noise @ denominator_noise,
        )
        return clip_estimate(
            value,
            math.sqrt(((numerator_noise - value * denominator_noise) ** 2).sum() + sampling_variance),
            interval,
            (-1, 1),
        )


PairEstimates = dict[tuple[int, int], Estimate | None]


def _build_products_measure(variables: Variables, params: MatrixParams) -> CrossProducts:
    return CrossProducts(params.columns, tuple(get_range(variables, column) for column in params.columns))


_products_query = GroupedQuery(
    MatrixParams,
    lambda variables, params: QueryPlan(
        [_build_products_measure(variables, params)], (params.by,), params.columns, [params.columns]
    ),
)
_influence_query = GroupedQuery(
    MatrixParams,
    lambda variables, params: QueryPlan(
        [SquaredInfluence(_build_products_measure(variables, params))], (params.by,), params.columns
    ),
    "influence",
)
STEPS = *_products_query.steps, _influence_query.private_step


def declare_columns(params: MatrixParams, analysis: Analysis) -> dict[str, Declaration]:
    """Return the required column declarations. Raise InvalidInputError if the result would have too many cells."""
    validate_result_size(analysis, params.by, len(params.columns) ** 2)
    return params.declare_columns(analysis, *((column, "range") for column in params.columns))


def estimate_correlations(
    federation: Federation, params: MatrixParams
) -> list[tuple[CorrelationMatrix, PairEstimates] | None]:
    """Return each group's correlation matrix and pairwise estimates. None marks a suppressed or empty group."""
    products = _build_products_measure(federation.variables, params)
    query_result = _products_query.run(federation, params, 1 if federation.exact else 1 - _SAMPLING_ERROR_SHARE)
    matrices = [
        CorrelationMatrix.from_covariances(covariances, query_result.noise_variances[products][0])
        for covariances in products.read_covariances(query_result)
    ]
    patient_counts = np.array([matrix.covariances.patient_count for matrix in matrices])
    visible = exclude_disclosive_groups(
        query_result, params.columns, select_reportable_groups(query_result, patient_counts)
    )
    pairs: list[PairEstimates]
    if federation.exact:
        if (
            visible & (is_too_small := patient_counts < (min_size := len(params.columns) * (federation.min_cohort - 1)))
        ).any():
            federation.warn(f"An exact matrix of this size is withheld below {min_size} patients; use fewer columns.")
        visible &= ~is_too_small
        pairs = [{pair: matrix.estimate_exact(*pair) for pair in products.pairs} for matrix in matrices]
    else:
        pairs = [
            {
                pair: matrix.estimate_noisy(*pair, influence)
                for pair, influence in zip(products.pairs, influences, strict=True)
            }
            for matrix, influences in zip(matrices, _measure_influences(federation, params, matrices), strict=True)
        ]
    has_variance: Any = np.array([matrix.has_variance for matrix in matrices])[visible].all(axis=0)
    if constant_columns := [
        f"`{column}`" for column, column_varies in zip(params.columns, has_variance, strict=True) if not column_varies
    ]:
        reason = (
            "does not vary" if federation.exact else "varies too little to be seen through the noise; narrow its range"
        )
        federation.warn(f"Nothing can be said of the correlations of {', '.join(constant_columns)}, which {reason}.")
    return [
        (matrix, estimates) if is_visible else None
        for matrix, estimates, is_visible in zip(matrices, pairs, visible, strict=True)
    ]


def _measure_influences(federation: Federation, params: MatrixParams, matrices: list[CorrelationMatrix]) -> Floats:
    """Measure the sums of squared influences in a second round.

    The closed-form standard error of a correlation is valid for normal data only.
    """
    measure = SquaredInfluence(_build_products_measure(federation.variables, params))
    prior_estimates = measure.build_prior_estimates(
        *map(
            np.array, zip(*((matrix.covariances.means, matrix.sds, matrix.matrix) for matrix in matrices), strict=True)
        )
    )
    sites = federation.sites
    query_result = _influence_query.run(federation, params, _SAMPLING_ERROR_SHARE, prior_estimates)
    influences: Floats = np.vectorize(inflate_variance, "d")(
        query_result.sums[measure], query_result.noise_variances[measure]
    )
    if federation.sites != sites:
        federation.warn(
            "A site was lost after its patients were counted in the correlations, but before their sampling error "
            "was measured. The intervals allow for the largest error possible."
        )
        influences = np.maximum(influences, [[matrix.covariances.patient_count] for matrix in matrices])
    return influences * np.square(prior_estimates["most"])


def run_correlation(federation: Federation, params: MatrixParams) -> Any:
    """Return each group's correlation matrix, and show it."""
    names, diagonal_estimate = params.columns, Estimate(estimate=1, std_error=0, interval=(1, 1))

    def build_result(correlations: CorrelationMatrix, pairs: PairEstimates) -> dict[str, Any]:
        matrix = {
            row_name: {
                column_name: pairs.get((min(i, j), max(i, j)), diagonal_estimate) for j, column_name in enumerate(names)
            }
            for i, row_name in enumerate(names)
        }
        return {"matrix": matrix, "patients": max(round(correlations.covariances.patient_count), 0)}

    def build_rows(result: dict[str, Any]) -> list[list[Cell]]:
        return [
            [row_name, column_name, result["patients"], *to_cells(result["matrix"][row_name][column_name])]
            for index, row_name in enumerate(names, 1)
            for column_name in names[index:]
        ]

    group_estimates = estimate_correlations(federation, params)
    groups = GroupedResults.from_values(
        federation, params.by, (build_result(*group) if group else None for group in group_estimates)
    )
    header = ["first", "second", "patients", "correlation", *INTERVAL_COLUMNS]
    federation.show(groups.build_table("correlation", "Correlations", header, build_rows))
    for level, result in groups.list_visible():
        values = [
            [estimate.estimate if estimate else None for estimate in row.values()] for row in result["matrix"].values()
        ]
        title = groups.format_title("Correlations", level)
        federation.show(Heatmap(title=title, rows=list(names), columns=list(names), values=values, limits=(-1, 1)))
    federation.show(
        build_methods_paragraph(
            federation,
            "Pearson's correlations were taken over the patients with every value, clipped to the declared ranges.",
            "Intervals (95%) use Fisher's transformation, which assumes normality.",
            "Intervals (95%) follow Fieller. They allow for the noise, and for a sampling error that was measured "
            "privately and assumes no normality.",
        )
    )
    return groups.result


method = Method(
    summary="A matrix of Pearson's correlations.",
    leaves=DISCLOSURE_DESCRIPTION,
    params=MatrixParams,
    run=run_correlation,
    steps=STEPS,
    max_rounds=2,
    columns=declare_columns,
)
