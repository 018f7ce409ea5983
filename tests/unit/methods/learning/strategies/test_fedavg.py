"""FedAvg and its variants, on a quadratic model that the engine accesses only as a Learner."""

import tracemalloc
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest

from support import requirements
from support.engine import build_engine
from wardstar.errors import AnalysisFailedError
from wardstar.method import LocalStep
from wardstar.privacy.fixed_point import FixedPointEncoding
from wardstar_methods.learning.params import BaseTrainParams, TrainingSettings
from wardstar_methods.learning.strategies.fedavg import FedAvgConfig, FedAvgStrategy
from wardstar_methods.learning.strategies.local_training import (
    UpdateArgument,
    build_update_layout,
    compute_local_update,
    run_sgd,
)
from wardstar_methods.learning.strategies.loop import run_rounds


class QuadraticArgument(UpdateArgument):
    invalid_mean: float
    uneven: bool


@dataclass
class QuadraticLearner:
    """A Learner with loss curvature × (w − the site's mean)² / 2. It sets each buffer to the site's variance."""

    values: np.ndarray
    argument: QuadraticArgument

    @property
    def example_count(self):
        return len(self.values)

    def fit(self, weights, config, correction):
        parameters = weights[: len(weights) - config.buffers]
        weights[len(parameters) :] = self.values.var()
        mean = self.argument["invalid_mean"] if self.values[0] == 666 else self.values.mean()
        curvature = self.example_count / 2 if self.argument["uneven"] else 1
        gradients = ((curvature * (parameters - float(mean)), 1e5) for _ in range(config.batches))
        return run_sgd(weights, config, correction, gradients)


def train_quadratic(query_context, argument):
    return compute_local_update(
        QuadraticLearner(query_context.exact_cohort.columns["x"], argument),
        argument,
        BaseTrainParams(),
        query_context.memory,
    )


STEP = LocalStep(train_quadratic, build_update_layout, argument_type=QuadraticArgument)


def run_fedavg(
    sites, algorithm="fedavg", rounds=1, size=1, buffers=0, dtype=float, invalid_mean=0, uneven=False, **settings
):
    federation = build_engine(sites, [STEP])
    settings = TrainingSettings(algorithm, rounds, **{"learning_rate": 1.0, "schedule": "constant"} | settings)
    config = FedAvgConfig(
        STEP, {"invalid_mean": invalid_mean, "uneven": uneven}, sum(map(len, sites)), lambda weights: {}, buffers, 64
    )
    trained = run_rounds(
        federation,
        settings,
        lambda: np.ones(size, dtype),
        lambda weights: FedAvgStrategy(federation, settings, config, weights, 1.0),
        None,
        None,
    )
    return trained, federation


def test_average_is_size_weighted_and_divergence_is_rms_distance():
    trained, _ = run_fedavg([[0], [4, 4, 4], []])
    assert trained.weights == pytest.approx([3], abs=1e-12)
    assert (trained.history[0].divergence, trained.history[0].training_loss) == pytest.approx((3**0.5, 1e5))


def test_scaffold_removes_client_drift_and_fedprox_reduces_it():
    def compute_error(algorithm, **settings):
        options = {"rounds": 60, "batches": 20, "learning_rate": 0.1, "uneven": True} | settings
        return abs(run_fedavg([[0], [10] * 4], algorithm, **options)[0].weights[0] - 160 / 17)

    assert compute_error("scaffold") < 1e-6
    assert compute_error("scaffold", sites_per_round=1, learning_rate=0.02, rounds=200) < 1e-3
    assert 0.01 < compute_error("fedprox", proximal=3) < compute_error("fedavg") / 2


def test_server_adam_matches_torch():
    torch = requirements.require_module("torch")
    weight = torch.ones(1, dtype=torch.float64, requires_grad=True)
    adam = torch.optim.Adam([weight], lr=0.3, betas=(0.9, 0.99), eps=1e-3)
    for _ in range(12):
        weight.grad = weight.detach() - 3
        adam.step()
    trained, _ = run_fedavg([[0], [4, 4, 4]], "fedadam", 12, momentum=0.9, server_learning_rate=0.3)
    assert trained.weights[0] == pytest.approx(weight.item(), abs=1e-9)


def test_momentum_averages_the_updates():
    trained, _ = run_fedavg([[3], [3]], "fedavgm", 2, momentum=0.5, learning_rate=0.5)
    assert trained.weights[0] == pytest.approx(2 + (0.5 * 1 + 0.5) / 1.5)


@pytest.mark.parametrize("algorithm", ["fedadam", "fedavgm", "scaffold"])
def test_buffers_are_averaged_and_bypass_server_optimizer(algorithm):
    options = {"size": 3, "buffers": 1, "dtype": np.float32, "momentum": 0.9, "server_learning_rate": 1.5}
    trained, _ = run_fedavg([[2, 2, 2, 2, 2, 2], [0, 0.2]], algorithm, 3, **options)
    assert trained.weights.dtype == np.float32 and trained.weights[-1] == pytest.approx(0.01 / 4, abs=1e-6)
    assert run_fedavg([[2], [5]], algorithm, 3, **options)[0].weights[-1] == 0


@pytest.mark.parametrize("algorithm", ["fedavg", "scaffold"])
@pytest.mark.parametrize("invalid_mean", [np.nan, np.inf, 1e30])
def test_invalid_site_update_is_excluded(algorithm, invalid_mean):
    trained, federation = run_fedavg([[0], [4, 4, 4], [666] * 9], algorithm, invalid_mean=invalid_mean)
    assert trained.weights == pytest.approx([3])
    assert "was left out" in federation._warnings[0]


def test_divergence_at_all_sites_fails_analysis():
    with pytest.raises(AnalysisFailedError, match="diverged at every site"):
        run_fedavg([[666], [666]], rounds=50, invalid_mean=np.nan)


@pytest.mark.parametrize("algorithm", ["fedavg", "fedadam", "scaffold"])
def test_round_without_examples_leaves_model_unchanged(algorithm):
    trained, federation = run_fedavg([[], [], [], [5]], algorithm, 12, sites_per_round=2)
    assert np.isfinite(trained.weights).all() and trained.weights[0] > 1 and not federation._warnings
    assert {entry.divergence is None for entry in trained.history} == {True, False}


def test_float32_update_uses_32_bits_and_is_applied_in_place():
    weights, federation = np.zeros(4_000_000, np.float32), build_engine([[1], [3]], [STEP])
    argument = {"weights": weights, "control": None, "work": SimpleNamespace(bound=64)}
    assert FixedPointEncoding.from_layout(build_update_layout(None, argument), site_count=8).bits == 32
    config = FedAvgConfig(STEP, {"invalid_mean": 0, "uneven": False}, 2, lambda weights: {}, bound=64)
    strategy = FedAvgStrategy(federation, TrainingSettings("fedadam", 1, 1.0, momentum=0.9), config, weights, 1)
    original_local = federation.local

    def call_then_start_tracing(*arguments, **options):
        release = original_local(*arguments, **options)
        tracemalloc.start()
        return release

    federation.local = call_then_start_tracing
    strategy.run_round(weights, 1)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < weights.nbytes / 5 and weights[[0, -1]] == pytest.approx(1, abs=1e-3)
