"""Capture of a child's stdout and stderr."""

import codecs
import os
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from wardstar.errors import SandboxError

HEAD_BYTES = 4 << 20
TAIL_BYTES = 64 << 10


class OutputCapture:
    """A copier of one child's output to a log file and, if `echo` is set, to stderr.

    The log receives the first HEAD_BYTES and the last TAIL_BYTES, which is where a traceback appears.
    """

    def __init__(self, log: Path | None, echo: bool) -> None:
        self._log_path, self._echo = log, echo
        self._reader_thread: threading.Thread | None = None
        try:
            if log:
                log.parent.mkdir(parents=True, exist_ok=True)
                os.close(os.open(log, os.O_WRONLY | os.O_CREAT, 0o600))
        except OSError as error:
            raise SandboxError(f"cannot write the log {log} ({error.strerror}); check the path") from None

    def start(self, chunks: Iterable[bytes]) -> None:
        """Start a background thread that copies `chunks`."""
        self._reader_thread = threading.Thread(
            target=self._copy_chunks, args=(chunks,), name="sandbox-output", daemon=True
        )
        self._reader_thread.start()

    def join(self) -> None:
        """Wait up to 5 seconds for the background thread to finish."""
        if self._reader_thread:
            self._reader_thread.join(timeout=5)

    def _copy_chunks(self, chunks: Iterable[bytes]) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        remaining_bytes, tail = HEAD_BYTES, b""
        for chunk in chunks:
            if self._echo:
                with suppress(OSError, ValueError):
                    print(decoder.decode(chunk), end="", file=sys.stderr, flush=True)
            self._append_to_log(chunk[: max(remaining_bytes, 0)])
            tail = (tail + chunk[max(remaining_bytes, 0) :])[-TAIL_BYTES:]
            remaining_bytes -= len(chunk)
        if omitted_bytes := max(-remaining_bytes - len(tail), 0):
            self._append_to_log(f"\n[{omitted_bytes:,} bytes of output left out]\n".encode())
        self._append_to_log(tail)

    def _append_to_log(self, content: bytes) -> None:
        if self._log_path and content:
            # Ignore write errors, so that a full disk cannot leave the child blocked on its pipe.
            with suppress(OSError), self._log_path.open("ab") as file:
                file.write(content)
