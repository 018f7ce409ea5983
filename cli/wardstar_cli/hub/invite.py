"""The `wardstar hub invite` command."""

from typing import Annotated

from typer import Argument, Option

from wardstar.api.schemas import InvitationRequest
from wardstar.document import validate_document
from wardstar_cli.display import print_json, print_stderr, print_stdout
from wardstar_cli.hub.local import open_accounts
from wardstar_cli.options import DEFAULT_HUB_DIR, HubDirOption, JsonOption, KeyUrlOption, get_local_user


def command(
    site: Annotated[str, Argument(help="The name by which researchers will know the hospital.")],
    days: Annotated[float, Option(help="How long it may be used.")] = 7,
    url: KeyUrlOption = None,
    hub_directory: HubDirOption = DEFAULT_HUB_DIR,
    as_json: JsonOption = False,
) -> None:
    """Print a single-use invitation for a hospital's node."""
    request = validate_document(InvitationRequest, {"site": site, "days": days})
    grant = open_accounts(hub_directory, url).issue_token(get_local_user(), request.site, "invitation", request.days)
    print_json(grant) if as_json else print_stdout(grant.key)
    print_stderr(f"Send this to {request.site} in confidence, for `wardstar node join` by {grant.expires:%Y-%m-%d}.")
