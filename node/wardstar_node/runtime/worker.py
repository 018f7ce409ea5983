"""The worker thread of one approved analysis, which prepares its data and answers its rounds."""

import threading
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path

import structlog

from wardstar.data.cohorts.cohort import Cohort
from wardstar.engine.script import Analyzer, Script
from wardstar.engine.site import ParticipantSecrets, Site
from wardstar.engine.validation import compute_analysis_digest
from wardstar.errors import (
    AnalysisFailedError,
    HubError,
    InvalidInputError,
    RefusalCode,
    SandboxError,
    ScriptError,
    SiteRefusedError,
    SourceError,
)
from wardstar.filesystem import check_disk_space
from wardstar.privacy.noise import SecureNoise
from wardstar.retry import Backoff
from wardstar.sandbox.handle import Runner, Sandbox
from wardstar_node.datasets import opt_outs, snapshots
from wardstar_node.datasets.script_storage import create_working_copy
from wardstar_node.governance import admission, overlap
from wardstar_node.node import Node
from wardstar_node.runtime.answer_store import SqliteAnswerStore
from wardstar_node.runtime.round_client import RoundClient, RoundResponse
from wardstar_node.store.cohorts import CohortFingerprint
from wardstar_node.store.database import TRANSIENT_STORAGE_ERRORS
from wardstar_node.store.requests import RequestRecord

RETRY_BACKOFF = Backoff(0.15, max_seconds=15, factor=1.5, jitter=0.5)
"""The jitter keeps all nodes from reconnecting to a restarted hub at once."""

log = structlog.get_logger()


class AnalysisWorker(threading.Thread):
    """A thread that admits one analysis and answers its rounds.

    It calls `on_change` when the state may have changed.
    """

    def __init__(self, node: Node, analysis_id: str, on_change: Callable[[], None]) -> None:
        super().__init__(name=analysis_id, daemon=True)
        self._node = node
        self._analysis_id = analysis_id
        self._on_change = on_change
        self._stop_event = threading.Event()
        self._sandboxes = ExitStack()
        self._site: Site | None = None

    def stop(self) -> None:
        """Signal the thread to stop and close its sandboxes, without waiting for it to exit."""
        self._stop_event.set()
        self._sandboxes.close()

    def run(self) -> None:
        """Run the analysis, retrying with backoff after source and disk errors."""
        retry_delays = iter(RETRY_BACKOFF)
        while not self._stop_event.is_set():
            try:
                self._run_attempt()
                return
            except SourceError as error:
                log.error("cannot read the source; retrying", analysis=self._analysis_id, cause=str(error))
            except TRANSIENT_STORAGE_ERRORS as error:
                log.error("disk or database error; retrying", analysis=self._analysis_id, cause=str(error))
            finally:
                self._sandboxes.close()
                self._on_change()
            self._stop_event.wait(next(retry_delays))

    def _run_attempt(self) -> None:
        try:
            self._run_analysis()
        except SourceError as error:
            self._node.request_repository.record_error(self._analysis_id, RefusalCode.SOURCE_UNREACHABLE, str(error))
            raise
        except TRANSIENT_STORAGE_ERRORS:
            raise
        except SiteRefusedError as refusal:
            self._refuse_analysis(refusal.reason, str(refusal))
        except (ScriptError, SandboxError) as error:
            self._refuse_analysis(RefusalCode.SCRIPT_FAILED, str(error))
        except (InvalidInputError, AnalysisFailedError) as error:
            self._refuse_analysis(RefusalCode.BAD_REQUEST, str(error))
        except Exception:
            self._refuse_analysis(RefusalCode.INTERNAL, traceback.format_exc())

    def _refuse_analysis(self, reason: RefusalCode, detail: str) -> None:
        if not self._stop_event.is_set():
            # A full disk may have caused the script or sandbox failure. This check then raises, so the worker retries.
            check_disk_space(self._node.directory)
            with self._node.database.transaction():
                if self._site and self._site.uncharged_cost:
                    self._node.ledger.charge_failed_step(
                        self._node.request_repository.find(self._analysis_id), self._site.uncharged_cost
                    )
                self._node.request_repository.mark_refused(self._analysis_id, reason, detail)
            log.warning(
                "refused",
                analysis=self._analysis_id,
                reason=reason.value,
                see=f"wardstar node show {self._analysis_id}",
            )

    def _run_analysis(self) -> None:
        node, record = self._node, self._node.request_repository.find(self._analysis_id)
        admission.check_still_allowed(node, record)
        script = record.job.script
        data, fingerprints = (self._build_analyzer(record, script), []) if script else self._prepare_cohort(record)
        admission.admit_analysis(node, record.id, fingerprints)
        self._on_change()
        record = node.request_repository.find(self._analysis_id)
        if record.state == "ready" and (participant := record.participant) and record.exchange_secret:
            participant_secrets = ParticipantSecrets(
                compute_analysis_digest(record.id, record.text),
                participant.public_key,
                record.exchange_secret,
                participant.policy,
            )
            self._site = Site(
                record.job, participant_secrets, data, SqliteAnswerStore(node, record.id), node.peers, SecureNoise()
            )
            self._answer_rounds(record, self._site)

    def _prepare_cohort(self, record: RequestRecord) -> tuple[Cohort, list[CohortFingerprint]]:
        encoded, table = snapshots.load_cohort(self._node, record, opt_outs.load_pinned_opt_outs(self._node, record))
        cohort, fingerprints = encoded.cohort, []
        if not record.job.privacy_filter:
            cohort = overlap.drop_small_excluded_groups(cohort, self._node.config.min_cohort)
            fingerprints = overlap.compute_cohort_fingerprints(encoded, table)
        if record.job.code:
            cohort = record.job.attach_sandbox_worker(
                cohort, partial(self._start_sandbox, self._build_runner(for_training=True), record)
            )
        return cohort, fingerprints

    def _build_runner(self, *, for_training: bool = False) -> Runner:
        try:
            (runner := self._node.config.sandbox.build_runner(for_training=for_training)).check_available()
        except SandboxError as error:
            raise SiteRefusedError(RefusalCode.NO_SANDBOX, str(error)) from None
        return runner

    def _start_sandbox(
        self, runner: Runner, record: RequestRecord, module: str, storage: Path | None = None
    ) -> Sandbox:
        (script_log := self._node.get_script_log_path(record)).parent.mkdir(0o700, exist_ok=True)
        return self._sandboxes.enter_context(runner.start(module, storage=storage, log=script_log))

    def _build_analyzer(self, record: RequestRecord, script: Script) -> Analyzer:
        node, runner = self._node, self._build_runner()
        snapshots.fetch_script_data(node, record)

        @cache
        def start_analyzer() -> Analyzer:
            return script.start_analyzer(
                partial(self._start_sandbox, runner, record, storage=create_working_copy(node, record)),
                record.id,
                record.job.analysis.sites or (),
                node.credentials.site,
                snapshots.load_script_data(node, record),
            )

        # Start the sandbox in the first round, because other stewards may take days to approve.
        return lambda broadcast: start_analyzer()(broadcast)

    def _answer_rounds(self, record: RequestRecord, site: Site) -> None:
        """Answer rounds until stopped, polling again after a hub error.

        Retrying is safe: the hub repeats its round message, and the answer store returns the stored answer.
        """
        retry_delays, last_error = iter(RETRY_BACKOFF), ""
        while not self._stop_event.is_set():
            try:
                # Reconnect on each retry, so that the current network settings apply.
                with self._node.connect() as hub, RoundClient(hub, self._analysis_id) as round_client:
                    response = RoundResponse()
                    while not self._stop_event.is_set():
                        message = round_client.poll_round(response)
                        retry_delays = iter(RETRY_BACKOFF)
                        admission.check_still_allowed(self._node, record)
                        if not response.request_digest and admission.reopen_for_opt_outs(self._node, record):
                            return
                        response = (
                            RoundResponse(message.request.compute_digest(), site.answer_request(message))
                            if message
                            else RoundResponse()
                        )
            except HubError as error:
                if error.status == 422:
                    raise InvalidInputError(f"the hub rejected this site's answer: {error}") from None
                if error.status != 409 and last_error != (last_error := str(error)):
                    log.warning("round poll failed; retrying", analysis=self._analysis_id, cause=last_error)
                self._stop_event.wait(next(retry_delays))
