"""The schema of a ViewDefinition. An unknown field is an error, because ignoring a typo would change the rows."""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field, model_validator

from wardstar.document import MAX_BYTES, MAX_DEPTH, Section, override_error_message, parse_json, validate_document
from wardstar.errors import InvalidInputError
from wardstar.views import temporal
from wardstar.views.datatypes import COMPLEX_TYPES, PYTHON_TYPES, RESOURCE_TYPES, TEMPORAL_TYPES, TYPE_BY_SUFFIX

_METADATA = re.compile(
    "_.*|id|extension|description|tags?|resourceType|meta|language|text|contained|url|identifier|version"
    "|versionAlgorithm(String|Coding)|name|title|status|experimental|date|publisher|contact|useContext|jurisdiction"
    "|purpose|copyright(Label)?|approvalDate|lastReviewDate|effectivePeriod|topic|author|editor|reviewer|endorser"
    "|relatedArtifact|fhirVersion|resourceVersion|profile|[$]schema"
)

Name = Annotated[
    str,
    Field(pattern="^[A-Za-z][A-Za-z0-9_]*$", max_length=255),
    override_error_message("use up to 255 letters, digits and underscores, starting with a letter"),
]


class _Element(Section):
    model_config = ConfigDict(coerce_numbers_to_str=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_metadata(cls, raw_input: Any) -> Any:
        if not isinstance(raw_input, dict):
            return raw_input
        return {
            key: value for key, value in raw_input.items() if key in cls.model_fields or not _METADATA.fullmatch(key)
        }


class ColumnDefinition(_Element):
    """One output column: its name, FHIRPath expression and optional FHIR type."""

    name: Name
    path: str
    collection: bool = False
    type: str | None = None


class Select(_Element):
    """A `select` element: columns, nested selects and unions, with at most one kind of iteration."""

    column: list[ColumnDefinition] = []
    select: list[Select] = []
    unionAll: list[Select] = []
    forEach: str | None = None
    forEachOrNull: str | None = None
    repeat: Annotated[list[str], Field(min_length=1)] | None = None

    @model_validator(mode="after")
    def _validate_single_iteration(self) -> Self:
        if sum(iteration is not None for iteration in (self.forEach, self.forEachOrNull, self.repeat)) > 1:
            raise ValueError("keep one of forEach, forEachOrNull and repeat, and nest a select for the other")
        return self


class Where(_Element):
    """A FHIRPath expression that must be true for a resource to produce rows."""

    path: str


class ViewDefinition(_Element):
    """The elements of a ViewDefinition that determine its rows."""

    resource: Annotated[
        str,
        Field(pattern=f"^({'|'.join(RESOURCE_TYPES)})$"),
        override_error_message("name a resource type, such as Patient"),
    ]
    select: Annotated[list[Select], Field(min_length=1)]
    where: list[Where] = []
    constant: list[dict[str, Any]] = []


def parse_definition(raw_definition: Mapping[str, Any]) -> ViewDefinition:
    """Validate `raw_definition`.

    Raise InvalidInputError if it is not JSON data, is too large or violates the schema.
    """
    try:
        document = dict(raw_definition) if isinstance(raw_definition, Mapping) else raw_definition
        content = json.dumps(document, ensure_ascii=False, allow_nan=False).encode()
    except TypeError, ValueError, RecursionError:
        raise InvalidInputError(f"a view must be plain JSON, nested at most {MAX_DEPTH} deep; simplify it") from None
    if len(content) > MAX_BYTES:
        raise InvalidInputError(f"the view is larger than {MAX_BYTES >> 20} MiB; split it")
    return validate_document(ViewDefinition, parse_json(content))


def parse_constant(constant: dict[str, Any]) -> tuple[str, Any, str]:
    """Return the name, value and FHIR type of a `constant` element. Raise InvalidInputError if it is malformed."""
    name, value_keys = constant.get("name"), [key for key in constant if key.startswith("value")]
    type_name = TYPE_BY_SUFFIX.get(value_keys[0].removeprefix("value")) if len(value_keys) == 1 else None
    if not isinstance(name, str) or type_name is None or type_name in COMPLEX_TYPES:
        raise InvalidInputError("give a `name` and one primitive value, such as `valueString` or `valueInteger`")
    value = constant[value_keys[0]]
    if type_name == "integer64":  # FHIR JSON encodes integer64 as a string.
        value, type_name = int(value) if re.fullmatch("[-+]?[0-9]{1,19}", str(value)) else None, "integer"
    if type(value) not in PYTHON_TYPES[type_name] or (
        type_name in TEMPORAL_TYPES and not temporal.parse_temporal(value)
    ):
        raise InvalidInputError(f"`{value_keys[0]}` does not hold a FHIR {type_name}; correct the value or its type")
    return name, value, type_name
