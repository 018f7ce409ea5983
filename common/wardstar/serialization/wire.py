"""The serialization format of all values sent between parties. Decoding never executes code.

A message is a little-endian 32-bit length, that many bytes of MessagePack, and then the raw bytes of each array in
order, aligned to eight bytes. A type that MessagePack lacks is encoded as a list whose first element is an extension
marker. A subclass is decoded as its built-in base type. A decoded value encodes to the same bytes again, which replay
depends on.
"""

import math
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from datetime import date, datetime, timedelta
from decimal import Decimal
from enum import IntEnum
from functools import lru_cache
from itertools import takewhile
from typing import Any

import numpy as np
from blake3 import blake3
from msgspec import Raw, msgpack

from wardstar.errors import InvalidInputError
lazy from wardstar.serialization import pandas_codec

MAX_DEPTH = 64
MAX_HEADER_BYTES = 1 << 28
MAX_MESSAGE_BYTES = 1 << 30
MAX_EMPTY_ROWS = 1 << 20
"""The limit on rows of zero-column arrays, which occupy no bytes whatever length they declare."""

Buffer = bytes | bytearray | memoryview
Frames = list[Buffer]
"""A message as a list of buffers, so that large arrays are never copied into one byte string."""


class _Kind(IntEnum):
    TUPLE = 1
    SET = 2
    MAPPING = 3
    BIG_INTEGER = 4
    BYTES = 5
    ARRAY = 6
    SCALAR = 7
    OBJECT_ARRAY = 8
    DATE = 9
    DATETIME = 10
    TIMEDELTA = 11
    DECIMAL = 12
    FROZEN_SET = 13
    PANDAS = 14


_PRIMITIVE_TYPES = frozenset({type(None), bool, float, str})
_STRING_TYPES = frozenset({str})
_ARRAY_KINDS = "biufcmMSU"
_DTYPE_PATTERN = re.compile(r"[<>|](?:[biufcSU][1-9][0-9]{0,8}|[mM]8(?:\[(?:[1-9][0-9]{0,8})?[A-Za-z]{1,2}\])?)")
_MAX_EQUAL_HASHES = 256


def encode(value: object) -> Frames:
    """Serialize `value` to frames that reference its arrays without copying contiguous ones.

    Raise InvalidInputError if it has an unsupported type or exceeds a depth or size limit.
    """
    writer = _Writer()
    try:
        header = msgpack.encode(writer.pack_value(value, 0))
    except UnicodeEncodeError:
        raise InvalidInputError("text that is not valid Unicode cannot be sent; send bytes") from None
    if len(header) > MAX_HEADER_BYTES:
        raise InvalidInputError(
            f"a message holds at most {MAX_HEADER_BYTES >> 20} MiB outside arrays; use numpy arrays"
        )
    frames: Frames = [len(header).to_bytes(4, "little") + header + _make_padding(4 + len(header))]
    for buffer in writer.buffers:
        frames += filter(len, (buffer, _make_padding(len(buffer))))
    if count_bytes(frames) > MAX_MESSAGE_BYTES:
        raise InvalidInputError(f"a message holds at most {MAX_MESSAGE_BYTES >> 30} GiB; send less in a round")
    return frames


def dumps(value: object) -> bytes:
    """Serialize `value` to a single byte string."""
    return b"".join(encode(value))


def decode(message: Buffer) -> Any:
    """Deserialize `message`. Arrays are views of it, and are writable if it is.

    Raise InvalidInputError if it is malformed or exceeds a limit.
    """
    view = memoryview(message)
    end = 4 + int.from_bytes(view[:4], "little")
    if end > min(len(view), 4 + MAX_HEADER_BYTES):
        raise InvalidInputError("the message is truncated or too large")
    reader = _Reader(view[end + -end % 8 :])
    try:
        return reader.unpack_value(msgpack.decode(view[4:end]), 0)
    except InvalidInputError, MemoryError:
        raise
    except Exception as error:  # numpy and pandas raise many exception types for invalid input.
        raise InvalidInputError(f"the message is malformed ({type(error).__name__})") from error


def count_bytes(frames: Iterable[Buffer]) -> int:
    """Return the total length of `frames` in bytes."""
    return sum(map(len, frames))


def compute_digest(frames: Iterable[Buffer]) -> bytes:
    """Return the BLAKE3 digest of the concatenated `frames`."""
    hasher = blake3()  # Every site hashes every broadcast, and BLAKE3 is several times as fast as SHA-256.
    for frame in frames:
        hasher.update(frame)
    return hasher.digest()


def _make_padding(length: int) -> bytes:
    return bytes(-length % 8)


def _make_marker(kind: _Kind) -> msgpack.Ext:
    return msgpack.Ext(int(kind), b"")


def _to_builtin(value: Any) -> Any:
    """Return the built-in value of an enum member or other non-numpy subclass of int, float or str, else `value`."""
    if isinstance(value, np.generic) or not isinstance(value, int | float | str) or isinstance(value, bool):
        return value
    return str.__str__(value) if isinstance(value, str) else int(value) if isinstance(value, int) else float(value)


class _Writer:
    def __init__(self) -> None:
        self.buffers: list[Buffer] = []

    def pack_value(self, value: Any, depth: int) -> Any:
        if type(value) in _PRIMITIVE_TYPES or (type(value) is int and -(2**63) <= value < 2**63):
            return value
        if depth >= MAX_DEPTH:
            raise InvalidInputError(f"a value nested more than {MAX_DEPTH} deep cannot be sent; flatten it")
        if isinstance(value, list):
            return [self.pack_value(item, depth + 1) for item in value]
        if isinstance(value, dict) and _STRING_TYPES.issuperset(map(type, value)):
            return {key: self.pack_value(item, depth + 1) for key, item in value.items()}
        if isinstance(value, dict) and _STRING_TYPES.issuperset(map(type, keys := list(map(_to_builtin, value)))):
            return self.pack_value(dict(zip(keys, value.values(), strict=True)), depth)
        if isinstance(value, set | frozenset):
            return self._pack_set(value, depth)
        if (builtin := _to_builtin(value)) is not value:
            return self.pack_value(builtin, depth)
        kind, parts = self._decompose_value(value)
        return [_make_marker(kind), *(self.pack_value(part, depth + 1) for part in parts)]

    def _pack_set(self, items: set[Any] | frozenset[Any], depth: int) -> list[Any]:
        """Pack a set sorted by the encoded bytes of its items, an order that is the same in every process."""
        encoded_items = []
        for item in items:
            writer = _Writer()
            encoded_items.append((msgpack.encode(writer.pack_value(item, depth + 1)), list(map(bytes, writer.buffers))))
        encoded_items.sort()
        self.buffers += (buffer for _, buffers in encoded_items for buffer in buffers)
        kind = _Kind.SET if isinstance(items, set) else _Kind.FROZEN_SET
        return [_make_marker(kind), *(Raw(packed) for packed, _ in encoded_items)]

    def _decompose_value(self, value: Any) -> tuple[_Kind, Iterable[Any]]:
        match value:
            case np.ndarray() if "numpy.ma" in sys.modules and isinstance(value, np.ma.MaskedArray):
                raise InvalidInputError("a masked array cannot be sent; send its `.filled()` and its `.mask`")
            case np.ndarray() if value.dtype.kind == "O":
                return _Kind.OBJECT_ARRAY, (list(value.shape), list(value.flat))
            case np.ndarray() | np.generic() if value.dtype.kind in _ARRAY_KINDS:
                array = np.asarray(value, order="C")
                self.buffers.append(array.reshape(-1).view(np.uint8).data)
                kind = _Kind.ARRAY if isinstance(value, np.ndarray) else _Kind.SCALAR
                return kind, (array.dtype.str, list(array.shape))
            case np.ndarray() | np.generic():
                raise InvalidInputError(f"an array of {value.dtype} cannot be sent; send its `.tolist()`")
            case bytes() | bytearray() | memoryview():
                view = memoryview(value)
                self.buffers.append(view.cast("B") if view.c_contiguous and view.nbytes else bytes(view))
                return _Kind.BYTES, (view.nbytes,)
            case tuple():
                return _Kind.TUPLE, value
            case dict():
                return _Kind.MAPPING, (list(value), list(value.values()))
            case int():
                return _Kind.BIG_INTEGER, (hex(value),)
            case Decimal():
                return _Kind.DECIMAL, (str(value),)
        # Check pandas before dates, because its higher-precision types subclass them.
        if "pandas" in sys.modules and (parts := pandas_codec.decompose_value(value)):
            return _Kind.PANDAS, parts
        match value:
            case datetime() | date():
                return _Kind.DATETIME if isinstance(value, datetime) else _Kind.DATE, (value.isoformat(),)
            case timedelta():
                return _Kind.TIMEDELTA, (value.days, value.seconds, value.microseconds)
        raise InvalidInputError(
            f"a {type(value).__name__} cannot be sent between parties; "
            "use numbers, text, bytes, lists, tuples, dicts, numpy arrays or pandas frames"
        )


class _Reader:
    def __init__(self, buffers: memoryview) -> None:
        self._remaining = buffers
        self._empty_row_count = 0

    def unpack_value(self, value: Any, depth: int) -> Any:
        if type(value) in _PRIMITIVE_TYPES or type(value) is int:
            return value
        if depth >= MAX_DEPTH:
            raise ValueError("nested too deep")
        if isinstance(value, dict) and _STRING_TYPES.issuperset(map(type, value)):
            return {key: self.unpack_value(item, depth + 1) for key, item in value.items()}
        if not isinstance(value, list):
            raise TypeError("unknown value")
        if not value or not isinstance(value[0], msgpack.Ext):
            return [self.unpack_value(item, depth + 1) for item in value]
        return self._build_value(_Kind(value[0].code), [self.unpack_value(part, depth + 1) for part in value[1:]])

    def _build_value(self, kind: _Kind, parts: list[Any]) -> Any:
        match kind:
            case _Kind.ARRAY:
                return self._read_array(*parts)
            case _Kind.SCALAR:
                return self._read_array(*parts)[()]
            case _Kind.OBJECT_ARRAY:
                shape, items = parts
                return np.fromiter(_require_type(list, items), dtype=object).reshape(self._validate_shape(shape))
            case _Kind.BYTES:
                return bytes(self._read_bytes(*parts))
        return _BUILDERS[kind](*parts)

    def _read_array(self, dtype_name: str, shape: list[int]) -> Any:
        dtype = _parse_dtype(dtype_name)
        content = self._read_bytes(math.prod(self._validate_shape(shape)) * dtype.itemsize)
        if dtype.kind == "U" and np.frombuffer(content, f"{dtype.byteorder}u4").max(initial=0) > sys.maxunicode:
            raise ValueError("a string array holds an invalid code point")
        return np.frombuffer(content, dtype).reshape(shape)

    def _validate_shape(self, shape: list[int]) -> list[int]:
        if len(_require_type(list, shape)) > 64 or not all(0 <= _require_type(int, length) < 2**63 for length in shape):
            raise ValueError("invalid array shape")
        if 0 in shape[1:]:
            self._empty_row_count += math.prod(takewhile(bool, shape))
            if self._empty_row_count > MAX_EMPTY_ROWS:
                raise InvalidInputError(f"a message holds at most {MAX_EMPTY_ROWS:,} rows of arrays with no columns")
        return shape

    def _read_bytes(self, length: int) -> memoryview:
        if not 0 <= length <= len(self._remaining):
            raise ValueError(f"cannot read {length} bytes from the remaining {len(self._remaining)}")
        content, self._remaining = self._remaining[:length], self._remaining[length + -length % 8 :]
        return content


def _require_type(expected_type: type, value: Any) -> Any:
    if type(value) is not expected_type:
        raise TypeError(f"not a {expected_type.__name__}")
    return value


@lru_cache(maxsize=256)
def _parse_dtype(name: str) -> np.dtype[Any]:
    # numpy's parser accepts far more, and crashes the process on a name such as `<M8[s/0]`.
    if not _DTYPE_PATTERN.fullmatch(name):
        raise TypeError("unknown array type")
    return np.dtype(name)


def _limit_hash_collisions(keys: Sequence[Any]) -> Sequence[Any]:
    """Return `keys` unless too many share a hash, which would make building a dict or set take quadratic time."""
    if len(keys) > _MAX_EQUAL_HASHES and max(Counter(map(hash, keys)).values()) > _MAX_EQUAL_HASHES:
        raise InvalidInputError(f"more than {_MAX_EQUAL_HASHES} keys have the same hash; use text for keys")
    return keys


_BUILDERS: dict[_Kind, Callable[..., Any]] = {
    _Kind.TUPLE: lambda *items: items,
    _Kind.SET: lambda *items: set(_limit_hash_collisions(items)),
    _Kind.FROZEN_SET: lambda *items: frozenset(_limit_hash_collisions(items)),
    _Kind.MAPPING: lambda keys, values: dict(
        zip(_limit_hash_collisions(_require_type(list, keys)), _require_type(list, values), strict=True)
    ),
    _Kind.BIG_INTEGER: lambda text: int(text, 16),
    _Kind.DATE: date.fromisoformat,
    _Kind.DATETIME: datetime.fromisoformat,
    _Kind.TIMEDELTA: timedelta,
    _Kind.DECIMAL: lambda text: Decimal(_require_type(str, text)),
    _Kind.PANDAS: lambda *parts: pandas_codec.build_value(*parts),
}
