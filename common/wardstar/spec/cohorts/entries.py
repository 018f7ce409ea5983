"""The entries under `events`, `cohort` and `derive` in an analysis file, each validated in isolation."""

import re
from datetime import date
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from wardstar.document import Section, override_error_message
from wardstar.errors import InvalidInputError
from wardstar.spec.cohorts.codes import VOCABULARIES
from wardstar.spec.cohorts.expressions import MAX_FORMULA_LENGTH, list_expression_columns, parse_expression
from wardstar.spec.cohorts.periods import Duration, Phrase, Window, normalize_phrase
from wardstar.spec.variables import (
    Bound,
    Column,
    Condition,
    Level,
    Levels,
    Where,
    coerce_to_list,
    parse_iso_date,
    require_distinct,
)

MAX_CRITERIA = 50

SUMMARIES = ("first", "last", "mean", "lowest", "highest", "any", "count", "first_date", "last_date")
_OPTIONS_BY_OPERATION = {
    **dict.fromkeys(SUMMARIES, ("within",)),
    "age_at": (),
    "time_to": ("until", "unit"),
    "event_of": (),
    "formula": (),
    "cut": ("at", "levels"),
    "recode": ("into", "otherwise"),
}


def normalize_table_name(raw_name: str) -> str:
    """Case-fold `raw_name` and drop separators, so that `MedicationRequest` equals `medication_request`."""
    return re.sub(r"[\s_-]", "", raw_name.casefold())


def _validate_table_name(raw_name: str) -> str:
    if not re.fullmatch(r"[a-z0-9]{1,64}", name := normalize_table_name(raw_name)):
        raise ValueError("a table's name is up to 64 letters and digits, such as `condition`")
    if name == "patient":
        raise ValueError("the patient table holds no events; name another, such as `condition`")
    return name


def _expand_criteria(value: Any) -> Any:
    """Expand the shorthands: `age: {at_least: 18}` needs no label, and conditions under a label need no `where`."""
    if not isinstance(value, dict):
        raise ValueError("expected one criterion per line, such as `adults: {age: {at_least: 18}}`")

    def expand_criterion(label: Any, entry: Any) -> Any:
        if isinstance(entry, Criterion) or (isinstance(entry, dict) and entry.keys() & Criterion.model_fields.keys()):
            return entry
        if isinstance(entry, str) and re.search("[<>=≤≥]", entry):
            raise InvalidInputError.for_field(str(label), "may be a comparison; write it as {age: {at_least: 18}}")
        is_labelled = isinstance(entry, dict) and not entry.keys() & Condition.model_fields.keys()
        return {"where": entry if is_labelled else {label: entry}}

    return {label: expand_criterion(label, entry) for label, entry in value.items()}


def _parse_date_range(value: Any) -> Any:
    days = [parse_iso_date(item) for item in value] if isinstance(value, list | tuple) else []
    if len(days) != 2 or not days[0] or not days[1] or days[0] > days[1]:
        raise ValueError("give the first and the last day, as [2010-01-01, 2019-12-31]")
    return days


TableName = Annotated[str, Field(max_length=200), AfterValidator(_validate_table_name)]
TableNames = Annotated[
    tuple[TableName, ...], Field(max_length=100), BeforeValidator(coerce_to_list), AfterValidator(require_distinct)
]
Codes = Annotated[tuple[Level, ...], Field(min_length=1, max_length=10_000), BeforeValidator(coerce_to_list)]
ConversionFactor = Annotated[
    float, Field(gt=1e-30, lt=1e30), override_error_message("must be a number above 0, such as 18.016")
]
ColumnRole = Literal["date", "system", "code", "value", "unit", "comparator", "status"]


class Events(Section):
    """A set of records from one table. A record matches if it has any of the listed codes."""

    table: TableName = Field(description="Such as `condition` or `observation`.")
    loinc: Codes | None = Field(None, description="Whole codes.")
    snomed: Codes | None = Field(None, description="Whole codes. List a concept's descendants too.")
    icd10: Codes | None = Field(None, description="Prefixes, or blocks such as I20-I25.")
    atc: Codes | None = Field(None, description="Prefixes.")
    rxnorm: Codes | None = Field(None, description="Whole codes.")
    codes: Codes | None = Field(None, description="Whole codes of any system.")
    where: Where = Field({}, description="Conditions on the table's other columns.")
    unit: Level | None = Field(None, description="Values are converted to it. Or `as recorded`.")
    factors: dict[Level, ConversionFactor] = Field(
        {}, max_length=50, description="What multiplies a value in each other unit."
    )
    molar_mass: ConversionFactor | None = Field(None, description="In g/mol, to convert between mass and amount.")
    comparators: Literal["missing", "bound"] = Field("missing", description="What becomes of a value such as <5.")
    value: Condition | None = Field(None, description="A condition on the converted value.")
    columns: dict[ColumnRole, Column] = Field({}, description="Where a table has other names for its columns.")

    @model_validator(mode="before")
    @classmethod
    def _reject_empty_code_sets(cls, value: Any) -> Any:
        """Reject a code field with no value, such as a bare `icd10:`, which would match every record.

        A serialized model is exempt, because it has every field, whether set or not.
        """
        if isinstance(value, dict) and value.keys() != cls.model_fields.keys():
            for name in (*VOCABULARIES, "codes"):
                if name in value and value[name] is None:
                    raise InvalidInputError.for_field(name, "has no codes; add them, or remove it")
        return value

    @field_validator(*VOCABULARIES)
    @classmethod
    def _validate_codes(cls, codes: tuple[str, ...] | None, info: ValidationInfo) -> tuple[str, ...] | None:
        return codes and tuple(map(VOCABULARIES[str(info.field_name)].validate_code, codes))

    @model_validator(mode="after")
    def _validate_unit_and_columns(self) -> Self:
        if not self.unit and (self.factors or self.molar_mass or (self.value and self.value.has_bounds)):
            raise InvalidInputError.for_field("unit", "is missing; give the unit of the values, or `as recorded`")
        if any(name.startswith("_") for name in (*self.where, *self.columns.values())):
            raise ValueError("a column whose name starts with `_` cannot be used")
        return self

    @property
    def code_sets(self) -> dict[str, tuple[str, ...]]:
        """The non-empty code lists, by field name."""
        return {name: codes for name in (*VOCABULARIES, "codes") if (codes := getattr(self, name))}

    def get_column_name(self, role: ColumnRole) -> str:
        """Return the name of the table's column for `role`, which defaults to `role` itself."""
        return self.columns.get(role, role)


class Index(Section):
    """The index date, from which each patient's time is counted."""

    first: Column | None = Field(None, description="The first of these `events`.")
    last: Column | None = Field(None, description="The last of these `events`.")
    date: Annotated[Column, BeforeValidator(normalize_phrase)] | None = Field(
        None, description="A day, or a column of days."
    )

    @model_validator(mode="after")
    def _validate_single_choice(self) -> Self:
        if sum(option is not None for option in (self.first, self.last, self.date)) != 1:
            raise ValueError("give one of `first: EVENTS`, `last: EVENTS` and `date: 2020-01-01`")
        if self.date and re.fullmatch(r"[-0-9./]+", self.date) and not parse_iso_date(self.date):
            raise InvalidInputError.for_field("date", "write a day as 2020-01-31")
        return self

    @property
    def events(self) -> str | None:
        """The name of the `events` entry that defines the index, if any."""
        return self.first or self.last

    @property
    def is_fixed(self) -> bool:
        """Whether the index is one calendar date for all patients."""
        return bool(parse_iso_date(self.date))

    @property
    def column(self) -> str | None:
        """The column that holds each patient's index date, if any."""
        return None if self.is_fixed else self.date


class Criterion(Section):
    """An inclusion or exclusion criterion on a patient's events, columns or both."""

    any: Column | None = Field(None, description="The name of an entry under `events`.")
    within: Window | None = Field(None, description="The window for `any`, such as `1 year before`.")
    where: Where = Field({}, description="Conditions on the patient's columns.")

    @model_validator(mode="after")
    def _require_condition(self) -> Self:
        if not self.any and (self.within or not self.where):
            raise ValueError("write conditions, as {age: {at_least: 18}}, or {any: EVENTS, within: 1 year before}")
        return self


Criteria = Annotated[
    dict[Annotated[str, Field(min_length=1, max_length=200)], Criterion],
    Field(max_length=MAX_CRITERIA),
    BeforeValidator(_expand_criteria, dict[str, Criterion | dict[str, Any] | str | float | list[str | float]]),
]


class CohortDefinition(Section):
    """The index date and the criteria that select patients."""

    index: Index | None = Field(None, description="A patient with none is left out.")
    between: Annotated[tuple[date, date], BeforeValidator(_parse_date_range)] | None = Field(
        None, description="The first and last day on which the index may fall."
    )
    washout: Duration | None = Field(None, description="Time on record before the index, free of index events.")
    records: TableNames = Field(("encounter",), min_length=1, description="The tables that show a patient in care.")
    include: Criteria = Field({}, description="A patient must meet each.")
    exclude: Criteria = Field({}, description="A patient must meet none.")

    @model_validator(mode="after")
    def _require_index(self) -> Self:
        if not self.index and (self.between or self.washout):
            raise InvalidInputError.for_field("index", "is missing; add one, such as `index: {first: hypertension}`")
        return self


class Derived(Section):
    """One derived variable. Exactly one operation, such as `last` or `formula`, defines how it is computed."""

    first: Column | None = Field(None, description="The first usable value of these `events`.")
    last: Column | None = Field(None, description="The last.")
    mean: Column | None = Field(None, description="Their mean.")
    lowest: Column | None = Field(None, description="The lowest.")
    highest: Column | None = Field(None, description="The highest.")
    any: Column | None = Field(None, description="1 if there is a record, or else 0.")
    count: Column | None = Field(None, description="The number of records.")
    first_date: Column | None = Field(None, description="The day of the first.")
    last_date: Column | None = Field(None, description="The day of the last.")
    within: Window | None = Field(None, description="The window for all of the above.")
    age_at: Phrase | None = Field(None, description="`index`, or a day.")
    time_to: Column | None = Field(None, description="`death`, or the name of an entry under `events`.")
    until: Annotated[tuple[Phrase, ...], Field(max_length=20), BeforeValidator(coerce_to_list)] | None = Field(
        None, description="What ends follow-up besides death: `last record`, a day, a length of time, or events."
    )
    unit: Literal["days", "weeks", "months", "years"] | None = Field(None, description="Of a time. Default: days.")
    event_of: Column | None = Field(None, description="1 if that `time_to` ended in its event, 0 if censored.")
    formula: Annotated[str, Field(max_length=MAX_FORMULA_LENGTH)] | None = Field(
        None, description="Over other columns."
    )
    cut: Column | None = Field(None, description="A column of numbers to cut into levels.")
    at: Annotated[tuple[Bound, ...], Field(max_length=1000), BeforeValidator(coerce_to_list)] | None = Field(
        None, description="The edges for `cut`."
    )
    levels: Levels | None = Field(None, description="Names for the levels of `cut`.")
    recode: Column | None = Field(None, description="A column whose levels to merge.")
    into: Annotated[dict[Level, Levels], Field(max_length=1000)] | None = Field(
        None, description="The old values of each new level."
    )
    otherwise: Level | None = Field(None, description="The level of all other values. Default: missing.")

    @model_validator(mode="after")
    def _validate_operation(self) -> Self:
        provided_fields = self.model_dump(exclude_none=True)
        if len(provided_fields.keys() & _OPTIONS_BY_OPERATION.keys()) != 1:
            raise ValueError(f"give exactly one of {', '.join(_OPTIONS_BY_OPERATION)}")
        for option in provided_fields.keys() - {self.operation, *_OPTIONS_BY_OPERATION[self.operation]}:
            hint = "; give it under `events`" if option == "unit" and self.operation in SUMMARIES else "; remove it"
            raise InvalidInputError.for_field(option, f"does not go with `{self.operation}`{hint}")
        if self.age_at is not None and self.age_at != "index" and not parse_iso_date(self.age_at):
            raise InvalidInputError.for_field("age_at", "write `index`, or a day as 2020-01-31")
        if self.formula is not None and not self.inputs:
            raise InvalidInputError.for_field("formula", "names no column; add one")
        if self.cut and not (self.at and all(low < high for low, high in pairwise(self.at))):
            raise InvalidInputError.for_field(
                "at", "list the lowest value of each level but the first, rising, as [25, 30]"
            )
        if self.levels is not None and len(self.levels) != len(self.at or ()) + 1:
            raise InvalidInputError.for_field(
                "levels", f"needs {len(self.at or ()) + 1} names, one more than `at` has numbers"
            )
        if self.recode and not self.into:
            raise InvalidInputError.for_field(
                "into", "list the old values of each new level, as {ever: [current, former]}"
            )
        require_distinct(
            tuple(source_level for source_levels in (self.into or {}).values() for source_level in source_levels)
        )
        return self

    @property
    def operation(self) -> str:
        """The name of the operation field that is set."""
        return next(name for name in _OPTIONS_BY_OPERATION if getattr(self, name) is not None)

    @property
    def operand(self) -> str:
        """The value of the operation field, such as an `events` name, a column or a formula."""
        return str(getattr(self, self.operation))

    @property
    def reads_values(self) -> bool:
        """Whether the operation reads the records' values, and not only their dates."""
        return self.operation in ("first", "last", "mean", "lowest", "highest")

    @property
    def inputs(self) -> list[str]:
        """The columns that the variable is computed from."""
        if self.formula is not None:
            return list_expression_columns(parse_expression(self.formula))
        return [self.operand] if self.operation in ("cut", "recode", "event_of") else []

    @property
    def implied_levels(self) -> tuple[str, ...] | None:
        """All possible levels if the definition makes the variable categorical, and otherwise None."""
        if self.cut and self.at:
            inner_labels = (f"{low:.12g} to under {high:.12g}" for low, high in pairwise(self.at))
            return self.levels or (f"under {self.at[0]:.12g}", *inner_labels, f"{self.at[-1]:.12g} or more")
        if self.into:
            return tuple(dict.fromkeys([*self.into, *filter(None, [self.otherwise])]))
        return ("0", "1") if self.any or self.event_of else None
