"""Local steps: sampled sums, and memory between rounds."""

import numpy as np
import pytest

from support import requirements
from support.engine import build_engine, contribute_column
from support.federation import PRIVATE, build_totals_analysis
from wardstar import simulate
from wardstar.errors import AnalysisFailedError
from wardstar.method import LocalStep, Step
from wardstar.privacy.layouts import Rows

SUM_STEP = Step(contribute_column, lambda variables, argument: Rows(1))


def run_local_step(run, **options):
    step = LocalStep(run)
    return build_engine([np.ones(500), []], [step], PRIVATE, seed=1).local(step, share=1, **options)["site-00"]


def test_cost_of_repeated_samples_matches_dp_accounting():
    dp_accounting = requirements.require_module("dp_accounting")
    sums, variance = run_local_step(
        lambda context, _: [[context.sampled_sum(SUM_STEP)[0] for _ in range(400)], context.variance],
        sample_rate=0.1,
        repeats=400,
    )
    sampled = dp_accounting.PoissonSampledDpEvent(0.1, dp_accounting.GaussianDpEvent(variance**0.5))
    assert 0.97 < dp_accounting.rdp.RdpAccountant().compose(sampled, 400).get_epsilon(1e-6) <= 1
    assert (np.mean(sums), np.var(sums)) == (pytest.approx(50, abs=2), pytest.approx(45 + variance, rel=0.2))


@pytest.mark.parametrize(
    ("run", "error"),
    [
        (lambda context, _: [context.sampled_sum(SUM_STEP) for _ in range(4)], "more than its whole budget"),
        (lambda context, _: context.sum(SUM_STEP, share=0.01), "samples only"),
        (lambda context, _: context.exact_cohort.size, "only through noise"),
    ],
)
def test_local_step_cannot_query_beyond_the_charged_cost(run, error):
    with pytest.raises(AnalysisFailedError, match=error):
        run_local_step(run, sample_rate=0.1, repeats=3)


def test_local_memory_persists_between_rounds():
    outcome = simulate(
        build_totals_analysis(privacy="exact", call="running", rounds=3), [{"age": [10.0]}, {"age": [20.0]}]
    )
    assert outcome.result["totals"] == [30, 62, 96]
