"""The `wardstar hub token` command."""

from typing import Annotated

from typer import Argument, Option

from wardstar.api.schemas import Role, TokenRequest
from wardstar.document import validate_document
from wardstar_cli.display import print_json, print_stderr, print_stdout
from wardstar_cli.hub.local import open_accounts
from wardstar_cli.options import DEFAULT_HUB_DIR, HubDirOption, JsonOption, KeyUrlOption, get_local_user


def command(
    name: Annotated[str, Argument(help="The name by which stewards will know the person.")],
    role: Annotated[Role, Option(help="What the person may do.")] = "researcher",
    days: Annotated[float, Option(help="How long it is valid.")] = 90,
    url: KeyUrlOption = None,
    hub_directory: HubDirOption = DEFAULT_HUB_DIR,
    as_json: JsonOption = False,
) -> None:
    """Print a person's key for `wardstar login`. With --json, also its bearer token for the REST API."""
    request = validate_document(TokenRequest, {"name": name, "role": role, "days": days})
    grant = open_accounts(hub_directory, url).issue_token(get_local_user(), request.name, request.role, request.days)
    print_json(grant) if as_json else print_stdout(grant.key)
    print_stderr(
        f"Send this to {request.name} in confidence, for `wardstar login`. It expires on {grant.expires:%Y-%m-%d}."
    )
