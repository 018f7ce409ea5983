"""Display of date columns, which are analysed as days since 1970. Tables show dates, and charts fractional years."""

from collections.abc import Iterable
from datetime import date

from wardstar.exhibits import Cell, Series
from wardstar.spec.variables import EPOCH, Variable, to_number

_DAYS_PER_YEAR = 365.2425


def format_date_cells(variable: Variable, cells: Iterable[Cell]) -> list[Cell]:
    """Format numeric `cells` as dates if `variable` is a date column. Otherwise return them unchanged."""
    min_day, max_day = to_number(date.min), to_number(date.max)
    return [
        variable.format_value(min(max(cell, min_day), max_day))
        if variable.dated and isinstance(cell, int | float)
        else cell
        for cell in cells
    ]


def convert_to_years(variable: Variable, series: Series) -> Series:
    """Convert the values and limits of `series` from days to fractional years if `variable` is a date column."""
    if not variable.dated:
        return series
    days_by_field = {name: getattr(series, name) for name in ("y", "low", "high")}
    years_by_field = {
        name: [None if day is None else EPOCH.year + day / _DAYS_PER_YEAR for day in days]
        for name, days in days_by_field.items()
    }
    return series.model_copy(update=years_by_field)


def append_date_unit(variable: Variable, title: str, unit: str = "days") -> str:
    """Return `title`, followed by `unit` in parentheses if `variable` is a date column."""
    return f"{title} ({unit})" if variable.dated else title
