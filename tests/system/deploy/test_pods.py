"""Each pod's rendered command, variables, mounts and probes, run as real processes."""

import json
import ssl
import subprocess

import httpx
import pytest

from support.federation import APPROVE_ALL, build_mean_analysis
from support.kubernetes import (
    HUB_VALUES,
    NODE_VALUES,
    REPLICA_VALUES,
    Pod,
    generate_pod_address,
    render_chart,
    wait_until,
)
from support.network import PrivateCA
from support.postgres import run_postgres
from support.servers import run_minio
from wardstar.client.hub_client import Client
from wardstar_node.node import Node


def test_a_node_joins_a_hub_follows_its_config_map_and_keeps_its_ledger(tmp_path):
    address = generate_pod_address()
    values = HUB_VALUES | {"url": f"https://{address}:8443", "settings": {"RETENTION_DAYS": 1_000_000}}
    config = {
        "noise_by": "hub",
        "budget": {"epsilon": 10, "delta": 1e-6},
        "min_sites": 1,
        "datasets": {"patients": {"files": "/secrets/data/patients.csv", "patient": "row"}},
    }
    secrets = {"data": {"patients.csv": "age\n" + "40\n60\n" * 1000}}

    def render_node_chart(**changes):
        return render_chart(
            "node", NODE_VALUES | {"config": config | changes, "invitationSecret": "key", "secrets": ["data"]}
        )

    with Pod(tmp_path / "hub", render_chart("hub", values), address=address) as hub:
        hub.start()
        hub.wait_ready()
        invitation = {"key": {"invitation": hub.execute_command("wardstar", "hub", "invite", "lyon").stdout}}
        client = Client(hub.execute_command("wardstar", "hub", "token", "researcher").stdout)
        with client, Pod(tmp_path / "node", render_node_chart(), secrets | invitation) as node:
            node.start()
            node.wait_ready()

            # Update the ConfigMap with a rule, and delete the invitation's Secret.
            node.mount_volumes(render_node_chart(rules=[APPROVE_ALL], noise_by="sites"), secrets)
            wait_until(lambda: client.sites()[0].noise_by == "sites", node.log)
            assert client.wait(client.submit(build_mean_analysis()).id).result["estimate"] == pytest.approx(50, abs=3)
            assert node.stop() == 0
            spent = Node(node_directory := node.root / "state/node").ledger.spent

            # Kubernetes applies the same change for fsGroup.
            subprocess.run(["chmod", "-R", "g+rwX", node.root / "state"], check=True)
            node.start()
            node.wait_ready()
            assert (node_directory / "credentials.json").stat().st_mode & 0o077 == 0
            assert Node(node_directory).ledger.spent == spent > 0

            hub.stop()
            wait_until(lambda: not node.run_probe("readiness"), node.log)
            assert node.run_probe("liveness")
    assert json.loads(hub.log.read_text().splitlines()[0])["level"]


def test_replicas_share_postgres_and_a_bucket(tmp_path):
    addresses = generate_pod_address(), generate_pod_address()
    ca = PrivateCA(tmp_path / "ca")
    certificate, key = ca.issue_certificate(host=",".join(f"IP:{address}" for address in addresses))
    with run_postgres() as server, run_minio(tmp_path) as store:
        store.client.create_bucket(Bucket="wardstar")
        secrets = {
            "tls": {"tls.crt": certificate.read_text(), "tls.key": key.read_text()},
            "hub": {
                "DATABASE_URL": server.create_database(),
                "S3_ACCESS_KEY": store.access_key,
                "S3_SECRET_KEY": store.secret_key,
                "OIDC_CLIENT_SECRET": "unused",
            },
        }
        oidc = {"OIDC_ISSUER": store.url, "OIDC_CLIENT_ID": "hub", "OIDC_RESEARCHER": "staff"}
        values = REPLICA_VALUES | {
            "url": f"https://{addresses[0]}:8443",
            "tlsSecret": "tls",
            "secrets": {name: {"name": "hub", "key": name} for name in secrets["hub"]},
            "settings": {"S3_BUCKET": "wardstar", "S3_ENDPOINT": store.url, "LEASE_SECONDS": 3} | oidc,
        }
        objects, tls_context = render_chart("hub", values), ssl.create_default_context(cafile=ca.file)
        first, second = (Pod(tmp_path / address, objects, secrets, address) for address in addresses)
        with (
            first,
            second,
            httpx.Client(base_url=f"https://{second.address}:8443", verify=tls_context, trust_env=False) as http_client,
        ):
            first.start()
            second.start()
            first.wait_ready()
            second.wait_ready()
            wait_until(lambda: "replicas 2.0" in http_client.get("/metrics").text, second.log)
            token_output = first.execute_command("wardstar", "hub", "token", "researcher", "--json").stdout
            token = json.loads(token_output)["token"]
            assert http_client.get("/v1/sites", headers={"authorization": f"Bearer {token}"}).json() == []
            assert "oidc" in http_client.get(values["url"], follow_redirects=True).text
            assert httpx.get(
                f"https://{first.address}:{first.get_port('peers')}", verify=False, trust_env=False
            ).is_error
            assert store.client.list_objects_v2(Bucket="wardstar")["KeyCount"]
