"""The hub's side of FedAvg, FedProx, FedAvgM, FedAdam and SCAFFOLD."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec.structs import asdict

from wardstar.engine.federation import Federation, Release
from wardstar.method import LocalStep
from wardstar.privacy.fixed_point import dequantize
from wardstar_methods.learning.params import TrainingSettings
from wardstar_methods.learning.strategies.local_training import (
    METRIC_COUNT,
    LocalTrainingConfig,
    Vector,
    decode_metrics,
    iter_block_slices,
)
from wardstar_methods.learning.strategies.loop import record_failures
from wardstar_methods.learning.strategies.optimizers import ServerOptimizer

_ADAM_EPSILON = 1e-3
"""FedAdam's τ (Reddi and others, 2021)."""


@dataclass(frozen=True)
class FedAvgConfig:
    """The model-specific inputs of FedAvg and its variants, other than the weight vector."""

    update_step: LocalStep
    """Runs `compute_local_update` on the model's Learner, with `build_update_layout` as its layout.

    Its argument type extends UpdateArgument.
    """
    argument: dict[str, Any]
    """Extra entries for the argument of `update_step`."""
    example_count: float
    """The total over all sites."""
    compute_validation_loss: Callable[[Vector], dict[str, float | None]]
    """Returns the `loss` and `noise` of a HistoryEntry, or an empty dict if there is no evaluation."""
    buffer_count: int = 0
    """The number of entries at the end of the vector that are averaged directly and bypass the optimiser."""
    bound: float = 4096
    """Bounds a buffer, and a parameter's change per round. A float32 sum fits 32 bits if sites × bound < 2048."""
    loss_unit: float = 1.0
    """The factor that converts a Learner's loss to the reported unit."""


class FedAvgStrategy:
    """The hub's side of FedAvg and its variants. The budget fraction `share` is divided evenly among the rounds."""

    def __init__(
        self, federation: Federation, settings: TrainingSettings, config: FedAvgConfig, weights: Vector, share: float
    ) -> None:
        self._federation = federation
        self._settings = settings
        self._config = config
        self._round_share = share / settings.rounds
        self._parameter_count = parameter_count = len(weights) - config.buffer_count
        adam_epsilon = _ADAM_EPSILON if settings.algorithm == "fedadam" else None
        self._optimizer = ServerOptimizer(weights[:parameter_count], settings.momentum, adam_epsilon)
        self._round_metrics: dict[str, float | None] = {}
        self.state = self._optimizer.state
        control = np.zeros(parameter_count, weights.dtype) if settings.algorithm == "scaffold" else None
        self.state.update(control=control)

    def run_round(self, weights: Vector, round: int) -> None:
        """Have the sampled sites train locally, and apply their weighted average update to `weights` in place."""
        federation, settings, control = self._federation, self._settings, self.state["control"]
        site_count, sites = len(federation.sites), self._sample_sites(round)
        participation = len(sites) / site_count
        # Adam is invariant to the scale of the updates, so FedAdam decays the hub's rate instead of the local one.
        decay = settings.compute_decay(round)
        local_decay, server_decay = (1.0, decay) if settings.algorithm == "fedadam" else (decay, 1.0)
        local_config = LocalTrainingConfig(
            epochs=settings.local_epochs,
            batches=settings.batches,
            batch_size=settings.batch_size,
            sample_rate=settings.sample_rate,
            learning_rate=settings.learning_rate * local_decay,
            proximal=settings.proximal,
            seed=(settings.seed, round),
            unit=self._config.example_count * participation,
            buffers=self._config.buffer_count,
            bound=self._config.bound,
            era=site_count,
        )
        release: Release = federation.local(
            self._config.update_step,
            self._config.argument | {"weights": weights, "control": control, "work": asdict(local_config)},
            share=self._round_share,
            sites=sites,
            summed=True,
            sample_rate=settings.sample_rate,
            repeats=1 if federation.exact else local_config.epochs * local_config.batches,
        )
        weight, loss, squared_norms, failure_count = decode_metrics(
            dequantize(release.fixed_point_values[-2 * METRIC_COUNT :], release.scale)
        )
        record_failures(federation, settings, self.state, round, failure_count > 0.5, weight > 0)
        self._round_metrics = {}
        if weight > 0:
            average_squared_norm = self._apply_update(
                weights, release, weight, settings.server_learning_rate * server_decay
            )
            self._round_metrics["divergence"] = math.sqrt(max(squared_norms / weight - average_squared_norm, 0))
            self._round_metrics["training_loss"] = self._config.loss_unit * loss / weight if federation.exact else None
        if control is not None and len(federation.sites) < site_count:
            control[:] = 0  # It includes a lost site's contribution, which cannot be subtracted.
        elif control is not None:
            control_changes = release.fixed_point_values[len(weights) :]
            for block in iter_block_slices(len(control)):
                control[block] += dequantize(control_changes[block], release.scale / participation, control.dtype)

    def collect_metrics(self, weights: Vector) -> dict[str, float | None]:
        """Return the last round's divergence and training loss, and the validation loss at `weights`."""
        return self._round_metrics | self._config.compute_validation_loss(weights)

    def _sample_sites(self, round: int) -> list[str]:
        federation, requested_count = self._federation, self._settings.sites_per_round
        sites = federation.sites
        if requested_count is None or requested_count >= len(sites):
            return sites
        rng = np.random.default_rng([self._settings.seed, round, 1])
        return federation.remember(lambda: [sites[index] for index in rng.permutation(len(sites))[:requested_count]])

    def _apply_update(self, weights: Vector, release: Release, total_weight: float, learning_rate: float) -> float:
        """Apply the average update to `weights` in place, and return its squared norm."""
        scale, squared_norm = release.scale * total_weight, 0.0
        self._optimizer.begin_step()
        for block in iter_block_slices(self._parameter_count):
            change = dequantize(release.fixed_point_values[block], scale, weights.dtype)
            squared_norm += float(change @ change)
            weights[block] += learning_rate * self._optimizer.compute_direction(block, change)
        weights[self._parameter_count :] = dequantize(
            release.fixed_point_values[self._parameter_count : len(weights)], scale
        )
        return squared_norm
