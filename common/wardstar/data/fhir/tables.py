"""The tables that views produce from FHIR resources."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path

import pyarrow as pa

from wardstar.data.fhir.flatten import MEDICATION, SERIAL_COLUMN, SUBJECT_COLUMN, flatten_patients, flatten_resources
from wardstar.data.fhir.patients import Resource
from wardstar.data.fhir.validity import SAMPLE_SIZE, summarize_validity
from wardstar.data.snapshot import PATIENT_TABLE, TableKeys
from wardstar.data.tables import ProgressCallback, Tables
from wardstar.errors import InvalidInputError, SourceError
from wardstar.spec.cohorts.entries import normalize_table_name
from wardstar.views import View, bundled_view, list_bundled_names, load_view


class FhirTables(Tables):
    """One table for each bundled or custom view."""

    keys = TableKeys(
        event_patient_column="patient",
        alias_column=SUBJECT_COLUMN,
        record_column=SERIAL_COLUMN,
        medication_column=MEDICATION,
        has_exact_ids=True,
    )

    def __init__(
        self, iter_resources: Callable[[Collection[str]], Iterator[Resource]], custom_views: Mapping[str, View]
    ) -> None:
        """`iter_resources` streams all resources of the given types. A later version supersedes an earlier one."""
        self._iter_resources, self._custom_views = iter_resources, custom_views

    @cached_property
    def _views(self) -> dict[str, View]:
        return get_fhir_views(self._custom_views)

    def list_event_tables(self) -> list[str]:
        """Return the sorted names of the views, except the patient and medication tables."""
        return sorted(self._views.keys() - {PATIENT_TABLE, MEDICATION})

    def list_columns(self, name: str) -> list[str]:
        """Return the lower-case column names that the view `name` declares, without reading any resource."""
        return [column.name.lower() for column in self._views[name].columns]

    def list_required_tables(self, names: Collection[str]) -> list[str]:
        """Add the medication table if a view in `names` has a column that refers to it."""
        views = (self._views[name] for name in names if name in self._views)
        needs_medications = any(column.name == MEDICATION for view in views for column in view.columns)
        return super().list_required_tables([*names, *[MEDICATION] * needs_medications])

    def read_patient_table(self) -> pa.Table:
        """Read every Patient and return one row for each id."""
        return flatten_patients(self._iter_resources(["Patient"]))

    def summarize(self) -> str:
        """Report how many of the first SAMPLE_SIZE Patients are valid FHIR R4."""
        return summarize_validity(list(islice(self._iter_resources(["Patient"]), SAMPLE_SIZE)))

    def _write_tables(self, paths: Mapping[str, Path], progress: ProgressCallback) -> None:
        types = dict.fromkeys(self._views[name].resource if name in self._views else "Patient" for name in paths)
        flatten_resources(self._iter_resources(list(types)), self._views, paths, progress)


def load_custom_views(paths: Sequence[Path]) -> dict[str, View]:
    """Load the ViewDefinitions at `paths`, keyed by file name. Raise SourceError if one is invalid.

    A view named `patient` adds columns to the patient table.
    """
    try:
        views = {normalize_table_name(path.name.partition(".")[0]): load_view(path) for path in paths}
    except InvalidInputError as error:
        raise SourceError(str(error)) from None
    if len(views) < len(paths):
        raise SourceError("two views have the same name; rename one's file")
    for name, view in views.items():
        columns = {column.name.lower() for column in view.columns}
        if not (name.isascii() and name.isalnum()):
            raise SourceError(f"the view `{name}` needs a file name of letters and digits; rename it")
        if name == PATIENT_TABLE and view.resource != "Patient":
            raise SourceError(f"the view `patient` is of {view.resource}, not of Patient; rename its file")
        if name not in (PATIENT_TABLE, MEDICATION) and not columns >= {"patient", "date"}:
            raise SourceError(f"the view `{name}` needs the columns `patient` and `date`; add them")
    return views


def get_fhir_views(custom_views: Mapping[str, View]) -> dict[str, View]:
    """Return the bundled views other than Patient by table name, extended or overridden by `custom_views`."""
    views = {normalize_table_name(name): bundled_view(name) for name in list_bundled_names() if name != "Patient"}
    return views | dict(custom_views)
