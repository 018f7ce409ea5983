"""A temporary DuckDB database with no access to files, extensions or the network."""

import errno
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

lazy import duckdb
lazy from duckdb import DuckDBPyConnection

from wardstar.errors import RefusalCode, SiteRefusedError


@contextmanager
def open_temporary_database(memory_mib: int, parent_directory: Path | None) -> Iterator[DuckDBPyConnection]:
    """Yield a connection limited to `memory_mib` MiB that spills to a temporary directory in `parent_directory`.

    The directory is readable only by its owner and is deleted on exit. Running out of memory is refused with the code
    TOO_MUCH_DATA, and an I/O failure raises OSError.
    """
    with tempfile.TemporaryDirectory(prefix=".scratch.", dir=parent_directory) as spill_directory:
        settings: dict[str, str | bool | int | float | list[str]] = {
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "python_enable_replacements": False,
            "preserve_insertion_order": False,
            "threads": 1,
            "memory_limit": f"{memory_mib}MiB",
            "temp_directory": spill_directory,
        }
        with duckdb.connect(config=settings) as database:
            database.execute("SET enable_progress_bar = false; SET enable_external_access = false")
            try:
                yield database
            except duckdb.IOException as error:
                raise OSError(errno.EIO, f"cannot use {spill_directory}; free space on its disk") from error
            except duckdb.OutOfMemoryException:
                problem = f"the records exceed {memory_mib} MiB of memory and the space in {spill_directory}"
                raise SiteRefusedError(
                    RefusalCode.TOO_MUCH_DATA, f"{problem}; free disk space, or use fewer codes or tables"
                ) from None
