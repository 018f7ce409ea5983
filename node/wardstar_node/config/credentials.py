"""The node's secrets, stored in one file that only its owner can read."""

from pathlib import Path
from typing import Self

import msgspec

from wardstar.api.connection import HubCredentials
from wardstar.errors import WardstarError
from wardstar.filesystem import write_atomically
from wardstar.privacy.keys import Identity

CREDENTIALS_FILE = "credentials.json"


class NodeCredentials(msgspec.Struct, frozen=True):
    """The node's site name, hub credentials, identity key and HMAC key."""

    site: str
    """The site's name. It is empty until the hub has accepted the invitation."""
    access: HubCredentials
    identity: Identity
    hmac_key: bytes = msgspec.field(name="seal")
    """The key that authenticates ledger checkpoints and the answer digests in the audit log."""

    @classmethod
    def read(cls, directory: Path) -> Self | None:
        """Load the credentials from `directory`, or return None if the file does not exist.

        Raise WardstarError if the file cannot be decoded.
        """
        try:
            return msgspec.json.decode((directory / CREDENTIALS_FILE).read_bytes(), type=cls)
        except FileNotFoundError:
            return None
        except msgspec.DecodeError:
            hint = f"take it from the latest backup: `tar -xzf BACKUP -C {directory} {CREDENTIALS_FILE}`"
            raise WardstarError(f"{directory / CREDENTIALS_FILE} is damaged; {hint}") from None

    def write(self, directory: Path) -> None:
        """Write the credentials atomically to `directory`."""
        write_atomically(directory / CREDENTIALS_FILE, [msgspec.json.encode(self)])

    def __repr__(self) -> str:
        return f"Credentials({self.site})"
