"""Secure aggregation with pairwise masks, which cancel in the sum of all sites' shares and in no partial sum.

A share ends with a checksum entry that is zero before masking. The checksums sum to zero only if every site received
the same request, so a mismatch raises an error and never yields a wrong result.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from wardstar.errors import AnalysisFailedError, RefusalCode, SiteRefusedError
from wardstar.privacy.keys import SignedPublicKey
from wardstar.privacy.layouts import BLOCK_SIZE, FixedPointArray

_MIN_NEIGHBOURS = 32
_ZEROS = memoryview(bytes(8 * BLOCK_SIZE))


def allocate_share(width: int, dtype: np.dtype[Any]) -> FixedPointArray:
    """Return a zeroed share of `width` entries plus the checksum entry."""
    return np.zeros(width + 1, dtype)


def verify_and_strip_checksum(total: FixedPointArray) -> FixedPointArray:
    """Return `total` without its checksum entry. Raise AnalysisFailedError if the masks did not cancel."""
    if total[-1] != 0:
        raise AnalysisFailedError("the sites' masks do not cancel; check that every node runs the hub's version")
    return total[:-1]


def select_mask_peers(
    local_key: SignedPublicKey, public_keys: Sequence[SignedPublicKey], colluder_count: int
) -> Sequence[SignedPublicKey]:
    """Return the peers with which `local_key` shares masks: all in a small federation, else the nearest on a ring.

    The ring stays connected after removing any `colluder_count` sites (Harary 1962), so only the sum of all remaining
    sites can be unmasked.
    """
    radius, index = max(_MIN_NEIGHBOURS, colluder_count + 2) // 2, public_keys.index(local_key)
    if 2 * radius >= len(public_keys) - 1:
        return [*public_keys[:index], *public_keys[index + 1 :]]
    return [public_keys[(index + offset) % len(public_keys)] for offset in range(-radius, radius + 1) if offset]


class Masker:
    """A site's generator of pairwise masks, using X25519, HKDF and AES-CTR."""

    def __init__(self, site: str, exchange_secret: bytes) -> None:
        self._site = site
        self._key = X25519PrivateKey.from_private_bytes(exchange_secret)
        self._shared_secrets: dict[bytes, bytes] = {}

    def apply_masks(self, share: FixedPointArray, peers: Iterable[SignedPublicKey], context: bytes) -> None:
        """Add or subtract the mask shared with each of `peers` to `share`, in place.

        `context` must cover everything that the share depends on, so that no mask is used for two different shares.
        """
        streams = [
            (np.add if self._site < peer.site else np.subtract, self._create_keystream(peer, context)) for peer in peers
        ]
        scratch = bytearray(min(BLOCK_SIZE, len(share)) * share.itemsize + 16)
        for start in range(0, len(share), BLOCK_SIZE):
            block = share[start : start + BLOCK_SIZE]
            mask = np.frombuffer(scratch, share.dtype, len(block))
            for combine, stream in streams:
                stream.update_into(_ZEROS[: block.nbytes], scratch)
                combine(block, mask, out=block)

    def _create_keystream(self, peer: SignedPublicKey, context: bytes) -> Any:
        if peer.exchange not in self._shared_secrets:
            try:
                peer_key = X25519PublicKey.from_public_bytes(peer.exchange)
                self._shared_secrets[peer.exchange] = self._key.exchange(peer_key)
            except ValueError:
                raise SiteRefusedError(RefusalCode.UNTRUSTED_KEY, f"{peer.site}'s exchange key is unusable") from None
        pair = "\0".join(sorted((self._site, peer.site))).encode()
        shared_secret = self._shared_secrets[peer.exchange]
        key = HKDF(SHA256(), 32, salt=context, info=b"wardstar mask " + pair).derive(shared_secret)
        return Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()
