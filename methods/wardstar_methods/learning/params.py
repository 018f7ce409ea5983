"""Parameters of the `train` method, and the settings that result once all defaults are resolved."""

from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from wardstar.document import MAX_BYTES, Section, override_error_message
from wardstar.errors import InvalidInputError
from wardstar.spec.analysis import MAX_SITES, Column
from wardstar.spec.variables import coerce_to_list

MAX_ROUNDS = 10_000
MAX_LOCAL_EPOCHS = 1000
MAX_WIDTH = 1024
MAX_RANK = 64

Algorithm = Literal["fedavg", "fedprox", "fedavgm", "fedadam", "scaffold", "fedsgd"]
LearningRate = Annotated[float, Field(gt=0, le=1000)]
BatchSize = Annotated[
    Annotated[int, Field(ge=1)] | Literal["full"], override_error_message("must be a whole number, or `full`")
]


def _validate_test_share(share: float) -> float:
    # Two nearly equal shares would give test sets that differ by single patients, which permits differencing.
    if abs(share * 20 - round(share * 20)) > 1e-9:
        raise ValueError("must be a multiple of 0.05, such as 0.2")
    return round(share * 20) / 20


_COERCE_TO_LIST = BeforeValidator(coerce_to_list)

_ALGORITHMS_BY_PARAM: dict[str, tuple[Algorithm, ...]] = {
    "proximal": ("fedprox",),
    "momentum": ("fedavgm", "fedadam", "fedsgd"),
    **dict.fromkeys(
        ("local_epochs", "sites_per_round", "server_learning_rate"),
        ("fedavg", "fedprox", "fedavgm", "fedadam", "scaffold"),
    ),
}


class BaseTrainParams(Section):
    """Training parameters that apply to every model.

    Omitted fields default to values derived from pooled statistics.
    """

    algorithm: Algorithm | None = Field(
        None, description="The federated algorithm. Default: `fedsgd`, or `fedavg` if a setting needs it."
    )
    rounds: int | None = Field(
        None,
        ge=0,
        le=MAX_ROUNDS,
        description="The number of rounds; 0 only evaluates the `start_from` model. Default: by algorithm and privacy.",
    )
    sites_per_round: int | None = Field(None, ge=1, le=MAX_SITES, description="Sites sampled per round. Default: all.")
    local_epochs: int | None = Field(
        None, ge=1, le=MAX_LOCAL_EPOCHS, description="Passes over a site's rows in a round. Default: 1."
    )
    batch_size: BatchSize | None = Field(
        None, description="Rows per batch if exact; mean patients if private. Default: equal batch counts at all sites."
    )
    learning_rate: LearningRate | None = Field(
        None, description="The local step size; for `fedsgd`, Adam's at the hub. Default: from variances and noise."
    )
    server_learning_rate: LearningRate | None = Field(
        None, description="The hub's step size along the average update. Default: from variances and noise."
    )
    schedule: Literal["linear", "constant"] = Field("linear", description="Whether the learning rate decays to 0.")
    momentum: float | None = Field(None, ge=0, lt=1, description="The momentum of the hub's optimiser.")
    proximal: float | None = Field(None, ge=0, le=1000, description="FedProx's μ.")
    clip: float | None = Field(
        None,
        ge=1e-3,
        le=1e6,
        description="The L2 bound on one patient's gradient, if private. Default: from variances and noise.",
    )
    test_share: Annotated[float, Field(ge=0, le=0.5), AfterValidator(_validate_test_share)] = Field(
        0.2, description="The fraction of patients held out for testing. A multiple of 0.05."
    )
    patience: int | None = Field(None, ge=1, description="Stop after this many rounds with no lower validation loss.")
    evaluate_every: int | None = Field(
        None, ge=1, description="Rounds between two entries of the history. Default: by algorithm and rounds."
    )
    start_from: str | None = Field(None, max_length=4096, description="The path of a model.safetensors.")
    seed: int = Field(
        0, ge=0, lt=2**63, description="Seeds initial weights, batches and site sampling, but never noise."
    )

    @model_validator(mode="after")
    def _validate_rounds(self) -> Self:
        if self.rounds == 0 and not self.start_from:
            raise InvalidInputError.for_field(
                "params.rounds", "0 only evaluates an earlier model; name it in `start_from`"
            )
        return self

    def resolve_algorithm(self, exact: bool) -> Algorithm:
        """Return the algorithm to run. Raise InvalidInputError if a parameter is set that it would ignore."""
        needs_averaging = (
            self.local_epochs or self.sites_per_round or self.server_learning_rate or (exact and self.batch_size)
        )
        algorithm = self.algorithm or ("fedavg" if needs_averaging else "fedsgd")
        for name, algorithms in _ALGORITHMS_BY_PARAM.items():
            if getattr(self, name) is not None and algorithm not in algorithms:
                hint = f"remove it, or set `algorithm` to {' or '.join(algorithms)}"
                raise InvalidInputError.for_field(f"params.{name}", f"is not used by {algorithm}; {hint}")
        if exact and self.clip:
            raise InvalidInputError.for_field(
                "params.clip", "an exact analysis does not clip gradients; remove it, or give an epsilon"
            )
        if exact and algorithm == "fedsgd" and self.batch_size not in (None, "full"):
            raise InvalidInputError.for_field(
                "params.batch_size", "exact fedsgd uses every row in every round; remove it"
            )
        return algorithm


_MODEL_CHOICES = "linear, logistic, softmax, mlp or factorisation, or name a .py file with a PyTorch model"
ModelSourcePath = Annotated[str, Field(max_length=4096, pattern=r"^[^\x00-\x1f]+\.py$")]


class TrainParams(BaseTrainParams):
    """Parameters of the `train` method."""

    model: Annotated[
        Literal["linear", "logistic", "softmax", "mlp", "factorisation"] | ModelSourcePath,
        override_error_message(f"choose {_MODEL_CHOICES}"),
    ] = Field(description=f"Choose {_MODEL_CHOICES}.")
    target: Column = Field(description="Name the column to predict.")
    features: Annotated[tuple[Column, ...], Field(min_length=1, max_length=2000), _COERCE_TO_LIST] = Field(
        description="List the columns to predict from; for factorisation, the column of items."
    )
    hidden: (
        Annotated[
            tuple[Annotated[int, Field(ge=1, le=MAX_WIDTH)], ...], Field(min_length=1, max_length=4), _COERCE_TO_LIST
        ]
        | None
    ) = Field(None, description="The widths of an MLP's hidden layers.")
    rank: int | None = Field(
        None, ge=0, le=MAX_RANK, description="The number of factors per item. 0 fits only their biases."
    )
    l2: float | None = Field(None, ge=0, le=1e9, description="Adds l2·‖w‖²/2 to the loss summed over all rows.")
    source: str | None = Field(None, max_length=MAX_BYTES, description="The .py file's text. The client fills it in.")

    @property
    def is_custom_model(self) -> bool:
        """Whether `model` names a user's PyTorch source file instead of a built-in model."""
        return self.model.endswith(".py")

    def resolve_algorithm(self, exact: bool) -> Algorithm:
        """Return the algorithm to run. An exact analysis of a custom model defaults to `fedavg`."""
        if exact and self.is_custom_model and not self.algorithm:
            return self.model_copy(update={"algorithm": "fedavg"}).resolve_algorithm(exact)
        return super().resolve_algorithm(exact)


@dataclass(frozen=True)
class TrainingSettings:
    """The hyperparameters of a training run, with every default resolved."""

    algorithm: Algorithm
    rounds: int
    learning_rate: float
    evaluate_every: int = 1
    sites_per_round: int | None = None
    local_epochs: int = 1
    batches: int = 1
    """The number of batches per epoch, equal at all sites. Ignored if `batch_size` is set."""
    batch_size: int | None = None
    sample_rate: float = 1.0
    """The Poisson sampling rate of patients in each private step."""
    clip: float | None = None
    server_learning_rate: float = 1.0
    schedule: Literal["linear", "constant"] = "linear"
    momentum: float = 0.0
    proximal: float = 0.0
    patience: int | None = None
    seed: int = 0

    def compute_decay(self, round: int) -> float:
        """Return the learning-rate multiplier for `round`. Rounds count from 1, where the multiplier is 1."""
        return 1 - (round - 1) / self.rounds if self.schedule == "linear" else 1.0
