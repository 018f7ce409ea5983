"""Routes for the hub's operator, its auditors and its monitoring."""

from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from wardstar.api.schemas import Grant, InvitationRequest, TokenRequest
from wardstar.audit import Entry
from wardstar.outcome import OPEN_STATUSES
from wardstar_hub import metrics
from wardstar_hub.api.dependencies import (
    AuditCaller,
    HubDependency,
    OperatorCaller,
    describe_request_body,
    make_body_parser,
)
from wardstar_hub.errors import NotFoundError, UnavailableError
from wardstar_hub.store import audit
from wardstar_hub.store.database import TRANSIENT_ERRORS

router = APIRouter(tags=["operation"])

_TEXT_CONTENT = {"schema": {"type": "string"}}


@router.post(
    "/v1/invitations",
    status_code=201,
    openapi_extra=describe_request_body(InvitationRequest, site="porto"),
    name="invite_site",
)
def invite_site(
    hub: HubDependency,
    caller: OperatorCaller,
    body: Annotated[InvitationRequest, Depends(make_body_parser(InvitationRequest))],
) -> Grant:
    """Creates a single-use invitation for `wardstar node join`."""
    return hub.accounts.issue_token(caller.name, body.site, "invitation", body.days)


@router.post(
    "/v1/tokens",
    status_code=201,
    openapi_extra=describe_request_body(TokenRequest, name="analyst", role="researcher"),
    name="issue_token",
)
def issue_token(
    hub: HubDependency, caller: OperatorCaller, body: Annotated[TokenRequest, Depends(make_body_parser(TokenRequest))]
) -> Grant:
    """Creates a token for a person."""
    return hub.accounts.issue_token(caller.name, body.name, body.role, body.days)


@router.delete("/v1/tokens/{name}", status_code=204, name="revoke_tokens")
def revoke_tokens(hub: HubDependency, caller: OperatorCaller, name: str) -> None:
    """Revokes every token and invitation of this person or site."""
    hub.accounts.revoke_tokens(caller.name, name.lower())


@router.get("/v1/audit", name="read_audit_log")
def read_audit_log(
    hub: HubDependency, caller: AuditCaller, after: Annotated[int, Query(ge=0, le=2**62)] = 0
) -> list[Entry]:
    """Returns the next 1,000 entries of the hub's hash-chained audit log."""
    return list(audit.read_entries(hub.database, after, limit=1000))


@router.get("/healthz", name="check_health")
async def check_health() -> dict[str, str]:
    """Succeeds while the process is serving. It does not check the database, which a restart would not repair."""
    return {"status": "ok"}


@router.get("/readyz", name="check_readiness")
def check_readiness(hub: HubDependency) -> dict[str, str]:
    """Succeeds while this replica can read its database and is not shutting down."""
    if hub.notifier.is_closing:
        raise UnavailableError("this replica is stopping; ask another")
    hub.analysis_repository.list_analyses(limit=1)
    return {"status": "ok"}


@router.get(
    "/metrics",
    response_class=Response,
    responses={200: {"content": {"text/plain": _TEXT_CONTENT}}},
    name="read_metrics",
)
def read_metrics(hub: HubDependency) -> Response:
    """Returns Prometheus metrics. They are totals only, and name no person or site."""
    metrics.REPLICAS.set(len(hub.replica_set.live_replicas) if hub.replica_set else 1)
    # During a database outage these gauges keep their last values, so that the other metrics are still served.
    with suppress(*TRANSIENT_ERRORS):
        statuses = [analysis.status for analysis in hub.analysis_repository.list_open_analyses()]
        for status in OPEN_STATUSES:
            metrics.OPEN_ANALYSES.labels(status).set(statuses.count(status))
        enrolled_sites = hub.accounts.get_site_profiles().keys()
        online_sites = hub.connection_tracker.get_online_sites()
        metrics.SITES.labels("online").set(len(enrolled_sites & online_sites))
        metrics.SITES.labels("offline").set(len(enrolled_sites - online_sites))
    return Response(generate_latest(metrics.REGISTRY), media_type=CONTENT_TYPE_LATEST)


@router.get(
    "/ca.pem",
    response_class=Response,
    responses={200: {"content": {"application/x-pem-file": _TEXT_CONTENT}}},
    name="get_authority",
)
def get_ca_certificate(hub: HubDependency) -> Response:
    """Returns the certificate of the hub's private CA.

    Check it against the fingerprint in your key before you trust it.
    """
    if hub.address.authority is None:
        raise NotFoundError("this hub has no CA of its own; trust the one that signed its certificate")
    return Response(hub.address.authority, media_type="application/x-pem-file")
