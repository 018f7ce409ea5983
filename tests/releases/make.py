"""Archive the names, a hub and two nodes of the installed version: `PYTHONPATH=tests python -m releases.make`."""

import json
import sqlite3
import tarfile
import tempfile
from contextlib import closing
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from unittest import mock

from releases import release_state
from releases.names import NAMES_FILE, collect_names
from releases.release_state import ARCHIVE_FILE, EXACT_MEAN, HEADER, RECORD_FILE, SITES, SYNTHESIS, TRAINING
from support.federation import PRIVATE, ProcessFederation, build_mean_analysis
from wardstar import Client
from wardstar.api.connection import HubCredentials
from wardstar.privacy.keys import compute_fingerprint
from wardstar_cli.hub.local import open_accounts
from wardstar_hub import tls
from wardstar_hub.store import database
from wardstar_node.governance import policy

VALID_FROM, VALID_UNTIL = datetime(2020, 1, 1, tzinfo=UTC), datetime(9000, 1, 1, tzinfo=UTC)
EXCLUDED_NAMES = ("server.pem", "cache", "health")
"""These are recreated when missing, and are valid only for a limited time or on one machine."""


def create_long_lived_ca(directory):
    directory.mkdir(0o700)
    clock = mock.Mock(now=lambda zone: VALID_FROM)
    with mock.patch.multiple(tls, datetime=clock, CA_VALIDITY_DAYS=(VALID_UNTIL - VALID_FROM).days):
        tls.CertificateAuthority(directory)


def populate_federation(federation):
    """Run a study and several analyses, and return the record of the resulting state."""
    for site in SITES:
        dataset = {"files": f"../{site}.csv", "patient": "id"}
        config = {"allow_exact": True, "budget": {"epsilon": 8, "delta": 1e-6}, "datasets": {"patients": dataset}}
        federation.add_site(site, release_state.generate_rows(site), HEADER, **config)
    federation.wait_until_online()
    client, (berlin, lyon) = federation.client, map(federation.open_node, SITES)
    berlin.peers.confirm_key("steward", "lyon", compute_fingerprint(lyon.credentials.identity.public_key))

    specification = {"purpose": "Mean age", "ethics": "EXAMPLE-001", "expires": "2099-12-31"}
    specification |= {"columns": ["age"], "privacy": PRIVATE | {"epsilon": 2}}
    federation.approve_request(study := client.open_study(specification).id)
    for analysis in (build_mean_analysis(study=study), build_mean_analysis(), EXACT_MEAN, TRAINING, SYNTHESIS):
        outcome = federation.run(analysis)
        assert outcome.status == "completed", outcome.error
    client.close_study(study)
    rejected_id = client.submit(build_mean_analysis()).id
    for site in SITES:
        federation.wait_for_state(site, rejected_id, "pending")
    policy.reject_request(lyon, rejected_id, "steward")
    client.wait(rejected_id)
    for node in (berlin, lyon):
        federation.wait_until(
            lambda node=node: not node.request_repository.list_in_state("pending", "approved", "ready"), "the end"
        )

    keys = {"researcher": federation.key, "auditor": federation.issue_key("auditor", "auditor")}
    keys["revoked"] = federation.issue_key("former", "researcher")
    open_accounts(federation.directory / "hub").revoke_tokens("operator", "former")
    with Client(keys["auditor"]) as auditor:
        audits = {"hub": release_state.get_verified_audit_hashes(auditor.audit())}
    return {
        "tokens": {name: HubCredentials.from_key(key).token for name, key in keys.items()},
        "hub": release_state.capture_hub_state(client),
        "nodes": {site: release_state.capture_node_state(federation.open_node(site)) for site in SITES},
        "audits": audits
        | {
            site: release_state.get_verified_audit_hashes(federation.open_node(site).audit.iter_entries())
            for site in SITES
        },
    }


def create_archive(directory, archive):
    def sanitize_member(member):
        if Path(member.name).name in EXCLUDED_NAMES or member.name.endswith(("-wal", "-shm")):
            return None
        assert not member.isfile() or str(directory).encode() not in (directory / member.name).read_bytes(), member.name
        return member.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with closing(sqlite3.connect(directory / "hub" / database.SQLITE_FILE)) as hub, hub:
        hub.execute("UPDATE tokens SET expires = ?", [VALID_UNTIL.timestamp()])
    for path in directory.glob("*/*.sqlite"):
        with closing(sqlite3.connect(path)) as connection:
            assert connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone() == (0, 0, 0)
    with tarfile.open(archive, "w:gz") as tar:
        for name in ("hub", *SITES, *(f"{site}.csv" for site in SITES)):
            tar.add(directory / name, name, filter=sanitize_member)


def write_release(release_directory):
    with tempfile.TemporaryDirectory() as temporary_directory:
        create_long_lived_ca((directory := Path(temporary_directory)) / "hub")
        with ProcessFederation(directory) as federation:
            record = populate_federation(federation)
        assert any((directory / "hub/results").iterdir())
        release_directory.mkdir()
        create_archive(directory, release_directory / ARCHIVE_FILE)
    (release_directory / RECORD_FILE).write_text(json.dumps(record, indent=1) + "\n")
    (release_directory / NAMES_FILE).write_text(json.dumps(collect_names(), indent=1) + "\n")


def main():
    release_directory = Path(__file__).parent / version("wardstar")
    if release_directory.exists():
        raise SystemExit(f"{release_directory} exists; archives are immutable, so increase the version and reinstall")
    write_release(release_directory)


if __name__ == "__main__":
    main()
