"""Construction of the hub's FastAPI applications."""

from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from pydantic.json_schema import models_json_schema

from wardstar.api.schemas import InvitationRequest, Problem, TokenRequest
from wardstar.spec.analysis import Analysis, Study
from wardstar_hub.api import nodes, operation, research, rounds
from wardstar_hub.api.problems import ERROR_RESPONSES, register_error_handlers
from wardstar_hub.api.relay import Relay
from wardstar_hub.console.app import mount_console
from wardstar_hub.metrics import RequestTimingMiddleware
from wardstar_hub.services.hub import Hub

_NO_TELEMETRY: Any = {"tracing": False, "metrics": False, "logs": False, "auto_configure": False}


class _Api(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Return the OpenAPI document, with the schemas of errors and of the bodies that routes parse themselves."""
        if not self.openapi_schema:
            models = Analysis, Study, InvitationRequest, TokenRequest, Problem
            template = "#/components/schemas/{model}"
            _, schemas = models_json_schema([(model, "validation") for model in models], ref_template=template)
            super().openapi()["components"]["schemas"] |= schemas["$defs"]
        return super().openapi()


def build_app(hub: Hub) -> FastAPI:
    """Return the public application: the REST API and the console."""
    app = _Api(
        title="Wardstar",
        summary="Federated analysis across hospitals, with differential privacy.",
        version=version("wardstar"),
        responses=ERROR_RESPONSES,
        generate_unique_id_function=lambda route: route.name,
        # The interactive documentation pages would load scripts from third-party hosts.
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        telemetry=_NO_TELEMETRY,
    )
    app.state.hub, app.state.relay = hub, Relay(hub)
    app.add_middleware(RequestTimingMiddleware)
    register_error_handlers(app)
    for module in (rounds, nodes, research, operation):
        app.include_router(module.router)
    mount_console(app, hub)
    return app


def build_peer_app(hub: Hub) -> FastAPI:
    """Return the application that serves the round polls relayed by other replicas."""
    app = FastAPI(openapi_url=None, redirect_slashes=False, telemetry=_NO_TELEMETRY)
    app.state.hub = hub
    register_error_handlers(app)
    app.include_router(rounds.relayed_router)
    return app
