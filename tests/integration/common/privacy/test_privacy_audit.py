"""Empirical privacy audits, which measure how well the presence of one worst-case patient can be detected.

Each mechanism runs many rounds with and without that patient, on the real sampler. The best threshold test gives a
lower confidence bound on ε, which must not exceed the ε implied by a site's charge for one round. The same audit must
fail when the noise is halved.
"""

from itertools import cycle

import numpy as np
import pytest

from support.engine import build_engine, contribute_column
from support.privacy_audit import ROUNDS, compute_claimed_guarantee, estimate_epsilon_lower_bound
from wardstar.engine.in_memory import build_simulated_federation
from wardstar.engine.messages import RoundRequest
from wardstar.engine.validation import ValidatedAnalysis
from wardstar.method import LocalStep, Step
from wardstar.privacy.layouts import Cells, Rows
from wardstar.privacy.noise import SecureNoise
from wardstar.serialization import wire
from wardstar.spec.analysis import Analysis
from wardstar.star.script import StarScript
from wardstar.star.settings import ScriptSettings


def assign_single_cell(cohort, argument):
    return [np.zeros(cohort.size, int)]


def compute_local_sum(context, argument):
    return context.sum(ROWS_STEP, share=1)


ROWS_STEP = Step(contribute_column, lambda variables, argument: Rows(1))
CELLS_STEP = Step(assign_single_cell, lambda variables, argument: Cells((1,)))
LOCAL_STEP = LocalStep(compute_local_sum)


def build_federation(patient_count, rho, noise_by="hub", empty_site_count=1):
    """Build a federation whose first site has `patient_count` patients, each at 1e6 times the clipping bound."""
    budget = {"epsilon": 2 * rho * ROUNDS, "delta": 1e-6, "noise_by": noise_by}
    return build_engine([[1e6] * patient_count, *[[]] * empty_site_count], [ROWS_STEP, CELLS_STEP, LOCAL_STEP], budget)


def make_sum_sampler(step, rho=0.3, sample_rate=1.0, **options):
    def sample_sums(patient_count):
        federation = build_federation(patient_count, rho, **options)
        return [federation.sum(step, share=1 / ROUNDS, sample_rate=sample_rate).values[0] for _ in range(ROUNDS)]

    return sample_sums


def sample_selections(patient_count):
    def compute_scores(total):
        return np.array([2 - total[0], total[0]])

    federation = build_federation(patient_count, rho=0.125)
    return [federation.select(CELLS_STEP, score=compute_scores, sensitivity=1, share=1 / ROUNDS) for _ in range(ROUNDS)]


def sample_local_sums(patient_count):
    federation = build_federation(patient_count, rho=0.3)
    return [federation.local(LOCAL_STEP, share=1 / ROUNDS)["site-00"][0] for _ in range(ROUNDS)]


def sample_script_results(patient_count):
    settings = ScriptSettings(data_type="s3", simple_analysis=False, epsilon=1, sensitivity=1, max_rounds=ROUNDS)
    validated = ValidatedAnalysis.validate_analysis(
        StarScript("", settings).resolve_analysis(Analysis(method="star", sites=["a"]))
    )
    federation = build_simulated_federation(validated, {"a": lambda broadcast: wire.dumps(patient_count)})
    return [federation.gather(None, lambda results: wire.decode(results[0]), settings.laplace) for _ in range(ROUNDS)]


MECHANISMS = {
    "gaussian on rows": make_sum_sampler(ROWS_STEP),
    "gaussian on cells": make_sum_sampler(CELLS_STEP),
    "gaussian on a sample": make_sum_sampler(ROWS_STEP, sample_rate=0.8),
    "shares with one colluder": make_sum_sampler(ROWS_STEP, noise_by="sites", empty_site_count=2),
    "exponential": sample_selections,
    "local": sample_local_sums,
    "laplace": sample_script_results,
}


@pytest.mark.parametrize("noise_factor", [1, 0.5], ids=["as built", "noise halved"])
@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_audit_passes_with_full_noise_and_fails_with_half(mechanism, noise_factor, monkeypatch):
    # The hub subtracts the noise share of the colluding site, which is the last of the three.
    share_weights = cycle([1, 1, 0] if "colluder" in mechanism else [1])
    sample_gaussian = SecureNoise.sample_gaussian
    add_laplace_noise = SecureNoise.add_laplace_noise
    sample_index = SecureNoise.sample_index
    get_cost = RoundRequest.get_cost
    charged_costs = []
    monkeypatch.setattr(
        SecureNoise,
        "sample_gaussian",
        lambda self, sigma, n: sample_gaussian(self, sigma * noise_factor, n) * next(share_weights),
    )
    monkeypatch.setattr(
        SecureNoise,
        "add_laplace_noise",
        lambda self, values, scale: add_laplace_noise(self, values, scale * noise_factor),
    )
    monkeypatch.setattr(
        SecureNoise, "sample_index", lambda self, scores, scale: sample_index(self, scores, scale * noise_factor)
    )
    monkeypatch.setattr(
        RoundRequest, "get_cost", lambda self: charged_costs.append(get_cost(self)) or charged_costs[-1]
    )

    without_patient, with_patient = MECHANISMS[mechanism](0), MECHANISMS[mechanism](1)
    epsilon, delta = compute_claimed_guarantee(charged_costs[0])
    measured_epsilon = estimate_epsilon_lower_bound(without_patient, with_patient, delta)
    print(f"{mechanism}: claimed {epsilon:.2f}, found at least {measured_epsilon:.2f}")
    assert (measured_epsilon <= epsilon) == (noise_factor == 1)
