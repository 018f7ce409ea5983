"""Parsing of cells as dates. Each cell is parsed independently, and an unparsable or ambiguous one is missing."""

import math
import re
from collections.abc import Callable
from datetime import date
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from wardstar.data.readers.values import to_strings
from wardstar.spec.variables import EPOCH

DateOrder = Literal["day-first", "month-first"]

_MONTHS = (
    "jan jän ene gen|feb fév fev|mar mär mrz maa mrt|apr avr abr|may mai mei mag|jun juin giu|"
    "jul juil lug|aug aoû aou ago|sep set|oct okt out ott|nov|dec dez déc dic"
)
_TIME_SUFFIX = r"(?:T|,? +|:)(?P<clock>[0-9]{1,2}:[0-9]{2}(?::[0-9]{2})?)(?:[.,][0-9]+)? *(?P<rest>[^/]{0,12})"
_DATE_AND_TIME = rf"^(?P<day>.{{4,30}}?)(?:{_TIME_SUFFIX})?$"
_YEAR_FIRST = re.compile(r"([0-9]{4})(?:[-/.]([0-9]{1,2})(?:[-/.]([0-9]{1,2}))?)?")
_COMPACT = re.compile(r"([0-9]{4})([0-9]{2})([0-9]{2})(?:[0-9]{4}|[0-9]{6})?")
_YEAR_LAST = re.compile(r"(?:([0-9]{1,2})([-/.]) ?)?([0-9]{1,2})[-/.] ?([0-9]{4})")
_DAY_THEN_MONTH_NAME = re.compile(r"(?:([0-9]{1,2})[a-z]{0,2}?[-/. ]+|([0-9]{1,2}))?([^\W\d]{3,10})[-/. ]*([0-9]{4})")
_MONTH_NAME_THEN_DAY = re.compile(r"([^\W\d]{3,10})\.? ([0-9]{1,2})(?:st|nd|rd|th)?,? ([0-9]{4})")
_TIME = re.compile(r"([0-9]+):([0-9]+)(?::([0-9]+))? ([ap]m)? ?(?:([+-])([0-9]{2}):?([0-9]{2})?)?.*", re.DOTALL)


def parse_days(column: pa.ChunkedArray, order: DateOrder | None = None) -> NDArray[np.float64]:
    """Return each cell's calendar date as days since 1970-01-01, or NaN. The time and UTC offset are ignored."""
    if column.type == pa.date32():
        return np.array(column.cast(pa.int32()).cast(pa.float64()).to_numpy(), np.float64)
    return _parse_distinct(_split_date_and_time(column)[0], lambda text: _parse_epoch_day(text, order))


def compute_age_years(birth_days: NDArray[np.float64], end_days: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the age in completed years from `birth_days` to `end_days`, both in days since 1970-01-01.

    A birth later in the same year, which a partial date can produce, gives 0. A birth in a later year gives NaN.
    """
    (year, day), (end_year, end_day) = _split_year_and_day(birth_days), _split_year_and_day(end_days)
    year_difference = end_year - year
    return np.where(year_difference >= 0, np.maximum(year_difference - (end_day < day), 0), np.nan)


def get_years(days: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the calendar year of each of `days`, which count from 1970-01-01."""
    return _split_year_and_day(days)[0]


def _split_year_and_day(days: NDArray[np.float64]) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """Return the year, and a sort key for the day within the year that is comparable across years."""
    day = np.nan_to_num(days).astype(np.int64).astype("datetime64[D]")
    month = day.astype("datetime64[M]")
    year, month_index = np.divmod(month.astype(np.int64), 12)
    return np.where(np.isnan(days), np.nan, year + EPOCH.year), 31 * month_index + (day - month).astype(np.int64)


def parse_days_and_seconds(
    column: pa.ChunkedArray, order: DateOrder | None
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return each cell's date as in `parse_days`, and its seconds since 00:00 UTC on that date.

    The seconds order the records of one day, and are 0 for a cell with no time.
    """
    day, time_of_day = _split_date_and_time(column)
    days = _parse_distinct(day, lambda text: _parse_epoch_day(text, order))
    return days, _parse_distinct(time_of_day, _parse_utc_seconds)


def count_ambiguous_dates(column: pa.ChunkedArray, order: DateOrder | None) -> int:
    """Count the cells that are missing only because `order` is None and they could be day-first or month-first."""
    if order or pa.types.is_temporal(column.type):
        return 0
    day, _ = _split_date_and_time(column)
    is_ambiguous = _parse_distinct(day, lambda text: bool(not parse_date(text) and parse_date(text, "day-first")))
    return int(is_ambiguous.sum())


def parse_date(text: str, order: DateOrder | None = None) -> date | None:
    """Parse `text` as a date, or return None if it is invalid or ambiguous.

    A bare year means 1 July, and a bare month its 15th. Dotted dates default to day-first: `01.02.2020` is 1 February.
    """
    text = text.strip().casefold()
    year = month = day = None
    if match := _YEAR_FIRST.fullmatch(text) or _COMPACT.fullmatch(text):
        year, month, day = match.groups()
    elif match := _YEAR_LAST.fullmatch(text):
        day, separator, month, year = match.groups()
        if day and (order == "month-first" or (not order and separator != "." and int(month) > 12)):
            day, month = month, day
        elif day and not order and separator != "." and int(month) != int(day) <= 12:
            return None
    elif match := _DAY_THEN_MONTH_NAME.fullmatch(text):
        day, month, year = match[1] or match[2], _parse_month_name(match[3]), match[4]
    elif match := _MONTH_NAME_THEN_DAY.fullmatch(text):
        month, day, year = _parse_month_name(match[1]), match[2], match[3]
    try:
        return date(int(year or 0), int(month or 7), int(day or (15 if month else 1)))
    except ValueError:
        return None


def _parse_month_name(name: str) -> str:
    for month_number, prefixes in enumerate(_MONTHS.split("|"), 1):
        if name.startswith(tuple(prefixes.split())):
            return str(month_number)
    return "0"


def _parse_epoch_day(text: str, order: DateOrder | None) -> float:
    return (day - EPOCH).days if (day := parse_date(text, order)) else math.nan


def _parse_utc_seconds(text: str) -> float:
    if not (match := _TIME.fullmatch(text.lower())):
        return 0
    hours, minutes, seconds, meridiem, sign, *offset = match.groups()
    hour = int(hours) % 12 + 12 * (meridiem == "pm") if meridiem else int(hours)
    offset_minutes = (int(offset[0] or 0) * 60 + int(offset[1] or 0)) * (-1 if sign == "-" else 1)
    return (hour * 60 + int(minutes) - offset_minutes) * 60 + int(seconds or 0)


def _split_date_and_time(column: pa.ChunkedArray) -> tuple[pa.ChunkedArray, pa.ChunkedArray]:
    """Split cells into date and time strings, which have far fewer distinct values to parse than timestamps."""
    matches = pc.extract_regex(to_strings(column), _DATE_AND_TIME)
    day, time_of_day, suffix = (pc.struct_field(matches, name).fill_null("") for name in ("day", "clock", "rest"))
    return day, pc.binary_join_element_wise(time_of_day, suffix, pa.scalar(" ", time_of_day.type))


def _parse_distinct(cells: pa.ChunkedArray, parse: Callable[[str], Any]) -> NDArray[np.float64]:
    distinct = cells.unique()
    parsed = np.array([parse(text) for text in distinct.to_pylist()], np.float64)
    return parsed[np.asarray(pc.index_in(cells, distinct).to_numpy(), np.intp)]
