"""The `wardstar hub revoke` command."""

from typing import Annotated

from typer import Argument

from wardstar_cli.display import print_stdout
from wardstar_cli.hub.local import open_accounts
from wardstar_cli.options import DEFAULT_HUB_DIR, HubDirOption, get_local_user


def command(
    name: Annotated[str, Argument(help="A person or a site.")], hub_directory: HubDirOption = DEFAULT_HUB_DIR
) -> None:
    """Revoke every token and invitation under this name, at once."""
    open_accounts(hub_directory).revoke_tokens(get_local_user(), name.lower())
    print_stdout(f"{name} can no longer use the hub.")
