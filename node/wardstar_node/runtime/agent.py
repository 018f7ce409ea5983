"""The main loop of `wardstar node serve`, which synchronizes the node's requests and workers with the hub."""

import threading
import time
from collections.abc import Callable, Iterator

import httpx
import structlog

from wardstar.api.connection import Connection
from wardstar.api.node_messages import (
    MAX_BYTES,
    POLL_SECONDS,
    Assignment,
    Assignments,
    NodeReport,
    SiteProfile,
    SiteStatus,
    decode_message,
    encode_message,
)
from wardstar.document import load_document
from wardstar.errors import HubError, InvalidInputError, RefusalCode, WardstarError
from wardstar.filesystem import lock_directory
from wardstar.http_client import read_limited_body
from wardstar_node.config.node_config import NodeConfig
from wardstar_node.datasets import dictionaries, script_storage, snapshots
from wardstar_node.governance import policy, rollback_detection
from wardstar_node.node import CONFIG_FILE, Node
from wardstar_node.runtime.health import start_heartbeat
from wardstar_node.runtime.notifications import start_notifications
from wardstar_node.runtime.worker import RETRY_BACKOFF, AnalysisWorker
from wardstar_node.store.database import TRANSIENT_STORAGE_ERRORS
from wardstar_node.store.requests import OPEN_STATES, RequestKind, RequestRecord

RECONCILE_INTERVAL_SECONDS = 0.25
"""The polling interval for steward decisions, which other processes write to the database."""

_TRANSIENT_ERRORS = WardstarError, httpx.HTTPError, *TRANSIENT_STORAGE_ERRORS

type Service = Callable[[Node, dict[str, str], threading.Event], None]
"""A function that runs beside the agent. It receives the node, the agent's active errors and its stop event."""

log = structlog.get_logger()


class Agent:
    """The serving node: it polls the hub for assignments, runs one worker per analysis and reports their statuses."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._assignments: Assignments | None = None
        self._workers: dict[str, AnalysisWorker] = {}
        self._reconcile_event = threading.Event()
        self._stop_event = threading.Event()
        self._active_errors: dict[str, str] = {}
        self._config_mtime_ns = 0
        log.info("offering", datasets=", ".join(node.config.datasets) or "none")
        self._last_report: tuple[object, bytes, float] = None, b"", 0.0

    def serve(self, *services: Service) -> None:
        """Lock the node directory, start the background threads, and reconcile until interrupted.

        Each of `services` runs in its own thread, which starts once the lock is held.
        """
        with lock_directory(self._node.directory):
            log.info("node is serving", site=self._node.credentials.site, hub=self._node.credentials.access.url)
            threading.Thread(target=self._run_with_retry, args=(self._poll_assignments,), daemon=True).start()
            for service in services:
                threading.Thread(
                    target=service, args=(self._node, self._active_errors, self._stop_event), daemon=True
                ).start()
            start_notifications(self._node, self._stop_event)
            start_heartbeat(self._node.directory, self._active_errors, lambda: self._last_report[1], self._stop_event)
            try:
                self._run_with_retry(self._reconcile_loop)
            finally:
                self._stop_event.set()
                for worker in self._workers.values():
                    worker.stop()

    def _run_with_retry(self, task: Callable[[Connection], Iterator[None]]) -> None:
        """Run `task` until the node stops. After a transient error, back off and restart it on a new connection.

        `task` yields after each successful iteration, which resets the backoff and clears its error.
        """
        retry_delays = iter(RETRY_BACKOFF)
        while not self._stop_event.is_set():
            try:
                self._reload_config()
                with self._node.connect() as hub:
                    for _ in task(hub):
                        retry_delays = iter(RETRY_BACKOFF)
                        self._active_errors.pop(task.__name__, None)
            except _TRANSIENT_ERRORS as error:
                if str(error) != self._active_errors.get(task.__name__):
                    log.warning("node loop failed; retrying", cause=str(error))
                self._active_errors[task.__name__] = str(error)
                self._stop_event.wait(next(retry_delays))

    def _poll_assignments(self, hub: Connection) -> Iterator[None]:
        known_version = ""
        while True:
            if content := _fetch_body(hub, "/v1/node/agenda", known=known_version):
                self._assignments = decode_message(content, Assignments)
                if not known_version:
                    log.info("connected to the hub")
                    self._last_report = None, b"", 0.0
                known_version = self._assignments.version
                self._reconcile_event.set()
            yield

    def _reconcile_loop(self, hub: Connection) -> Iterator[None]:
        checkpoint = _fetch_body(hub, "/v1/node/mark")
        if rollback_detection.reconcile_ledger(self._node, checkpoint):
            log.error("the ledger was older than its last checkpoint, and has been charged the difference")
        while True:
            self._reconcile_event.clear()
            self._reload_config()
            if assignments := self._assignments:
                self._sync_assignments(assignments)
                self._reconcile_workers()
                self._send_report(hub, assignments)
            yield
            self._reconcile_event.wait(RECONCILE_INTERVAL_SECONDS)

    def _reload_config(self) -> None:
        path = self._node.directory / CONFIG_FILE
        if (mtime_ns := path.stat().st_mtime_ns) != self._config_mtime_ns:
            self._config_mtime_ns = mtime_ns
            try:
                self._node.config = load_document(NodeConfig, path)
                self._active_errors.pop(CONFIG_FILE, None)
            except InvalidInputError as error:
                log.error("keeping the last good configuration", cause=str(error))
                self._active_errors[CONFIG_FILE] = f"the node keeps its last good configuration: {error}"

    def _sync_assignments(self, assignments: Assignments) -> None:
        repository = self._node.request_repository
        assignments_by_kind: dict[RequestKind, list[Assignment]] = {
            "study": assignments.studies,
            "analysis": assignments.analyses,
        }
        for kind, kind_assignments in assignments_by_kind.items():
            for assignment in kind_assignments:
                if repository.get(assignment.id) is None:
                    policy.receive_request(self._node, assignment, kind)
                    log.info(
                        f"new {kind}",
                        id=assignment.id,
                        requester=assignment.requester,
                        state=repository.find(assignment.id).state,
                    )
        assigned_ids = {assignment.id for assignment in assignments.studies + assignments.analyses}
        for record in repository.list_in_state(*OPEN_STATES):
            if record.id not in assigned_ids:
                repository.mark_ended(record.id)
            elif record.expires < time.time():
                repository.mark_refused(record.id, RefusalCode.EXPIRED)

    def _reconcile_workers(self) -> None:
        active_ids = {
            record.id
            for record in self._node.request_repository.list_in_state("approved", "ready")
            if record.kind == "analysis"
        }
        for id, worker in list(self._workers.items()):
            if id not in active_ids:
                worker.stop()
            if not worker.is_alive():
                del self._workers[id]
        for id in active_ids - self._workers.keys():
            self._workers[id] = AnalysisWorker(self._node, id, self._reconcile_event.set)
            self._workers[id].start()
        snapshots.delete_expired_data(self._node)
        # Commit before reporting, so that a script that starts after another has ended sees that script's files.
        script_storage.commit_finished_scripts(self._node)

    def _send_report(self, hub: Connection, assignments: Assignments) -> None:
        node, config = self._node, self._node.config
        datasets = {name: dataset.kind for name, dataset in config.datasets.items()}
        profile = SiteProfile(
            datasets, config.site_policy, config.allow_exact, dictionaries.collect_published_dictionaries(node)
        )
        statuses = {
            assignment.id: _build_site_status(node.request_repository.find(assignment.id))
            for assignment in assignments.studies + assignments.analyses
        }
        # Sign after reading the statuses, so that the checkpoint covers the reservation of every ready analysis.
        checkpoint = rollback_detection.sign_ledger_checkpoint(node)
        last_content, last_checkpoint, last_time = self._last_report
        elapsed_seconds = time.monotonic() - last_time
        report_interval_seconds = 1 if checkpoint != last_checkpoint else 3 * POLL_SECONDS
        if (profile, statuses) != last_content or elapsed_seconds > report_interval_seconds:
            hub.put("/v1/node/report", content=encode_message(NodeReport(profile, statuses, checkpoint)))
            self._last_report = (profile, statuses), checkpoint, time.monotonic()


def _build_site_status(record: RequestRecord) -> SiteStatus:
    reason = RefusalCode(record.reason) if record.reason else None
    match record.state:
        case "pending" | "held":
            return SiteStatus("pending")
        case "approved":
            return SiteStatus("approved", reason, record.reference if reason else None)
        case "ready":
            return SiteStatus("ready", participant=record.participant)
    return SiteStatus("refused", reason or RefusalCode.ANSWER_GONE, record.reference)


def _fetch_body(hub: Connection, path: str, **query: str) -> bytes:
    size_error = HubError(f"the hub sent more than {MAX_BYTES >> 20} MiB of open requests; cancel some")
    with hub.stream("GET", path, params=query) as response:
        return bytes(read_limited_body(response.iter_raw(), MAX_BYTES, size_error))
