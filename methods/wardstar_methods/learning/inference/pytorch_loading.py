"""Load a released custom PyTorch model for prediction in the current process."""

from pathlib import Path

lazy import torch

from wardstar.errors import InvalidInputError
from wardstar_methods.learning.model_file import ModelCard
from wardstar_methods.learning.models.factory import Model, build_model
from wardstar_methods.learning.models.pytorch.model import TorchModel, WorkerClient
from wardstar_methods.learning.models.pytorch.packing import read_source
from wardstar_methods.learning.models.pytorch.state_file import CARD_KEY, StateFile
from wardstar_methods.learning.strategies.local_training import Vector
lazy from wardstar_methods.learning.models.pytorch.sandbox_worker import TorchWorker


def load_torch_model(weights_path: Path, code_path: Path) -> tuple[ModelCard, Model, Vector]:
    """Return the card, model and weight vector of a released custom model.

    The source is read from the caller's `code_path`, never from the model file, which may be untrusted. Raise
    InvalidInputError if it builds a different model, or if the outputs do not predict the target.
    """
    source, file = read_source(code_path), StateFile(weights_path)

    card = ModelCard.from_json(file.metadata.get(CARD_KEY, ""))
    with torch.random.fork_rng(devices=[]):
        worker = TorchWorker(card.params.model_copy(update={"source": source}), card.variables)
    if worker.signature != file.signature or not card.scaling:
        raise InvalidInputError.for_field(
            "code", "builds a different model from the trained one; give the file that `train` used"
        )
    if not file.signature.reading:
        raise InvalidInputError("this model's outputs do not predict the target; use `load_state_dict`, and call it")
    model_config = card.scaling.apply_to_config(card.to_model_config())
    model_config["own"] = {"outline": file.signature.model_dump(), "fixed": file.read_fixed_tensors()}
    model = build_model(model_config, card.variables)
    assert isinstance(model, TorchModel)
    model.attach_worker(WorkerClient(worker.signature, worker.dispatch), is_private=False)
    return card, model, file.read_weights()
