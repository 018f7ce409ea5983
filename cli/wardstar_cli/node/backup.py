"""The `wardstar node backup` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from wardstar_cli.archive import create_backup
from wardstar_cli.display import print_stdout
from wardstar_cli.options import DEFAULT_NODE_DIR, NodeDirOption
from wardstar_node.config import credentials
from wardstar_node.datasets import dictionaries, script_storage
from wardstar_node.node import CONFIG_FILE, Node
from wardstar_node.store import database


def command(
    file: Annotated[Path, Argument(help="The archive to write.")], node_directory: NodeDirOption = DEFAULT_NODE_DIR
) -> None:
    """Save the ledger, the audit log, the keys and the configuration, also while the node is serving."""
    extra_paths = [
        credentials.CREDENTIALS_FILE,
        CONFIG_FILE,
        dictionaries.DICTIONARY_DIRECTORY,
        *script_storage.list_backup_paths(Node(node_directory)),
    ]
    create_backup(node_directory, database.DATABASE_FILE, extra_paths, file)
    print_stdout(f"Wrote {file}. It holds the node's keys and may hold patient data, so keep it secret.")
