"""A script's FHIR query, restricted to a search on one resource type, and the Bundle returned for it."""

import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl, quote, urlencode

from wardstar.errors import RefusalCode, SiteRefusedError

MAX_QUERY_CHARACTERS = 8000

_SEARCH = re.compile(r"([A-Z][A-Za-z]{1,63})(?:\?([^#\x00-\x1f\ud800-\udfff]*))?")
_PARAMETER = re.compile(r"_?[A-Za-z][\w.:-]*", re.ASCII)
# These run server-defined operations, resume another client's search, or override the HTTP method.
_FORBIDDEN_PARAMETERS = ("_query", "_getpages", "_method")


@dataclass(frozen=True)
class FhirQuery:
    """A validated FHIR search: a resource type and its search parameters."""

    type: str
    parameters: tuple[tuple[str, str], ...] = ()

    @classmethod
    def parse(cls, text: str) -> FhirQuery:
        """Parse `text`, such as `Patient?gender=female`. Refuse anything but a type-level search as unsupported."""
        if len(text) > MAX_QUERY_CHARACTERS or not (match := _SEARCH.fullmatch(text.strip())):
            raise SiteRefusedError(
                RefusalCode.UNSUPPORTED,
                f"a query is a search of up to {MAX_QUERY_CHARACTERS} characters, such as `Patient?gender=female`",
            )
        parameters = parse_qsl(match[2] or "", keep_blank_values=True)
        for name, _ in parameters:
            if not _PARAMETER.fullmatch(name) or name.lower().startswith(_FORBIDDEN_PARAMETERS):
                raise SiteRefusedError(RefusalCode.UNSUPPORTED, f"{name!r} is not a search parameter; remove it")
        # The script always receives parsed JSON, so formatting parameters are dropped.
        return cls(match[1], tuple(pair for pair in parameters if pair[0] not in ("_format", "_pretty")))

    @property
    def is_count_only(self) -> bool:
        """Whether the query requests only the number of matches."""
        return ("_summary", "count") in self.parameters or ("_count", "0") in self.parameters

    def to_match_query(self) -> FhirQuery:
        """Return the same search without the parameters that shape its result, so that it returns the matches."""
        result_parameters = "_summary", "_count", "_elements", "_include", "_revinclude", "_total"
        return FhirQuery(
            self.type, tuple(pair for pair in self.parameters if not pair[0].startswith(result_parameters))
        )

    def require_unfiltered(self, source: str) -> None:
        """Refuse parameters other than `_count` and `_summary=count`, for a `source` that cannot evaluate searches."""
        if any(name != "_count" and (name, value) != ("_summary", "count") for name, value in self.parameters):
            raise SiteRefusedError(RefusalCode.UNSUPPORTED, f"{source} answer only `Type` and `Type?_summary=count`")

    def build_response(self, matches: list[dict[str, Any]]) -> dict[str, Any]:
        """Return the searchset Bundle for `matches`, with only the total if the query is count-only."""
        if self.is_count_only:
            return build_count_bundle(len(matches))
        return build_searchset_bundle([{"resource": resource, "search": {"mode": "match"}} for resource in matches])

    def __str__(self) -> str:
        return f"{self.type}?{urlencode(self.parameters, quote_via=quote, safe=':,')}".removesuffix("?")


def build_count_bundle(total: int) -> dict[str, Any]:
    """Return a searchset Bundle with `total` and no entries."""
    return {"resourceType": "Bundle", "type": "searchset", "total": total}


def build_searchset_bundle(entries: list[dict[str, Any]]) -> dict[str, Any]:
    """Return a searchset Bundle of `entries`. `entry` is present even if empty, so scripts need no special case."""
    return build_count_bundle(sum(entry["search"]["mode"] == "match" for entry in entries)) | {"entry": entries}
