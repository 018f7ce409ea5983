"""The scout algorithm, which needs only secure sums and therefore no trusted hub.

One coarse measurement of many candidates estimates the model's errors. Selecting from it is post-processing, so all of
the remaining budget goes to measurement, in equal portions, each on the marginal with the largest expected error
reduction.
"""

import heapq
import math
from functools import partial

import numpy as np

from wardstar.typing import Floats
from wardstar_methods.synthesis import counting
from wardstar_methods.synthesis.params import SynthesisParams
from wardstar_methods.synthesis.pgm.estimation import Measurement
from wardstar_methods.synthesis.pgm.factors import Scope
from wardstar_methods.synthesis.scoring import MEAN_ABS_NORMAL
from wardstar_methods.synthesis.site_sampler import SiteSampler
from wardstar_methods.synthesis.state import SynthesisState

ONE_WAY_SHARE = 0.1
SCOUTING_SHARE = 0.2
STAGE_COUNT = 4
PORTIONS_PER_COLUMN = 4

_MAX_NOISE_RATIO = 6
"""A pair is scouted only if the total noise over its cells is at most this multiple of the patient count."""
_HIGHER_ORDER_PENALTY = 12
"""The cost multiplier for marginals of three or more columns, since pairs already capture most of their information."""
_MAX_SCOUTED = 5000
_MAX_OVERSIZED = 200
"""After this many candidates in one stage exceed the size limit, the model is considered full."""
_TRIAL_ITERATIONS = 6
_DISPERSIONS = np.geomspace(0.03, 3e4, 25)[:, None]


def run_scout(sampler: SiteSampler, params: SynthesisParams) -> SynthesisState:
    """Measure the one-way marginals, scout the candidates, and spend the remaining budget in STAGE_COUNT stages."""
    state = SynthesisState(sampler, params, ONE_WAY_SHARE)
    state.add_measurements([])
    scopes = _choose_scouted_scopes(state, sampler.remaining_share * SCOUTING_SHARE)
    planner = _MeasurementPlanner(
        state, state.measure_marginals(scopes, sampler.remaining_share * SCOUTING_SHARE) if scopes else []
    )
    portion_count = math.ceil(PORTIONS_PER_COLUMN * len(state.sizes) / STAGE_COUNT)
    for stages_left in range(STAGE_COUNT, 0, -1):
        share = sampler.remaining_share / stages_left
        selections = planner.select_marginals(
            portion_count, (sampler.compute_noise_sd(share / portion_count) / sampler.participation) ** 2
        )
        # Journal the selections, because a replica that takes over may break a near tie differently.
        selections = sampler.federation.remember(partial(list, selections))
        state.add_measurements(
            state.measure_marginals(selections or [(position,) for position in range(len(state.sizes))], share)
        )
        state.report_progress()
    return state


def _choose_scouted_scopes(state: SynthesisState, share: float) -> list[Scope]:
    """Return as many candidates as stay above the noise, which grows with their number.

    Small, high-weight ones have priority.
    """
    scopes = [scope for scope in state.candidate_weights if len(scope) > 1]
    cell_counts = np.array([state.get_cell_count(scope) for scope in scopes])
    costs = cell_counts * [1 if len(scope) == 2 else _HIGHER_ORDER_PENALTY for scope in scopes]
    order = np.lexsort((state.sampler.rng.random(len(scopes)), costs / state.get_weights(scopes)))[:_MAX_SCOUTED]
    noise_sd = state.sampler.compute_noise_sd(share) / state.sampler.participation
    selected: list[Scope] = []
    free_cell_count = counting.MAX_CELLS // 4
    for index in order:
        if (
            costs[index] * noise_sd * math.sqrt(len(selected) + 1) <= _MAX_NOISE_RATIO * state.patient_count
            and cell_counts[index] <= free_cell_count
        ):
            selected.append(scopes[index])
            free_cell_count -= int(cell_counts[index])
    return sorted(selected)


class _MeasurementPlanner:
    def __init__(self, state: SynthesisState, scouted: list[Measurement]) -> None:
        self._state = state
        self._scouted = {measurement.scope: measurement for measurement in scouted}
        self._error_variances: dict[Scope, Floats] = {}
        """For each marginal selected so far, the variance of each cell's error once it has been measured."""

    def select_marginals(self, portion_count: int, variance: float) -> list[Scope]:
        """Greedily select up to `portion_count` marginals, with repeats.

        Gains rarely increase, so only the best is recomputed.
        """
        state = self._state
        queue = sorted((-self._compute_gain(scope, variance)[0], scope) for scope in self._scouted)
        selections: list[Scope] = []
        oversized_count = 0
        while queue and len(selections) < portion_count:
            _, scope = heapq.heappop(queue)
            if oversized_count >= _MAX_OVERSIZED and scope not in self._error_variances:
                continue
            gain, error_variance = self._compute_gain(scope, variance)
            if not queue or -gain <= queue[0][0]:
                if not state.model.tree.can_add_marginal(scope, state.params.max_cells):
                    del self._scouted[scope]
                    oversized_count += 1
                    continue
                if scope not in self._error_variances:
                    state.add_measurements([self._scouted[scope]], _TRIAL_ITERATIONS)
                selections.append(scope)
                self._error_variances[scope] = error_variance
            heapq.heappush(queue, (-gain, scope))
        return selections

    def _compute_gain(self, scope: Scope, variance: float) -> tuple[float, Floats]:
        """Return the expected reduction in weighted L1 error from one more portion, and the remaining variance."""
        if scope in self._error_variances:
            bias, error_variance = np.zeros(1), self._error_variances[scope]
        else:
            bias, error_variance = _estimate_model_error(
                self._scouted[scope], self._state.compute_expected_counts(scope)
            )
        remaining_variance = error_variance * variance / (error_variance + variance)
        error_reduction = np.sqrt(bias**2 + MEAN_ABS_NORMAL**2 * error_variance) - MEAN_ABS_NORMAL * np.sqrt(
            remaining_variance
        )
        return self._state.candidate_weights[scope] * float(error_reduction.sum()), remaining_variance


def _estimate_model_error(scouted: Measurement, expected: Floats) -> tuple[Floats, Floats]:
    """Return the posterior mean and variance of the model's error in each cell.

    The prior variance is the maximum-likelihood multiple of the expected count.
    """
    residuals, noise_variances = (scouted.counts - expected).ravel(), scouted.variances.ravel()
    priors = _DISPERSIONS * expected.ravel()
    total_variances = priors + noise_variances
    deviances = (np.log(total_variances) + residuals**2 / total_variances).sum(axis=1)
    prior = priors[np.argmin(deviances)]
    shrinkage_weight = prior / (prior + noise_variances)
    return shrinkage_weight * residuals, shrinkage_weight * noise_variances
