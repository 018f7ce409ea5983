"""Storage of user tokens, invitations, and the sites that have redeemed an invitation."""

import secrets
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from sqlalchemy import Connection, bindparam, select

from wardstar.api.connection import format_key, hash_token
from wardstar.api.node_messages import SiteProfile, decode_message, encode_message
from wardstar.api.schemas import Caller, Grant, Role
from wardstar_hub.address import Address
from wardstar_hub.errors import ConflictError, NotFoundError, UnauthorizedError
from wardstar_hub.store.audit import AuditAction, append_audit_entry
from wardstar_hub.store.database import Database
from wardstar_hub.store.schema import select_record, sites, tokens

SECONDS_PER_DAY = 86400
NODE_TOKEN_IDLE_DAYS = 90
"""A node's token expires after this many days without a report."""


@dataclass(frozen=True)
class TokenRecord:
    """A stored token or invitation. `expires` is a Unix time."""

    hash: str
    name: str
    role: Role | Literal["node", "invitation"]
    expires: float
    revoked: bool
    redeemed_for: str | None
    """The hash of the node token for which an invitation was redeemed."""


_SELECT_TOKEN = select_record(tokens, TokenRecord).where(tokens.c.hash == bindparam("hash"))
_SELECT_TOKENS = select_record(tokens, TokenRecord).where(tokens.c.hash.in_(bindparam("hashes", expanding=True)))


class AccountRepository:
    """Issues, verifies and revokes tokens, and stores each site's profile. Tokens are stored only as hashes."""

    def __init__(self, database: Database, address: Address) -> None:
        self._database = database
        self._address = address

    def authenticate_token(self, token: str) -> Caller:
        """Return the caller that holds `token`. Raise UnauthorizedError if it is unknown, revoked or expired."""
        with self._database.read() as connection:
            return resolve_caller(_get_valid_token(connection, token))

    def prepare_authenticator(self) -> Callable[[str], Caller]:
        """Return a faster `authenticate_token` for use by one thread. Every response of every round waits for it."""
        find_row = self._database.prepare_lookup(_SELECT_TOKEN)
        return lambda token: resolve_caller(TokenRecord(*row) if (row := find_row(hash_token(token))) else None)

    def find_tokens(self, raw_tokens: Collection[str]) -> dict[str, TokenRecord | None]:
        """Return the record of each of `raw_tokens`, or None, using one query. `resolve_caller` validates a record."""
        hashes = {token: hash_token(token) for token in raw_tokens}
        with self._database.read() as connection:
            rows = connection.execute(_SELECT_TOKENS, {"hashes": list(hashes.values())})
            records = {row.hash: TokenRecord(*row) for row in rows}
        return {token: records.get(hash) for token, hash in hashes.items()}

    def issue_token(self, actor: str, name: str, role: str, days: float) -> Grant:
        """Create a token for `name` with `role` that expires after `days`, and audit it as an action of `actor`."""
        token, expires = secrets.token_hex(24), time.time() + days * SECONDS_PER_DAY
        with self._database.write() as connection:
            connection.execute(tokens.insert().values(hash=hash_token(token), name=name, role=role, expires=expires))
            append_audit_entry(connection, actor, AuditAction.GRANTED, name, role=role, days=days)
        url = self._address.url
        key = format_key(url, token, self._address.authority)
        return Grant(key=key, token=token, url=url, expires=datetime.fromtimestamp(expires, UTC))

    def revoke_tokens(self, actor: str, name: str) -> None:
        """Revoke every token and invitation of the user or site `name`, and deactivate the site.

        Raise NotFoundError if `name` has no token.
        """
        with self._database.write() as connection:
            if not connection.execute(tokens.update().where(tokens.c.name == name).values(revoked=True)).rowcount:
                raise NotFoundError("no token exists for this name; check the name")
            connection.execute(sites.update().where(sites.c.name == name).values(active=False))
            append_audit_entry(connection, actor, AuditAction.REVOKED, name)

    def redeem_invitation(self, invitation: str, site: str, token_hash: str) -> None:
        """Activate `site`, and make the token with `token_hash` its only node token.

        Repeating the call with the same hash has no effect. Raise UnauthorizedError if `invitation` is invalid or was
        redeemed for another token.
        """
        with self._database.write() as connection:
            record = _get_valid_token(connection, invitation)
            if record.redeemed_for == token_hash:
                return
            if record.redeemed_for:
                raise UnauthorizedError("this invitation has been used; ask the hub's operator for a new one")
            connection.execute(tokens.update().filter_by(hash=record.hash).values(redeemed_for=token_hash))
            _replace_node_tokens(connection, site, token_hash)
            if not connection.execute(sites.update().where(sites.c.name == site).values(active=True)).rowcount:
                connection.execute(sites.insert().values(name=site, active=True))
            append_audit_entry(connection, site, AuditAction.JOINED, site)

    def rotate_node_token(self, site: str, token: str, token_hash: str) -> None:
        """Add the node token with `token_hash`, and revoke the site's others except `token`, which made the request.

        The old token therefore stays valid until the node repeats the call with the new one.
        """
        with self._database.write() as connection:
            _replace_node_tokens(connection, site, token_hash, retained_hash=_get_valid_token(connection, token).hash)
            append_audit_entry(connection, site, AuditAction.TOKEN_RENEWED, site)

    def record_site_report(self, site: str, profile: SiteProfile, ledger_checkpoint: bytes) -> None:
        """Store the site's profile and ledger checkpoint, and extend the expiry of its node tokens."""
        with self._database.write() as connection:
            connection.execute(
                sites.update()
                .where(sites.c.name == site)
                .values(profile=encode_message(profile), mark=ledger_checkpoint)
            )
            now = time.time()
            token_update = tokens.update().filter_by(name=site, role="node").where(tokens.c.expires > now)
            connection.execute(token_update.values(expires=now + NODE_TOKEN_IDLE_DAYS * SECONDS_PER_DAY))

    def get_ledger_checkpoint(self, site: str) -> bytes:
        """Return the site's last reported ledger checkpoint, or empty bytes if there is none."""
        with self._database.read() as connection:
            return connection.scalar(select(sites.c.mark).where(sites.c.name == site)) or b""

    def get_site_profiles(self) -> dict[str, SiteProfile | None]:
        """Return the profile of each active site in name order, or None for a site that has never reported."""
        with self._database.read() as connection:
            rows = connection.execute(select(sites).where(sites.c.active).order_by(sites.c.name))
            return {row.name: decode_message(row.profile, SiteProfile) if row.profile else None for row in rows}


def resolve_caller(record: TokenRecord | None) -> Caller:
    """Return the holder of the token `record`. Raise UnauthorizedError if it is None, revoked or expired."""
    record = _validate_token(record)
    return Caller(name=record.name, role=record.role, expires=datetime.fromtimestamp(record.expires, UTC))


def _get_valid_token(connection: Connection, token: str) -> TokenRecord:
    """Return the record of a valid `token`.

    A transaction that derives a new token must check the old one again, since an earlier revocation would not cover the
    new token.
    """
    row = connection.execute(_SELECT_TOKEN, {"hash": hash_token(token)}).first()
    return _validate_token(TokenRecord(*row) if row else None)


def _validate_token(record: TokenRecord | None) -> TokenRecord:
    if record is None or record.revoked or record.expires < time.time():
        cause = "is unknown" if record is None else "was revoked" if record.revoked else "has expired"
        raise UnauthorizedError(f"this token {cause}; ask the hub's operator for a new one")
    return record


def _replace_node_tokens(connection: Connection, site: str, token_hash: str, retained_hash: str = "") -> None:
    other_token_conditions = (
        tokens.c.name == site,
        tokens.c.role == "node",
        tokens.c.hash.not_in([token_hash, retained_hash]),
    )
    connection.execute(tokens.update().where(*other_token_conditions).values(revoked=True))
    existing_row = connection.execute(_SELECT_TOKEN, {"hash": token_hash}).first()
    if existing_row is None:
        expires = time.time() + NODE_TOKEN_IDLE_DAYS * SECONDS_PER_DAY
        connection.execute(tokens.insert().values(hash=token_hash, name=site, role="node", expires=expires))
    elif (
        (existing_row.name, existing_row.role) != (site, "node")
        or existing_row.revoked
        or existing_row.expires < time.time()
    ):
        raise ConflictError("this token has been used before; make a new one")
