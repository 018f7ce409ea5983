"""The choice between a row and the two alternating files for a stored answer."""

from types import SimpleNamespace
from unittest import mock

import pytest

from wardstar.api.connection import HubCredentials
from wardstar.api.node_messages import Assignment
from wardstar.filesystem import MAX_INLINE_BYTES
from wardstar.privacy.keys import Identity
from wardstar_node.config.credentials import NodeCredentials
from wardstar_node.node import Node
from wardstar_node.runtime.answer_store import SqliteAnswerStore
from wardstar_node.store.database import DATABASE_FILE

ANALYSIS_ID = "analysis"
SMALL_ANSWER = bytes(MAX_INLINE_BYTES)


@pytest.fixture
def node(tmp_path):
    (tmp_path / DATABASE_FILE).touch()
    access = HubCredentials(url="https://hub.example", token="token", authority=None)
    NodeCredentials("berlin", access, Identity.generate(), bytes(32)).write(tmp_path)
    node = Node(tmp_path)
    node.request_repository.add_request(Assignment(id=ANALYSIS_ID, requester="alice", text="{}"), "analysis")
    node.request_repository.update(ANALYSIS_ID, state="ready")
    return node


def record_answer(node, round, answer):
    request = SimpleNamespace(round=round, attempt=1, call="sum", step="count/1", sites=["berlin"], sample_rate=1.0)
    request.get_cost, request.compute_digest = lambda: None, lambda: b"digest"
    store = SqliteAnswerStore(node, ANALYSIS_ID)
    store.record_answer(SimpleNamespace(request=request), answer, 0.0, None)
    assert store.get_stored_answer(request) == answer


def test_small_answer_needs_no_file_lookup(node):
    with mock.patch.object(node.answer_repository, "get_answer_file_name") as get_answer_file_name:
        record_answer(node, 1, SMALL_ANSWER)
    get_answer_file_name.assert_not_called()
    assert not node.blob_store.list_analysis_ids()


def test_large_answer_never_overwrites_the_file_of_the_last_answer(node):
    file_names = []
    for round, suffix in enumerate([b"a", b"b", b"c", b"", b"d"], 1):
        record_answer(node, round, SMALL_ANSWER + suffix)
        file_names.append(node.answer_repository.get_answer_file_name(ANALYSIS_ID))
    assert file_names == ["even", "odd", "even", None, "even"]
