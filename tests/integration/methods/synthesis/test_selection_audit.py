"""The empirical privacy audit, applied to the selection scores of AIM, DistAIM and FLAIM.

The worst-case patient raises one candidate's score by nearly the whole sensitivity, and lowers the other's as much.
"""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logsumexp

from support.privacy_audit import (
    ROUNDS,
    compute_claimed_guarantee,
    estimate_epsilon_lower_bound,
)
from support.synthesis_factories import build_federation, make_analysis
from wardstar.engine.messages import RoundRequest
from wardstar.errors import SiteRefusedError
from wardstar.privacy.noise import SecureNoise
from wardstar_methods.synthesis import counting
from wardstar_methods.synthesis.algorithms import aim
from wardstar_methods.synthesis.algorithms.local_selection import local_selection_step
from wardstar_methods.synthesis.pgm.model import GraphicalModel
from wardstar_methods.synthesis.scoring import MEAN_ABS_NORMAL, MarginalScorer
from wardstar_methods.synthesis.site_sampler import SiteSampler

VARIABLES = {"a": {"levels": [0, 1, 2]}, "b": {"levels": [0, 1, 2]}}
CODINGS = [
    counting.ColumnCoding("a", np.empty(0), np.array([0, 1, 1, -1, -1, -1], np.int16)),
    counting.ColumnCoding("b", np.empty(0), np.array([0, 1, 2, -1, -1, -1], np.int16)),
]
SCOPES = [(0,), (1,)]
# 100 patients have the first level. The worst-case patient has the second: overrepresented in `a`, under in `b`.
MODEL = {(0,): np.log([1, 1e-9]), (1,): np.log([0.95, 0.05, 1e-9])}
GLOBAL_MARGINALS = {(0,): np.array([95.0, 5]), (1,): np.array([100.0, 0, 0])}


def build_audit_federation(patient):
    table = pd.DataFrame(dict.fromkeys("ab", [0] * 100 + [1] * patient))
    return build_federation(make_analysis(VARIABLES, 2.6, algorithm="flaim"), [table], seed=None)


def make_hub_selection(patient_count, noise_penalty):
    def run_selection(federation):
        scorer = MarginalScorer(
            GraphicalModel((2, 3), MODEL), SCOPES, np.full(2, 7.0), noise_penalty / MEAN_ABS_NORMAL, patient_count
        )
        sampler = SiteSampler(federation, 1)
        state = SimpleNamespace(
            federation=federation,
            sampler=sampler,
            build_count_argument=lambda s: counting.build_count_argument(CODINGS, s),
        )
        aim.select_marginal(state, scorer, 1, federation.sites)

    return run_selection


def make_site_selection(global_marginals, noise_penalty, **changes):
    argument = counting.build_count_argument(CODINGS, SCOPES) | {
        "model": list(MODEL.items()),
        "everyone": list(global_marginals.items()),
        "deviation": noise_penalty / MEAN_ABS_NORMAL,
    }
    return lambda federation: federation.local(local_selection_step, argument | changes, share=1)


# The noise penalty, which is higher for the larger table, makes the candidates tie when the patient is present.
SELECTIONS = {
    "aim": make_hub_selection(100, 8),
    "distaim": make_hub_selection(None, 6),
    "flaim-naive": make_site_selection({}, 6),
    "flaim": make_site_selection(GLOBAL_MARGINALS, 12),
    "flaim with inflated totals": make_site_selection(
        {scope: table * 1e6 for scope, table in GLOBAL_MARGINALS.items()}, 12
    ),
}


def record_selection(selection, patient):
    """Run one real round, and return the scores and scale passed to the sampler, and the cost charged to the site."""
    sampler_calls, charged, choose, cost = [], [], SecureNoise.sample_index, RoundRequest.get_cost
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            SecureNoise,
            "sample_index",
            lambda self, *arguments: sampler_calls.append(arguments) or choose(self, *arguments),
        )
        patch.setattr(RoundRequest, "get_cost", lambda self: charged.append(cost(self)) or charged[-1])
        selection(build_audit_federation(patient))
    return *sampler_calls[0], charged[0]


@pytest.mark.parametrize("scale_factor", [1, 0.5], ids=["as built", "sensitivity halved"])
@pytest.mark.parametrize("name", SELECTIONS)
def test_renyi_divergence_is_within_cost_unless_sensitivity_is_halved(name, scale_factor):
    (before, scale, cost), (after, _, _) = (record_selection(SELECTIONS[name], patient) for patient in (0, 1))
    p, q = (scores / (scale * scale_factor) - logsumexp(scores / (scale * scale_factor)) for scores in (before, after))
    excess = [
        logsumexp(a * x + (1 - a) * y) / (a - 1) / cost.compute_rdp(a)
        for a in range(2, 32)
        for x, y in ((p, q), (q, p))
    ]
    assert (max(excess) <= 1) == (scale_factor == 1)


@pytest.mark.parametrize("scale_factor", [1, 0.4], ids=["as built", "too little noise"])
@pytest.mark.parametrize("name", ["aim", "flaim"])
def test_the_empirical_audit_passes_on_the_real_sampler(name, scale_factor):
    (before, scale, cost), (after, _, _) = (record_selection(SELECTIONS[name], patient) for patient in (0, 1))
    without_patient, with_patient = (
        [1 - SecureNoise().sample_index(s, scale * scale_factor) for _ in range(ROUNDS)] for s in (before, after)
    )
    epsilon, delta = compute_claimed_guarantee(cost)
    assert (estimate_epsilon_lower_bound(without_patient, with_patient, delta) <= epsilon) == (scale_factor == 1)


@given(st.integers(0, 10_000), st.sampled_from([None, 30.0]), st.sampled_from(["none", "one-way", "own"]))
def test_patient_changes_scores_by_at_most_sensitivity(seed, patient_count, skew):
    rng, sizes, scopes = np.random.default_rng(seed), (2, 3, 4), [(0,), (0, 1), (1, 2), (0, 1, 2)]
    model = GraphicalModel(sizes, {(0, 1): rng.normal(0, 4, (2, 3)), (1, 2): rng.normal(0, 4, (3, 4))})
    other = GraphicalModel(sizes, {(0, 1, 2): rng.normal(0, 4, sizes)})
    compared = {"none": [], "one-way": [(0,), (1,), (2,)], "own": scopes}[skew]
    scorer = MarginalScorer(
        model, scopes, rng.uniform(1, 9, 4), 3, patient_count, {s: other.compute_marginal(s) for s in compared}
    )

    def compute_scores(joint):
        return scorer(np.concatenate([np.einsum(joint, [0, 1, 2], list(s)).ravel() for s in scorer.required_scopes]))

    joint = rng.poisson(rng.exponential(2, sizes)).astype(float)
    for patient in np.eye(24):
        assert (
            np.abs(compute_scores(joint + patient.reshape(sizes)) - compute_scores(joint)).max() <= scorer.sensitivity
        )


def test_float32_deviation_does_not_increase_sensitivity():
    """In float32, scores of this size are 32 apart, and the patient moves this one across a rounding boundary."""
    selection = make_site_selection({}, 0, model=[((1,), np.log([0.915, 0.085, 1e-9]))], deviation=np.float32(1.3e8))
    before, after = (record_selection(selection, patient)[0] for patient in (0, 1))
    assert 1 < np.abs(after - before).max() <= 2


@pytest.mark.parametrize(
    "changes",
    [
        {"model": [((0,), np.array([0, np.nan]))]},
        {"model": [((0,), np.array([0, 1e308]))]},
        {"model": [((0,), np.zeros(3))]},
        {"deviation": -1e30},
        {"deviation": np.nan},
        {"deviation": np.array(1.3e8, np.float32)},
        {"codings": [tuple(coding) for coding in CODINGS] * 2},
        {"codings": [("a", np.empty(0), np.zeros(1, np.int16)), tuple(CODINGS[1])], "model": []},
        {"codings": [("a", np.array([2.0, 1.0]), CODINGS[0].bins), tuple(CODINGS[1])]},
    ],
)
@pytest.mark.parametrize("patient", [0, 1])
def test_malformed_argument_is_refused_for_any_cohort(changes, patient):
    with pytest.raises(SiteRefusedError):
        make_site_selection({}, 0, **changes)(build_audit_federation(patient))
