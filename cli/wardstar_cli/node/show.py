"""The `wardstar node show` command."""

from wardstar_cli.display import print_stdout, print_table
from wardstar_cli.options import DEFAULT_NODE_DIR, NodeDirOption, RequestIdArgument
from wardstar_node.node import Node
lazy from wardstar_node.governance.review import Review, build_review


def command(id: RequestIdArgument, node_directory: NodeDirOption = DEFAULT_NODE_DIR) -> None:
    """Explain a request: what would leave, who is trusted, its cost, its code, and any error."""
    node = Node(node_directory)
    request = node.request_repository.find(id)
    if request.detail:
        print_stdout(f"Reference {request.reference}: {request.detail}\n")
    if node.get_script_log_path(request).exists():
        print_stdout(f"The script's output is in {node.get_script_log_path(request)}\n")
    print_review(build_review(node, request))


def print_review(review: Review) -> None:
    """Print a request's code, facts, local data-quality counts and disclosure risks."""
    if review.code is not None:
        for line_number, line in enumerate(review.code.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
            print_stdout(f"{line_number:4} | {line}")
        print_stdout("")
    print_table(("", ""), ((name, " ".join(fact.split())) for name, fact in review.facts.items()))
    if review.quality:
        print_stdout("\nThis site's data (these counts stay here):")
        print_table(("", ""), ((f"  {name}", f"{count:,}") for name, count in review.quality.items()))
    for overlap in review.overlaps:
        print_stdout(f"\nDISCLOSURE RISK: {overlap}, so its exact result could give those patients away.")
