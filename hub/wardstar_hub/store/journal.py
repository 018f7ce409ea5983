"""The journal of a running analysis's releases and decisions, from which it is replayed after a crash."""

import secrets
from typing import Any

from sqlalchemy import Connection, Row, select

from wardstar.serialization import wire
from wardstar_hub.store.audit import HUB_ACTOR, AuditAction, append_audit_entry
from wardstar_hub.store.database import Database
from wardstar_hub.store.leases import Lease, LeaseLostError
from wardstar_hub.store.objects import ObjectStore, load_payload, store_payload
from wardstar_hub.store.schema import journal

_INSERT_ENTRY = journal.insert()


class StoredJournal:
    """A durable journal whose writes are fenced by `lease`. It reads only entries that predate its construction."""

    def __init__(self, database: Database, objects: ObjectStore, lease: Lease) -> None:
        self._database = database
        self._objects = objects
        self._lease = lease
        self._analysis_id = lease.analysis
        self._last_attempted_key = ""
        # This set is complete, because the claim has fenced off every earlier owner.
        with database.read() as connection:
            self._replay_keys = set(connection.scalars(select(journal.c.key).filter_by(analysis=self._analysis_id)))

    def read(self, key: str) -> wire.Buffer | None:
        """Return the entry that an earlier run stored under `key`, or None.

        Raise LeaseLostError if it has since been deleted.
        """
        if key not in self._replay_keys:
            return None
        with self._database.read() as connection:
            if not (row := self._get_row(connection, key)):
                raise LeaseLostError
        # Return a writable buffer, like the arrays that the method received in its first run.
        return bytearray(load_payload(self._objects, row.content, row.object))

    def write(self, key: str, frames: wire.Frames) -> None:
        """Store an entry durably, and count and audit a release. Raise LeaseLostError if the lease is not current.

        The last write may be repeated, since a connection error may hide a successful commit.
        """
        is_repeat, self._last_attempted_key = key == self._last_attempted_key, key
        entry = self._build_entry(key, frames)
        is_release = key.startswith("release/")
        with self._database.write() as connection:
            is_new = not (is_repeat and self._get_row(connection, key))
            self._lease.verify_fence(connection, rounds=int(is_new and is_release))
            if is_new:
                connection.execute(_INSERT_ENTRY, entry)
            if is_new and is_release:
                # Log no hash of the release: readers of the log could brute-force a count against it.
                round_number = int(key.removeprefix("release/"))
                append_audit_entry(connection, HUB_ACTOR, AuditAction.RELEASED, self._analysis_id, round=round_number)

    def replace_with_checkpoint(self, checkpoint: wire.Frames) -> None:
        """Replace all rows with `checkpoint` in one fenced transaction, and then delete their objects."""
        entry = self._build_entry(f"checkpoint/{secrets.token_hex(8)}", checkpoint)
        with self._database.write() as connection:
            self._lease.verify_fence(connection)
            deletion = journal.delete().filter_by(analysis=self._analysis_id).returning(journal.c.object)
            deleted_keys = connection.scalars(deletion).all()
            connection.execute(_INSERT_ENTRY, entry)
        self._replay_keys.clear()
        for object_key in filter(None, deleted_keys):
            self._objects.delete_object(object_key)

    def read_checkpoint(self) -> wire.Buffer | None:
        """Return the checkpoint that an earlier run stored, or None."""
        return self.read(next((key for key in self._replay_keys if key.startswith("checkpoint/")), ""))

    def _build_entry(self, key: str, frames: wire.Frames) -> dict[str, Any]:
        payload_fields = store_payload(self._objects, self._lease.build_object_key("journal", key), frames)
        return {"analysis": self._analysis_id, "key": key} | payload_fields

    def _get_row(self, connection: Connection, key: str) -> Row[Any] | None:
        return connection.execute(select(journal).filter_by(analysis=self._analysis_id, key=key)).first()
