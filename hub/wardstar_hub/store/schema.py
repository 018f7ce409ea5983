"""The hub's tables. Times are seconds since the epoch. A change here needs a migration."""

from dataclasses import fields
from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Dialect,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Select,
    Table,
    select,
    types,
)


class String(types.TypeDecorator[str]):
    """A string type that replaces NUL with U+FFFD. PostgreSQL rejects NUL, even in query parameters."""

    impl = types.String
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        """Return `value` with each NUL replaced."""
        return value and value.replace("\0", "\ufffd")


class Text(String):
    """The unbounded variant of `String`."""

    impl = types.Text
    cache_ok = True


metadata = MetaData()

tokens = Table(
    "tokens",
    metadata,
    Column("hash", String(64), primary_key=True),
    Column("name", String(64), nullable=False, index=True),
    Column("role", String(16), nullable=False),
    Column("expires", Double, nullable=False),
    Column("revoked", Boolean, nullable=False, default=False),
    Column("redeemed_for", String(64)),
)

sites = Table(
    "sites",
    metadata,
    Column("name", String(64), primary_key=True),
    Column("active", Boolean, nullable=False),
    Column("profile", LargeBinary),
    Column("mark", LargeBinary),
)

studies = Table(
    "studies",
    metadata,
    Column("id", String(64), primary_key=True),
    Column("requester", String(64), nullable=False, index=True),
    Column("created", Double, nullable=False),
    Column("expires", Double, nullable=False),
    Column("status", String(16), nullable=False, index=True),
    Column("text", Text, nullable=False),
)

analyses = Table(
    "analyses",
    metadata,
    Column("id", String(64), primary_key=True),
    Column("requester", String(64), nullable=False),
    Column("created", Double, nullable=False, index=True),
    Column("status", String(16), nullable=False, index=True),
    Column("method", String(64), nullable=False),
    Column("dataset", String(64), nullable=False),
    Column("study", String(64)),
    Column("deadline", Double, nullable=False),
    Column("rounds", Integer, nullable=False, default=0),
    Column("error", Text),
    Column("owner", String(64)),
    Column("fence", Integer, nullable=False, default=0),
    # Counted since the last completed round, or the owner's graceful shutdown.
    Column("takeovers", Integer, nullable=False, default=0),
    Column("progress", Text),
    Column("curve", Text),
    Column("kept_since", Double, index=True),
    Column("text", Text, nullable=False),
    Column("outcome", Text),
    Index("ix_analyses_requester_created", "requester", "created"),
)

site_statuses = Table(
    "standings",
    metadata,
    Column("subject", String(64), primary_key=True),
    Column("site", String(64), primary_key=True),
    Column("state", String(16), nullable=False),
    Column("reason", String(64)),
    Column("reference", String(64)),
    Column("since", Double, nullable=False),
    Column("member", LargeBinary),
)

journal = Table(
    "journal",
    metadata,
    Column("analysis", String(64), primary_key=True),
    Column("key", String(64), primary_key=True),
    Column("content", LargeBinary),
    Column("object", Text),
)

files = Table(
    "files",
    metadata,
    Column("analysis", String(64), primary_key=True),
    Column("name", String(255), primary_key=True),
    Column("content", LargeBinary),
    Column("object", Text),
)

storage = Table(
    "storage",
    metadata,
    Column("folder", String(255), nullable=False, index=True),
    Column("path", Text, nullable=False),
    Column("object", Text),  # NULL stages a deletion.
    # The analysis that staged the change, or NULL once it is committed.
    Column("analysis", String(64), index=True),
    Column("fence", Integer, nullable=False),
)

audit = Table(
    "audit",
    metadata,
    Column("number", BigInteger().with_variant(Integer, "sqlite"), primary_key=True, autoincrement=False),
    Column("entry", Text, nullable=False),
)

sessions = Table(
    "sessions",
    metadata,
    Column("hash", String(64), primary_key=True),
    Column("token", String(64), nullable=False),
    Column("expires", Double, nullable=False, index=True),
)

idempotency_records = Table(
    "receipts",
    metadata,
    Column("requester", String(64), primary_key=True),
    Column("key", String(255), primary_key=True),
    Column("digest", String(64), nullable=False),
    Column("subject", String(64), nullable=False),
)

replicas = Table(
    "replicas",
    metadata,
    Column("id", String(64), primary_key=True),
    Column("url", Text, nullable=False),
    Column("certificate", Text, nullable=False),
    Column("connected", Text, nullable=False),
    Column("expires", Double, nullable=False),
)

facts = Table(
    "facts",
    metadata,
    Column("name", String(64), primary_key=True),
    Column("value", Text, nullable=False),
)


def select_record(table: Table, record_type: type) -> Select[*tuple[Any, ...]]:
    """Return a query for the columns of `table` that the dataclass `record_type` names, in the order of its fields."""
    return select(*(table.c[field.name] for field in fields(record_type)))
