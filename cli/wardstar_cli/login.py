"""The `wardstar login` command."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from wardstar.client.hub_client import Client
from wardstar_cli.display import print_stdout


def command(
    key: Annotated[
        str | None, Argument(help="The `wardstar://…` line from the hub's operator. Asked for if left out.")
    ] = None,
    ca_file: Annotated[Path | None, Option(help="A private CA that signed the hub's certificate.")] = None,
) -> None:
    """Check your key with its hub, and save it for later commands."""
    with Client(key or typer.prompt("Key", hide_input=True), ca_file=ca_file) as client:
        caller = client.login()
    print_stdout(f"Logged in as {caller.name} ({caller.role}) until {caller.expires:%Y-%m-%d}.")
