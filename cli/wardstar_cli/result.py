"""The `wardstar result` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from wardstar.client.hub_client import Client
from wardstar.client.progress import follow_analysis
from wardstar.outcome import Outcome
from wardstar_cli.display import print_stderr, report_outcome
from wardstar_cli.options import AnalysisIdArgument, JsonOption, OutOption


def command(
    id: AnalysisIdArgument,
    as_json: JsonOption = False,
    out: OutOption = None,
    wait: Annotated[bool, Option("--wait", help="Follow it until it ends.")] = False,
) -> None:
    """Print an analysis's result. Fetching it again costs nothing."""
    with Client() as client:
        output_result(client, follow_analysis(client, id) if wait else client.result(id), as_json, out)


def output_result(client: Client, outcome: Outcome, as_json: bool, output_directory: Path | None) -> None:
    """Print `outcome`, and save it and its files to `output_directory` if given. Exit with 1 unless it completed."""
    report_outcome(outcome, as_json)
    if output_directory:
        client.save(outcome, output_directory)
    elif outcome.files not in ([], ["result.txt"]):
        print_stderr(f"Save {', '.join(outcome.files)} with `wardstar result {outcome.id} --out DIR`.")
