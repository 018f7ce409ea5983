"""Default locations of Wardstar's files."""

import hashlib
import os
from pathlib import Path


def get_home_directory() -> Path:
    """Return WARDSTAR_HOME if it is set, else `~/.wardstar`."""
    return Path(os.environ.get("WARDSTAR_HOME") or Path.home() / ".wardstar")


def get_simulation_storage_directory() -> Path:
    """Return the directory in which simulated scripts save data. Each working directory has a separate one."""
    return get_home_directory() / "rehearsals" / hashlib.sha256(os.fsencode(Path.cwd())).hexdigest()[:12]
