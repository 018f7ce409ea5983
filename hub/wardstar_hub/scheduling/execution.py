"""Execution of one analysis, from its first round or its journal to its stored outcome."""

import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path

import structlog

from wardstar.engine.coordinator import Coordinator
from wardstar.engine.federation import Federation
from wardstar.engine.messages import Participant
from wardstar.engine.script import Aggregator, Script
from wardstar.engine.validation import ValidatedAnalysis, compute_analysis_digest
from wardstar.errors import AnalysisFailedError, WardstarError
from wardstar.filesystem import check_disk_space
from wardstar.outcome import Outcome, Status
from wardstar.privacy.noise import SecureNoise
from wardstar.retry import call_with_retry
from wardstar.sandbox.handle import Runner
from wardstar.serialization import wire
from wardstar.spec.analysis import Analysis
from wardstar_hub.scheduling.transport import LongPollTransport
from wardstar_hub.store.analyses import AnalysisRecord, AnalysisRepository
from wardstar_hub.store.database import TRANSIENT_ERRORS, Database
from wardstar_hub.store.journal import StoredJournal
from wardstar_hub.store.leases import Lease, LeaseLostError, LeaseRepository
from wardstar_hub.store.objects import ObjectStore
from wardstar_hub.store.uploads import UploadStore

_PROGRESS_INTERVAL_SECONDS = 0.5

log = structlog.get_logger()


@dataclass(frozen=True)
class ExecutionResources:
    """The stores and the sandbox runner that all executions share."""

    hub_directory: Path
    database: Database
    objects: ObjectStore
    analysis_repository: AnalysisRepository
    leases: LeaseRepository
    uploads: UploadStore
    runner: Runner


class Execution:
    """One run of an analysis's method under a lease."""

    def __init__(
        self,
        resources: ExecutionResources,
        lease: Lease,
        record: AnalysisRecord,
        participants: Mapping[str, Participant],
        transport: LongPollTransport,
        is_closing: Callable[[], bool],
    ) -> None:
        self.lease = lease
        self.transport = transport
        self._resources = resources
        self._analysis_id = lease.analysis
        self._record = record
        self._participants = participants
        self._is_closing = is_closing
        self._sandboxes = ExitStack()
        self._last_published: tuple[object, float] = (None, None), 0.0

    def run(self) -> Status | None:
        """Run the method, store its outcome or error, and return the final status.

        Return None if the lease is lost or the hub is shutting down, which leaves the analysis to another owner. A
        transient error propagates, and the scheduler then replays the analysis.
        """
        analysis_repository = self._resources.analysis_repository
        with suppress(LeaseLostError):
            try:
                outcome, result_files = self._run_method()
            except AnalysisFailedError as error:
                if self._is_closing():
                    return None
                # A full disk may have caused the failure. This check then raises, so the analysis is replayed.
                check_disk_space(self._resources.hub_directory)
                analysis_repository.fail_analysis(self.lease, str(error))
                return "failed"
            self.retry_until_stopped(lambda: analysis_repository.complete_analysis(self.lease, outcome, result_files))
            return "completed"
        return None

    def stop(self) -> None:
        """Abort the current round and terminate the aggregator's sandbox."""
        self.transport.stop()
        self._sandboxes.close()

    def publish_progress(self) -> None:
        """Store changed progress for other replicas, at most once per `_PROGRESS_INTERVAL_SECONDS`.

        The scheduler's thread calls this, so that no round waits for the write.
        """
        published, published_at = self._last_published
        current = self.transport.progress, self.transport.curve
        if time.monotonic() > published_at + _PROGRESS_INTERVAL_SECONDS and current != published:
            self._resources.analysis_repository.store_progress(self.lease, *current)
            self._last_published = current, time.monotonic()

    def retry_until_stopped[T](self, write: Callable[[], T]) -> T:
        """Call `write`, retrying every second after a transient error until the execution is stopped.

        A write must outlast a full disk or an outage, since noise that has been drawn must not be drawn again.
        """

        def should_retry(error: Exception) -> bool:
            if not isinstance(error, TRANSIENT_ERRORS) or self.transport.is_stopped:
                return False
            log.error("write failed; check the hub's disk and stores", analysis=self._analysis_id, cause=str(error))
            return True

        return call_with_retry(write, repeat(1), should_retry)

    def _run_method(self) -> tuple[Outcome, dict[str, bytes]]:
        """Return the method's outcome and files. Raise AnalysisFailedError with a message that is safe to store."""
        resources = self._resources
        try:
            # The sandboxes exit first, so that no script is writing to its storage while that is staged.
            with ExitStack() as exit_stack, self._sandboxes:
                text = resources.analysis_repository.get_specification_json(self._analysis_id)
                validated = ValidatedAnalysis.validate_analysis(Analysis.model_validate_json(text))
                aggregator = self._start_aggregator(validated.script, exit_stack) if validated.script else None
                journal = _RetryingJournal(StoredJournal(resources.database, resources.objects, self.lease), self)
                coordinator = Coordinator(
                    validated,
                    compute_analysis_digest(self._analysis_id, text),
                    self._participants,
                    self.transport,
                    journal,
                )
                federation = Federation(coordinator, SecureNoise(), aggregator)
                federation.on_progress = self.transport.set_progress
                federation.uploads = exit_stack.enter_context(
                    resources.uploads.open_files(self._record.requester, validated.analysis)
                )
                outcome, result_files = federation.run()
                return outcome.model_copy(update={"id": self._analysis_id}), result_files
        except WardstarError as error:
            raise AnalysisFailedError(str(error)) from None
        except TRANSIENT_ERRORS:
            raise
        except Exception as error:
            # Omit the exception's message, which could contain a sum that has not been noised yet.
            stack_trace = "".join(traceback.format_tb(error.__traceback__))
            log.error("method failed", analysis=self._analysis_id, kind=type(error).__name__, traceback=stack_trace)
            raise AnalysisFailedError(
                f"the method failed with {type(error).__name__}; the hub's log says where"
            ) from None

    def _start_aggregator(self, script: Script, exit_stack: ExitStack) -> Aggregator:
        def is_final_owner() -> bool:
            """Return whether this execution ends the analysis. An interrupted one is replayed from the old storage."""
            return not self.transport.is_stopped and not self._is_closing() and resources.leases.is_latest(self.lease)

        resources, prefix = self._resources, f"scripts/{self._record.requester}/{self._record.dataset}"
        storage = exit_stack.enter_context(
            resources.analysis_repository.script_storage.open_working_copy(
                prefix, self.lease, resources.hub_directory, is_final_owner
            )
        )
        return script.start_aggregator(
            lambda module: self._sandboxes.enter_context(resources.runner.start(module, storage=storage)),
            self._analysis_id,
            list(self._participants),
            redact_errors=True,
        )


class _RetryingJournal:
    """A journal whose writes are retried after transient errors."""

    def __init__(self, journal: StoredJournal, execution: Execution) -> None:
        self.read = journal.read
        self.read_checkpoint = journal.read_checkpoint
        self._journal = journal
        self._retry = execution.retry_until_stopped

    def write(self, key: str, frames: wire.Frames) -> None:
        self._retry(lambda: self._journal.write(key, frames))

    def replace_with_checkpoint(self, checkpoint: wire.Frames) -> None:
        self._retry(lambda: self._journal.replace_with_checkpoint(checkpoint))
