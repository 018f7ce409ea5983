"""A real PostgreSQL server on loopback, with password authentication and optional TLS."""

import os
import secrets
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from support import requirements
from support.network import PrivateCA
from support.servers import find_free_port

PASSWORD = "open-sesame"


class PostgresServer:
    def __init__(self, directory):
        self.directory, self.port = directory, find_free_port()
        self.ca = PrivateCA(directory / "ca")
        # PostgreSQL refuses to run as root.
        self.user = "nobody" if os.getuid() == 0 else None

    def run_program(self, program, *arguments):
        debian_paths = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{program}"))
        command = [debian_paths[-1] if debian_paths else requirements.require_program(program), *map(str, arguments)]
        connection_variables = {
            "PGHOST": "127.0.0.1",
            "PGPORT": str(self.port),
            "PGUSER": "admin",
            "PGPASSWORD": PASSWORD,
        }
        options = {"user": self.user, "cwd": self.directory, "env": os.environ | connection_variables}
        process = subprocess.run(command, capture_output=True, text=True, **options)
        assert process.returncode == 0, process.stderr
        return process.stdout

    def run_pg_ctl(self, action):
        self.run_program("pg_ctl", action, "--wait", "--mode", "immediate", "--pgdata", "data", "--log", "server.log")

    def execute_sql(self, statement, database="postgres"):
        return self.run_program("psql", "--no-psqlrc", "-At", "--dbname", database, "--command", statement).strip()

    def create_database(self):
        """Create a database and return its URL, for a user who owns it and has no other privilege."""
        self.execute_sql(f"CREATE DATABASE {(name := f'hub_{secrets.token_hex(4)}')} OWNER hub")
        return f"postgresql://hub:{PASSWORD}@127.0.0.1:{self.port}/{name}"


@contextmanager
def run_postgres(fsync=False, parent=None):
    with tempfile.TemporaryDirectory(dir=parent) as name:
        server = PostgresServer(directory := Path(name))
        (directory / "password").write_text(PASSWORD)
        certificate, key = server.ca.issue_certificate()
        for path in (directory, *directory.rglob("*")) if server.user else ():
            shutil.chown(path, server.user)
        auth_options = "--username", "admin", "--pwfile", "password", "--auth", "scram-sha-256"
        server.run_program("initdb", "data", "--no-sync", "--encoding", "UTF8", "--locale", "C", *auth_options)
        with (directory / "data/postgresql.conf").open("a") as settings:
            settings.write(
                f"listen_addresses = '127.0.0.1'\nport = {server.port}\nunix_socket_directories = ''\n"
                f"fsync = {fsync}\nssl = on\nssl_cert_file = '{certificate}'\nssl_key_file = '{key}'\n"
            )
        server.run_pg_ctl("start")
        try:
            server.execute_sql(f"CREATE ROLE hub LOGIN PASSWORD '{PASSWORD}'")
            yield server
        finally:
            server.run_pg_ctl("stop")
