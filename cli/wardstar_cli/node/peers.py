"""The `wardstar node peers` command."""

from dataclasses import asdict

from wardstar.privacy.keys import compute_fingerprint
from wardstar_cli.display import print_json, print_stdout, print_table
from wardstar_cli.options import DEFAULT_NODE_DIR, JsonOption, NodeDirOption
from wardstar_node.node import Node


def command(as_json: JsonOption = False, node_directory: NodeDirOption = DEFAULT_NODE_DIR) -> None:
    """Show this node's key fingerprint, to tell other stewards, and the keys that it knows of theirs."""
    node = Node(node_directory)
    site, peers = node.credentials.site, node.peers.list_pins()
    local_fingerprint = compute_fingerprint(node.credentials.identity.public_key)
    if as_json:
        print_json({"site": site, "fingerprint": local_fingerprint, "peers": [asdict(peer) for peer in peers]})
        return
    print_stdout(f"This node, {site}: {local_fingerprint}\n")
    rows = ((peer.site, peer.fingerprint, "confirmed" if peer.confirmed else "as the hub showed it") for peer in peers)
    print_table(("PEER", "FINGERPRINT", "TRUST"), rows, "No peer's key is known yet.")
