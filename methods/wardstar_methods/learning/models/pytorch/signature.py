"""Descriptions of a custom PyTorch model that can be used without running it."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from wardstar_methods.learning.models.config import ModelConfig

MAX_STATE_ELEMENTS = 120_000_000
"""The limit on a model's state. Twice as many float32 values, or as many 64-bit values, still fit in one message."""

OutputKind = Literal["logits", "probabilities", "standard", "plain"]
"""How the outputs relate to the target: logits or probabilities of its levels, or its standardised or raw value."""

FixedTensors = dict[str, NDArray[np.uint8]]
"""The bytes of frozen parameters and constant buffers."""


class ModelSignature(BaseModel):
    """A model's tensor layout and capabilities. Each site computes it independently, and compares it with the hub's."""

    moving: list[list[str]]
    """The names of each tensor in the weight vector, in order: trainable parameters first, then updated buffers."""
    fixed: list[str]
    """One name for each remaining tensor."""
    parameters: int
    buffers: int
    reading: OutputKind | None
    has_loss: bool
    has_optimizer: bool
    objection: str | None
    """The reason why the model cannot be trained privately, or None if it can."""


class Scaling(BaseModel):
    """The standardisation from a ModelConfig. The weights depend on it, so it is saved with them."""

    centre: list[float]
    scale: list[float]
    alias: list[int]
    target_centre: float
    target_sd: float

    def apply_to_config(self, model_config: ModelConfig) -> ModelConfig:
        """Return a copy of `model_config` that uses this standardisation."""
        return model_config | {
            "centre": np.array(self.centre),
            "scale": np.array(self.scale),
            "alias": model_config["alias"][self.alias],
            "target_centre": self.target_centre,
            "target_sd": self.target_sd,
        }
