"""Durations and time windows relative to the index date, written as phrases such as `1 year before`."""

import math
import re
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from wardstar.spec.variables import parse_iso_date, to_number

DAYS_PER_UNIT = {"day": 1, "week": 7, "month": 365.25 / 12, "year": 365.25}

_DURATION = re.compile(r"([0-9]{1,5}(?:\.[0-9]{1,3})?) ?(day|week|month|year)s?")
_WINDOW_HINT = (
    "write `1 year before`, `30 days after`, `any time before`, `any time after`, `any time`, `index`, "
    "or its first and last day, as [1 year before, index] or [2020-01-01, 2020-12-31]"
)


@dataclass(frozen=True)
class WindowBound:
    """One end of a window, in days after the index date if `is_relative`, and otherwise since 1970-01-01."""

    days: float
    is_relative: bool = True


def normalize_phrase(value: Any) -> Any:
    """Return a date in ISO format, other text in lower case with single spaces, and any other `value` unchanged."""
    day = parse_iso_date(value)
    return day.isoformat() if day else " ".join(value.lower().split()) if isinstance(value, str) else value


def parse_duration_days(text: str) -> int | None:
    """Return the duration `text` rounded to days (1 year is 365, 5 years are 1,826), or None if it is invalid."""
    match = _DURATION.fullmatch(text)
    return math.ceil(float(match[1]) * DAYS_PER_UNIT[match[2]] - 0.5) if match else None


def parse_window(within: tuple[str, ...]) -> tuple[WindowBound, WindowBound]:
    """Return the first and last day of the window `within`. Raise ValueError if it is invalid.

    A single phrase with `before` or `after` excludes the index date.
    """
    if within == ("any time",):
        return WindowBound(-math.inf, False), WindowBound(math.inf, False)
    first, last = _parse_bound(within[0]), _parse_bound(within[-1])
    if len(within) == 1:
        if not first.is_relative:
            raise ValueError(_WINDOW_HINT)
        return (first, WindowBound(-1)) if first.days < 0 else (WindowBound(min(first.days, 1)), last)
    if first.is_relative == last.is_relative and first.days > last.days:
        raise ValueError("it ends before it starts; put the earlier day first")
    return first, last


def _parse_bound(text: str) -> WindowBound:
    if day := parse_iso_date(text):
        return WindowBound(to_number(day), False)
    if text in ("index", "index day"):
        return WindowBound(0)
    duration, _, direction = text.removesuffix(" index").removesuffix(" the").rpartition(" ")
    days = math.inf if duration == "any time" else parse_duration_days(duration)
    if days is None or direction not in ("before", "after"):
        raise ValueError(_WINDOW_HINT)
    return WindowBound(days if direction == "after" else -days)


def _validate_duration(text: str) -> str:
    if not parse_duration_days(text):
        raise ValueError("write a length of time with its unit, such as `90 days`, `6 months` or `1 year`")
    return text


def _validate_window(value: Any) -> Any:
    bounds = [normalize_phrase(bound) for bound in (value if isinstance(value, list | tuple) else [value])]
    if len(bounds) not in (1, 2) or not all(isinstance(bound, str) for bound in bounds):
        raise ValueError(_WINDOW_HINT)
    parse_window(tuple(bounds))
    return bounds


Phrase = Annotated[str, Field(max_length=200), BeforeValidator(normalize_phrase)]
Duration = Annotated[Phrase, AfterValidator(_validate_duration)]
Window = Annotated[tuple[Phrase, ...], BeforeValidator(_validate_window, str | list[str])]
