"""The hub-side control flow of `glm` and `cox`, exact or private."""

import math
from typing import Any

from pydantic import BaseModel

from wardstar.engine.federation import Federation
from wardstar.errors import AnalysisFailedError
from wardstar.method import Estimate, Method, Step
from wardstar.typing import Floats
from wardstar_methods.regression import heterogeneity
from wardstar_methods.regression.exact import fitting
from wardstar_methods.regression.exact import steps as exact_steps
from wardstar_methods.regression.fit_result import (
    ALTERED_WARNING,
    INCOMPLETE_WARNING,
    FitResult,
    FitStatus,
    build_estimate,
)
from wardstar_methods.regression.heterogeneity import Heterogeneity
from wardstar_methods.regression.model import CoxParams, GlmParams, RegressionModel, declare_columns
from wardstar_methods.regression.presentation import build_outputs
from wardstar_methods.regression.private import noisy_newton, profiling
from wardstar_methods.regression.private import steps as private_steps
from wardstar_methods.regression.private.fitting import fit_private
from wardstar_methods.shared.reporting import UNDECIDED_WARNING, warn_if_significant

STEPS = (*exact_steps.STEPS, profiling.histogram_step, *private_steps.STEPS, *heterogeneity.STEPS)
MAX_ROUNDS = max(fitting.MAX_ROUNDS, profiling.MAX_ROUNDS + noisy_newton.MAX_ROUNDS) + heterogeneity.ROUND_COUNT
DISCLOSURE_DESCRIPTION = (
    "masked shares of sums over patients, in several rounds: counts, column totals or coarse histograms, and the "
    "likelihood's slope and curvature; with `heterogeneity`, of moments of this site's own estimate, "
    "and that estimate itself if you allow site estimates"
)


class RegressionResult(BaseModel):
    """The result of `glm` and `cox`."""

    coefficients: dict[str, Estimate]
    covariance: list[list[float]]
    """The covariance matrix of the estimates, in the order of `coefficients`."""
    converged: bool
    status: FitStatus
    undetermined: list[str]
    """The names of the coefficients that the data do not determine. Their intervals are extremely wide."""
    iterations: int
    rows: int
    patients: int
    """Like `rows`, this count is noisy unless the analysis is exact."""
    robust: bool
    deviance: float | None
    heterogeneity: Heterogeneity | None


def run_regression(federation: Federation, params: GlmParams | CoxParams) -> RegressionResult:
    """Fit the model, test any `heterogeneity` term across sites, and show the outputs.

    Raise AnalysisFailedError if `heterogeneity` has too few sites, or if an exact model cannot be fitted or released.
    """
    model, term = RegressionModel.from_params(params, federation.variables), params.heterogeneity
    if term and len(federation.sites) < (min_site_count := heterogeneity.get_min_site_count(federation)):
        raise AnalysisFailedError(
            f"`heterogeneity` needs at least {min_site_count} sites here; add sites, or remove it"
        )
    local_fit_argument: Any = federation.min_cohort
    if federation.exact:
        fit = _fit_exact(federation, model)
    else:
        fit, initial_state, solution = fit_private(federation, model, 1 - heterogeneity.BUDGET_SHARE * bool(term))
        local_fit_argument = term and heterogeneity.build_local_start(model, initial_state, solution)
    for warning in fit.warnings:
        federation.warn(warning.strip())
    coefficients = {
        name: build_estimate(value, math.sqrt(max(variance, 0)), fit.degrees_of_freedom)
        for name, value, variance in zip(fit.names, fit.estimates, fit.covariance.diagonal(), strict=True)
    }
    heterogeneity_result = None
    if term and term in coefficients and term not in fit.undetermined:
        heterogeneity_result = heterogeneity.compare_sites(
            federation, term, coefficients[term].estimate, local_fit_argument
        )
    elif term:
        federation.warn(f"`{term}` has no estimate, so heterogeneity is not given.")
    federation.show(*build_outputs(model, fit, coefficients, heterogeneity_result, federation.exact))
    return RegressionResult(
        coefficients=coefficients,
        covariance=fit.covariance.tolist(),
        converged=fit.status == "converged",
        status=fit.status,
        undetermined=fit.undetermined,
        iterations=fit.iteration_count,
        rows=fit.row_count,
        patients=fit.patient_count,
        robust=fit.robust,
        deviance=fit.deviance,
        heterogeneity=heterogeneity_result,
    )


def build_method(summary: str, params_type: type[GlmParams | CoxParams]) -> Method[GlmParams | CoxParams]:
    """Return the regression method that takes params of type `params_type`."""
    return Method(
        summary,
        DISCLOSURE_DESCRIPTION,
        params_type,
        run=run_regression,
        steps=STEPS,
        columns=declare_columns,
        max_rounds=MAX_ROUNDS,
    )


class _SiteLostError(Exception):
    pass


def _fit_exact(federation: Federation, model: RegressionModel) -> FitResult:
    """Fit the exact model. Restart if a site drops out, which invalidates the counts and the disclosure checks."""
    sites = federation.sites

    def compute_sum(step: Step, argument: Any) -> Floats:
        release = federation.sum(step, argument, share=1.0)
        if federation.sites != sites:
            raise _SiteLostError
        return release.values

    try:
        fitter = fitting.ExactFitter(compute_sum, model, federation.min_cohort)
        counts = fitter.counts
        if counts.patient_count or federation.min_cohort > 1:
            federation.require_cohort(counts.patient_count)
        fit = fitter.fit()
    except _SiteLostError:
        return _fit_exact(federation, model)
    for count, description in (
        (counts.altered, ALTERED_WARNING),
        (counts.incomplete, INCOMPLETE_WARNING),
        (counts.undecided, UNDECIDED_WARNING),
    ):
        warn_if_significant(federation, count, 0, counts.patient_count, description)
    return fit
