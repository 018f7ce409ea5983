"""Listing of sites, and processing of their nodes' reports."""

from wardstar.api.catalogue import Dictionary, parse_published_dictionary
from wardstar.api.node_messages import NodeReport, SiteProfile
from wardstar.api.schemas import SiteInfo
from wardstar_hub.errors import ContentTooLargeError, ForbiddenError
from wardstar_hub.scheduling.connections import ConnectionTracker
from wardstar_hub.scheduling.events import EventNotifier
from wardstar_hub.scheduling.scheduler import Scheduler
from wardstar_hub.store.accounts import AccountRepository
from wardstar_hub.store.site_statuses import SiteStatusRepository

MAX_REPORT_ENTRIES = 30_000


class SiteService:
    """The operations on sites' profiles and statuses."""

    def __init__(
        self,
        site_statuses: SiteStatusRepository,
        accounts: AccountRepository,
        scheduler: Scheduler,
        connection_tracker: ConnectionTracker,
        notifier: EventNotifier,
    ) -> None:
        self._site_statuses = site_statuses
        self._accounts = accounts
        self._scheduler = scheduler
        self._connection_tracker = connection_tracker
        self._notifier = notifier

    def list_sites(self) -> list[SiteInfo]:
        """Return every active site with its connection state and its last reported profile."""
        online_sites = self._connection_tracker.get_online_sites()
        return [
            SiteInfo(
                name=name,
                online=name in online_sites,
                datasets=profile.datasets if profile else {},
                noise_by=profile.policy.noise_by if profile else None,
                allows_exact=bool(profile and profile.allows_exact),
                dictionaries=_parse_dictionaries(profile) if profile else {},
            )
            for name, profile in self._accounts.get_site_profiles().items()
        ]

    def process_report(self, site: str, report: NodeReport) -> None:
        """Store the profile, ledger checkpoint and statuses that `site` reports, and notify waiters of any change.

        Raise ContentTooLargeError above MAX_REPORT_ENTRIES, and ForbiddenError if it holds another site's key.
        """
        if max(len(report.statuses), len(report.profile.datasets)) > MAX_REPORT_ENTRIES:
            raise ContentTooLargeError(
                f"a node reports at most {MAX_REPORT_ENTRIES:,} datasets, and as many open requests"
            )
        if any(
            site_status.participant and site_status.participant.public_key.site != site
            for site_status in report.statuses.values()
        ):
            raise ForbiddenError("a node reports only its own keys")
        # Reject an unparsable dictionary now, so that it cannot break a later site listing.
        _parse_dictionaries(report.profile)
        # Store the ledger checkpoint before the site statuses: `ready` lets the scheduler start spending the reserved
        # budget.
        self._accounts.record_site_report(site, report.profile, report.ledger_checkpoint)
        for subject in self._site_statuses.update_statuses(site, report.statuses):
            self._notifier.notify_subscribers("analysis", subject)
            self._scheduler.request_reconcile()


def _parse_dictionaries(profile: SiteProfile) -> dict[str, Dictionary]:
    return {dataset: parse_published_dictionary(text) for dataset, text in profile.dictionaries.items()}
