"""Uploads of the researcher's files that an analysis's params name."""

import json
import os

import yaml
from blake3 import blake3

from support.federation import build_totals_analysis, run_cli

UPLOAD_REFERENCE = f"blake3-{blake3(b'0.5').hexdigest()}"


def test_upload_is_private_to_its_sender_and_deleted_after_use(federation, tmp_path):
    for site in ("berlin", "lyon"):
        federation.add_site(site, [(id, 10) for id in range(5)], allow_exact=True)
    federation.wait_until_online()
    (tmp_path / "offset.txt").write_text("0.5")
    (file := tmp_path / "analysis.yaml").write_text(
        yaml.safe_dump(build_totals_analysis(privacy="exact", offsets="offset.txt"))
    )
    simulated = run_cli("simulate", file, "--site", federation.directory / "berlin.csv", "--json")
    assert json.loads(simulated.stdout)["result"]["totals"] == [50.5]

    id = run_cli("run", file, "--detach", env={"WARDSTAR_KEY": federation.key}).stdout.strip()
    (stored_upload,) = federation.directory.glob("hub/uploads/*/*")
    os.utime(stored_upload, (0, 0))
    (unused_upload := stored_upload.with_name("unused")).touch()
    os.utime(unused_upload, (0, 0))
    federation.wait_until(lambda: not unused_upload.exists(), "the deletion of the unused upload")
    federation.approve_request(id)
    assert federation.client.wait(id).result["totals"] == [100.5]

    with federation.create_http_client("other") as other_client:
        for reference in (UPLOAD_REFERENCE, f"../researcher/{UPLOAD_REFERENCE}"):
            response = other_client.post("/v1/analyses", json=build_totals_analysis(privacy="exact", offsets=reference))
            assert (response.status_code, response.json()["errors"][0]["field"]) == (422, "params.offsets")
        assert other_client.put(f"/v1/uploads/{UPLOAD_REFERENCE}", content=b"0.6").status_code == 422
    federation.wait_until(lambda: not list(federation.directory.glob("hub/uploads/*/*")), "the upload's deletion")
