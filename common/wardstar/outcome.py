"""The outcome of an analysis, in the one format that `--json`, `/result` and the Python client share."""

from typing import Any, Literal

from pydantic import BaseModel, Field
lazy import pandas as pd

from wardstar.exhibits import Exhibit, Table
from wardstar.provenance import Provenance
from wardstar.spec.analysis import NoiseBy

Status = Literal["waiting", "running", "completed", "failed", "rejected", "cancelled"]
OPEN_STATUSES: tuple[Status, ...] = ("waiting", "running")


class Guarantee(BaseModel):
    """The differential privacy guarantee of a result."""

    epsilon: float
    delta: float
    noise_by: NoiseBy
    sensitivity: Literal["enforced", "declared"] = Field(description="A script's is only declared by its author.")


class Outcome(BaseModel):
    """The status of an analysis and, once it has completed, its result."""

    id: str | None = None
    status: Status
    method: str
    sites: list[str]
    rounds: int = 0
    privacy: Guarantee | Literal["exact"] | None = Field(None, description="Set once there is a result.")
    warnings: list[str] = []
    result: Any = None
    exhibits: list[Exhibit] = Field([], description="The result again, as tables and charts.")
    files: list[str] = []
    provenance: Provenance | None = None
    error: str | None = None

    @property
    def tables(self) -> dict[str, Table]:
        """The result's tables, by name."""
        return {exhibit.name: exhibit for exhibit in self.exhibits if isinstance(exhibit, Table)}

    @property
    def frames(self) -> dict[str, pd.DataFrame]:
        """The result's tables as pandas data frames, by name."""
        return {name: pd.DataFrame(table.rows, columns=table.columns) for name, table in self.tables.items()}
