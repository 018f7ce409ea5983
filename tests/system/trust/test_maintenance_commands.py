"""The steward's maintenance commands: audit exports, dictionary drafts and diagnosing blocked requests."""

import json

import pytest

from support.federation import build_mean_analysis
from wardstar.errors import WardstarError
from wardstar_cli.hub import audit as hub_audit
from wardstar_cli.node import audit, describe


def test_audit_export_is_verifiable_and_overwrites_only_an_earlier_export(two_sites, tmp_path):
    def run_audit_command(site="berlin", **options):
        audit.command(node_directory=two_sites.directory / site, **options)

    run_audit_command(export=(file := tmp_path / "audit.jsonl"))
    two_sites.open_node("berlin").audit.append_audit_entry("dana", "signed in", "dana")
    run_audit_command(compare=file, export=file)
    text = file.read_text()
    assert "signed in" in text
    with pytest.raises(WardstarError, match="that of another"):
        run_audit_command("lyon", export=file)
    for content, expected_message in (
        (text.replace("joined", "left"), "altered at entry 1"),
        ("id,age\n", "not an export"),
    ):
        file.write_text(content)
        for option in ("compare", "export"):
            with pytest.raises(WardstarError, match=expected_message):
                run_audit_command(**{option: file})
        assert file.read_text() == content


def test_dictionary_draft_uses_the_custom_patient_view(two_sites, tmp_path):
    patients = ({"resourceType": "Patient", "id": f"p{n}", "address": [{"city": "Ulm"}]} for n in range(12))
    (tmp_path / "Patient.ndjson").write_text("\n".join(map(json.dumps, patients)))
    view = {"resource": "Patient", "select": [{"column": [{"name": "city", "path": "address.city.first()"}]}]}
    (tmp_path / "patient.json").write_text(json.dumps(view))
    dataset = {"files": "Patient.ndjson", "patient": "id", "views": ["patient.json"]}
    (tmp_path / "node.yaml").write_text(json.dumps({"noise_by": "hub", "datasets": {"fhir": dataset}}))
    two_sites.open_node("berlin").credentials.write(tmp_path)
    (tmp_path / "ledger.sqlite").touch()
    describe.command("fhir", tmp_path)
    assert '"city": {levels: ["ulm"]}' in (tmp_path / "dictionaries/fhir.yaml").read_text()


def test_pending_command_reports_why_an_approved_analysis_cannot_start(two_sites):
    id = two_sites.client.submit(build_mean_analysis()).id
    two_sites.wait_for_state("berlin", id, "pending")
    (data_path := two_sites.directory / "berlin.csv").rename(moved_path := two_sites.directory / "moved.csv")
    two_sites.approve_request(id, ["berlin"])
    two_sites.wait_until(lambda: two_sites.open_node("berlin").request_repository.get(id).reason, "the recorded error")
    stderr = two_sites.run_node_command("berlin", "pending").stderr
    two_sites.client.cancel(id)
    moved_path.rename(data_path)
    assert f"{id} is approved, but cannot start: cannot read {data_path}" in stderr


def test_hub_audit_export_does_not_overwrite_other_files(two_sites, tmp_path):
    (file := tmp_path / "patients.csv").write_text("id,age\n1,70\n")
    with pytest.raises(WardstarError, match="is not replaced"):
        hub_audit.command(export=file, hub_directory=two_sites.directory / "hub")
