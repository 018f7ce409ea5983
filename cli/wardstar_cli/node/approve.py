"""The `wardstar node approve` command."""

import sys
from typing import Annotated

import typer
from typer import Option

from wardstar.errors import WardstarError
from wardstar_cli.display import print_stdout
from wardstar_cli.node.show import print_review
from wardstar_cli.options import DEFAULT_NODE_DIR, NodeDirOption, RequestIdArgument, get_local_user
from wardstar_node.config.node_config import parse_percent
from wardstar_node.node import Node
lazy from wardstar_node.governance import policy
lazy from wardstar_node.governance.review import build_review


def command(
    id: RequestIdArgument,
    up_to: Annotated[
        str | None, Option(metavar="PERCENT", help="The most of the budget that it may use, such as 30%.")
    ] = None,
    allow_overlap: Annotated[bool, Option("--allow-overlap", help="Accept the disclosure risks shown.")] = False,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask for confirmation.")] = False,
    node_directory: NodeDirOption = DEFAULT_NODE_DIR,
) -> None:
    """Show a study or analysis, and let it run."""
    max_share = None if up_to is None else parse_percent(up_to)
    node = Node(node_directory)
    request = node.request_repository.find(id)
    policy.check_undecided(request)
    print_review(request_review := build_review(node, request, max_share))
    if request_review.overlaps and not allow_overlap:
        raise WardstarError("it is held back; reject it, or approve it with --allow-overlap")
    if sys.stdin.isatty() and not yes:
        typer.confirm("\nApprove?", abort=True)
    accepted_overlaps = [overlap.earlier_analysis_id for overlap in request_review.overlaps]
    policy.approve_request(node, request.id, get_local_user(), max_share, accepted_overlaps)
    print_stdout(f"\nApproved {request.id}.")
