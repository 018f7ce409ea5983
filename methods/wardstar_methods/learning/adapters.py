"""The interface for model-specific behaviour at the hub, and its implementation for built-in models."""

from typing import Protocol

import numpy as np

from wardstar.engine.federation import Federation
from wardstar_methods.learning.defaults import build_model_config
from wardstar_methods.learning.feature_statistics import FeatureStatistics
from wardstar_methods.learning.model_file import ModelCard, ModelFile
from wardstar_methods.learning.models.config import ModelConfig
from wardstar_methods.learning.models.factory import BuiltInModel, Model
from wardstar_methods.learning.params import TrainingSettings, TrainParams
from wardstar_methods.learning.strategies.fedavg import FedAvgConfig
from wardstar_methods.learning.strategies.local_training import Vector


class ModelAdapter(Protocol):
    """The hub-side operations that differ between built-in models and a user's PyTorch model."""

    earlier_card: ModelCard | None
    """The card of the `start_from` model, if `train` saved that model."""

    def build_model_config(self, params: TrainParams, statistics: FeatureStatistics) -> ModelConfig:
        """Return the model configuration for `params`, given the pooled feature statistics."""

    def build_site_config(self, model_config: ModelConfig) -> ModelConfig:
        """Return `model_config` with the entries that the sites need but that are too large for a checkpoint."""

    def adjust_settings(self, params: TrainParams, settings: TrainingSettings) -> TrainingSettings:
        """Return `settings` with any model-specific defaults applied."""

    def initialize_weights(self, model: Model, statistics: FeatureStatistics) -> Vector:
        """Return the initial weight vector."""

    def get_loss_unit(self, model: Model) -> float:
        """Return the factor that converts the sites' training losses to the reported unit."""

    def adjust_fedavg_config(self, config: FedAvgConfig) -> FedAvgConfig:
        """Return `config` with the model's buffer count and update bound."""

    def serialize_model(self, card: ModelCard, model: Model, model_config: ModelConfig, weights: Vector) -> bytes:
        """Complete `card` in place, and return the contents of the model file."""


class BuiltInAdapter:
    """The ModelAdapter for dense networks and matrix factorisation."""

    def __init__(self, federation: Federation, params: TrainParams) -> None:
        self._federation, self._params = federation, params
        self._file = ModelFile.from_bytes(federation.file(params.start_from)) if params.start_from else None
        self.earlier_card = self._file.card if self._file else None

    def build_model_config(self, params: TrainParams, statistics: FeatureStatistics) -> ModelConfig:
        """Return the default architecture and standardisation for `params` and `statistics`."""
        return build_model_config(self._federation, params, statistics)

    def build_site_config(self, model_config: ModelConfig) -> ModelConfig:
        """Return `model_config` unchanged, since a built-in model needs no further entries."""
        return model_config

    def adjust_settings(self, params: TrainParams, settings: TrainingSettings) -> TrainingSettings:
        """Return `settings` unchanged."""
        return settings

    def initialize_weights(self, model: Model, statistics: FeatureStatistics) -> Vector:
        """Return the weights of the `start_from` model, or else initial weights drawn with `params.seed`."""
        assert isinstance(model, BuiltInModel)
        if self._file:
            return model.from_tensors(self._file.tensors)
        target_proportions = statistics["columns"][self._params.target]["mean"]
        return model.initialize_weights(np.random.default_rng(self._params.seed), target_proportions)

    def get_loss_unit(self, model: Model) -> float:
        """Return the loss unit of the model's task."""
        return model.task.loss_unit

    def adjust_fedavg_config(self, config: FedAvgConfig) -> FedAvgConfig:
        """Return `config` unchanged, since a built-in model has no buffers."""
        return config

    def serialize_model(self, card: ModelCard, model: Model, model_config: ModelConfig, weights: Vector) -> bytes:
        """Record the resolved `hidden`, `rank` and `l2` in `card`, and return the safetensors file's bytes."""
        assert isinstance(model, BuiltInModel)
        architecture = {
            "hidden": tuple(model_config["hidden"]) or None,
            "rank": model_config["rank"],
            "l2": model_config["l2"],
        }
        card.params = card.params.model_copy(update=architecture)
        return ModelFile(card, model.to_tensors(weights)).to_bytes()
