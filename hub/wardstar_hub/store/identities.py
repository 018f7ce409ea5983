"""Storage of token holders, and of users who sign in through the identity provider.

An identity is stored as a row of the tokens table, under a hash that no token can have. It therefore keeps its name
permanently, and revoking that name blocks it.
"""

import hashlib
import json
import re
import time
import unicodedata
from dataclasses import dataclass

from sqlalchemy import select

from wardstar.api.schemas import Role
from wardstar.web.app import SESSION_SECONDS
from wardstar_hub.errors import ConflictError, ForbiddenError, NotFoundError
from wardstar_hub.store.audit import AuditAction, append_audit_entry
from wardstar_hub.store.database import Database
from wardstar_hub.store.schema import sessions, tokens

_IDENTITY_HASH_PREFIX = "sso-"


@dataclass(frozen=True)
class Identity:
    """A user whom the identity provider has authenticated. `role` is None if the claims grant none."""

    issuer: str
    subject: str
    username: str
    role: Role | None

    @property
    def hash(self) -> str:
        """The identity's key in the tokens table."""
        return _IDENTITY_HASH_PREFIX + self._digest[len(_IDENTITY_HASH_PREFIX) :]

    @property
    def name(self) -> str:
        """The normalised username followed by a digest of the issuer and subject.

        Users can often choose their username, and stewards' rules match by name, so the digest prevents impersonation.
        """
        ascii_name = unicodedata.normalize("NFKD", self.username.partition("@")[0]).encode("ascii", "ignore").decode()
        return f"{'-'.join(re.findall('[a-z0-9]+', ascii_name.lower()))[:40] or 'user'}.{self._digest[:10]}@sso"

    @property
    def _digest(self) -> str:
        return hashlib.sha256(json.dumps([self.issuer, self.subject]).encode()).hexdigest()


@dataclass(frozen=True)
class TokenHolder:
    """A user's token, an invitation or an identity, as listed for the operator."""

    name: str
    role: str
    expires: float
    is_identity: bool
    is_revoked: bool


def admit_identity(database: Database, identity: Identity) -> str:
    """Create or update the row of `identity`, and return its name at the hub.

    Raise ForbiddenError if it has no role or is revoked, and ConflictError if its name is already taken.
    """
    matches_identity = tokens.c.hash == identity.hash
    if identity.role is None:
        with database.write() as connection:
            connection.execute(sessions.delete().filter_by(token=identity.hash))
        raise ForbiddenError("your account has no role at this hub; ask whoever manages it for one")
    access_fields = {"role": identity.role, "expires": time.time() + SESSION_SECONDS}
    with database.write() as connection:
        existing_row = connection.execute(select(tokens).where(matches_identity)).first()
        if existing_row is None:
            if connection.execute(select(tokens).filter_by(name=identity.name)).first():
                raise ConflictError(f"the name {identity.name} belongs to someone else; tell the hub's operator")
            connection.execute(tokens.insert().values(hash=identity.hash, name=identity.name, **access_fields))
        elif existing_row.revoked:
            raise ForbiddenError("your access was revoked; ask the hub's operator to let you in again")
        else:
            connection.execute(tokens.update().where(matches_identity).values(**access_fields))
        name: str = existing_row.name if existing_row else identity.name
        if existing_row is None or existing_row.role != identity.role:
            append_audit_entry(
                connection, identity.issuer, AuditAction.GRANTED, name, role=identity.role, sub=identity.subject
            )
    return name


def readmit_identity(database: Database, actor: str, name: str) -> None:
    """Undo the revocation of the identity `name`, without restoring its sessions.

    Raise NotFoundError if no identity of that name is revoked.
    """
    revoked_conditions = tokens.c.name == name, tokens.c.hash.startswith(_IDENTITY_HASH_PREFIX), tokens.c.revoked
    with database.write() as connection:
        if not (token_hash := connection.scalar(select(tokens.c.hash).where(*revoked_conditions))):
            raise NotFoundError("no single sign-on user with this name is revoked")
        connection.execute(sessions.delete().filter_by(token=token_hash))
        connection.execute(tokens.update().where(*revoked_conditions).values(revoked=False))
        append_audit_entry(connection, actor, AuditAction.READMITTED, name)


def list_token_holders(database: Database) -> list[TokenHolder]:
    """Return every identity, and every user token and invitation that is still usable."""
    is_identity = tokens.c.hash.startswith(_IDENTITY_HASH_PREFIX)
    is_usable = ~tokens.c.revoked & (tokens.c.expires > time.time()) & tokens.c.redeemed_for.is_(None)
    query = select(tokens).where(tokens.c.role != "node", is_identity | is_usable).order_by("name", "expires")
    with database.read() as connection:
        return [
            TokenHolder(row.name, row.role, row.expires, row.hash.startswith(_IDENTITY_HASH_PREFIX), row.revoked)
            for row in connection.execute(query)
        ]
