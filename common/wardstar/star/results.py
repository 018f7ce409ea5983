"""Conversion of a script's final result to files and to JSON."""

import pickle
import sys
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from wardstar.star.settings import OutputType, ScriptSettings

_SUFFIXES = {"str": ".txt", "bytes": ".bin", "pickle": ".pkl"}


@dataclass(frozen=True)
class ScriptOutput:
    """One value of a script's result, with its output format and optional file name."""

    value: Any
    output_type: OutputType
    label: str
    filename: str | None

    @property
    def default_name(self) -> str:
        """The file name to use when the script gives no usable one."""
        return self.label + _SUFFIXES[self.output_type]

    def to_bytes(self) -> bytes:
        """Serialize the value as text, raw bytes or a pickle, according to `output_type`."""
        if self.output_type == "str":
            return _format_untruncated(self.value).encode()
        if self.output_type == "bytes" and isinstance(self.value, bytes | str):
            return self.value.encode() if isinstance(self.value, str) else self.value
        # The value holds only plain types that the wire format accepted, and Wardstar never unpickles it.
        return pickle.dumps(self.value)


def split_outputs(result: Any, settings: ScriptSettings) -> tuple[list[ScriptOutput], list[str]]:
    """Split `result` into outputs as `settings` requests. Return them, and a warning if it could not be split."""
    types = (settings.output_type,) if isinstance(settings.output_type, str) else settings.output_type
    names = (settings.filename,) if isinstance(settings.filename, str) else settings.filename or ()
    single_output = [ScriptOutput(result, types[0] if types else "str", "result", names[0] if names else None)]
    if not settings.multiple_results:
        return single_output, []
    if not isinstance(result, list | tuple):
        return single_output, ["multiple_results needs a list or tuple, so the result was kept as one."]
    if isinstance(settings.filename, str):
        name = PurePath(settings.filename)
        names = tuple(str(name.with_stem(f"{name.stem}_{index + 1}")) for index in range(len(result)))
    types = types * len(result) if len(types) == 1 else types
    if len(types) != len(result) or len(names) not in (0, len(result)):
        return single_output, ["There is not one filename and output_type for each result, so they were kept as one."]
    parts = enumerate(zip(result, types, names or [None] * len(result), strict=True), 1)
    outputs = [ScriptOutput(value, output_type, f"result_{index}", name) for index, (value, output_type, name) in parts]
    return outputs, []


def save_output(path: Path, content: bytes) -> None:
    """Write `content` to `path`, creating parent directories, and print the path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    print(f"Final result written to {path}")


def to_json_value(value: Any) -> Any:
    """Convert `value` recursively to JSON-compatible types. Bytes become a placeholder, and unknown types a string."""
    match value:
        case None | bool() | int() | float() | str():
            return value
        case bytes():
            return f"<{len(value)} bytes; see the result's files>"
        case dict():
            return {str(key): to_json_value(item) for key, item in value.items()}
        case list() | tuple() | set() | frozenset():
            return [to_json_value(item) for item in value]
        case np.ndarray() | np.generic() if value.dtype.kind in "biuf" and value.dtype.itemsize <= 8:
            return value.tolist()
        case np.ndarray() if value.ndim:
            return to_json_value(list(value))
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(value, pandas.DataFrame | pandas.Series):
        return to_json_value(pandas.DataFrame(value).to_dict("split"))
    return str(value)


def _format_untruncated(value: Any) -> str:
    """Format `value` as text without the ellipses that numpy and pandas insert into large values."""
    with np.printoptions(threshold=sys.maxsize):
        return str(value.to_string() if hasattr(value, "to_string") else value)
