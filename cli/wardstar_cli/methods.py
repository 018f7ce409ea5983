"""The `wardstar methods` command."""

from wardstar.client.hub_client import Client, is_logged_in
from wardstar_cli.display import print_json, print_table
from wardstar_cli.options import JsonOption
lazy from wardstar.api.schemas import describe_installed_methods


def command(as_json: JsonOption = False) -> None:
    """List the hub's methods or, if you are not logged in, those installed here."""
    if is_logged_in():
        with Client() as client:
            methods = client.methods()
    else:
        methods = describe_installed_methods()
    if as_json:
        print_json(methods)
    else:
        rows = ((method.name, ", ".join(method.params.get("required", ())), method.summary) for method in methods)
        print_table(("METHOD", "PARAMS", "RESULT"), rows)
