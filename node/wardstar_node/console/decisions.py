"""Console pages for listing, reviewing, approving and rejecting requests."""

import os
from functools import partial

from starlette.responses import Response

from wardstar.errors import InvalidInputError, WardstarError
from wardstar.web.pages import PageRouter
from wardstar_node.console.context import NodeRequestContext, parse_percent_input
from wardstar_node.console.sessions import STEWARD_ROLES
from wardstar_node.governance import policy, review
from wardstar_node.node import Node
from wardstar_node.store.requests import RequestRecord

_MAX_OUTPUT_BYTES = 1 << 16

pages = PageRouter()


@pages.get("/", STEWARD_ROLES)
def list_requests(context: NodeRequestContext) -> Response:
    """Show the requests that await a decision, and those that are approved or running."""
    node = context.service
    return context.render_template(
        "requests.html",
        waiting=node.request_repository.list_awaiting_decision(),
        approved=node.request_repository.list_in_state("approved", "ready"),
        summarize_request=partial(_summarize_request, node),
    )


@pages.get("/requests/{id}", STEWARD_ROLES)
def show_request(context: NodeRequestContext, id: str) -> Response:
    """Show the review of one request, with the latest output of its code."""
    node = context.service
    record = node.request_repository.find(id)
    title, cost = _summarize_request(node, record)
    is_exact = False
    try:
        unit_cost, max_rounds = node.ledger.compute_cost(record)
        is_exact = not unit_cost
        request_review = review.build_review(node, record)
    except InvalidInputError as error:
        max_rounds = 0
        request_review = review.Review({"Asked by": record.requester})
        request_review.add_warning("Terms", f"CANNOT BE READ: {error}")
    return context.render_template(
        "request.html",
        record=record,
        review=request_review,
        title=title,
        cost=cost,
        is_exact=is_exact,
        max_rounds=max_rounds,
        output=_read_script_log_tail(node, record),
    )


@pages.post("/requests/{id}/approve", STEWARD_ROLES, error_view=show_request)
def submit_approval(context: NodeRequestContext, id: str) -> Response:
    """Approve a request, provided that the form accepts every current cohort overlap."""
    node = context.service
    record = node.request_repository.find(id)
    policy.check_undecided(record)
    cap = parse_percent_input(context.get_text("up_to")) if context.get_text("up_to") else None
    # Recompute the overlaps, because another analysis may have run since the steward loaded the page.
    overlaps = [overlap.earlier_analysis_id for overlap in review.build_review(node, record, cap).overlaps]
    if not set(overlaps) <= set(context.get_text_list("overlap")):
        raise WardstarError("it is held back; reject it, or accept each disclosure risk")
    policy.approve_request(node, record.id, context.user.name, cap, overlaps)
    return context.redirect_to("/")


@pages.post("/requests/{id}/reject", STEWARD_ROLES, error_view=show_request)
def submit_rejection(context: NodeRequestContext, id: str) -> Response:
    """Reject a request or revoke its approval."""
    policy.reject_request(context.service, id, context.user.name)
    return context.redirect_to(f"/requests/{context.service.request_repository.find(id).id}")


def _summarize_request(node: Node, record: RequestRecord) -> tuple[str, str]:
    """Return the headline and cost, or placeholders if the request's method has since been removed or changed."""
    try:
        return review.format_headline(record), review.format_cost(node, record)
    except InvalidInputError:
        return f"{record.kind} that this node cannot read", "unknown"


def _read_script_log_tail(node: Node, record: RequestRecord) -> str:
    """Return the last `_MAX_OUTPUT_BYTES` of the script's log, or an empty string if there is no log."""
    if not (path := node.get_script_log_path(record)).exists():
        return ""
    with path.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _MAX_OUTPUT_BYTES, 0))
        return file.read(_MAX_OUTPUT_BYTES).decode(errors="replace")
