"""Site-side validation of the hub's step arguments against the approved params, done before any row is read.

An array of the wrong shape or an out-of-range index would raise an error for some patients only, and so leak
information about them. It could also write one patient's values into another patient's row.
"""

from typing import Any

from numpy.typing import NDArray

from wardstar.errors import RefusalCode, SiteRefusedError
from wardstar.method import Variables
from wardstar_methods.learning.data.examples import InputEncoder
from wardstar_methods.learning.models.config import ModelConfig
from wardstar_methods.learning.params import TrainParams


def validate_model_config(model_config: ModelConfig, params: TrainParams, variables: Variables) -> None:
    """Raise SiteRefusedError if `model_config` is malformed or differs from the approved `params`."""
    hidden, rank = model_config["hidden"], model_config["rank"]
    approved_hidden = list(params.hidden or hidden[:1]) if params.model == "mlp" or params.is_custom_model else []
    approved = (
        list(params.features),
        params.target,
        approved_hidden,
        params.model == "factorisation",
        params.is_custom_model,
    )
    requested = model_config["features"], model_config["target"], hidden, rank is not None, "own" in model_config
    if requested != approved or params.rank not in (None, rank):
        raise SiteRefusedError(RefusalCode.BAD_REQUEST, "the hub's model is not the approved one")
    width, alias = InputEncoder(params.features, variables).width, model_config["alias"]
    validate_vectors("model configuration", width, model_config["centre"], model_config["scale"], alias)
    if not 0 <= alias.min() <= alias.max() < width:
        raise SiteRefusedError(RefusalCode.BAD_REQUEST, f"the hub's `alias` has an index outside 0 to {width - 1}")


def validate_vectors(description: str, size: int, *arrays: NDArray[Any]) -> None:
    """Raise SiteRefusedError, which names `description`, unless each of `arrays` is a vector of length `size`."""
    if any(array.shape != (size,) for array in arrays):
        raise SiteRefusedError(RefusalCode.BAD_REQUEST, f"the hub's {description} needs arrays of shape ({size},)")
