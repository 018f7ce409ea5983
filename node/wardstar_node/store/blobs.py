"""Storage for payloads that are too large for a database row, in one directory per analysis."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from wardstar.errors import RefusalCode, SiteRefusedError
from wardstar.filesystem import MAX_INLINE_BYTES, create_private_directory, sync_directory
from wardstar.serialization import wire

BlobReference = bytes | str
"""The value stored in a row: a small payload itself, or the name and digest of its file."""

_sync_content = getattr(os, "fdatasync", os.fsync)  # macOS has no fdatasync.


class BlobStore:
    """Payload files, addressed by analysis id and name."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def get_path(self, analysis_id: str, name: str) -> Path:
        """Return the path of the analysis's file `name`, which need not exist."""
        return self._directory / analysis_id / name

    def put(self, analysis_id: str, name: str, frames: Sequence[wire.Buffer]) -> BlobReference:
        """Return a small payload as bytes. Write a larger one durably to the file `name` and return its reference.

        The file is overwritten in place, which takes half the time of creating one, so no row may still refer to
        `name`.
        """
        if fits_in_row(frames):
            return b"".join(frames)
        create_private_directory((path := self.get_path(analysis_id, name)).parent)
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.writelines(frames)
            if file.tell() < path.stat().st_size:
                file.truncate()
            file.flush()
            _sync_content(file.fileno())
        sync_directory(path.parent)
        return _format_reference(name, frames)

    def get(self, analysis_id: str, reference: BlobReference) -> bytes:
        """Return the payload of `reference`, or raise SiteRefusedError if its file does not match the digest."""
        if isinstance(reference, bytes):
            return reference
        content = self.get_path(analysis_id, name := get_blob_file_name(reference)).read_bytes()
        if _format_reference(name, [content]) != reference:
            raise SiteRefusedError(
                RefusalCode.ANSWER_GONE, f"{self.get_path(analysis_id, name)} does not match its recorded digest"
            )
        return content

    def delete_files(self, analysis_id: str, name: str | None = None) -> None:
        """Delete the analysis's file `name`, or all of its files if `name` is None."""
        if name:
            self.get_path(analysis_id, name).unlink(missing_ok=True)
        else:
            shutil.rmtree(self._directory / analysis_id, ignore_errors=True)

    def list_analysis_ids(self) -> list[str]:
        """Return the ids of the analyses that have a directory in this store."""
        return [path.name for path in self._directory.glob("*")]


def fits_in_row(frames: Sequence[wire.Buffer]) -> bool:
    """Return whether the payload is small enough to be stored without a file."""
    return wire.count_bytes(frames) <= MAX_INLINE_BYTES


def get_blob_file_name(reference: str) -> str:
    """Return the file name in a `name digest` reference."""
    return reference.partition(" ")[0]


def _format_reference(name: str, frames: Sequence[wire.Buffer]) -> str:
    return f"{name} {wire.compute_digest(frames).hex()}"
