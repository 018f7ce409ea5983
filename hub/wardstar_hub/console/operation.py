"""Console pages for the hub's operator and auditors."""

from functools import partial

from starlette.responses import Response

from wardstar.api.schemas import InvitationRequest, TokenRequest
from wardstar.document import validate_document
from wardstar.web.audit import export_audit_log, render_audit_log
from wardstar.web.pages import PageRouter
from wardstar_hub.console.context import HubRequestContext
from wardstar_hub.roles import AUDIT_ROLES, OPERATOR_ROLES
from wardstar_hub.store import audit, identities

pages = PageRouter()


@pages.get("/people", OPERATOR_ROLES)
def list_people(context: HubRequestContext, name: str = "") -> Response:
    """Render the token holders and sites. `name` is unused: it receives the path parameter of a failed form."""
    hub = context.service
    return context.render_template(
        "people.html", holders=identities.list_token_holders(hub.database), sites=hub.sites.list_sites()
    )


@pages.post("/people/tokens", OPERATOR_ROLES, error_view=list_people)
def issue_token(context: HubRequestContext) -> Response:
    """Create a user's token and render its key."""
    request = validate_document(TokenRequest, {name: context.get_text(name) for name in ("name", "role", "days")})
    grant = context.service.accounts.issue_token(context.user.name, request.name, request.role, request.days)
    return context.render_template("grant.html", grant=grant, name=request.name, is_invitation=False)


@pages.post("/people/invitations", OPERATOR_ROLES, error_view=list_people)
def invite_site(context: HubRequestContext) -> Response:
    """Create a site's invitation and render its key."""
    request = validate_document(
        InvitationRequest, {"site": context.get_text("site"), "days": context.get_text("invitation_days")}
    )
    grant = context.service.accounts.issue_token(context.user.name, request.site, "invitation", request.days)
    return context.render_template("grant.html", grant=grant, name=request.site, is_invitation=True)


@pages.post("/people/{name}/revoke", OPERATOR_ROLES, error_view=list_people)
def revoke_tokens(context: HubRequestContext, name: str) -> Response:
    """Revoke every token and invitation of `name`."""
    context.service.accounts.revoke_tokens(context.user.name, name)
    return context.redirect_to("/people")


@pages.post("/people/{name}/readmit", OPERATOR_ROLES, error_view=list_people)
def readmit_user(context: HubRequestContext, name: str) -> Response:
    """Allow the revoked single sign-on user `name` to sign in again."""
    identities.readmit_identity(context.service.database, context.user.name, name)
    return context.redirect_to("/people")


@pages.get("/audit", AUDIT_ROLES)
def show_audit(context: HubRequestContext) -> Response:
    """Render one page of the audit log."""
    database = context.service.database
    return render_audit_log(context, audit.count_entries(database), partial(audit.read_entries, database))


@pages.get("/audit.jsonl", AUDIT_ROLES)
def export_audit(context: HubRequestContext) -> Response:
    """Return the audit log as a JSON Lines download."""
    return export_audit_log(partial(audit.read_entries, context.service.database))
