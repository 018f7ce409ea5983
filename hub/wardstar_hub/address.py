"""The hub's public address. `serve` stores it, so that invitations and keys can include it."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from wardstar.errors import WardstarError
from wardstar.filesystem import write_atomically

ADDRESS_FILE = "address.json"


@dataclass(frozen=True)
class Address:
    """The URL at which clients reach the hub, and the CA that they must trust."""

    url: str
    authority: str | None
    """The PEM certificate of the hub's private CA, or None if it uses none."""

    @classmethod
    def read(cls, hub_directory: Path) -> Self:
        """Read the address from `hub_directory`. Raise WardstarError if no hub has served from there."""
        if not (hub_directory / ADDRESS_FILE).exists():
            raise WardstarError(
                f"there is no hub in {hub_directory}; run `wardstar hub serve` first, or give its --dir"
            )
        return cls(**json.loads((hub_directory / ADDRESS_FILE).read_bytes()))

    def write(self, hub_directory: Path) -> None:
        """Write the address to `hub_directory` atomically."""
        write_atomically(hub_directory / ADDRESS_FILE, [json.dumps(asdict(self)).encode()])
