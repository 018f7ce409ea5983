"""Values and documents of every supported type, used as test cases and as fuzzer seeds."""

from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal

import numpy as np
import pandas as pd

PLAIN = {
    "scalars": [None, True, 0, -1, 2**63 - 1, -(2**63), 1.5, float("inf"), "", "größe 🙂"],
    "big integers": [2**63, -(2**63) - 1, 10**40],
    "bytes": [b"", b"\0\xff", b"12345678", b"123456789"],
    "tuples": ((), (1, ("a", [2]))),
    "sets": [set(), {3, "a", b"b", b"c", (1, 2), None}, frozenset({frozenset({1}), frozenset()})],
    "dicts": [{}, {"b": 1, "a": {"c": []}}, {1: "a", (1, 2): "b", None: 0, frozenset({1}): b"x"}],
    "times": [
        date(2024, 2, 29),
        datetime(2024, 2, 29, 1, 2, 3, 4),
        datetime(2024, 1, 1, tzinfo=UTC),
        datetime(2024, 1, 1, tzinfo=timezone(timedelta(hours=5, minutes=30))),
        timedelta(days=-1, microseconds=1),
    ],
    "decimals": [Decimal("0.10"), Decimal("-1E+30")],
    "numpy scalars": [
        *(kind(3) for kind in (np.bool_, np.int8, np.uint64, np.float16, np.float32, np.float64, np.complex64)),
        np.str_("é"),
        np.str_(""),
        np.bytes_(b"a"),
        np.datetime64("2024-01-01"),
        np.timedelta64(3, "h"),
    ],
}

_MATRIX = np.arange(12.0).reshape(3, 4)
ARRAYS = {
    "matrix": _MATRIX,
    "transposed": _MATRIX.T,
    "strided": _MATRIX[::-1, ::2],
    "broadcast": np.broadcast_to(np.int16(7), (2, 3)),
    "empty": np.empty(0, np.int32),
    "no rows": np.empty((0, 5)),
    "no columns": np.empty((5, 0)),
    "0-d": np.array(2.5),
    "big-endian": np.arange(5, dtype=">i4"),
    "big-endian text": np.array(["a", "🙂b"], ">U2"),
    "not finite": np.array([np.nan, -np.inf, -0.0], np.float32),
    "truth": np.array([True, False, True]),
    "complex": np.array([1 + 2j]),
    "byte strings": np.array([b"a", b"bcd"]),
    "days": np.array(["2024-01-01", "NaT"], "M8[D]"),
    "quarter hours": np.array([1, 2], "m8[15m]"),
    "objects": np.array([[1, "a"], [None, 2.5]], object),
    "ragged": np.array([[1], [2, 3]], object),
    "0-d object": np.array(None, object),
}

_PATIENTS = pd.DataFrame(
    {
        "age": [41, 67, 80],
        "weight": [70.5, np.nan, 55.0],
        "name": ["a", None, "ç"],
        "notes": pd.Series(["x", "y", "z"], dtype=object),
        "code": pd.array(["I10", None, "E11"], "string"),
        "stage": pd.Categorical(["late", None, "early"], ["early", "middle", "late"], ordered=True),
        "visits": pd.array([2**60 + 1, None, 3], "Int64"),
        "smoker": pd.array([True, None, False], "boolean"),
        "dose": pd.array([0.5, None, 1], "Float32"),
        "born": pd.to_datetime(["1980-01-01", None, "1944-06-06"]),
        "seen": pd.to_datetime(["2024-03-31 00:30", None, "2024-03-31 01:30"], utc=True).tz_convert("Europe/Berlin"),
        "stay": pd.to_timedelta(["1 day", None, "1ns"]),
        "month": pd.PeriodIndex(["2024-01", None, "2024-03"], freq="M"),
    }
)
PANDAS = {
    "frame": _PATIENTS,
    "no rows": _PATIENTS[:0],
    "no columns": _PATIENTS[[]],
    "nothing": pd.DataFrame(),
    "repeated labels": pd.DataFrame([[1, 2.0], [3, 4.0]], ["a", "a"], ["x", "x"]),
    "two levels of rows": _PATIENTS.set_index(["stage", "born"])[["age"]],
    "two levels of columns": _PATIENTS.groupby("smoker")[["age", "weight"]].agg(["mean", "count"]),
    "one level": pd.Series([1], pd.MultiIndex.from_tuples([("a",)], names=["only"])),
    "series": _PATIENTS.set_index("name")["visits"],
    "histogram": pd.cut(_PATIENTS["age"], [0, 50, 100]).value_counts(),
    "summary": _PATIENTS[["age", "weight"]].describe(),
    "index of tuples": pd.Index([(1, 2), (3, 4)], tupleize_cols=False, name="pair"),
}
PANDAS_SCALARS = [
    pd.NA,
    pd.NaT,
    pd.Timestamp("2024-01-01 00:00:00.000000001"),
    pd.Timestamp("2024-01-01", tz="UTC"),
    pd.Timestamp("2024-01-01T00:00+05:30"),
    pd.Timedelta(1),
    pd.Period("2024Q1"),
    pd.Interval(0, 50),
]

ANALYSES = [
    {"method": "count", "privacy": "exact"},
    {
        "method": "mean",
        "dataset": "heart",
        "sites": ["berlin", "lyon"],
        "patient": "id",
        "where": {"age": {"at_least": 40, "below": 90}, "sex": "female", "ward": ["a", "b"], "x": {"none_of": 1}},
        "variables": {
            "age": {"range": [18, 100], "outside": "missing", "missing": [0]},
            "sex": {"levels": ["female", "male"]},
        },
        "params": {"column": "age"},
        "privacy": {"epsilon": 1.0, "delta": 1e-6, "noise_by": "sites"},
        "rows_per_patient": 3,
        "study": "abc",
        "purpose": "Größe",
        "deadline": 60,
        "dropouts": 1,
    },
    {
        "method": "star",
        "params": {
            "script": "import flame\n",
            "settings": {"data_type": "fhir", "query": "Patient", "epsilon": 1, "sensitivity": 1, "max_rounds": 2},
        },
        "privacy": {"epsilon": 2},
    },
]
STUDY = {
    "purpose": "Ages",
    "ethics": "EC-17",
    "expires": "2090-12-31",
    "columns": ["age", "sex"],
    "privacy": {"epsilon": 2, "delta": 1e-6},
}
