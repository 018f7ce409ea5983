"""The models of an analysis file and of a study's specification."""

import json
import re
from datetime import UTC, date, datetime, time
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag, model_validator
from pydantic_core import to_jsonable_python

from wardstar.document import Section, override_error_message
from wardstar.errors import InvalidInputError
from wardstar.spec.cohorts.definitions import Definitions
from wardstar.spec.cohorts.entries import TableNames
from wardstar.spec.predicted import Predicted
from wardstar.spec.variables import Column as Column
from wardstar.spec.variables import Condition as Condition
from wardstar.spec.variables import Variable as Variable
from wardstar.spec.variables import Variables, Where, coerce_to_list, require_distinct

MAX_SITES = 1024
STANDALONE_ANALYSIS_DAYS = 30
"""How long an analysis may wait for approval, which is also the lifetime of a single-analysis study."""
NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_.@-]{0,63}$"

NoiseBy = Literal["hub", "sites"]


def _validate_name(name: str) -> str:
    if not re.fullmatch(NAME_PATTERN, name):
        raise ValueError("a name is up to 64 letters, digits and . _ - @, starting with a letter or digit")
    return name.lower()


Name = Annotated[str, Field(json_schema_extra={"pattern": NAME_PATTERN}), AfterValidator(_validate_name)]
Names = Annotated[
    tuple[Name, ...],
    Field(min_length=1, max_length=MAX_SITES),
    BeforeValidator(coerce_to_list),
    AfterValidator(require_distinct),
]
Epsilon = Annotated[
    float, Field(gt=0, le=1e9), override_error_message("must be a number above 0 and at most 1e9, such as 1.0")
]
Delta = Annotated[
    float, Field(gt=0, le=0.01), override_error_message("must be a number above 0 and at most 0.01, such as 1.0e-6")
]
Day = Annotated[date, Field(lt=date(3000, 1, 1)), override_error_message("must be a day, written as 2030-12-31")]
Text = Annotated[str, Field(min_length=1, max_length=2000)]


class Budget(Section):
    """A differential privacy budget, and who adds the noise."""

    epsilon: Epsilon = Field(description="The privacy loss. Less means more noise.")
    delta: Delta | None = Field(None, description="Required, except for a Star script. Usually 1.0e-6.")
    noise_by: NoiseBy | None = Field(None, description="`sites` keeps the exact sum from the hub as well.")


def _get_privacy_tag(value: Any) -> str | None:
    return "<budget>" if isinstance(value, dict | Budget) else "<exact>" if value == "exact" else None


PRIVACY_HINT = "Write `privacy: {epsilon: 1.0, delta: 1.0e-6}`, or `privacy: exact` for no protection."

Privacy = Annotated[
    Annotated[Budget, Tag("<budget>")] | Annotated[Literal["exact"], Tag("<exact>")],
    Discriminator(_get_privacy_tag, custom_error_type="privacy", custom_error_message=PRIVACY_HINT),
]


def _to_json_params(params: dict[str, Any]) -> dict[str, Any]:
    """Return `params` as JSON-compatible values, so that a simulation receives the same values as a hub.

    Reject NaN, which would reach the hub as null and select the default.
    """
    try:
        json_params: dict[str, Any] = to_jsonable_python(params, fallback=lambda array: array.tolist())
        json.dumps(json_params, allow_nan=False)
    except AttributeError, ValueError:
        raise ValueError("use only finite numbers, text, and lists and mappings of these") from None
    return json_params


Params = Annotated[dict[str, Any], AfterValidator(_to_json_params)]


class Analysis(Definitions):
    """A method to run, with its parameters, data selection and privacy budget."""

    method: Name = Field(description="`wardstar methods` lists them.")
    dataset: Name | None = Field(None, description="Each node maps it to a source. Default: the only one on offer.")
    sites: Names | None = Field(None, description="Who takes part. Default: all that offer the dataset.")
    patient: Column | None = Field(None, description="For `simulate` only. Default: a row is a patient.")
    where: Where = Field({}, description="Only rows that meet every condition are used.")
    variables: Variables = Field({}, description="The range or levels of each column, from public knowledge.")
    predict: dict[Column, Predicted] = Field({}, max_length=20, description="Columns that a released model defines.")
    params: Params = Field({}, description="The method's parameters; `wardstar methods` describes them.")
    privacy: Privacy | None = Field(None, description="Required, except for a Star script.")
    rows_per_patient: int = Field(100, ge=1, le=100_000, description="A patient's later rows are left out.")
    study: Name | None = Field(None, description="The study that this belongs to. Default: a study of one.")
    purpose: Text | None = Field(None, description="Shown to the stewards.")
    deadline: float = Field(900, ge=1, le=7 * 86400, description="Seconds to wait for an unresponsive site.")
    dropouts: int = Field(0, ge=0, le=100, description="How many times it may continue without lost sites.")

    @model_validator(mode="before")
    @classmethod
    def _reject_study_file(cls, raw_input: Any) -> Any:
        if isinstance(raw_input, dict) and "analyses" in raw_input:
            raise ValueError("this is a study; give it to `run_study` or `simulate_study`, or to `wardstar run`")
        return raw_input

    @model_validator(mode="after")
    def _declare_derived_variables(self) -> Self:
        self.variables.update(self.infer_variables(self.variables))
        return self

    @model_validator(mode="after")
    def _validate_condition_types(self) -> Self:
        """Reject a condition that does not suit its column's type: it would match no row but still spend budget."""
        for field_path, where in self.filters.items():
            for column, condition in where.items():
                if (variable := self.variables.get(column)) and (problem := condition.describe_type_mismatch(variable)):
                    raise InvalidInputError.for_field(f"{field_path}.{column}", problem)
        return self

    @property
    def filters(self) -> dict[str, dict[str, Condition]]:
        """All conditions on columns of the patient table, by their field path in the file."""
        return {"where": self.where} | {field_path: criterion.where for field_path, criterion in self.criteria.items()}


class Study(Definitions):
    """The purpose, data and total privacy budget that stewards approve once for a series of analyses."""

    purpose: Text = Field(description="Tell the stewards what the study is for.")
    ethics: Text = Field(description="Give the reference of its ethics approval.")
    expires: Day = Field(description="Give its last day, as 2030-12-31.")
    dataset: Name | None = Field(None, description="Each node maps it to a source. Default: the only one on offer.")
    sites: Names | None = Field(None, description="Who takes part. Default: all that offer the dataset.")
    columns: Annotated[tuple[Column, ...], Field(max_length=10_000), BeforeValidator(coerce_to_list)] = Field(
        description="List every column that its analyses may use."
    )
    tables: TableNames = Field((), description="The event tables that its analyses may read.")
    privacy: Privacy = Field(description=f"All its analyses together stay within this. {PRIVACY_HINT}")

    @model_validator(mode="after")
    def _require_delta(self) -> Self:
        if isinstance(self.privacy, Budget) and self.privacy.delta is None:
            raise InvalidInputError.for_field("privacy.delta", "is missing; add `delta: 1.0e-6`")
        return self

    @property
    def all_columns(self) -> list[str]:
        """The patient-table columns that the study may read: those listed, and those that its definitions read."""
        return self.list_columns_read(self.columns)

    @property
    def all_tables(self) -> list[str]:
        """The event tables that the study may read: those listed, and those that its definitions read."""
        return list(dict.fromkeys([*self.tables, *self.tables_read]))

    @property
    def expiry_timestamp(self) -> float:
        """The end of the study's last day in UTC, in seconds since the epoch."""
        return datetime.combine(self.expires, time.max, UTC).timestamp()


def get_requested_noise_by(specification: Analysis | Study) -> NoiseBy | None:
    """Return the party that the researcher asks to add the noise, or None if unspecified or exact."""
    return specification.privacy.noise_by if isinstance(specification.privacy, Budget) else None
