"""The tables that a source provides, from which snapshots are written."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
lazy import pyarrow.parquet as pq

from wardstar.data.snapshot import BATCH_ROW_COUNT, PATIENT_TABLE, Snapshot, TableKeys, build_unknown_table_error

type ProgressCallback = Callable[[str, int], None]
"""Called with a table's name and the number of its resources or rows read since the previous call."""


class Tables(ABC):
    """A dataset's patient table and event tables. A read raises SourceError rather than return partial data."""

    keys = TableKeys()

    @abstractmethod
    def list_event_tables(self) -> list[str]:
        """Return the sorted names of the event tables."""

    @abstractmethod
    def list_columns(self, name: str) -> list[str]:
        """Return the column names of the event table `name`."""

    def list_required_tables(self, names: Collection[str]) -> list[str]:
        """Return the tables that a snapshot needs for the event tables `names`, starting with the patient table."""
        return list(dict.fromkeys([PATIENT_TABLE, *names]))

    @abstractmethod
    def read_patient_table(self) -> pa.Table:
        """Return the patient table in memory, without custom views. If it has no rows, it may have no columns."""

    @abstractmethod
    def summarize(self) -> str | None:
        """Return a phrase about the tables for `wardstar node doctor`, with no patient values."""

    def write_snapshot(
        self, names: Collection[str], output_directory: Path, progress: ProgressCallback = lambda name, count: None
    ) -> Snapshot:
        """Write each table of `names` to `NAME.parquet` in `output_directory`. Refuse an unknown name."""
        paths = {name: output_directory / f"{name}.parquet" for name in names}
        event_tables = self.list_event_tables()
        for name in paths.keys() - set(self.list_required_tables(event_tables)):
            raise build_unknown_table_error(name, event_tables)
        self._write_tables(paths, progress)
        return Snapshot(paths, self.keys)

    @abstractmethod
    def _write_tables(self, paths: Mapping[str, Path], progress: ProgressCallback) -> None:
        """Write each table to its entry in `paths` as Parquet."""


@dataclass
class PlainTables(Tables):
    """Tables that are read one at a time, each by its own function."""

    patient_reader: Callable[[], pa.Table]
    event_readers: Mapping[str, Callable[[], pa.Table]]

    def list_event_tables(self) -> list[str]:
        """Return the sorted keys of `event_readers`."""
        return sorted(self.event_readers)

    def list_columns(self, name: str) -> list[str]:
        """Read the entire event table `name` and return its column names."""
        return list(self.event_readers[name]().column_names)

    def read_patient_table(self) -> pa.Table:
        """Call `patient_reader`. The result is not cached."""
        return self.patient_reader()

    def summarize(self) -> str | None:
        """List the event tables by name, or return None if there are none."""
        return f"its event tables are {', '.join(self.event_readers)}" if self.event_readers else None

    def _write_tables(self, paths: Mapping[str, Path], progress: ProgressCallback) -> None:
        for name, path in paths.items():
            table = self.patient_reader() if name == PATIENT_TABLE else self.event_readers[name]()
            pq.write_table(table, path, row_group_size=BATCH_ROW_COUNT)
            progress(name, table.num_rows)
