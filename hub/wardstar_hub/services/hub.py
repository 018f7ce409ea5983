"""The composition root of one hub process."""

from wardstar_hub.address import Address
from wardstar_hub.scheduling.connections import ConnectionTracker
from wardstar_hub.scheduling.events import EventNotifier
from wardstar_hub.scheduling.execution import ExecutionResources
from wardstar_hub.scheduling.garbage_collection import GarbageCollector
from wardstar_hub.scheduling.replicas import ReplicaSet
from wardstar_hub.scheduling.scheduler import Scheduler
from wardstar_hub.services.analyses import AnalysisService
from wardstar_hub.services.authentication import TokenAuthenticator
from wardstar_hub.services.sites import SiteService
from wardstar_hub.services.studies import StudyService
from wardstar_hub.settings import HubSettings
from wardstar_hub.store.accounts import AccountRepository
from wardstar_hub.store.analyses import AnalysisRepository
from wardstar_hub.store.database import Database
from wardstar_hub.store.leases import LeaseRepository, Replica
from wardstar_hub.store.objects import ObjectStore
from wardstar_hub.store.site_statuses import SiteStatusRepository
from wardstar_hub.store.uploads import UploadStore


class Hub:
    """Creates and connects the repositories, services and background tasks that the API and the console share."""

    def __init__(
        self,
        settings: HubSettings,
        address: Address,
        database: Database,
        objects: ObjectStore,
        local_replica: Replica | None = None,
    ) -> None:
        self.address = address
        self.hold_seconds = settings.hold_seconds
        self.database = database
        self.accounts = AccountRepository(database, address)
        self.authenticator = TokenAuthenticator(self.accounts, is_remote=database.is_shared)
        self.analysis_repository = AnalysisRepository(database, objects)
        site_statuses = SiteStatusRepository(database)
        self.uploads = UploadStore(objects, settings.dir)
        self.notifier = EventNotifier()
        self.connection_tracker = ConnectionTracker()
        self.replica_set = (
            ReplicaSet(database, self.connection_tracker, local_replica, settings.lease_seconds)
            if local_replica
            else None
        )
        runner = settings.sandbox.build_runner()
        resources = ExecutionResources(
            settings.dir,
            database,
            objects,
            self.analysis_repository,
            LeaseRepository(database),
            self.uploads,
            runner,
        )
        self.scheduler = Scheduler(resources, site_statuses, self.notifier, self.replica_set)
        self._garbage_collector = GarbageCollector(
            self.analysis_repository, objects, self.uploads, settings.dir, settings.retention_days
        )
        shared_dependencies = site_statuses, self.accounts, self.scheduler, self.connection_tracker
        self.analyses = AnalysisService(self.analysis_repository, *shared_dependencies, self.uploads, runner)
        self.studies = StudyService(self.analysis_repository, *shared_dependencies)
        self.sites = SiteService(*shared_dependencies, self.notifier)

    def start(self) -> None:
        """Start the scheduler and the garbage collector."""
        self.scheduler.start()
        self._garbage_collector.start(interval_seconds=60 if self.replica_set else 2)
