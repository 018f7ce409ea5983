"""The settings of one dataset in node.yaml: its source, file format, patient id column and refresh policy."""

import re
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, field_validator, model_validator

from wardstar.spec.variables import coerce_to_list
from wardstar_node.config.servers import FhirSettings, S3Settings, SecretSafeModel
lazy from wardstar.data.fhir.patients import PATIENT_ID
lazy from wardstar.data.readers.values import normalize_column_name

SourceKind = Literal["fhir", "s3", "files"]
SOURCE_KINDS: tuple[SourceKind, ...] = get_args(SourceKind)
"""The fields of DatasetSettings that configure a source."""

ROW_AS_PATIENT = "row"

_SECONDS_PER_UNIT = {"second": 1, "minute": 60, "hour": 3600, "day": 86400, "week": 7 * 86400}
_MAX_AGE_PATTERN = re.compile(rf"([1-9][0-9]{{0,5}}) ?({'|'.join(_SECONDS_PER_UNIT)})s?")

EXAMPLE_DATASETS = """\
  # heart:
  #   files: data/heart.csv    # a file or a folder: CSV, TSV, Parquet, xlsx, NDJSON or FHIR bundles
  #   patient: patient_id      # the column of ids, or `row` if each row is another patient
  # patients:
  #   fhir:
  #     url: https://fhir.hospital.example/fhir
  #     auth:
  #       bearer: {file: secrets/fhir-token}
  #   refresh: 1 day           # how old its cached copy may be; or `always`, or `manual`
  # labs:
  #   s3:
  #     endpoint: https://s3.hospital.example
  #     bucket: research
  #     prefix: labs/2026
  #     access_key: {file: secrets/labs-access-key}
  #     secret_key: {file: secrets/labs-secret-key}
  #   patient: patient_id
"""


class DatasetSettings(SecretSafeModel):
    """A dataset's source, file format and refresh policy."""

    fhir: FhirSettings | None = Field(None, description="A FHIR R4 server. Give exactly one of the first three.")
    s3: S3Settings | None = Field(None, description="Files in a bucket.")
    files: Path | None = Field(None, description="A file, or a directory that is read recursively.")
    patient: str | None = Field(
        None, description="Required for files and S3: the column of ids, `id` for FHIR files, or `row`."
    )
    encoding: str = Field("utf-8", description="The encoding of text files, such as `cp1252`. It is never guessed.")
    decimal: Literal[".", ","] | None = Field(None, description="The decimal mark, which disambiguates `1,234`.")
    sheet: str | None = Field(None, description="A workbook's sheet. Default: the only one with data.")
    columns: tuple[str, ...] = Field(
        (), description="Column names, for a file with no header. For NDJSON, the keys to read."
    )
    dates: Literal["day-first", "month-first"] | None = Field(None, description="The order in `03/04/2020`.")
    views: Annotated[tuple[Path, ...], BeforeValidator(coerce_to_list)] = Field(
        (), description="Files of ViewDefinitions."
    )
    refresh: str = Field("1 day", description="The maximum age of the cached copy, or `always` or `manual`.")

    @field_validator("refresh")
    @classmethod
    def _validate_refresh(cls, refresh: str) -> str:
        if (refresh := refresh.strip().lower()) not in ("always", "manual") and not _MAX_AGE_PATTERN.fullmatch(refresh):
            raise ValueError(
                "write `always`, `manual`, or the maximum age of a snapshot, such as `6 hours` or `7 days`"
            )
        return refresh

    @field_validator("columns")
    @classmethod
    def _validate_columns(cls, columns: tuple[str, ...]) -> tuple[str, ...]:
        if len({name.strip().casefold() for name in columns} - {""}) != len(columns):
            raise ValueError("column names must be unique and not blank, ignoring case")
        return columns

    @field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, encoding: str) -> str:
        try:
            "a".encode(encoding)
        except LookupError, ValueError:
            raise ValueError("this is not an encoding; use one such as utf-8, cp1252 or utf-16") from None
        return encoding

    @model_validator(mode="after")
    def _validate_source(self) -> Self:
        if sum(getattr(self, kind) is not None for kind in SOURCE_KINDS) != 1:
            raise ValueError("give exactly one of `fhir`, `s3` and `files`")
        if self.fhir is None and not (self.patient or "").strip():
            raise ValueError(
                "add `patient`: the column of patients' ids, `id` for FHIR files, "
                f"or `{ROW_AS_PATIENT}` if each row is another patient"
            )
        has_file_settings = self.decimal or self.sheet or self.columns or self.encoding != "utf-8"
        if self.fhir and (self.patient not in (None, "id") or has_file_settings):
            raise ValueError(
                "`patient`, `encoding`, `decimal`, `sheet` and `columns` do not apply to a FHIR server; remove them"
            )
        return self

    @property
    def max_age_seconds(self) -> float | None:
        """The maximum age of a cached table in seconds, or None if `refresh` is `always` or `manual`."""
        match = _MAX_AGE_PATTERN.fullmatch(self.refresh)
        return int(match[1]) * _SECONDS_PER_UNIT[match[2]] if match else None

    @property
    def kind(self) -> SourceKind:
        """The type of the configured source."""
        return next(kind for kind in SOURCE_KINDS if getattr(self, kind) is not None)

    @cached_property
    def patient_column(self) -> str | None:
        """The normalized name of the patient id column, or None if each row is a distinct patient."""
        name = normalize_column_name(self.patient or PATIENT_ID)
        return None if name == ROW_AS_PATIENT else name

    @property
    def reader_options(self) -> dict[str, Any]:
        """The settings for parsing files, as keyword arguments of a FileSource."""
        return self.model_dump(include={"encoding", "decimal", "sheet", "columns"})
