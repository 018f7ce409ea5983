"""The `wardstar node renew` command."""

from wardstar.privacy.keys import compute_fingerprint
from wardstar_cli.display import print_stdout
from wardstar_cli.options import DEFAULT_NODE_DIR, NodeDirOption, get_local_user
from wardstar_node.admin.enrolment import renew_credentials
from wardstar_node.node import Node


def command(node_directory: NodeDirOption = DEFAULT_NODE_DIR) -> None:
    """Replace the node's token and identity key. Stop the node first."""
    renew_credentials(node := Node(node_directory), get_local_user())
    print_stdout(
        f"The new fingerprint is {compute_fingerprint(node.credentials.identity.public_key)}. "
        "The old key vouches for it."
    )
    print_stdout("Make a new backup: older ones hold the old token.")
