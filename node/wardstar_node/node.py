"""Access to a node directory: its configuration, credentials and stores."""

from functools import cached_property
from pathlib import Path

from wardstar.api.connection import Connection
from wardstar.api.node_messages import PROTOCOL_HEADER, PROTOCOL_VERSION
from wardstar.document import load_document
from wardstar.errors import RefusalCode, SiteRefusedError, WardstarError
from wardstar_node.config.credentials import NodeCredentials
from wardstar_node.config.datasets import DatasetSettings
from wardstar_node.config.node_config import NetworkSettings, NodeConfig
from wardstar_node.store.answers import AnswerRepository
from wardstar_node.store.audit import AuditLog
from wardstar_node.store.blobs import BlobStore
from wardstar_node.store.cohorts import CohortRepository
from wardstar_node.store.database import Database
from wardstar_node.store.dictionaries import DictionaryRepository
from wardstar_node.store.ledger import Ledger
from wardstar_node.store.peers import PinnedPeers
from wardstar_node.store.requests import RequestRecord, RequestRepository

CONFIG_FILE = "node.yaml"


class Node:
    """An opened node directory. The constructor raises WardstarError if no node has joined a hub from it."""

    def __init__(self, directory: Path) -> None:
        credentials = NodeCredentials.read(directory)
        if credentials is None or not credentials.site:
            raise WardstarError(
                f"there is no node in {directory}; run `wardstar node join INVITATION`, or give its --dir"
            )
        self.directory = directory
        self.credentials = credentials
        self.database = Database(directory)
        self.audit = AuditLog(self.database)
        self.answer_repository = AnswerRepository(self.database)
        self.cohort_repository = CohortRepository(self.database)
        self.dictionary_repository = DictionaryRepository(self.database, self.audit)
        self.request_repository = RequestRepository(
            self.database, self.audit, self.answer_repository, self.cohort_repository
        )
        self.ledger = Ledger(self.database, self.request_repository, self.audit, lambda: self.config.budget)
        self.peers = PinnedPeers(self.database, self.audit, credentials.identity.public_key)
        self.blob_store = BlobStore(directory / "answers")

    @cached_property
    def config(self) -> NodeConfig:
        """The parsed node.yaml. It is loaded lazily, so that an invalid file cannot block a revocation."""
        return load_document(NodeConfig, self.directory / CONFIG_FILE)

    def connect(self) -> Connection:
        """Create a connection to the hub with the current network settings."""
        return connect_to_hub(self.credentials, self.config.network, self.directory)

    def get_dataset_settings(self, record: RequestRecord) -> DatasetSettings:
        """Return the settings of the dataset that `record` names, or raise SiteRefusedError if it is unknown."""
        if (dataset := self.config.datasets.get(record.specification.dataset or "")) is None:
            raise SiteRefusedError(RefusalCode.UNKNOWN_DATASET)
        return dataset

    def get_script_log_path(self, record: RequestRecord) -> Path:
        """Return the path of the file that receives the output of the request's sandboxed code."""
        return self.directory / "logs" / f"{record.id}.log"


def connect_to_hub(credentials: NodeCredentials, network: NetworkSettings, directory: Path) -> Connection:
    """Create a hub connection that sends the protocol version. `network.ca_file` is relative to `directory`."""
    connection = credentials.access.connect(network.proxy, network.resolve_ca_file(directory))
    connection.headers[PROTOCOL_HEADER] = str(PROTOCOL_VERSION)
    return connection
