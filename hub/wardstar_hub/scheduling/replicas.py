"""Membership of the replica set: lease renewal, and events from other replicas.

The audit log is the event stream. Every change that a request waits for has an entry there, so replicas need no second
channel that could lose a message.
"""

import threading
import time
from collections.abc import Callable

import structlog

from wardstar.audit import Entry
from wardstar.retry import Backoff, run_periodically
from wardstar_hub.scheduling.connections import ConnectionTracker
from wardstar_hub.store import audit
from wardstar_hub.store.database import TRANSIENT_ERRORS, Database
from wardstar_hub.store.leases import LeaseRepository, Replica

POLL_INTERVAL_SECONDS = 0.1

log = structlog.get_logger()


class ReplicaSet:
    """Renews this replica's lease, tracks the live replicas, and follows the audit log."""

    def __init__(
        self, database: Database, connection_tracker: ConnectionTracker, local_replica: Replica, lease_seconds: float
    ) -> None:
        self.local_replica = local_replica
        self.live_replicas: dict[str, Replica] = {}
        self._database = database
        self._leases = LeaseRepository(database)
        self._connection_tracker = connection_tracker
        self._lease_seconds = lease_seconds
        self._stop_event = threading.Event()
        self._threads: list[threading.Thread] = []
        self._last_renewal: tuple[float, set[str]] = -lease_seconds, set()
        self._last_entry_number = audit.count_entries(database)

    def start_membership(self, on_entry: Callable[[Entry], None], on_change: Callable[[], None]) -> None:
        """Register this replica and start its background threads.

        `on_entry` is called with each new audit entry, and `on_change` whenever a replica joins or leaves.
        """
        self._refresh_membership(on_change)
        # Use separate threads, so that a backlog of audit entries cannot delay lease renewal.
        for task in lambda: self._refresh_membership(on_change), lambda: self._dispatch_audit_entries(on_entry):
            self._threads.append(threading.Thread(target=self._run_periodically, args=(task,), daemon=True))
            self._threads[-1].start()

    def stop_membership(self) -> None:
        """Stop the background threads and release the lease, so that other replicas can take over immediately."""
        self._stop_event.set()
        for thread in self._threads:
            thread.join(2)
        try:
            self._leases.release_lease(self.local_replica.id)
        except TRANSIENT_ERRORS as error:
            log.error("cannot release the lease; other replicas will take over when it expires", cause=str(error))

    def _run_periodically(self, task: Callable[[], None]) -> None:
        run_periodically(
            task,
            POLL_INTERVAL_SECONDS,
            lambda cause: log.error("cannot synchronise with the other replicas; retrying", cause=cause),
            initial_delay_seconds=POLL_INTERVAL_SECONDS,
            backoff=Backoff(1 + POLL_INTERVAL_SECONDS, factor=1),
            stop_event=self._stop_event,
        )

    def _refresh_membership(self, on_change: Callable[[], None]) -> None:
        renewed_at, published_sites = self._last_renewal
        now = time.monotonic()
        connected_sites = self._connection_tracker.get_local_sites()
        if now > renewed_at + min(1, self._lease_seconds / 4) or connected_sites != published_sites:
            self._leases.renew_lease(self.local_replica, self._lease_seconds, connected_sites)
            self._last_renewal = now, connected_sites
            if self._database.evict_stalled_writer(self._lease_seconds):
                log.warning("rolled back the transaction of a replica that had stalled in it")
        sites_by_replica = self._leases.list_live_replicas()
        self._connection_tracker.remote_sites = frozenset(
            site for other in sites_by_replica if other != self.local_replica for site in sites_by_replica[other]
        )
        previous_replicas = self.live_replicas
        self.live_replicas = {replica.id: replica for replica in sites_by_replica}
        if self.live_replicas != previous_replicas:
            log.info("replicas", live=" ".join(sorted(self.live_replicas)))
            on_change()

    def _dispatch_audit_entries(self, on_entry: Callable[[Entry], None]) -> None:
        for entry in audit.read_entries(self._database, self._last_entry_number):
            on_entry(entry)
            self._last_entry_number = entry.number
