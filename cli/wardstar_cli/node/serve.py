"""The `wardstar node serve` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from wardstar_cli.options import DEFAULT_NODE_DIR, NodeDirOption, get_local_user
lazy from wardstar_cli.serving import configure_service
lazy from wardstar_node.admin.enrolment import link_config, open_or_join_node
lazy from wardstar_node.console.server import serve_console
lazy from wardstar_node.runtime.agent import Agent


def command(
    invitation_file: Annotated[
        Path | None,
        Option(envvar="WARDSTAR_NODE_INVITATION_FILE", help="Join with this invitation, unless the node has joined."),
    ] = None,
    config: Annotated[
        Path | None, Option(envvar="WARDSTAR_NODE_CONFIG", help="Make node.yaml a symbolic link to this file.")
    ] = None,
    node_directory: NodeDirOption = DEFAULT_NODE_DIR,
) -> None:
    """Connect to the hub, and answer what has been approved, until stopped."""
    configure_service()
    if config:
        link_config(node_directory, config)
    Agent(open_or_join_node(node_directory, invitation_file, get_local_user())).serve(serve_console)
