"""Hub-side behaviour for custom PyTorch models."""

from dataclasses import replace

import numpy as np

from wardstar.engine.federation import Federation
from wardstar.errors import InvalidInputError
from wardstar_methods.learning.data.examples import InputEncoder
from wardstar_methods.learning.defaults import build_model_config
from wardstar_methods.learning.feature_statistics import FeatureStatistics
from wardstar_methods.learning.model_file import ModelCard
from wardstar_methods.learning.models.config import ModelConfig
from wardstar_methods.learning.models.factory import Model
from wardstar_methods.learning.models.pytorch.packing import validate_compatibility
from wardstar_methods.learning.models.pytorch.signature import Scaling
from wardstar_methods.learning.models.pytorch.state_file import CARD_KEY, StateFile
from wardstar_methods.learning.params import TrainingSettings, TrainParams
from wardstar_methods.learning.strategies.fedavg import FedAvgConfig
from wardstar_methods.learning.strategies.local_training import Vector

_PROXY_HIDDEN_WIDTHS = [32]
"""Defaults that depend on the architecture are computed for an MLP with these hidden layers."""
_SGD_LEARNING_RATE, _OPTIMIZER_LEARNING_RATE = 0.05, 0.01
_CHANGE_BOUND = 64
"""Allows the updates of up to 31 sites to be summed in 32 bits."""
_BUFFER_BOUND = 2.0**24
"""Counters and running variances can grow large. Float32 represents every integer up to this bound."""


class TorchAdapter:
    """The ModelAdapter for a custom PyTorch model. It reads the uploaded state file, and does not import torch."""

    def __init__(self, federation: Federation, params: TrainParams) -> None:
        if not (params.source and params.start_from):
            raise InvalidInputError.for_field(
                "params.model", "submit a custom model with `wardstar run` or the Python client"
            )
        self._federation = federation
        self._file = file = StateFile(federation.uploads[params.start_from])
        self._signature, self._fixed_tensors = file.signature, file.read_fixed_tensors()
        validate_compatibility(file.signature, params, federation.exact)
        card = ModelCard.from_json(file.metadata[CARD_KEY]) if CARD_KEY in file.metadata else None
        self.earlier_card: ModelCard | None = card
        if card:
            card.params = card.params.model_copy(update={"model": params.model})  # The file may have been renamed.

    def build_model_config(self, params: TrainParams, statistics: FeatureStatistics) -> ModelConfig:
        """Return the model configuration, with unscaled indicators and any standardisation of the earlier model."""
        model_config = build_model_config(self._federation, params, statistics, self._signature.parameters)
        inputs = InputEncoder(params.features, self._federation.variables)
        numeric_count = len(inputs.numeric_columns)
        model_config["centre"][numeric_count:], model_config["scale"][numeric_count:] = 0, 1
        model_config |= {"energy": numeric_count + len(inputs.levels) + 1.0, "l2": 0.0, "hidden": _PROXY_HIDDEN_WIDTHS}
        # A new standardisation cannot be folded into an arbitrary model, so a warm start keeps the earlier one.
        earlier_scaling = self.earlier_card.scaling if self.earlier_card else None
        return earlier_scaling.apply_to_config(model_config) if earlier_scaling else model_config

    def build_site_config(self, model_config: ModelConfig) -> ModelConfig:
        """Return `model_config` with the model's signature and fixed tensors."""
        return {**model_config, "own": {"outline": self._signature.model_dump(), "fixed": self._fixed_tensors}}

    def adjust_settings(self, params: TrainParams, settings: TrainingSettings) -> TrainingSettings:
        """Apply the default learning rate for a custom model, and warn if fedsgd ignores its optimiser."""
        has_optimizer = self._signature.has_optimizer
        if has_optimizer and settings.algorithm == "fedsgd":
            self._federation.warn("fedsgd runs Adam at the hub, so your `optimizer` was not used; fedavg would use it.")
        if params.learning_rate or settings.algorithm == "fedsgd" or not (has_optimizer or self._federation.exact):
            return settings
        return replace(settings, learning_rate=_OPTIMIZER_LEARNING_RATE if has_optimizer else _SGD_LEARNING_RATE)

    def initialize_weights(self, model: Model, statistics: FeatureStatistics) -> Vector:
        """Return the weights in the uploaded state file."""
        return self._file.read_weights()

    def get_loss_unit(self, model: Model) -> float:
        """Return the factor that converts the default regression loss to the target's unit, or 1 for any other loss."""
        is_standard = self._signature.reading == "standard" and not self._signature.has_loss
        return model.task.loss_unit / 2 if is_standard else 1.0

    def adjust_fedavg_config(self, config: FedAvgConfig) -> FedAvgConfig:
        """Return `config` with the model's buffer count and update bound."""
        buffer_count = self._signature.buffers
        return replace(config, buffer_count=buffer_count, bound=_BUFFER_BOUND if buffer_count else _CHANGE_BOUND)

    def serialize_model(self, card: ModelCard, model: Model, model_config: ModelConfig, weights: Vector) -> bytes:
        """Store the standardisation in `card`, and return the state file's contents with the trained `weights`."""
        scaling_fields = {
            name: np.asarray(value).tolist() for name, value in model_config.items() if name in Scaling.model_fields
        }
        card.scaling = Scaling(**scaling_fields)
        return self._file.serialize_with_weights(weights, card.model_dump_json())
