"""The store's contract, on SQLite with a directory and on PostgreSQL with a bucket."""

import asyncio
import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from blake3 import blake3
from hypothesis import given, settings
from hypothesis import strategies as st

from support.federation import build_mean_analysis, build_totals_analysis
from wardstar.api.connection import hash_token
from wardstar.api.node_messages import SiteStatus
from wardstar.audit import verify_chain
from wardstar.engine.uploads import format_reference
from wardstar.errors import InvalidInputError, RefusalCode
from wardstar.exhibits import Chart
from wardstar.filesystem import MAX_INLINE_BYTES
from wardstar.outcome import Outcome
from wardstar.spec.analysis import Analysis
from wardstar_hub.address import Address
from wardstar_hub.errors import ContentTooLargeError, GoneError, NotFoundError, TooManyRequestsError, UnauthorizedError
from wardstar_hub.scheduling.garbage_collection import GarbageCollector
from wardstar_hub.services.authentication import TokenAuthenticator
from wardstar_hub.settings import StoreSettings
from wardstar_hub.store import analyses, audit, uploads
from wardstar_hub.store.accounts import AccountRepository
from wardstar_hub.store.analyses import AnalysisRepository, IdempotencyRecord
from wardstar_hub.store.factory import open_database, open_object_store
from wardstar_hub.store.journal import StoredJournal
from wardstar_hub.store.leases import LeaseLostError, LeaseRepository, Replica
from wardstar_hub.store.schema import metadata
from wardstar_hub.store.site_statuses import SiteStatusRepository

ANALYSIS = Analysis.model_validate(build_mean_analysis(dataset="patients", sites=["berlin", "lyon"]))
OUTCOME = Outcome(status="completed", method="mean", sites=["berlin", "lyon"], result=1)
PAYLOAD_SIZES = pytest.mark.parametrize("size", [10, MAX_INLINE_BYTES + 1], ids=["in-a-row", "in-an-object"])


class ReplicaStore:
    """The repositories of one replica."""

    def __init__(self, settings):
        self.settings = settings
        self.database = open_database(settings)
        self.objects = open_object_store(settings, self.database)
        self.analysis_repository = AnalysisRepository(self.database, self.objects)
        self.leases = LeaseRepository(self.database)
        self.site_statuses = SiteStatusRepository(self.database)
        self.uploads = uploads.UploadStore(self.objects, settings.dir)
        self.accounts = AccountRepository(self.database, Address("https://hub.example", None))

    def open_journal(self, lease):
        return StoredJournal(self.database, self.objects, lease)

    def start_analysis(self):
        return self.leases.claim_analysis(
            self.analysis_repository.add_analysis(make_unique_id(), ANALYSIS), make_unique_id()
        )

    def list_audit_actions(self, subject):
        return [entry.action for entry in audit.read_entries(self.database) if entry.subject == subject]

    def collect_garbage(self, retention_days=None):
        garbage_collector = GarbageCollector(
            self.analysis_repository, self.objects, self.uploads, self.settings.dir, retention_days
        )
        garbage_collector.delete_expired_data()
        garbage_collector.delete_orphans()

    def open_script_storage(self, namespace, lease, should_stage=True):
        return self.analysis_repository.script_storage.open_working_copy(
            namespace, lease, self.settings.dir, lambda: should_stage
        )

    def read_script_files(self, namespace):
        with self.open_script_storage(namespace, self.start_analysis(), should_stage=False) as working_directory:
            return {
                str(path.relative_to(working_directory)): path.read_bytes()
                for path in working_directory.rglob("*")
                if path.is_file()
            }


def make_unique_id():
    return secrets.token_hex(6)


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def replica_stores(request, tmp_path_factory):
    variables = request.getfixturevalue("make_store_variables")() if request.param == "postgres" else {}
    overrides = {name.removeprefix("WARDSTAR_HUB_").lower(): value for name, value in variables.items()}
    store_settings = StoreSettings.read(dir=tmp_path_factory.mktemp("store"), **overrides)
    stores = ReplicaStore(store_settings), ReplicaStore(store_settings)
    yield stores
    for replica_store in stores:
        replica_store.database.close()


@pytest.fixture(scope="module")
def store(replica_stores):
    return replica_stores[0]


def run_concurrently(stores, task, thread_count=8):
    with ThreadPoolExecutor(thread_count) as pool:
        return list(pool.map(task, stores * (thread_count // 2)))


@contextmanager
def drop_commit_acknowledgement(database):
    """Make the next write commit and then raise ConnectionResetError."""

    @contextmanager
    def write_then_fail():
        del database.write
        with database.write() as connection:
            yield connection
        raise ConnectionResetError

    database.write = write_then_fail
    with pytest.raises(ConnectionResetError):
        yield


def test_migrations_match_schema(store):
    with store.database.read() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []


def test_failed_write_is_rolled_back(store):
    with pytest.raises(KeyError), store.database.write() as connection:
        audit.append_audit_entry(connection, "someone", "tried", subject := make_unique_id())
        raise KeyError
    assert store.list_audit_actions(subject) == []


def test_audit_chain_is_intact_under_concurrent_writers(replica_stores, store):
    def append_entries(replica_store):
        for _ in range(25):
            with replica_store.database.write() as connection:
                audit.append_audit_entry(connection, "someone", "wrote", "something")

    initial_count = audit.count_entries(store.database)
    run_concurrently(replica_stores, append_entries)
    assert verify_chain(audit.read_entries(store.database)).number == initial_count + 200
    assert not list(audit.read_entries(store.database, after=2**62))


def test_an_invitation_is_redeemed_once_and_a_revocation_reaches_every_replica(replica_stores):
    invitation = replica_stores[0].accounts.issue_token("operator", site := make_unique_id(), "invitation", 1).token

    def try_redeem(replica_store):
        with suppress(UnauthorizedError):
            replica_store.accounts.redeem_invitation(invitation, site, hash_token(token := make_unique_id()))
            return token

    (token,) = filter(None, run_concurrently(replica_stores, try_redeem))
    assert replica_stores[1].accounts.authenticate_token(token).name == site
    assert site in replica_stores[1].accounts.get_site_profiles()
    replica_stores[0].accounts.revoke_tokens("operator", site)
    with pytest.raises(UnauthorizedError, match="revoked"):
        replica_stores[1].accounts.authenticate_token(token)


def test_batched_tokens_are_validated_individually_without_caching(store):
    async def authenticate_twice():
        authenticator = TokenAuthenticator(store.accounts, is_remote=True)
        before = await asyncio.gather(
            *map(authenticator.authenticate_token, [*tokens, "unknown"]), return_exceptions=True
        )
        store.accounts.revoke_tokens("operator", names[0])
        return before, await asyncio.gather(*map(authenticator.authenticate_token, tokens), return_exceptions=True)

    names = [make_unique_id() for _ in range(3)]
    tokens = [store.accounts.issue_token("operator", name, "researcher", 1).token for name in names]
    (*before, unknown), (revoked, *after) = asyncio.run(authenticate_twice())
    assert [caller.name for caller in before] == names and after == before[1:]
    assert "is unknown" in str(unknown) and "was revoked" in str(revoked)


def test_idempotency_key_creates_one_analysis_per_requester(replica_stores, store):
    name, idempotency_record = make_unique_id(), IdempotencyRecord.from_request("a key", ANALYSIS)
    (id,) = set(
        run_concurrently(
            replica_stores,
            lambda replica_store: replica_store.analysis_repository.add_analysis(name, ANALYSIS, idempotency_record),
        )
    )
    assert store.list_audit_actions(id) == ["asked"]
    assert store.analysis_repository.find_by_idempotency_key(name, idempotency_record) == id
    assert store.analysis_repository.add_analysis(make_unique_id(), ANALYSIS, idempotency_record) != id
    with pytest.raises(InvalidInputError, match="another body"):
        store.analysis_repository.find_by_idempotency_key(
            name, IdempotencyRecord.from_request("a key", ANALYSIS.model_copy(update={"dropouts": 1}))
        )


def test_concurrent_requests_do_not_pass_the_limit(replica_stores, monkeypatch):
    monkeypatch.setattr(analyses, "MAX_OPEN_PER_REQUESTER", 3)
    name = make_unique_id()

    def try_add_analysis(replica_store):
        with suppress(TooManyRequestsError):
            return replica_store.analysis_repository.add_analysis(name, ANALYSIS)

    created_ids = set(filter(None, run_concurrently(replica_stores, try_add_analysis)))
    rows = replica_stores[0].analysis_repository.list_analyses(requester=name, limit=10)
    assert len(created_ids) == 3 and {row.id for row in rows} == created_ids
    assert rows[0].created >= rows[1].created >= rows[2].created


@settings(max_examples=20)
@given(st.text() | st.just("\0"))
def test_arbitrary_text_is_stored_and_queried_safely(store, text):
    assert store.analysis_repository.get_analysis(text) is None and not store.analysis_repository.is_open_to(text, text)
    store.analysis_repository.end_analysis(
        "someone", id := store.analysis_repository.add_analysis(make_unique_id(), ANALYSIS), "failed", text
    )
    assert store.analysis_repository.get_analysis(id).error == text.replace("\0", "\ufffd")


def test_assignments_and_site_statuses_follow_analysis_state(store):
    sites = ("a-b", "a.a", "ab", site := make_unique_id())
    id = store.analysis_repository.add_analysis(make_unique_id(), ANALYSIS.model_copy(update={"sites": sites}))
    assignments = store.analysis_repository.get_assignments(site)
    assert [assignment.id for assignment in assignments.analyses] == [id]
    assert store.analysis_repository.get_assignments(site, assignments.version) is None
    assert store.analysis_repository.is_open_to(id, site) and not store.analysis_repository.is_open_to(id, "stranger")

    refusal = SiteStatus("refused", RefusalCode.OVER_BUDGET, "ref1")
    assert [store.site_statuses.update_statuses(site, {id: refusal, "unknown": refusal}) for _ in range(2)] == [
        [id],
        [],
    ]
    site_statuses = store.site_statuses.get_statuses([id])[id]
    assert list(site_statuses) == sorted(sites)
    assert (site_statuses[site], site_statuses["ab"]) == (
        refusal,
        SiteStatus("offered"),
    )
    assert (id, site) in [(row.subject, row.site) for row in store.site_statuses.list_failed()]
    assert id in store.site_statuses.get_unready_analysis_ids() and store.site_statuses.get_participants(id) is None

    assert [store.analysis_repository.end_analysis("someone", id, "cancelled", "no more") for _ in range(2)] == [
        True,
        False,
    ]
    assert store.analysis_repository.get_assignments(site, assignments.version).analyses == []
    assert id not in store.site_statuses.get_unready_analysis_ids()
    assert store.leases.claim_analysis(id, make_unique_id()) is None


def test_only_one_live_replica_gets_lease(replica_stores, store):
    id = store.analysis_repository.add_analysis(make_unique_id(), ANALYSIS)

    def try_claim(replica_store):
        replica_store.leases.renew_lease(replica := Replica(make_unique_id(), "https://replica", "PEM"), 600)
        return replica_store.leases.claim_analysis(id, replica.id)

    assert len(list(filter(None, run_concurrently(replica_stores, try_claim)))) == 1


@pytest.mark.parametrize("lease_end", ["expired", "released"])
def test_takeover_follows_lease_expiry_or_release(replica_stores, lease_end):
    first, second = replica_stores
    first.leases.renew_lease(owner := Replica(make_unique_id(), "https://replica", "PEM"), 600, {"berlin"})
    lease = first.leases.claim_analysis(first.analysis_repository.add_analysis(make_unique_id(), ANALYSIS), owner.id)
    assert second.leases.claim_analysis(lease.analysis, "heir") is None
    assert second.leases.list_live_replicas()[owner] == ["berlin"]
    first.leases.renew_lease(owner, -1) if lease_end == "expired" else first.leases.release_lease(owner.id)
    assert owner not in second.leases.list_live_replicas()
    assert second.leases.claim_analysis(lease.analysis, "heir").fence == lease.fence + 1
    assert second.list_audit_actions(lease.analysis) == ["asked", "started", "took over"]


def test_takeover_count_resets_on_round_or_graceful_shutdown(store):
    def take_over(*owners):
        leases = [store.leases.claim_analysis(id, owner) for owner in owners]
        return leases[-1], store.analysis_repository.get_analysis(id).takeovers

    id = store.start_analysis().analysis
    lease, count = take_over("a", "a", "b")
    store.open_journal(lease).replace_with_checkpoint([b"the same checkpoint again"])
    assert (count, store.analysis_repository.get_analysis(id).takeovers) == (2, 2)
    store.open_journal(lease).write("release/1", [b"1"])
    assert take_over("c", "d")[1] == 2
    store.leases.reset_takeover_count("d")
    assert take_over("e")[1] == 1


@PAYLOAD_SIZES
def test_former_owner_writes_are_fenced(replica_stores, size):
    first, second = replica_stores
    old_journal = first.open_journal(old_lease := first.start_analysis())
    old_journal.write("release/1", [b"1" * size])
    new_lease = second.leases.claim_analysis(id := old_lease.analysis, make_unique_id())
    second.open_journal(new_lease).write("release/2", [b"2" * size])
    for stale_write in (
        lambda: old_journal.write("release/2", [b"x" * size]),
        lambda: old_journal.write("release/2", [b"x" * size]),
        lambda: old_journal.write("release/3", [b"x" * size]),
        lambda: old_journal.replace_with_checkpoint([b"x" * size]),
        lambda: first.analysis_repository.fail_analysis(old_lease, "it failed"),
        lambda: first.analysis_repository.complete_analysis(old_lease, OUTCOME, {"file": b"x" * size}),
    ):
        with pytest.raises(LeaseLostError):
            stale_write()
    first.analysis_repository.store_progress(old_lease, "old news", None)

    replay, row = second.open_journal(new_lease), second.analysis_repository.get_analysis(id)
    assert [replay.read(f"release/{n}") for n in (1, 2, 3)] == [b"1" * size, b"2" * size, None]
    assert (row.status, row.rounds, row.progress, replay.read_checkpoint()) == ("running", 2, None, None)
    second.analysis_repository.complete_analysis(new_lease, OUTCOME, {"file": b"y" * size})
    with pytest.raises(LeaseLostError):
        first.analysis_repository.complete_analysis(old_lease, OUTCOME, {"file": b"x" * size})
    second.collect_garbage()
    assert first.analysis_repository.results.read_result_file(id, "file") == b"y" * size
    assert len(first.objects.list_objects(f"results/{id}")) == (size > MAX_INLINE_BYTES)
    assert first.list_audit_actions(id) == ["asked", "started", "released", "took over", "released", "completed"]


@PAYLOAD_SIZES
def test_write_retried_after_unacknowledged_commit_is_idempotent(store, size):
    journal = store.open_journal(lease := store.start_analysis())
    for write in (
        lambda: journal.write("release/1", [b"1" * size]),
        lambda: store.analysis_repository.complete_analysis(lease, OUTCOME, {"file": b"y" * size}),
    ):
        with drop_commit_acknowledgement(store.database):
            write()
        write()
    assert store.analysis_repository.get_analysis(lease.analysis).rounds == 1
    assert store.analysis_repository.results.read_result_file(lease.analysis, "file") == b"y" * size
    assert store.list_audit_actions(lease.analysis) == ["asked", "started", "released", "completed"]


@PAYLOAD_SIZES
def test_a_checkpoint_replaces_the_journal_and_an_ending_deletes_it(store, size):
    journal = store.open_journal(lease := store.start_analysis())
    journal.write("release/1", [b"1" * size])
    journal.replace_with_checkpoint([b"c" * size])
    store.collect_garbage()
    replay = store.open_journal(lease)
    assert (replay.read_checkpoint(), replay.read("release/1")) == (b"c" * size, None)
    assert len(store.objects.list_objects(f"journal/{lease.analysis}")) == (size > MAX_INLINE_BYTES)
    store.analysis_repository.end_analysis("someone", lease.analysis, "cancelled", "no more")
    store.collect_garbage()
    assert store.open_journal(lease).read_checkpoint() is None
    assert not store.objects.list_objects(f"journal/{lease.analysis}")
    with pytest.raises(LeaseLostError):
        journal.write("release/2", [b"2"])


def test_progress_reaches_other_replicas_until_the_end(replica_stores):
    curve = Chart.model_construct(title="loss")
    replica_stores[0].analysis_repository.store_progress(lease := replica_stores[0].start_analysis(), "round 1", curve)
    row = replica_stores[1].analysis_repository.get_analysis(lease.analysis)
    assert (row.progress, row.curve) == ("round 1", curve.model_dump_json())
    replica_stores[0].analysis_repository.fail_analysis(lease, "it failed")
    assert replica_stores[1].analysis_repository.get_analysis(lease.analysis).progress is None


def test_objects_of_unknown_analyses_are_not_deleted(store):
    store.objects.put(key := f"results/{make_unique_id()}/1/0", [b"y"])
    store.collect_garbage()
    assert store.objects.get(key) == b"y"


def test_a_result_file_may_have_a_name_that_is_too_long_for_a_disk(store):
    name, content = "表" * 200, b"y" * (MAX_INLINE_BYTES + 1)
    store.analysis_repository.complete_analysis(
        lease := store.start_analysis(), OUTCOME, {name: content, "other": content + b"z"}
    )
    assert store.analysis_repository.results.read_result_file(lease.analysis, name) == content


@PAYLOAD_SIZES
def test_results_are_retained_until_retention_period_ends(replica_stores, store, size):
    store.analysis_repository.complete_analysis(old_lease := store.start_analysis(), OUTCOME, {"file": b"y" * size})
    cutoff = time.time()
    store.analysis_repository.complete_analysis(recent_lease := store.start_analysis(), OUTCOME, {"file": b"z" * size})
    store.collect_garbage()
    store.collect_garbage(retention_days=1)
    assert store.analysis_repository.results.read_result_file(old_lease.analysis, "file") == b"y" * size

    run_concurrently(
        replica_stores,
        lambda replica_store: replica_store.analysis_repository.results.delete_expired_results(before=cutoff),
        thread_count=2,
    )
    with pytest.raises(GoneError, match="retention"):
        store.analysis_repository.results.get_outcome_json(old_lease.analysis)
    with pytest.raises(GoneError, match="retention"):
        store.analysis_repository.results.read_result_file(old_lease.analysis, "file")
    with pytest.raises(NotFoundError):
        store.analysis_repository.results.read_result_file(recent_lease.analysis, "another")
    assert not store.objects.list_objects(f"results/{old_lease.analysis}")
    assert store.list_audit_actions(old_lease.analysis)[-2:] == ["completed", "deleted the result"]
    assert store.analysis_repository.results.read_result_file(recent_lease.analysis, "file") == b"z" * size


def test_upload_is_private_and_retained_while_referenced(replica_stores, store, monkeypatch):
    def upload_content(content):
        with closing(
            store.uploads.begin_upload(name, reference := format_reference(blake3(content)))
        ) as pending_upload:
            pending_upload.append_chunk(content)
            store.uploads.commit_upload(name, reference, pending_upload)
        return reference

    monkeypatch.setattr(uploads, "MAX_BYTES_PER_SENDER", 5)
    monkeypatch.setattr(uploads, "UNUSED_RETENTION_SECONDS", -60)
    name = make_unique_id()
    analysis = Analysis.model_validate(
        build_totals_analysis(offsets=upload_content(b"0.5")) | {"dataset": "patients", "sites": ["lyon"]}
    )
    upload_content(b"0.5")
    with pytest.raises(ContentTooLargeError):
        upload_content(b"0.6")
    id = store.analysis_repository.add_analysis(name, analysis)
    store.collect_garbage()
    with replica_stores[1].uploads.open_files(name, analysis) as files:
        assert [path.read_bytes() for path in files.values()] == [b"0.5"]
    with pytest.raises(InvalidInputError, match="does not have this file"):
        store.uploads.require_files(name[:-1], analysis)
    store.analysis_repository.end_analysis(name, id, "cancelled", "no more")
    store.collect_garbage()
    assert not store.objects.list_objects(f"uploads/{name}")


def test_concurrent_scripts_preserve_each_others_files(replica_stores, store):
    namespace, leases = make_unique_id(), [store.start_analysis() for _ in range(3)]
    with store.open_script_storage(namespace, leases[0]) as working_directory:
        (working_directory / "stale").write_bytes(b"old")
        (working_directory / "link").symlink_to(__file__)
        (working_directory / "linked folder").symlink_to(Path(__file__).parent)
    store.analysis_repository.complete_analysis(leases[0], OUTCOME, {})
    with (
        replica_stores[0].open_script_storage(namespace, leases[1]) as first_copy,
        replica_stores[1].open_script_storage(namespace, leases[2]) as second_copy,
    ):
        assert [path.name for path in first_copy.iterdir()] == ["stale"]
        (first_copy / "stale").unlink()
        (first_copy / "größe 100%").mkdir()
        (first_copy / "größe 100%/model").write_bytes(b"1")
        (second_copy / ("表" * 80)).write_bytes(b"")
    store.collect_garbage()
    store.analysis_repository.complete_analysis(leases[1], OUTCOME, {})
    store.analysis_repository.fail_analysis(leases[2], "it failed")
    store.collect_garbage()
    assert store.read_script_files(namespace) == {"größe 100%/model": b"1", "表" * 80: b""}
    assert not store.objects.list_objects(f"scripts/{leases[0].analysis}")


def test_only_the_owner_that_ends_an_analysis_changes_its_storage(replica_stores):
    def record_run(store, lease):
        with (
            store.open_script_storage(namespace, lease) as working_directory,
            (working_directory / "runs").open("ab") as runs,
        ):
            runs.write(b"x")

    (first, second), namespace = replica_stores, make_unique_id()
    for runs in (b"x", b"xx"):
        record_run(first, crashed_lease := first.start_analysis())
        paused_lease = first.leases.claim_analysis(crashed_lease.analysis, make_unique_id())
        record_run(second, successor_lease := second.leases.claim_analysis(crashed_lease.analysis, make_unique_id()))
        with pytest.raises(LeaseLostError):
            record_run(first, paused_lease)
        second.analysis_repository.complete_analysis(successor_lease, OUTCOME, {})
        assert first.read_script_files(namespace) == {"runs": runs}
    record_run(first, cancelled_lease := first.start_analysis())
    second.analysis_repository.end_analysis("someone", cancelled_lease.analysis, "cancelled", "no more")
    second.collect_garbage()
    assert first.read_script_files(namespace) == {"runs": b"xx"}
    assert not first.objects.list_objects(f"scripts/{cancelled_lease.analysis}")
