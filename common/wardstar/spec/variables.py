"""Column declarations of an analysis: names, public ranges or levels, and filter conditions."""

import math
import re
import unicodedata
from datetime import date, timedelta
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from wardstar.document import Section, override_error_message
from wardstar.errors import InvalidInputError

MAX_COLUMN_NAME_LENGTH = 200
EPOCH = date(1970, 1, 1)


def _normalize_text(text: str) -> str:
    return unicodedata.normalize("NFC", text).strip().casefold()


def _validate_column_name(raw_name: str) -> str:
    name = _normalize_text(raw_name)
    if not (0 < len(name) <= MAX_COLUMN_NAME_LENGTH and name.isprintable()):
        raise ValueError(f"a column's name is one line of up to {MAX_COLUMN_NAME_LENGTH} characters")
    return name


def coerce_to_list(value: Any) -> Any:
    """Wrap a single value in a list. Raise ValueError for a string with a comma, which may be an unbracketed list."""
    if isinstance(value, str) and "," in value:
        raise ValueError('write a list in brackets, as [a, b], or one value with a comma as ["a, b"]')
    return value if isinstance(value, list | tuple) else [value]


def require_distinct(names: tuple[str, ...]) -> tuple[str, ...]:
    """Return `names`. Raise ValueError if two are equal after Unicode normalization, trimming and case folding."""
    if len(set(map(_normalize_text, names))) < len(names):
        raise ValueError("an entry is given twice; keep one")
    return names


def _is_number(text: str) -> bool:
    try:
        return math.isfinite(float(text.replace(",", ".")))
    except ValueError:
        return False


def parse_iso_date(value: Any) -> date | None:
    """Return `value` as a date if it is a date or a YYYY-MM-DD string, else None. Other formats are ambiguous."""
    if isinstance(value, str) and re.fullmatch(r"\d{4}-\d\d-\d\d", value.strip()):
        try:
            return date.fromisoformat(value.strip())
        except ValueError:
            return None
    return date(value.year, value.month, value.day) if isinstance(value, date) else None


def to_number(value: float | date) -> float:
    """Return a date as days since 1970-01-01, and a number unchanged."""
    return float((value - EPOCH).days) if isinstance(value, date) else value


def _parse_date_or_number(value: Any) -> float | date:
    try:
        return parse_iso_date(value) or float(value)
    except TypeError, ValueError, OverflowError:
        raise ValueError("is neither a number nor a day") from None


Column = Annotated[str, Field(max_length=MAX_COLUMN_NAME_LENGTH), AfterValidator(_validate_column_name)]
Level = Annotated[str, Field(max_length=200)]
Levels = Annotated[
    tuple[Level, ...], Field(max_length=10_000), BeforeValidator(coerce_to_list), AfterValidator(require_distinct)
]
Bound = Annotated[float, Field(ge=-1e100, le=1e100)]
Range = Annotated[
    tuple[Bound, Bound],
    override_error_message("must be two numbers, as [low, high], or two days, as [2000-01-01, 2030-12-31]"),
]
Threshold = Annotated[
    float | date,
    BeforeValidator(_parse_date_or_number),
    override_error_message("must be a number, such as 40 or 2.5, or a day, as 2030-12-31"),
]


class Variable(Section):
    """The public range or levels of a column. They are never derived from the data."""

    range: Range | None = Field(None, description="The lowest and highest number, or the first and last day.")
    dated: bool = Field(False, description="Whether the numbers are days since 1970. A range of days sets it.")
    outside: Literal["clip", "missing"] = Field("clip", description="What becomes of a value out of range.")
    levels: Levels | None = Field(None, description="The values of a category; the first is the reference.")
    missing: Levels = Field((), description="Values that stand for missing.")
    fill: float | str | None = Field(None, description="Replaces a missing value, after `where`.")

    @model_validator(mode="before")
    @classmethod
    def _convert_dates_to_numbers(cls, raw_input: Any) -> Any:
        if not isinstance(raw_input, dict):
            return raw_input
        bounds, fill = raw_input.get("range"), raw_input.get("fill")
        days = [parse_iso_date(bound) for bound in bounds] if isinstance(bounds, list | tuple) else []
        if days and all(days):
            if fill is not None and not parse_iso_date(fill):
                raise InvalidInputError.for_field("fill", "must be a day within the range, as 2030-12-31")
            raw_input = raw_input | {"range": [to_number(day) for day in days if day], "dated": True}
        if fill is None:
            return raw_input
        if bounds is None:
            return raw_input | {"fill": fill if isinstance(fill, bool) else str(fill)}
        try:
            return raw_input | {
                "fill": to_number(_parse_date_or_number(fill)) if raw_input.get("dated") else float(fill)
            }
        except TypeError, ValueError, OverflowError:
            raise InvalidInputError.for_field("fill", "must be a number within the range") from None

    @model_validator(mode="after")
    def _validate_range_or_levels(self) -> Self:
        if (self.range is None) == (not self.levels):
            raise ValueError("give either `range: [low, high]` or `levels: [a, b]`")
        if self.range and not self.range[1] - self.range[0] > 1e-100:
            raise ValueError("the range is empty or reversed; write it as [low, high]")
        if self.dated and not (
            self.range and to_number(date.min) <= self.range[0] < self.range[1] <= to_number(date.max)
        ):
            raise InvalidInputError.for_field(
                "dated", "follows from a range of days; write `range: [2000-01-01, 2030-12-31]`"
            )
        if self.range and self.fill is not None and not self.range[0] <= float(self.fill) <= self.range[1]:
            raise InvalidInputError.for_field("fill", "lies outside the range; choose a value within it")
        if self.levels and self.fill is not None and self.fill_code is None:
            raise InvalidInputError.for_field("fill", "is not one of the levels; add it to them")
        return self

    @property
    def fill_code(self) -> int | None:
        """The index of `fill` in `levels`, or None if it is unset or not a level."""
        levels = [_normalize_text(level) for level in self.levels or ()]
        return (
            levels.index(fill)
            if self.fill is not None and (fill := _normalize_text(str(self.fill))) in levels
            else None
        )

    def format_value(self, value: float) -> str:
        """Format a value within the range as an ISO date if the variable is dated, else as a number."""
        return (EPOCH + timedelta(round(value))).isoformat() if self.dated else f"{value:g}"

    def to_document(self) -> dict[str, Any]:
        """Return the non-default fields as they appear in an analysis file, with dates in ISO format."""
        document = self.model_dump(exclude_defaults=True, exclude={"dated"})
        if self.dated and self.range:
            document["range"] = tuple(map(self.format_value, self.range))
            document |= {} if self.fill is None else {"fill": self.format_value(float(self.fill))}
        return document


class Condition(Section):
    """A row passes if its value meets every part given. A missing value never passes."""

    at_least: Threshold | None = Field(None, description="This or more.")
    at_most: Threshold | None = Field(None, description="This or less.")
    above: Threshold | None = Field(None, description="More than this.")
    below: Threshold | None = Field(None, description="Less than this.")
    equals: Level | None = Field(None, description="This level. A bare value is short for it.")
    one_of: Levels | None = Field(None, description="Any of these. A bare list is short for it.")
    none_of: Levels | None = Field(None, description="None of these.")

    @model_validator(mode="after")
    def _validate_satisfiable(self) -> Self:
        if not self.get_operands():
            raise ValueError("give a condition, such as {at_least: 40} or {one_of: [a, b]}")
        if len({isinstance(bound, date) for bound in self._bounds}) > 1:
            raise ValueError("one bound is a day and another a number; write days as 2030-12-31")
        lower = [
            (to_number(bound), is_open) for bound, is_open in ((self.at_least, 0), (self.above, 1)) if bound is not None
        ]
        upper = [
            (to_number(bound), -is_open) for bound, is_open in ((self.at_most, 0), (self.below, 1)) if bound is not None
        ]
        if self.one_of == () or (lower and upper and max(lower) > min(upper)):
            raise ValueError("no value could meet this; check that no list is empty and no bounds are swapped")
        return self

    @property
    def _bounds(self) -> list[float | date]:
        return [bound for bound in (self.at_least, self.at_most, self.above, self.below) if bound is not None]

    @property
    def has_bounds(self) -> bool:
        """Whether any of `at_least`, `at_most`, `above` and `below` is set."""
        return bool(self._bounds)

    @property
    def dated(self) -> bool:
        """Whether the bounds are dates."""
        return any(isinstance(bound, date) for bound in self._bounds)

    @property
    def values(self) -> list[str]:
        """Every value named by `equals`, `one_of` and `none_of`."""
        return [value for value in (self.equals, *(self.one_of or ()), *(self.none_of or ())) if value is not None]

    def get_operands(self) -> dict[str, Any]:
        """Return the operand of each operator that is set, by operator name."""
        return self.model_dump(exclude_none=True)

    def describe_type_mismatch(self, variable: Variable) -> str | None:
        """Return an error message if this condition cannot apply to the type of `variable`, else None."""
        if variable.dated:
            is_compatible = self.dated == self.has_bounds and all(map(parse_iso_date, self.values))
            return None if is_compatible else "holds dates; write a condition such as {at_least: 2020-01-01}"
        if variable.range and (self.dated or not all(map(_is_number, self.values))):
            return "holds numbers; write a condition such as {at_least: 40, at_most: 60}"
        if variable.levels and self.has_bounds and not self.dated and not any(map(_is_number, variable.levels)):
            return "has levels that are not numbers; write {one_of: [a, b]}"
        return None


def _expand_condition_shorthand(value: Any) -> Any:
    """Expand `sex: female` to `sex: {equals: female}`, and a list to `one_of`."""
    if isinstance(value, dict | Condition):
        return value
    if isinstance(value, date):
        return {"equals": value.isoformat()}
    if isinstance(value, str) and re.search(r"^\s*([<>=!≤≥≠]|$)|,", value):
        raise ValueError(
            f"`{value[:40]}` may be a comparison or a list; "
            "write {above: 40} or {none_of: [a]} to compare, [a, b] for a list, or {equals: …} for text"
        )
    return {"one_of" if isinstance(value, list | tuple) else "equals": value}


def _coerce_declaration(value: Any) -> Any:
    return value if isinstance(value, dict | Variable) else {}


def require_column_mapping(hint: str) -> BeforeValidator:
    """Return a validator that requires a mapping with distinct column names, and reports `hint` for a non-mapping."""

    def validate_mapping(entries: Any) -> Any:
        if not isinstance(entries, dict):
            raise ValueError(hint)
        require_distinct(tuple(map(str, entries)))
        return entries

    return BeforeValidator(validate_mapping)


Where = Annotated[
    dict[
        Column,
        Annotated[Condition, BeforeValidator(_expand_condition_shorthand, Condition | str | float | list[str | float])],
    ],
    require_column_mapping(
        "is a condition for each column, never SQL; write `where: {age: {at_least: 40}, sex: female}`"
    ),
]
Variables = Annotated[
    dict[Column, Annotated[Variable, BeforeValidator(_coerce_declaration)]],
    require_column_mapping(
        "declares each column; write `variables: {age: {range: [18, 100]}, sex: {levels: [female, male]}}`"
    ),
]
