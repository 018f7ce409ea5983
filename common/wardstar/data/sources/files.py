"""Base class for sources that consist of named files."""

import hashlib
import re
from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import PurePosixPath
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc

from wardstar.data.fhir.files import FhirFiles
from wardstar.data.fhir.query import FhirQuery, build_count_bundle
from wardstar.data.fhir.tables import FhirTables
from wardstar.data.opt_outs import exclude_opted_out_resources, exclude_opted_out_rows, get_patient_ids
from wardstar.data.readers import formats, ndjson, workbook
from wardstar.data.readers.delimited import DecimalMark, read_delimited
from wardstar.data.readers.formats import FileFormat
from wardstar.data.readers.values import normalize_column_name
from wardstar.data.sources.base import Source
from wardstar.data.tables import PlainTables, Tables
from wardstar.errors import RefusalCode, SiteRefusedError, SourceError
from wardstar.spec.cohorts.entries import normalize_table_name
from wardstar.views import View

EVENTS_DIRECTORY = "events"


class FileSource(Source):
    """A Source over files addressed by key. Subclasses implement listing, reading and change detection."""

    def __init__(
        self,
        location: str,
        patient: str | None,
        encoding: str,
        decimal: DecimalMark | None,
        sheet: str | None = None,
        columns: Sequence[str] = (),
    ) -> None:
        self.location = location
        self._patient_column = None if patient is None else normalize_column_name(patient)
        self._encoding = encoding
        self._decimal = decimal
        self._sheet = sheet
        self._columns = [normalize_column_name(name) for name in columns]

    @abstractmethod
    def _list_keys(self) -> list[str]:
        """Return the key of every file: a relative path with forward slashes."""

    @abstractmethod
    def _read_file(self, key: str) -> bytes:
        """Return the content of the file `key`, which `_list_keys` returned."""

    @abstractmethod
    def _open_file(self, key: str) -> AbstractContextManager[IO[bytes]]:
        """Open the file `key` as a binary stream."""

    @abstractmethod
    def _get_file_version(self, key: str) -> object:
        """Return a value that changes whenever the file `key` does."""

    def open_tables(self, views: Mapping[str, View] = frozendict()) -> Tables:
        """List the files, and return FhirTables if they contain FHIR resources, or else PlainTables."""
        keys, fhir_files = self._list_data_files()
        if fhir_files and fhir_files.has_content():
            return FhirTables(fhir_files.stream_resources, views)
        patient_keys, event_keys = _group_keys_by_table(keys)
        event_readers = {name: partial(self._read_parts, parts, None, ()) for name, parts in event_keys.items()}
        if fhir_files:  # Blank NDJSON could be either FHIR or a table, so it has no columns.
            return PlainTables(partial(pa.table, {}), event_readers)
        return PlainTables(partial(self._read_parts, patient_keys, self._sheet, self._columns), event_readers)

    def get_version(self) -> str:
        """Return a SHA-256 digest of the key and version of every data file, without reading their content."""
        file_versions = [
            (key, self._get_file_version(key)) for key in self._list_visible_keys() if formats.is_data_file(key)
        ]
        return hashlib.sha256(ascii(file_versions).encode()).hexdigest()

    def read_objects(self, keys: Sequence[str]) -> dict[str, bytes]:
        """Read the visible files among `keys` without decompressing them. Raise SourceError if none exists."""
        available_keys = self._list_visible_keys()
        if keys:  # A script may list every site's file in one query, so ignore absent keys.
            available_keys = list(filter(set(available_keys).__contains__, dict.fromkeys(keys)))
        if not available_keys:
            problem = f"none of {list(keys[:10])}; compare them with its file names" if keys else "no file; add one"
            raise SourceError(f"{self.location} holds {problem}")
        return {key: self._read_file(key) for key in available_keys}

    def search_resources(self, query: str, opted_out: Collection[str]) -> dict[str, Any]:
        """Answer an unfiltered query from FHIR files. Other formats support only `Patient?_summary=count`."""
        parsed_query = FhirQuery.parse(query)
        parsed_query.require_unfiltered("files")
        _, files = self._list_data_files()
        if files is None:
            if parsed_query.type != "Patient" or not parsed_query.is_count_only:
                raise SiteRefusedError(RefusalCode.UNSUPPORTED, "a table answers only `Patient?_summary=count`")
            return build_count_bundle(self._count_patients(self.open_tables().read_patient_table(), opted_out))
        patients = files.read_patients() if opted_out else []
        matches = files.read_resolved_resources(parsed_query.type)
        return parsed_query.build_response(exclude_opted_out_resources(matches, patients, opted_out, self.location))

    def _list_visible_keys(self) -> list[str]:
        return sorted(key for key in self._list_keys() if not any(map(formats.is_hidden, key.split("/"))))

    def _list_data_files(self) -> tuple[list[str], FhirFiles | None]:
        """Return the keys of the data files, and their reader if their format is FHIR."""
        keys = list(filter(formats.is_data_file, self._list_visible_keys()))
        if not keys:
            raise SourceError(f"{self.location} holds no CSV, TSV, Parquet, xlsx, NDJSON or FHIR file; check the path")
        fhir_keys = [key for key in keys if formats.detect_format(key) is FileFormat.BUNDLE]
        ndjson_keys = [key for key in keys if formats.detect_format(key) is FileFormat.NDJSON]
        fhir_flags = (ndjson.is_fhir_ndjson(self._iter_lines(key), key) for key in ndjson_keys)
        if next((is_fhir for is_fhir in fhir_flags if is_fhir is not None), True):
            fhir_keys += ndjson_keys
        if fhir_keys and (table_keys := sorted(set(keys) - set(fhir_keys))):
            raise SourceError(
                f"{self.location} mixes FHIR ({fhir_keys[0]}) with tables ({table_keys[0]}); separate them"
            )
        keys_by_stem: dict[PurePosixPath, str] = {}
        for key in keys:
            if (first_key := keys_by_stem.setdefault(formats.get_stem(key), key)) != key:
                raise SourceError(f"{first_key} and {key} look like the same data twice; keep one, or rename one")
        return keys, FhirFiles(keys, self._read_text, self._iter_lines) if fhir_keys else None

    def _read_parts(self, keys: list[str], sheet: str | None, columns: Sequence[str]) -> pa.Table:
        parts = {key: self._read_part(key, sheet, columns) for key in keys}
        ndjson_parts = {key: part for key, part in parts.items() if formats.detect_format(key) is FileFormat.NDJSON}
        names = list(dict.fromkeys(name for part in ndjson_parts.values() for name in part.column_names))
        return formats.concatenate_parts(parts | ndjson.add_missing_columns(ndjson_parts, names))

    def _read_part(self, key: str, sheet: str | None, columns: Sequence[str]) -> pa.Table:
        reader_arguments = (key, self._patient_column, self._decimal, columns)
        match formats.detect_format(key):
            case FileFormat.PARQUET:
                return formats.read_parquet(self._read_content(key), key)
            case FileFormat.WORKBOOK:
                return workbook.read_workbook(self._read_content(key), *reader_arguments, sheet)
            case FileFormat.NDJSON:
                return ndjson.read_ndjson_table(self._read_text(key), *reader_arguments)
            case _:
                return read_delimited(self._read_text(key), *reader_arguments)

    def _iter_lines(self, key: str) -> Iterator[str]:
        with self._open_file(key) as file:
            yield from formats.iter_lines(file, key, self._encoding)

    def _read_content(self, key: str) -> bytes:
        return formats.decompress_content(self._read_file(key), key)

    def _read_text(self, key: str) -> str:
        return formats.decode_text(self._read_content(key), key, self._encoding)

    def _count_patients(self, table: pa.Table, opted_out: Collection[str]) -> int:
        if self._patient_column is None and opted_out:
            raise SourceError(f"opt-outs cannot be found in {self.location}; set `patient` to its column of ids")
        if self._patient_column is None or not table.num_rows:
            return int(table.num_rows)
        ids = get_patient_ids(exclude_opted_out_rows(table, self._patient_column, opted_out), self._patient_column)
        return len(ids.filter(pc.not_equal(ids, "")).unique())


def _group_keys_by_table(keys: list[str]) -> tuple[list[str], dict[str, list[str]]]:
    """Return the keys of the patient table, and those of each event table by name.

    Each file or directory in `events` is an event table. All other files form the patient table, or all files do if
    there is no other.
    """
    patient_keys, event_keys = [], dict[str, list[str]]()
    for key in keys:
        directory, _, relative_path = key.partition("/")
        if not relative_path or directory.lower() != EVENTS_DIRECTORY:
            patient_keys.append(key)
        elif name := normalize_table_name(re.split("[./]", relative_path)[0]):
            event_keys.setdefault(name, []).append(key)
    return (patient_keys, event_keys) if patient_keys else (keys, {})
