"""Parsing of YAML and JSON documents into validated models, with errors that name the field."""

import difflib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError, WrapValidator, model_validator
from pydantic_core import ErrorDetails, PydanticCustomError
from yaml.composer import Composer, ComposerError

from wardstar.errors import InvalidInputError

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000

_MAX_REPORTED_ERRORS = 10
_MAX_QUOTED_LENGTH = 80
_TOO_DEEP_MESSAGE = f"it is nested more than {MAX_DEPTH} deep; flatten it"
_TOO_MANY_VALUES_MESSAGE = f"it holds more than {MAX_VALUES:,} values; shorten it"


class Section(BaseModel):
    """An immutable mapping in a document. An unknown field is an error, and is never ignored."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_fields(cls, raw_input: Any) -> Any:
        if not isinstance(raw_input, dict):
            return raw_input
        for name in raw_input:
            if name not in cls.model_fields:
                context = {"name": str(name), "hint": _suggest_field(str(name), list(cls.model_fields))}
                raise PydanticCustomError("unknown_field", "is not a field here; {hint}", context)
        return {name: _stringify_booleans(value) for name, value in raw_input.items() if value is not None}


def _suggest_field(name: str, field_names: list[str]) -> str:
    if ":" in name:
        return "put a space after the colon"
    if close_matches := difflib.get_close_matches(name[:_MAX_QUOTED_LENGTH].lower(), field_names, n=1):
        return f"did you mean `{close_matches[0]}`?"
    return f"use {', '.join(field_names)}" if field_names else "remove it"


def _stringify_booleans(value: Any) -> Any:
    """Convert booleans to text, as the YAML loader does, so that `true` is a boolean or a level but never 1."""
    if isinstance(value, list | tuple):
        return [str(item).lower() if isinstance(item, bool) else item for item in value]
    return str(value).lower() if isinstance(value, bool) else value


def override_error_message(hint: str) -> WrapValidator:
    """Return a validator that replaces any validation error of a value with `hint`."""

    def validate_value(value: Any, handler: Callable[[Any], Any]) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(hint) from None

    return WrapValidator(validate_value)


def validate_document[M: BaseModel](model: type[M], document: object, *, within: str = "") -> M:
    """Return `document` as an instance of `model`.

    Raise InvalidInputError with one line per invalid field, whose path is prefixed with `within`.
    """
    try:
        return model.model_validate(document)
    except ValidationError as error:
        problems = error.errors(include_url=False)[:_MAX_REPORTED_ERRORS]
        # Pydantic also reports a list as too short when all its entries are invalid. Drop that redundant error.
        causes = [problem for problem in problems if problem["type"] != "too_short" or not problem["input"]] or problems
        fields = [_describe_field_error(model, problem, within) for problem in causes]
        lines = (f"{field}: {message}" if field else message for field, message in fields)
        raise InvalidInputError("\n".join(lines), fields) from None


def _describe_field_error(model: type[BaseModel], problem: ErrorDetails, within: str) -> tuple[str, str]:
    # Pydantic includes union tags in the location. Wardstar's tags are in angle brackets, and are omitted.
    path = [str(part) for part in (within, *problem["loc"]) if not str(part).startswith(("<", "[key]"))]
    message = problem["msg"].removeprefix("Value error, ")
    match problem["type"]:
        case "unknown_field":
            path.append(problem["ctx"]["name"])
        case "value_error" if inner := getattr(problem["ctx"]["error"], "fields", None):
            name, message = inner[0]
            path.append(name)
        case "missing":
            field = model.model_fields.get(str(problem["loc"][0])) if len(problem["loc"]) == 1 else None
            message = f"is missing; add it. {field.description if field and field.description else ''}".strip()
        case "model_type" | "dict_type" | "model_attributes_type":
            message = "expected lines of the form `name: value`"
            if problem["input"] is None and not problem["loc"]:
                required = [name for name, field in model.model_fields.items() if field.is_required()]
                message = f"it is empty; {message}" + (f", starting with `{required[0]}`" if required else "")
        case "list_type" | "tuple_type":
            message = "expected a list, such as [a, b]"
        case "too_short":
            message = "the list is empty; add an entry, or remove the field"
        case "too_long":
            message = f"has more than {problem['ctx']['max_length']:,} entries; shorten it"
    return ".".join(_format_field_name(part) for part in path if part), message


def _format_field_name(name: str) -> str:
    formatted = name[:_MAX_QUOTED_LENGTH] if name.isprintable() else repr(name[:_MAX_QUOTED_LENGTH])
    return formatted + "…" if len(name) > _MAX_QUOTED_LENGTH else formatted


def load_document[M: BaseModel](model: type[M], path: Path) -> M:
    """Read the YAML or JSON file at `path` as a `model`. Raise InvalidInputError, naming the file, if that fails."""
    try:
        return validate_document(model, parse_yaml(read_bounded_file(path)))
    except InvalidInputError as error:
        raise InvalidInputError(f"{path}: {error}", error.fields) from None


def read_bounded_file(path: Path) -> bytes:
    """Return the content of `path`. Raise InvalidInputError if it is unreadable or larger than MAX_BYTES."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InvalidInputError(f"cannot read {path} ({error.strerror}); check the path") from None
    if len(content) > MAX_BYTES:
        raise InvalidInputError(f"{path} is larger than {MAX_BYTES >> 20} MiB; is it the right file?")
    return content


def parse_json(content: bytes) -> Any:
    """Parse JSON. Raise InvalidInputError if it is malformed, repeats a key, or exceeds a depth or size limit."""
    try:
        return _enforce_size_limits(json.loads(content, object_pairs_hook=_build_mapping))
    except InvalidInputError:
        raise
    except RecursionError:
        raise InvalidInputError(_TOO_DEEP_MESSAGE) from None
    except ValueError as error:
        raise InvalidInputError(f"this is not valid JSON in UTF-8: {error}") from None


def parse_yaml(content: bytes) -> Any:
    """Parse YAML. Raise InvalidInputError if it is malformed, repeats a key, or exceeds a depth or size limit.

    Scalars remain strings until a model validates them, so that `no` and `007` can be levels.
    """
    try:
        return _enforce_size_limits(yaml.load(content, _BoundedLoader))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InvalidInputError(
            f"line {line} is not valid YAML: {error.problem}. Indent with plain spaces and no tabs, "
            "close every bracket, and quote text that holds a colon or starts with a symbol"
        ) from None
    except yaml.YAMLError, UnicodeError:
        raise InvalidInputError("this is not plain text in UTF-8; save it as that") from None


def _build_mapping(pairs: list[tuple[Any, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for name, value in pairs:
        if not isinstance(name, str):
            raise InvalidInputError("a field's name must be plain text; put it in quotes")
        if name in mapping:
            raise InvalidInputError.for_field(_format_field_name(name), "is given twice; keep one")
        mapping[name] = value
    return mapping


def _enforce_size_limits(document: Any) -> Any:
    """Return `document` if it is within the limits after expanding aliases, which can yield billions of values."""
    level, value_count, text_bytes = [document], 0, 0
    for _ in range(MAX_DEPTH):
        next_level: list[Any] = []
        for value in level:
            if isinstance(value, dict | list):
                if (value_count := value_count + len(value)) > MAX_VALUES:
                    raise InvalidInputError(_TOO_MANY_VALUES_MESSAGE)
                next_level += [*value, *value.values()] if isinstance(value, dict) else value
            # An escape sequence can produce a lone surrogate, which could not be stored. `encode` rejects it.
            elif isinstance(value, str) and (text_bytes := text_bytes + len(value.encode())) > 2 * MAX_BYTES:
                raise InvalidInputError(f"it stands for more than {2 * MAX_BYTES >> 20} MiB of text; use fewer aliases")
        if not next_level:
            return document
        level = next_level
    raise InvalidInputError(_TOO_DEEP_MESSAGE)


class _BoundedLoader(Composer, yaml.CBaseLoader):
    """A YAML loader with libyaml's parser, which accepts tabs wherever YAML does, and depth and size limits."""

    def __init__(self, stream: bytes) -> None:
        yaml.CBaseLoader.__init__(self, stream)
        Composer.__init__(self)
        self._depth = self._node_count = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth, self._node_count = self._depth + 1, self._node_count + 1
        if self._depth > MAX_DEPTH or self._node_count > 2 * MAX_VALUES + 1:
            raise InvalidInputError(_TOO_DEEP_MESSAGE if self._depth > MAX_DEPTH else _TOO_MANY_VALUES_MESSAGE)
        event: Any = self.peek_event()
        if getattr(event, "tag", None):  # Reject tags, or `sex: != male` would parse as `sex: male`.
            raise ComposerError(problem="a value starts with `!`", problem_mark=event.start_mark)
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def construct_scalar(self, node: Any) -> Any:
        return None if not node.style and node.value in ("", "~", "null") else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        return _build_mapping(self.construct_pairs(node, deep=True))
