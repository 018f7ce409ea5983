"""The `wardstar` entry point. Each subcommand is a module with a `command` function, imported on first use."""

import sys
from importlib import import_module
from typing import Any
lazy from importlib.metadata import version

import typer
from typer.core import TyperGroup

from wardstar.errors import WardstarError
from wardstar_cli.startup import configure_startup
lazy from wardstar.terminal import escape_unprintable


class _LazyCommandGroup(TyperGroup):
    """A command group that lazily imports the subcommands listed in a package's `VERBS`."""

    def __init__(self, package: str, name: str) -> None:
        self._package = import_module(package)
        super().__init__(name=name, help=self._package.__doc__, no_args_is_help=True, rich_markup_mode="markdown")

    def list_commands(self, ctx: Any) -> list[str]:
        return list(self._package.VERBS)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name not in self._package.VERBS:
            return None
        module = import_module(f"{self._package.__name__}.{cmd_name}")
        if hasattr(module, "VERBS"):
            return _LazyCommandGroup(module.__name__, cmd_name)
        app = typer.Typer(add_completion=False, rich_markup_mode="markdown")
        app.command(cmd_name)(module.command)
        return typer.main.get_command(app)


def main() -> None:
    """Run the command line. A WardstarError or OSError exits with a message and no traceback."""
    if sys.argv[1:] == ["--version"]:
        print(version("wardstar"))
        return
    configure_startup()
    try:
        _LazyCommandGroup("wardstar_cli", "wardstar").main(prog_name="wardstar")
    except (WardstarError, OSError) as error:
        sys.exit(f"Error: {escape_unprintable(error)}")
