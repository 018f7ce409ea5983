"""The parameters of a Star analysis: the script's source, and the arguments that it passes to its model."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from wardstar.document import Section
from wardstar.privacy.laplace import Laplace
from wardstar.spec.analysis import MAX_SITES, Epsilon

DEFAULT_MAX_ROUNDS = 1000

OutputType = Literal["str", "bytes", "pickle"]


def _wrap_single_query(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class ScriptSettings(Section):
    """The arguments that a script passes to its model."""

    data_type: Literal["fhir", "s3"]
    query: Annotated[tuple[str, ...], Field(max_length=1000), BeforeValidator(_wrap_single_query)] = ()
    simple_analysis: bool = True
    output_type: OutputType | tuple[OutputType, ...] = "str"
    multiple_results: bool = False
    filename: str | tuple[str, ...] | None = None
    load_checkpoint: int | None = Field(None, ge=1)
    checkpoint_filter: tuple[str, ...] | None = None
    epsilon: Epsilon | None = None
    sensitivity: float | None = Field(None, gt=0)
    noise: Literal["every_round", "final"] = "every_round"
    max_rounds: int = Field(DEFAULT_MAX_ROUNDS, ge=1, le=100_000)
    num_proxy_nodes: int = Field(0, ge=0, le=MAX_SITES)

    @model_validator(mode="after")
    def _validate_noise_parameters(self) -> Self:
        if (self.epsilon is None) != (self.sensitivity is None):
            raise ValueError("epsilon and sensitivity go together; give both, or neither for an exact result")
        return self

    @property
    def laplace(self) -> Laplace | None:
        """The Laplace mechanism for `epsilon` and `sensitivity`, or None if the script adds no noise."""
        return Laplace(self.epsilon, self.sensitivity) if self.epsilon and self.sensitivity else None

    @property
    def can_be_private(self) -> bool:
        """Whether the script adds noise in every round, which the privacy guarantee requires."""
        return self.epsilon is not None and self.noise == "every_round"


class ScriptParams(Section):
    """A script's source and its settings."""

    script: str = Field(description="Give the source of a script that builds a StarModel or StarLocalDPModel.")
    settings: ScriptSettings | None = Field(None, description="The hub reads these from the script.")
