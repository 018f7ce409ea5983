"""Readers for workbooks, non-FHIR NDJSON and files with no header."""

import gzip
import io
import json
from datetime import date, datetime

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from support import requirements
from wardstar.data.readers import workbook
from wardstar.data.readers.delimited import read_delimited
from wardstar.data.readers.ndjson import read_ndjson_table
from wardstar.data.readers.values import parse_labels, parse_numbers
from wardstar.errors import SourceError
from wardstar_node.sources.registry import open_source

CSV = """\
id,dose,seen,ill,note
123456789012345,1.234,2026-01-02,true,a;b;c;d;e;f
007,0.00001,2026-01-02 08:30:00,false,"x\t""y""\nz"
7,,,,
"""
HEADER = [" ID ", "Dose", "seen", "ill", "note"]
ROWS = [
    [123456789012345, 1.234, date(2026, 1, 2), True, "a;b;c;d;e;f"],
    ["007", 0.00001, datetime(2026, 1, 2, 8, 30), False, 'x\t"y"\nz'],
    [7.0, None, None, None, None],
]
EXPECTED_TABLE = read_delimited(CSV, "a.csv", "id", None).to_pydict()


def build_workbook(modify_workbook=lambda book: None, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    modify_workbook(book)
    book.save(content := io.BytesIO())
    return content.getvalue()


def build_ndjson(*rows):
    return "".join(json.dumps(row, default=str) + "\n" for row in rows)


@pytest.mark.parametrize("decimal", [None, ".", ","])
@pytest.mark.parametrize(
    "rows",
    [
        [HEADER, *ROWS],
        [["Heart study; ward 3, 2026"], [], HEADER, ROWS[0], [], *ROWS[1:], ["Total", 1.2]],
        [["Title"], *([None, None, *row] for row in (HEADER, *ROWS))],
    ],
)
def test_a_workbook_gives_the_table_of_the_clean_csv(directory_source_factory, rows, decimal):
    assert (
        directory_source_factory({"a.xlsx": build_workbook(data=rows)}, "id", decimal=decimal)
        .open_tables()
        .read_patient_table()
        .to_pydict()
        == EXPECTED_TABLE
    )


def test_sheet_setting_selects_among_several_sheets(directory_source_factory):
    files = {"a.xlsx.gz": gzip.compress(build_workbook(Codes=[["code"], [1]], Data=[HEADER, *ROWS]))}
    assert (
        directory_source_factory(files, sheet="data").open_tables().read_patient_table().to_pydict() == EXPECTED_TABLE
    )
    for sheet in (None, "Daten"):
        with pytest.raises(SourceError, match=r"`sheet` to one of .*Codes, Data"):
            directory_source_factory(files, sheet=sheet).open_tables().read_patient_table()


def test_readme_sheet_is_skipped(directory_source_factory):
    assert (
        directory_source_factory({"a.xlsx": build_workbook(README=[["About"]], Data=[HEADER, *ROWS])})
        .open_tables()
        .read_patient_table()
        .to_pydict()
        == EXPECTED_TABLE
    )


@pytest.mark.parametrize(("decimal", "expected"), [(None, np.nan), (".", 15), (",", 15000)])
def test_ambiguous_point_in_text_cell_needs_decimal_setting(directory_source_factory, caplog, decimal, expected):
    files = {"a.xlsx": build_workbook(data=[["id", "x"], ["1.234", "15.000"], ["2", 15.001]])}
    table = directory_source_factory(files, "id", decimal=decimal).open_tables().read_patient_table()
    assert_array_equal(parse_numbers(table["x"]), [expected, 15.001])
    assert table["id"].to_pylist() == ["1.234", "2"]
    assert ("set the dataset's `decimal`" in caplog.text) == (decimal is None)


def test_invalid_cell_does_not_affect_other_cells(directory_source_factory):
    def apply_date_format(book):
        for row in (4, 5, 8, 9):
            book["data"].cell(row, 2).number_format = "yyyy-mm-dd"

    rows = [["id", "x"], [1, 2.5], [2, "#DIV/0!"], [3, 1e300], [4, -99], [5, "1,234"], [6, "2,5"]]
    rows += [[7, 20260102], [8, -1e9]]
    parsed = parse_numbers(
        directory_source_factory({"a.xlsx": build_workbook(apply_date_format, data=rows)})
        .open_tables()
        .read_patient_table()["x"]
    )
    assert_array_equal(parsed[[0, 1, 4, 5]], [2.5, np.nan, np.nan, 2.5])


def test_calamine_panic_on_invalid_date_is_a_source_error(directory_source_factory):
    def apply_date_format(book):
        book["data"]["A2"].number_format = "yyyy-mm-dd"

    with pytest.raises(SourceError, match="impossible date"):
        directory_source_factory(
            {"a.xlsx": build_workbook(apply_date_format, data=[["seen"], [-1e300]])}
        ).open_tables().read_patient_table()


def test_workbook_size_limits_are_enforced(directory_source_factory, monkeypatch):
    oversized_workbook = build_workbook(lambda book: book["data"].cell(1_000_000, 16_000, "x"), data=[HEADER])
    with pytest.raises(SourceError, match="stray cells"):
        directory_source_factory({"a.xlsx": oversized_workbook}).open_tables().read_patient_table()
    monkeypatch.setattr(workbook, "MAX_UNPACKED_BYTES", 50_000)
    with pytest.raises(SourceError, match="once unpacked"):
        directory_source_factory({"a.xlsx": build_workbook(data=[["a"] * 50] * 50)}).open_tables().read_patient_table()


@pytest.mark.parametrize("decimal", [None, ".", ","])
def test_records_in_parts_give_the_table_of_the_clean_csv(directory_source_factory, decimal):
    first, second = (dict(zip(HEADER, row, strict=True)) for row in ROWS[:2])
    files = {
        "0.ndjson": "",
        "1.ndjson": "\ufeff" + build_ndjson(first, dict(reversed(second.items()))).replace("\n", "\r\n\r\n"),
        "2.jsonl.gz": gzip.compress(b'{"id": 7.0}'),
    }
    assert (
        directory_source_factory(files, "id", decimal=decimal).open_tables().read_patient_table().to_pydict()
        == EXPECTED_TABLE
    )


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["x", "resourceType"]), inner),
    max_leaves=3,
)


@given(json_values)
def test_ndjson_values_are_parsed_independently(value):
    table = read_ndjson_table(build_ndjson({"x": value}, {"x": 1.234}, {"x": "72,5"}), "a", None, None)
    assert_array_equal(parse_numbers(table["x"])[1:], [1.234, 72.5])


def test_a_nested_resource_type_does_not_make_records_fhir(directory_source_factory):
    assert directory_source_factory(
        {"a.ndjson": build_ndjson({"x": {"resourceType": "Patient"}})}
    ).open_tables().read_patient_table().to_pydict() == {"x": [""]}


def test_empty_ndjson_is_an_empty_table_or_fhir_source(directory_source_factory):
    source = directory_source_factory({"a.ndjson": "\n"})
    assert (source.open_tables().read_patient_table().num_columns, source.search_resources("Patient", ())["total"]) == (
        0,
        0,
    )


def test_columns_setting_fixes_the_ndjson_schema(directory_source_factory):
    source = directory_source_factory({"a.ndjson": build_ndjson({"id": 1, "other": 2})}, columns=["ID", "rare"])
    assert source.open_tables().read_patient_table().to_pydict() == {"id": ["1"], "rare": [""]}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"id": 2', "not valid JSON"),
        ("[2]", "not a JSON object"),
        ('{"id": 2, "ID": 3}', "two keys named `id`"),
        ('{"resourceType": "Patient"}', "is FHIR"),
    ],
)
def test_malformed_record_is_an_error(directory_source_factory, line, message):
    with pytest.raises(SourceError, match=f"line 2 .*{message}"):
        directory_source_factory({"a.ndjson": '{"id": 1}\n' + line}).open_tables().read_patient_table()


@pytest.mark.parametrize("content", ["1,a\n2,b", "\n1;a\n2;b\n", "ID\tx\n1\ta\n2\tb\n", '"1","a"\n2,b'])
def test_columns_name_a_file_with_no_header(directory_source_factory, content):
    assert directory_source_factory(
        {"a.csv": content}, columns=["id", "X"]
    ).open_tables().read_patient_table().to_pydict() == {
        "id": ["1", "2"],
        "x": ["a", "b"],
    }


def test_too_few_columns_are_an_error(directory_source_factory):
    with pytest.raises(SourceError, match="line 1 has 3 cells, but `columns` has 2"):
        directory_source_factory({"a.csv": "1,2,3\n"}, columns=["a", "b"]).open_tables().read_patient_table()


@pytest.mark.parametrize(("site", "count"), [("cleveland", 303), ("hungarian", 294), ("switzerland", 123), ("va", 200)])
def test_heart_files_match_pandas(dataset_factory, site, count):
    names = ["age", "sex", "cp", "trestbps", "chol", "fbs", "restecg", "thalach", "exang", "oldpeak"]
    names += ["slope", "ca", "thal", "num"]
    path = requirements.require_shared_path(f"data/tabular/heart-processed.{site}.data.gz")
    table = (
        open_source(dataset_factory(files=path.name, patient="row", columns=names), path.parent)
        .open_tables()
        .read_patient_table()
    )
    assert table.num_rows == count
    for name, expected in pd.read_csv(path, names=names, na_values="?").items():
        assert_array_equal(parse_numbers(table[name]), expected)


@pytest.mark.parametrize(("part", "count"), [("train", 32_561), ("test", 16_281)])
def test_raw_adult_files_match_pandas(dataset_factory, part, count):
    path = requirements.require_shared_path(f"data/tabular/adult-raw-{part}.csv.gz")
    table = open_source(dataset_factory(files=path.name, patient="row"), path.parent).open_tables().read_patient_table()
    assert table.num_rows == count
    for name, expected in pd.read_csv(path, skipinitialspace=True, na_values="?").items():
        if pd.api.types.is_numeric_dtype(expected):
            assert_array_equal(parse_numbers(table[name]), expected)
        else:
            expected = expected.str.lower().str.removesuffix(".")  # The test file writes `>50K.` for `>50K`.
            assert parse_labels(table[name]).to_pylist() == [None if pd.isna(cell) else cell for cell in expected]


def test_columns_in_another_order_than_the_header_are_refused(directory_source_factory):
    source = directory_source_factory({"a.csv": "ID,age,weight\n1,40,90\n"}, columns=["id", "weight", "age"])
    with pytest.raises(SourceError, match="another order"):
        source.open_tables().read_patient_table()


def test_ids_that_a_spreadsheet_has_rounded_are_refused(directory_source_factory):
    long_id = 123456789012345678
    valid_workbook = build_workbook(data=[["id", "count"], [str(long_id), long_id], [999_999_999_999_999, 1]])
    patient_table = directory_source_factory({"a.xlsx": valid_workbook}, "id").open_tables().read_patient_table()
    assert patient_table["id"].to_pylist() == [str(long_id), "9" * 15]
    with pytest.raises(SourceError, match="rounded ids"):
        directory_source_factory(
            {"a.xlsx": build_workbook(data=[["id", "age"], [long_id, 40], [long_id + 1, 50]])}, "id"
        ).open_tables().read_patient_table()
