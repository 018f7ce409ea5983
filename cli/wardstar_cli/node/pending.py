"""The `wardstar node pending` command."""

from typing import Annotated

from typer import Option

from wardstar_cli.display import print_json, print_stderr, print_table
from wardstar_cli.options import DEFAULT_NODE_DIR, JsonOption, NodeDirOption
from wardstar_node.node import Node
from wardstar_node.store.requests import OPEN_STATES
lazy from wardstar_node.governance.review import format_cost, format_headline


def command(
    include_active: Annotated[bool, Option("--all", help="Also list what is approved or running.")] = False,
    as_json: JsonOption = False,
    node_directory: NodeDirOption = DEFAULT_NODE_DIR,
) -> None:
    """List the studies and analyses that wait for your decision."""
    node = Node(node_directory)
    requests = (
        node.request_repository.list_in_state(*OPEN_STATES)
        if include_active
        else node.request_repository.list_awaiting_decision()
    )
    rows = [
        {
            "id": request.id,
            "from": request.requester,
            "what": format_headline(request),
            "cost": format_cost(node, request),
            "state": request.state,
        }
        for request in requests
    ]
    if as_json:
        print_json(rows)
        return
    print_table(
        ("ID", "FROM", "WHAT", "COST", "STATE"),
        (list(row.values()) for row in rows),
        "Nothing waits for you.",
    )
    for request in node.request_repository.list_in_state("approved"):
        if request.reason:
            print_stderr(f"{request.id} is approved, but cannot start: {request.detail}")
    if rows:
        print_stderr("Read one with `wardstar node show ID`; decide with `approve ID` or `reject ID`.")
