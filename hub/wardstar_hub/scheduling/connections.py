"""Tracking of connected nodes. A connected node has a pending long poll at the hub, or is between two polls."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

_GRACE_SECONDS = 2


class ConnectionTracker:
    """Tracks which sites are connected to this replica and to the others."""

    def __init__(self) -> None:
        self.remote_sites: frozenset[str] = frozenset()
        """The sites that are connected to other replicas."""
        self._poll_counts: Counter[str] = Counter()
        self._last_poll_ends: dict[str, float] = {}

    @contextmanager
    def track_connection(self, site: str) -> Iterator[None]:
        """Count `site` as connected for the duration of the context."""
        self._poll_counts[site] += 1
        try:
            yield
        finally:
            self._last_poll_ends[site] = time.monotonic()
            self._poll_counts[site] -= 1

    def get_local_sites(self) -> set[str]:
        """Return the sites that have a pending poll at this replica, or had one in the last `_GRACE_SECONDS`."""
        cutoff = time.monotonic() - _GRACE_SECONDS
        return {
            site for site, count in self._poll_counts.copy().items() if count or self._last_poll_ends[site] > cutoff
        }

    def get_online_sites(self) -> set[str]:
        """Return the sites that are connected to any replica."""
        return self.get_local_sites() | self.remote_sites
