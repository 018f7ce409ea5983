"""The `wardstar demo` command."""

from typing import Annotated

from typer import Option

lazy from wardstar_cli.demo.scenario import run_demo


def command(
    keep: Annotated[bool, Option("--keep", help="Leave it running for you to use, until Ctrl-C.")] = False,
) -> None:
    """Start a hub and three nodes over TLS on generated patients, and run a private analysis."""
    run_demo(keep)
