"""Storage of studies and analyses, from submission to their final status."""

import hashlib
import secrets
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

from sqlalchemy import Connection, Select, Table, bindparam, func, null, select

from wardstar.api.node_messages import Assignment, Assignments, encode_message
from wardstar.errors import InvalidInputError
from wardstar.exhibits import Chart
from wardstar.outcome import OPEN_STATUSES, Outcome, Status
from wardstar.spec.analysis import Analysis, Study
from wardstar_hub.errors import TooManyRequestsError
from wardstar_hub.store.audit import HUB_ACTOR, AuditAction, append_audit_entry
from wardstar_hub.store.database import Database
from wardstar_hub.store.leases import Lease
from wardstar_hub.store.objects import ObjectStore, store_payload
from wardstar_hub.store.results import ResultRepository
from wardstar_hub.store.schema import (
    analyses,
    files,
    idempotency_records,
    journal,
    select_record,
    site_statuses,
    storage,
    studies,
)
from wardstar_hub.store.script_storage import ScriptStorage, commit_staged_changes

MAX_OPEN_PER_REQUESTER = 100
"""The limit on one requester's open analyses, and separately on their open studies."""

_OPEN_STATUSES = (*OPEN_STATUSES, "open")


@dataclass(frozen=True)
class AnalysisRecord:
    """A stored analysis, without its specification and outcome. Times are seconds since the epoch."""

    id: str
    requester: str
    created: float
    status: Status
    method: str
    dataset: str
    study: str | None
    deadline: float
    """Seconds to wait for an unresponsive site."""
    rounds: int
    error: str | None
    owner: str | None
    """The id of the replica that claimed the analysis last."""
    fence: int
    takeovers: int
    progress: str | None
    curve: str | None
    """The latest progress chart, as JSON."""


@dataclass(frozen=True)
class StudyRecord:
    """A stored study. `text` is its specification as JSON."""

    id: str
    requester: str
    created: float
    status: Literal["open", "closed"]
    text: str


_SELECT_ANALYSES = select_record(analyses, AnalysisRecord)
_SELECT_ANALYSIS = _SELECT_ANALYSES.where(analyses.c.id == bindparam("id"))
_SELECT_OPEN_ANALYSES = _SELECT_ANALYSES.with_only_columns(
    *(null() if column is analyses.c.curve else column for column in _SELECT_ANALYSES.selected_columns)
).where(analyses.c.status.in_(OPEN_STATUSES))


def _select_open_for_site(table: Table, *columns: str) -> Select[Any]:
    involves_site = select(site_statuses.c.site).filter_by(subject=table.c.id, site=bindparam("site")).exists()
    return select(*table.c[columns]).where(table.c.status.in_(_OPEN_STATUSES), involves_site)


_ASSIGNMENT_QUERIES = [
    _select_open_for_site(table, "id", "requester", "text", "status", "created") for table in (analyses, studies)
]
_SELECT_ASSIGNED_IDS = _select_open_for_site(analyses, "id").union_all(_select_open_for_site(studies, "id"))
_SELECT_OPEN_TO_SITE = _select_open_for_site(analyses, "id").where(analyses.c.id == bindparam("id"))


@dataclass(frozen=True)
class IdempotencyRecord:
    """A requester's Idempotency-Key, and the SHA-256 digest of the body that was sent with it."""

    key: str
    digest: str

    @classmethod
    def from_request(cls, key: str | None, specification: Analysis | Study) -> Self | None:
        """Return the record for `key` and `specification`, or None if the request has no key."""
        return cls(key, hashlib.sha256(specification.model_dump_json().encode()).hexdigest()) if key else None


class AnalysisRepository:
    """Stores studies and analyses, and audits each change in the same transaction."""

    def __init__(self, database: Database, objects: ObjectStore) -> None:
        self.results = ResultRepository(database, objects)
        self.script_storage = ScriptStorage(database, objects)
        self._database = database
        self._objects = objects

    def add_analysis(
        self, requester: str, analysis: Analysis, idempotency_record: IdempotencyRecord | None = None
    ) -> str:
        """Store a waiting analysis and return its id, or the id that was already stored under `idempotency_record`.

        Raise TooManyRequestsError if `requester` has MAX_OPEN_PER_REQUESTER open analyses.
        """
        fields = analysis.model_dump(include={"method", "dataset", "study", "deadline"})
        return self._insert_request(analyses, requester, analysis, idempotency_record, status="waiting", **fields)

    def add_study(self, requester: str, study: Study, idempotency_record: IdempotencyRecord | None = None) -> str:
        """Store an open study and return its id, or the id that was already stored under `idempotency_record`.

        Raise TooManyRequestsError if `requester` has MAX_OPEN_PER_REQUESTER open studies.
        """
        return self._insert_request(
            studies, requester, study, idempotency_record, status="open", expires=study.expiry_timestamp
        )

    def find_by_idempotency_key(self, requester: str, idempotency_record: IdempotencyRecord | None) -> str | None:
        """Return the id of the study or analysis that `requester` created with this key, or None.

        Raise InvalidInputError if the key was used with a different body.
        """
        with self._database.read() as connection:
            return _find_by_idempotency_key(connection, requester, idempotency_record)

    def get_analysis(self, analysis_id: str) -> AnalysisRecord | None:
        """Return the analysis with `analysis_id`, or None if there is none."""
        with self._database.read() as connection:
            row = connection.execute(_SELECT_ANALYSIS, {"id": analysis_id}).first()
        return AnalysisRecord(*row) if row else None

    def list_analyses(self, *, requester: str | None = None, limit: int, offset: int = 0) -> list[AnalysisRecord]:
        """Return one page of analyses, newest first."""
        query = _SELECT_ANALYSES.order_by(analyses.c.created.desc()).limit(limit).offset(offset)
        with self._database.read() as connection:
            rows = connection.execute(query.filter_by(**_omit_none(requester=requester))).all()
        return [AnalysisRecord(*row) for row in rows]

    def list_open_analyses(self) -> list[AnalysisRecord]:
        """Return the open analyses, oldest first. Their `curve`, which can be large, is not loaded and is None."""
        with self._database.read() as connection:
            rows = connection.execute(_SELECT_OPEN_ANALYSES).all()
        # Sort in Python, since ORDER BY could make the database scan its index of all analyses.
        return sorted((AnalysisRecord(*row) for row in rows), key=lambda analysis: analysis.created)

    def list_studies(
        self, *, id: str | None = None, requester: str | None = None, status: str | None = None
    ) -> list[StudyRecord]:
        """Return the newest 1,000 studies that match the filters that are not None."""
        query = select_record(studies, StudyRecord).filter_by(**_omit_none(id=id, requester=requester, status=status))
        with self._database.read() as connection:
            rows = connection.execute(query.order_by(studies.c.created.desc()).limit(1000)).all()
        return [StudyRecord(*row) for row in rows]

    def list_expired_study_ids(self) -> Sequence[str]:
        """Return the ids of the open studies whose expiry time has passed."""
        query = select(studies.c.id).where(studies.c.status == "open", studies.c.expires < time.time())
        with self._database.read() as connection:
            return connection.scalars(query).all()

    def get_specification_json(self, analysis_id: str) -> str:
        """Return the analysis's specification as the JSON that its sites receive."""
        with self._database.read() as connection:
            return str(connection.scalar(select(analyses.c.text).filter_by(id=analysis_id)))

    def get_assignments(self, site: str, known_version: str = "") -> Assignments | None:
        """Return the open studies and analyses of `site`, or None if their version equals `known_version`."""
        with self._database.read() as connection:
            assigned_ids = connection.scalars(_SELECT_ASSIGNED_IDS, {"site": site}).all()
            if _compute_assignments_version(assigned_ids) == known_version:
                return None
            # Query analyses before studies, so that no analysis is listed without its study.
            open_analyses, open_studies = (
                [
                    Assignment(row.id, row.requester, row.text, row.status == "running")
                    for row in sorted(connection.execute(query, {"site": site}), key=lambda row: row.created)
                ]
                for query in _ASSIGNMENT_QUERIES
            )
        version = _compute_assignments_version([assignment.id for assignment in open_studies + open_analyses])
        return Assignments(version, open_studies, open_analyses)

    def is_open_to(self, analysis_id: str, site: str) -> bool:
        """Return whether the analysis is open and involves `site`."""
        with self._database.read() as connection:
            return bool(connection.scalar(_SELECT_OPEN_TO_SITE, {"id": analysis_id, "site": site}))

    def store_progress(self, lease: Lease, progress: str | None, curve: Chart | None) -> None:
        """Store `progress` and `curve` for other replicas to read.

        This has no effect if `lease` is no longer current.
        """
        fields = {"progress": progress, "curve": curve.model_dump_json() if curve else None}
        fenced_update = analyses.update().filter_by(id=lease.analysis, fence=lease.fence, status="running")
        with self._database.write() as connection:
            connection.execute(fenced_update.values(fields))

    def complete_analysis(self, lease: Lease, outcome: Outcome, result_files: Mapping[str, bytes]) -> None:
        """Store the outcome and result files, commit the script's staged files, and mark the analysis completed.

        This is idempotent, since a connection error may hide a successful commit. Raise LeaseLostError if `lease` is no
        longer current.
        """
        # Key the objects by index, since a script's file name may be invalid for a file system or a bucket.
        rows = [
            {"analysis": lease.analysis, "name": name}
            | store_payload(self._objects, lease.build_object_key("results", str(index)), [content])
            for index, (name, content) in enumerate(result_files.items())
        ]
        with self._database.write() as connection:
            current_row = connection.execute(_SELECT_ANALYSIS, {"id": lease.analysis}).one()
            if (current_row.status, current_row.fence) == ("completed", lease.fence):
                return
            lease.verify_fence(connection)
            commit_staged_changes(connection, lease)
            result = {"outcome": outcome.model_dump_json(), "kept_since": time.time()}
            _end_analysis(connection, HUB_ACTOR, lease.analysis, "completed", **result)
            if rows:
                connection.execute(files.insert(), rows)

    def fail_analysis(self, lease: Lease, error: str) -> None:
        """Commit the script's staged files and mark the analysis failed.

        Raise LeaseLostError if `lease` is not current.
        """
        with self._database.write() as connection:
            lease.verify_fence(connection)
            commit_staged_changes(connection, lease)
            _end_analysis(connection, HUB_ACTOR, lease.analysis, "failed", error=error)

    def end_analysis(self, actor: str, analysis_id: str, status: Status, error: str) -> bool:
        """End an analysis without holding its lease, for a cause outside its execution.

        Return False if it had already ended.
        """
        with self._database.write() as connection:
            return _end_analysis(connection, actor, analysis_id, status, error=error)

    def close_study(self, actor: str, study_id: str) -> None:
        """Close the study if it is open."""
        with self._database.write() as connection:
            open_update = studies.update().filter_by(id=study_id, status="open")
            if connection.execute(open_update.values(status="closed")).rowcount:
                append_audit_entry(connection, actor, AuditAction.STUDY_CLOSED, study_id)

    def _insert_request(
        self,
        table: Table,
        requester: str,
        specification: Analysis | Study,
        idempotency_record: IdempotencyRecord | None,
        **fields: Any,
    ) -> str:
        id, text, now = secrets.token_hex(6), specification.model_dump_json(), time.time()
        with self._database.write() as connection:
            if existing_id := _find_by_idempotency_key(connection, requester, idempotency_record):
                return existing_id
            # Filter in Python, since WHERE could make the database scan its index of all the requester's rows.
            open_counts = connection.execute(
                select(table.c.requester, func.count()).where(table.c.status.in_(_OPEN_STATUSES)).group_by("requester")
            )
            if any(name == requester and count >= MAX_OPEN_PER_REQUESTER for name, count in open_counts.all()):
                hint = "close some" if table is studies else "wait for some, or cancel them"
                raise TooManyRequestsError(f"you have {MAX_OPEN_PER_REQUESTER} open {table.name}; {hint}")
            connection.execute(table.insert().values(id=id, requester=requester, created=now, text=text, **fields))
            rows = [
                {"subject": id, "site": site, "state": "offered", "since": now} for site in specification.sites or ()
            ]
            connection.execute(site_statuses.insert().values(rows))
            if idempotency_record:
                connection.execute(
                    idempotency_records.insert().values(requester=requester, subject=id, **vars(idempotency_record))
                )
            audit_details = specification.model_dump(mode="json", exclude_defaults=True, exclude={"params"})
            digest = hashlib.sha256(text.encode()).hexdigest()
            append_audit_entry(connection, requester, AuditAction.SUBMITTED, id, sha256=digest, **audit_details)
        return id


def fail_open_analyses(database: Database, actor: str) -> None:
    """Fail every open analysis after a restore, since the restored journal may lack releases that were already seen."""
    with database.write() as connection:
        append_audit_entry(connection, actor, AuditAction.BACKUP_RESTORED, "hub")
        for row in connection.execute(_SELECT_OPEN_ANALYSES).all():
            _end_analysis(
                connection, actor, row.id, "failed", error="the hub was restored from a backup; submit it again"
            )


def _find_by_idempotency_key(
    connection: Connection, requester: str, idempotency_record: IdempotencyRecord | None
) -> str | None:
    if idempotency_record is None:
        return None
    query = select(idempotency_records).filter_by(requester=requester, key=idempotency_record.key)
    row = connection.execute(query).first()
    if row and row.digest != idempotency_record.digest:
        raise InvalidInputError.for_field("Idempotency-Key", "you have sent this key with another body; make a new key")
    return row.subject if row else None


def _end_analysis(connection: Connection, actor: str, analysis_id: str, status: Status, **fields: Any) -> bool:
    open_update = analyses.update().where(analyses.c.id == analysis_id, analyses.c.status.in_(OPEN_STATUSES))
    if not connection.execute(open_update.values(status=status, progress=None, curve=None, **fields)).rowcount:
        return False
    connection.execute(journal.delete().filter_by(analysis=analysis_id))
    connection.execute(storage.delete().filter_by(analysis=analysis_id))
    append_audit_entry(connection, actor, AuditAction(status), analysis_id, **_omit_none(error=fields.get("error")))
    return True


def _compute_assignments_version(ids: Sequence[str]) -> str:
    return hashlib.sha256(encode_message(sorted(ids))).hexdigest()


def _omit_none(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
