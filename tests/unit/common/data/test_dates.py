from datetime import UTC, date, datetime

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from wardstar.data.cohorts.encoding import encode_table
from wardstar.data.findings import Finding, FindingCode
from wardstar.data.readers.dates import count_ambiguous_dates, parse_days, parse_days_and_seconds
from wardstar.document import validate_document
from wardstar.errors import InvalidInputError
from wardstar.spec.analysis import Analysis

DAY = (date(2020, 3, 25) - date(1970, 1, 1)).days
DATE_RANGE = ["2000-01-01", "2030-12-31"]


def build_column(values):
    return pa.chunked_array([pa.array(values)])


def build_analysis(**fields):
    return validate_document(Analysis, {"method": "count"} | fields)


def test_common_date_formats_are_parsed():
    date_strings = [
        "2020-03-25",
        "2020/3/25",
        "20200325",
        "202003251030",
        "25.03.2020",
        "25.3.2020 14:05",
        "25/03/2020",
        "3/25/2020 2:05 PM",
        "25-Mar-2020",
        "25MAR2020",
        "25MAR2020:14:05:00",
        "25. März 2020",
        "March 25, 2020",
        "25th March 2020",
        "25 mars 2020",
        " 2020-03-25 00:00:00",
        "2020-03-25T23:59:59.123-05:00",
        "2020-03-25T00:10:00Z",
    ]
    assert dict(zip(date_strings, parse_days(build_column(date_strings)), strict=True)) == dict.fromkeys(
        date_strings, DAY
    )
    for typed in (date(2020, 3, 25), datetime(2020, 3, 25, 23), datetime(2020, 3, 25, 23, tzinfo=UTC), 20200325):
        assert parse_days(build_column([typed])) == [DAY]


def test_partial_date_maps_to_its_midpoint():
    assert_array_equal(
        parse_days(build_column(["2020", "2020-03", "03/2020"])),
        parse_days(build_column(["2020-07-01", *["2020-03-15"] * 2])),
    )


def test_an_ambiguous_date_is_missing_until_the_order_is_given():
    cells = build_column(["03/04/2020", "25/03/20", "2020-02-30", "43831", None, "0000-00-00"])
    assert np.isnan(parse_days(cells)).all()
    assert count_ambiguous_dates(cells, None) == 1
    assert (parse_days(cells, "day-first")[0], parse_days(cells, "month-first")[0]) == (DAY + 9, DAY - 21)


def test_times_are_ordered_across_utc_offsets():
    cells = ["2020-03-25", "2020-03-25T10:00:00+02:00", "2020-03-25T09:00:00Z", "3/25/2020 1:00 PM"]
    assert parse_days_and_seconds(build_column(cells), None)[1].tolist() == [0, 8 * 3600, 9 * 3600, 13 * 3600]


@given(st.lists(st.text() | st.text("0123456789-/.: T+", max_size=25), min_size=1))
def test_dates_are_parsed_independently(cells):
    assert_array_equal(
        parse_days_and_seconds(build_column(cells), None)[0], [parse_days(build_column([cell]))[0] for cell in cells]
    )


def test_date_range_round_trips_through_json_and_filters_rows():
    requested = build_analysis(
        variables={"seen": {"range": DATE_RANGE, "fill": "2020-03-25"}}, where={"on": {"above": "2020-01-01"}}
    )
    assert (
        Analysis.model_validate_json(requested.model_dump_json())
        == requested
        == build_analysis(**requested.model_dump())
    )
    table = pa.table({"seen": ["26.03.2020", "", "1990-01-01", "2021"], "on": [*["2020-01-02"] * 3, "1.1.2020"]})
    assert encode_table(table, None, requested, ["seen"]).cohort.columns["seen"].tolist() == [DAY + 1, DAY, 10957]


def test_fill_does_not_affect_quality_counts_or_filter():
    variables = {"n": {"range": [0, 9], "fill": 0}, "smokes": {"levels": ["yes", "no"], "fill": "No"}}
    table = pa.table({"n": ["3", "NA", "4"], "smokes": ["yes", "", "pipe"]})
    encoded = encode_table(table, None, build_analysis(variables=variables), ["n", "smokes"])
    assert [values.tolist() for values in encoded.cohort.columns.values()] == [[3, 0, 4], [0, 1, 2]]
    assert {Finding(FindingCode.MISSING, 1, "n"), Finding(FindingCode.MISSING, 1, "smokes")} <= set(encoded.findings)
    filtered = encode_table(table, None, build_analysis(variables=variables, where={"n": {"below": 4}}), ["n"])
    assert filtered.cohort.columns["n"].tolist() == [3]


@pytest.mark.parametrize(
    ("variable", "where", "message"),
    [
        ({"range": [0, 9], "fill": 10}, {}, "x.fill: lies outside"),
        ({"range": [0, 9], "fill": "none"}, {}, "x.fill: must be a number"),
        ({"levels": ["a"], "fill": "b"}, {}, "x.fill: is not one of the levels"),
        ({"range": DATE_RANGE, "fill": 2020}, {}, "x.fill: must be a day"),
        ({"range": ["01/02/2000", "01/02/2030"]}, {}, "two days, as"),
        ({"range": DATE_RANGE}, {"x": {"at_least": 2020}}, "holds dates"),
        ({"range": [0, 9]}, {"x": {"at_least": "2020-01-01"}}, "holds numbers"),
    ],
)
def test_invalid_variable_declaration_is_rejected(variable, where, message):
    with pytest.raises(InvalidInputError, match=message):
        build_analysis(variables={"x": variable}, where=where)
