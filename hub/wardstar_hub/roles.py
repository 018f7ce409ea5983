"""The groups of roles by which both the API and the console authorise requests."""

from wardstar.api.schemas import Caller

USER_ROLES = ("operator", "researcher", "auditor")
REQUESTER_ROLES = ("operator", "researcher")
AUDIT_ROLES = ("operator", "auditor")
OPERATOR_ROLES = ("operator",)


def get_requester_filter(caller: Caller) -> str | None:
    """Return the only requester whose analyses and studies `caller` may see, or None if `caller` may see all."""
    return caller.name if caller.role == "researcher" else None
