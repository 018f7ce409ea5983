"""Other sites' identity keys, which are pinned on first use and confirmed out of band by the steward."""

import re
from dataclasses import dataclass

from wardstar.errors import InvalidInputError, RefusalCode, SiteRefusedError
from wardstar.privacy.keys import SignedPublicKey, compute_fingerprint, is_rotation_of
from wardstar_node.store.audit import NODE_ACTOR, AuditAction, AuditLog
from wardstar_node.store.database import Database


@dataclass(frozen=True)
class PeerPin:
    """The pinned key of a peer site, and whether the steward has confirmed it."""

    site: str
    fingerprint: str
    confirmed: bool


class PinnedPeers:
    """The stored key fingerprint and confirmation status of each peer site."""

    def __init__(self, database: Database, audit: AuditLog, local_identity: bytes) -> None:
        self._local_fingerprint = compute_fingerprint(local_identity)
        self._database = database
        self._audit = audit

    def list_pins(self) -> list[PeerPin]:
        """Return the pin of every peer, ordered by site."""
        return self._select_pins("ORDER BY site")

    def get_confirmed_sites(self) -> frozenset[str]:
        """Return the names of the sites whose keys the steward has confirmed."""
        return frozenset(peer.site for peer in self.list_pins() if peer.confirmed)

    def is_confirmed(self, public_key: SignedPublicKey) -> bool:
        """Return whether the steward has confirmed the key, and pin it if it is new or a signed successor.

        Raise SiteRefusedError if it is neither the site's pinned key nor a successor of it.
        """
        presented_fingerprint = compute_fingerprint(public_key.identity)
        pin = self._get_pin(public_key.site)
        if pin and pin.fingerprint == presented_fingerprint:
            return pin.confirmed
        with self._database.transaction():
            pin = self._get_pin(public_key.site)
            if pin and not is_rotation_of(public_key, pin.fingerprint):
                raise SiteRefusedError(
                    RefusalCode.UNTRUSTED_KEY,
                    f"{public_key.site} shows the key {presented_fingerprint}, not the pinned {pin.fingerprint}. "
                    f"Ask its steward out of band, then run `wardstar node confirm {public_key.site} KEY --replace`",
                )
            confirmed = bool(pin and pin.confirmed)
            self._store_pin(NODE_ACTOR, public_key.site, presented_fingerprint, confirmed)
        return confirmed

    def confirm_key(self, steward: str, site: str, entered_fingerprint: str, replace: bool = False) -> bool:
        """Pin `entered_fingerprint` as the confirmed key of `site`, and return whether the site already had a pin.

        Raise InvalidInputError if the fingerprint is malformed, is this node's own or, without `replace`, conflicts
        with an existing pin.
        """
        digits, site = re.sub(r"[\s:-]", "", entered_fingerprint.lower()), site.lower()
        if not re.fullmatch(r"[0-9a-f]{32}", digits):
            raise InvalidInputError(
                "a fingerprint is eight groups of four; its steward sees it in `wardstar node peers`"
            )
        key = bytes.fromhex(digits).hex("-", 2)
        with self._database.transaction():
            sites_by_fingerprint = {peer.fingerprint: peer.site for peer in self.list_pins()}
            sites_by_fingerprint[self._local_fingerprint] = "this node"
            pin = self._get_pin(site)
            if key == self._local_fingerprint or (sites_by_fingerprint.get(key, site) != site and not replace):
                raise InvalidInputError(
                    f"that is the key of {sites_by_fingerprint[key]}; check the name and the fingerprint"
                )
            if pin and pin.fingerprint != key and not replace:
                raise InvalidInputError(
                    f"this node knows {site} as {pin.fingerprint}; check what you typed. If it is right, "
                    f"either {site} has a new key or the hub showed you a false one: add --replace"
                )
            self._database.execute("DELETE FROM peers WHERE fingerprint = ?", key)
            self._store_pin(steward, site, key, confirmed=True)
        return pin is not None

    def _get_pin(self, site: str) -> PeerPin | None:
        return next(iter(self._select_pins("WHERE site = ?", site)), None)

    def _select_pins(self, clause: str, *values: object) -> list[PeerPin]:
        rows = self._database.execute(f"SELECT site, fingerprint, confirmed FROM peers {clause}", *values)
        return [PeerPin(site, fingerprint, bool(confirmed)) for site, fingerprint, confirmed in rows]

    def _store_pin(self, actor: str, site: str, key: str, confirmed: bool) -> None:
        self._database.execute("INSERT OR REPLACE INTO peers VALUES (?, ?, ?)", site, key, confirmed)
        self._audit.append_audit_entry(actor, AuditAction.PEER_KEY_PINNED, site, fingerprint=key, confirmed=confirmed)
