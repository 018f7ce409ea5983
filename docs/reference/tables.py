"""Rendering of JSON Schemas as Markdown tables."""

import re

_TYPES = {"string": "text", "integer": "integer", "number": "number", "boolean": "boolean"}
_FORMATS = {"date": "day", "date-time": "time", "path": "path", "file-path": "path"}
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
_MAX_DISPLAYED_BOUND = 1e9
"""Bounds beyond this magnitude only keep arithmetic finite, so they are not shown."""


def format_code(text):
    """Return `text` as inline code, or an empty string if it is empty."""
    return f"`{text}`" if text else ""


def format_contents(headings):
    """Return one line of links to `headings`."""
    return " · ".join(f"[{heading}](#{build_anchor(heading)})" for heading in headings)


def build_anchor(heading):
    """Return the URL fragment of a Markdown `heading`."""
    return re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-")


def format_table(header, rows):
    """Return a Markdown table, omitting columns whose cells are all empty."""
    columns = [column for column in zip(header, *rows, strict=True) if any(column[1:])]
    head, *body = (" | ".join(cell.replace("|", r"\|") for cell in row) for row in zip(*columns, strict=True))
    return "\n".join([f"| {head} |", "|---" * len(columns) + "|", *(f"| {line} |" for line in body)])


def split_default_and_meaning(default, description, is_required=False):
    """Return a field's Default and Meaning cells. A "Default: …" sentence in `description` overrides `default`."""
    meaning, _, described_default = (description or "").partition("Default: ")
    described_default, _, remainder = described_default.partition(". ")
    default_text = "required" if is_required else described_default.rstrip(".") or format_code(_format_default(default))
    return default_text, (meaning + remainder).strip()


def _format_default(value):
    match value:
        case None | dict():
            return ""
        case bool():
            return str(value).lower()
        case float():
            return f"{value:g}"
        case list() | tuple():
            return f"[{', '.join(map(_format_default, value))}]" if value else ""
    return str(value)


def _format_bounds(schema):
    limits = {sign: schema[name] for name, sign in _BOUNDS.items() if name in schema}
    formatted_bounds = {
        sign: f"{limit:,.10g}"
        for sign, limit in limits.items()
        if not limit or 1 / _MAX_DISPLAYED_BOUND < abs(limit) < _MAX_DISPLAYED_BOUND
    }
    if formatted_bounds.keys() == {"≥", "≤"}:
        return f"{formatted_bounds['≥']} to {formatted_bounds['≤']}"
    return ", ".join(f"{sign} {limit}" for sign, limit in formatted_bounds.items())


def describe_type(schema, describe_reference=None):
    """Describe the type of `schema` in prose. `describe_reference(model, path_suffix)` describes each `$ref`."""

    def describe_schema(schema, path_suffix):
        if "$ref" in schema:
            return describe_reference(schema["$ref"].rpartition("/")[2], path_suffix)
        if branches := schema.get("anyOf") or schema.get("oneOf"):
            first, *others = [
                describe_schema(branch, path_suffix) for branch in branches if branch.get("type") != "null"
            ]
            return " or ".join([first, *(["a short form"] if "](" in first and "text" in others else others)])
        if values := schema.get("enum") or ("const" in schema and [schema["const"]]):
            return ", ".join(format_code(value) for value in values)
        if schema.get("type") == "array":
            if "prefixItems" in schema:
                return (
                    f"[{', '.join(describe_schema(item_schema, path_suffix) for item_schema in schema['prefixItems'])}]"
                )
            return f"list of {describe_schema(schema['items'], path_suffix)}"
        if schema.get("type") == "object":
            values = next(iter(schema.get("patternProperties", {}).values()), schema.get("additionalProperties"))
            return f"name → {describe_schema(values, f'{path_suffix}.NAME')}" if isinstance(values, dict) else "mapping"
        return (
            f"{_FORMATS.get(schema.get('format')) or _TYPES.get(schema.get('type'), 'any')} {_format_bounds(schema)}"
        ).strip()

    return describe_schema(schema, "")


class SchemaTables:
    """The field tables of one page. Each nested model gets one table, headed by the path of its first use."""

    def __init__(self, named_models=(), external_links=None, definitions=None):
        self._named_models = named_models
        """Models whose heading is their name instead of a field path, because several fields refer to them."""
        self._links = dict(external_links or {})
        self._definitions = dict(definitions or {})
        self._pending = []

    def generate_sections(self, schema, prefix=""):
        """Yield the table of `schema`, followed by the sections of the models that it refers to."""
        self._definitions |= schema.get("$defs", {})
        yield self._format_model_table(schema, prefix) if schema.get("properties") else "It has no params."
        yield from self.generate_pending_sections()

    def generate_pending_sections(self):
        """Yield the sections of referenced models depth first, so that each table is near the one that links to it."""
        pending, self._pending = self._pending, []
        for heading, schema in pending:
            yield f"### {heading}"
            if "description" in schema:
                yield " ".join(schema["description"].split())
            yield self._format_model_table(schema, f"{heading}.")
            yield from self.generate_pending_sections()

    def generate_rows(self, schema, prefix="", format_name=str):
        """Yield (name, type, default, meaning) for each property of `schema`, with required properties first."""
        required = schema.get("required", ())
        for name, field in sorted(schema["properties"].items(), key=lambda item: item[0] not in required):
            default, meaning = split_default_and_meaning(
                field.get("default"), field.get("description"), name in required
            )
            yield format_code(format_name(name)), self.describe_field_type(field, prefix + name), default, meaning

    def describe_field_type(self, schema, path=""):
        """Describe the type of the field at `path`, and queue a section for each model that has none yet."""

        def build_link(model, path_suffix):
            if model not in self._links:
                heading = model if model in self._named_models else path + path_suffix
                self._links[model] = f"#{build_anchor(heading)}"
                self._pending.append((heading, self._definitions[model]))
            is_named = model in self._named_models or not self._links[model].startswith("#")
            return f"[{model if is_named else 'fields'}]({self._links[model]})"

        return describe_type(schema, build_link)

    def _format_model_table(self, schema, prefix):
        if schema.get("additionalProperties") is False:
            return format_table(["Field", "Type", "Default", "Meaning"], self.generate_rows(schema, prefix))
        # Response models always have every field, so they need no column for defaults.
        rows = [
            (
                format_code(name),
                self.describe_field_type(field) + " or null" * _is_nullable(field),
                field.get("description", ""),
            )
            for name, field in schema["properties"].items()
        ]
        return format_table(["Field", "Type", "Meaning"], rows)


def _is_nullable(schema):
    return {"type": "null"} in schema.get("anyOf", ())
