"""The current code opens and continues from the state directories of every release, as after an upgrade."""

import json
import tarfile
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest
from msgspec import structs

from releases import make, release_state
from releases.release_state import ARCHIVE_FILE, EXACT_MEAN, RECORD_FILE, SITES
from support.federation import ProcessFederation, build_mean_analysis
from support.requirements import REPOSITORY_ROOT
from wardstar import Client
from wardstar.api.connection import format_key
from wardstar.errors import HubError
from wardstar_hub.address import Address
from wardstar_node.config.credentials import NodeCredentials

RELEASES = {path.parent.name: path.parent for path in sorted(Path(__file__).parent.glob(f"*/{RECORD_FILE}"))}


def restrict_to_recorded_fields(recorded, current):
    """Return `current` without the fields that later releases have added."""
    if isinstance(recorded, dict) and isinstance(current, dict):
        return {
            name: restrict_to_recorded_fields(recorded[name], current[name])
            for name in recorded.keys() & current.keys()
        }
    if isinstance(recorded, list) and isinstance(current, list) and len(recorded) == len(current):
        return list(map(restrict_to_recorded_fields, recorded, current, strict=True))
    return current


def test_current_release_has_an_archive():
    version = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert version in RELEASES or (".dev" in version and RELEASES)


def test_make_writes_the_same_files_as_each_release_has(tmp_path):
    make.write_release(tmp_path / "release")
    written_names = {path.name for path in (tmp_path / "release").iterdir()}
    assert all(written_names == {path.name for path in directory.iterdir()} for directory in RELEASES.values())


@pytest.mark.parametrize("release", RELEASES)
def test_release_state_is_preserved_and_usable_after_upgrade(release, tmp_path):
    record = json.loads((RELEASES[release] / RECORD_FILE).read_text())
    with tarfile.open(RELEASES[release] / ARCHIVE_FILE) as archive:
        archive.extractall(tmp_path, filter="tar")
    ca_certificate = Address.read(tmp_path / "hub").authority

    with ProcessFederation(tmp_path) as federation:
        url = Address.read(tmp_path / "hub").url
        keys = {name: format_key(url, token, ca_certificate) for name, token in record["tokens"].items()}
        federation.key = keys["researcher"]
        for site in SITES:
            credentials = NodeCredentials.read(tmp_path / site)
            # The hub now listens on another port.
            structs.replace(credentials, access=replace(credentials.access, url=url)).write(tmp_path / site)
            federation.restart(site)
        federation.wait_until_online()

        assert (
            restrict_to_recorded_fields(record["hub"], release_state.capture_hub_state(federation.client))
            == record["hub"]
        )
        for site, recorded in record["nodes"].items():
            assert (
                restrict_to_recorded_fields(recorded, release_state.capture_node_state(federation.open_node(site)))
                == recorded
            )
        with pytest.raises(HubError, match="revoked"), Client(keys["revoked"]) as revoked_client:
            revoked_client.sites()

        # This cohort differs by one patient from the exact cohort that Berlin stored in the archived release.
        overlapping_id = federation.client.submit(EXACT_MEAN | {"where": {"age": {"below": 95}}}).id
        federation.approve_request(overlapping_id, ["berlin"])
        assert federation.wait_for_state("berlin", overlapping_id, "held", "ready").state == "held"
        federation.client.cancel(overlapping_id)

        ages = [release_state.compute_age(patient) for patients in SITES.values() for patient in patients]
        assert federation.run(EXACT_MEAN).result["estimate"] == pytest.approx(sum(ages) / len(ages))
        assert federation.run(build_mean_analysis()).status == "completed"
        for site, recorded in record["nodes"].items():
            assert federation.open_node(site).ledger.spent > recorded["budget"]["spent"] > 0

        with Client(keys["auditor"]) as auditor:
            logs = {"hub": auditor.audit()} | {site: federation.open_node(site).audit.iter_entries() for site in SITES}
            for party, recorded in record["audits"].items():
                current = release_state.get_verified_audit_hashes(logs[party])
                assert current[: len(recorded)] == recorded and len(current) > len(recorded)
