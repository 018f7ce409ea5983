"""The `wardstar hub restore` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from wardstar.errors import WardstarError
from wardstar_cli.archive import restore_backup
from wardstar_cli.display import print_stdout
from wardstar_cli.hub.local import open_database, uses_postgres
from wardstar_cli.options import DEFAULT_HUB_DIR, HubDirOption, get_local_user
lazy from wardstar_hub.store.analyses import fail_open_analyses
lazy from wardstar_hub.store.database import SQLITE_FILE
lazy from wardstar_hub.store.leases import LeaseRepository


def command(
    file: Annotated[Path | None, Argument(help="From `wardstar hub backup`. None after `pg_restore`.")] = None,
    hub_directory: HubDirOption = DEFAULT_HUB_DIR,
) -> None:
    """Restore a hub from a backup. Analyses that were open in it fail, so that no noise is drawn twice."""
    if uses_postgres(hub_directory):
        if file:
            raise WardstarError("this hub is on PostgreSQL; run `pg_restore`, and then this command without a file")
        if LeaseRepository(database := open_database(hub_directory)).list_live_replicas():
            raise WardstarError("a replica still holds its lease; stop them all, and wait for it to expire")
        fail_open_analyses(database, get_local_user())
    elif file:
        with restore_backup(file, hub_directory, SQLITE_FILE) as staging_directory:
            fail_open_analyses(open_database(staging_directory), get_local_user())
    else:
        raise WardstarError("name the archive that `wardstar hub backup` wrote")
    print_stdout("Restored the hub. Revoke again every token that you revoked after the backup.")
