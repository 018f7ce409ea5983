"""The interface through which Wardstar reads a site's data, independent of its storage."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from wardstar.data.tables import Tables
from wardstar.errors import RefusalCode, SiteRefusedError
lazy from wardstar.views import View


class Source(ABC):
    """A dataset's storage, such as files or a server. A subclass sets `location` and implements `open_tables`.

    Every method raises SourceError if the data cannot be read, and never returns partial data.
    """

    location: str
    """The path or address that messages show, without credentials."""

    @abstractmethod
    def open_tables(self, views: Mapping[str, View] = frozendict()) -> Tables:
        """Return the tables that the source has now. The custom `views` apply if it holds FHIR resources."""

    def get_version(self) -> str | None:
        """Return a token that changes whenever the data does, or None if only a full read could detect a change."""
        return None

    def probe(self) -> str | None:
        """Test access on a sample and return a summary, or None if `wardstar node doctor` should read every patient."""
        return None

    def read_objects(self, keys: Sequence[str]) -> dict[str, bytes]:
        """Return file contents by exact key, for a script. An empty `keys` selects all files."""
        raise SiteRefusedError(RefusalCode.UNSUPPORTED, f"{self.location} holds no files")

    def search_resources(self, query: str, opted_out: Collection[str]) -> dict[str, Any]:
        """Run a script's FHIR `query` and return all pages as one Bundle, excluding the patients in `opted_out`."""
        raise SiteRefusedError(RefusalCode.UNSUPPORTED, f"{self.location} answers no FHIR queries")
