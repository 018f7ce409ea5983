"""A source on the local file system."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from wardstar.data.readers.delimited import DecimalMark
from wardstar.data.readers.formats import check_file_size, is_hidden
from wardstar.data.sources.files import FileSource
from wardstar.errors import SourceError


class DirectorySource(FileSource):
    """A Source over one file, or over a directory and its subdirectories."""

    def __init__(
        self,
        path: Path,
        patient: str | None = None,
        *,
        encoding: str = "utf-8",
        decimal: DecimalMark | None = None,
        sheet: str | None = None,
        columns: Sequence[str] = (),
    ) -> None:
        super().__init__(str(path), patient, encoding, decimal, sheet, columns)
        self._path = path

    def _list_keys(self) -> list[str]:
        try:
            if self._path.is_file():
                return [self._path.name]
            return [file.relative_to(self._path).as_posix() for file in self._walk_files(self._path)]
        except OSError as error:
            raise _build_read_error(error) from None

    def _walk_files(self, directory: Path) -> Iterator[Path]:
        for entry in directory.iterdir():
            if is_hidden(entry.name):
                continue
            if entry.is_symlink() and not self._is_kubernetes_link(entry):
                raise SourceError(f"{entry} is a link; put the file itself there, or point the dataset to it")
            if entry.is_file():
                yield entry
            else:
                yield from self._walk_files(entry)

    def _is_kubernetes_link(self, link: Path) -> bool:
        """Return whether `link` points to a file in a `..` directory of the dataset, as in a Kubernetes volume.

        Any other symbolic link could expose outside files or duplicate data.
        """
        root = self._path.resolve()
        if not link.is_file() or not link.resolve().is_relative_to(root):
            return False
        return link.resolve().relative_to(root).parts[0].startswith("..")

    def _read_file(self, key: str) -> bytes:
        with self._open_file(key) as file:
            check_file_size(os.fstat(file.fileno()).st_size, key)
            return file.read()

    @contextmanager
    def _open_file(self, key: str) -> Iterator[IO[bytes]]:
        try:
            with self._get_file_path(key).open("rb") as file:
                yield file
        except OSError as error:
            raise _build_read_error(error) from None

    def _get_file_version(self, key: str) -> object:
        try:
            file_stat = self._get_file_path(key).stat()
        except OSError as error:
            raise _build_read_error(error) from None
        # A copy can preserve a file's size and mtime, but not its ctime.
        return file_stat.st_size, file_stat.st_mtime_ns, file_stat.st_ctime_ns, file_stat.st_ino

    def _get_file_path(self, key: str) -> Path:
        return self._path if self._path.is_file() else self._path / key


def _build_read_error(error: OSError) -> SourceError:
    return SourceError(f"cannot read {error.filename} ({error.strerror}); check the path and its permissions")
