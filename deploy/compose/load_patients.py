"""Load generated patients into the source that a site's node.yaml names. The script is idempotent."""

import sys
from pathlib import Path

import boto3
import httpx
from botocore.config import Config as BotoConfig

from wardstar.document import load_document
from wardstar.filesystem import write_atomically
from wardstar_cli.demo.patients import Patient, generate_patients, to_csv
from wardstar_node.config.node_config import NodeConfig
from wardstar_node.config.servers import S3Settings

CONFIG_PATH = Path("/node.yaml")
# Retry, because `docker compose restart` does not wait for the servers to be ready.
_RETRY_CONFIG = BotoConfig(retries={"mode": "standard", "max_attempts": 12})


def load_fhir(url: str, patients: list[Patient]) -> None:
    """Upsert `patients` into the FHIR server at `url` in one transaction."""
    entries = [
        {"resource": patient.to_fhir(), "request": {"method": "PUT", "url": f"Patient/{patient.id}"}}
        for patient in patients
    ]
    bundle = {"resourceType": "Bundle", "type": "transaction", "entry": entries}
    with httpx.Client(transport=httpx.HTTPTransport(retries=8), timeout=300) as client:
        client.post(url, json=bundle, headers={"content-type": "application/fhir+json"}).raise_for_status()


def load_s3(settings: S3Settings, patients: list[Patient]) -> None:
    """Upload `patients` as `patients.csv` under the configured prefix, creating the bucket if necessary."""
    assert settings.access_key and settings.secret_key
    session = boto3.Session(settings.access_key.read(CONFIG_PATH.parent), settings.secret_key.read(CONFIG_PATH.parent))
    client = session.client("s3", endpoint_url=settings.endpoint, config=_RETRY_CONFIG)
    if settings.bucket not in (bucket["Name"] for bucket in client.list_buckets()["Buckets"]):
        client.create_bucket(Bucket=settings.bucket)
    client.put_object(Bucket=settings.bucket, Key=f"{settings.prefix}/patients.csv", Body=to_csv(patients).encode())


def load_patients(site: str, count: int) -> None:
    """Generate `count` patients for `site` and load them into the source of its `patients` dataset."""
    dataset, patients = load_document(NodeConfig, CONFIG_PATH).datasets["patients"], generate_patients(site, count)
    if dataset.fhir:
        load_fhir(dataset.fhir.url, patients)
    elif dataset.s3:
        load_s3(dataset.s3, patients)
    elif dataset.files:
        write_atomically(dataset.files, [to_csv(patients).encode()])
    print(f"Loaded {count} patients for {site}.")


if __name__ == "__main__":
    load_patients(sys.argv[1], int(sys.argv[2]))
