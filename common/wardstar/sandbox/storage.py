"""Detection of the changes that a script made to its working copy of persistent storage.

The hub and the nodes commit only these changes, so that concurrent scripts do not lose each other's files. Only regular
files count, and no symlink is followed, because a script could point one at its host's files.
"""

import errno
import os
import stat
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

type VersionFunction[Version] = Callable[[Path, os.stat_result], Version]
"""Maps a file's full path and status to a value that changes when the file does."""

_DISK_ERRNOS = errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EROFS


@dataclass(frozen=True)
class FileWrite:
    """A file that the script created or modified. `path` is relative to the working copy."""

    path: Path
    parent_descriptor: int
    """A descriptor of the file's directory, which is valid until the iteration continues."""


@dataclass(frozen=True)
class FileDeletion:
    """A file that the script deleted, or replaced with anything but a regular file."""

    path: Path


def list_file_versions[Version](directory: Path, get_version: VersionFunction[Version]) -> dict[Path, Version]:
    """Return the version of each regular file under `directory`, by relative path."""
    return {path: version for path, version, _ in _iter_regular_files(directory, get_version)}


def iter_changes[Version](
    directory: Path, baseline: Mapping[Path, Version], get_version: VersionFunction[Version]
) -> Iterator[FileWrite | FileDeletion]:
    """Yield the writes and then the deletions in `directory` since `list_file_versions` returned `baseline`."""
    unseen_versions = dict(baseline)
    for path, version, parent_descriptor in _iter_regular_files(directory, get_version):
        if unseen_versions.pop(path, None) != version:
            yield FileWrite(path, parent_descriptor)
    yield from map(FileDeletion, unseen_versions)


def is_disk_error(error: BaseException) -> bool:
    """Return whether the disk caused `error`, as opposed to a script's file names, nesting or permissions."""
    return isinstance(error, OSError) and error.errno in _DISK_ERRNOS


def _iter_regular_files[Version](
    directory: Path, get_version: VersionFunction[Version]
) -> Iterator[tuple[Path, Version, int]]:
    if not directory.exists():
        return
    # Walk by file descriptor, so that no symlinked directory is entered even if the script is still running.
    for parent, _, names, parent_descriptor in os.fwalk(directory):
        for path in (Path(parent, name) for name in names):
            try:
                file_stat = path.lstat()
            except OSError as error:
                if is_disk_error(error):
                    raise
                continue
            if stat.S_ISREG(file_stat.st_mode):
                yield path.relative_to(directory), get_version(path, file_stat), parent_descriptor
