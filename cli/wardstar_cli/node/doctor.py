"""The `wardstar node doctor` command."""

from typer import Exit

from wardstar_cli.display import print_stdout
from wardstar_cli.options import DEFAULT_NODE_DIR, NodeDirOption
from wardstar_node.node import Node
lazy from wardstar_node.admin.doctor import run_checks


def command(node_directory: NodeDirOption = DEFAULT_NODE_DIR) -> None:
    """Check the connection to the hub, the clock, the sources and the sandbox, and explain how to fix each failure."""
    is_healthy = True
    for result in run_checks(Node(node_directory)):
        print_stdout(f"{'ok  ' if result.passed else 'FAIL'}  {result.subject}: {result.text}")
        is_healthy &= result.passed
    raise Exit(0 if is_healthy else 1)
