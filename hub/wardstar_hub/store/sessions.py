"""Storage of console sessions. A session references a token, and ends when that token expires or is revoked."""

import secrets
import time
from datetime import UTC, datetime

from sqlalchemy import select

from wardstar.api.connection import hash_token
from wardstar.api.schemas import Caller
from wardstar.web.app import SESSION_SECONDS
from wardstar_hub.store.audit import AuditAction, append_audit_entry
from wardstar_hub.store.database import Database
from wardstar_hub.store.schema import sessions, tokens


class SessionRepository:
    """Stores console sessions in the database, so that every replica accepts them."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def create_session(self, name: str, token_hash: str) -> str:
        """Create a session for the token with `token_hash`, and return the cookie's secret. Only its hash is stored."""
        secret, now = secrets.token_hex(24), time.time()
        session = {"hash": hash_token(secret), "token": token_hash, "expires": now + SESSION_SECONDS}
        with self._database.write() as connection:
            connection.execute(sessions.delete().where(sessions.c.expires < now))
            connection.execute(sessions.insert(), session)
            append_audit_entry(connection, name, AuditAction.SIGNED_IN, name)
        return secret

    def find_user(self, secret: str) -> Caller | None:
        """Return the user whose session has `secret`, or None if the session or its token is no longer valid."""
        now = time.time()
        query = (
            select(tokens.c.name, tokens.c.role, tokens.c.expires)
            .join(sessions, sessions.c.token == tokens.c.hash)
            .where(sessions.c.hash == hash_token(secret), sessions.c.expires > now)
            .where(tokens.c.expires > now, ~tokens.c.revoked)
        )
        with self._database.read() as connection:
            row = connection.execute(query).first()
        return Caller(name=row.name, role=row.role, expires=datetime.fromtimestamp(row.expires, UTC)) if row else None

    def end_session(self, secret: str) -> None:
        """Delete the session with `secret`, if there is one."""
        if secret:
            with self._database.write() as connection:
                connection.execute(sessions.delete().filter_by(hash=hash_token(secret)))
