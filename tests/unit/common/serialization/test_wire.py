import pickle
import subprocess
import sys
from collections import Counter, OrderedDict, defaultdict, namedtuple
from enum import IntEnum, StrEnum
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from msgspec import msgpack

from support.serialization_samples import ARRAYS, PANDAS, PANDAS_SCALARS, PLAIN
from wardstar.errors import InvalidInputError
from wardstar.serialization import wire

Point = namedtuple("Point", "x y")
Stage = IntEnum("Stage", "early late")
Sex = StrEnum("Sex", "female male")


def round_trip(value):
    """Return `value` after encoding and decoding, and assert that it encodes to the same bytes again."""
    message = wire.dumps(value)
    decoded = wire.decode(message)
    assert wire.dumps(decoded) == message
    return decoded


def build_tagged(kind, *parts):
    return [msgpack.Ext(int(wire._Kind[kind]), b""), *parts]


def build_raw_message(header, buffers=b""):
    packed = msgpack.encode(header)
    return len(packed).to_bytes(4, "little") + packed + bytes(-(4 + len(packed)) % 8) + buffers


def build_nested(depth, wrap):
    value = 0
    for _ in range(depth):
        value = wrap([value])
    return value


@pytest.mark.parametrize("name", PLAIN)
def test_plain_values_keep_their_types(name):
    decoded = round_trip(PLAIN[name])
    assert decoded == PLAIN[name]
    assert list(map(type, decoded)) == list(map(type, PLAIN[name]))


@pytest.mark.parametrize("name", ARRAYS)
def test_arrays_keep_their_shape_and_dtype(name):
    decoded = round_trip(ARRAYS[name])
    assert type(decoded) is np.ndarray
    np.testing.assert_array_equal(decoded, ARRAYS[name], strict=True)


@pytest.mark.parametrize("name", PANDAS)
def test_pandas_objects_keep_their_labels_and_dtypes(name):
    value = PANDAS[name]
    if isinstance(value, pd.Index):
        pd.testing.assert_index_equal(round_trip(value), value)
    elif isinstance(value, pd.Series):
        pd.testing.assert_series_equal(round_trip(value), value, check_exact=True)
    else:
        pd.testing.assert_frame_equal(round_trip(value), value, check_exact=True)


@pytest.mark.parametrize("value", PANDAS_SCALARS, ids=repr)
def test_pandas_scalars_round_trip(value):
    decoded = round_trip(value)
    assert type(decoded) is type(value) and str(decoded) == str(value)


@pytest.mark.parametrize("dtype", ["int64[pyarrow]", "Sparse[int64]"])
def test_unpreserved_column_dtypes_decode_as_numpy(dtype):
    pd.testing.assert_series_equal(round_trip(pd.Series([1, 0], dtype=dtype)), pd.Series([1, 0]))


def test_decoded_frame_is_writable():
    frame = round_trip(PANDAS["frame"])
    frame.iloc[0] = frame.iloc[2]
    assert frame.iloc[0].equals(frame.iloc[2])


def test_filtered_and_masked_values_are_not_serialized():
    frame = pd.DataFrame({"id": ["kept", "secret"], "visit": 1, "dose": pd.array([1, 0x5EC2E7], "Int64")})
    frame.loc[1, "dose"] = None
    assert b"secret" not in wire.dumps(frame.set_index(["id", "visit"])[:1])
    assert (0x5EC2E7).to_bytes(8, "little") not in wire.dumps(frame)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (Point(1, 2), (1, 2)),
        ({Point(9, 9), (1, 1)}, {(1, 1), (9, 9)}),
        (Counter("aab"), {"a": 2, "b": 1}),
        (Counter([1, 1]), {1: 2}),
        (OrderedDict(b=1), {"b": 1}),
        (defaultdict(list, a=[]), {"a": []}),
        (Stage.late, 2),
        (Sex.male, "male"),
        ({Sex.male: Stage.early}, {"male": 1}),
        (bytearray(b"ab"), b"ab"),
        (np.array([1, 2], "<u2").data, b"\1\0\2\0"),
        (memoryview(b"abcd")[::2], b"ac"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_subclass_decodes_as_its_builtin_type(value, expected):
    decoded = round_trip(value)
    assert decoded == expected and type(decoded) is type(expected)


_KEYS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary() | st.dates(),
    lambda inner: st.tuples(inner, inner) | st.frozensets(inner, max_size=3),
    max_leaves=4,
)


@given(
    st.recursive(_KEYS | st.sets(_KEYS), lambda inner: st.lists(inner) | st.dictionaries(_KEYS, inner), max_leaves=8)
)
def test_arbitrary_nested_values_round_trip(value):
    assert round_trip(value) == value


@given(st.lists(arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0)), max_size=3))
def test_arbitrary_arrays_round_trip(values):
    for decoded, value in zip(round_trip(values), values, strict=True):
        assert (decoded.dtype, decoded.shape, decoded.tobytes()) == (value.dtype, value.shape, value.tobytes())


def test_a_set_has_the_same_bytes_in_every_process():
    code = (
        "from wardstar.serialization import wire; print(wire.dumps({*'abcdef', frozenset('ghijkl'), b'x', b'y'}).hex())"
    )
    runs = [subprocess.check_output([sys.executable, "-c", code], env={"PYTHONHASHSEED": seed}) for seed in "12"]
    assert runs[0] == runs[1]


def test_arrays_are_not_copied():
    array = np.arange(1000.0)
    assert np.shares_memory(np.frombuffer(wire.encode(array)[1]), array)
    message = bytearray(wire.dumps([b"odd", array]))
    decoded = wire.decode(message)[1]
    assert np.shares_memory(decoded, np.frombuffer(message, np.uint8))
    assert decoded.flags.writeable and decoded.flags.aligned


@pytest.mark.parametrize(
    ("value", "expected_message"),
    [
        (object(), "object cannot be sent"),
        (print, "cannot be sent"),
        (Fraction(1, 3), "Fraction cannot be sent"),
        (msgpack.Ext(1, b""), "Ext cannot be sent"),
        (np.array([object()]), "object cannot be sent"),
        (pd.Series([object()]), "object cannot be sent"),
        (np.ma.masked_array([1], [True]), "filled"),
        (np.zeros(1, "i4,f8"), "tolist"),
        ("\ud800", "not valid Unicode"),
        ({"\ud800"}, "not valid Unicode"),
        (np.zeros(wire.MAX_MESSAGE_BYTES + 1, np.uint8), "at most 1 GiB"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_unserializable_value_is_rejected(value, expected_message):
    with pytest.raises(InvalidInputError, match=expected_message):
        wire.encode(value)


@pytest.mark.parametrize("wrap", [list, tuple, frozenset])
def test_depth_is_limited(wrap):
    assert round_trip(build_nested(wire.MAX_DEPTH, wrap)) == build_nested(wire.MAX_DEPTH, wrap)
    with pytest.raises(InvalidInputError, match="nested more than 64 deep"):
        wire.encode(build_nested(wire.MAX_DEPTH + 1, wrap))


def test_self_referential_value_is_rejected():
    loop = []
    loop.append(loop)
    with pytest.raises(InvalidInputError, match="nested"):
        wire.encode(loop)


def test_the_header_is_limited(monkeypatch):
    message = wire.dumps("x" * 200)
    monkeypatch.setattr(wire, "MAX_HEADER_BYTES", 100)
    with pytest.raises(InvalidInputError, match="use numpy arrays"):
        wire.encode("x" * 200)
    with pytest.raises(InvalidInputError, match="too large"):
        wire.decode(message)


def test_a_pickle_is_never_loaded(tmp_path):
    class Touch:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    pickled = pickle.dumps(Touch())
    assert round_trip(pickled) == pickled
    with pytest.raises(InvalidInputError):
        wire.encode(Touch())
    for message in (pickled, build_raw_message(build_tagged("ARRAY", "|O", [1]), pickled)):
        with pytest.raises(InvalidInputError):
            wire.decode(message)
    assert not (tmp_path / "ran").exists()


def test_truncated_message_is_rejected():
    message = wire.dumps({"a": np.arange(2), "b": b"12345678"})
    for length in range(len(message)):
        with pytest.raises(InvalidInputError):
            wire.decode(message[:length])


_DEEP_HEADER = b"\x91" * 100_000 + b"\0"
_ONE_INSTANT = build_tagged("ARRAY", "<M8[s]", [1])
MALFORMED = {
    "too deep": build_raw_message(build_nested(wire.MAX_DEPTH + 1, list)),
    "far too deep": len(_DEEP_HEADER).to_bytes(4, "little") + _DEEP_HEADER,
    "a list longer than the message": b"\5\0\0\0\xdd\xff\xff\xff\xff",
    "an unknown kind": build_raw_message([msgpack.Ext(99, b"")]),
    "an array longer than the message": build_raw_message(build_tagged("ARRAY", "<f8", [2**40])),
    "a negative length": build_raw_message(build_tagged("ARRAY", "<f8", [-1]), bytes(8)),
    "too many rows with no columns": build_raw_message(build_tagged("ARRAY", "<f8", [2**29, 0])),
    "too many object rows with no columns": build_raw_message(build_tagged("OBJECT_ARRAY", [2**40, 0], [])),
    "too many empty rows across arrays": build_raw_message([build_tagged("ARRAY", "<f8", [2**19, 0])] * 3),
    "a time unit divided by zero": build_raw_message(build_tagged("ARRAY", "<M8[s/0]", [0])),
    "records": build_raw_message(build_tagged("ARRAY", "<i4,O", [0])),
    "beyond Unicode": build_raw_message(build_tagged("ARRAY", "<U1", [1]), b"\xff" * 8),
    "keys with one hash": build_raw_message(
        build_tagged("SET", *(build_tagged("BIG_INTEGER", hex(n * (2**61 - 1))) for n in range(999)))
    ),
    "an empty column of very wide strings": build_raw_message(
        build_tagged("PANDAS", "periods", build_tagged("ARRAY", "<U500000000", [0]), "D")
    ),
    "a file for a time zone": build_raw_message(
        build_tagged("PANDAS", "zoned", _ONE_INSTANT, "dateutil/UTC"), bytes(8)
    ),
}


@pytest.mark.parametrize("name", MALFORMED)
def test_malformed_message_is_rejected(name):
    with pytest.raises(InvalidInputError):
        wire.decode(MALFORMED[name])
