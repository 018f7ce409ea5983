"""Console pages for the status and results of analyses and studies."""

import tempfile
from pathlib import Path

from starlette.responses import Response

from wardstar.outcome import Outcome
from wardstar.report import descriptions, render
from wardstar.report.page import fragments
from wardstar.report.spreadsheet import write_csv
from wardstar.web.pages import PageRouter, build_download_response
from wardstar_hub.console.context import HubRequestContext
from wardstar_hub.console.forms import format_analysis_yaml, get_user_code
from wardstar_hub.errors import NotFoundError
from wardstar_hub.roles import REQUESTER_ROLES, USER_ROLES

_PAGE_SIZE = 25

pages = PageRouter()


@pages.get("/", USER_ROLES)
def list_analyses(context: HubRequestContext) -> Response:
    """Render one page of the analyses that are visible to the user."""
    page = context.get_integer("page")
    statuses = context.service.analyses.list_analyses(context.user, _PAGE_SIZE + 1, page * _PAGE_SIZE)
    return context.render_template(
        "analyses.html",
        analyses=statuses[:_PAGE_SIZE],
        page=page,
        has_more=len(statuses) > _PAGE_SIZE,
        may_launch=context.user.role in REQUESTER_ROLES,
    )


def show_status(context: HubRequestContext, id: str) -> Response:
    """Render an analysis's status, specification and code."""
    hub, caller = context.service, context.user
    status = hub.analyses.get_analysis_status(caller, id)
    specification = hub.analyses.get_specification(caller, id)
    return context.render_template(
        "analysis.html",
        status=status,
        code=get_user_code(specification),
        text=format_analysis_yaml(specification),
        may_cancel=caller.role in REQUESTER_ROLES,
    )


@pages.get("/analyses/{id}", USER_ROLES, error_view=show_status)
def show_analysis(context: HubRequestContext, id: str) -> Response:
    """Render a completed analysis's result for its requester while it is retained, and otherwise its status."""
    caller = context.user
    status = context.service.analyses.get_analysis_status(caller, id)
    if status.status != "completed" or caller.role not in REQUESTER_ROLES or status.requester != caller.name:
        return show_status(context, id)
    outcome = _load_outcome(context, id)
    downloads = dict.fromkeys(["report.html", "outcome.json", *(f"{name}.csv" for name in outcome.tables)])
    return context.render_template(
        "result.html",
        status=status,
        outcome=outcome,
        downloads=outcome.files + [name for name in downloads if name not in outcome.files],
        report=fragments(),
        descriptions=descriptions,
    )


@pages.get("/analyses/{id}/files/{name}", REQUESTER_ROLES)
def download_file(context: HubRequestContext, id: str, name: str) -> Response:
    """Return one of the files that `--out` would write. Raise NotFoundError for any other `name`."""
    outcome = _load_outcome(context, id)
    if name in outcome.files:
        content = context.service.analyses.read_result_file(context.user, id, name)
    elif name == "outcome.json":
        content = outcome.model_dump_json(indent=2).encode()
    elif name == "report.html":
        content = render(outcome).encode()
    elif table := next((candidate for candidate in outcome.tables.values() if name == f"{candidate.name}.csv"), None):
        with tempfile.NamedTemporaryFile() as file:
            write_csv(table, Path(file.name))
            content = file.read()
    else:
        raise NotFoundError("the result has no file of this name")
    return build_download_response(name, [content])


@pages.post("/analyses/{id}/cancel", REQUESTER_ROLES, error_view=show_analysis)
def cancel_analysis(context: HubRequestContext, id: str) -> Response:
    """Cancel an analysis and redirect to its page."""
    return context.redirect_to(f"/analyses/{context.service.analyses.cancel_analysis(context.user, id).id}")


@pages.get("/studies", USER_ROLES)
def list_studies(context: HubRequestContext) -> Response:
    """Render the studies that are visible to the user."""
    studies = context.service.studies.list_studies(context.user)
    return context.render_template("studies.html", studies=studies, may_close=context.user.role in REQUESTER_ROLES)


@pages.post("/studies/{id}/close", REQUESTER_ROLES)
def close_study(context: HubRequestContext, id: str) -> Response:
    """Close a study and redirect to the list of studies."""
    context.service.studies.close_study(context.user, id)
    return context.redirect_to("/studies")


def _load_outcome(context: HubRequestContext, id: str) -> Outcome:
    return Outcome.model_validate_json(context.service.analyses.get_outcome_json(context.user, id))
