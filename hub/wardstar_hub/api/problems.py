"""Conversion of exceptions to RFC 9457 problem details."""

from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import compile_path

from wardstar.api.schemas import FieldProblem, Problem
from wardstar.errors import InvalidInputError, SandboxError
from wardstar_hub.errors import HttpError, translate_transient_error
from wardstar_hub.store.database import TRANSIENT_ERRORS

PROBLEM_MEDIA_TYPE = "application/problem+json"

_PROBLEM_CONTENT = {PROBLEM_MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {
        "description": "The request was rejected; `detail` gives the cause and how to fix it.",
        "content": _PROBLEM_CONTENT,
    },
    "5XX": {"description": "The hub cannot do this now.", "content": _PROBLEM_CONTENT},
}


def register_error_handlers(app: FastAPI) -> None:
    """Make `app` respond to every exception with problem details."""
    client_errors = HttpError, InvalidInputError, RequestValidationError, HTTPException, ClientDisconnect
    for error_type in (*client_errors, SandboxError, *TRANSIENT_ERRORS, Exception):
        app.add_exception_handler(error_type, _handle_exception)


async def _handle_exception(request: Request, error: Exception) -> Response:
    match error:
        case HttpError():
            headers = {"www-authenticate": "Bearer"} if error.status == 401 else {}
            return _build_problem_response(error.status, str(error), headers=headers)
        case InvalidInputError():
            return _build_problem_response(422, str(error), error.fields)
        case RequestValidationError():
            fields = [(str(problem["loc"][-1]), problem["msg"]) for problem in error.errors()]
            return _build_problem_response(422, "\n".join(f"{field}: {message}" for field, message in fields), fields)
        case HTTPException(status_code=405):
            allowed = ", ".join(_get_allowed_methods(request))
            return _build_problem_response(
                405, f"this path takes {allowed}; see /openapi.json", headers={"allow": allowed}
            )
        case HTTPException():
            return _build_problem_response(
                error.status_code, f"{error.detail}; see /openapi.json", headers=error.headers
            )
        case ClientDisconnect():
            return _build_problem_response(400, "the request body was incomplete; send it again")
        case SandboxError():
            return _build_problem_response(503, f"the hub cannot run scripts; tell its operator: {error}")
        case _ if isinstance(error, TRANSIENT_ERRORS):
            return await _handle_exception(request, translate_transient_error(error))
    return _build_problem_response(500, "internal error in the hub; its operator will find it in the log")


def _get_allowed_methods(request: Request) -> list[str]:
    """Return the HTTP methods of all routes on the request's path. Starlette reports only those of the first."""
    path_items = request.app.openapi()["paths"].items()
    matches = (methods for path, methods in path_items if compile_path(path)[0].match(request.scope["path"]))
    return sorted(map(str.upper, next(matches, ["get"])))


def _build_problem_response(
    status: int, detail: str, fields: Sequence[tuple[str, str]] = (), headers: Mapping[str, str] | None = None
) -> Response:
    errors = [FieldProblem(field=field, message=message) for field, message in fields]
    problem = Problem(title=HTTPStatus(status).phrase, status=status, detail=detail, errors=errors)
    return Response(problem.model_dump_json(), status, headers, PROBLEM_MEDIA_TYPE)
