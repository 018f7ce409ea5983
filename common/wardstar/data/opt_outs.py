"""Patient opt-outs: parsing the steward's list, and excluding listed patients from tables and FHIR resources."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wardstar.data.fhir.patients import IDENTIFIERS_COLUMN, Resource, get_identifier_values, get_primitive_text
from wardstar.data.readers.values import normalize_column_name, to_id_strings, to_strings
from wardstar.errors import SourceError

_COMMENT = re.compile(r"^#\s.*|^#$|\s#.*")
# Spreadsheets drop leading zeros and pandas appends `.0`, in both the opt-out list and the data.
_NUMERIC_ID = r"^0*([0-9]+)(\.0)?$"
_LITERAL_REFERENCE = re.compile(r"(?:(?:^|/)Patient/|^urn:uuid:)([^/?#]+)")
_CONDITIONAL_REFERENCE = re.compile(r"(?:^|/)Patient\?(.*)")


def read_opt_outs(path: Path) -> frozenset[str]:
    """Return the ids listed in `path`, one per line.

    Raise SourceError if the file is unreadable or a line is malformed.
    """
    try:
        lines = path.read_text(encoding="utf-8").split("\n")
    except OSError as error:
        raise SourceError(f"cannot read the opt-out list {path} ({error.strerror}); check the path") from None
    except UnicodeError:
        raise SourceError(f"the opt-out list {path} is not UTF-8 text; save it as UTF-8") from None
    entries = set()
    for line_number, line in enumerate(lines, 1):
        # Strip the byte-order marks, quotes and empty cells that editors and spreadsheets add around the id.
        entry = _COMMENT.sub("", line.strip("\ufeff \t")).strip("\ufeff\u200b\u00a0\x1a \t,;\"'=")
        if re.search(r"[,;\t\0]", entry):
            raise SourceError(f"{path}: line {line_number} holds more than an id; keep one id a line, in UTF-8")
        if re.fullmatch(r"[0-9]\.[0-9]+E\+[0-9]+", entry):
            raise SourceError(f"{path}: a spreadsheet has rounded the id on line {line_number}; write it in full")
        entries.add(entry)
    return frozenset(entries - {""})


def get_patient_ids(table: pa.Table, patient_column: str) -> pa.ChunkedArray:
    """Return `patient_column` of `table` as strings. Raise SourceError if it is absent or its type cannot hold ids."""
    name = normalize_column_name(patient_column)
    if name not in table.column_names:
        raise SourceError(
            f"the data has no column `{patient_column}`; set `patient` to one of "
            f"{', '.join(table.column_names[:30])}, or to `row` if each row is another patient"
        )
    column = table[name]
    ids = to_id_strings(column)
    if ids.null_count > column.null_count and to_strings(column).null_count > column.null_count:
        raise SourceError(f"`{patient_column}` holds {column.type}, not ids; set `patient` to another column")
    return ids


def exclude_opted_out_rows(table: pa.Table, patient_column: str, opted_out: Collection[str]) -> pa.Table:
    """Return `table` without the rows whose patient id or FHIR identifier is in `opted_out`."""
    if not opted_out or not table.num_rows:
        return table
    ids = get_patient_ids(table, patient_column)
    entries = _expand_entries(opted_out)
    opted_out_ids = _normalize_ids(pa.array(entries, pa.string()))
    is_excluded = np.array(pc.is_in(_normalize_ids(ids), opted_out_ids).to_numpy())
    if IDENTIFIERS_COLUMN in table.column_names and pa.types.is_list(table[IDENTIFIERS_COLUMN].type):
        identifier_lists = table[IDENTIFIERS_COLUMN]
        is_listed = pc.is_in(_normalize_ids(to_strings(pc.list_flatten(identifier_lists))), opted_out_ids)
        is_excluded[pc.list_parent_indices(identifier_lists).filter(is_listed).to_numpy()] = True
    return table.filter(pa.array(~is_excluded))


def _normalize_ids(ids: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    return pc.replace_substring_regex(pc.utf8_lower(ids), _NUMERIC_ID, r"\1")


def _normalize_id(id: str) -> str:
    return re.sub(_NUMERIC_ID, r"\1", id.lower())


def exclude_opted_out_resources(
    resources: list[Resource], patients: list[Resource], opted_out: Collection[str], source: str
) -> list[Resource]:
    """Return the `resources` that do not concern a patient in `opted_out`.

    Raise SourceError if there are opt-outs and resources, but no `patients` to resolve identifiers with.
    """
    if opted_out and resources and not patients:
        raise SourceError(f"{source} holds no Patient, so opt-outs cannot be traced; have it include the Patients")
    matcher = OptOutMatcher(opted_out, patients)
    return [resource for resource in resources if not matcher.is_excluded(resource)]


class OptOutMatcher:
    """Detects FHIR resources that concern an opted-out patient. It needs all Patients to resolve identifiers."""

    def __init__(self, opted_out: Collection[str], patients: Iterable[Resource]) -> None:
        self._entries = _expand_entries(opted_out)
        self._ids, self._identifiers = set(self._entries), set(self._entries)
        for patient in patients:
            if _get_normalized_id(patient) in self._entries or _get_normalized_identifiers(patient) & self._entries:
                self._ids |= {_get_normalized_id(patient)} - {""}
                self._identifiers |= _get_normalized_identifiers(patient)

    def is_excluded(self, resource: Resource) -> bool:
        """Return whether `resource` is, contains or refers to an opted-out patient."""
        pending: list[Any] = [resource] if self._entries else []
        while pending:
            value = pending.pop()
            if isinstance(value, list):
                pending += value
            elif isinstance(value, dict):
                if self._matches_patient(value, value is not resource) or self._matches_reference(value):
                    return True
                pending += value.values()
        return False

    def _matches_patient(self, element: Resource, is_contained: bool) -> bool:
        """Return whether `element` is an opted-out Patient.

        A contained Patient has no server id, so any identifier of an opted-out patient counts as a match.
        """
        candidate_identifiers = self._identifiers if is_contained else self._entries
        return element.get("resourceType") == "Patient" and (
            _get_normalized_id(element) in self._ids
            or bool(_get_normalized_identifiers(element) & candidate_identifiers)
        )

    def _matches_reference(self, element: Resource) -> bool:
        by_identifier = isinstance(element.get("identifier"), dict) and element.get("type") in (None, "Patient")
        if by_identifier and _get_normalized_identifiers(element) & self._identifiers:
            return True
        reference = get_primitive_text(element.get("reference")) or ""
        if conditional := _CONDITIONAL_REFERENCE.search(reference):
            terms = {_normalize_id(term) for term in re.split(r"[&=|,]", unquote(conditional[1]))}
            return bool(terms & self._identifiers or terms & self._ids)
        literal = _LITERAL_REFERENCE.search(reference)
        return _normalize_id(literal[1] if literal else reference) in self._ids


def _expand_entries(opted_out: Collection[str]) -> set[str]:
    """Return the normalized entries, plus the bare ids of those written as `Patient/id` or `system|value`."""
    entries = {entry.strip() for entry in opted_out}
    entries |= {literal[1] for entry in entries if (literal := _LITERAL_REFERENCE.search(entry))}
    entries |= {entry.rpartition("|")[2] for entry in entries}
    return {_normalize_id(entry) for entry in entries if entry}


def _get_normalized_id(patient: Resource) -> str:
    return _normalize_id(get_primitive_text(patient.get("id")) or "")


def _get_normalized_identifiers(element: Resource) -> set[str]:
    return set(map(_normalize_id, get_identifier_values(element)))
