"""Arguments and options that several commands share."""

import getpass
import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from wardstar.paths import get_home_directory

JsonOption = Annotated[bool, Option("--json", help="Print JSON.")]
OutOption = Annotated[Path | None, Option(metavar="DIR", help="Save the outcome and its files here.")]
AnalysisFileArgument = Annotated[Path, Argument(help="An analysis (.yaml) or a Star script (.py).", show_default=False)]
AnalysisIdArgument = Annotated[str, Argument(metavar="ID", help="As `wardstar run` and `wardstar status` print it.")]
RequestIdArgument = Annotated[
    str, Argument(metavar="ID", help="As `wardstar node pending` lists it, or an error's reference.")
]
VerifyOption = Annotated[bool, Option("--verify", help="Check the whole chain, and print its last hash.")]
ExportOption = Annotated[Path | None, Option(metavar="FILE", help="Verify the log, and write it as JSON lines.")]

HubDirOption = Annotated[
    Path, Option("--dir", envvar="WARDSTAR_HUB_DIR", help="The hub's directory.", show_default="~/.wardstar/hub")
]
NodeDirOption = Annotated[
    Path,
    Option("--dir", envvar="WARDSTAR_NODE_DIR", help="The node's directory.", show_default="~/.wardstar/node"),
]
KeyUrlOption = Annotated[str | None, Option(help="Where its holder reaches the hub, if not at the hub's own --url.")]
DEFAULT_HUB_DIR, DEFAULT_NODE_DIR = get_home_directory() / "hub", get_home_directory() / "node"


def get_local_user() -> str:
    """Return the name of the operating system user for the audit log, preferring the user who invoked sudo."""
    try:
        return os.environ.get("SUDO_USER") or getpass.getuser()
    except KeyError, OSError:
        return f"uid {os.getuid()}"
