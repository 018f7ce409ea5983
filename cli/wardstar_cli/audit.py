"""The `wardstar audit` command."""

from wardstar.client.hub_client import Client
from wardstar_cli.audit_view import show_audit_log
from wardstar_cli.options import ExportOption, JsonOption, VerifyOption


def command(verify: VerifyOption = False, export: ExportOption = None, as_json: JsonOption = False) -> None:
    """Read the hub's audit log, as its operator or an auditor."""
    with Client() as client:
        show_audit_log(client.audit, verify, export, as_json)
