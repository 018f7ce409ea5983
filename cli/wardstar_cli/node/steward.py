"""The `wardstar node steward` command."""

from typing import Annotated

from typer import Argument, Option

from wardstar.errors import InvalidInputError
from wardstar_cli.display import print_stderr, print_stdout
from wardstar_cli.options import DEFAULT_NODE_DIR, NodeDirOption, get_local_user
from wardstar_node.node import Node
lazy from wardstar_node.console import steward_accounts


def command(
    name: Annotated[str | None, Argument(help="Prints a link on which they choose a new password.")] = None,
    remove: Annotated[bool, Option("--remove", help="Take this steward's access away.")] = False,
    port: Annotated[int | None, Option(min=1, max=65535, help="Move the page to this port.")] = None,
    node_directory: NodeDirOption = DEFAULT_NODE_DIR,
) -> None:
    """Let a steward use the node's web page. Without a name, show its address and its stewards."""
    node = Node(node_directory)
    if remove and not name:
        raise InvalidInputError("name the steward to remove")
    if port:
        steward_accounts.set_console_port(node, port)
    if name and remove:
        steward_accounts.remove_steward(node, get_local_user(), name)
        print_stdout(f"Removed {name}.")
    elif name:
        print_stdout(steward_accounts.add_steward(node, get_local_user(), name))
        print_stderr(
            f"Give this link to {name} alone. "
            f"It works once, for {steward_accounts.SETUP_TOKEN_DAYS} days, while the node serves."
        )
    elif (accounts := steward_accounts.StewardAccounts.read(node)) and accounts.names:
        print_stdout(f"{accounts.url}/\nStewards: {', '.join(accounts.names)}")
    else:
        print_stdout("The page is off, as it has no steward. Add one with `wardstar node steward NAME`.")
