"""Construction of the console application."""

import os

from fastapi import FastAPI, Response
from fastapi.responses import RedirectResponse

from wardstar.web.app import AuthenticatedApp, MenuLink
from wardstar_hub.console import analyses, launch, operation, sign_in, sites
from wardstar_hub.console.oidc_settings import read_oidc_settings
from wardstar_hub.errors import translate_transient_error
from wardstar_hub.roles import AUDIT_ROLES, OPERATOR_ROLES, REQUESTER_ROLES, USER_ROLES
from wardstar_hub.services.hub import Hub
from wardstar_hub.store.database import TRANSIENT_ERRORS
from wardstar_hub.store.sessions import SessionRepository

_MENU = (
    MenuLink("Analyses", "/", USER_ROLES),
    MenuLink("Launch", "/launch", REQUESTER_ROLES),
    MenuLink("Studies", "/studies", USER_ROLES),
    MenuLink("Sites", "/sites", USER_ROLES),
    MenuLink("Catalogue", "/catalogue", USER_ROLES),
    MenuLink("People", "/people", OPERATOR_ROLES),
    MenuLink("Audit log", "/audit", AUDIT_ROLES),
)


def mount_console(app: FastAPI, hub: Hub) -> None:
    """Mount the console on `app` at /console, and redirect the root path to it."""
    sessions = SessionRepository(hub.database)
    website = AuthenticatedApp("console", f"{hub.address.url}/console", __package__, _MENU, hub, sessions)
    sign_in_pages = sign_in.build_sign_in_pages(website, sessions, read_oidc_settings(os.environ))
    page_groups = [sign_in_pages, analyses.pages, launch.pages, sites.pages, operation.pages]
    app.mount(
        "/console",
        website.build_asgi_app(
            page_groups, error_converters=dict.fromkeys(TRANSIENT_ERRORS, translate_transient_error)
        ),
    )

    @app.get("/", name="open_console", include_in_schema=False)
    @app.get("/console", name="open_console", include_in_schema=False)
    def redirect_to_console() -> Response:
        return RedirectResponse(f"{website.root}/")
