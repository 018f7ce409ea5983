"""The source of each kind of dataset. A source's module is imported only when a dataset uses it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from wardstar_node.config.datasets import DatasetSettings
from wardstar_node.config.servers import FhirSettings, S3Settings
lazy from wardstar.data.fhir.tables import load_custom_views
lazy from wardstar.data.sources.base import Source
lazy from wardstar.data.sources.directory import DirectorySource
lazy from wardstar.views import View
lazy from wardstar_node.sources.fhir.source import FhirExportSource, FhirSearchSource
lazy from wardstar_node.sources.s3 import S3Source

type SourceFactory = Callable[[Any, DatasetSettings, Path], Source]
"""Takes the value of the dataset's source field, all of its settings, and the base directory of relative paths."""


def _open_fhir_source(settings: FhirSettings, dataset: DatasetSettings, base_directory: Path) -> Source:
    source_class = FhirExportSource if settings.export else FhirSearchSource
    return source_class(settings, base_directory)


def _open_s3_source(settings: S3Settings, dataset: DatasetSettings, base_directory: Path) -> Source:
    return S3Source(settings, base_directory, dataset.patient_column, **dataset.reader_options)


def _open_directory_source(path: Path, dataset: DatasetSettings, base_directory: Path) -> Source:
    return DirectorySource(base_directory / path.expanduser(), dataset.patient_column, **dataset.reader_options)


SOURCE_FACTORIES: dict[str, SourceFactory] = {
    "fhir": _open_fhir_source,
    "s3": _open_s3_source,
    "files": _open_directory_source,
}
"""The keys are the fields of DatasetSettings that configure a source."""


def open_source(dataset: DatasetSettings, base_directory: Path) -> Source:
    """Create the source of `dataset` without accessing it. Relative paths are resolved against `base_directory`."""
    return SOURCE_FACTORIES[dataset.kind](getattr(dataset, dataset.kind), dataset, base_directory)


def load_views(dataset: DatasetSettings, base_directory: Path) -> dict[str, View]:
    """Load the custom views of `dataset` by table name. Relative paths are resolved against `base_directory`."""
    return load_custom_views([base_directory / path.expanduser() for path in dataset.views])
