"""Storage of researchers' input files, private to each sender and retained only while an analysis may need them."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryFile

from blake3 import blake3

from wardstar.engine.uploads import MAX_BYTES, format_reference, iter_file_params
from wardstar.errors import InvalidInputError
from wardstar.spec.analysis import Analysis
from wardstar_hub.errors import ContentTooLargeError
from wardstar_hub.store.objects import ObjectStore, read_chunks

MAX_BYTES_PER_SENDER = 4 * MAX_BYTES
"""The limit on the total size of one sender's stored files."""
UNUSED_RETENTION_SECONDS = 3600


class PendingUpload:
    """An upload in progress. It uses an unnamed temporary file, so a crash leaves nothing behind."""

    def __init__(self, directory: Path, max_bytes: int) -> None:
        self.file = TemporaryFile(dir=directory)  # noqa: SIM115
        self.hasher = blake3()
        self.size = 0
        self._max_bytes = max_bytes

    def append_chunk(self, chunk: bytes) -> None:
        """Write and hash `chunk`. Raise ContentTooLargeError if the upload exceeds its limit."""
        self.size += len(chunk)
        _check_upload_size(self.size, self._max_bytes)
        self.file.write(chunk)
        self.hasher.update(chunk)

    def close(self) -> None:
        """Discard the temporary file."""
        self.file.close()


class UploadStore:
    """Stores uploaded files by sender and by reference, which is a content hash."""

    def __init__(self, objects: ObjectStore, directory: Path) -> None:
        self._objects = objects
        self._directory = directory

    def begin_upload(self, sender: str, reference: str) -> PendingUpload:
        """Return a pending upload that is limited to the sender's remaining quota."""
        return PendingUpload(self._directory, self._get_available_bytes(sender, reference))

    def commit_upload(self, sender: str, reference: str, pending_upload: PendingUpload) -> None:
        """Store `pending_upload` under `reference`.

        Raise InvalidInputError if its hash differs, and ContentTooLargeError if it exceeds the sender's quota.
        """
        if format_reference(pending_upload.hasher) != reference:
            raise InvalidInputError(
                f"the body's hash is {format_reference(pending_upload.hasher)}; send it under that name"
            )
        _check_upload_size(pending_upload.size, self._get_available_bytes(sender, reference))
        pending_upload.file.seek(0)
        self._objects.put(f"uploads/{sender}/{reference}", read_chunks(pending_upload.file))

    def require_files(self, sender: str, analysis: Analysis) -> list[str]:
        """Return the references of the analysis's files. Raise InvalidInputError if `sender` has not uploaded one."""
        required_files = dict(iter_file_params(analysis))
        stored_files = self._objects.list_objects(f"uploads/{sender}") if required_files else {}
        for name, reference in required_files.items():
            if reference not in stored_files:
                hint = "use the client, or send it to PUT /v1/uploads/{reference} and write its reference here"
                raise InvalidInputError.for_field(f"params.{name}", f"the hub does not have this file; {hint}")
        return list(required_files.values())

    @contextmanager
    def open_files(self, sender: str, analysis: Analysis) -> Iterator[dict[str, Path]]:
        """Yield the local paths of the analysis's files, by reference."""
        with ExitStack() as exit_stack:
            yield {
                reference: exit_stack.enter_context(self._objects.open_as_path(f"uploads/{sender}/{reference}"))
                for reference in self.require_files(sender, analysis)
            }

    def delete_expired_uploads(self, is_needed: Callable[[str, str], bool]) -> None:
        """Delete uploads older than UNUSED_RETENTION_SECONDS, unless `is_needed(sender, reference)` is true."""
        for relative_key, object_info in self._objects.list_objects("uploads").items():
            sender, _, reference = relative_key.partition("/")
            if time.time() > object_info.modified_at + UNUSED_RETENTION_SECONDS and not is_needed(sender, reference):
                self._objects.delete_object(f"uploads/{relative_key}")

    def _get_available_bytes(self, sender: str, reference: str) -> int:
        stored_files = self._objects.list_objects(f"uploads/{sender}")
        used_bytes = sum(object_info.size for other, object_info in stored_files.items() if other != reference)
        return min(MAX_BYTES, MAX_BYTES_PER_SENDER - used_bytes)


def _check_upload_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        limits = f"{MAX_BYTES >> 30} GiB, and all your files {MAX_BYTES_PER_SENDER >> 30} GiB"
        raise ContentTooLargeError(f"a file may be at most {limits}; unused ones are deleted after an hour")
