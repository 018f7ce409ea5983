"""The `wardstar study close` command."""

from typing import Annotated

from typer import Argument

from wardstar.client.hub_client import Client
from wardstar_cli.display import print_stdout


def command(id: Annotated[str, Argument(help="As `wardstar study list` prints it.")]) -> None:
    """End a study. Sites delete its snapshot and get back the rest of its budget."""
    with Client() as client:
        print_stdout(f"{client.close_study(id).id} is closed.")
