"""The messages of a round: the hub's request, and the policy and keys with which a site participates."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Literal, Self

import msgspec
from msgspec import Meta, Struct, msgpack

from wardstar.errors import InvalidInputError
from wardstar.privacy.accounting import Cost, PureDpCost, ZcdpCost
from wardstar.privacy.fixed_point import FixedPointEncoding
from wardstar.privacy.keys import SignedPublicKey
from wardstar.privacy.layouts import Layout
from wardstar.provenance import get_package_version
from wardstar.serialization import wire
from wardstar.spec.analysis import MAX_SITES, NoiseBy

DEFAULT_MIN_SITES = 2
DEFAULT_MIN_COHORT = 5

Count = Annotated[int, Meta(ge=0, le=1 << 30)]


class SitePolicy(Struct, frozen=True):
    """The privacy requirements that a site's steward has configured."""

    noise_by: NoiseBy = "hub"
    colluders: Count = 1
    min_sites: Count = DEFAULT_MIN_SITES
    min_cohort: Count = DEFAULT_MIN_COHORT
    site_estimates: bool = False

    def is_stricter_than(self, other: SitePolicy) -> bool:
        """Return whether at least one setting is stricter than in `other`."""
        limits = (
            self.colluders > other.colluders,
            self.min_sites > other.min_sites,
            self.min_cohort > other.min_cohort,
            self.site_estimates < other.site_estimates,
        )
        return any(limits) or (self.noise_by, other.noise_by) == ("sites", "hub")

    def count_colluders(self, peers: Collection[str], confirmed: Collection[str]) -> int:
        """Return the number of peers whose noise shares the site does not rely on.

        Every unconfirmed peer counts in addition to `colluders`, because it could be the hub itself.
        """
        return min(self.colluders + sum(peer not in confirmed for peer in peers), len(peers))


class Participant(Struct, frozen=True):
    """The public key and policy of a site that is ready for an analysis."""

    public_key: SignedPublicKey = msgspec.field(name="ticket")
    policy: SitePolicy = msgspec.field(name="safeguards")
    confirmed_peers: frozenset[str] = msgspec.field(name="confirmed", default=frozenset())
    """The peers whose keys the site's steward has confirmed."""
    reserved_rounds: Count | None = msgspec.field(name="rounds", default=None)
    """The number of rounds of a private script for which the site has reserved budget."""
    ledger_order: Annotated[int, Meta(ge=2, le=1 << 21)] | None = msgspec.field(name="order", default=None)
    """The Rényi order of the site's ledger."""
    snapshot_timestamp: Annotated[float, Meta(ge=0, le=1e11)] | None = msgspec.field(name="snapshot", default=None)
    """When the site read its data, in seconds since the epoch."""
    version: Annotated[str, Meta(max_length=64)] = msgspec.field(default_factory=get_package_version)


class RoundRequest(Struct, frozen=True, forbid_unknown_fields=True):
    """The parameters of one attempt at a round, which are the same for every site."""

    analysis_digest: bytes = msgspec.field(name="agreement")
    round: Count
    attempt: Count
    call: Literal["sum", "select", "local", "local_sum", "gather"]
    step: Annotated[str, Meta(max_length=200)]
    argument_digest: bytes = msgspec.field(name="argument")
    """The digest of the broadcast that holds the step's argument."""
    public_keys: Annotated[tuple[SignedPublicKey, ...], Meta(max_length=MAX_SITES)] = msgspec.field(name="tickets")
    privacy_parameter: float | None = msgspec.field(name="strength")
    """ρ, or ε for `gather`; None if exact. It determines both the noise and the cost."""
    sample_rate: float
    colluders: Count | None
    """The number of sites whose noise shares are not relied on, or None if the hub adds the noise."""
    repeats: Annotated[int, Meta(ge=1, le=1_000_000)] = 1
    """The number of sums that a local step may compute, each at `privacy_parameter`."""

    @property
    def sites(self) -> list[str]:
        """The names of the participating sites."""
        return [public_key.site for public_key in self.public_keys]

    def compute_digest(self) -> bytes:
        """Return the BLAKE3 digest of the encoded request."""
        return wire.compute_digest([msgpack.encode(self)])

    def get_cost(self) -> Cost | None:
        """Return the privacy cost of answering the request, or None if it is exact."""
        if self.privacy_parameter is None:
            return None
        if self.call == "gather":
            return PureDpCost(self.privacy_parameter)
        return ZcdpCost(self.privacy_parameter, self.sample_rate, self.repeats)

    def choose_encoding(self, layout: Layout) -> FixedPointEncoding:
        """Return the fixed-point encoding and noise scale for summing `layout` under this request."""
        site_count = len(self.public_keys)
        if self.call == "sum":
            honest_site_count = None if self.colluders is None else site_count - self.colluders
            return FixedPointEncoding.from_layout(layout, site_count, self.privacy_parameter, honest_site_count)
        return FixedPointEncoding.from_layout(layout, site_count)


@dataclass(frozen=True)
class RoundMessage:
    """A round request together with its broadcast, the encoded argument of the step."""

    request: RoundRequest
    broadcast: Sequence[wire.Buffer]

    @cached_property
    def frames(self) -> wire.Frames:
        """The wire form: a 64-bit length, the MessagePack request padded to eight bytes, and the broadcast."""
        header = msgpack.encode(self.request)
        return [len(header).to_bytes(8, "little") + header + bytes(-len(header) % 8), *self.broadcast]

    @classmethod
    def from_bytes(cls, message: wire.Buffer) -> Self:
        """Parse the wire form without copying the broadcast. Raise InvalidInputError if the request is malformed."""
        view = memoryview(message)
        end = 8 + int.from_bytes(view[:8], "little")
        try:
            request = msgpack.decode(view[8:end], type=RoundRequest)
        except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
            raise InvalidInputError(f"the request is malformed: {error}") from None
        return cls(request, [view[end + -end % 8 :]])
