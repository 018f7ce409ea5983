"""File format detection, and decoding of file contents to text or tables."""

import gzip
import io
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto
from pathlib import PurePosixPath
from typing import IO

import pyarrow as pa
lazy import pyarrow.parquet

from wardstar.data.readers.delimited import open_arrow_buffer
from wardstar.data.readers.values import normalize_column_name, to_strings
from wardstar.errors import SettingRequiredError, SourceError

MAX_FILE_BYTES = 2 << 30
MAX_LINE_CHARACTERS = 64 << 20


class FileFormat(Enum):
    """The supported formats of data files."""

    DELIMITED = auto()
    PARQUET = auto()
    NDJSON = auto()
    BUNDLE = auto()
    WORKBOOK = auto()


_FORMAT_BY_SUFFIX = {
    **dict.fromkeys(("", ".csv", ".tsv", ".tab", ".psv", ".txt", ".dat", ".data"), FileFormat.DELIMITED),
    **dict.fromkeys((".parquet", ".parq", ".pq"), FileFormat.PARQUET),
    **dict.fromkeys((".ndjson", ".jsonl"), FileFormat.NDJSON),
    **dict.fromkeys((".xlsx", ".xlsm"), FileFormat.WORKBOOK),
    ".json": FileFormat.BUNDLE,
}
_NON_DATA_FILE = re.compile(
    r"(readme|licen[cs]e|changelog|notes|md5sums|sha256sums)(\.txt)?|readme[-_.].*|log\.ndjson"
    r"|_success|_(common_)?metadata|(manifest|metadata|schema|datapackage)\.json"
    r"|.*\.(md|rst|pdf|docx?|html?|png|jpe?g|svg|ya?ml|toml|ini|py|r|sh|sql|ipynb|log|crc|md5|sha256|bak)"
)


def is_hidden(name: str) -> bool:
    """Return whether `name` is a dotfile, an Office lock file or operating system metadata."""
    return name.startswith((".", "~$")) or name.lower() in ("thumbs.db", "desktop.ini", "__macosx")


def is_data_file(key: str) -> bool:
    """Return whether `key` is not a known non-data file, such as a README or a checksum.

    An unknown file type counts as data, so that it causes an error instead of silently missing rows.
    """
    return not _NON_DATA_FILE.fullmatch(_strip_gzip_suffix(key).name)


def get_stem(key: str) -> PurePosixPath:
    """Return the path `key` with its file name in lower case, without `.gz` and the format suffix."""
    return PurePosixPath(key).with_name(_strip_gzip_suffix(key).stem)


def detect_format(key: str) -> FileFormat:
    """Return the format that the suffix of `key` indicates. Raise SourceError if it is unsupported."""
    suffix = _strip_gzip_suffix(key).suffix
    if suffix in _FORMAT_BY_SUFFIX:
        return _FORMAT_BY_SUFFIX[suffix]
    if suffix.startswith((".xls", ".ods")):
        raise SourceError(f"{key} is a kind of spreadsheet that Wardstar cannot read; save it as .xlsx or CSV UTF-8")
    raise SourceError(
        f"{key} is not a .csv, .tsv, .parquet, .xlsx, .ndjson or FHIR .json file; convert it or move it away"
    )


def _strip_gzip_suffix(key: str) -> PurePosixPath:
    return PurePosixPath(key.lower().removesuffix(".gz"))


def check_file_size(size_bytes: int, key: str) -> None:
    """Raise SourceError if `size_bytes` exceeds MAX_FILE_BYTES."""
    if size_bytes > MAX_FILE_BYTES:
        raise SourceError(f"{key} holds more than {MAX_FILE_BYTES >> 30} GiB; split it into parts")


def decompress_content(content: bytes, key: str) -> bytes:
    """Return `content`, decompressed if `key` ends in `.gz`. Raise SourceError if it is corrupt or too large."""
    if not key.lower().endswith(".gz"):
        return content
    buffer = io.BytesIO()
    with _translate_gzip_errors(key), gzip.open(io.BytesIO(content)) as file:
        while chunk := file.read(1 << 24):
            buffer.write(chunk)
            check_file_size(buffer.tell(), key)
    return buffer.getvalue()


def decode_text(content: bytes, key: str, encoding: str) -> str:
    """Decode `content` with universal newlines and drop a byte-order mark. Raise SourceError if `encoding` is wrong."""
    with _translate_decoding_errors(key, encoding):
        text = io.TextIOWrapper(io.BytesIO(content), encoding).read()
        if "\0" in text[:4]:
            raise UnicodeError
    return text.removeprefix("\ufeff")


@contextmanager
def _translate_gzip_errors(key: str) -> Iterator[None]:
    try:
        yield
    except gzip.BadGzipFile, EOFError, zlib.error:
        raise SourceError(f"{key} is damaged or is not gzip; copy it again, or correct its name") from None


@contextmanager
def _translate_decoding_errors(key: str, encoding: str) -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        prefix = f"{key} is not {encoding} text; save it as UTF-8, or "
        raise SettingRequiredError(prefix, "encoding", ", such as cp1252 or utf-16") from None


def read_parquet(content: bytes, key: str) -> pa.Table:
    """Parse Parquet `content` and normalize its column names. Empty content gives a table with no columns."""
    if not content:
        return pa.table({})
    try:
        table = pyarrow.parquet.ParquetFile(open_arrow_buffer(content)).read()
    except pa.ArrowException, OSError:
        raise SourceError(f"{key} is damaged or is not Parquet; export it again") from None
    table = table.rename_columns([normalize_column_name(name) for name in table.column_names])
    # pandas stores an unnamed index in these columns, and only in the parts that need it.
    return table.drop_columns([name for name in table.column_names if name.startswith("__index_level_")])


def iter_lines(file: IO[bytes], key: str, encoding: str) -> Iterator[str]:
    """Stream the decoded lines of `file`, decompressing it if `key` ends in `.gz`."""
    with _translate_gzip_errors(key), _translate_decoding_errors(key, encoding):
        text = io.TextIOWrapper(gzip.GzipFile(fileobj=file) if key.lower().endswith(".gz") else file, encoding)
        while line := text.readline(MAX_LINE_CHARACTERS):
            if "\0" in line[:4]:
                raise UnicodeError
            if len(line) == MAX_LINE_CHARACTERS:
                raise SourceError(
                    f"{key} has a line of more than {MAX_LINE_CHARACTERS >> 20} MiB; write one resource a line"
                )
            yield line


def concatenate_parts(parts: dict[str, pa.Table]) -> pa.Table:
    """Concatenate `parts`, matching columns by name. A column whose type differs between parts becomes text."""
    for key, part in parts.items():
        if duplicates := [name for name, count in Counter(part.column_names).items() if count > 1]:
            raise SourceError(f"{key} has two columns named `{duplicates[0]}`; rename one")
    nonempty_parts = {key: part for key, part in parts.items() if part.num_rows}
    if not nonempty_parts:
        return max(parts.values(), key=lambda part: part.num_columns)
    first_key, names = next((key, part.column_names) for key, part in nonempty_parts.items())
    for key, part in nonempty_parts.items():
        if differing := sorted(set(names) ^ set(part.column_names)):
            raise SourceError(
                f"{first_key} and {key} do not have the same columns ({', '.join(differing[:10])}); "
                "keep one table's parts together, point to one file, or move event tables to a directory `events`"
            )
    columns = {}
    for name in names:
        part_columns = [part[name] for part in nonempty_parts.values()]
        if len({part_column.type for part_column in part_columns}) > 1:
            part_columns = [to_strings(part_column) for part_column in part_columns]
        columns[name] = pa.chunked_array([chunk for part_column in part_columns for chunk in part_column.chunks])
    return pa.table(columns)
