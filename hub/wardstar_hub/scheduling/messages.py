"""Descriptions of site statuses for the researcher."""

from functools import lru_cache

from wardstar.api.node_messages import SiteStatus
from wardstar.api.schemas import SiteProgress
from wardstar.errors import RefusalCode

_STATE_DESCRIPTIONS = {
    "offered": "has not seen the request yet",
    "pending": "waiting for its steward",
    "approved": "approved",
    "ready": "ready",
}


def format_site_error(site_status: SiteStatus) -> str:
    """Return the explanation of the site's refusal code, followed by its reference if it has one."""
    reference = f" (reference {site_status.reference})" if site_status.reference else ""
    return (site_status.reason or RefusalCode.INTERNAL).explanation + reference


def describe_site_statuses(
    site_statuses: dict[str, SiteStatus], is_open: bool, online_sites: set[str]
) -> list[SiteProgress]:
    """Return each site's progress. While the request `is_open`, sites not in `online_sites` are shown as offline."""
    return [
        _describe_site_status(site, site_status, is_open, site in online_sites)
        for site, site_status in site_statuses.items()
    ]


@lru_cache(maxsize=8192)
def _describe_site_status(site: str, site_status: SiteStatus, is_open: bool, is_online: bool) -> SiteProgress:
    """Return one site's progress. This is cached because a listing of analyses repeats the same statuses."""
    detail = (
        format_site_error(site_status)
        if site_status.reason or site_status.state == "refused"
        else _STATE_DESCRIPTIONS[site_status.state]
    )
    if is_open and not is_online:
        detail = "offline; its node is not connected to the hub"
    return SiteProgress(name=site, state=site_status.state, online=is_online, detail=detail)
