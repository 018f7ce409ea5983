"""Request and response bodies of the hub's REST API, shared by the hub and its client."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, Field

from wardstar.api.catalogue import Dictionary
from wardstar.document import Section
from wardstar.exhibits import Chart
from wardstar.outcome import OPEN_STATUSES, Status
from wardstar.spec.analysis import Name, NoiseBy, Study
lazy from wardstar.engine.registry import get_method, list_method_names

Role = Literal["operator", "researcher", "auditor"]
SourceKind = Literal["fhir", "s3", "files"]
SiteState = Literal["offered", "pending", "approved", "ready", "refused"]


class SiteProgress(BaseModel):
    """The state of an analysis or study at one site."""

    name: str
    state: SiteState
    online: bool
    detail: str = Field(description="A readable description of the state.")


class AnalysisStatus(BaseModel):
    """The current state of an analysis."""

    id: str
    status: Status
    method: str
    dataset: str
    requester: str
    study: str | None
    created: datetime
    rounds: int = Field(description="The number of rounds released so far.")
    progress: str | None = Field(description="The method's latest progress message.")
    curve: Chart | None = Field(description="The method's latest progress chart, if any.")
    sites: list[SiteProgress]
    error: str | None

    @property
    def is_open(self) -> bool:
        """Whether the analysis is still waiting or running."""
        return self.status in OPEN_STATUSES


class StudyStatus(BaseModel):
    """The current state of a study."""

    id: str
    status: Literal["open", "closed"]
    requester: str
    created: datetime
    terms: Study
    sites: list[SiteProgress]


class SiteInfo(BaseModel):
    """An enrolled site and the datasets that it offers."""

    name: Name
    online: bool
    datasets: dict[str, SourceKind]
    noise_by: NoiseBy | None = Field(description="Null until the node has first connected.")
    allows_exact: bool
    dictionaries: dict[str, Dictionary] = Field(description="By dataset, where its steward has published one.")


class MethodInfo(BaseModel):
    """A method that is installed at the hub."""

    name: str
    summary: str
    params: dict[str, Any] = Field(description="A JSON Schema.")


def describe_installed_methods() -> list[MethodInfo]:
    """Return the name, summary and parameter schema of every installed method."""
    methods = {name: get_method(name) for name in list_method_names()}
    return [
        MethodInfo(name=name, summary=method.summary, params=method.params.model_json_schema())
        for name, method in methods.items()
    ]


class Caller(BaseModel):
    """The holder of the token that authenticated the request."""

    name: str
    role: Role | Literal["node", "invitation"]
    expires: datetime


class TokenRequest(Section):
    """A request for a new access token."""

    name: Name = Field(description="The name of the token's holder.")
    role: Role = Field("researcher", description="The role, which determines the permissions.")
    days: float = Field(90, gt=0, le=730, description="The number of days until it expires.")


class InvitationRequest(Section):
    """A request for an invitation that enrols one site."""

    site: Name = Field(description="The name of the new site.")
    days: float = Field(7, gt=0, le=90, description="The number of days until it expires.")


class Grant(BaseModel):
    """A new token or invitation. It is shown only once, because the hub stores only its hash."""

    key: str = Field(description="For `wardstar login` or `wardstar node join`.")
    token: str = Field(description="For the Authorization header.")
    url: str
    expires: datetime


class FieldProblem(BaseModel):
    """A validation error in one field."""

    field: str
    message: str


class Problem(BaseModel):
    """An error response, in the format of RFC 9457."""

    type: str = "about:blank"
    title: str
    status: int
    detail: str
    errors: list[FieldProblem] = []
