"""A hash-chained audit log: changing, removing or reordering an entry invalidates every later hash."""

import hashlib
import json
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

from pydantic import BaseModel
from pydantic_core import from_json, to_json, to_jsonable_python

from wardstar.errors import WardstarError

_encode_canonical_json = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


class Entry(BaseModel):
    """One entry of the audit log, linked to the entry before it by that entry's hash."""

    number: int
    time: str
    actor: str
    action: str
    subject: str
    details: dict[str, Any]
    previous: str
    hash: str = ""

    def compute_hash(self) -> str:
        """Return the hash of all fields except `hash`."""
        return _hash_fields(self.model_dump(mode="json", exclude={"hash"}))


def build_next_entry(
    previous_json: str | None, actor: str, action: str, subject: str, details: dict[str, Any]
) -> tuple[int, str]:
    """Return the number and JSON of the entry that follows `previous_json`, which is None for an empty log.

    This builds no pydantic model, because every round writes an entry.
    """
    previous: dict[str, Any] = from_json(previous_json) if previous_json else {"number": 0, "hash": ""}
    fields = {
        "number": previous["number"] + 1,
        "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
        "actor": actor,
        "action": action,
        "subject": subject,
        "details": to_jsonable_python(details, inf_nan_mode="null"),
        "previous": previous["hash"],
    }
    return fields["number"], to_json(fields | {"hash": _hash_fields(fields)}).decode()


def _hash_fields(fields: dict[str, Any]) -> str:
    """Return the hexadecimal SHA-256 of `fields` as compact ASCII JSON with sorted keys."""
    return hashlib.sha256(_encode_canonical_json(fields).encode()).hexdigest()


def verify_chain(entries: Iterable[Entry]) -> Entry | None:
    """Verify the hash chain and return its last entry, or None if it is empty.

    Raise WardstarError at the first altered entry. To detect truncation, compare the returned entry with a copy stored
    elsewhere.
    """
    last_entry = None
    for number, entry in enumerate(entries, 1):
        previous_hash = last_entry.hash if last_entry else ""
        if (entry.number, entry.previous, entry.hash) != (number, previous_hash, entry.compute_hash()):
            raise WardstarError(f"the audit log was altered at entry {number}; compare it with an earlier export")
        last_entry = entry
    return last_entry
