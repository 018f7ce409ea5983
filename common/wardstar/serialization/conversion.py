"""Conversion of a decoded, untrusted value to a declared type, with msgspec. Arrays are never copied."""

from functools import cache
from typing import Any, TypeVar, Union, get_args, get_origin

import msgspec
import numpy as np
from pydantic import BaseModel


def convert_value(value: object, expected_type: Any) -> Any:
    """Return `value` as an `expected_type`. Raise msgspec.ValidationError, which names the field, if it is not one.

    The type may contain all that msgspec supports, pydantic models, and `NDArray[dtype]`. A NumPy scalar counts as the
    corresponding Python number.
    """
    try:
        return msgspec.convert(value, expected_type, dec_hook=_convert_custom_type)
    except msgspec.ValidationError:
        # msgspec rejects NumPy scalars. They are rare, so other values skip this slow traversal.
        return msgspec.convert(_unwrap_scalars(value), expected_type, dec_hook=_convert_custom_type)


def _convert_custom_type(expected_type: Any, value: object) -> object:
    """Validate an array's dtype, or parse a pydantic model. msgspec then checks the class of the returned value."""
    if isinstance(value, np.ndarray):
        if not (value.dtype.isnative and issubclass(value.dtype.type, _get_scalar_types(expected_type))):
            raise TypeError(f"Unexpected array dtype `{value.dtype}`")
    elif isinstance(expected_type, type) and issubclass(expected_type, BaseModel):
        return expected_type.model_validate(value)
    return value


@cache
def _get_scalar_types(array_type: Any) -> tuple[type, ...]:
    """Return the scalar classes that an `NDArray[...]` annotation allows, or `np.generic` if it names none."""
    (scalar_type,) = get_args(get_args(array_type)[1]) if get_origin(array_type) is np.ndarray else (Any,)
    if scalar_type is Any or isinstance(scalar_type, TypeVar):
        return (np.generic,)
    alternatives = get_args(scalar_type) if get_origin(scalar_type) is Union else (scalar_type,)
    return tuple(get_origin(alternative) or alternative for alternative in alternatives)


def _unwrap_scalars(value: object) -> object:
    match value:
        case np.number() | np.bool():
            return value.item()
        case dict():
            return {key: _unwrap_scalars(item) for key, item in value.items()}
        case list():
            return list(map(_unwrap_scalars, value))
        case tuple():
            return tuple(map(_unwrap_scalars, value))
    return value
