"""Client-side packing of a custom model: inline its source in the params, and write its initial weights for upload."""

import importlib.util
import secrets
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

lazy import torch
lazy from safetensors import SafetensorError, safe_open
lazy from safetensors.torch import load_file, save_file

from wardstar.document import read_bounded_file, validate_document
from wardstar.errors import InvalidInputError
from wardstar.spec.analysis import Analysis, Budget
from wardstar_methods.learning.models.pytorch.signature import ModelSignature
from wardstar_methods.learning.models.pytorch.state_file import CARD_KEY, SIGNATURE_KEY
from wardstar_methods.learning.params import TrainParams
lazy from wardstar_methods.learning.models.pytorch.inspection import build_dummy_data, inspect_model
lazy from wardstar_methods.learning.models.pytorch.user_module import UserModule, format_model_error


def pack_model(analysis: Analysis, base_directory: Path) -> Analysis:
    """Return `analysis` with the model's source inlined and `start_from` set to a file of its initial weights.

    Paths are relative to `base_directory`. An analysis with a built-in or already packed model is returned unchanged.
    Raise InvalidInputError if the model fails validation.
    """
    if not str(analysis.params.get("model")).endswith(".py") or analysis.params.get("source"):
        return analysis
    params = validate_document(TrainParams, analysis.params, within="params")
    for name in (*params.features, params.target):
        if not ((variable := analysis.variables.get(name)) and (variable.range or variable.levels)):
            hint = "a custom model is built before any site is asked, so declare its range or levels here"
            raise InvalidInputError.for_field(f"variables.{name}", f"is missing; {hint}")
    path = base_directory / Path(params.model).expanduser()
    params = params.model_copy(update={"source": read_source(path)})
    packed_path = Path(_get_temporary_directory().name, f"{secrets.token_hex(8)}.safetensors")
    _write_initial_weights(params, analysis, base_directory, packed_path)
    overrides = {"model": path.name, "source": params.source, "start_from": str(packed_path)}
    return analysis.model_copy(update={"params": analysis.params | overrides})


def read_source(path: Path) -> str:
    """Return the text of the model file at `path`.

    Raise InvalidInputError if torch is missing or the file is not UTF-8.
    """
    if not importlib.util.find_spec("torch"):
        raise InvalidInputError.for_field("params.model", "a custom model needs PyTorch; install `wardstar[torch]`")
    try:
        return read_bounded_file(path).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidInputError(f"{path} is not UTF-8 text; save it as UTF-8") from None


@cache
def _get_temporary_directory() -> TemporaryDirectory[str]:
    """Return a temporary directory that lasts until the process exits, because the upload happens later."""
    return TemporaryDirectory(prefix="wardstar-model-")


def _write_initial_weights(params: TrainParams, analysis: Analysis, base_directory: Path, packed_path: Path) -> None:
    try:
        with torch.random.fork_rng(devices=[]):
            user_module = UserModule(params, analysis.variables)
            signature = inspect_model(user_module, *build_dummy_data(user_module, analysis.variables, params.target))
    except (Exception, SystemExit) as error:
        raise InvalidInputError.for_field("params.model", format_model_error(error)) from error
    validate_compatibility(signature, params, exact=not isinstance(analysis.privacy, Budget))
    metadata = {SIGNATURE_KEY: signature.model_dump_json()}
    if params.start_from:
        metadata |= _load_start_weights(user_module.model, base_directory / Path(params.start_from).expanduser())
    state = user_module.model.state_dict()
    if not all(state[names[0]].isfinite().all() for names in signature.moving):
        raise InvalidInputError.for_field(
            "params.model", "an initial weight is not finite; check `model()` and `start_from`"
        )
    # safetensors rejects tensors that share memory, and a strict load needs every name, so clone tied tensors.
    canonical_names = {names[0] for names in signature.moving}.union(signature.fixed)
    tensors = {
        name: (tensor if name in canonical_names else tensor.clone()).cpu().contiguous()
        for name, tensor in state.items()
    }
    save_file(tensors, packed_path, metadata)


def validate_compatibility(signature: ModelSignature, params: TrainParams, exact: bool) -> None:
    """Raise InvalidInputError if the model with `signature` cannot be trained with this algorithm and privacy mode."""
    algorithm = params.resolve_algorithm(exact)
    if signature.objection and not exact:
        raise InvalidInputError.for_field("params.model", signature.objection)
    if signature.buffers and algorithm == "fedsgd":
        raise InvalidInputError.for_field(
            "params.algorithm", "fedsgd cannot train buffers such as BatchNorm's; use fedavg"
        )
    if signature.has_optimizer and algorithm == "scaffold":
        raise InvalidInputError.for_field(
            "params.algorithm", "scaffold corrects plain SGD; remove `optimizer`, or use fedprox"
        )


def _load_start_weights(model: torch.nn.Module, path: Path) -> dict[str, str]:
    """Load the weights at `path` into `model`.

    Return the metadata with its card if `train` saved it from a custom model.
    """
    if path.suffix in (".pt", ".pth"):
        hint = "convert it with `safetensors.torch.save_file(torch.load(PATH), NEW_PATH)`"
        raise InvalidInputError.for_field(
            "params.start_from", f"{path.name} is from `torch.save`, and is not opened; {hint}"
        )
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
        loaded, state = load_file(path), model.state_dict(keep_vars=True)
        # A file may hold a tied weight under just one of its names.
        loaded_by_id = {id(state[name]): tensor for name, tensor in loaded.items() if name in state}
        model.load_state_dict(
            {name: loaded_by_id[id(parameter)] for name, parameter in state.items() if id(parameter) in loaded_by_id}
            | loaded
        )
    except (OSError, SafetensorError, RuntimeError) as error:
        problem = f"give this model's state_dict as safetensors. {' '.join(str(error).split())[:500]}"
        raise InvalidInputError.for_field("params.start_from", problem) from None
    return {CARD_KEY: metadata[CARD_KEY]} if {CARD_KEY, SIGNATURE_KEY} <= metadata.keys() else {}
