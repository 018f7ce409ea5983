"""Construct models from their configuration, and validate the columns that each model type is trained on."""

from wardstar.errors import InvalidInputError
from wardstar.method import Declaration, Variables
from wardstar.spec.analysis import Analysis
from wardstar_methods.learning.data.examples import InputEncoder
from wardstar_methods.learning.models.config import ModelConfig
from wardstar_methods.learning.models.factorisation import Factorisation
from wardstar_methods.learning.models.network import DenseNetwork, compute_layer_shapes
from wardstar_methods.learning.models.pytorch.model import TorchModel
from wardstar_methods.learning.models.tasks import Regression, build_task
from wardstar_methods.learning.params import TrainParams

MAX_INPUTS = 20_000
MAX_PARAMETERS = 5_000_000
MAX_CLASSES = 1000

BuiltInModel = DenseNetwork | Factorisation
Model = BuiltInModel | TorchModel

_TARGET_DECLARATIONS: dict[str, Declaration] = {
    "linear": "range",
    "logistic": "levels",
    "softmax": "levels",
    "factorisation": "range",
}


def build_model(model_config: ModelConfig, variables: Variables) -> Model:
    """Return the model that `model_config` describes."""
    inputs = InputEncoder(model_config["features"], variables)
    task = build_task(variables[model_config["target"]], model_config["target_centre"], model_config["target_sd"])
    if "own" in model_config:
        return TorchModel(task, model_config)
    if model_config["rank"] is not None and isinstance(task, Regression):
        return Factorisation(inputs, task, model_config)
    return DenseNetwork(inputs, task, model_config)


def get_required_columns(params: TrainParams, analysis: Analysis) -> dict[str, Declaration]:
    """Return the declaration that each feature and the target need.

    Raise InvalidInputError if `params` is inconsistent.
    """
    params.resolve_algorithm(analysis.privacy == "exact")
    if len({params.target, *params.features}) <= len(params.features):
        raise InvalidInputError.for_field(
            "params.features", "names a column twice, or names the target; list each feature once"
        )
    for name, model in (("hidden", "mlp"), ("rank", "factorisation")):
        if getattr(params, name) is not None and params.model != model:
            raise InvalidInputError.for_field(f"params.{name}", f"belongs to `model: {model}`; remove it")
    if params.is_custom_model and params.l2 is not None:
        raise InvalidInputError.for_field(
            "params.l2", "belongs to the built-in models; give your `optimizer` a `weight_decay`"
        )
    if params.source and not params.is_custom_model:
        raise InvalidInputError.for_field("params.source", "applies only to a custom PyTorch model; remove it")
    if params.model == "factorisation" and len(params.features) != 1:
        raise InvalidInputError.for_field("params.features", "name only the column of items; the patient is the user")
    if all(name in analysis.variables for name in (params.target, *params.features)):
        _validate_model_size(params, analysis.variables)
    feature_declaration: Declaration = "levels" if params.model == "factorisation" else "range or levels"
    return dict.fromkeys(params.features, feature_declaration) | {
        params.target: _TARGET_DECLARATIONS.get(params.model, "range or levels")
    }


def _validate_model_size(params: TrainParams, variables: Variables) -> None:
    level_count = len(variables[params.target].levels or ())
    if params.model == "logistic" and level_count > 2:
        raise InvalidInputError.for_field(
            "params.model", f"`{params.target}` has {level_count} levels; use `softmax`, or declare two"
        )
    if level_count == 1 or level_count > MAX_CLASSES:
        raise InvalidInputError.for_field(
            f"variables.{params.target}.levels", f"a target has from 2 to {MAX_CLASSES:,} levels"
        )
    input_count = InputEncoder(params.features, variables).width
    shapes = compute_layer_shapes(input_count, params.hidden or (), build_task(variables[params.target]).output_count)
    if input_count > MAX_INPUTS or sum(rows * columns for rows, columns in shapes) > MAX_PARAMETERS:
        limits = f"{MAX_INPUTS:,} inputs and {MAX_PARAMETERS:,} parameters"
        raise InvalidInputError.for_field(
            "params", f"a built-in model has at most {limits}; use fewer levels or narrower layers"
        )
