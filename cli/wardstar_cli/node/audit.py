"""The `wardstar node audit` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from wardstar_cli.audit_view import show_audit_log, verify_log_contains_export
from wardstar_cli.display import print_stdout
from wardstar_cli.options import DEFAULT_NODE_DIR, ExportOption, JsonOption, NodeDirOption, VerifyOption
from wardstar_node.node import Node


def command(
    verify: VerifyOption = False,
    export: ExportOption = None,
    compare: Annotated[
        Path | None, Option(metavar="FILE", help="Verify an earlier export, and that the log still holds all of it.")
    ] = None,
    as_json: JsonOption = False,
    node_directory: NodeDirOption = DEFAULT_NODE_DIR,
) -> None:
    """List, verify or export the audit log of requests, approvals and releases."""
    node = Node(node_directory)
    if compare:
        entry_count = verify_log_contains_export(node.audit.iter_entries, compare)
        print_stdout(f"The log holds all {entry_count} entries of {compare}.")
    show_audit_log(node.audit.iter_entries, verify or bool(compare), export, as_json)
