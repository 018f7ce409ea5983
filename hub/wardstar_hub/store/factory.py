"""Opening of the configured stores, with a check that all replicas use the same ones."""

import json
import secrets
from contextlib import suppress
from dataclasses import asdict

from sqlalchemy import Connection, select

from wardstar.errors import WardstarError
from wardstar.filesystem import write_atomically
from wardstar_hub.address import Address
from wardstar_hub.settings import StoreSettings, get_variable_name
from wardstar_hub.store.database import SQLITE_FILE, Database, SqliteDatabase
from wardstar_hub.store.objects import DirectoryObjectStore, ObjectStore
from wardstar_hub.store.postgres import PostgresDatabase
from wardstar_hub.store.schema import facts
from wardstar_hub.tls import CA_KEY_FILE, CertificateAuthority
lazy from wardstar_hub.store.s3 import S3ObjectStore

_HUB_ID_KEY = "hub-id"


def open_database(settings: StoreSettings) -> Database:
    """Open and migrate PostgreSQL if `settings.database_url` is set, or else SQLite in `settings.dir`.

    Raise WardstarError if PostgreSQL is configured for a directory that holds an SQLite hub.
    """
    if not settings.database_url:
        return SqliteDatabase(settings.dir)
    if (settings.dir / SQLITE_FILE).exists():
        raise WardstarError(
            f"{settings.dir} holds a hub on SQLite; unset {get_variable_name('database_url')}, or change --dir"
        )
    password = settings.database_password.get_secret_value() if settings.database_password else None
    return PostgresDatabase(settings.database_url.get_secret_value(), password)


def open_object_store(settings: StoreSettings, database: Database) -> ObjectStore:
    """Return the S3 or directory object store. Raise WardstarError if it does not belong to a shared `database`."""
    objects: ObjectStore = DirectoryObjectStore(settings.dir)
    if settings.s3_bucket:
        objects = S3ObjectStore(settings)
    if database.is_shared:
        try:
            _verify_store_pairing(database, objects)
        except OSError as error:
            raise WardstarError(
                f"{error}; check the {get_variable_name('s3')}_* settings, or the hub's directory"
            ) from None
    return objects


def load_shared_ca(settings: StoreSettings, database: Database, objects: ObjectStore) -> CertificateAuthority:
    """Return the CA that all replicas use. The first replica uploads its own, and the others download it."""
    # Hold the write lock, so that only one replica uploads its CA.
    with database.write():
        if shared_key := _get_optional_object(objects, CA_KEY_FILE):
            write_atomically(settings.dir / CA_KEY_FILE, [shared_key])
        certificate_authority = CertificateAuthority(settings.dir)
        if not shared_key:
            objects.put(CA_KEY_FILE, [(settings.dir / CA_KEY_FILE).read_bytes()])
    return certificate_authority


def publish_address(database: Database, address: Address) -> None:
    """Store the hub's `address` in the database, for commands that run outside the hub's directory."""
    with database.write() as connection:
        connection.execute(facts.delete().filter_by(name="address"))
        connection.execute(facts.insert().values(name="address", value=json.dumps(asdict(address))))


def read_published_address(database: Database) -> Address:
    """Return the address in the database. Raise WardstarError if no hub has stored one."""
    with database.read() as connection:
        if not (address := _get_fact(connection, "address")):
            raise WardstarError("no hub has served from this database yet; run `wardstar hub serve` first")
    return Address(**json.loads(address))


def _verify_store_pairing(database: Database, objects: ObjectStore) -> None:
    """Raise WardstarError unless both stores hold the same hub id, which is created on first use.

    A replica with a separate object store would miss the others' releases, and one with another hub's would delete
    them.
    """
    with database.write() as connection:
        database_hub_id = _get_fact(connection, _HUB_ID_KEY)
        object_store_hub_id = _get_optional_object(objects, _HUB_ID_KEY)
        if database_hub_id is None and object_store_hub_id is None:
            database_hub_id = secrets.token_hex(16)
            connection.execute(facts.insert().values(name=_HUB_ID_KEY, value=database_hub_id))
            objects.put(_HUB_ID_KEY, [object_store_hub_id := database_hub_id.encode()])
    if database_hub_id is None:
        raise WardstarError(
            "this bucket or directory belongs to another database; "
            f"give a new one, or empty it, `{_HUB_ID_KEY}` included"
        )
    if object_store_hub_id != database_hub_id.encode():
        raise WardstarError(
            "this database's files are in another bucket or directory; give every replica the same "
            f"{get_variable_name('s3_bucket')} and {get_variable_name('s3_prefix')}, or one shared --dir"
        )


def _get_optional_object(objects: ObjectStore, key: str) -> bytes | None:
    with suppress(FileNotFoundError):
        return objects.get(key)
    return None


def _get_fact(connection: Connection, name: str) -> str | None:
    value: str | None = connection.scalar(select(facts.c.value).filter_by(name=name))
    return value
