"""The `wardstar cancel` command."""

from wardstar.client.hub_client import Client
from wardstar_cli.display import print_stdout
from wardstar_cli.options import AnalysisIdArgument


def command(id: AnalysisIdArgument) -> None:
    """Cancel an analysis. Sites get back the budget that they have not charged yet."""
    with Client() as client:
        print_stdout(f"{client.cancel(id).id} is cancelled.")
