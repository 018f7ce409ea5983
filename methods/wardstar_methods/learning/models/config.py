"""The model configuration that the hub sends to the sites, and the encoding of the private validation loss."""

import math
from typing import Annotated, Any, NotRequired, TypedDict

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from wardstar.typing import Floats
from wardstar_methods.learning.data.examples import Indices
from wardstar_methods.learning.models.tasks import Task
from wardstar_methods.learning.params import MAX_RANK, MAX_WIDTH

VALIDATION_FIELD_COUNT = 2
"""The entries after a private gradient: the number of held-out patients, and their loss."""
VALIDATION_SCALE = math.sqrt(0.5)
"""A held-out patient has no gradient, so the two validation entries may use the whole clip norm."""


class CustomModelConfig(TypedDict):
    """What a site needs besides the source code and the weights to run a custom PyTorch model."""

    outline: dict[str, Any]
    """The fields of its ModelSignature."""
    fixed: dict[str, NDArray[np.uint8]]
    """The bytes of its frozen parameters and constant buffers."""


class ModelConfig(TypedDict):
    """A model's architecture and input standardisation.

    It derives only from the params and from released statistics.
    """

    features: list[str]
    target: str
    hidden: list[Annotated[int, Meta(ge=1, le=MAX_WIDTH)]]
    rank: Annotated[int, Meta(ge=0, le=MAX_RANK)] | None
    """The rank of a factorisation, or None for other models."""
    l2: float
    centre: Floats
    scale: Floats
    """The multiplier of each input. In a factorisation, an item's factors are `scale` times its weights."""
    alias: Indices
    """For each input, the index of the input that replaces it. A level with few patients gets no separate weight."""
    energy: float
    """The mean squared norm of a row of standardised inputs."""
    target_centre: float
    target_sd: float
    own: NotRequired[CustomModelConfig]
    """Present only for a custom PyTorch model."""


def encode_validation_loss(patient: Indices, losses: Floats, task: Task) -> Floats:
    """Return two entries per row.

    Over a patient's rows they sum to 1 and to the mean capped loss, mapped into [-1, 1].
    """
    row_counts = np.bincount(patient)[patient]
    return np.column_stack([np.ones(len(losses)), 2 * np.fmin(losses / task.loss_cap, 1) - 1]) / row_counts[:, None]


def decode_validation_loss(sums: Floats, sigma: float, task: Task) -> dict[str, float | None]:
    """Return the `loss` and its `noise` from the sums of `encode_validation_loss`.

    `sigma` is the standard deviation of each sum's noise.
    """
    patient_count = max(sums[0], sigma)
    mean, half_range = float(np.clip(sums[1] / patient_count, -1, 1)), task.loss_cap * task.loss_unit / 2
    return {"loss": half_range * (mean + 1), "noise": half_range * float(np.hypot(1, mean)) * sigma / patient_count}
