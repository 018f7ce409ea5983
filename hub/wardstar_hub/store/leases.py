"""Fenced leases that assign analyses to replicas.

A replica owns its analyses for as long as it renews its row. Each claim increments the analysis's fencing token, and
every write for the analysis is conditional on that token. Time therefore decides when another replica may take over,
but never which replica may write.
"""

from collections.abc import Collection
from dataclasses import dataclass

from sqlalchemy import Connection, Integer, bindparam, case, or_, select

from wardstar.errors import AnalysisFailedError
from wardstar.outcome import OPEN_STATUSES
from wardstar_hub.store.audit import HUB_ACTOR, AuditAction, append_audit_entry
from wardstar_hub.store.database import Database
from wardstar_hub.store.schema import analyses, replicas

MAX_TAKEOVERS = 5
"""The limit on consecutive takeovers with no completed round.

An analysis that crashes its owner would otherwise crash every replica.
"""

_FENCED_UPDATE = (
    analyses.update()
    .where(analyses.c.id == bindparam("analysis"), analyses.c.fence == bindparam("lease_fence"))
    .where(analyses.c.status == "running")
    .values(rounds=analyses.c.rounds + bindparam("added_rounds"))
    .values(takeovers=case((bindparam("added_rounds", type_=Integer) > 0, 0), else_=analyses.c.takeovers))
)


class LeaseLostError(AnalysisFailedError):
    """A write was rejected because the analysis has ended or has a newer owner."""

    def __init__(self) -> None:
        super().__init__("the analysis has ended, or another replica has taken it over")


@dataclass(frozen=True)
class Lease:
    """Ownership of the analysis with the id `analysis`, under the fencing token `fence`."""

    analysis: str
    fence: int

    def verify_fence(self, connection: Connection, rounds: int = 0) -> None:
        """Raise LeaseLostError unless this lease is current. Call it in the transaction of the write that it guards.

        The same statement adds `rounds` to the analysis's round count and, if that is positive, resets its takeover
        count.
        """
        parameters = {"analysis": self.analysis, "lease_fence": self.fence, "added_rounds": rounds}
        if not connection.execute(_FENCED_UPDATE, parameters).rowcount:
            raise LeaseLostError

    def build_object_key(self, kind: str, name: str) -> str:
        """Return an object key that includes the fencing token.

        Objects are written before the fence is verified, so two owners must never share a key.
        """
        return f"{kind}/{self.analysis}/{self.fence}/{name}"


@dataclass(frozen=True)
class Replica:
    """A hub process, with the URL and certificate of its peer listener."""

    id: str
    url: str
    certificate: str
    """Generated at startup. Other replicas accept only this certificate from it."""


class LeaseRepository:
    """Stores the replicas' leases and the ownership of analyses."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._is_live = replicas.c.expires > database.now
        self._select_live_replicas = select(replicas).where(self._is_live)

    def claim_analysis(self, analysis_id: str, replica_id: str) -> Lease | None:
        """Make `replica_id` the analysis's owner, and return the lease.

        Return None if the analysis has ended or has another live owner.
        """
        is_owner_live = select(replicas.c.id).where(replicas.c.id == analyses.c.owner, self._is_live).exists()
        is_claimable = or_(analyses.c.owner == replica_id, ~is_owner_live)
        query = select(analyses.c.owner, analyses.c.fence, analyses.c.takeovers).where(analyses.c.id == analysis_id)
        with self._database.write() as connection:
            if not (row := connection.execute(query.where(analyses.c.status.in_(OPEN_STATUSES), is_claimable)).first()):
                return None
            takeover_count = row.takeovers + (row.owner not in (None, replica_id))
            ownership_fields = {
                "status": "running",
                "owner": replica_id,
                "fence": row.fence + 1,
                "takeovers": takeover_count,
            }
            connection.execute(analyses.update().filter_by(id=analysis_id).values(ownership_fields))
            if row.owner != replica_id:
                action = AuditAction.TAKEN_OVER if row.owner else AuditAction.STARTED
                append_audit_entry(connection, HUB_ACTOR, action, analysis_id, replica=replica_id)
        return Lease(analysis_id, row.fence + 1)

    def reset_takeover_count(self, replica_id: str) -> None:
        """Reset the takeover count of the replica's analyses.

        Call this at a graceful shutdown, so that only crashes count towards MAX_TAKEOVERS.
        """
        with self._database.read() as connection:
            connection.execute(analyses.update().filter_by(status="running", owner=replica_id).values(takeovers=0))

    def is_latest(self, lease: Lease) -> bool:
        """Return whether the analysis has not been claimed again since `lease`."""
        with self._database.read() as connection:
            return bool(connection.scalar(select(analyses.c.fence).filter_by(id=lease.analysis)) == lease.fence)

    def renew_lease(self, replica: Replica, lease_seconds: float, connected_sites: Collection[str] = ()) -> None:
        """Extend the lease of `replica` to `lease_seconds` from now, and publish its `connected_sites`.

        This does not take the write lock, which a stalled writer may hold.
        """
        lease_fields = {"expires": self._database.now + lease_seconds, "connected": " ".join(connected_sites)}
        with self._database.read() as connection:
            if not connection.execute(replicas.update().filter_by(id=replica.id).values(lease_fields)).rowcount:
                connection.execute(replicas.delete().where(~self._is_live))
                connection.execute(replicas.insert().values(vars(replica) | lease_fields))

    def release_lease(self, replica_id: str) -> None:
        """Delete the replica's row, so that its analyses can be claimed immediately."""
        with self._database.read() as connection:
            connection.execute(replicas.delete().filter_by(id=replica_id))

    def list_live_replicas(self) -> dict[Replica, list[str]]:
        """Return each replica with an unexpired lease, and the sites that are connected to it."""
        with self._database.read() as connection:
            rows = connection.execute(self._select_live_replicas)
            return {Replica(row.id, row.url, row.certificate): row.connected.split() for row in rows}
