"""FHIR dates and times of any precision, which JSON stores as strings."""

import calendar
import re
from datetime import datetime, timedelta
from decimal import Decimal
from typing import NamedTuple

_TIME_OF_DAY = r"(\d\d)(?::(\d\d)(?::(\d\d(?:\.\d+)?))?)?"
_DATE = re.compile(rf"(\d{{4}})(?:-(\d\d)(?:-(\d\d)(?:T{_TIME_OF_DAY}(Z|[+-]\d\d:\d\d)?)?)?)?", re.ASCII)
_TIME = re.compile(rf"(?=\d\d:){_TIME_OF_DAY}", re.ASCII)
_PLACEHOLDER_DATE = ("2000", "01", "01")


class TemporalValue(NamedTuple):
    """A date, dateTime or time, with only the fields that were written."""

    fields: tuple[str, ...]  # From the year to the second, up to the value's precision.
    zone: str
    is_time: bool

    @property
    def start(self) -> datetime:
        """The earliest local time that the value denotes, truncated to the minute."""
        year, month, day, hour, minute = map(int, (*self.fields, *("1", "1", "0", "0")[len(self.fields) - 1 :])[:5])
        return datetime(year, month, day, hour, minute)

    def to_utc_fields(self) -> tuple[int | Decimal, ...]:
        """Return the numeric fields shifted to UTC, up to the value's precision."""
        hours, minutes = self.zone.split(":") if ":" in self.zone else ("+0", "0")
        start = self.start - timedelta(hours=int(hours), minutes=int(hours[0] + minutes))
        fields: list[int | Decimal] = [start.year, start.month, start.day, start.hour, start.minute]
        return (*fields[: len(self.fields)], *map(Decimal, self.fields[5:]))


def parse_temporal(text: str) -> TemporalValue | None:
    """Parse a FHIR date, dateTime or time, or return None if `text` is not a valid one."""
    if match := _DATE.fullmatch(text):
        value = TemporalValue(tuple(filter(None, match.groups()[:6])), match[7] or "", is_time=False)
    elif match := _TIME.fullmatch(text):
        value = TemporalValue((*_PLACEHOLDER_DATE, *filter(None, match.groups())), "", is_time=True)
    else:
        return None
    try:
        value.to_utc_fields()
    except ValueError, OverflowError:
        return None
    return value


def compare_temporal(left: TemporalValue, right: TemporalValue) -> int | None:
    """Return the sign of `left - right`, or None if they differ in precision and agree up to the coarser one."""
    if min(len(left.fields), len(right.fields)) <= 3:
        # A date has no UTC offset, so compare it with the other value's local date.
        left, right = left._replace(zone=""), right._replace(zone="")
    for left_field, right_field in zip(left.to_utc_fields(), right.to_utc_fields(), strict=False):
        if left_field != right_field:
            return -1 if left_field < right_field else 1
    return 0 if len(left.fields) == len(right.fields) else None


def compute_boundary(value: TemporalValue, *, high: bool, with_time: bool) -> str:
    """Return the first millisecond that `value` denotes, or with `high` the last.

    For a value with no time of day, return a date unless `with_time` is set.
    """
    fields = value.fields
    year, month = fields[0], fields[1] if len(fields) > 1 else "12" if high else "01"
    last_day = str(calendar.monthrange(int(year), int(month))[1])
    default_fields = (year, month, last_day, "23", "59", "59") if high else (year, month, "01", "00", "00", "00")
    _, _, day, hour, minute, seconds = (*fields, *default_fields[len(fields) :])
    if len(fields) <= 3 and not with_time:
        return f"{year}-{month}-{day}"
    second, _, fraction = seconds.partition(".")
    time_of_day = f"{hour}:{minute}:{second}.{fraction.ljust(3, '9' if high else '0')}"
    return (
        time_of_day
        if value.is_time
        else f"{year}-{month}-{day}T{time_of_day}{value.zone or ('-12:00' if high else '+14:00')}"
    )
