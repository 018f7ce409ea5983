"""Atomic, durable file writes with owner-only permissions, and directory locks."""

import os
import secrets
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO
lazy import fcntl

from wardstar.errors import WardstarError

Buffer = bytes | bytearray | memoryview

MAX_INLINE_BYTES = 1 << 17
"""The largest payload stored in a database row. A larger one gets a file, because a row is written twice."""


def write_atomically(path: Path, frames: Iterable[Buffer], mode: int = 0o600, *, replace: bool = True) -> None:
    """Write `frames` to `path` atomically and sync it to disk, creating missing parent directories.

    If `replace` is false, an existing file is left unchanged, so the first of several writers wins.
    """
    create_private_directory(path.parent)
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with open(temporary_path, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.writelines(frames)
            file.flush()
            os.fsync(file.fileno())
        if replace:
            temporary_path.replace(path)
        else:
            with suppress(FileExistsError):
                path.hardlink_to(temporary_path)
    finally:
        temporary_path.unlink(missing_ok=True)
    sync_directory(path.parent)


def create_private_directory(directory: Path) -> None:
    """Create `directory` and any missing parents durably, with mode 0700. Leave an existing one unchanged."""
    if not directory.is_dir():
        create_private_directory(directory.parent)
        directory.mkdir(mode=0o700, exist_ok=True)
        sync_directory(directory.parent)


def check_disk_space(directory: Path) -> None:
    """Raise OSError if 1 MiB cannot be written to `directory` or to the system's temporary directory."""
    for location in (directory, None):
        with tempfile.TemporaryFile(dir=location) as probe_file:
            probe_file.write(bytes(1 << 20))


def lock_directory(directory: Path) -> IO[bytes]:
    """Take an exclusive lock on `directory`, held until the returned file is closed.

    Raise WardstarError if another process holds it.
    """
    file = (directory / "lock").open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise WardstarError(f"another process is serving {directory}; stop it first") from None
    return file


def sync_directory(directory: Path) -> None:
    """Flush the entries of `directory` to disk. Do nothing on a non-POSIX system."""
    if os.name == "posix":
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
