"""FastAPI dependencies: the hub, the authenticated caller, and request bodies of bounded size."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any

from fastapi import Depends, Header, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.openapi.models import HTTPBearer
from fastapi.security.base import SecurityBase
from fastapi.security.utils import get_authorization_scheme_param
from pydantic import BaseModel

from wardstar.api.schemas import Caller
from wardstar.document import MAX_BYTES, parse_json, parse_yaml, validate_document
from wardstar_hub import roles
from wardstar_hub.errors import ContentTooLargeError, ForbiddenError, UnauthorizedError
from wardstar_hub.services.hub import Hub

BINARY_MEDIA_TYPE = "application/octet-stream"
BINARY_CONTENT = {"content": {BINARY_MEDIA_TYPE: {"schema": {"type": "string", "format": "binary"}}}}
"""The OpenAPI description of a binary body."""


async def _get_hub(request: Request) -> Hub:
    hub: Hub = request.app.state.hub
    return hub


async def _get_bearer_token(request: Request) -> str:
    scheme, token = get_authorization_scheme_param(request.headers.get("authorization"))
    if scheme.lower() != "bearer" or not token:
        raise UnauthorizedError("send `Authorization: Bearer TOKEN`, with a token from the hub's operator")
    if token.startswith("wardstar://"):
        raise UnauthorizedError(
            "this is a key; send only its token, which follows `wardstar://` up to the first : or @"
        )
    return token


async def authenticate_request(request: Request) -> Caller:
    """Return the caller that holds the request's bearer token. Raise UnauthorizedError if it is missing or invalid."""
    return await (await _get_hub(request)).authenticator.authenticate_token(await _get_bearer_token(request))


class _RoleRequirement(SecurityBase):
    """A dependency that returns the caller, and raises ForbiddenError unless it has one of `allowed_roles`.

    It has no sub-dependencies, because each would add overhead to every response of every round.
    """

    model = HTTPBearer(description="A token from `wardstar hub token`.")
    scheme_name = "HTTPBearer"

    def __init__(self, *allowed_roles: str) -> None:
        self.allowed_roles = allowed_roles

    async def __call__(self, request: Request) -> Caller:
        caller = await authenticate_request(request)
        if caller.role not in self.allowed_roles:
            message = f"this needs the role {' or '.join(self.allowed_roles)}, and this token's is {caller.role}"
            hint = "; a key is for `wardstar login`, and an invitation for `wardstar node join`"
            raise ForbiddenError(message + (hint if "invitation" in (caller.role, *self.allowed_roles) else ""))
        return caller


HubDependency = Annotated[Hub, Depends(_get_hub)]
BearerToken = Annotated[str, Depends(_get_bearer_token)]
UserCaller = Annotated[Caller, Depends(_RoleRequirement(*roles.USER_ROLES))]
RequesterCaller = Annotated[Caller, Depends(_RoleRequirement(*roles.REQUESTER_ROLES))]
AuditCaller = Annotated[Caller, Depends(_RoleRequirement(*roles.AUDIT_ROLES))]
OperatorCaller = Annotated[Caller, Depends(_RoleRequirement(*roles.OPERATOR_ROLES))]
require_node_role = _RoleRequirement("node")
NodeCaller = Annotated[Caller, Depends(require_node_role)]
InvitedCaller = Annotated[Caller, Depends(_RoleRequirement("invitation"))]
IdempotencyKey = Annotated[
    str | None,
    Header(
        pattern=r"^[!-~]{1,255}$", description="A random string. Repeating it with the same body creates no duplicate."
    ),
]


async def read_body(request: Request, max_bytes: int = MAX_BYTES) -> bytes:
    """Return the request's body.

    Raise ContentTooLargeError if it exceeds `max_bytes`, and UnauthorizedError if the token is no longer valid.
    """
    size_error = ContentTooLargeError(f"the request body may be at most {max_bytes >> 20} MiB; reduce its size")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise size_error
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > max_bytes:
            raise size_error
    # The sender controls how long the upload takes, and its token may have been revoked in the meantime.
    await authenticate_request(request)
    return bytes(body)


def make_body_parser[M: BaseModel](model: type[M]) -> Callable[[Request], Awaitable[M]]:
    """Return a dependency that parses a JSON or YAML body into `model`, with the same errors as for a file."""

    async def parse_body(request: Request) -> M:
        parse = parse_json if "json" in request.headers.get("content-type", "").lower() else parse_yaml
        body = await read_body(request)
        return await run_in_threadpool(lambda: validate_document(model, parse(body)))

    return parse_body


def describe_request_body(model: type[BaseModel], **example: Any) -> dict[str, Any]:
    """Return the OpenAPI description of a body that `make_body_parser(model)` parses, with `example` as its example."""
    body = {"schema": {"$ref": f"#/components/schemas/{model.__name__}"}, "example": example}
    return {"requestBody": {"required": True, "content": {"application/json": body, "application/yaml": body}}}
