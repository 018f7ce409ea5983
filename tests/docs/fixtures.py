"""The files and variables that each documentation page assumes to exist."""

import gzip
import json
import shutil
from pathlib import Path

import pandas as pd

from docs.blocks import parse_blocks, read_page
from docs.documents import simulate_on_dummy_data
from support import requirements
from support.network import PrivateCA
from wardstar.api.connection import HubCredentials
from wardstar.spec.loading import read_analysis
from wardstar_hub.address import Address


def prepare_page(runner, page):
    text = read_page(page)
    if "wardstar login KEY" not in text:
        runner.export_variables(WARDSTAR_KEY=runner.federation.key)
    if "wardstar node join" not in text:
        runner.export_variables(WARDSTAR_NODE_DIR=runner.federation.directory / "berlin")
    if "import torch" in text or "from torch" in text:
        requirements.require_module("torch")
    for block in parse_blocks(page):
        if block.file:
            Path(block.file).write_text(block.text)
    if page in _SETUP_BY_PAGE:
        _SETUP_BY_PAGE[page](runner)


def _export_api_token(runner):
    requirements.require_program("curl"), requirements.require_program("jq")
    address = Address.read(runner.federation.directory / "hub")
    Path("ca.pem").write_text(address.authority)
    runner.export_variables(HUB=address.url, TOKEN=HubCredentials.from_key(runner.federation.key).token)


def _create_certificate(runner):
    certificate, key = PrivateCA(runner.directory / "ca").issue_certificate()
    certificate.rename("fullchain.pem")
    key.rename("key.pem")


def _save_two_results(runner):
    simulate_on_dummy_data(read_analysis("examples/table1.yaml"), out="table1")
    simulate_on_dummy_data(read_analysis("examples/kaplan_meier.yaml"), out="curves")


def _copy_site_files(runner):
    for site in runner.federation.sites:
        shutil.copy(runner.federation.directory / f"{site}.csv", ".")
    runner.placeholders["ID"] = lambda: next(
        study.id for study in runner.federation.client.studies() if study.status == "open"
    )


def _create_training_data(runner):
    rows = runner.namespace["frame"] = pd.read_csv("examples/sites/porto.csv")
    rows.assign(patient_nbr=rows.id, readmitted=rows.age > 60).to_csv("stays.csv", index=False)


def _create_fhir_files(runner):
    common_fields = {"id": "1", "subject": {"reference": "Patient/1"}, "code": {"coding": [{"code": "1"}]}}
    runner.namespace["resource"] = {"resourceType": "Condition", **common_fields}
    Path("Observation.ndjson.gz").write_bytes(
        gzip.compress(json.dumps({"resourceType": "Observation", **common_fields}).encode())
    )
    for number in (1, 2):
        patient = {"resourceType": "Patient", "id": str(number), "name": [{"given": ["A", "B"]}]}
        Path(f"part-{number}.ndjson").write_text(json.dumps(patient))


_SETUP_BY_PAGE = {
    "docs/api.md": _export_api_token,
    "docs/operations.md": _create_certificate,
    "docs/own-models.md": _create_training_data,
    "docs/results.md": _save_two_results,
    "docs/studies.md": _copy_site_files,
    "docs/training.md": _create_training_data,
    "docs/views.md": _create_fhir_files,
}
