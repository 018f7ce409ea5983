"""The console's steward accounts and address. The console does not listen while there is no account."""

import hashlib
import hmac
import secrets
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Self

import msgspec

from wardstar.api.connection import hash_token
from wardstar.document import Section, validate_document
from wardstar.errors import InvalidInputError, WardstarError
from wardstar.filesystem import write_atomically
from wardstar.spec.analysis import Name
from wardstar_node.node import Node
from wardstar_node.store.audit import AuditAction

ACCOUNTS_FILE = "stewards.json"
CONSOLE_HOST = "127.0.0.1"
MIN_PASSWORD_LENGTH = 12
SETUP_TOKEN_DAYS = 3
_PORT_RANGE = range(20_000, 30_000)
"""These lie below the ephemeral ports that the system assigns to outgoing connections."""


class PasswordHash(msgspec.Struct, frozen=True):
    """A salted scrypt hash of a password."""

    salt: bytes
    hash: bytes

    @classmethod
    def from_password(cls, password: str, salt: bytes | None = None) -> Self:
        """Hash `password` with `salt`, or with a random salt if none is given."""
        salt = salt or secrets.token_bytes(16)
        return cls(salt, hashlib.scrypt(password.encode(), salt=salt, n=1 << 15, r=8, p=3, maxmem=1 << 26))

    def verify_password(self, password: str) -> bool:
        """Return whether `password` matches this hash, using a constant-time comparison."""
        return hmac.compare_digest(self.from_password(password, self.salt).hash, self.hash)


class PasswordSetupToken(msgspec.Struct, frozen=True):
    """The hash and Unix expiry time of a single-use token for choosing a password."""

    hash: str
    expires: float


class StewardAccounts(msgspec.Struct):
    """The contents of stewards.json: the console's address, and password hashes and setup tokens by steward name."""

    port: int
    path: str
    """A secret URL prefix, so that other local users cannot guess passwords or receive the cookie on another port."""
    passwords: dict[str, PasswordHash] = {}
    setup_tokens: dict[str, PasswordSetupToken] = msgspec.field(name="welcomes", default={})

    @classmethod
    def read(cls, node: Node) -> Self | None:
        """Load the node's accounts, or return None if there is no file. Raise WardstarError if it is corrupt."""
        try:
            return msgspec.json.decode((node.directory / ACCOUNTS_FILE).read_bytes(), type=cls)
        except FileNotFoundError:
            return None
        except msgspec.DecodeError:
            raise WardstarError(
                f"{node.directory / ACCOUNTS_FILE} is damaged; delete it, and add the stewards again"
            ) from None

    @property
    def url(self) -> str:
        """The console's base URL, including the secret path."""
        return f"http://{CONSOLE_HOST}:{self.port}/{self.path}"

    @property
    def names(self) -> list[str]:
        """The sorted names of all stewards, including those who have not yet chosen a password."""
        return sorted(self.passwords | self.setup_tokens)


class _NameModel(Section):
    name: Name


def validate_name(raw_name: str) -> str:
    """Return `raw_name` as a normalized steward or site name, or raise InvalidInputError."""
    return validate_document(_NameModel, {"name": raw_name.strip()}).name


def add_steward(node: Node, actor: str, name: str) -> str:
    """Create or reset an account and return its password setup link. Any earlier password or link is invalidated."""
    name, secret = validate_name(name), secrets.token_urlsafe(24)
    with _edit_accounts(node) as accounts:
        accounts.passwords.pop(name, None)
        accounts.setup_tokens[name] = PasswordSetupToken(hash_token(secret), time.time() + SETUP_TOKEN_DAYS * 86400)
        node.audit.append_audit_entry(actor, AuditAction.STEWARD_ADDED, name)
    return f"{accounts.url}/welcome/{secret}"


def remove_steward(node: Node, actor: str, name: str) -> None:
    """Delete the account `name`, or raise InvalidInputError if it does not exist."""
    with _edit_accounts(node) as accounts:
        if not (accounts.passwords.pop(name := name.lower(), None) or accounts.setup_tokens.pop(name, None)):
            raise InvalidInputError(f"there is no steward `{name}`; `wardstar node steward` lists them")
        node.audit.append_audit_entry(actor, AuditAction.STEWARD_REMOVED, name)


def set_console_port(node: Node, port: int) -> None:
    """Store the port on which the console listens."""
    with _edit_accounts(node) as accounts:
        accounts.port = port


def verify_setup_token(node: Node, secret: str) -> str:
    """Return the name of the steward whose setup token is `secret`. Raise WardstarError if it is unknown or expired."""
    accounts = StewardAccounts.read(node)
    for name, token in accounts.setup_tokens.items() if accounts else ():
        if token.hash == hash_token(secret) and token.expires > time.time():
            return name
    raise WardstarError("this link has been used or has expired; ask whoever runs the node for a new one")


def set_password(node: Node, secret: str, password: str) -> str:
    """Consume the setup token `secret`, store the hash of `password`, and return the steward's name."""
    if len(password) < MIN_PASSWORD_LENGTH:
        raise InvalidInputError(
            f"a password needs at least {MIN_PASSWORD_LENGTH} characters; try a few unrelated words"
        )
    with _edit_accounts(node) as accounts:
        del accounts.setup_tokens[name := verify_setup_token(node, secret)]
        accounts.passwords[name] = PasswordHash.from_password(password)
        node.audit.append_audit_entry(name, AuditAction.PASSWORD_SET, name)
    return name


@contextmanager
def _edit_accounts(node: Node) -> Iterator[StewardAccounts]:
    """Yield the accounts and write them back. The database transaction serializes concurrent writers."""
    with node.database.transaction():
        accounts = StewardAccounts.read(node) or StewardAccounts(_find_free_port(), secrets.token_hex(12))
        yield accounts
        write_atomically(node.directory / ACCOUNTS_FILE, [msgspec.json.encode(accounts)])


def _find_free_port() -> int:
    for _ in range(100):
        with suppress(OSError), socket.create_server((CONSOLE_HOST, port := secrets.choice(_PORT_RANGE))):
            return port
    raise WardstarError(f"no port from {_PORT_RANGE.start} to {_PORT_RANGE.stop} is free on {CONSOLE_HOST}; free one")
