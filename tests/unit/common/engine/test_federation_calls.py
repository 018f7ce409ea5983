"""The engine's `sum`, `select` and `local` calls. The Star tests cover `gather`."""

import numpy as np
import pytest

from support.engine import build_engine, contribute_column
from support.federation import PRIVATE, build_totals_analysis
from wardstar import simulate
from wardstar.errors import AnalysisFailedError, InvalidInputError
from wardstar.method import LocalStep, Step
from wardstar.privacy.layouts import Rows

SITES = [{"age": [60.0] * 300 + [10.0] * 100}, {"age": [70.0] * 200}]
SUM_STEP = Step(contribute_column, lambda variables, argument: Rows(1))


def simulate_totals(**params):
    return simulate(build_totals_analysis(**params), SITES, seed=1).result


def test_select_releases_only_the_choice():
    assert simulate_totals(call="select")["totals"] == [2]


def test_select_requires_noise_by_hub():
    with pytest.raises(AnalysisFailedError, match="needs `noise_by: hub`"):
        simulate_totals(call="select", privacy=PRIVATE | {"noise_by": "sites"})


def test_local_returns_outputs_by_site_or_summed():
    assert simulate_totals(call="local", privacy="exact")["totals"] == [{"site-1": 19_000, "site-2": 14_000}]
    assert simulate_totals(call="local_sum", privacy="exact")["totals"] == [33_000]
    (noisy,) = simulate_totals(call="local", privacy=PRIVATE | {"noise_by": "sites"})["totals"]
    assert 0 < abs(noisy["site-1"] - 19_000) < 2000


def test_poisson_sample_includes_each_patient_at_sample_rate():
    federation = build_engine([np.ones(1000), np.ones(3000)], [SUM_STEP], PRIVATE | {"epsilon": 1e6})
    counts = [federation.sum(SUM_STEP, share=1 / 400, sample_rate=0.1).values[0] for _ in range(400)]
    assert np.mean(counts) == pytest.approx(400, abs=5)
    assert np.var(counts) == pytest.approx(360, rel=0.4)


def test_sampling_patients_reduces_noise_but_sampling_sites_does_not():
    def measure_variance(**options):
        return build_engine([[1], [1], [1]], [SUM_STEP], PRIVATE).sum(SUM_STEP, share=0.01, **options).variance

    assert measure_variance(sample_rate=0.1) < measure_variance() / 50
    assert measure_variance(sites=["site-00", "site-01"]) == pytest.approx(measure_variance())


def test_release_lists_participating_sites():
    release = build_engine([[0.25], [0.5], [1]], [SUM_STEP]).sum(SUM_STEP, share=1, sites=["site-00", "site-02"])
    assert (release.sites, release.values.tolist()) == (["site-00", "site-02"], [1.25])


def test_shares_cannot_exceed_the_budget():
    federation = build_engine([[1], [1]], [SUM_STEP], PRIVATE)
    for _ in range(10):
        federation.sum(SUM_STEP, share=0.1)
    with pytest.raises(AnalysisFailedError, match="more than its whole budget"):
        federation.sum(SUM_STEP, share=0.001)


def test_a_local_step_cannot_overspend():
    def overspend_budget(context, argument):
        return [context.sum(SUM_STEP, share=0.6) for _ in range(2)]

    step = LocalStep(overspend_budget)
    with pytest.raises(AnalysisFailedError, match="more than its whole budget"):
        build_engine([[1], [1]], [step], PRIVATE).local(step, share=1)


@pytest.mark.parametrize("share", [0, -1, float("nan"), float("inf")])
def test_invalid_share_is_rejected(share):
    with pytest.raises(InvalidInputError, match="share"):
        build_engine([[1], [1]], [SUM_STEP], PRIVATE).sum(SUM_STEP, share=share)
