"""The control messages that the hub and a node exchange outside rounds.

Each side sends its full current state, never a delta, so a lost message or a restart loses nothing.
"""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, msgpack

from wardstar.api.schemas import SiteState, SourceKind
from wardstar.engine.messages import Participant, SitePolicy
from wardstar.errors import InvalidInputError, RefusalCode

PROTOCOL_VERSION = 1
PROTOCOL_HEADER = "wardstar-protocol"
ANSWERS_HEADER = "wardstar-answers"
"""Carries the digest of the request that the body of a round poll answers."""
LENGTH_HEADER = "wardstar-length"
"""Carries the size of a round message, because a proxy may drop Content-Length."""

POLL_SECONDS = 20
MAX_BYTES = 1 << 28

Id = Annotated[str, Meta(pattern=r"\A[a-z0-9][a-z0-9_.@-]{0,63}\Z")]
TokenHash = Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]


class Assignment(Struct, frozen=True):
    """A study or analysis that the hub has assigned to a site."""

    id: Id
    requester: Id
    text: str
    """The study or analysis as JSON, byte for byte the same at every site."""
    running: bool = False


class Assignments(Struct, frozen=True):
    """All open studies and analyses that involve one site."""

    version: Id
    studies: list[Assignment]
    analyses: list[Assignment]


class SiteStatus(Struct, frozen=True):
    """The state of one study or analysis at a site."""

    state: SiteState
    reason: RefusalCode | None = None
    """Why the site refused or, if it has approved, why it is not ready."""
    reference: Id | None = None
    participant: Participant | None = msgspec.field(name="member", default=None)


class SiteProfile(Struct, frozen=True):
    """The datasets and the policy that a site publishes to the hub."""

    datasets: dict[Id, SourceKind]
    policy: SitePolicy = msgspec.field(name="safeguards")
    allows_exact: bool
    dictionaries: dict[Id, Annotated[str, Meta(max_length=1 << 20)]] = {}
    """The published data dictionaries as JSON, by dataset name."""


class NodeReport(Struct, frozen=True):
    """A node's full state as sent to the hub: its profile, and its status for each assignment."""

    profile: SiteProfile
    statuses: dict[Id, SiteStatus] = msgspec.field(name="standings")
    ledger_checkpoint: Annotated[bytes, Meta(max_length=1024)] = msgspec.field(name="mark")
    """The node's authenticated ledger position, stored at the hub so that the node can detect a rollback."""


class TokenRegistration(Struct, frozen=True):
    """The hash of a token that a node generated itself, so that a lost response never locks it out."""

    hash: TokenHash


def encode_message(message: Any) -> bytes:
    """Serialize a control message to MessagePack."""
    return msgpack.encode(message)


def decode_message[T](content: bytes, message_type: type[T]) -> T:
    """Deserialize `content` as a `message_type`. Raise InvalidInputError if it is malformed."""
    try:
        return msgpack.decode(content, type=message_type)
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
        raise InvalidInputError(f"the message is malformed: {error}") from None
