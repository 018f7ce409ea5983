"""The `wardstar node health` command."""

from typing import Annotated

from typer import Option

from wardstar_cli.options import DEFAULT_NODE_DIR, NodeDirOption
from wardstar_node.runtime.health import check_alive, check_healthy


def command(
    alive: Annotated[bool, Option("--alive", help="Fail only on errors that a restart could fix.")] = False,
    node_directory: NodeDirOption = DEFAULT_NODE_DIR,
) -> None:
    """Exit with 0 if the node is serving, connected to the hub and on its latest configuration. For health probes."""
    if alive:
        check_alive(node_directory)
    else:
        check_healthy(node_directory)
    print("The node is alive." if alive else "The node is serving, and connected to the hub.")
