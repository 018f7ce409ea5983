"""The initial schema."""

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Double, Integer, LargeBinary, String, Text

revision = "0001"
down_revision = None


def upgrade() -> None:
    """Create the initial tables and indexes."""
    op.create_table(
        "tokens",
        Column("hash", String(64), primary_key=True),
        Column("name", String(64), nullable=False, index=True),
        Column("role", String(16), nullable=False),
        Column("expires", Double, nullable=False),
        Column("revoked", Boolean, nullable=False),
        Column("redeemed_for", String(64)),
    )
    op.create_table(
        "sites",
        Column("name", String(64), primary_key=True),
        Column("active", Boolean, nullable=False),
        Column("profile", LargeBinary),
        Column("mark", LargeBinary),
    )
    op.create_table(
        "studies",
        Column("id", String(64), primary_key=True),
        Column("requester", String(64), nullable=False, index=True),
        Column("created", Double, nullable=False),
        Column("expires", Double, nullable=False),
        Column("status", String(16), nullable=False, index=True),
        Column("text", Text, nullable=False),
    )
    op.create_table(
        "analyses",
        Column("id", String(64), primary_key=True),
        Column("requester", String(64), nullable=False),
        Column("created", Double, nullable=False, index=True),
        Column("status", String(16), nullable=False, index=True),
        Column("method", String(64), nullable=False),
        Column("dataset", String(64), nullable=False),
        Column("study", String(64)),
        Column("deadline", Double, nullable=False),
        Column("rounds", Integer, nullable=False),
        Column("error", Text),
        Column("owner", String(64)),
        Column("fence", Integer, nullable=False),
        Column("takeovers", Integer, nullable=False),
        Column("progress", Text),
        Column("curve", Text),
        Column("kept_since", Double, index=True),
        Column("text", Text, nullable=False),
        Column("outcome", Text),
    )
    op.create_table(
        "standings",
        Column("subject", String(64), primary_key=True),
        Column("site", String(64), primary_key=True),
        Column("state", String(16), nullable=False),
        Column("reason", String(64)),
        Column("reference", String(64)),
        Column("since", Double, nullable=False),
        Column("member", LargeBinary),
    )
    op.create_table(
        "journal",
        Column("analysis", String(64), primary_key=True),
        Column("key", String(64), primary_key=True),
        Column("content", LargeBinary),
        Column("object", Text),
    )
    op.create_table(
        "files",
        Column("analysis", String(64), primary_key=True),
        Column("name", String(255), primary_key=True),
        Column("content", LargeBinary),
        Column("object", Text),
    )
    op.create_table(
        "storage",
        Column("folder", String(255), nullable=False, index=True),
        Column("path", Text, nullable=False),
        Column("object", Text),
        Column("analysis", String(64), index=True),
        Column("fence", Integer, nullable=False),
    )
    op.create_table(
        "audit",
        Column("number", BigInteger().with_variant(Integer, "sqlite"), primary_key=True, autoincrement=False),
        Column("entry", Text, nullable=False),
    )
    op.create_table(
        "sessions",
        Column("hash", String(64), primary_key=True),
        Column("token", String(64), nullable=False),
        Column("expires", Double, nullable=False, index=True),
    )
    op.create_table(
        "receipts",
        Column("requester", String(64), primary_key=True),
        Column("key", String(255), primary_key=True),
        Column("digest", String(64), nullable=False),
        Column("subject", String(64), nullable=False),
    )
    op.create_table(
        "replicas",
        Column("id", String(64), primary_key=True),
        Column("url", Text, nullable=False),
        Column("certificate", Text, nullable=False),
        Column("connected", Text, nullable=False),
        Column("expires", Double, nullable=False),
    )
    op.create_table(
        "facts",
        Column("name", String(64), primary_key=True),
        Column("value", Text, nullable=False),
    )
    op.create_index("ix_analyses_requester_created", "analyses", ["requester", "created"])
