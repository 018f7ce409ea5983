"""Claims each analysis once its sites are ready or its owner's lease has expired, and ends those that cannot proceed.

The scheduler reconciles against the database, so a restart, a takeover and normal operation share one code path.
"""

import secrets
import threading
import time
from contextlib import suppress

import structlog

from wardstar.audit import Entry
from wardstar.errors import RefusalCode
from wardstar.outcome import Status
from wardstar.spec.analysis import STANDALONE_ANALYSIS_DAYS
from wardstar_hub import metrics
from wardstar_hub.scheduling.events import EventNotifier
from wardstar_hub.scheduling.execution import Execution, ExecutionResources
from wardstar_hub.scheduling.messages import format_site_error
from wardstar_hub.scheduling.replicas import ReplicaSet
from wardstar_hub.scheduling.transport import LongPollTransport
from wardstar_hub.store.accounts import SECONDS_PER_DAY
from wardstar_hub.store.analyses import AnalysisRecord
from wardstar_hub.store.audit import HUB_ACTOR, AuditAction
from wardstar_hub.store.database import TRANSIENT_ERRORS
from wardstar_hub.store.leases import MAX_TAKEOVERS, Replica
from wardstar_hub.store.site_statuses import SiteFailure, SiteStatusRepository

MAX_RUNNING_ANALYSES = 64
"""The limit per replica. Further analyses stay queued."""

_MIN_RECONCILE_INTERVAL_SECONDS = 0.02
"""Coalesces a burst of events into a few reconciliations."""
_APPROVAL_TIMEOUT_SECONDS = STANDALONE_ANALYSIS_DAYS * SECONDS_PER_DAY
_TAKEOVER_LIMIT_ERROR = (
    f"the analysis exceeded the limit of {MAX_TAKEOVERS} replica takeovers in one round, possibly by running out of "
    "memory; reduce its size, or ask the hub's operator to raise the hub's memory limit"
)
_ASSIGNMENT_ACTIONS = {
    AuditAction.SUBMITTED,
    AuditAction.STUDY_CLOSED,
    AuditAction.COMPLETED,
    AuditAction.FAILED,
    AuditAction.REJECTED,
    AuditAction.CANCELLED,
}
"""The actions that open or end a study or an analysis, and so change its sites' assignments."""

log = structlog.get_logger()


class Scheduler:
    """Starts, stops and ends the analyses of one replica."""

    def __init__(
        self,
        resources: ExecutionResources,
        site_statuses: SiteStatusRepository,
        notifier: EventNotifier,
        replica_set: ReplicaSet | None,
    ) -> None:
        self.replica_id = replica_set.local_replica.id if replica_set else secrets.token_hex(6)
        self._resources = resources
        self._analysis_repository = resources.analysis_repository
        self._site_statuses = site_statuses
        self._notifier = notifier
        self._replica_set = replica_set
        self._executions: dict[str, Execution] = {}
        self._owners: dict[str, str | None] = {}
        self._reconcile_requested = threading.Event()

    def start(self) -> None:
        """Join the replica set, if there is one, and start the reconciliation thread."""
        metrics.OWNED_ANALYSES.set_function(self._executions.__len__)
        if self._replica_set:
            self._replica_set.start_membership(self._handle_audit_event, self.request_reconcile)
        threading.Thread(target=self._reconcile_loop, name="scheduler", daemon=True).start()

    def release_leases(self) -> None:
        """Release this replica's analyses at shutdown, after the notifier's `is_closing` is set.

        Running executions need not be awaited, since the next claim fences them off.
        """
        if self._replica_set:
            self._replica_set.stop_membership()
        with suppress(*TRANSIENT_ERRORS):
            self._resources.leases.reset_takeover_count(self.replica_id)

    def request_reconcile(self) -> None:
        """Wake the reconciliation thread."""
        self._reconcile_requested.set()

    def get_transport(self, analysis_id: str) -> LongPollTransport | None:
        """Return the transport of an analysis that is running on this replica, or else None."""
        execution = self._executions.get(analysis_id)
        return execution.transport if execution and not execution.transport.is_stopped else None

    def get_remote_owner(self, analysis_id: str) -> Replica | None:
        """Return the other live replica that owned the analysis at the last reconciliation, or None."""
        owner = self._owners.get(analysis_id)
        if self._replica_set and owner and owner != self.replica_id and not self.get_transport(analysis_id):
            return self._replica_set.live_replicas.get(owner)
        return None

    def end_analysis(self, actor: str, analysis_id: str, status: Status, error: str) -> bool:
        """End an analysis with `status` and `error`, and stop its execution. Return False if it had already ended."""
        if was_open := self._analysis_repository.end_analysis(actor, analysis_id, status, error):
            _record_analysis_end(analysis_id, status)
        if execution := self._executions.get(analysis_id):
            execution.stop()
        self.broadcast_change(analysis_id)
        return was_open

    def close_study(self, actor: str, study_id: str) -> None:
        """Cancel the study's open analyses, close it, and notify its sites."""
        for analysis in self._analysis_repository.list_open_analyses():
            if analysis.study == study_id:
                self.end_analysis(actor, analysis.id, "cancelled", "its study was closed")
        self._analysis_repository.close_study(actor, study_id)
        self.broadcast_change(study_id)

    def broadcast_change(self, subject: str) -> None:
        """Notify subscribers and sites that the study or analysis with the id `subject` has opened or ended."""
        self._notify_analysis_subscribers(subject)
        for site in self._site_statuses.get_statuses([subject])[subject]:
            self._notifier.notify_subscribers("assignments", site)

    def _notify_analysis_subscribers(self, analysis_id: str) -> None:
        self._notifier.notify_subscribers("analysis", analysis_id)
        self._notifier.notify_subscribers("round", analysis_id)

    def _handle_audit_event(self, entry: Entry) -> None:
        """Notify local subscribers of an audit entry that any replica has written."""
        self._notifier.notify_subscribers("analysis", entry.subject)
        if entry.action in _ASSIGNMENT_ACTIONS:
            self.broadcast_change(entry.subject)
        if entry.action != AuditAction.RELEASED:
            self.request_reconcile()

    def _reconcile_loop(self) -> None:
        while not self._notifier.is_closing:
            self._reconcile_requested.clear()
            try:
                self._reconcile()
            except TRANSIENT_ERRORS as error:
                log.error("reconciliation failed; retrying", cause=str(error))
            except Exception:
                log.exception("reconciliation failed; retrying")
            time.sleep(_MIN_RECONCILE_INTERVAL_SECONDS)
            self._reconcile_requested.wait(1)

    def _reconcile(self) -> None:
        for study_id in self._analysis_repository.list_expired_study_ids():
            self.close_study(HUB_ACTOR, study_id)
        open_analyses = {analysis.id: analysis for analysis in self._analysis_repository.list_open_analyses()}
        self._sync_ownership(open_analyses)
        for failure in self._site_statuses.list_failed():
            analysis = open_analyses.get(failure.subject)
            if analysis and (final_status := _get_final_status(analysis, failure)):
                self.end_analysis(HUB_ACTOR, open_analyses.pop(analysis.id).id, *final_status)
        claimable = [analysis for analysis in open_analyses.values() if self._is_claimable(analysis)]
        unready_ids = self._site_statuses.get_unready_analysis_ids() if claimable else set()
        for analysis in claimable:
            if analysis.id not in unready_ids:
                self._start_execution(analysis)
            elif analysis.status == "waiting" and time.time() > analysis.created + _APPROVAL_TIMEOUT_SECONDS:
                self._fail_unready_analysis(analysis.id)

    def _fail_unready_analysis(self, analysis_id: str) -> None:
        site_statuses = self._site_statuses.get_statuses([analysis_id])[analysis_id]
        unready_sites = ", ".join(site for site, site_status in site_statuses.items() if site_status.state != "ready")
        error = f"{unready_sites}: not ready within {STANDALONE_ANALYSIS_DAYS} days; submit it again"
        self.end_analysis(HUB_ACTOR, analysis_id, "failed", error)

    def _sync_ownership(self, open_analyses: dict[str, AnalysisRecord]) -> None:
        """Stop executions whose lease is lost, publish the progress of the rest, and notify of changed owners."""
        for id, execution in self._executions.copy().items():
            if id not in open_analyses or open_analyses[id].fence != execution.lease.fence:
                execution.stop()
            elif self._replica_set:
                execution.publish_progress()
        previous_owners, self._owners = self._owners, {id: analysis.owner for id, analysis in open_analyses.items()}
        for id in {id for id, _ in previous_owners.items() ^ self._owners.items()}:
            self._notify_analysis_subscribers(id)

    def _is_claimable(self, analysis: AnalysisRecord) -> bool:
        if analysis.id in self._executions:
            return False
        # A replica whose lease has expired would immediately lose any analysis that it claimed.
        return not self._replica_set or (
            self.replica_id in self._replica_set.live_replicas and not self.get_remote_owner(analysis.id)
        )

    def _start_execution(self, analysis: AnalysisRecord) -> None:
        if len(self._executions) >= MAX_RUNNING_ANALYSES or self._notifier.is_closing:
            return
        participants = self._site_statuses.get_participants(analysis.id)
        if participants and (lease := self._resources.leases.claim_analysis(analysis.id, self.replica_id)):
            is_takeover = analysis.owner not in (None, self.replica_id)
            if is_takeover and analysis.takeovers >= MAX_TAKEOVERS:
                self.end_analysis(HUB_ACTOR, analysis.id, "failed", _TAKEOVER_LIMIT_ERROR)
                return
            metrics.TAKEOVERS.inc(is_takeover)
            log.info(
                "analysis taken over" if is_takeover else "analysis started", analysis=analysis.id, fence=lease.fence
            )
            transport = LongPollTransport(analysis.deadline, lambda: self._notify_analysis_subscribers(analysis.id))
            execution = Execution(
                self._resources, lease, analysis, participants, transport, lambda: self._notifier.is_closing
            )
            self._executions[analysis.id] = execution
            threading.Thread(target=self._run_execution, args=(analysis.id, execution), daemon=True).start()

    def _run_execution(self, analysis_id: str, execution: Execution) -> None:
        try:
            try:
                status = execution.run()
            finally:
                del self._executions[analysis_id]
            if status:
                _record_analysis_end(analysis_id, status)
            self.broadcast_change(analysis_id)
            self.request_reconcile()
            if status:
                self._resources.objects.delete_prefix(f"journal/{analysis_id}")
        except TRANSIENT_ERRORS as error:
            log.error("the analysis will be replayed, unless it has ended", analysis=analysis_id, cause=str(error))
        except Exception:
            log.exception("the analysis will be replayed", analysis=analysis_id)


def _record_analysis_end(analysis_id: str, status: Status) -> None:
    metrics.ENDED_ANALYSES.labels(status).inc()
    log.info("analysis ended", analysis=analysis_id, status=status)


def _get_final_status(analysis: AnalysisRecord, failure: SiteFailure) -> tuple[Status, str] | None:
    """Return the status and error with which `failure` ends `analysis`, or None if the site may still recover."""
    if failure.status.state != "refused" and time.time() <= failure.since + analysis.deadline:
        return None
    is_steward_decision = failure.status.reason in (RefusalCode.REJECTED, RefusalCode.REVOKED)
    return "rejected" if is_steward_decision else "failed", f"{failure.site}: {format_site_error(failure.status)}"
