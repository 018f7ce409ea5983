"""A private fit: distribution estimates, a starting state, noisy Newton steps, and intervals that include the noise."""

from typing import Any

import numpy as np

from wardstar.engine.federation import Federation
from wardstar.method import Step
from wardstar.typing import Floats
from wardstar_methods.regression import triangle
from wardstar_methods.regression.fit_result import ALTERED_WARNING, FitResult, format_names
from wardstar_methods.regression.model import MAX_PRIVATE_PARAMETERS, RegressionModel
from wardstar_methods.regression.private.initialization import InitialState, compute_initial_state
from wardstar_methods.regression.private.noisy_newton import FINAL_ROUND_COUNT, NoisyNewtonOptimizer, Solution
from wardstar_methods.regression.private.profiling import estimate_distributions
from wardstar_methods.regression.private.steps import BASELINE_TERM_COUNT, score_products_step
from wardstar_methods.shared.reporting import warn_if_significant

_MIN_EVENTS_PER_NOISE_SD = 25
"""The events per unit of noise in the curvature that a Cox model needs for its full baseline and default site effects.
"""
_BASELINE_RELATIVE_ERROR = 0.005
"""The relative bias that a smooth baseline hazard can cause in a Cox coefficient.

It matters only in very large cohorts.
"""
_UNDETERMINED_ERROR_FACTOR = 1e6
"""The factor on an undetermined coefficient's standard error. It stands for infinity, which JSON cannot represent."""


def fit_private(
    federation: Federation, model: RegressionModel, budget: float
) -> tuple[FitResult, InitialState, Solution]:
    """Fit `model` with the fraction `budget` of the analysis's privacy budget.

    Return the result, with the initial state and the solution, from which per-site fits start.
    """

    def query_sum(step: Step, argument: Any, share: float) -> tuple[Floats, float]:
        release = federation.sum(step, argument, share=share)
        values = release.values.copy()
        sites_by_round.append(federation.sites)
        if step is score_products_step and sites_by_round[-FINAL_ROUND_COUNT] != sites_by_round[-1]:
            federation.warn(
                "A site was lost after its patients were counted in the estimates, but before their sampling error "
                "was measured. The intervals allow for the largest error possible."
            )
            values[:-1] = triangle.pack_matrix(profile.patient_count * np.eye(len(triangle.unpack_matrix(values[:-1]))))
        return values, release.variance**0.5

    sites_by_round: list[list[str]] = []
    profile = estimate_distributions(federation, model, budget)
    warnings, sites = [], federation.sites[1:] if model.is_stratified else []
    parameter_count = len(model.coefficient_names) + BASELINE_TERM_COUNT + len(sites)
    has_enough_events = (
        parameter_count <= MAX_PRIVATE_PARAMETERS
        and profile.patient_count * profile.event_fraction
        > _MIN_EVENTS_PER_NOISE_SD * profile.unit_noise_sd * parameter_count**1.5
    )
    if model.params.site_effects is None and sites and not has_enough_events:
        sites = []
        warnings.append(
            "The sites share one baseline hazard, as an effect for each would drown in the noise. "
            "If they differ in both risk and covariates, set `site_effects: true`."
        )
    initial_state = compute_initial_state(model, profile, sites, BASELINE_TERM_COUNT if has_enough_events else 1)
    solution = NoisyNewtonOptimizer(
        query_sum,
        model.family,
        initial_state,
        profile.patient_count,
        profile.unit_noise_sd,
        budget - profile.spent_share,
    ).run()
    warn_if_significant(federation, *solution.altered, profile.patient_count, ALTERED_WARNING)

    reported_indices = np.arange(not model.shows_intercept, len(model.coefficient_names))
    names = [model.coefficient_names[index] for index in reported_indices]
    # A covariate whose distribution is unresolved was not adjusted for, which can bias any coefficient.
    is_undetermined = solution.undetermined[reported_indices] | bool(profile.unresolved_columns)
    undetermined = [name for name, flag in zip(names, is_undetermined, strict=True) if flag]
    covariance = inflate_covariance(solution, initial_state, model)[np.ix_(reported_indices, reported_indices)]
    factors = np.where(is_undetermined, _UNDETERMINED_ERROR_FACTOR * np.maximum(1, np.diag(covariance) ** -0.5), 1)
    if undetermined:
        warnings.append(
            f"Under this much noise the data do not determine {format_names(undetermined)}. "
            "There may be too few patients, "
            "a rare level, collinearity or separation; use fewer terms, more patients or a larger epsilon."
        )
    if not solution.has_converged:
        warnings.append("The fit had not settled when its budget ran out; look for separation, or use fewer terms.")
    fit = FitResult(
        names=names,
        estimates=solution.state.coefficients[reported_indices],
        covariance=covariance * np.outer(factors, factors),
        status="converged" if solution.has_converged else "not converged",
        iteration_count=solution.iteration_count,
        row_count=round(profile.patient_count * profile.rows_per_patient),
        patient_count=round(profile.patient_count),
        robust=True,
        site_effects=bool(sites),
        undetermined=undetermined,
        warnings=warnings,
    )
    return fit, initial_state, solution


def inflate_covariance(solution: Solution, initial_state: InitialState, model: RegressionModel) -> Floats:
    """Return the solution's covariance, inflated for non-Gaussian models.

    The curvature changes across a wide interval, so the normal approximation undercovers on one side. A Cox model also
    gets a term for the error of its smooth baseline.
    """
    if model.family == "gaussian":
        return solution.covariance
    squared_unit_step = np.square(initial_state.frame.whitening).sum(axis=1) * initial_state.stride**2
    factors = np.sqrt(1 + 1.5 * np.diag(solution.covariance) / np.maximum(squared_unit_step, 1e-300))
    covariance: Floats = solution.covariance * np.outer(factors, factors)
    if model.time:
        covariance += _BASELINE_RELATIVE_ERROR**2 * np.outer(solution.state.coefficients, solution.state.coefficients)
    return covariance
