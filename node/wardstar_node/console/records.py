"""Console pages for the budget, peer keys, local errors and the audit log."""

from starlette.responses import Response

from wardstar.privacy.keys import compute_fingerprint
from wardstar.web.audit import export_audit_log, render_audit_log
from wardstar.web.pages import PageRouter
from wardstar_node.console import steward_accounts
from wardstar_node.console.context import NodeRequestContext, parse_percent_input
from wardstar_node.console.sessions import STEWARD_ROLES
from wardstar_node.governance import rollback_detection

_MAX_LISTED_ERRORS = 200

pages = PageRouter()


@pages.get("/budget", STEWARD_ROLES)
def show_budget(context: NodeRequestContext) -> Response:
    """Show the ledger's amounts and the requests that use budget."""
    node = context.service
    return context.render_template(
        "budget.html",
        budget=node.config.budget,
        ledger=node.ledger,
        records=node.request_repository.list_using_budget()[::-1],
    )


@pages.post("/budget", STEWARD_ROLES, error_view=show_budget)
def submit_settlement(context: NodeRequestContext) -> Response:
    """Settle a restored ledger with the spent percentage from the form."""
    rollback_detection.settle_ledger(context.service, context.user.name, parse_percent_input(context.get_text("spent")))
    return context.redirect_to("/budget")


@pages.get("/peers", STEWARD_ROLES)
def list_peers(context: NodeRequestContext) -> Response:
    """Show this node's key fingerprint and the pinned keys of its peers."""
    node = context.service
    return context.render_template(
        "peers.html",
        node_fingerprint=compute_fingerprint(node.credentials.identity.public_key),
        peers=node.peers.list_pins(),
    )


@pages.post("/peers", STEWARD_ROLES, error_view=list_peers)
def confirm_peer(context: NodeRequestContext) -> Response:
    """Confirm the peer fingerprint from the form."""
    site = steward_accounts.validate_name(context.get_text("site"))
    context.service.peers.confirm_key(
        context.user.name, site, context.get_text("fingerprint"), bool(context.get_text("replace"))
    )
    return context.redirect_to("/peers")


@pages.get("/errors", STEWARD_ROLES)
def list_errors(context: NodeRequestContext) -> Response:
    """Show the latest requests that had an error or were refused."""
    return context.render_template(
        "errors.html", records=context.service.request_repository.list_failed(_MAX_LISTED_ERRORS)
    )


@pages.post("/errors", STEWARD_ROLES, error_view=list_errors)
def find_error(context: NodeRequestContext) -> Response:
    """Redirect to the request with the error reference or id from the form."""
    record = context.service.request_repository.find(context.get_text("reference").strip().lower())
    return context.redirect_to(f"/requests/{record.id}")


@pages.get("/audit", STEWARD_ROLES)
def show_audit(context: NodeRequestContext) -> Response:
    """Show a page of the audit log."""
    audit = context.service.audit
    last_entry = audit.get_last_entry()
    return render_audit_log(
        context, last_entry.number if last_entry else 0, lambda after: audit.iter_entries(after + 1)
    )


@pages.get("/audit.jsonl", STEWARD_ROLES)
def export_audit(context: NodeRequestContext) -> Response:
    """Download the audit log as JSON Lines."""
    return export_audit_log(lambda after: context.service.audit.iter_entries(after + 1))
