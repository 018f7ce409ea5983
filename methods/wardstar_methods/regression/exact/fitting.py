"""The pooled maximum-likelihood fit, computed by Newton's method on secure sums."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from wardstar.errors import AnalysisFailedError
from wardstar.method import Step
from wardstar.typing import Floats
from wardstar_methods.regression import families, triangle
from wardstar_methods.regression.exact import newton, steps
from wardstar_methods.regression.exact.collinearity import find_linear_dependencies
from wardstar_methods.regression.exact.likelihoods import Derivatives
from wardstar_methods.regression.exact.steps import FitCounts, count_disclosed_outcomes, list_indicator_cells
from wardstar_methods.regression.fit_result import FitResult, format_names
from wardstar_methods.regression.model import RegressionModel
from wardstar_methods.shared.multiword_sum import MAX_FLOAT, decode_floats

MAX_ROUNDS = newton.MAX_ITERATIONS + 4
MIN_PATIENTS_PER_PARAMETER = 3


class ExactFitter:
    """Fits a model exactly and enforces its disclosure limits.

    `compute_sum` runs a step and returns its sum over all sites, or its output at a single site. The constructor runs
    the first step, which gives `counts`.
    """

    def __init__(self, compute_sum: Callable[[Step, Any], Floats], model: RegressionModel, min_cohort: int) -> None:
        self._compute_sum, self._model, self._min_cohort = compute_sum, model, min_cohort
        self._names = model.coefficient_names
        self._is_stratified = model.is_stratified
        self._warnings: list[str] = []
        field_count = len(FitCounts._fields)
        coefficient_count = len(self._names)
        counts_per_cell = 1 + count_disclosed_outcomes(model)
        sums = self._query_totals(
            steps.compute_counts,
            field_count + coefficient_count + len(list_indicator_cells(model)) * counts_per_cell,
        )
        self.counts = FitCounts(*map(float, sums[:field_count]))
        self._cell_sizes = list(
            zip(
                list_indicator_cells(model),
                sums[field_count + coefficient_count :].reshape(-1, counts_per_cell),
                strict=True,
            )
        )
        self._centre = (
            sums[field_count : field_count + coefficient_count] / max(self.counts.row_count, 1) * model.has_intercept
        )

    def fit(self, target_name: str | None = None) -> FitResult:
        """Fit the model. If `target_name` names a coefficient, collinearity among the others is tolerated.

        Raise AnalysisFailedError if a disclosure limit is violated, or for collinearity or perfect separation.
        """
        self._validate_cohort()
        scale, extreme_scale = self._query_scales()
        coefficients = self._compute_initial_coefficients()
        initial_derivatives = self._query_derivatives(coefficients)
        if not (
            initial_derivatives.information[0, 0] > 0 and np.abs(initial_derivatives.information).max() < MAX_FLOAT / 2
        ):
            raise AnalysisFailedError(
                "the outcome never varies within a site, or a column is too large; check its coding"
            )
        free_indices = self._select_independent_columns(
            initial_derivatives.information / initial_derivatives.information[0, 0] / np.outer(scale, scale),
            target_name,
        )
        parameter_count = len(free_indices) + self._is_stratified * round(self.counts.site_count)
        self._validate_parameter_count(len(free_indices) if self._model.time else parameter_count)

        # In this basis, the length of a step is the change that it makes to the linear predictor of a typical row.
        basis = np.diag(1 / scale)[:, free_indices]
        information = initial_derivatives.information
        basis = basis @ np.linalg.inv(np.linalg.cholesky(basis.T @ information @ basis / information[0, 0])).T
        problem = newton.NewtonProblem(
            self._model, self._query_derivatives, basis, extreme_scale, self.counts.row_count
        )
        coefficients, final_derivatives, step, status, iteration_count = newton.maximize_likelihood(
            problem, coefficients, initial_derivatives
        )
        diverging_names = (
            self._report_separation(step * scale, final_derivatives) if status == "quasi-separation" else []
        )
        if status == "not converged":
            self._warnings.append(
                f"The fit did not converge in {iteration_count} steps; do not rely on it. Use fewer terms."
            )

        robust = self._model.params.robust
        if robust is None:
            robust = bool(self._model.params.weights) or self.counts.row_count > self.counts.patient_count
        covariance = self._compute_covariance(coefficients, final_derivatives, basis, robust, parameter_count)
        reported_indices = [index for index in free_indices if index or self._model.shows_intercept]
        uncentring_matrix = np.eye(len(scale))
        uncentring_matrix[0, 1:] = -self._centre[1:]
        uses_t = self._model.family == "gaussian" and not robust
        return FitResult(
            names=[self._names[index] for index in reported_indices],
            estimates=uncentring_matrix[reported_indices] @ coefficients,
            covariance=uncentring_matrix[reported_indices] @ covariance @ uncentring_matrix[reported_indices].T,
            status=status,
            iteration_count=iteration_count,
            row_count=round(self.counts.row_count),
            patient_count=round(self.counts.patient_count),
            robust=robust,
            site_effects=self._is_stratified,
            undetermined=diverging_names,
            deviance=final_derivatives.deviance,
            degrees_of_freedom=round(self.counts.row_count) - parameter_count if uses_t else None,
            warnings=self._warnings,
        )

    def _query_totals(self, step: Step, total_count: int, *vectors: Floats) -> Floats:
        return decode_floats(self._compute_sum(step, [total_count, *vectors]))

    def _query_derivatives(self, coefficients: Floats) -> Derivatives:
        coefficient_count = len(coefficients)
        sums = self._query_totals(
            steps.compute_derivatives,
            1 + coefficient_count + triangle.compute_packed_size(coefficient_count),
            self._centre,
            coefficients,
        )
        return Derivatives(
            float(sums[0]), sums[1 : 1 + coefficient_count], triangle.unpack_matrix(sums[1 + coefficient_count :])
        )

    def _reject_small_count(self, patient_count: float, description: str, hint: str) -> None:
        if 0 < round(patient_count) < self._min_cohort:
            raise AnalysisFailedError(
                f"{description} fewer than {self._min_cohort} patients, whom an exact result would disclose; "
                f"{hint}, or give an epsilon"
            )

    def _validate_cohort(self) -> None:
        counts, model = self.counts, self._model
        if not counts.row_count:
            raise AnalysisFailedError("no row has every value that the model needs; check how the columns are coded")
        self._reject_small_count(counts.patient_count, "the model is based on", "widen the cohort")
        if model.params.weights:
            self._reject_small_count(
                counts.weight_sum**2 / counts.squared_weight_sum,
                "the effective sample size under the weights is",
                "narrow their range",
            )
        outcome_counts = [counts.with_outcome, counts.without_outcome] if model.is_binary else [counts.with_outcome]
        for patient_count in outcome_counts if model.is_binary or model.family == "poisson" else []:
            if not patient_count:
                censoring = f", and the unit of `{model.time}`: a time beyond its range is censored" * bool(model.time)
                raise AnalysisFailedError(
                    f"`{model.outcome}` is the same for every patient; check its levels or range{censoring}"
                )
            self._reject_small_count(patient_count, f"one outcome of `{model.outcome}` occurs in", "widen the cohort")
        for patient_count in (counts.above_lower_bound, counts.below_upper_bound, counts.off_both_bounds):
            self._reject_small_count(
                patient_count, f"`{model.outcome}` differs from a bound of its range in", "widen that range"
            )
        for cell, (patient_count, *cell_outcome_counts) in self._cell_sizes:
            group, hint = f"the term `{cell.term}` has a group", "merge levels, filter it out"
            self._reject_small_count(patient_count, f"{group} of", hint)
            for outcome_count in cell_outcome_counts:
                self._reject_small_count(outcome_count, f"{group} in which one outcome occurs in", hint)

    def _validate_parameter_count(self, parameter_count: int) -> None:
        min_per_parameter = min(MIN_PATIENTS_PER_PARAMETER, self._min_cohort)
        if self.counts.patient_count < max(min_per_parameter * parameter_count, parameter_count + 1):
            raise AnalysisFailedError(
                f"there are too few patients for {parameter_count} parameters: "
                f"an exact result needs {min_per_parameter} for each, "
                "and at least one more than all of them; use fewer terms, or widen the cohort"
            )

    def _query_scales(self) -> tuple[Floats, Floats]:
        """Return each design column's standard deviation, and its magnitude among the patients on its smaller side.

        Raise AnalysisFailedError if a small count of patients lies on either side of a regressor's centre.
        """
        coefficient_count = len(self._names)
        totals = self._query_totals(steps.compute_dispersion, 3 * coefficient_count, self._centre)
        squares, above, below = totals.reshape(3, coefficient_count)
        for regressor, *side_counts in zip(self._model.regressors, above[1:], below[1:], strict=True):
            for patient_count in side_counts:
                self._reject_small_count(
                    patient_count, f"the term `{regressor.term}` is based on", "drop or transform it"
                )
        # The second term exceeds the rounding error of a constant column.
        scale: Floats = np.sqrt(squares / self.counts.row_count + (1e-9 * self._centre) ** 2)
        scale[0] = 1
        extreme_scale = np.sqrt(squares / np.maximum(np.minimum(above, below), 1)) * (np.arange(coefficient_count) > 0)
        return np.where(scale > 0, scale, 1), extreme_scale

    def _compute_initial_coefficients(self) -> Floats:
        coefficients, family = np.zeros(len(self._names)), self._model.family
        if self._model.shows_intercept:
            outcome = self.counts.outcome_sum / self.counts.weight_sum
            offset = self.counts.offset_sum / self.counts.weight_sum
            offset = math.log(max(offset, 1 / MAX_FLOAT)) if family == "poisson" else offset
            coefficients[0] = families.apply_link(family, outcome) - offset
        return coefficients

    def _select_independent_columns(self, gram: Floats, target_name: str | None) -> list[int]:
        """Return the indices of the design columns to fit.

        A column that is redundant because of an empty level or a shared pattern of missing values is dropped with a
        warning. Other collinearity raises AnalysisFailedError, unless `target_name` is given and not involved.
        """
        regressors = dict(enumerate(self._model.regressors, 1))
        empty_cells = [cell for cell, (patient_count, *_) in self._cell_sizes if not patient_count]
        empty_names = {cell.name for cell in empty_cells}
        terms_with_empty_level = {cell.term for cell in empty_cells if not cell.is_missing_indicator}
        term_indices = {regressor.term: index for index, regressor in regressors.items()}

        # Order each term's columns in reverse, so that its first non-empty level becomes the reference if the declared
        # reference is empty.
        used_indices = [index for index, regressor in regressors.items() if regressor.name not in empty_names]
        order = sorted(
            used_indices,
            key=lambda index: (regressors[index].is_missing_indicator, term_indices[regressors[index].term], -index),
        )
        order = [0] * self._model.shows_intercept + order
        redundant = find_linear_dependencies(gram, order)
        for index, partner_indices in redundant.items():
            name, partner_names = self._names[index], [self._names[other] for other in sorted(partner_indices)]
            constant = "the sites' own baselines" if self._is_stratified else "a constant"
            partners = format_names(partner_names) or constant
            is_expected = regressors[index].is_missing_indicator or regressors[index].term in terms_with_empty_level
            if target_name in (name, *partner_names) or not (target_name or is_expected):
                raise AnalysisFailedError(
                    f"collinearity: `{name}` is collinear with {partners}; drop one of these terms"
                )
            self._warnings.append(
                f"`{name}` is left out, as it is collinear with {partners}. "
                + ("" if regressors[index].is_missing_indicator else "A level is empty, so it serves as the reference.")
            )
        if levels := [cell.name for cell in empty_cells if not cell.is_missing_indicator]:
            self._warnings.append(f"No patient has {format_names(levels)}, so the model goes without.")
        if not (independent_indices := sorted(set(order) - set(redundant))):
            raise AnalysisFailedError("no covariate varies among these patients; check their levels")
        return independent_indices

    def _report_separation(self, direction: Floats, final_derivatives: Derivatives) -> list[str]:
        """Warn about the coefficients that diverge along `direction`, and return their names.

        Raise AnalysisFailedError if the separation is perfect.
        """
        magnitudes = np.abs(direction[1:])
        is_perfect = (
            self._model.family == "binomial"
            and final_derivatives.deviance < 1e-2 * self.counts.weight_sum / self.counts.row_count
        )
        # Under perfect separation, uninvolved coefficients drift as well, so the threshold is higher.
        threshold = magnitudes.max(initial=0) * (0.25 if is_perfect else 1e-3)
        names = [name for name, magnitude in zip(self._names[1:], magnitudes, strict=True) if magnitude > threshold]
        hint = "merge levels or drop a term"
        if is_perfect:
            raise AnalysisFailedError(
                f"perfect separation: {format_names(names)} predict(s) `{self._model.outcome}` without error, "
                f"so no finite estimate exists; {hint}"
            )
        self._warnings.append(
            f"Quasi-complete separation: {format_names(names)} predict(s) `{self._model.outcome}` perfectly for some "
            f"patients, and so have no finite estimate; {hint}. The other coefficients hold."
        )
        return names

    def _compute_covariance(
        self, coefficients: Floats, final_derivatives: Derivatives, basis: Floats, robust: bool, parameter_count: int
    ) -> Floats:
        row_count, patient_count = self.counts.row_count, self.counts.patient_count
        bread: Floats = basis @ newton.invert_information(basis.T @ final_derivatives.information @ basis) @ basis.T
        if not robust:
            return (
                bread * final_derivatives.deviance / (row_count - parameter_count)
                if self._model.family == "gaussian"
                else bread
            )
        packed_size = triangle.compute_packed_size(len(coefficients))
        meat = triangle.unpack_matrix(
            self._query_totals(steps.compute_score_products, packed_size, self._centre, coefficients)
        )
        if row_count > patient_count and not self._model.time:
            meat *= patient_count / (patient_count - 1) * (row_count - 1) / (row_count - parameter_count)
        covariance: Floats = bread @ meat @ bread
        return covariance
