"""The `wardstar hub audit` command."""

from wardstar_cli.audit_view import show_audit_log
from wardstar_cli.hub.local import open_database
from wardstar_cli.options import DEFAULT_HUB_DIR, ExportOption, HubDirOption, JsonOption, VerifyOption
lazy from wardstar_hub.store.audit import read_entries


def command(
    verify: VerifyOption = False,
    export: ExportOption = None,
    as_json: JsonOption = False,
    hub_directory: HubDirOption = DEFAULT_HUB_DIR,
) -> None:
    """List, verify or export the hub's audit log."""
    database = open_database(hub_directory)
    show_audit_log(lambda: read_entries(database), verify, export, as_json)
