"""Opening, listing and closing of studies."""

from datetime import UTC, datetime

from wardstar.api.schemas import Caller, StudyStatus
from wardstar.spec.analysis import Study
from wardstar_hub.errors import NotFoundError
from wardstar_hub.roles import get_requester_filter
from wardstar_hub.scheduling.connections import ConnectionTracker
from wardstar_hub.scheduling.messages import describe_site_statuses
from wardstar_hub.scheduling.scheduler import Scheduler
from wardstar_hub.services.submission import resolve_study_defaults
from wardstar_hub.store.accounts import AccountRepository
from wardstar_hub.store.analyses import AnalysisRepository, IdempotencyRecord
from wardstar_hub.store.site_statuses import SiteStatusRepository


class StudyService:
    """The operations on studies, each limited to what its caller may see."""

    def __init__(
        self,
        repository: AnalysisRepository,
        site_statuses: SiteStatusRepository,
        accounts: AccountRepository,
        scheduler: Scheduler,
        connection_tracker: ConnectionTracker,
    ) -> None:
        self._repository = repository
        self._site_statuses = site_statuses
        self._accounts = accounts
        self._scheduler = scheduler
        self._connection_tracker = connection_tracker

    def open_study(self, caller: Caller, study: Study, idempotency_key: str | None = None) -> StudyStatus:
        """Validate and store `study`, notify its sites, and return its status.

        A repeated `idempotency_key` returns the status of the study that it first created.
        """
        idempotency_record = IdempotencyRecord.from_request(idempotency_key, study)
        if not (study_id := self._repository.find_by_idempotency_key(caller.name, idempotency_record)):
            study = resolve_study_defaults(study, self._accounts.get_site_profiles())
            study_id = self._repository.add_study(caller.name, study, idempotency_record)
            self._scheduler.broadcast_change(study_id)
        return self.get_study_status(caller, study_id)

    def list_studies(self, caller: Caller, study_id: str | None = None) -> list[StudyStatus]:
        """Return the studies that are visible to `caller`, newest first, optionally filtered by `study_id`."""
        records = self._repository.list_studies(id=study_id, requester=get_requester_filter(caller))
        site_statuses = self._site_statuses.get_statuses([record.id for record in records])
        online_sites = self._connection_tracker.get_online_sites()
        return [
            StudyStatus(
                id=record.id,
                status=record.status,
                requester=record.requester,
                created=datetime.fromtimestamp(record.created, UTC),
                terms=Study.model_validate_json(record.text),
                sites=describe_site_statuses(site_statuses[record.id], record.status == "open", online_sites),
            )
            for record in records
        ]

    def get_study_status(self, caller: Caller, study_id: str) -> StudyStatus:
        """Return the status of a study. Raise NotFoundError if it is not visible to `caller`."""
        if not (statuses := self.list_studies(caller, study_id)):
            raise NotFoundError("you have no study with this id; `wardstar study list` lists yours")
        return statuses[0]

    def close_study(self, caller: Caller, study_id: str) -> StudyStatus:
        """Close a study, cancel its open analyses, and return its status."""
        self._scheduler.close_study(caller.name, self.get_study_status(caller, study_id).id)
        return self.get_study_status(caller, study_id)
