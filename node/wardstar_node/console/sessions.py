"""In-memory console sessions. A session also ends when its password changes or the node's process exits."""

import secrets
import threading
import time
from collections import deque
from dataclasses import dataclass

from wardstar.api.connection import hash_token
from wardstar.errors import WardstarError
from wardstar.web.app import SESSION_SECONDS
from wardstar_node.console.steward_accounts import PasswordHash, StewardAccounts
from wardstar_node.node import Node
from wardstar_node.store.audit import AuditAction

STEWARD_ROLES = ("steward",)
MAX_FAILURES = 5
FAILURE_WINDOW_SECONDS = 60


class WrongPasswordError(WardstarError):
    """The steward's name or password is incorrect."""

    status = 401


class TooManyAttemptsError(WardstarError):
    """Sign-in is rate-limited after `MAX_FAILURES` failures within `FAILURE_WINDOW_SECONDS`."""

    status = 429


@dataclass(frozen=True)
class StewardSession:
    """A signed-in steward, with the password hash that was current at sign-in and the session's Unix expiry time."""

    name: str
    password_hash: PasswordHash
    expires: float
    role: str = "steward"


class StewardSessionStore:
    """The open sessions, keyed by the hash of their cookie secrets."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._sessions: dict[str, StewardSession] = {}
        self._failure_times: deque[float] = deque(maxlen=MAX_FAILURES)
        self._sign_in_lock = threading.Lock()

    def create_session(self, name: str, entered_password: str) -> str:
        """Verify the password and return the cookie secret of a new session.

        Raise WrongPasswordError or TooManyAttemptsError if sign-in fails.
        """
        with self._sign_in_lock:
            if (
                len(self._failure_times) == MAX_FAILURES
                and time.monotonic() < self._failure_times[0] + FAILURE_WINDOW_SECONDS
            ):
                raise TooManyAttemptsError("there have been too many wrong passwords; wait a minute")
            password_hash = self._get_password_hash(name)
            # Hash the password for an unknown name too, so that timing does not reveal which names exist.
            if not (password_hash or PasswordHash(b"", b"")).verify_password(entered_password) or password_hash is None:
                self._failure_times.append(time.monotonic())
                raise WrongPasswordError(
                    "the name or the password is wrong; whoever runs the node can give you a new link"
                )
        self._node.audit.append_audit_entry(name, AuditAction.SIGNED_IN, name)
        secret = secrets.token_hex(24)
        self._sessions[hash_token(secret)] = StewardSession(name, password_hash, time.time() + SESSION_SECONDS)
        return secret

    def find_user(self, secret: str) -> StewardSession | None:
        """Return the session of `secret`, or None if it is unknown or expired, or its password has changed."""
        session = self._sessions.get(hash_token(secret))
        is_valid = (
            session and session.expires > time.time() and session.password_hash == self._get_password_hash(session.name)
        )
        return session if is_valid else None

    def end_session(self, secret: str) -> None:
        """Delete the session of `secret`, if there is one."""
        self._sessions.pop(hash_token(secret), None)

    def _get_password_hash(self, name: str) -> PasswordHash | None:
        accounts = StewardAccounts.read(self._node)
        return accounts.passwords.get(name) if accounts else None
