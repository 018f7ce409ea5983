"""The inputs and software versions behind a result, recorded so that it can be reported and reproduced."""

from datetime import datetime
from functools import cache
from importlib.metadata import version
from typing import Any

from pydantic import BaseModel, Field


@cache
def get_package_version() -> str:
    """Return the installed version of Wardstar."""
    return version("wardstar")


class SiteProvenance(BaseModel):
    """The software version and snapshot time of one site."""

    version: str
    snapshot: datetime | None = Field(description="When the site read its data. Null in a simulation.")


class Provenance(BaseModel):
    """The analysis, software versions and data snapshots that produced a result."""

    analysis: dict[str, Any] = Field(description="The analysis as it ran, without fields that have their default.")
    version: str = Field(description="The hub's software version.")
    sites: dict[str, SiteProvenance]

    @property
    def script_source(self) -> str | None:
        """The source of the researcher's script, or None if the analysis ran none."""
        params = self.analysis.get("params", {})
        return str(params["script"]) if params.keys() == {"script", "settings"} else None
