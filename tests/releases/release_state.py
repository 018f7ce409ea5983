"""The analyses that populate a release's fixture, and functions that capture the state of its hub and nodes."""

import hashlib
from dataclasses import asdict

import pyarrow as pa

from support.federation import PRIVATE, build_mean_analysis
from wardstar import Client
from wardstar.audit import verify_chain
from wardstar.privacy.keys import compute_fingerprint
from wardstar_methods.learning import predict

SITES = {"berlin": range(300), "lyon": range(300, 500)}
"""The patient ids of each site."""
HEADER = "id,age,died"
ARCHIVE_FILE, RECORD_FILE = "folders.tar.gz", "record.json"

EXACT_MEAN = build_mean_analysis(privacy="exact")
TRAINING = {
    "method": "train",
    "variables": {"age": {"range": [0, 100]}, "died": {"levels": [0, 1]}},
    "params": {"model": "logistic", "target": "died", "features": ["age"], "rounds": 3},
    "privacy": PRIVATE,
}
SYNTHESIS = TRAINING | {"method": "synthesize", "params": {"rows": 30_000}}
"""The synthetic table is too large for a row of the hub's database, so it is stored as a file."""


def compute_age(patient):
    return 20 + patient * 7 % 70 if patient else 95


def generate_rows(site):
    return [(patient, compute_age(patient), int(compute_age(patient) + patient % 41 > 80)) for patient in SITES[site]]


def capture_hub_state(researcher: Client):
    analyses = {status.id: _capture_analysis(researcher, status) for status in researcher.analyses()}
    studies = {study.id: study.model_dump(mode="json", exclude={"sites"}) for study in researcher.studies()}
    return {"analyses": analyses, "studies": studies}


def _capture_analysis(researcher, status):
    outcome = researcher.result(status.id)
    files = {name: researcher.file(status.id, name) for name in outcome.files}
    model = files["model.safetensors"] if status.method == "train" else None
    return {
        "status": status.model_dump(mode="json", exclude={"sites"}),
        "outcome": outcome.model_dump(mode="json"),
        "files": {name: hashlib.sha256(content).hexdigest() for name, content in files.items()},
        "risks": model and [round(float(risk), 5) for risk in predict(model, pa.table({"age": [30, 80]}))],
    }


def capture_node_state(node):
    requests = node.database.execute("SELECT id FROM requests").fetchall()
    records = [node.request_repository.find(id) for (id,) in requests]
    return {
        "budget": asdict(node.ledger.amounts) | {"order": node.ledger.order, "is_unsettled": node.ledger.is_unsettled},
        "requests": {record.id: [record.state, record.specification.dataset, record.spent] for record in records},
        "key": compute_fingerprint(node.credentials.identity.public_key),
        "peers": {peer.site: [peer.fingerprint, peer.confirmed] for peer in node.peers.list_pins()},
        "settings": node.config.model_dump(mode="json", include={"noise_by", "allow_exact", "budget"}),
    }


def get_verified_audit_hashes(entries):
    verify_chain(entries := list(entries))
    return [entry.hash for entry in entries]
