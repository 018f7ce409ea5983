import csv
import gzip
import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from support import requirements
from wardstar.data.readers import formats
from wardstar.data.readers.delimited import read_delimited
from wardstar.data.readers.values import parse_numbers
from wardstar.data.sources.directory import DirectorySource
from wardstar.errors import RefusalCode, SiteRefusedError, SourceError

CLEAN_CSV = "id,age,note\n007,61,a\n7,,b c\n"
EXPECTED_TABLE = {"id": ["007", "7"], "age": ["61", ""], "note": ["a", "b c"]}


def build_parquet(**columns):
    content = io.BytesIO()
    pq.write_table(pa.table(columns), content)
    return content.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        CLEAN_CSV.rstrip(),
        "\ufeff" + CLEAN_CSV,
        *(CLEAN_CSV.replace(",", separator) for separator in (";", "\t", "|", " , ")),
        *(CLEAN_CSV.replace("\n", end) for end in ("\r\n", "\r", "\r\r\n", ",,\n", "\n \n,,\n,,,,,\n")),
        "\n,,\n" + CLEAN_CSV,
        "Heart study\n\nWard 3,,\n" + CLEAN_CSV,
        '"Heart study, ward 3"\n' + CLEAN_CSV,
        "sep=;\n" + CLEAN_CSV.replace(",", ";"),
        '" ID ","Age","NOTE"\n"007","61","a"\n"7","","b c"\n',
        ",id,age,note\n0,007,61,a\n1,7,,b c\n",
        "id,age,note\n007,61,a\nID,age,note\n7,,b c\n",
    ],
)
def test_csv_variants_give_the_same_table(directory_source_factory, content):
    assert directory_source_factory({"a.csv": content}).open_tables().read_patient_table().to_pydict() == EXPECTED_TABLE


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CLEAN_CSV + "\n8,72,5,c\n", "line 5 has 4 cells"),
        ("a.csv", CLEAN_CSV + "8,72", "line 4 has 2 cells"),
        ("a.csv", "id,age\n1,2,3\n4,5,6\n", "line 2 has 3 cells"),
        ("a.csv", "id,age\nx,y,z\nu,v,w\n", "line 2 has 3 cells"),
        ("a.csv", "Exported:,2026-01-01\n" + CLEAN_CSV, "delete titles"),
        ("a.csv", "weight\n72,5\n80,1\n", "line 2 has 2 cells"),
        ("a.csv", "id,age,\n1,72,5\n", "column 3 has values but no name"),
        ("a.csv", CLEAN_CSV + '8,1,"c\n9,2,d\n', "line 4 is never closed"),
        ("a.csv", CLEAN_CSV + '8,1,"c\n9,2,"d\n', "line 4 is never closed"),
        ("a.csv", 'id,"age\n1,2\n', "line 1 is never closed"),
        ("a.csv", "id,Age,age\n1,2,3\n", "two columns named `age`"),
        ("a.csv", "63,1,?\n44,0,2\n", "begins with values"),
        ("a.csv", "name\nMüller\n".encode("cp1252"), "set the dataset's `encoding`"),
        ("a.csv", CLEAN_CSV.encode("utf-16-le"), "set the dataset's `encoding`"),
        ("a.csv.gz", gzip.compress(CLEAN_CSV.encode(), mtime=0)[:-9], "damaged"),
        ("a.parquet", CLEAN_CSV, "not Parquet"),
        ("a.xlsx", b"PK", "save it as CSV"),
        ("a.zip", b"PK", "convert it"),
    ],
)
def test_malformed_file_error_names_file_and_cause(directory_source_factory, name, content, message):
    with pytest.raises(SourceError, match=f"^{name}.*{message}"):
        directory_source_factory({name: content}).open_tables().read_patient_table()


@given(
    st.lists(st.tuples(*[st.text('ab1 ,;\t"\né', max_size=6)] * 2), max_size=6),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_csv_writer_output_round_trips(rows, separator, quoting):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, quoting=quoting, lineterminator="\n")
    writer.writerows([("id", "x", "y"), *((f"p{n}", *row) for n, row in enumerate(rows))])
    table = read_delimited(text.getvalue(), "a.csv", None, ".")
    expected = [{"id": f"p{n}", "x": x.strip(), "y": y.strip()} for n, (x, y) in enumerate(rows)]
    assert table.to_pylist() == expected


@pytest.mark.parametrize(
    ("separator", "decimal", "comma", "point"),
    [
        (",", None, np.nan, 1.234),
        (";", None, 1.234, np.nan),
        (";", ".", 1234, 1.234),
        (",", ",", 1.234, 1234),
    ],
)
def test_ambiguous_decimal_mark_follows_setting_or_separator(
    directory_source_factory, caplog, separator, decimal, comma, point
):
    raw_values = ["72,5", "72.5", "1,234", "1.234"]
    text = f"id{separator}x\n" + "".join(f'"{value}"{separator}"{value}"\n' for value in raw_values)
    table = directory_source_factory({"a.csv": text}, "ID", decimal=decimal).open_tables().read_patient_table()
    assert_array_equal(parse_numbers(table["x"]), [72.5, 72.5, comma, point])
    assert table["id"].to_pylist() == raw_values
    assert ("set the dataset's `decimal`" in caplog.text) == (decimal is None)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_configured_encoding_is_used(directory_source_factory, encoding):
    source = directory_source_factory({"a.txt": "Größe\nmäßig\n".encode(encoding)}, encoding=encoding)
    assert source.open_tables().read_patient_table().to_pydict() == {"grösse": ["mäßig"]}


def test_parts_are_matched_by_column_name_and_non_data_files_skipped(directory_source_factory):
    parts = {
        "a.csv": "id,age\n007,61\n",
        "b/c.tsv.gz": gzip.compress(b" AGE \tId\n62\t8\n"),
        "d.parquet": build_parquet(Age=[63.0], id=[9]),
        "empty.csv": "",
    }
    non_data_files = dict.fromkeys(["README.txt", "_SUCCESS", "~$a.xlsx", ".git/x.csv", "codebook.pdf"], "x\ny\n")
    assert directory_source_factory(parts | non_data_files).open_tables().read_patient_table().to_pydict() == {
        "id": ["007", "8", "9"],
        "age": ["61", "62", "63"],
    }


def test_totals_row_is_dropped(directory_source_factory):
    assert (
        directory_source_factory({"a.csv": CLEAN_CSV + "Total,61,\n"}, "id")
        .open_tables()
        .read_patient_table()
        .to_pydict()
        == EXPECTED_TABLE
    )


def test_parquet_keeps_its_types(directory_source_factory):
    table = (
        directory_source_factory(
            {"a.parquet": build_parquet(ID=[1], ill=[True]), "b.parquet": build_parquet(ill=[False], id=[2])}
        )
        .open_tables()
        .read_patient_table()
    )
    assert table.equals(pa.table({"id": [1, 2], "ill": [True, False]}))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"README.md": "x"}, "holds no CSV"),
        ({"a.csv": CLEAN_CSV, "b.csv": "id,age\n1,2\n"}, r"same columns \(note\)"),
        ({"a.csv": CLEAN_CSV, "a.csv.gz": gzip.compress(CLEAN_CSV.encode())}, "same data twice"),
        ({"a.csv": CLEAN_CSV, "Patient.ndjson": ""}, "mixes FHIR"),
    ],
)
def test_directory_that_is_not_one_table_is_rejected(directory_source_factory, files, message):
    with pytest.raises(SourceError, match=message):
        directory_source_factory(files).open_tables().read_patient_table()


@pytest.mark.parametrize(("text", "names"), [("", []), ("\ufeff\n", []), ("id,age", ["id", "age"])])
def test_no_rows_is_an_empty_table(directory_source_factory, text, names):
    table = directory_source_factory({"a.csv": text}).open_tables().read_patient_table()
    assert (table.num_rows, table.column_names) == (0, names)


def test_a_missing_path_is_an_error(tmp_path):
    with pytest.raises(SourceError, match=r"nowhere.*check the path"):
        DirectorySource(tmp_path / "nowhere").open_tables().read_patient_table()


def test_the_size_limit_applies_after_unpacking(directory_source_factory, monkeypatch):
    monkeypatch.setattr(formats, "MAX_FILE_BYTES", 1000)
    with pytest.raises(SourceError, match="split it"):
        directory_source_factory({"a.csv.gz": gzip.compress(b"a\n" * 1000)}).open_tables().read_patient_table()


def test_objects_are_read_by_exact_key(directory_source_factory, tmp_path):
    source = directory_source_factory({"a.csv": "1", "b/README": "2", ".env": "3"})
    assert source.read_objects([]) == {"a.csv": b"1", "b/README": b"2"}
    assert source.read_objects(["a.csv", "another-site.csv"]) == {"a.csv": b"1"}
    assert DirectorySource(tmp_path / "a.csv").read_objects([]) == {"a.csv": b"1"}


def test_object_key_cannot_escape_the_directory(directory_source_factory, tmp_path):
    directory_source_factory({"site/a.csv": "1", "site/.env": "2", "other.csv": "3"})
    source = DirectorySource(tmp_path / "site")
    for key in ("../other.csv", str(tmp_path / "other.csv"), ".env"):
        with pytest.raises(SourceError, match="holds none of"):
            source.read_objects([key])
    (tmp_path / "site/link.csv").symlink_to(tmp_path / "other.csv")
    with pytest.raises(SourceError, match="is a link"):
        source.read_objects(["link.csv"])


def test_a_kubernetes_volume_is_read_once(directory_source_factory, tmp_path):
    source = directory_source_factory({"..2026/a.csv": CLEAN_CSV})
    (tmp_path / "a.csv").symlink_to("..2026/a.csv")
    assert source.open_tables().read_patient_table().to_pydict() == EXPECTED_TABLE


def test_table_source_supports_only_patient_count_query(directory_source_factory):
    files, count_query = {"a.csv": "id,x\n007,1\n7,1\n7,2\n8,1\n"}, "Patient?_summary=count"
    assert directory_source_factory(files).search_resources(count_query, ())["total"] == 4
    assert directory_source_factory(files, "ID").search_resources(count_query, ())["total"] == 3
    assert directory_source_factory(files, "ID").search_resources(count_query, {"8"})["total"] == 2
    assert directory_source_factory(files, "ID").search_resources(count_query, {"7", "007", "8"})["total"] == 0
    with pytest.raises(SourceError, match="set `patient`"):
        directory_source_factory(files).search_resources(count_query, {"7"})
    for query in ("Patient", "Observation?_summary=count", "Patient?gender=male&_summary=count"):
        with pytest.raises(SiteRefusedError) as refusal:
            directory_source_factory(files).search_resources(query, ())
        assert refusal.value.reason is RefusalCode.UNSUPPORTED


def test_published_table_matches_pandas():
    import pandas as pd

    path = requirements.require_shared_path("data/tabular/ncctg-lung.csv.gz")
    table = DirectorySource(path).open_tables().read_patient_table()
    for name, expected in pd.read_csv(path).items():
        assert_array_equal(parse_numbers(table[name]), expected)


def test_opt_outs_cannot_be_traced_in_fhir_files_with_no_patients(directory_source_factory):
    files = directory_source_factory(
        {"a.ndjson": '{"resourceType": "Observation", "id": "1", "subject": {"reference": "Patient/p"}}'}
    )
    assert files.search_resources("Observation", ())["total"] == 1
    with pytest.raises(SourceError, match="no Patient"):
        files.search_resources("Observation", {"MRN1"})
