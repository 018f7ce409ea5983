import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from wardstar.exhibits import Table
from wardstar.report import formatting


def format_rows(columns, *rows):
    formatted_columns = formatting.format_columns(Table(name="t", title="", columns=columns, rows=list(rows)))
    return [list(row) for row in zip(*(column.cells for column in formatted_columns), strict=True)]


@pytest.mark.parametrize(
    ("cells", "expected_texts"),
    [
        ([53.51234, 7.25, None], ["53.51", "7.25", "\N{EN DASH}"]),
        ([2019, 2020], ["2019", "2020"]),
        ([9500.0, 12000.0], ["9,500", "12,000"]),
        ([1.5, 2.5, 0.00042], ["1.50", "2.50", "0.00042"]),
        ([3e-9, 4e15, float("nan")], ["3.00e-09", "4.00e+15", "\N{EN DASH}"]),
        ([20, "<5"], ["20", "<5"]),
    ],
)
def test_column_precision_follows_its_median_value(cells, expected_texts):
    assert format_rows(["x"], *([cell] for cell in cells)) == [[text] for text in expected_texts]


def test_narrow_interval_bounds_stay_distinct():
    assert format_rows(["mean", "low", "high"], [2019.4321, 2019.3102, 2019.554]) == [
        ["2019.432", "2019.310", "2019.554"]
    ]


def test_wide_ratio_interval_keeps_lower_bound_precision():
    assert formatting.format_with_interval(9.31, 0.0213, 4071.2) == "9.31 (0.021 to 4071.20)"


def test_a_p_value_is_never_zero():
    assert format_rows(["p_value"], [0.0], [0.04123], [1.0]) == [["<0.001"], ["0.041"], ["1.000"]]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.floats(allow_nan=False, allow_infinity=False, width=32), min_size=1, max_size=6))
def test_every_number_keeps_two_significant_digits(cells):
    for cell, (text,) in zip(cells, format_rows(["x"], *([cell] for cell in cells)), strict=True):
        assert abs(float(text.replace(",", "")) - cell) <= abs(cell) * 0.05
