import io
from collections import Counter
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest

from support.synthesis_factories import (
    CATEGORICAL_VARIABLES,
    build_federation,
    compute_total_variation,
    make_analysis,
    make_patients,
    run_synthesis,
    split_into_sites,
)
from wardstar.engine.coordinator import Coordinator
from wardstar.engine.messages import RoundRequest
from wardstar.engine.simulated_sites import InProcessTransport
from wardstar.errors import AnalysisFailedError
from wardstar.serialization import wire

REAL = make_patients(6000)
VARIANTS = {
    "aim": {},
    "aim in fixed rounds": {"rounds": 5, "measuring": 0.5},
    "distaim": {"participation": 0.4},
    "scout": {"noise_by": "sites"},
    "scout on samples": {"noise_by": "sites", "participation": 0.4},
    "flaim": {"noise_by": "sites", "participation": 0.4},
    "flaim adaptive": {"noise_by": "sites", "rounds": "adaptive"},
    "flaim with local steps": {"noise_by": "sites", "local_steps": 3, "rounds": 3, "combine": False},
    "flaim-naive": {"noise_by": "sites"},
    "flaim-random": {"noise_by": "sites", "rounds": 40},
    "flaim-oracle": {},
}


def get_variant_options(variant):
    return {"algorithm": variant.split()[0]} | VARIANTS[variant]


@pytest.mark.parametrize("variant", VARIANTS)
def test_algorithm_recovers_strong_dependence_and_spends_exact_budget(variant, monkeypatch):
    charged, cost = {}, RoundRequest.get_cost
    monkeypatch.setattr(RoundRequest, "get_cost", lambda self: charged.setdefault(self.round, cost(self)))
    federation = build_federation(
        make_analysis(CATEGORICAL_VARIABLES, 3, **get_variant_options(variant)), split_into_sites(REAL, 6)
    )
    _, files = federation.run()
    rows = pd.read_csv(io.BytesIO(files["synthetic.csv"]))
    assert compute_total_variation(REAL, rows, ["ill", "ward"]) < 0.06
    assert len(rows) == pytest.approx(len(REAL), rel=0.03)
    assert sum(charge.rho for charge in charged.values()) == pytest.approx(
        federation._coordinator.job.privacy_filter.rho, rel=1e-6
    )


def test_naive_bayes_preserves_marginals_but_no_dependence():
    outcome, rows = run_synthesis(split_into_sites(REAL), CATEGORICAL_VARIABLES, algorithm="naive-bayes")
    assert outcome.rounds == 1
    assert compute_total_variation(REAL, rows.to_pandas(), ["ward"]) < 0.01
    assert compute_total_variation(REAL, rows.to_pandas(), ["ill", "ward"]) > 0.4


@pytest.mark.parametrize(("noise_by", "algorithm"), [("hub", "aim"), ("sites", "scout")])
def test_default_algorithm_depends_on_noise_by(noise_by, algorithm):
    assert (
        run_synthesis(split_into_sites(REAL), CATEGORICAL_VARIABLES, noise_by=noise_by)[0].result["algorithm"]
        == algorithm
    )


def test_oracle_reports_no_privacy_and_runs_only_in_simulation():
    outcome, _ = run_synthesis(split_into_sites(REAL), CATEGORICAL_VARIABLES, algorithm="flaim-oracle", rounds=1)
    assert outcome.privacy is None
    assert any("not private" in warning for warning in outcome.warnings)
    federation = build_federation(
        make_analysis(CATEGORICAL_VARIABLES, algorithm="flaim-oracle"), split_into_sites(REAL)
    )
    federation.is_simulation = False
    with pytest.raises(AnalysisFailedError, match="only in `wardstar simulate`"):
        federation.run()
    assert federation.rounds == 0


@pytest.fixture
def recorded_messages(monkeypatch):
    messages, exchange_messages = [], InProcessTransport.exchange_messages

    def record_and_exchange(transport, message, aggregator):
        messages.append(message)
        exchange_messages(transport, message, aggregator)

    monkeypatch.setattr(InProcessTransport, "exchange_messages", record_and_exchange)
    return messages


class InMemoryJournal(dict):
    read = dict.get

    def write(self, key, frames):
        self[key] = b"".join(frames)


@pytest.mark.parametrize("variant", ["distaim", "scout on samples", "flaim", "flaim with local steps", "flaim-random"])
def test_replay_sends_identical_requests_and_writes_identical_files(variant, monkeypatch):
    journal, requests, attempt = InMemoryJournal(), [], Coordinator._run_attempt

    def record_attempt(self, round, message):
        request = message.request
        requests[-1].append(
            (request.call, request.step, request.argument_digest, request.sites, request.privacy_parameter)
        )
        return attempt(self, round, message)

    monkeypatch.setattr(Coordinator, "_run_attempt", record_attempt)
    results = []
    # The data differs, so only the journal can make the runs equal.
    for seed, table in enumerate([REAL, REAL[:60]]):
        federation = build_federation(
            make_analysis(CATEGORICAL_VARIABLES | {"age": {"range": [0, 110]}}, **get_variant_options(variant)),
            split_into_sites(table, 6),
            seed,
        )
        federation._coordinator._journal = journal
        requests.append([])
        results.append(federation.run()[1])
    assert requests[0] == requests[1]
    assert results[0] == results[1]


def test_distaim_pool_only_grows_and_respects_min_sites(recorded_messages):
    federation = build_federation(
        make_analysis(CATEGORICAL_VARIABLES, algorithm="distaim", participation=0.1, rounds=8),
        split_into_sites(REAL, 12),
    )
    federation.min_sites = 3
    federation.run()
    pools = [set(message.request.sites) for message in recorded_messages[1:]]
    assert all(earlier <= later for earlier, later in pairwise(pools))
    assert min(len(message.request.sites) for message in recorded_messages) == 3 < len(pools[-1])


def test_flaim_site_counts_once_per_selected_marginal(recorded_messages):
    run_synthesis(split_into_sites(REAL), CATEGORICAL_VARIABLES, algorithm="flaim-naive", local_steps=4, rounds=2)
    sums = [
        wire.decode(b"".join(message.broadcast))
        for message in recorded_messages
        if message.request.step.startswith("chosen")
    ]
    assert len(sums) == 2
    for argument in sums:
        selections = Counter(
            (site, scopes[choice]) for scopes, choices in argument["steps"] for site, choice in choices.items()
        )
        assert list(selections.values()) == [1] * 12


def make_markov_chain(row_count, column_count, level_count):
    """Return a table in which each column copies the previous one with probability 0.8, and its variables."""
    rng, generated = np.random.default_rng(0), []
    for _ in range(column_count):
        fresh = rng.integers(level_count, size=row_count)
        generated.append(np.where(rng.random(row_count) < 0.8, generated[-1], fresh) if generated else fresh)
    table = pd.DataFrame({f"c{index}": values for index, values in enumerate(generated)})
    return table, {name: {"levels": list(range(level_count))} for name in table}


def test_100_columns_stay_within_size_limit():
    table, variables = make_markov_chain(10_000, 100, 3)
    outcome, rows = run_synthesis(split_into_sites(table, 2), variables, 8, "sites", model_size=0.008)
    assert outcome.result["model_cells"] <= 0.008 * 2**20 / 8
    rows = rows.to_pandas()
    assert np.mean([compute_total_variation(table, rows, [f"c{index}", f"c{index + 1}"]) for index in range(99)]) < 0.05


@pytest.mark.parametrize("algorithm", ["aim", "flaim-naive", "flaim-random"])
def test_size_limit_holds_for_combined_selections(algorithm):
    table, variables = make_markov_chain(8000, 8, 6)
    outcome, _ = run_synthesis(
        split_into_sites(table, 8), variables, 20, algorithm=algorithm, model_size=0.001, rounds=4
    )
    assert outcome.result["model_cells"] <= 131


def test_a_workload_bounds_the_marginals_and_other_columns_are_still_measured():
    outcome, rows = run_synthesis(split_into_sites(REAL), CATEGORICAL_VARIABLES, workload=[["Ill", "ward"]])
    assert outcome.result["marginals"] == [["ill", "ward"]]
    assert compute_total_variation(REAL, rows.to_pandas(), ["pregnant"]) < 0.03


def test_target_increases_its_measured_marginals():
    table, variables = make_markov_chain(5000, 14, 2)

    def count_target_marginals(**params):
        outcome = run_synthesis(split_into_sites(table), variables, 1, "sites", **params)[0]
        return sum("c0" in marginal for marginal in outcome.result["marginals"])

    assert count_target_marginals(target="c0") > 2 * count_target_marginals()


@pytest.mark.parametrize("algorithm", ["aim", "scout", "flaim", "flaim-random"])
@pytest.mark.parametrize("names", [["age"], ["country", "sex", "age"]])
def test_empty_sites_give_rows_and_noise_warning(algorithm, names):
    outcome, rows = run_synthesis(split_into_sites(REAL[:0]), algorithm=algorithm, columns=names, rows=20)
    assert (rows.num_rows, rows.column_names) == (20, names)
    assert any("mostly noise" in warning for warning in outcome.warnings)


def test_counts_above_16_bits_do_not_overflow():
    table = pd.DataFrame({"sex": ["Male"] * 140_000 + ["Female"] * 10_000})
    outcome, rows = run_synthesis(
        split_into_sites(table, 2), {"sex": CATEGORICAL_VARIABLES["sex"]}, algorithm="flaim", rounds=2
    )
    assert outcome.result["patients"] == pytest.approx(150_000, abs=50)
    assert compute_total_variation(table, rows.to_pandas(), ["sex"]) < 0.001
