"""The DP-CTGAN baselines and the bandwidth meter in benchmarks/synthesis."""

import runpy
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from support import requirements

SIZES = [3, 3, 4]
EPSILON, DELTA = 3, 1e-5


def load_benchmark(name):
    return runpy.run_path(str(requirements.REPOSITORY_ROOT / f"benchmarks/synthesis/{name}.py"))


def make_table(row_count):
    """Return a table whose first two columns are equal, and whose third is skewed."""
    rng = np.random.default_rng(0)
    first = rng.integers(3, size=row_count)
    return np.column_stack([first, first, rng.choice(4, row_count, p=[0.7, 0.1, 0.1, 0.1])])


@pytest.mark.filterwarnings("ignore:divide by zero:RuntimeWarning:opacus")
@pytest.mark.parametrize(("cuts", "participation"), [([], 1), ([500, 1500, 3000], 0.3)], ids=["central", "federated"])
def test_gan_learns_dependence_within_each_client_epsilon(cuts, participation):
    requirements.require_module("opacus")
    from opacus.accountants import PRVAccountant

    gan = load_benchmark("dpctgan")
    small = {"embedding_size": 8, "hidden_width": 32, "batch_size": 100, "learning_rate": 3e-3}
    settings = gan["Settings"](epochs=10 * participation, sample_rate=0.04, participation=participation, **small)
    generator, clients = gan["train_gan"](np.split(make_table(5000), cuts), SIZES, EPSILON, DELTA, settings, seed=0)

    rows = generator.sample(2000)
    assert (rows[:, 0] == rows[:, 1]).mean() > 0.7  # Independent columns give a third.
    assert np.bincount(rows[:, 0]).max() / len(rows) < 0.5
    assert (rows[:, 2] == 0).mean() == pytest.approx(0.7, abs=0.2)

    # Opacus recorded each history during training. Clients that took more steps needed more noise.
    histories = sorted((client.accountant.history for client in clients), key=lambda history: history[-1][2])
    assert len(histories) == len(cuts) + 1
    assert not cuts or histories[0][-1][0] < histories[-1][-1][0]
    for history in histories:
        other = PRVAccountant()
        other.history = history
        assert 0.8 * EPSILON < other.get_epsilon(DELTA, eps_error=0.05) <= EPSILON


@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_step_clips_rows_and_adds_accounted_noise():
    torch, _ = requirements.require_module("torch"), requirements.require_module("opacus")
    gan = load_benchmark("dpctgan")

    def compute_noisy_gradient(rows, epsilon):
        torch.manual_seed(0)
        network = torch.nn.Sequential(torch.nn.Linear(4, 500), torch.nn.Linear(500, 1))
        local = gan["GradSampleModuleFastGradientClipping"](
            network, loss_reduction="sum", max_grad_norm=gan["MAX_GRADIENT_NORM"]
        )
        client = gan["Client"](np.zeros((rows, 1), int), [2], 1, 1, epsilon, DELTA)
        client.size = 1
        before = torch.nn.utils.parameters_to_vector(network.parameters())
        client.train(local, SimpleNamespace(generate_fakes=lambda count: (torch.ones(count, 4), 0)), 1)
        change = before - torch.nn.utils.parameters_to_vector(network.parameters())
        return change.detach().numpy() / gan["LOCAL_LEARNING_RATE"], client.accountant.history[-1][0]

    noisy, multiplier = compute_noisy_gradient(1, 1)
    assert noisy.std() == pytest.approx(multiplier * gan["MAX_GRADIENT_NORM"], rel=0.05)
    # Equal rows have equal gradients, each with a norm above the clip. With 2,000 of them the noise is negligible.
    assert np.linalg.norm(compute_noisy_gradient(2000, EPSILON)[0]) == pytest.approx(
        2000 * gan["MAX_GRADIENT_NORM"], rel=0.01
    )


def test_bandwidth_meter_counts_each_sent_cell():
    evaluation, measure_traffic = load_benchmark("evaluation"), load_benchmark("bandwidth")["measure_traffic"]
    sites = {name: pd.DataFrame(make_table(200), columns=list("abc")) for name in ("north", "south")}

    def count_bytes(levels):
        variables = {column: {"levels": list(range(levels))} for column in "abc"}
        with measure_traffic() as (received, sent):
            evaluation["run_synthesis"](
                variables, sites, {"epsilon": 1, "delta": DELTA}, {"algorithm": "naive-bayes"}, 0
            )
        assert set(received) == set(sent) == set(sites)
        return np.array([received["north"], sent["north"]])

    extra_received, extra_sent = count_bytes(104) - count_bytes(4)
    assert extra_received >= 300
    assert extra_sent in (4 * 300, 8 * 300)
