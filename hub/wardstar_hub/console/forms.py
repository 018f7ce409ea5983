"""Conversion between analyses and HTML forms, whose inputs are generated from a JSON Schema."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import yaml

from wardstar.api.catalogue import CatalogueEntry
from wardstar.data.readers.values import normalize_label
from wardstar.document import MAX_BYTES, parse_yaml, validate_document
from wardstar.engine.registry import get_method, is_script_method
from wardstar.errors import InvalidInputError
from wardstar.spec.analysis import Analysis
from wardstar.spec.variables import MAX_COLUMN_NAME_LENGTH, Variable

Schema = dict[str, Any]
InputKind = Literal["text", "list", "yaml"]

_HINTS = {"list": "Separate entries with commas.", "yaml": "Write it in YAML, with [lists] and {name: value}."}


@dataclass(frozen=True)
class FormInput:
    """One input of a form, for the schema property at `path`."""

    path: tuple[str, ...]
    kind: InputKind
    help: str
    is_required: bool
    default: str
    options: list[str] | None
    names_column: bool

    @property
    def name(self) -> str:
        """The dotted path, as validation errors name the field."""
        return ".".join(self.path)

    @property
    def label(self) -> str:
        """The label that the form displays."""
        return ": ".join(part for part in self.path if part != "params").replace("_", " ").capitalize()


def generate_inputs(
    schema: Schema, path: tuple[str, ...] = (), definitions: Schema | None = None
) -> Iterator[FormInput]:
    """Yield an input for each property of `schema`, expanding nested objects up to a path depth of 2."""
    definitions = schema.get("$defs", {}) if definitions is None else definitions
    for name, property_schema in schema.get("properties", {}).items():
        alternatives = _resolve_alternatives(property_schema, definitions)
        if alternatives[0].get("maxLength", 0) >= MAX_BYTES:
            continue  # This property holds the content of a file, which is not entered by hand.
        is_required = name in schema.get("required", ())
        if len(alternatives) == 1 and "properties" in alternatives[0] and len(path) < 2:
            section = alternatives[0] if is_required else alternatives[0] | {"required": ()}
            yield from generate_inputs(section, (*path, name), definitions)
            continue
        kind, choices = _get_input_kind(alternatives, definitions), list(map(_get_choices, alternatives))
        yield FormInput(
            path=(*path, name),
            kind=kind,
            help=f"{property_schema.get('description', '')} {_HINTS.get(kind, '')}".strip(),
            is_required=is_required,
            default=_format_default(property_schema.get("default")),
            options=[option for branch_choices in choices for option in branch_choices] if all(choices) else None,
            names_column=alternatives[0].get("maxLength") == MAX_COLUMN_NAME_LENGTH,
        )


def _format_default(default: Any) -> str:
    if default in (None, "", [], {}):
        return ""
    return _format_flow_items(default if isinstance(default, list) else [default])


def _resolve_alternatives(schema: Schema, definitions: Schema) -> list[Schema]:
    if "$ref" in schema:
        return _resolve_alternatives(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    if alternatives := schema.get("anyOf") or schema.get("oneOf"):
        return [branch for alternative in alternatives for branch in _resolve_alternatives(alternative, definitions)]
    return [] if schema.get("type") == "null" else [schema]


def _get_input_kind(alternatives: list[Schema], definitions: Schema) -> InputKind:
    if any(branch.get("type") == "object" for branch in alternatives):
        return "yaml"
    if arrays := [branch for branch in alternatives if branch.get("type") == "array"]:
        item_kind = _get_input_kind(_resolve_alternatives(arrays[0].get("items") or {}, definitions), definitions)
        return "list" if item_kind == "text" else "yaml"
    return "text"


def _get_choices(schema: Schema) -> list[str]:
    if schema.get("type") == "boolean":
        return ["true", "false"]
    return list(map(str, [schema["const"]] if "const" in schema else schema.get("enum", ())))


def parse_inputs(inputs: Iterable[FormInput], get_text: Callable[[str], str]) -> dict[str, Any]:
    """Return the nested document of the values that `get_text` returns for `inputs`.

    Empty inputs are omitted, so that their defaults apply. Numbers remain strings until validation, as in a file.
    """
    document: dict[str, Any] = {}
    for form_input in inputs:
        if text := get_text(form_input.name).strip():
            section = document
            for part in form_input.path[:-1]:
                section = section.setdefault(part, {})
            parse = {"list": _parse_list_field, "yaml": _parse_yaml_field}.get(form_input.kind)
            section[form_input.path[-1]] = parse(form_input.name, text) if parse else text
    return document


def build_variable_row(listing: CatalogueEntry) -> tuple[str, ...]:
    """Return the form row for `listing`, with a range or levels that cover every site's coding."""
    first, *_ = descriptions = list(listing.by_site.values())
    extra_options = {name: value for name, value in first.to_document().items() if name in ("outside", "fill")}
    if missing := _merge_levels(description.missing for description in descriptions):
        extra_options = {"missing": missing} | extra_options
    if first.range is None:
        levels = _merge_levels(description.levels or () for description in descriptions)
        return listing.name, "", "", _format_flow_items(levels), _format_flow_items(extra_options)
    bounds = [bound for description in descriptions for bound in description.range or ()]
    low, high = _format_bound(first, min(bounds)), _format_bound(first, max(bounds))
    return listing.name, low, high, "", _format_flow_items(extra_options)


def _merge_levels(level_lists: Iterable[tuple[str, ...]]) -> list[str]:
    """Return the union of `level_lists`, keeping the first form of levels that are equal after normalisation."""
    levels_by_label: dict[str, str] = {}
    for values in level_lists:
        for value in values:
            levels_by_label.setdefault(normalize_label(value) or value.strip().casefold(), value)
    return list(levels_by_label.values())


def _format_bound(variable: Variable, value: float) -> str:
    return variable.format_value(value) if variable.dated else repr(value).removesuffix(".0")


def parse_variable_rows(rows: Iterable[tuple[str, ...]]) -> dict[str, Any]:
    """Return the `variables` mapping of the form's `rows`.

    Raise InvalidInputError for a duplicate name or invalid YAML.
    """
    variables = {}
    for name, low, high, levels, extra_options in rows:
        field = f"variables.{name}"
        if name in variables:
            raise InvalidInputError.for_field(field, "is given twice; keep one")
        if name:
            variables[name] = _parse_yaml_field(field, f"{{{extra_options}}}")
            variables[name] |= {"range": [low, high]} if low or high else {}
            variables[name] |= {"levels": _parse_list_field(field, levels)} if levels else {}
    return variables


def parse_condition_rows(rows: Iterable[tuple[str, ...]]) -> dict[str, Any]:
    """Return the `where` mapping of the form's `rows`.

    Raise InvalidInputError for an incomplete or duplicate condition.
    """
    where: dict[str, Any] = {}
    for column, test, value in rows:
        field = f"where.{column}" if column else "where"
        if not (column and value):
            raise InvalidInputError.for_field(field, "a condition needs a column and a value; fill in both, or neither")
        if test in where.setdefault(column, {}):
            raise InvalidInputError.for_field(field, "has the same test twice; keep one")
        where[column][test] = _parse_list_field(field, value) if test.endswith("_of") else value
    return where


def get_user_code(analysis: Analysis) -> str | None:
    """Return the source of the user's code in `analysis`, or None if it has none."""
    if is_script_method(analysis.method):
        return str(analysis.params["script"])
    try:
        method = get_method(analysis.method)
        code = method.code(validate_document(method.params, analysis.params))
    except InvalidInputError:  # The method has been removed or changed since the submission.
        return None
    return code.source if code else None


def format_analysis_yaml(analysis: Analysis) -> str:
    """Return `analysis` as the YAML of an analysis file, without its code."""
    fields = analysis.model_dump(mode="json", exclude_defaults=True)
    if analysis.variables:
        fields["variables"] = {name: variable.to_document() for name, variable in analysis.variables.items()}
    if is_script_method(analysis.method):
        del fields["params"]
    elif code := get_user_code(analysis):
        fields["params"] = {name: value for name, value in fields["params"].items() if value != code}
    return _dump_yaml(fields, default_flow_style=None, width=100)


class _Dumper(yaml.SafeDumper):
    """Quotes only strings that resemble null. Wardstar's loader reads other scalars, such as 0 or no, as strings."""

    yaml_implicit_resolvers = {
        start: [("tag:yaml.org,2002:null", re.compile("(~|null|)$"))] for start in ("~", "n", "")
    }


for _scalar in (bool, int, float):
    _Dumper.add_representer(_scalar, lambda dumper, value: dumper.represent_str(json.dumps(value).removesuffix(".0")))


def _dump_yaml(value: Any, **style: Any) -> str:
    return str(yaml.dump(value, Dumper=_Dumper, allow_unicode=True, sort_keys=False, **style))


def _format_flow_items(value: list[Any] | dict[str, Any]) -> str:
    """Return `value` in YAML flow style, without the outer brackets."""
    return _dump_yaml(value, default_flow_style=True, width=1e9)[1:-2]


def _parse_list_field(field: str, text: str) -> Any:
    """Split `text` at commas, or parse it as YAML if an entry starts with a quote or a bracket."""
    entries = [entry for entry in map(str.strip, text.split(",")) if entry]
    if not any(entry[0] in "'\"[" for entry in entries):
        return entries
    return _parse_yaml_field(field, text if text.startswith("[") else f"[{text}]")


def _parse_yaml_field(field: str, text: str) -> Any:
    try:
        return parse_yaml(text.encode())
    except InvalidInputError:
        raise InvalidInputError.for_field(
            field, "cannot be read; close every bracket, and quote text that holds a symbol"
        ) from None
