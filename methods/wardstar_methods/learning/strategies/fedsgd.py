"""FedSGD: the sites sum one gradient per round, and the hub applies Adam.

This is the only strategy for which distributed noise shares are sound.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from wardstar.engine.federation import Federation
from wardstar.method import Step
from wardstar.typing import Floats
from wardstar_methods.learning.params import TrainingSettings
from wardstar_methods.learning.strategies.local_training import Vector, iter_block_slices
from wardstar_methods.learning.strategies.loop import record_failures
from wardstar_methods.learning.strategies.optimizers import ServerOptimizer


@dataclass(frozen=True)
class FedSgdConfig:
    """The model-specific inputs of FedSGD, other than the weight vector."""

    gradient_step: Step
    """Sums the gradient. An exact sum has the row count right after the gradient, and the failed site count last."""
    argument: dict[str, Any]
    """Extra entries for the argument of `gradient_step`."""
    example_count: float
    compute_penalty_gradient: Callable[[Vector], Vector]
    """Returns the gradient of the regularisation term that is added to the summed loss."""
    read_metrics: Callable[[Vector, Floats, float], dict[str, float | None]]
    """Returns the fields of a HistoryEntry, given the weights, a gradient sum and the variance of its noise.

    The sum is the last round's in an exact analysis, and otherwise the total since the previous history entry.
    """


class FedSgdStrategy:
    """The hub's side of FedSGD. The budget fraction `share` is divided evenly among the rounds."""

    def __init__(
        self, federation: Federation, settings: TrainingSettings, config: FedSgdConfig, weights: Vector, share: float
    ) -> None:
        self._federation = federation
        self._settings = settings
        self._config = config
        self._round_share = share / settings.rounds
        self._optimizer = ServerOptimizer(weights, settings.momentum, epsilon=1e-8)
        self.state = self._optimizer.state
        self.state.update(total=0.0, variance=0.0)

    def run_round(self, weights: Vector, round: int) -> None:
        """Sum the sites' gradients, and apply one Adam step to `weights` in place."""
        settings, config = self._settings, self._config
        argument = config.argument | {"weights": weights}
        release = self._federation.sum(
            config.gradient_step, argument, share=self._round_share, sample_rate=settings.sample_rate
        )
        total = release.values
        if self._federation.exact:
            record_failures(self._federation, settings, self.state, round, total[-1] > 0.5, total[len(weights)] > 0.5)
        self.state["total"] = total if self._federation.exact else self.state["total"] + total
        self.state["variance"] += release.variance
        gradient = (
            total[: len(weights)] / settings.sample_rate + config.compute_penalty_gradient(weights)
        ) / config.example_count
        learning_rate = settings.learning_rate * settings.compute_decay(round)
        self._optimizer.begin_step()
        for block in iter_block_slices(len(weights)):
            weights[block] -= learning_rate * self._optimizer.compute_direction(block, gradient[block])

    def collect_metrics(self, weights: Vector) -> dict[str, float | None]:
        """Return the metrics of the last exact round, or of all private rounds since the previous call."""
        metrics = self._config.read_metrics(weights, self.state["total"], self.state["variance"])
        self.state.update(total=0.0, variance=0.0)
        return metrics
