"""A node's long-term identity key, and the signed exchange key with which it joins one analysis."""

import hashlib
from functools import lru_cache
from typing import Self

import msgspec
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from msgspec import Struct, msgpack


class KeyRotation(Struct, frozen=True):
    """A previous identity key, and its signature on the key that replaced it."""

    previous_key: bytes = msgspec.field(name="earlier")
    signature: bytes


class SignedPublicKey(Struct, frozen=True):
    """A site's X25519 key `exchange` for one analysis, signed by its Ed25519 key `identity`.

    `lineage` holds the rotations that led to `identity`, newest first.
    """

    site: str
    identity: bytes
    exchange: bytes
    signature: bytes
    lineage: tuple[KeyRotation, ...] = ()

    def is_signed_for(self, analysis_digest: bytes) -> bool:
        """Return whether the signature binds this site and exchange key to `analysis_digest`."""
        return verify_signature(self.identity, self.signature, "ticket", analysis_digest, self.site, self.exchange)


class Identity(Struct, frozen=True):
    """A node's Ed25519 private key, with its rotations, newest first."""

    secret: bytes
    lineage: tuple[KeyRotation, ...] = ()

    @classmethod
    def generate(cls) -> Self:
        """Return a new random identity with no rotations."""
        return cls(Ed25519PrivateKey.generate().private_bytes_raw())

    @property
    def public_key(self) -> bytes:
        """The raw Ed25519 public key."""
        return Ed25519PrivateKey.from_private_bytes(self.secret).public_key().public_bytes_raw()

    def sign_statement(self, *statement: object) -> bytes:
        """Return the signature of `statement`, encoded as MessagePack with a domain-separation prefix."""
        return Ed25519PrivateKey.from_private_bytes(self.secret).sign(_encode_statement(statement))

    def sign_exchange_key(self, site: str, analysis_digest: bytes, exchange_secret: bytes) -> SignedPublicKey:
        """Return the public key of `exchange_secret`, signed for `site` and `analysis_digest`."""
        exchange_key = X25519PrivateKey.from_private_bytes(exchange_secret).public_key().public_bytes_raw()
        return SignedPublicKey(
            site,
            self.public_key,
            exchange_key,
            self.sign_statement("ticket", analysis_digest, site, exchange_key),
            self.lineage,
        )

    def rotate_key(self) -> Identity:
        """Return a new identity whose lineage starts with this key's signature on the new one."""
        successor = Identity.generate()
        rotation = KeyRotation(self.public_key, self.sign_statement("successor", successor.public_key))
        return Identity(successor.secret, (rotation, *self.lineage))

    def __repr__(self) -> str:
        return f"Identity({compute_fingerprint(self.public_key)})"


def generate_exchange_secret() -> bytes:
    """Return a new raw X25519 private key."""
    return X25519PrivateKey.generate().private_bytes_raw()


def is_rotation_of(public_key: SignedPublicKey, pinned_fingerprint: str) -> bool:
    """Return whether the key's identity has `pinned_fingerprint`, or descends by signed rotations from one that has."""
    identity = public_key.identity
    for rotation in public_key.lineage:
        if compute_fingerprint(identity) == pinned_fingerprint:
            break
        if not verify_signature(rotation.previous_key, rotation.signature, "successor", identity):
            return False
        identity = rotation.previous_key
    return compute_fingerprint(identity) == pinned_fingerprint


@lru_cache(maxsize=4096)  # Cached, because in a large simulation every site verifies the same keys.
def verify_signature(identity: bytes, signature: bytes, *statement: object) -> bool:
    """Return whether `signature` is a valid signature of `statement` by the Ed25519 public key `identity`."""
    try:
        Ed25519PublicKey.from_public_bytes(identity).verify(signature, _encode_statement(statement))
    except InvalidSignature, ValueError:
        return False
    return True


def compute_fingerprint(identity: bytes) -> str:
    """Return 128 bits of the key's SHA-256 in hexadecimal groups, short enough to compare by telephone."""
    return hashlib.sha256(identity).digest()[:16].hex("-", 2)


def _encode_statement(statement: tuple[object, ...]) -> bytes:
    return msgpack.encode(("wardstar", *statement))
