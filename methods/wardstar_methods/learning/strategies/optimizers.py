"""The hub's optimisers. They work in place, block by block, and keep their state in a dict that can be checkpointed."""

from typing import Any

import numpy as np

from wardstar_methods.learning.strategies.local_training import Vector

_SECOND_MOMENT_DECAY = 0.99


class ServerOptimizer:
    """SGD with momentum, or Adam if its denominator offset `epsilon` is given."""

    def __init__(self, parameters: Vector, momentum: float, epsilon: float | None = None) -> None:
        self._momentum = momentum
        self._epsilon = epsilon
        self.state: dict[str, Any] = {"steps": 0}
        if momentum:
            self.state["velocity"] = np.zeros(len(parameters), parameters.dtype)
        if epsilon is not None:
            self.state["squares"] = np.zeros(len(parameters), parameters.dtype)

    def begin_step(self) -> None:
        """Advance the step counter. Call this once per step, before `compute_direction`."""
        self.state["steps"] += 1

    def compute_direction(self, block: slice, change: Vector) -> Vector:
        """Update the moving averages of `block` with `change`, and return the step for a learning rate of 1."""
        smoothed = self._update_moving_average("velocity", block, change, self._momentum) if self._momentum else change
        if self._epsilon is None:
            return smoothed
        scaled: Vector = smoothed / (
            np.sqrt(self._update_moving_average("squares", block, change**2, _SECOND_MOMENT_DECAY)) + self._epsilon
        )
        return scaled

    def _update_moving_average(self, name: str, block: slice, value: Vector, decay: float) -> Vector:
        """Update the exponential moving average `name` over `block`, and return its bias-corrected value."""
        biased_average = self.state[name][block]
        biased_average += (1 - decay) * (value - biased_average)
        average: Vector = biased_average / (1 - decay ** self.state["steps"])
        return average
