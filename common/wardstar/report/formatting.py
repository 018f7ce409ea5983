"""Rounding of numbers for display. Frames, CSV files and JSON keep full precision."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median_low

from wardstar.exhibits import Cell, Table

MISSING_TEXT = "\N{EN DASH}"

_MIN_FIXED_POINT, _MAX_FIXED_POINT = 1e-5, 1e12
"""Magnitudes outside this range use scientific notation."""
_MAX_DECIMALS = 10
_MIN_GROUPED_VALUE = 10_000
"""Smaller numbers get no thousands separator, because they may be years."""


@dataclass(frozen=True)
class FormattedColumn:
    """A table column whose cells have been formatted as text."""

    header: str
    cells: list[str]
    is_numeric: bool


def format_columns(table: Table) -> list[FormattedColumn]:
    """Format each column of `table`.

    Adjacent low and high columns set the precision of the values between them. P-values have their own format.
    """
    header_tokens = [re.findall(r"[a-z]+", name.lower()) for name in table.columns]
    low_indices = [index for index, name in enumerate(header_tokens[:-1]) if {"low", "lower"} & {*name}]
    interval_indices = [index for index in low_indices if {"high", "upper"} & {*header_tokens[index + 1]}]
    intervals_by_row = [[row[index : index + 2] for index in interval_indices] for row in table.rows]
    formatted_columns = []
    for index, header in enumerate(table.columns):
        cells = [row[index] for row in table.rows]
        if header.lower() == "p" or header_tokens[index][-2:] == ["p", "value"]:
            texts = [_format_p_value(cell) for cell in cells]
        else:
            texts = _format_uniformly(cells, list(map(_compute_scale, cells, intervals_by_row, strict=True)))
        formatted_columns.append(FormattedColumn(header, texts, any(isinstance(cell, int | float) for cell in cells)))
    return formatted_columns


def format_number(value: Cell) -> str:
    """Format one cell, with about three significant digits for a fractional number."""
    return _format_uniformly([value], [_compute_scale(value, [])])[0]


def format_with_interval(estimate: float | None, low: float | None, high: float | None) -> str:
    """Format `estimate` as "estimate (low to high)", or alone if both bounds are None."""
    values = [estimate, low, high]
    scales = [_compute_scale(value, [values[1:]]) for value in values]
    estimate_text, low_text, high_text = _format_uniformly(values, scales)
    return estimate_text if low is None and high is None else f"{estimate_text} ({low_text} to {high_text})"


def _format_p_value(cell: Cell) -> str:
    if not isinstance(cell, int | float):
        return format_number(cell)
    return "<0.001" if cell < 0.001 else f"{cell:.3f}"


def _compute_scale(cell: Cell, intervals: Sequence[Sequence[Cell]]) -> float:
    """Return the magnitude that the digits of `cell` must resolve: its own, or that of an interval containing it."""
    if not isinstance(cell, float):
        return 0
    for low, high in intervals:
        if isinstance(low, int | float) and isinstance(high, int | float) and low <= cell <= high and low < high:
            # A ratio's interval may span several orders of magnitude, so each bound needs its own precision.
            return min(3 * (high - low), cell if low > 0 else math.inf)
    return abs(cell)


def _format_uniformly(cells: Sequence[Cell], scales: Sequence[float]) -> list[str]:
    """Format `cells` with the decimals that give the median scale three significant digits.

    A cell gets more decimals only if it would otherwise show fewer than two significant digits.
    """
    numbers = [cell for cell in cells if isinstance(cell, int | float)]
    are_integers = all(float(value).is_integer() for value in numbers)
    median_scale = median_low([scale for scale in scales if scale >= _MIN_FIXED_POINT] or [1])
    default_decimals = 0 if are_integers else _count_decimals(median_scale, 3)
    separator = "," if any(abs(value) >= _MIN_GROUPED_VALUE for value in numbers) else ""

    def format_cell(cell: Cell, scale: float) -> str:
        if cell is None or isinstance(cell, str):
            return MISSING_TEXT if cell is None else cell
        if isinstance(cell, int):
            return f"{cell:{separator}}"
        if abs(cell) >= _MAX_FIXED_POINT or (scale and max(abs(cell), scale) < _MIN_FIXED_POINT):
            return f"{cell:.2e}"
        decimals = default_decimals if are_integers or not scale else max(default_decimals, _count_decimals(scale, 2))
        return f"{cell:z{separator}.{decimals}f}"

    return [format_cell(cell, scale) for cell, scale in zip(cells, scales, strict=True)]


def _count_decimals(scale: float, significant_digits: int) -> int:
    return min(max(0, significant_digits - 1 - math.floor(math.log10(min(scale, _MAX_FIXED_POINT)))), _MAX_DECIMALS)
