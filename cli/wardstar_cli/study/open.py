"""The `wardstar study open` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from wardstar.client.hub_client import Client
from wardstar_cli.display import print_json, print_stderr, print_stdout
from wardstar_cli.options import JsonOption


def command(file: Annotated[Path, Argument(help="A study (.yaml).")], as_json: JsonOption = False) -> None:
    """Offer a study to its sites' stewards, and print its id."""
    with Client() as client:
        study = client.open_study(file)
    print_json(study) if as_json else print_stdout(study.id)
    print_stderr(f"Run its analyses with `wardstar run FILE --study {study.id}`.")
