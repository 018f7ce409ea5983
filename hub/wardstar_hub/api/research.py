"""Routes for researchers."""

import asyncio
import time
from collections.abc import AsyncIterable
from contextlib import closing
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.sse import EventSourceResponse

from wardstar.api.schemas import AnalysisStatus, Caller, MethodInfo, SiteInfo, StudyStatus, describe_installed_methods
from wardstar.outcome import Outcome
from wardstar.spec.analysis import Analysis, Study
from wardstar_hub.api.dependencies import (
    BINARY_CONTENT,
    BINARY_MEDIA_TYPE,
    BearerToken,
    HubDependency,
    IdempotencyKey,
    RequesterCaller,
    UserCaller,
    describe_request_body,
    make_body_parser,
)
from wardstar_hub.errors import UnauthorizedError
from wardstar_hub.store.database import TRANSIENT_ERRORS

router = APIRouter(prefix="/v1", tags=["research"])

_ANALYSIS_REQUEST_BODY = describe_request_body(
    Analysis,
    method="mean",
    variables={"age": {"range": [18, 100]}},
    params={"column": "age"},
    privacy={"epsilon": 1.0, "delta": 1e-6},
)
_STUDY_REQUEST_BODY = describe_request_body(
    Study,
    purpose="Age at first admission",
    ethics="EC-17",
    expires="2040-12-31",
    columns=["age"],
    privacy={"epsilon": 2.0, "delta": 1e-6},
)


@router.post("/analyses", status_code=201, openapi_extra=_ANALYSIS_REQUEST_BODY, name="submit_analysis")
def submit_analysis(
    hub: HubDependency,
    caller: RequesterCaller,
    analysis: Annotated[Analysis, Depends(make_body_parser(Analysis))],
    response: Response,
    idempotency_key: IdempotencyKey = None,
) -> AnalysisStatus:
    """Offers an analysis to its sites. It runs once every steward has approved it."""
    status = hub.analyses.submit_analysis(caller, analysis, idempotency_key)
    response.headers["location"] = f"{hub.address.url}/v1/analyses/{status.id}"
    return status


@router.put("/uploads/{reference}", status_code=204, openapi_extra={"requestBody": BINARY_CONTENT}, name="upload_file")
async def upload_file(hub: HubDependency, caller: RequesterCaller, reference: str, request: Request) -> None:
    """Stores a file that a param refers to, such as an initial model. `reference` is `blake3-` and its hash in hex."""
    with closing(await run_in_threadpool(hub.uploads.begin_upload, caller.name, reference)) as pending_upload:
        async for chunk in request.stream():
            pending_upload.append_chunk(chunk)
        await run_in_threadpool(hub.uploads.commit_upload, caller.name, reference, pending_upload)


@router.get("/analyses", name="list_analyses")
def list_analyses(
    hub: HubDependency,
    caller: UserCaller,
    limit: Annotated[int, Query(ge=1, le=1000)] = 50,
    offset: Annotated[int, Query(ge=0, le=10**9)] = 0,
) -> list[AnalysisStatus]:
    """Lists analyses, newest first. A researcher sees only their own."""
    return hub.analyses.list_analyses(caller, limit, offset)


@router.get("/analyses/{id}", name="get_analysis")
def get_analysis(hub: HubDependency, caller: UserCaller, id: str) -> AnalysisStatus:
    """Returns the progress of the analysis and the status of each site."""
    return hub.analyses.get_analysis_status(caller, id)


@router.get(
    "/analyses/{id}/events",
    response_class=EventSourceResponse,
    dependencies=[Depends(get_analysis)],
    name="watch_analysis",
)
async def watch_analysis(
    hub: HubDependency, caller: UserCaller, token: BearerToken, id: str
) -> AsyncIterable[AnalysisStatus]:
    """Streams server-sent events: the full status now, and after each change until the analysis ends."""
    last_status, start_time = None, time.monotonic()
    with hub.notifier.subscribe_to("analysis", id) as subscription:
        while not hub.notifier.is_closing and (last_status is None or last_status.is_open):
            try:
                await hub.authenticator.authenticate_token(token)
                status = await run_in_threadpool(hub.analyses.get_analysis_status, caller, id)
            except (UnauthorizedError, *TRANSIENT_ERRORS):
                return
            if status != last_status:
                yield (last_status := status)
            if status.is_open:
                # The delay grows with elapsed time, so a short analysis ends promptly and events do not slow a long
                # one's rounds.
                await asyncio.sleep(min(0.01 + (time.monotonic() - start_time) / 10, 0.25))
                await subscription.wait_for_change(1)


@router.get("/analyses/{id}/result", response_model=Outcome, name="get_result")
def get_result(hub: HubDependency, caller: RequesterCaller, id: str) -> Response:
    """Returns the outcome, to its requester only. `result` is null unless `status` is `completed`."""
    return Response(hub.analyses.get_outcome_json(caller, id), media_type="application/json")


@router.get(
    "/analyses/{id}/files/{name}", response_class=Response, responses={200: BINARY_CONTENT}, name="get_result_file"
)
def get_result_file(hub: HubDependency, caller: RequesterCaller, id: str, name: str) -> Response:
    """Returns one of the files that the result lists."""
    headers = {"content-disposition": "attachment", "x-content-type-options": "nosniff"}
    return Response(hub.analyses.read_result_file(caller, id, name), headers=headers, media_type=BINARY_MEDIA_TYPE)


@router.post("/analyses/{id}/cancel", name="cancel_analysis")
def cancel_analysis(hub: HubDependency, caller: RequesterCaller, id: str) -> AnalysisStatus:
    """Cancels the analysis. Sites get back the budget that they have not charged yet."""
    return hub.analyses.cancel_analysis(caller, id)


@router.post("/studies", status_code=201, openapi_extra=_STUDY_REQUEST_BODY, name="open_study")
def open_study(
    hub: HubDependency,
    caller: RequesterCaller,
    study: Annotated[Study, Depends(make_body_parser(Study))],
    idempotency_key: IdempotencyKey = None,
) -> StudyStatus:
    """Offers a study to its sites. Once it is approved, its built-in analyses need no further approval."""
    return hub.studies.open_study(caller, study, idempotency_key)


@router.get("/studies", name="list_studies")
def list_studies(hub: HubDependency, caller: UserCaller) -> list[StudyStatus]:
    """Lists the newest 1,000 studies. A researcher sees only their own."""
    return hub.studies.list_studies(caller)


@router.get("/studies/{id}", name="get_study")
def get_study(hub: HubDependency, caller: UserCaller, id: str) -> StudyStatus:
    """Returns the study's specification and the status of each site."""
    return hub.studies.get_study_status(caller, id)


@router.post("/studies/{id}/close", name="close_study")
def close_study(hub: HubDependency, caller: RequesterCaller, id: str) -> StudyStatus:
    """Closes the study and cancels its open analyses. Sites delete its snapshot and get back its unspent budget."""
    return hub.studies.close_study(caller, id)


@router.get("/sites", name="list_sites")
def list_sites(hub: HubDependency, caller: UserCaller) -> list[SiteInfo]:
    """Lists every enrolled site and its datasets."""
    return hub.sites.list_sites()


@router.get("/methods", name="list_methods")
def list_methods(caller: UserCaller) -> list[MethodInfo]:
    """Lists the installed methods, each with the schema of its `params`."""
    return describe_installed_methods()


@router.get("/me", name="get_caller")
def get_caller(caller: UserCaller) -> Caller:
    """Returns the name, role and expiry of the token's holder."""
    return caller
