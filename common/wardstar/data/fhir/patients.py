"""The patient table: the bundled view of each FHIR Patient, plus its age and identifiers.

A malformed value is treated as missing and never raises an error.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import date
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from wardstar.data.readers.dates import compute_age_years, get_years, parse_days
from wardstar.data.readers.values import sanitize_text
from wardstar.spec.variables import to_number
lazy from wardstar.views import bundled_view

PATIENT_ID = "id"
IDENTIFIERS_COLUMN = "_identifiers"
ALIASES_COLUMN = "_aliases"
"""The column that lists the ways, other than its id, in which a reference may identify a Patient."""
FULL_URL_KEY = "_address"
"""The key under which a source adds the Bundle entry's `fullUrl` to a resource."""
RESOURCE_TYPE_PATTERN = "[A-Z][a-z][A-Za-z]+"

Resource = dict[str, Any]

PATIENT_SCHEMA = pa.schema(
    {
        PATIENT_ID: pa.string(),
        "gender": pa.string(),
        "sex": pa.string(),
        "birth_year": pa.int64(),
        "age": pa.int64(),
        "deceased": pa.bool_(),
        "marital_status": pa.string(),
        "birth_date": pa.date32(),
        "death_date": pa.string(),
        IDENTIFIERS_COLUMN: pa.list_(pa.string()),
        ALIASES_COLUMN: pa.list_(pa.string()),
    }
)


def extract_patient_row(patient: Resource) -> tuple[Any, ...]:
    """Return the values of `patient` that `build_table_from_rows` needs."""
    [(_, gender, birth_date, deceased, death_date, marital_status)] = bundled_view("Patient").lenient_rows(patient)
    id, aliases = get_primitive_text(patient.get("id")), list(iter_reference_conditions(patient))
    aliases += filter(None, [get_primitive_text(patient.get(FULL_URL_KEY))])
    return (
        id,
        *map(get_primitive_text, (gender, birth_date, death_date, marital_status)),
        deceased,
        get_identifier_values(patient),
        aliases,
    )


def build_table_from_rows(rows: Sequence[tuple[Any, ...]], today: date) -> pa.Table:
    """Build the patient table from `extract_patient_row` tuples. Age is as of `today`, or at death if deceased."""
    if not rows:
        return PATIENT_SCHEMA.empty_table()
    id, gender, birth, death, marital_status, deceased, identifier_lists, aliases = zip(*rows, strict=True)
    birth_days, death_days = (
        parse_days(pa.chunked_array([date_strings], pa.string())) for date_strings in (birth, death)
    )
    age = compute_age_years(
        birth_days, np.where([is_deceased is False for is_deceased in deceased], to_number(today), death_days)
    )
    birth_year, age, birth_date = (
        pa.array(values, mask=np.isnan(values)).cast(pa.int32()) for values in (get_years(birth_days), age, birth_days)
    )
    columns = (
        id,
        gender,
        gender,
        birth_year,
        age,
        deceased,
        marital_status,
        birth_date,
        death,
        identifier_lists,
        aliases,
    )
    arrays = (
        cells.cast(arrow_type) if isinstance(cells, pa.Array) else pa.array(cells, arrow_type)
        for cells, arrow_type in zip(columns, PATIENT_SCHEMA.types, strict=True)
    )
    return pa.table(list(arrays), schema=PATIENT_SCHEMA)


def iter_reference_conditions(patient: Resource) -> Iterator[str]:
    """Yield the conditional references that match `patient`, without the `Patient?` prefix."""
    if id := get_primitive_text(patient.get("id")):
        yield f"_id={id}"
    for identifier in get_elements(patient.get("identifier")):
        if value := get_primitive_text(identifier.get("value")):
            yield f"identifier={value}"
            yield f"identifier={get_primitive_text(identifier.get('system')) or ''}|{value}"


def get_subject_alias(resource: Resource) -> str | None:
    """Return the alias by which `resource` refers to its patient, or None for a literal `Patient/id` or no patient."""
    subject = resource.get("subject") or resource.get("patient")
    if type(subject) is not dict or subject.get("type", "Patient") != "Patient":
        return None
    if type(reference := subject.get("reference")) is str:
        if "?" in reference and (conditional := re.search(r"(?:^|/)Patient\?(.*)", reference)):
            return unquote(conditional[1])
        return reference if reference.startswith("urn:") else None
    for identifier in get_elements(subject.get("identifier")):
        system, value = get_primitive_text(identifier.get("system")), get_primitive_text(identifier.get("value"))
        return value and (f"identifier={system}|{value}" if system else f"identifier={value}")
    return None


def get_record_key(resource: Resource) -> str | None:
    """Return a key that all versions of `resource` share, or None if it has no id.

    The key includes the patient, because files may restart record ids for each patient.
    """
    id, subject = get_primitive_text(resource.get("id")), resource.get("subject") or resource.get("patient")
    if not id or type(subject) is not dict:
        return id
    patient_reference = get_primitive_text(subject.get("reference") or get_subject_alias(resource)) or ""
    return f"{id} {patient_reference.partition('/_history/')[0].rpartition('/')[2].removeprefix('urn:uuid:')}"


def select_latest_versions(resources: Iterable[Resource]) -> list[Resource]:
    """Return the last version of each of `resources`, which must be of one type."""
    return list({get_record_key(resource) or index: resource for index, resource in enumerate(resources)}.values())


def deduplicate_patients(patients: Iterable[Resource]) -> list[Resource]:
    """Return the last version of each Patient, trimmed, with the identifiers of all its versions.

    An opt-out may name an identifier that only an earlier version has.
    """
    patients_by_id: dict[str | int, Resource] = {}
    for patient in map(trim_patient, patients):
        id = get_primitive_text(patient.get("id")) or len(patients_by_id)
        earlier_identifiers = patients_by_id[id]["identifier"] if id in patients_by_id else []
        patient["identifier"] += [
            identifier for identifier in earlier_identifiers if identifier not in patient["identifier"]
        ]
        patients_by_id[id] = patient
    return list(patients_by_id.values())


def trim_patient(patient: Resource) -> Resource:
    """Return only the elements of `patient` that the table and opt-outs need, so that millions fit in memory."""
    required_keys = "resourceType", "id", "gender", "birthDate", "deceasedBoolean", "deceasedDateTime", "maritalStatus"
    trimmed_identifiers = [
        {name: identifier.get(name) for name in ("system", "value")}
        for identifier in get_elements(patient.get("identifier"))
    ]
    return {name: patient[name] for name in required_keys if name in patient} | {"identifier": trimmed_identifiers}


def get_identifier_values(resource: Resource) -> list[str]:
    """Return the non-empty `identifier.value` strings of `resource`."""
    values = (get_primitive_text(identifier.get("value")) for identifier in get_elements(resource.get("identifier")))
    return [value for value in values if value]


def get_elements(value: Any) -> list[Resource]:
    """Return the JSON objects in a FHIR element, whether it is a list, a single object or malformed."""
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, dict)]


def get_primitive_text(value: Any) -> str | None:
    """Return a string or integer `value` as stripped text, or None if it is empty or of another type."""
    if type(value) is str and value.isascii():
        return value.strip() or None
    return (sanitize_text(str(value)) or None) if isinstance(value, str | int) else None
