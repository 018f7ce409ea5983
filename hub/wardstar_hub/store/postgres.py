"""PostgreSQL as the hub's database: secure connections, and its differences from SQLite."""

import logging
import socket
import ssl
from importlib.util import find_spec
from typing import Any

from sqlalchemy import URL, Double, create_engine, event, exc, literal_column, make_url, text
from sqlalchemy.engine import Dialect, ExceptionContext

from wardstar.errors import InvalidInputError, WardstarError
from wardstar.tls import create_client_context
from wardstar.web.loopback import LOOPBACK_HOSTS
from wardstar_hub.settings import get_variable_name
from wardstar_hub.store.database import Database

POOL_SIZE = 16

_WRITE_LOCK_ID = 0x57415244
_TIMEOUT_SECONDS = 30
_TRANSIENT_SQLSTATES = ("08", "25006", "25P03", "40", "53", "55", "57", "58")
"""SQLSTATE prefixes for a lost connection, a standby, a rollback, exhausted resources, and a server that is starting or
stopping.
"""

_TERMINATE_STALLED_WRITER = text(f"""
    SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE locktype = 'advisory' AND objid = {_WRITE_LOCK_ID} AND granted AND datname = current_database()
    AND wait_event_type = 'Client' AND state_change < clock_timestamp() - make_interval(secs => :seconds)
""")
_SELECT_IS_DURABLE = text("SELECT current_setting('synchronous_commit') <> 'off'")

# The pool would log a traceback for each lost connection that it cannot close cleanly.
logging.getLogger("sqlalchemy.pool").setLevel(logging.CRITICAL)


class PostgresDatabase(Database):
    """A PostgreSQL database that replicas share. An advisory lock serialises its writers."""

    is_shared = True
    now = literal_column("CAST(extract(epoch FROM clock_timestamp()) AS double precision)", Double[float]())
    # Only this isolation level lets a writer see what was committed while it waited for the lock.
    _BEGIN_STATEMENT = f"BEGIN ISOLATION LEVEL READ COMMITTED; SELECT pg_advisory_xact_lock({_WRITE_LOCK_ID})"

    def __init__(self, address: str, password: str | None = None) -> None:
        if not find_spec("pg8000"):
            raise WardstarError("PostgreSQL needs a driver; run `pip install 'wardstar[postgres]'`")
        url = _parse_database_url(address)
        engine = create_engine(
            url.set(drivername="postgresql+pg8000", password=password or url.password, query={}),
            isolation_level="AUTOCOMMIT",
            pool_size=POOL_SIZE,
            max_overflow=0,
            pool_use_lifo=True,
            hide_parameters=True,
            connect_args={"ssl_context": _create_tls_context(url), "application_name": "wardstar hub"},
        )
        event.listen(engine, "do_connect", _open_connection)
        event.listen(engine, "handle_error", _translate_driver_error)
        try:
            super().__init__(engine)
        except (exc.DBAPIError, OSError) as error:
            cause = _get_error_message(getattr(error, "orig", error))
            hint = f"check {get_variable_name('database_url')}, and that its user may create tables"
            raise WardstarError(f"cannot use PostgreSQL at {url.host}:{url.port or 5432} ({cause}); {hint}") from None
        with self.read() as connection:
            if not connection.scalar(_SELECT_IS_DURABLE):
                raise WardstarError("PostgreSQL could lose a committed release; turn `synchronous_commit` on")

    def evict_stalled_writer(self, idle_seconds: float) -> bool:
        """Terminate the backend that holds the advisory lock if it has awaited its client for `idle_seconds`."""
        # The server's timeouts miss a client that stalls between two protocol messages of one statement.
        with self.read() as connection:
            return bool(connection.scalar(_TERMINATE_STALLED_WRITER, {"seconds": idle_seconds}))

    def _run_migrations(self) -> None:
        # There may be no live replica to evict a stalled writer, which would block the migration.
        self.evict_stalled_writer(_TIMEOUT_SECONDS)
        super()._run_migrations()


def _parse_database_url(address: str) -> URL:
    """Parse and validate `address`. No error message quotes it, since it may contain a password."""
    expected_format = "postgresql://USER:PASSWORD@HOST:PORT/NAME, with any @ : / ? in the password percent-encoded"
    format_error = InvalidInputError(f"{get_variable_name('database_url')}: write {expected_format}")
    try:
        url = make_url(address)
    except exc.ArgumentError, ValueError:
        raise format_error from None
    is_complete = url.username and url.host and url.database and "@" not in url.host + url.database
    if url.drivername not in ("postgres", "postgresql", "postgresql+pg8000") or not is_complete:
        raise format_error
    has_valid_sslmode = url.query.get("sslmode") in (None, "verify-full", "disable")
    if url.query.keys() - {"sslmode", "sslrootcert"} or not has_valid_sslmode:
        options = "`sslrootcert=FILE`, `sslmode=verify-full` and `sslmode=disable`"
        raise InvalidInputError(
            f"{get_variable_name('database_url')}: TLS is verified or off; the only options are {options}"
        )
    return url


def _create_tls_context(url: URL) -> ssl.SSLContext | bool:
    if url.query.get("sslmode") == "disable" or (url.host in LOOPBACK_HOSTS and not url.query):
        return False
    try:
        return create_client_context(url.normalized_query.get("sslrootcert", [None])[0])
    except OSError as error:
        raise InvalidInputError(f"cannot use `sslrootcert` ({error}); give a CA certificate as PEM") from None


def _open_connection(dialect: Dialect, record: object, arguments: object, options: dict[str, Any]) -> Any:
    """Connect with TCP_NODELAY, since the driver sends a long statement in two writes."""
    tcp_socket = socket.create_connection((options["host"], options.get("port", 5432)), _TIMEOUT_SECONDS)
    tcp_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return dialect.loaded_dbapi.Connection(sock=tcp_socket, **options)


def _translate_driver_error(context: ExceptionContext) -> exc.OperationalError | None:
    """Convert a transient error to OperationalError, which the hub retries and pg8000 never raises itself."""
    error = context.original_exception
    sqlstate = _get_error_fields(error).get("C", "")
    is_disconnected = isinstance(context.sqlalchemy_exception, exc.InterfaceError) or isinstance(error, OSError)
    if not (is_disconnected or sqlstate.startswith(_TRANSIENT_SQLSTATES)):
        return None
    # Invalidate the pool, so that new connections reach the new primary after a failover.
    context.is_disconnect = True
    return exc.OperationalError(None, None, ConnectionError(_get_error_message(error)), connection_invalidated=True)


def _get_error_fields(error: BaseException) -> dict[str, str]:
    return error.args[0] if error.args and isinstance(error.args[0], dict) else {}


def _get_error_message(error: BaseException) -> str:
    return _get_error_fields(error).get("M") or str(error)
