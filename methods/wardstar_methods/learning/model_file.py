"""The file format of a released model: weights in safetensors, with the model card as JSON in the metadata."""

import json
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel
lazy from safetensors import SafetensorError
lazy from safetensors.numpy import load, save

from wardstar.errors import InvalidInputError
from wardstar.spec.analysis import Variable
from wardstar.typing import Floats
from wardstar_methods.learning.data.examples import InputEncoder
from wardstar_methods.learning.models.config import ModelConfig
from wardstar_methods.learning.models.factory import BuiltInModel, build_model
from wardstar_methods.learning.models.pytorch.signature import Scaling
from wardstar_methods.learning.params import TrainParams
from wardstar_methods.learning.scores import Scores

MODEL_FILE_NAME = "model.safetensors"


class ColumnSummary(BaseModel):
    """One column's statistics in the training rows, stored as the baseline for drift."""

    mean: list[float]
    sd: float
    noise: float


class ModelCard(BaseModel):
    """The metadata of a released model."""

    format: Literal[1] = 1
    params: TrainParams
    """The model's type, columns and architecture, and the fraction of patients that was held out."""
    variables: dict[str, Variable]
    inputs: list[str]
    """The names of the first layer's inputs, or of a factorisation's items, in order."""
    summaries: dict[str, ColumnSummary]
    test: Scores | None
    scaling: Scaling | None = None
    """The standardisation of a custom PyTorch model, which cannot be folded into its weights."""
    code: str | None = None
    """The digest of a custom PyTorch model's source."""

    @classmethod
    def from_json(cls, text: str) -> Self:
        """Parse a card from JSON. Raise InvalidInputError if `text` is not a valid card."""
        try:
            return cls.model_validate_json(text)
        except ValueError:
            raise InvalidInputError("the model's metadata cannot be read; give the file as `train` saved it") from None

    def to_model_config(self, target_centre: float = 0.0, target_sd: float = 1.0) -> ModelConfig:
        """Return the model's configuration, with no standardisation of the inputs."""
        params, width = self.params, InputEncoder(self.params.features, self.variables).width
        return ModelConfig(
            features=list(params.features),
            target=params.target,
            hidden=list(params.hidden or ()),
            rank=params.rank,
            l2=params.l2 or 0.0,
            centre=np.zeros(width),
            scale=np.ones(width),
            alias=np.arange(width),
            energy=1.0,
            target_centre=target_centre,
            target_sd=target_sd,
        )


@dataclass(frozen=True)
class ModelFile:
    """The card and tensors of a released built-in model."""

    card: ModelCard
    tensors: dict[str, Floats]

    def to_bytes(self) -> bytes:
        """Serialise the model in the safetensors format."""
        return save(self.tensors, {"wardstar": self.card.model_dump_json()})

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        """Parse a model file.

        Raise InvalidInputError unless it holds a built-in model with consistent, finite tensors.
        """
        try:
            tensors = {name: tensor.astype(np.float64) for name, tensor in load(content).items()}
            # safetensors reads metadata only from a path, so parse the header directly.
            header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
            file = cls(ModelCard.model_validate_json(header["__metadata__"]["wardstar"]), tensors)
            if file.card.params.is_custom_model:
                raise ValueError
            model = file.build_unscaled_model()
            expected = {name: tensor.shape for name, tensor in model.to_tensors(np.zeros(model.size)).items()}
        except SafetensorError, KeyError, TypeError, ValueError:
            hint = "give one that `train` saved or, for a custom PyTorch model, name its .py file too, as `code`"
            raise InvalidInputError(f"the file is not the {MODEL_FILE_NAME} of a built-in model; {hint}") from None
        if expected != {name: tensor.shape for name, tensor in tensors.items()}:
            raise InvalidInputError("the model's tensors do not fit its metadata; give the file as `train` saved it")
        if not all(np.isfinite(tensor).all() for tensor in tensors.values()):
            raise InvalidInputError("the model has a weight that is not finite; give the file as `train` saved it")
        return file

    def build_unscaled_model(self) -> BuiltInModel:
        """Return the model over raw input values, with no standardisation."""
        model = build_model(self.card.to_model_config(*self.tensors.get("target.standard", ())), self.card.variables)
        assert isinstance(model, BuiltInModel)
        return model
