"""Between-site heterogeneity of one coefficient. Each site keeps its estimate and sends its moments to a secure sum."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from pydantic import BaseModel
lazy from scipy.special import chdtrc

from wardstar.data.cohorts.cohort import Cohort
from wardstar.engine.federation import Federation
from wardstar.engine.local_query import LocalQueryContext
from wardstar.engine.messages import DEFAULT_MIN_COHORT
from wardstar.errors import AnalysisFailedError, RefusalCode, SiteRefusedError
from wardstar.method import Estimate, LocalStep, Step
from wardstar.privacy.layouts import Cells
from wardstar.typing import Floats
from wardstar_methods.regression.exact.fitting import ExactFitter
from wardstar_methods.regression.fit_result import build_estimate
from wardstar_methods.regression.model import RegressionModel
from wardstar_methods.regression.private.fitting import inflate_covariance
from wardstar_methods.regression.private.initialization import InitialState
from wardstar_methods.regression.private.noisy_newton import NoisyNewtonOptimizer, Solution
from wardstar_methods.shared.multiword_sum import build_float_layout, decode_floats, encode_floats

BUDGET_SHARE = 0.45
ROUND_COUNT = 3
_MIN_SITES = 3
"""The summed moments of only two estimates would reveal both."""
_POSTPROCESSING_SHARE = 1e-6
"""The nominal budget share of a round that reads only values that a site has already made private."""
_COUNT_SHARE = 0.02
_NO_ESTIMATE_NOTE = (
    "A site has none if it has too few patients, in all, at one level or with one outcome there, or if its own fit "
    "separates or does not converge, as when all at one level have the same outcome."
)


class Heterogeneity(BaseModel):
    """A meta-analysis of the sites' estimates of one coefficient."""

    term: str
    sites: int
    """The number of sites that have an estimate."""
    q: float
    p_value: float
    i_squared: float
    """I², as a fraction from 0 to 1."""
    tau_squared: float
    random_effects: Estimate
    by_site: dict[str, Estimate]
    """The estimates of the sites whose stewards allow their release."""


def assign_usable_patients(cohort: Cohort, argument: None) -> list[Any]:
    """Return cell 0 for each patient with a usable row, and -1, which is not counted, for the others."""
    return [(cohort.per_patient(RegressionModel.from_cohort(cohort).find_usable_rows(cohort)) > 0).astype(np.intp) - 1]


_count_step = Step(
    assign_usable_patients, lambda variables, argument: Cells((1,)), name="usable_patients", argument_type=None
)


def _fit_site_exact(context: LocalQueryContext, requested_min_cohort: int) -> list[float]:
    model = RegressionModel.from_cohort(cohort := context.exact_cohort)
    term = str(model.params.heterogeneity)
    with suppress(AnalysisFailedError):
        min_cohort = max(requested_min_cohort, context.min_cohort, DEFAULT_MIN_COHORT)
        fit = ExactFitter(lambda step, argument: step.contribute(cohort, argument), model, min_cohort).fit(
            target_name=term
        )
        if fit.status != "not converged" and term in fit.names and term not in fit.undetermined:
            index = fit.names.index(term)
            return [fit.estimates[index], fit.covariance[index, index]]
    return []


def _fit_site_private(context: LocalQueryContext, initial_state: InitialState) -> list[float]:
    """Refit the site's baseline and the one coefficient, with local noise.

    Return the estimate and its variance, which includes that noise, or an empty list if there is no estimate.
    """
    model = RegressionModel.from_params(context.params, context.variables)
    index = model.coefficient_names.index(str(model.params.heterogeneity))

    def query_sum(step: Step, argument: Any, share: float) -> tuple[Floats, float]:
        return context.sum(step, argument, share=share), math.sqrt(context.variance)

    initial_state = replace(initial_state, frame=initial_state.frame.conform_to(model))
    (patient_count,), noise_sd = query_sum(_count_step, None, _COUNT_SHARE)
    # The hub's starting values can make the fit fail for only some noisy sums. An exception would leak information
    # about those sums without being charged.
    with suppress(Exception), np.errstate(all="ignore"):
        unit_noise_sd, remaining_share = noise_sd * math.sqrt(_COUNT_SHARE), 1 - _COUNT_SHARE
        solution = NoisyNewtonOptimizer(
            query_sum, model.family, initial_state, max(patient_count, noise_sd), unit_noise_sd, remaining_share
        ).run(adapt_clipping=False)
        if solution.has_converged and not solution.undetermined[index]:
            return [
                float(solution.state.coefficients[index]),
                float(inflate_covariance(solution, initial_state, model)[index, index]),
            ]
    return []


def build_local_start(model: RegressionModel, initial_state: InitialState, solution: Solution) -> dict[str, Any]:
    """Return the starting state of the sites' private fits, as a step argument.

    It has two free directions from the pooled fit: the baseline, and the coefficient with the others adjusting to it.
    """
    state, index = solution.state, model.coefficient_names.index(str(model.params.heterogeneity))
    term_direction = state.whitening @ state.whitening[index] / np.linalg.norm(state.whitening[index])
    baseline_direction = (
        np.eye(len(term_direction))[0] * np.linalg.norm(initial_state.frame.whitening[:, 0]) ** model.has_intercept
    )
    local_state = replace(
        state,
        whitening=np.column_stack([baseline_direction, term_direction]),
        curvature_share=initial_state.frame.curvature_share,
    )
    return {**vars(initial_state), "frame": local_state.to_argument()}


def _encode_moments(context: LocalQueryContext, centre: float, tau_squared: float) -> Floats:
    site_estimate = get_site_estimate(context, None)
    if not (site_estimate and site_estimate[1] > 0):
        return encode_floats(np.zeros(5))
    # Use NumPy floats: Python floats would raise on overflow, and only at sites that have an estimate.
    with np.errstate(all="ignore"):
        deviation, weight = np.array([site_estimate[0] - centre, 1 / (site_estimate[1] + max(tau_squared, 0))])
        return encode_floats(np.array([1, weight, weight * deviation, weight * deviation**2, weight**2]))


def compute_fixed_moments(context: LocalQueryContext, argument: tuple[float, int | InitialState]) -> Floats:
    """Fit and store the site's estimate, and return its encoded fixed-effect moments about the pooled estimate."""
    match argument:
        case centre, int(min_cohort) if context.exact:
            site_estimate = _fit_site_exact(context, min_cohort)
        # In an exact analysis, the private fit would skip the disclosure checks.
        case centre, InitialState() as initial_state if not context.exact:
            site_estimate = _fit_site_private(context, initial_state)
        case _:
            raise SiteRefusedError(RefusalCode.BAD_REQUEST, "the hub's step argument is for the other privacy mode")
    context.memory.setdefault("estimate", np.array(site_estimate, np.float64))
    return _encode_moments(context, centre, 0.0)


def compute_random_moments(context: LocalQueryContext, argument: tuple[float, float]) -> Floats:
    """Return the site's encoded random-effects moments.

    Only the first requested τ² is ever used, because sums for many values would reveal the individual sites.
    """
    centre, tau_squared = argument
    return _encode_moments(context, centre, context.memory.setdefault("between", np.array([tau_squared]))[0])


def get_site_estimate(context: LocalQueryContext, argument: None) -> list[float]:
    """Return the site's stored [estimate, variance], or an empty list if it has none."""
    return [float(value) for value in context.memory.get("estimate", ())]


_fixed_moments_step = LocalStep(
    compute_fixed_moments,
    lambda variables, argument: build_float_layout(5),
    name="fixed_moments",
    argument_type=tuple[float, int | InitialState],
)
_random_moments_step = LocalStep(
    compute_random_moments,
    lambda variables, argument: build_float_layout(5),
    name="random_moments",
    argument_type=tuple[float, float],
)
_site_estimate_step = LocalStep(get_site_estimate, is_estimate=True, name="own_estimate", argument_type=None)
STEPS = (_fixed_moments_step, _random_moments_step, _site_estimate_step)


def get_min_site_count(federation: Federation) -> int:
    """Return the number of sites that heterogeneity requires: 2 if every site releases its estimate, otherwise 3."""
    return 2 if federation.sites_with_estimates == federation.sites else _MIN_SITES


def compare_sites(
    federation: Federation, term: str, pooled_estimate: float, local_fit_argument: int | dict[str, Any]
) -> Heterogeneity | None:
    """Return the meta-analysis of `term`, or warn and return None if too few sites have an estimate.

    It uses the DerSimonian-Laird τ², and the Hartung-Knapp adjustment where that widens the interval.
    `local_fit_argument` is the minimum cohort size for exact fits, or the output of `build_local_start`.
    """

    def query_moments(step: LocalStep, argument: Any, share: float) -> list[float]:
        return list(decode_floats(federation.local(step, [pooled_estimate, argument], share=share, summed=True).values))

    count, weight_sum, deviation_sum, square_sum, squared_weights = query_moments(
        _fixed_moments_step, local_fit_argument, BUDGET_SHARE - ROUND_COUNT * _POSTPROCESSING_SHARE
    )
    if (site_count := round(count)) < get_min_site_count(federation):
        federation.warn(
            f"Fewer than {get_min_site_count(federation)} sites have their own estimate of `{term}`, "
            f"so heterogeneity is not given. {_NO_ESTIMATE_NOTE}"
        )
        return None
    if site_count < len(federation.sites):
        federation.warn(
            f"Heterogeneity leaves out {len(federation.sites) - site_count} site(s) "
            f"with no estimate of `{term}`. " + _NO_ESTIMATE_NOTE
        )
    q, degrees_of_freedom = max(square_sum - deviation_sum**2 / weight_sum, 0), site_count - 1
    tau_squared = max(q - degrees_of_freedom, 0) / (weight_sum - squared_weights / weight_sum)
    if tau_squared:
        _, weight_sum, deviation_sum, square_sum, _ = query_moments(
            _random_moments_step, tau_squared, _POSTPROCESSING_SHARE
        )
    mean, std_error = pooled_estimate + deviation_sum / weight_sum, weight_sum**-0.5
    inflation = math.sqrt(max((square_sum - deviation_sum**2 / weight_sum) / degrees_of_freedom, 1))

    by_site = {}
    if len(releasing_sites := federation.sites_with_estimates) >= federation.min_sites:
        site_estimates = federation.local(_site_estimate_step, share=_POSTPROCESSING_SHARE, sites=releasing_sites)
        by_site = {
            site: build_estimate(site_estimate[0], math.sqrt(site_estimate[1]))
            for site, site_estimate in sorted(site_estimates.items())
            if site_estimate
        }
    return Heterogeneity(
        term=term,
        sites=site_count,
        q=q,
        p_value=float(chdtrc(degrees_of_freedom, q)),
        i_squared=1 - degrees_of_freedom / max(q, degrees_of_freedom),
        tau_squared=tau_squared,
        random_effects=Estimate(
            estimate=mean,
            std_error=std_error,
            interval=build_estimate(mean, std_error * inflation, degrees_of_freedom).interval,
        ),
        by_site=by_site,
    )
