"""Errors with which the hub rejects a request, each with its HTTP status code."""

import structlog

from wardstar.errors import WardstarError

log = structlog.get_logger()


class HttpError(WardstarError):
    """Base class of errors that are reported to the client with the HTTP status code `status`."""

    status: int


class UnauthorizedError(HttpError):
    """The token is missing, unknown, revoked or expired."""

    status = 401


class ForbiddenError(HttpError):
    """The caller is not permitted to perform the action."""

    status = 403


class NotFoundError(HttpError):
    """The resource does not exist, or is not visible to the caller."""

    status = 404


class ConflictError(HttpError):
    """The request conflicts with the current state of the resource or the hub."""

    status = 409


class GoneError(HttpError):
    """The result has been deleted under the retention policy."""

    status = 410


class UnavailableError(HttpError):
    """The hub cannot serve the request at present."""

    status = 503


class ContentTooLargeError(HttpError):
    """The request exceeds a size limit."""

    status = 413


class TooManyRequestsError(HttpError):
    """The request exceeds a limit on concurrent or open requests."""

    status = 429


def translate_transient_error(error: Exception) -> UnavailableError:
    """Log the storage failure `error` and return an UnavailableError that does not disclose its cause."""
    log.error("cannot use the hub's disk, database or bucket", cause=str(error))
    return UnavailableError("the hub cannot use its disk, database or bucket; tell its operator, and try again")
