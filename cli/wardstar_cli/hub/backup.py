"""The `wardstar hub backup` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from wardstar.errors import WardstarError
from wardstar_cli.archive import create_backup
from wardstar_cli.display import print_stdout
from wardstar_cli.hub.local import require_sqlite, uses_postgres
from wardstar_cli.options import DEFAULT_HUB_DIR, HubDirOption
from wardstar_hub import address
lazy from wardstar_hub.store import database


def command(
    file: Annotated[Path, Argument(help="The archive to write.")], hub_directory: HubDirOption = DEFAULT_HUB_DIR
) -> None:
    """Save the database, the results and the CA, also while the hub is serving."""
    if uses_postgres(hub_directory):
        raise WardstarError("this hub is on PostgreSQL; use `pg_dump --format=custom`, and then copy its bucket")
    require_sqlite(hub_directory)
    create_backup(
        hub_directory, database.SQLITE_FILE, [address.ADDRESS_FILE, "ca-key.pem", "ca.pem", "results", "scripts"], file
    )
    print_stdout(f"Wrote {file}. It holds the CA's key, so keep it secret.")
