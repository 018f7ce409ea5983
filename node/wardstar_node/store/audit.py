"""The node's audit log of requests, approvals and sent answers. It contains no patient data."""

from collections.abc import Iterator
from enum import StrEnum
from typing import Any

from wardstar.audit import Entry, build_next_entry
from wardstar_node.store.database import Database

NODE_ACTOR = "the node"

_LAST_ENTRY_QUERY = "SELECT entry FROM audit ORDER BY number DESC LIMIT 1"


class AuditAction(StrEnum):
    """The event that an entry records. The values are stored and hashed, so they must never change."""

    REQUEST_RECEIVED = "asked"
    REQUEST_APPROVED = "approved"
    REQUEST_HELD = "held back"
    REQUEST_READY = "ready"
    REQUEST_REFUSED = "refused"
    REQUEST_ENDED = "ended"
    ANSWER_SENT = "sent"
    FAILED_STEP_CHARGED = "charged a failed step"
    LEDGER_CORRECTED = "corrected the ledger"
    LEDGER_RESTORED = "restored a backup"
    LEDGER_REPLACED = "replaced a lost ledger"
    HUB_JOINED = "joined"
    KEYS_RENEWED = "renewed its keys"
    PEER_KEY_PINNED = "pinned a key"
    DICTIONARY_PUBLISHED = "published a dictionary"
    DICTIONARY_WITHDRAWN = "withdrew a dictionary"
    STEWARD_ADDED = "added a steward"
    STEWARD_REMOVED = "removed a steward"
    PASSWORD_SET = "chose a password"
    SIGNED_IN = "signed in"


class AuditLog:
    """An append-only, hash-chained log in the node's database."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def append_audit_entry(self, actor: str, action: AuditAction, subject: str, **details: Any) -> None:
        """Append an entry, within the caller's transaction if there is one."""
        with self._database.transaction():
            row = build_next_entry(self._database.fetch_value(_LAST_ENTRY_QUERY), actor, action, subject, details)
            self._database.execute("INSERT INTO audit VALUES (?, ?)", *row)

    def get_last_entry(self) -> Entry | None:
        """Return the newest entry, or None if the log is empty."""
        entry = self._database.fetch_value(_LAST_ENTRY_QUERY)
        return Entry.model_validate_json(entry) if entry else None

    def iter_entries(self, start: int = 1) -> Iterator[Entry]:
        """Yield the entries in order, beginning with entry number `start`."""
        for (entry,) in self._database.execute("SELECT entry FROM audit WHERE number >= ? ORDER BY number", start):
            yield Entry.model_validate_json(entry)
