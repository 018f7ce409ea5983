"""Storage of the outcomes and files of completed analyses, until their retention period ends."""

from sqlalchemy import bindparam, select

from wardstar_hub.errors import GoneError, NotFoundError
from wardstar_hub.store.audit import HUB_ACTOR, AuditAction, append_audit_entry
from wardstar_hub.store.database import Database
from wardstar_hub.store.objects import ObjectStore, load_payload
from wardstar_hub.store.schema import analyses, files, storage

_EXPIRED_MESSAGE = "the hub has deleted this result, as its operator's retention period says; use a saved copy"
_SELECT_EXPIRED = select(analyses.c.id).filter_by(id=bindparam("id"), status="completed", kept_since=None)


class ResultRepository:
    """Reads and deletes the results of completed analyses."""

    def __init__(self, database: Database, objects: ObjectStore) -> None:
        self._database = database
        self._objects = objects

    def get_outcome_json(self, analysis_id: str) -> str:
        """Return a completed analysis's Outcome as JSON. Raise GoneError if it has been deleted."""
        with self._database.read() as connection:
            outcome: str | None = connection.scalar(select(analyses.c.outcome).filter_by(id=analysis_id))
        if outcome is None:
            raise GoneError(_EXPIRED_MESSAGE)
        return outcome

    def read_result_file(self, analysis_id: str, name: str) -> bytes:
        """Return the result file `name`.

        Raise GoneError if the result has been deleted, or NotFoundError if it has no file `name`.
        """
        with self._database.read() as connection:
            row = connection.execute(select(files).filter_by(analysis=analysis_id, name=name)).first()
            has_expired = connection.scalar(_SELECT_EXPIRED, {"id": analysis_id})
        if row:
            return load_payload(self._objects, row.content, row.object)
        if has_expired:
            raise GoneError(_EXPIRED_MESSAGE)
        raise NotFoundError("the result has no such file; its `files` lists them")

    def get_referenced_keys(self) -> set[str]:
        """Return the object keys that results and script storage refer to."""
        queries = (select(table.c.object).where(table.c.object.is_not(None)) for table in (files, storage))
        with self._database.read() as connection:
            return {key for query in queries for key in connection.scalars(query)}

    def delete_expired_results(self, before: float) -> int:
        """Delete up to 100 results that completed before the Unix time `before`, and return how many were due.

        The analyses' specifications are retained.
        """
        with self._database.read() as connection:
            query = select(analyses.c.id).where(analyses.c.kept_since < before).limit(100)
            expired_ids = connection.scalars(query).all()
        for id in expired_ids:
            # Delete the objects first: after a crash in between, the row still marks the result for deletion.
            self._objects.delete_prefix(f"results/{id}")
            with self._database.write() as connection:
                result_update = analyses.update().where(analyses.c.id == id, analyses.c.kept_since.is_not(None))
                if connection.execute(result_update.values(outcome=None, kept_since=None)).rowcount:
                    connection.execute(files.delete().filter_by(analysis=id))
                    append_audit_entry(connection, HUB_ACTOR, AuditAction.RESULT_DELETED, id)
        return len(expired_ids)
