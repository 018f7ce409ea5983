"""The object store for payloads that are too large for a row. Keys are paths, such as `journal/ID/1/release/7`."""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Protocol

from wardstar.filesystem import MAX_INLINE_BYTES, Buffer, write_atomically

SCRATCH_DIRECTORY = "scratch"
"""The subdirectory of the hub's directory that holds working copies."""


@dataclass(frozen=True)
class ObjectInfo:
    """An object's size in bytes, and its modification time in seconds since the epoch."""

    size: int
    modified_at: float


class ObjectStore(Protocol):
    """A key-value store of bytes. Every failure raises OSError, and reading a missing key raises FileNotFoundError."""

    def put(self, key: str, frames: Iterable[Buffer]) -> None:
        """Store the concatenation of `frames` under `key`, atomically and durably."""

    def get(self, key: str) -> bytes:
        """Return the content of the object `key`."""

    def list_objects(self, prefix: str) -> dict[str, ObjectInfo]:
        """Return the objects under `prefix`, keyed by the part of the key after the prefix and its slash."""

    def delete_object(self, key: str) -> None:
        """Delete the object `key`, if it exists."""

    def delete_prefix(self, prefix: str) -> None:
        """Delete every object under `prefix`."""

    def open_as_path(self, key: str) -> AbstractContextManager[Path]:
        """Return a context manager that yields the path of a local file with the content of `key`."""


class DirectoryObjectStore:
    """An object store in a local directory."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def put(self, key: str, frames: Iterable[Buffer]) -> None:
        """Write `frames` to a temporary file, sync it, and rename it to the path `key`."""
        write_atomically(self._path / key, frames)

    def get(self, key: str) -> bytes:
        """Read the file at the path `key`."""
        return (self._path / key).read_bytes()

    def list_objects(self, prefix: str) -> dict[str, ObjectInfo]:
        """Walk the directory `prefix`, skipping files that are deleted during the walk."""
        objects, root = {}, self._path / prefix
        with suppress(FileNotFoundError):  # A directory may be deleted during the walk.
            for path in filter(Path.is_file, root.rglob("*")):
                with suppress(FileNotFoundError):
                    file_stat = path.stat()
                    objects[path.relative_to(root).as_posix()] = ObjectInfo(file_stat.st_size, file_stat.st_mtime)
        return objects

    def delete_object(self, key: str) -> None:
        """Unlink the file `key`, and leave its directory."""
        (self._path / key).unlink(missing_ok=True)

    def delete_prefix(self, prefix: str) -> None:
        """Remove the directory `prefix` recursively, if it exists."""
        with suppress(FileNotFoundError):
            shutil.rmtree(self._path / prefix)

    def open_as_path(self, key: str) -> AbstractContextManager[Path]:
        """Provide the stored file's own path, without copying it or checking that it exists."""
        return nullcontext(self._path / key)


def read_chunks(file: IO[bytes]) -> Iterator[bytes]:
    """Return an iterator over the rest of `file`, in chunks of 1 MiB."""
    return iter(lambda: file.read(1 << 20), b"")


def store_payload(objects: ObjectStore, key: str, frames: Sequence[Buffer]) -> dict[str, Any]:
    """Return a row's `content` and `object` values for `frames`.

    A large payload is written to `objects` under `key`.
    """
    if sum(map(len, frames)) <= MAX_INLINE_BYTES:
        return {"content": b"".join(frames), "object": None}
    objects.put(key, frames)
    return {"content": None, "object": key}


def load_payload(objects: ObjectStore, content: bytes | None, key: str | None) -> bytes:
    """Return the payload of a row whose `content` and `object` values came from `store_payload`."""
    return objects.get(key) if key else bytes(content or b"")
