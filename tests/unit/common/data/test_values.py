from datetime import date
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from wardstar.data.readers.values import normalize_label, parse_labels, parse_numbers

cells = st.none() | st.text() | st.text("0123456789.,-+eE '", max_size=9)


def build_column(values, arrow_type=None):
    return pa.chunked_array([pa.array(values, arrow_type)])


def test_common_number_formats_are_parsed():
    raw_values = {
        " 72.5 ": 72.5,
        "72,5": 72.5,
        "+1e3": 1000,
        ".5": 0.5,
        "\u22123": -3,
        "\uff17\uff12": 72,
        "TRUE": 1,
        "false": 0,
        "1.234": 1.234,
        "0,123": 0.123,
        "1234,567": 1234.567,
        "1.234,5": 1234.5,
        "1,234.5": 1234.5,
        "1,234,567": 1234567,
        "1.234.567": 1234567,
        "1\u00a0234": 1234,
        "1'234.5": 1234.5,
    }
    assert parse_numbers(build_column(list(raw_values))).tolist() == list(raw_values.values())


def test_unparsable_infinite_and_ambiguous_numbers_are_missing():
    raw_values = [None, "", "NA", "?", ".", "inf", "1e999", "<5", "0x10", "1_0", "1,234", "1.2.3", "9" * 400]
    assert np.isnan(parse_numbers(build_column(raw_values))).all()


@pytest.mark.parametrize(
    ("typed", "number", "level"),
    [
        (pa.array([True]), 1, "true"),
        (pa.array([2**63], pa.uint64()), 2.0**63, "9223372036854775808"),
        (pa.array([0.1], pa.float32()), 0.1, "0.1"),
        (pa.array([1e-7]), 1e-7, "0.0000001"),
        (pa.array([-0.0]), 0, "0"),
        (pa.array([np.inf]), np.nan, None),
        (pa.array([Decimal("1.50")]), 1.5, "1.5"),
        (pa.array(["2.0"]).dictionary_encode(), 2, "2"),
        (pa.array(["3"], pa.large_string()), 3, "3"),
        (pa.array([date(2020, 1, 2)]), np.nan, "2020-01-02"),
        (pa.array([b"\xff"]), np.nan, "\\xff"),
        (pa.array([[1]]), np.nan, None),
        (pa.array([{"a": 1}]), np.nan, None),
        (pa.nulls(1), np.nan, None),
    ],
)
def test_every_type_of_column_is_read(typed, number, level):
    assert_array_equal(parse_numbers(pa.chunked_array([typed, typed[:0]])), [number])
    assert parse_labels(pa.chunked_array([typed, typed[:0]])).to_pylist() == [level]
    empty = pa.chunked_array([], typed.type)
    assert len(parse_numbers(empty)) == len(parse_labels(empty)) == 0


def test_labels_are_normalized():
    raw_values = [" Female ", "1.0", "1,50", "10", "10.0", "007", "None", "N/A", "", "Cafe\u0301"]
    assert list(map(normalize_label, raw_values)) == [
        "female",
        "1",
        "1.5",
        "10",
        "10",
        "007",
        "none",
        None,
        None,
        "café",
    ]


@given(st.lists(cells, max_size=8))
def test_values_are_parsed_independently(values):
    full_column = build_column(values, pa.string())
    assert_array_equal(
        parse_numbers(full_column), [parse_numbers(build_column([value], pa.string()))[0] for value in values]
    )
    assert parse_labels(full_column).to_pylist() == [
        None if value is None else normalize_label(value) for value in values
    ]


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=8))
def test_float_repr_round_trips(values):
    assert parse_numbers(build_column([repr(value) for value in values])).tolist() == values


def test_label_ignores_trailing_period_and_full_width():
    raw_values = pa.chunked_array([[">50K.", "\uff2d\uff41\uff4c\uff45", "1.", "..."]])
    assert parse_labels(raw_values).to_pylist() == [">50k", "male", "1.", "..."]
