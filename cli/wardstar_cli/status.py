"""The `wardstar status` command."""

from typing import Annotated

from typer import Argument

from wardstar.client.hub_client import Client
from wardstar_cli.display import print_json, print_stdout, print_table
from wardstar_cli.options import JsonOption


def command(
    id: Annotated[str | None, Argument(help="Left out, the latest fifty are listed.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Show the status of an analysis, and which sites it waits for."""
    with Client() as client:
        response = client.status(id) if id else client.analyses()
    if as_json:
        print_json(response)
    elif isinstance(response, list):
        rows = (
            (
                analysis.id,
                f"{analysis.created:%Y-%m-%d %H:%M}",
                analysis.requester,
                analysis.method,
                analysis.dataset,
                analysis.status,
            )
            for analysis in response
        )
        print_table(("ID", "CREATED (UTC)", "BY", "METHOD", "DATASET", "STATUS"), rows, "No analysis yet.")
    else:
        print_stdout(
            f"{response.id}: {response.method} on {response.dataset}, {response.status}, "
            f"{response.rounds} round(s) released"
        )
        print_table(("SITE", "STATE"), ((site.name, site.detail) for site in response.sites))
        if response.error:
            print_stdout(f"Error: {response.error}")
