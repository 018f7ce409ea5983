"""The scenario that `wardstar demo` runs."""

import os
import signal
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import pyarrow.csv
import pyarrow.parquet
import yaml

from wardstar.client.hub_client import Client
from wardstar_cli.demo.fhir_endpoint import serve_fhir_patients
from wardstar_cli.demo.patients import generate_patients, to_csv
from wardstar_cli.demo.processes import LocalFederation
from wardstar_cli.display import print_outcome, print_stdout
from wardstar_hub.address import Address
from wardstar_node.node import Node

ANALYSIS = {
    "method": "mean",
    "dataset": "patients",
    "where": {"sex": "female"},
    "variables": {"age": {"range": [18, 100]}},
    "params": {"column": "age"},
    "privacy": {"epsilon": 1.0, "delta": 1e-6},
}
_STANDING_RULE = {"people": ["demo"], "methods": ["count", "mean"], "each": "10%", "total": "100%"}


def run_demo(keep: bool) -> None:
    """Start a temporary hub and three nodes, run a private mean, and print it beside the true value.

    If `keep` is set, the federation keeps running until it is interrupted.
    """
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    os.environ["no_proxy"] = "127.0.0.1"
    # On a machine that runs a real hub, these variables would point the demo at its database.
    for variable_name in [name for name in os.environ if name.upper().startswith("WARDSTAR_HUB_")]:
        del os.environ[variable_name]
    patients = {
        site: generate_patients(site, count) for site, count in {"berlin": 1200, "lyon": 2000, "porto": 800}.items()
    }
    with (
        tempfile.TemporaryDirectory(prefix="wardstar-demo-") as name,
        serve_fhir_patients([patient.to_fhir() for patient in patients["berlin"]]) as fhir_url,
        LocalFederation(directory := Path(name)) as federation,
    ):
        for site in ("lyon", "porto"):
            (directory / f"{site}.csv").write_text(to_csv(patients[site]), encoding="utf-8")
        pyarrow.parquet.write_table(pyarrow.csv.read_csv(directory / "porto.csv"), directory / "porto.parquet")
        datasets: dict[str, Any] = {
            "berlin": {"fhir": {"url": fhir_url}},
            "lyon": {"files": "../lyon.csv", "patient": "id"},
            "porto": {"files": "../porto.parquet", "patient": "id"},
        }

        federation.start_hub()
        print_stdout(f"A hub is serving at {Address.read(directory / 'hub').url}, with its own CA.")
        for site, dataset in datasets.items():
            federation.add_node(site, {"noise_by": "hub", "datasets": {"patients": dataset}, "rules": [_STANDING_RULE]})
        with Client(key := federation.issue_key("demo", "researcher")) as client:
            federation.wait_until(lambda: all(site.datasets for site in client.sites()), "the nodes")
            print_stdout("Three hospitals have joined: berlin (FHIR), lyon (CSV) and porto (Parquet).")
            print_stdout("\nWhat is the mean age of their female patients? Each steward's standing rule approves.\n")
            print_outcome(client.run(ANALYSIS))

        ages = [patient.age for site in patients.values() for patient in site if patient.sex == "female"]
        print_stdout(f"\nThe truth, which only this demo knows: {statistics.fmean(ages):.3f} ({len(ages):,} patients)")
        ledgers = {site: Node(directory / site).ledger for site in datasets}
        print_stdout(
            "Lifetime budget used: "
            + ", ".join(f"{site} {ledger.format_percent(ledger.spent)}" for site, ledger in ledgers.items())
        )
        if keep:
            _serve_until_interrupted(directory, key)


def _serve_until_interrupted(directory: Path, key: str) -> None:
    (directory / "mean.yaml").write_text(yaml.safe_dump(ANALYSIS, sort_keys=False), encoding="utf-8")
    print_stdout(f"""
The federation keeps running until you press Ctrl-C. In another terminal, as the researcher:
  wardstar login {key}
  wardstar sites
  wardstar run {directory / "mean.yaml"}
As a steward (`approve ID` at all three, for whatever the standing rule for `demo` does not cover):
  wardstar node pending --dir {directory / "berlin"}
  wardstar node budget --dir {directory / "berlin"}
As the hub's operator, for a bearer token to use with curl:
  wardstar hub token demo --json --dir {directory / "hub"}""")
    try:
        signal.pause()
    except KeyboardInterrupt:
        print_stdout("\nStopping, and deleting the demo's files.")
