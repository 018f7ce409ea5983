"""Submission, status, results and cancellation of analyses."""

import threading
from datetime import UTC, datetime

from wardstar.api.node_messages import SiteStatus
from wardstar.api.schemas import AnalysisStatus, Caller
from wardstar.engine.registry import is_script_method
from wardstar.errors import InvalidInputError
from wardstar.exhibits import Chart
from wardstar.outcome import OPEN_STATUSES, Outcome
from wardstar.sandbox.handle import Runner
from wardstar.spec.analysis import Analysis, Study
from wardstar_hub.errors import ConflictError, ForbiddenError, NotFoundError, TooManyRequestsError
from wardstar_hub.roles import get_requester_filter
from wardstar_hub.scheduling.connections import ConnectionTracker
from wardstar_hub.scheduling.messages import describe_site_statuses
from wardstar_hub.scheduling.scheduler import Scheduler
from wardstar_hub.services.submission import resolve_analysis_defaults
from wardstar_hub.store.accounts import AccountRepository
from wardstar_hub.store.analyses import AnalysisRecord, AnalysisRepository, IdempotencyRecord
from wardstar_hub.store.site_statuses import SiteStatusRepository
from wardstar_hub.store.uploads import UploadStore

MAX_CONCURRENT_SCRIPT_LOADS = 8


class AnalysisService:
    """The operations on analyses, each limited to what its caller may see."""

    def __init__(
        self,
        repository: AnalysisRepository,
        site_statuses: SiteStatusRepository,
        accounts: AccountRepository,
        scheduler: Scheduler,
        connection_tracker: ConnectionTracker,
        uploads: UploadStore,
        runner: Runner,
    ) -> None:
        self._repository = repository
        self._site_statuses = site_statuses
        self._accounts = accounts
        self._scheduler = scheduler
        self._connection_tracker = connection_tracker
        self._uploads = uploads
        self._runner = runner
        self._script_load_semaphore = threading.Semaphore(MAX_CONCURRENT_SCRIPT_LOADS)

    def submit_analysis(self, caller: Caller, analysis: Analysis, idempotency_key: str | None = None) -> AnalysisStatus:
        """Validate and store `analysis`, notify its sites, and return its status.

        A repeated `idempotency_key` returns the status of the analysis that it first created.
        """
        idempotency_record = IdempotencyRecord.from_request(idempotency_key, analysis)
        # A repeated request skips validation, so it succeeds even if it would be rejected by now.
        if not (analysis_id := self._repository.find_by_idempotency_key(caller.name, idempotency_record)):
            analysis = self.resolve_analysis(caller, analysis)
            self._uploads.require_files(caller.name, analysis)
            analysis_id = self._repository.add_analysis(caller.name, analysis, idempotency_record)
            self._scheduler.broadcast_change(analysis_id)
        return self.get_analysis_status(caller, analysis_id)

    def resolve_analysis(self, caller: Caller, analysis: Analysis) -> Analysis:
        """Return `analysis` with its defaults resolved, as its sites would receive it. Nothing is stored.

        Raise InvalidInputError if it is invalid, and TooManyRequestsError if too many scripts are being loaded.
        """
        study = None
        if analysis.study:
            records = self._repository.list_studies(id=analysis.study, requester=caller.name, status="open")
            if not records:
                raise InvalidInputError.for_field(
                    "study", "you have no open study with this id; see `wardstar study list`"
                )
            study = Study.model_validate_json(records[0].text)
        is_script = is_script_method(analysis.method)
        if is_script and not self._script_load_semaphore.acquire(blocking=False):
            raise TooManyRequestsError(
                f"the hub is loading {MAX_CONCURRENT_SCRIPT_LOADS} scripts already; try again in a moment"
            )
        try:
            return resolve_analysis_defaults(analysis, study, self._accounts.get_site_profiles(), self._runner)
        finally:
            if is_script:
                self._script_load_semaphore.release()

    def get_specification(self, caller: Caller, analysis_id: str) -> Analysis:
        """Return the stored specification of an analysis that is visible to `caller`."""
        record = self._get_visible_analysis(caller, analysis_id)
        return Analysis.model_validate_json(self._repository.get_specification_json(record.id))

    def get_analysis_status(self, caller: Caller, analysis_id: str) -> AnalysisStatus:
        """Return the status of an analysis. Raise NotFoundError if it is not visible to `caller`."""
        record = self._get_visible_analysis(caller, analysis_id)
        site_statuses = self._site_statuses.get_statuses([record.id])[record.id]
        return self._build_analysis_status(caller, record, site_statuses, self._connection_tracker.get_online_sites())

    def list_analyses(self, caller: Caller, limit: int, offset: int) -> list[AnalysisStatus]:
        """Return one page of the analyses that are visible to `caller`, newest first."""
        records = self._repository.list_analyses(requester=get_requester_filter(caller), limit=limit, offset=offset)
        site_statuses = self._site_statuses.get_statuses([record.id for record in records])
        online_sites = self._connection_tracker.get_online_sites()
        return [
            self._build_analysis_status(caller, record, site_statuses[record.id], online_sites) for record in records
        ]

    def get_outcome_json(self, caller: Caller, analysis_id: str) -> str:
        """Return the analysis's Outcome as JSON, without a result unless it has completed.

        Raise ForbiddenError if `caller` is not its requester, and GoneError if the result has been deleted.
        """
        record = self._get_analysis_as_requester(caller, analysis_id)
        if record.status == "completed":
            return self._repository.results.get_outcome_json(record.id)
        sites = list(self._site_statuses.get_statuses([record.id])[record.id])
        partial_outcome = Outcome(
            id=record.id,
            status=record.status,
            method=record.method,
            sites=sites,
            rounds=record.rounds,
            error=record.error,
        )
        return partial_outcome.model_dump_json()

    def read_result_file(self, caller: Caller, analysis_id: str, name: str) -> bytes:
        """Return the content of the result file `name`. Raise ForbiddenError if `caller` is not the requester."""
        return self._repository.results.read_result_file(self._get_analysis_as_requester(caller, analysis_id).id, name)

    def cancel_analysis(self, caller: Caller, analysis_id: str) -> AnalysisStatus:
        """Cancel an analysis and return its status. Raise ConflictError if it has already ended with another status."""
        record = self._get_visible_analysis(caller, analysis_id)
        self._scheduler.end_analysis(caller.name, record.id, "cancelled", f"cancelled by {caller.name}")
        status = self.get_analysis_status(caller, analysis_id)
        if status.status != "cancelled":
            raise ConflictError(f"the analysis has already ended as {status.status}; there is nothing to cancel")
        return status

    def _get_visible_analysis(self, caller: Caller, analysis_id: str) -> AnalysisRecord:
        record = self._repository.get_analysis(analysis_id)
        if record is None or get_requester_filter(caller) not in (None, record.requester):
            raise NotFoundError("you have no analysis with this id; `wardstar status` lists yours")
        return record

    def _get_analysis_as_requester(self, caller: Caller, analysis_id: str) -> AnalysisRecord:
        record = self._get_visible_analysis(caller, analysis_id)
        if record.requester != caller.name:
            raise ForbiddenError("a result is for the person whom the stewards approved; ask its requester")
        return record

    def _build_analysis_status(
        self, caller: Caller, record: AnalysisRecord, site_statuses: dict[str, SiteStatus], online_sites: set[str]
    ) -> AnalysisStatus:
        fields = vars(record) | {"created": datetime.fromtimestamp(record.created, UTC)}
        if record.requester != caller.name:
            # Progress includes per-round losses, which are part of the result and so for the requester only.
            fields |= {"progress": None, "curve": None}
        elif transport := self._scheduler.get_transport(record.id):
            fields |= {"progress": transport.progress, "curve": transport.curve}
        elif record.curve:
            fields["curve"] = Chart.model_validate_json(record.curve)
        return AnalysisStatus(
            **fields, sites=describe_site_statuses(site_statuses, record.status in OPEN_STATUSES, online_sites)
        )
