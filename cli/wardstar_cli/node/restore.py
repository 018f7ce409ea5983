"""The `wardstar node restore` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from wardstar_cli.archive import restore_backup
from wardstar_cli.display import print_stdout
from wardstar_cli.options import DEFAULT_NODE_DIR, NodeDirOption, get_local_user
from wardstar_node.governance import rollback_detection
from wardstar_node.node import Node
from wardstar_node.store import database


def command(
    file: Annotated[Path, Argument(help="From `wardstar node backup`.")],
    node_directory: NodeDirOption = DEFAULT_NODE_DIR,
) -> None:
    """Restore a node from a backup. Nothing runs until you have settled its ledger."""
    with restore_backup(file, node_directory, database.DATABASE_FILE) as staging_directory:
        rollback_detection.require_settlement(Node(staging_directory), get_local_user())
    print_stdout(
        f"Restored {node_directory}. A backup holds no dataset, opt-out list, source's password or steward's login."
    )
    print_stdout("Put those back, run `wardstar node doctor`, start the node, and then see `wardstar node budget`.")
