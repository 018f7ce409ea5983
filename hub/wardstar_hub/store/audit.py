"""The hub's audit log. An entry is written in the transaction of the change that it records.

Writers are serialised, so entries become visible in the order of their numbers, without gaps.
"""

from collections.abc import Iterator
from enum import StrEnum
from itertools import islice
from typing import Any

from sqlalchemy import Connection, bindparam, func, select

from wardstar.audit import Entry, build_next_entry
from wardstar_hub.store.database import Database
from wardstar_hub.store.schema import audit

HUB_ACTOR = "the hub"

_PAGE_SIZE = 1000
_SELECT_LAST_ENTRY = select(audit.c.entry).order_by(audit.c.number.desc()).limit(1)
_SELECT_PAGE = select(audit).where(audit.c.number > bindparam("after")).order_by(audit.c.number).limit(_PAGE_SIZE)
_INSERT_ENTRY = audit.insert()


class AuditAction(StrEnum):
    """The action of an audit entry. Values must not change: they are hashed, and other replicas react to them."""

    # Accounts.
    GRANTED = "granted"
    REVOKED = "revoked"
    READMITTED = "readmitted"
    SIGNED_IN = "signed in"
    JOINED = "joined"
    TOKEN_RENEWED = "renewed its token"
    # Studies and analyses.
    SUBMITTED = "asked"
    STARTED = "started"
    TAKEN_OVER = "took over"
    RELEASED = "released"
    STUDY_CLOSED = "closed"
    RESULT_DELETED = "deleted the result"
    BACKUP_RESTORED = "restored a backup"
    # The final values of an analysis's `Status`.
    COMPLETED = "completed"
    FAILED = "failed"
    REJECTED = "rejected"
    CANCELLED = "cancelled"
    # The values of `SiteState`.
    OFFERED = "offered"
    PENDING = "pending"
    APPROVED = "approved"
    READY = "ready"
    REFUSED = "refused"


def append_audit_entry(connection: Connection, actor: str, action: AuditAction, subject: str, **details: Any) -> None:
    """Append an entry to the hash chain, in the write transaction of `connection`."""
    number, entry = build_next_entry(connection.scalar(_SELECT_LAST_ENTRY), actor, action, subject, details)
    connection.execute(_INSERT_ENTRY, {"number": number, "entry": entry})


def read_entries(database: Database, after: int = 0, limit: int | None = None) -> Iterator[Entry]:
    """Return an iterator over at most `limit` entries whose number is greater than `after`, in order."""
    return islice(_iter_entries_after(database, after), limit)


def count_entries(database: Database) -> int:
    """Return the number of entries, which is also the number of the last one."""
    with database.read() as connection:
        return connection.scalar(select(func.max(audit.c.number))) or 0


def _iter_entries_after(database: Database, after: int) -> Iterator[Entry]:
    while True:
        with database.read() as connection:
            page = connection.execute(_SELECT_PAGE, {"after": after}).all()
        yield from (Entry.model_validate_json(row.entry) for row in page)
        if len(page) < _PAGE_SIZE:
            return
        after = page[-1].number
