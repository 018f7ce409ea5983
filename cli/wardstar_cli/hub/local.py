"""Direct access to the hub's database for the operator's commands, which work whether or not the hub is serving."""

from pathlib import Path

from wardstar.errors import WardstarError
from wardstar_hub.address import Address
lazy from wardstar_hub.settings import StoreSettings
lazy from wardstar_hub.store import factory
lazy from wardstar_hub.store.accounts import AccountRepository
lazy from wardstar_hub.store.database import SQLITE_FILE, Database
lazy from wardstar_hub.store.factory import read_published_address


def uses_postgres(hub_directory: Path) -> bool:
    """Return whether the hub's settings name a PostgreSQL database."""
    return bool(StoreSettings.read(dir=hub_directory).database_url)


def require_sqlite(hub_directory: Path) -> None:
    """Raise WardstarError unless `hub_directory` holds a hub with an SQLite database.

    This stops a mistyped directory or an unset variable from creating a new hub.
    """
    Address.read(hub_directory)
    if not (hub_directory / SQLITE_FILE).exists():
        raise WardstarError(
            f"there is no {SQLITE_FILE} in {hub_directory}; for a hub on PostgreSQL, set WARDSTAR_HUB_DATABASE_URL"
        )


def open_database(hub_directory: Path) -> Database:
    """Open the hub's PostgreSQL database if one is configured, and its existing SQLite database otherwise."""
    settings = StoreSettings.read(dir=hub_directory)
    if not settings.database_url:
        require_sqlite(hub_directory)
    return factory.open_database(settings)


def open_accounts(hub_directory: Path, url: str | None = None) -> AccountRepository:
    """Open the hub's account store. The keys that it issues point to `url`, by default the hub's published address."""
    database = open_database(hub_directory)
    address = read_published_address(database) if database.is_shared else Address.read(hub_directory)
    return AccountRepository(database, Address(url or address.url, address.authority))
