"""Prediction tasks: the interpretation of a model's outputs, and their loss."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wardstar.spec.analysis import Variable
from wardstar.typing import Floats

Targets = NDArray[Any]


@dataclass(frozen=True)
class Regression:
    """Regression with one output, in standardised units. The loss is half the squared error."""

    centre: float = 0.0
    sd: float = 1.0
    output_count = 1
    max_curvature = 1.0
    """An upper bound on the second derivative of the loss."""
    loss_cap = 5.0
    """The value at which one row's loss is clipped in a private evaluation."""

    @property
    def loss_unit(self) -> float:
        """The factor that converts the loss to the mean squared error in the target's original unit."""
        return 2 * self.sd**2

    def standardize_target(self, target: Targets) -> Floats:
        """Return `target` in standardised units."""
        standardised: Floats = (target - self.centre) / self.sd
        return standardised

    def compute_loss_and_gradient(self, outputs: Floats, target: Targets) -> tuple[Floats, Floats]:
        """Return each row's loss, and the gradient of that loss with respect to `outputs`."""
        errors = outputs - self.standardize_target(target)[:, None]
        return errors[:, 0] ** 2 / 2, errors


class CustomLoss(Regression):
    """A task whose single output is the row's loss, as computed by the user's code."""

    loss_cap = 10.0
    loss_unit = 1.0

    def compute_loss_and_gradient(self, outputs: Floats, target: Targets) -> tuple[Floats, Floats]:
        """Return the single output as each row's loss, with a gradient of 1."""
        return outputs[:, 0], np.ones_like(outputs)

    def standardize_target(self, target: Targets) -> Floats:
        """Return zeros, since only the user's code interprets the target."""
        return np.zeros(len(target))


@dataclass(frozen=True)
class Classification:
    """Classification with cross-entropy loss.

    The outputs are the log odds of the second of two levels, or else one logit per level.
    """

    level_count: int
    loss_unit = 1.0

    @property
    def output_count(self) -> int:
        """The number of model outputs: 1 for two levels, and otherwise one per level."""
        return 1 if self.level_count == 2 else self.level_count

    @property
    def max_curvature(self) -> float:
        """An upper bound on the second derivative of the loss."""
        return 0.25 if self.level_count == 2 else 0.5

    @property
    def loss_cap(self) -> float:
        """The value at which one row's loss is clipped in a private evaluation."""
        return 4.5 + float(np.log(self.level_count))

    def compute_probabilities(self, outputs: Floats) -> Floats:
        """Convert the logits in `outputs` to probabilities of the same shape."""
        if self.level_count == 2:
            return np.asarray((1 + np.tanh(outputs / 2)) / 2)
        exponentials = np.exp(outputs - outputs.max(axis=1, keepdims=True))
        probabilities: Floats = exponentials / exponentials.sum(axis=1, keepdims=True)
        return probabilities

    def encode_labels(self, target: Targets) -> NDArray[np.bool_]:
        """Return a boolean matrix that says, for each row and output, whether the output's level is the true one."""
        labels: NDArray[np.bool_] = target[:, None] == np.arange(self.level_count - self.output_count, self.level_count)
        return labels

    def compute_loss_and_gradient(self, outputs: Floats, target: Targets) -> tuple[Floats, Floats]:
        """Return each row's loss, and the gradient of that loss with respect to `outputs`."""
        errors = self.compute_probabilities(outputs) - self.encode_labels(target)
        if self.level_count == 2:
            return np.logaddexp(0, outputs[:, 0] * (1 - 2 * target)), errors
        return np.logaddexp.reduce(outputs, axis=1) - outputs[np.arange(len(target)), target], errors


Task = Regression | Classification


def build_task(target: Variable, centre: float = 0.0, sd: float = 1.0) -> Task:
    """Return a classification task if `target` has levels, or else a regression standardised by `centre` and `sd`."""
    return Classification(len(target.levels)) if target.levels else Regression(centre, sd)
