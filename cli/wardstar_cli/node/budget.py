"""The `wardstar node budget` command."""

from dataclasses import asdict
from typing import Annotated

from typer import Option

from wardstar_cli.display import print_json, print_stdout, print_table
from wardstar_cli.options import DEFAULT_NODE_DIR, JsonOption, NodeDirOption, get_local_user
from wardstar_node.config.node_config import parse_percent
from wardstar_node.governance import rollback_detection
from wardstar_node.node import Node

_UNSETTLED_MESSAGE = """
This ledger comes from a backup or replaces a lost one, so more may have been spent. Nothing runs
until you state how much: `wardstar node budget --settle PERCENT`. `wardstar node audit --compare FILE`
says whether your latest audit export knows of more, and how much."""


def command(
    settle: Annotated[
        str | None, Option(metavar="PERCENT", help="After a restore: at least this much has been spent.")
    ] = None,
    as_json: JsonOption = False,
    node_directory: NodeDirOption = DEFAULT_NODE_DIR,
) -> None:
    """Show how much of the lifetime budget is spent, and on what."""
    node = Node(node_directory)
    if settle is not None:
        rollback_detection.settle_ledger(node, get_local_user(), parse_percent(settle))
    ledger, budget, requests = node.ledger, node.config.budget, node.request_repository.list_using_budget()
    amounts = asdict(ledger.amounts)
    if as_json:
        shares = {name: amount / ledger.limit for name, amount in amounts.items()}
        uses = [
            {
                "id": request.id,
                "study": request.study,
                "requester": request.requester,
                "spent": request.spent / ledger.limit,
            }
            for request in requests
        ]
        print_json(budget.model_dump() | shares | {"unsettled": ledger.is_unsettled, "uses": uses})
        return
    totals = ", ".join(f"{ledger.format_percent(amount)} {name}" for name, amount in amounts.items())
    print_stdout(f"Lifetime budget ε = {budget.epsilon:g}, δ = {budget.delta:g}: {totals}.")
    rows = (
        (
            request.id,
            request.requester,
            f"in study {request.study}" if request.study else request.kind,
            request.state,
            ledger.format_percent(request.spent),
        )
        for request in requests
    )
    print_table(("ID", "FROM", "KIND", "STATE", "SPENT"), rows, "No request has been charged.")
    if ledger.unattributed:
        print_stdout(
            f"{ledger.format_percent(ledger.unattributed)} was added after a restore, "
            "for requests that this ledger lacks."
        )
    if ledger.is_unsettled:
        print_stdout(_UNSETTLED_MESSAGE)
