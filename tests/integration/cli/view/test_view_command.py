"""`wardstar view`, and the files that it reads and writes."""

import csv
import gzip
import io
import json
import re
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from wardstar.errors import InvalidInputError
from wardstar.views import bundled_view, compile_view, streams

COMMAND = [sys.executable, "-m", "wardstar_cli", "view"]
PATIENT = b'{"resourceType": "Patient", "id": "p"}\n'
COLUMNS = [{"name": "v", "path": "value"}, {"name": "all", "path": "value", "collection": True}]
VIEW = {"resource": "Basic", "select": [{"column": COLUMNS}]}


def test_plain_and_gzipped_files_give_one_json_array(tmp_path):
    (tmp_path / "view.json").write_text(json.dumps(VIEW), encoding="utf-8-sig")
    (tmp_path / "a.ndjson").write_bytes(b'\xef\xbb\xbf{"resourceType":"Basic","valueDecimal":1.50}\r\n\r\n' + PATIENT)
    (tmp_path / "b.ndjson.gz").write_bytes(gzip.compress('{"resourceType":"Basic","valueString":"=é"}'.encode()))
    output = subprocess.check_output([*COMMAND, "view.json", "a.ndjson", "b.ndjson.gz", "--json"], cwd=tmp_path)
    assert json.loads(output, parse_float=str) == [{"v": "1.50", "all": ["1.50"]}, {"v": "=é", "all": ["=é"]}]


def test_closed_pipe_exits_without_error_output(tmp_path):
    (data := tmp_path / "a.ndjson").write_bytes(PATIENT * 50_000)
    with subprocess.Popen([*COMMAND, "Patient", data], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"patient,gender,birth_date,deceased,death_date,marital_status\r\n"
        process.stdout.close()
        assert process.stderr.read() == b""


def test_csv_escapes_spreadsheet_formulas():
    cells = ["=1+1", " @a", "-2", "\tx", -2, 'a,\r\n"b', "<", True, None, ["=a"]]
    streams.write_csv(compile_view(VIEW), [cells], output := io.StringIO(newline=""))
    parsed_row = list(csv.reader(io.StringIO(output.getvalue(), newline="")))[1]
    assert parsed_row == ["'=1+1", "' @a", "'-2", "'\tx", "-2", 'a,\r\n"b', "<", "true", "", '["=a"]']


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"{", "not valid JSON; save it as NDJSON"),
        (b'{"id": "\xe9"}', "not valid JSON"),
        (b"[" * 5000, "not valid JSON"),
        (b"[1]", "no resourceType"),
        (b'{"resourceType": "patient"}', "not a FHIR resource type"),
        (b'{"resourceType": "Bundle"}', "unpack it"),
        (b'{"resourceType": "Patient", "gender": ["a", "b"]}', r"\(gender\): it gives several"),
        (b" " * 10_001, "longer than"),
    ],
    ids=range(8),
)
def test_invalid_line_is_reported_with_its_number(tmp_path, monkeypatch, line, message):
    monkeypatch.setattr(streams, "MAX_LINE_BYTES", 10_000)
    (data := tmp_path / "a.ndjson").write_bytes(PATIENT + line)
    with pytest.raises(InvalidInputError, match=f"a.ndjson, line 2: .*{message}"):
        list(streams.iter_file_rows(bundled_view("Patient"), data))


def test_truncated_gzip_file_is_an_error(tmp_path):
    (data := tmp_path / "a.ndjson.gz").write_bytes(gzip.compress(PATIENT * 100)[:-6])
    with pytest.raises(InvalidInputError, match="truncated"):
        list(streams.iter_file_rows(bundled_view("Patient"), data))


CELLS = st.none() | st.text('a1 ,"\r\n\t=+-@\uff1d', max_size=3)


@given(st.integers(1, 3).flatmap(lambda width: st.lists(st.tuples(*[CELLS] * width), max_size=4)))
def test_csv_round_trips_with_formulas_escaped(rows):
    streams.write_csv(bundled_view("Patient"), rows, output := io.StringIO(newline=""))
    expected = [["'" * streams.is_formula(cell or "") + (cell or "") for cell in row] for row in rows]
    assert list(csv.reader(io.StringIO(output.getvalue(), newline="")))[1:] == expected
    assert not any(line.strip(" ") == "" for line in re.sub('"[^"]*"', "x", output.getvalue()).split("\r\n")[:-1])
