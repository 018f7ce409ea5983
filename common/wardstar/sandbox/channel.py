"""Length-prefixed messages over a byte stream."""

import os
import struct
from typing import IO

MAX_REPLY_BYTES = 1 << 30
_LENGTH_PREFIX = struct.Struct("<Q")


class MessageTooLargeError(Exception):
    """A message's length prefix exceeds the reader's limit."""


def write_message(stream: IO[bytes], message: bytes) -> None:
    """Write `message` with its length prefix, and flush `stream`."""
    stream.write(_LENGTH_PREFIX.pack(len(message)))
    stream.write(message)
    stream.flush()


def read_message(stream: IO[bytes], max_bytes: int | None = None) -> bytes:
    """Read one message from `stream`.

    Raise MessageTooLargeError if it is longer than `max_bytes`, and EOFError if the stream ends first.
    """
    (length,) = _LENGTH_PREFIX.unpack(_read_exactly(stream, _LENGTH_PREFIX.size))
    if max_bytes is not None and length > max_bytes:
        raise MessageTooLargeError
    return _read_exactly(stream, length)


def _read_exactly(stream: IO[bytes], length: int) -> bytes:
    content = stream.read(length)
    if len(content) < length:
        raise EOFError
    return content


class Channel:
    """The child's end of the message stream."""

    def __init__(self, reader: IO[bytes], writer: IO[bytes]) -> None:
        self._reader, self._writer = reader, writer

    def receive(self) -> bytes:
        """Return the parent's next message, or exit the process if the parent has disconnected."""
        try:
            return read_message(self._reader)
        except EOFError, ConnectionError:
            os._exit(0)

    def send(self, message: bytes) -> None:
        """Send `message` to the parent, or exit the process if the parent has disconnected."""
        try:
            write_message(self._writer, message)
        except ConnectionError:
            os._exit(0)
