"""The `wardstar node reject` command."""

from wardstar_cli.display import print_stdout
from wardstar_cli.options import DEFAULT_NODE_DIR, NodeDirOption, RequestIdArgument, get_local_user
from wardstar_node.node import Node
lazy from wardstar_node.governance import policy


def command(id: RequestIdArgument, node_directory: NodeDirOption = DEFAULT_NODE_DIR) -> None:
    """Refuse a study or analysis, or revoke one that is approved or running."""
    node = Node(node_directory)
    request = node.request_repository.find(id)
    policy.reject_request(node, request.id, get_local_user())
    print_stdout(f"{'Revoked' if request.approver else 'Rejected'} {request.id}. Nothing more leaves for it.")
