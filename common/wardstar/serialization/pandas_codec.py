"""Conversion of pandas objects to and from a tag and serializable parts, preserving dtypes. Imported on first use."""

from collections.abc import Callable
from datetime import UTC, timedelta, timezone, tzinfo
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray

_MASKED_ARRAY_TYPES: dict[str, Any] = {
    "b": pd.arrays.BooleanArray,
    "f": pd.arrays.FloatingArray,
    "i": pd.arrays.IntegerArray,
    "u": pd.arrays.IntegerArray,
}
_FIXED_WIDTH_STRING_KINDS = "SU"
_PRESERVED_DTYPES = pd.CategoricalDtype | pd.StringDtype | pd.DatetimeTZDtype | pd.PeriodDtype | pd.IntervalDtype


def decompose_value(value: Any) -> tuple[Any, ...] | None:
    """Return a pandas object as a tuple of a tag and serializable parts, or None if `value` is not supported."""
    match value:
        case pd.DataFrame():
            return "frame", value.index, value.columns, *(_get_column_values(column) for _, column in value.items())
        case pd.Series():
            return "series", value.index, value.name, _get_column_values(value)
        case pd.MultiIndex():
            # Unused levels would disclose the labels of rows that were filtered out.
            used = value.remove_unused_levels()
            return "levels", list(used.names), list(used.levels), list(used.codes)
        case pd.Index():
            return "index", value.name, _get_column_values(value)
        case pd.Timestamp() | pd.Timedelta() | pd.Period() | pd.Interval():
            return "scalar", _get_column_values(pd.Index([value]))
        case ExtensionArray() if _has_preserved_dtype(value):
            return _decompose_column(value)
    return ("NA",) if value is pd.NA else ("NaT",) if value is pd.NaT else None


def build_value(tag: str, *parts: Any) -> Any:
    """Rebuild a pandas object from the `tag` and `parts` that `decompose_value` returned."""
    return _BUILDERS[tag](*parts)


def _get_column_values(column: Any) -> Any:
    """Return the column's extension array if its dtype is preserved, else a numpy array (Arrow or sparse dtypes)."""
    if _has_preserved_dtype(column.array):
        return column.array
    values = column.to_numpy()
    return values.astype(object) if values.dtype.kind in _FIXED_WIDTH_STRING_KINDS else values


def _has_preserved_dtype(array: Any) -> bool:
    return isinstance(array.dtype, _PRESERVED_DTYPES) or type(array) in _MASKED_ARRAY_TYPES.values()


def _decompose_column(column: Any) -> tuple[Any, ...]:
    dtype = column.dtype
    match dtype:
        case pd.CategoricalDtype():
            return "categorical", column.codes, column.categories, bool(column.ordered)
        case pd.StringDtype():
            return "text", column.to_numpy(object, na_value=None), dtype.na_value is pd.NA
        case pd.DatetimeTZDtype():
            return "zoned", column.tz_convert(None).to_numpy(), _serialize_time_zone(dtype.tz)
        case pd.PeriodDtype():
            return "periods", column.asi8, column.freqstr
        case pd.IntervalDtype():
            return "intervals", column.left, column.right, column.closed
    return "nullable", column.to_numpy(dtype.numpy_dtype, na_value=dtype.numpy_dtype.type(0)), column.isna()


def _serialize_time_zone(zone: tzinfo) -> str | timedelta:
    return getattr(zone, "key", None) or getattr(zone, "zone", None) or zone.utcoffset(None) or timedelta()


def _validate_column(values: Any) -> Any:
    if not isinstance(values, np.ndarray | ExtensionArray) or values.ndim != 1:
        raise TypeError("not a column")
    if isinstance(values, np.ndarray) and values.dtype.kind in _FIXED_WIDTH_STRING_KINDS:
        raise TypeError("fixed-width strings are rejected, since a cast would allocate their declared width")
    # pandas fails or computes wrong results on non-native byte order.
    return values.astype(values.dtype.newbyteorder("="), copy=False) if isinstance(values, np.ndarray) else values


def _validate_index(index: Any) -> Any:
    if not isinstance(index, pd.Index):
        raise TypeError("not an index")
    return index


def _build_index(name: Any, values: Any) -> Any:
    values = _validate_column(values)
    return pd.Index(values, dtype=values.dtype, name=name, tupleize_cols=False)


def _build_series(index: Any, name: Any, values: Any) -> Any:
    values = _validate_column(values)
    return pd.Series(values, _validate_index(index), values.dtype, name, copy=True)


def _build_frame(index: Any, names: Any, *columns: Any) -> Any:
    row_index = pd.RangeIndex(len(_validate_index(index)))
    frame = pd.DataFrame(
        {position: _build_series(row_index, None, values) for position, values in enumerate(columns)}, row_index
    )
    return frame.set_axis(index).set_axis(_validate_index(names), axis=1)


def _build_zoned_array(instants: Any, zone: str | timedelta) -> Any:
    # Resolve the name with zoneinfo, because pandas would open any file that the name points to.
    time_zone = ZoneInfo(zone) if isinstance(zone, str) else timezone(zone)
    return pd.DatetimeIndex(_validate_column(instants)).tz_localize(UTC).tz_convert(time_zone).array


_BUILDERS: dict[str, Callable[..., Any]] = {
    "frame": _build_frame,
    "series": _build_series,
    "index": _build_index,
    "levels": lambda names, levels, codes: pd.MultiIndex(
        [*map(_validate_index, levels)], [*map(_validate_column, codes)], names=names
    ),
    "scalar": lambda values: _build_index(None, values)[0],
    "NA": lambda: pd.NA,
    "NaT": lambda: pd.NaT,
    "categorical": lambda codes, levels, ordered: pd.Categorical.from_codes(
        _validate_column(codes), _validate_index(levels), ordered
    ),
    "text": lambda texts, is_nullable: pd.array(_validate_column(texts), "string" if is_nullable else "str"),
    "nullable": lambda values, mask: _MASKED_ARRAY_TYPES[values.dtype.kind](
        _validate_column(values), _validate_column(mask), copy=True
    ),
    "zoned": _build_zoned_array,
    "periods": lambda ordinals, step: pd.PeriodIndex.from_ordinals(_validate_column(ordinals), freq=step).array,
    "intervals": lambda left, right, closed: pd.arrays.IntervalArray.from_arrays(
        _validate_index(left), _validate_index(right), closed
    ),
}
