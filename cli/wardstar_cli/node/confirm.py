"""The `wardstar node confirm` command."""

from typing import Annotated

from typer import Argument, Option

from wardstar_cli.display import print_stdout
from wardstar_cli.options import DEFAULT_NODE_DIR, NodeDirOption, get_local_user
from wardstar_node.node import Node


def command(
    site: Annotated[str, Argument(help="As `wardstar node peers` lists it.")],
    fingerprint: Annotated[str, Argument(help="As its steward told it to you, not through the hub.")],
    replace: Annotated[bool, Option("--replace", help="Even if the node knows the site by another key.")] = False,
    node_directory: NodeDirOption = DEFAULT_NODE_DIR,
) -> None:
    """Confirm another site's key. Under `noise_by: sites`, this node then relies on that site's noise."""
    was_known = Node(node_directory).peers.confirm_key(get_local_user(), site, fingerprint, replace)
    print_stdout(f"Confirmed {site}'s key.")
    if not was_known:
        print_stdout(f"This node has not worked with a site called {site} yet, so check the spelling of the name.")
