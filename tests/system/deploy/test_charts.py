"""The charts' rendering and validation, and their installation on a real API server."""

import json
import re
from functools import partial

import pytest
import yaml

from support import requirements
from support.kubernetes import (
    CHARTS,
    HUB_VALUES,
    INGRESS_VALUES,
    NODE_VALUES,
    REPLICA_VALUES,
    get_pod_template,
    render_chart,
    run_api_server,
    run_helm,
    run_tool,
)
from wardstar.document import parse_yaml, validate_document
from wardstar_hub.console.oidc_settings import OidcSettings
from wardstar_hub.settings import HubSettings
from wardstar_node.config.node_config import NodeConfig

NGINX = "nginx.ingress.kubernetes.io/"
RELEASES = {
    "node": ("node", NODE_VALUES | {"invitationSecret": "invitation", "secrets": ["fhir"]}),
    "hub": ("hub", HUB_VALUES | {"service": {"type": "LoadBalancer"}}),
    "replicas": ("hub", REPLICA_VALUES | INGRESS_VALUES),
}


@pytest.mark.parametrize("release", RELEASES)
def test_lint(release):
    chart, values = RELEASES[release]
    assert "0 chart(s) failed" in run_helm("lint", "--strict", chart=chart, values=values)


@pytest.mark.parametrize(
    ("chart", "values", "cause"),
    [
        ("node", NODE_VALUES | {"config": {}}, "noise_by"),
        ("node", NODE_VALUES | {"replicas": 2}, "replicas"),
        ("node", NODE_VALUES | {"volume": {"accessMode": "ReadWriteMany"}}, "accessMode"),
        ("node", NODE_VALUES | {"networkPolicy": {}}, "networkPolicy.egress"),
        ("hub", HUB_VALUES | {"url": "http://hub.example"}, "url"),
        ("hub", HUB_VALUES | {"replicas": 2}, "secrets.DATABASE_URL"),
        ("hub", HUB_VALUES | {"settings": {"DATABASE_PASSWORD": "plain"}}, "DATABASE_PASSWORD"),
        ("hub", REPLICA_VALUES | {"settings": {}}, "S3_BUCKET"),
        ("hub", REPLICA_VALUES | {"networkPolicy": {}}, "networkPolicy.egress"),
        ("hub", HUB_VALUES | INGRESS_VALUES | {"tlsSecret": ""}, "tlsSecret"),
        ("hub", HUB_VALUES | INGRESS_VALUES | {"ingress": {"enabled": True}}, "ingress.controller"),
        (
            "hub",
            HUB_VALUES
            | INGRESS_VALUES
            | {"ingress": INGRESS_VALUES["ingress"] | {"annotations": {NGINX + "proxy-request-buffering": "on"}}},
            "proxy-request-buffering",
        ),
    ],
)
def test_unsafe_or_unworkable_values_are_refused(chart, values, cause):
    assert cause in run_helm("template", chart, chart=chart, values=values, check=False)


def test_the_documented_values_work():
    page = (requirements.REPOSITORY_ROOT / "docs/deploy.md").read_text()
    node, hub = map(yaml.safe_load, re.findall(r"```yaml\n(.*?)```", page, re.DOTALL))
    config = validate_document(
        NodeConfig, parse_yaml(render_chart("node", node)["ConfigMap"]["data"]["node.yaml"].encode())
    )
    assert config.datasets["patients"].kind == "fhir"
    assert render_chart("hub", hub).keys() == {
        "Deployment",
        "Ingress",
        "NetworkPolicy",
        "PodDisruptionBudget",
        "Service",
    }


def test_the_hub_reads_every_setting_that_the_chart_offers():
    schema = json.loads((CHARTS / "wardstar-hub/values.schema.json").read_text())["properties"]
    setting_names = {*HubSettings.model_fields, *(f"oidc_{name}" for name in OidcSettings.model_fields)}
    assert {name.lower() for part in ("settings", "secrets") for name in schema[part]["properties"]} <= setting_names


def test_the_ingress_streams_bodies_to_the_hub_over_tls():
    ingress = render_chart("hub", HUB_VALUES | INGRESS_VALUES | {"url": "https://hub.example:8443"})["Ingress"]
    annotations = ingress["metadata"]["annotations"]
    assert annotations[NGINX + "proxy-request-buffering"] == "off"
    assert annotations[NGINX + "backend-protocol"] == "HTTPS"
    assert [rule["host"] for rule in ingress["spec"]["rules"]] == ["hub.example"]


def test_node_policy_denies_all_ingress():
    objects = render_chart("node", NODE_VALUES)
    policy = objects["NetworkPolicy"]["spec"]
    assert objects.keys() == {"ConfigMap", "NetworkPolicy", "PersistentVolumeClaim", "StatefulSet"}
    assert policy["podSelector"]["matchLabels"] == get_pod_template(objects)["metadata"]["labels"]
    assert policy["policyTypes"] == ["Ingress", "Egress"] and "ingress" not in policy


def test_only_replicas_reach_the_peer_port():
    objects = render_chart("hub", REPLICA_VALUES)
    policy, pod = objects["NetworkPolicy"]["spec"], get_pod_template(objects)
    (port,) = (
        variable["value"] for variable in pod["spec"]["containers"][0]["env"] if variable["name"].endswith("PEER_PORT")
    )
    replica_selector = [{"podSelector": {"matchLabels": pod["metadata"]["labels"]}}]
    for direction, side in (("ingress", "from"), ("egress", "to")):
        rules = [rule for rule in policy[direction] if int(port) in (port_rule["port"] for port_rule in rule["ports"])]
        assert [rule[side] for rule in rules] == [replica_selector]


class Cluster:
    def __init__(self, config):
        self.config = config
        self.kubectl = partial(run_tool, "kubectl", "--cache-dir", config.parent / "cache", config=config)
        self.kubectl("create", "namespace", "wardstar")
        self.kubectl("label", "namespace", "wardstar", "pod-security.kubernetes.io/enforce=restricted")
        self.kubectl("create", "serviceaccount", "default")

    def install_release(self, release, chart, values, check=True):
        return run_helm("upgrade", "--install", release, chart=chart, values=values, config=self.config, check=check)

    def get_resource(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "--output", "json"))

    def create_pod(self, name, spec, check=True):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
        return self.kubectl("create", "--filename", "-", stdin=json.dumps(pod), check=check)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with run_api_server(tmp_path_factory.mktemp("cluster")) as config:
        yield Cluster(config)


@pytest.mark.parametrize("release", RELEASES)
def test_a_restricted_namespace_admits_the_pod_and_refuses_a_privileged_copy(cluster, release):
    assert "exec" in cluster.install_release(release, *RELEASES[release]).partition("NOTES:")[2]
    workload = cluster.get_resource("deployment" if release == "replicas" else "statefulset", release)
    spec = workload["spec"]["template"]["spec"]
    assert "created" in cluster.create_pod(release, spec)
    spec["containers"][0]["securityContext"] |= {"privileged": True, "allowPrivilegeEscalation": True}
    assert 'violates PodSecurity "restricted' in cluster.create_pod(f"{release}-privileged", spec, check=False)


@pytest.mark.parametrize(("chart", "values"), [("node", NODE_VALUES), ("hub", HUB_VALUES)])
def test_volume_claim_survives_upgrade_and_reinstall(cluster, chart, values):
    release = f"lasting-{chart}"

    def list_claims():
        items = cluster.get_resource("pvc", "--selector", f"app.kubernetes.io/instance={release}")["items"]
        return [(claim["metadata"]["uid"], claim["metadata"].get("deletionTimestamp")) for claim in items]

    cluster.install_release(release, chart, values)
    ((uid, _),) = list_claims()
    other_claim_values = values | {"volume": {"existingClaim": "another"}}
    assert "would leave it behind" in cluster.install_release(release, chart, other_claim_values, check=False)
    if chart == "hub":
        assert "would start empty" in cluster.install_release(release, chart, REPLICA_VALUES, check=False)
    assert "NOT serving" in cluster.install_release(
        release, chart, values | {"image": "wardstar:next", "maintenance": True}
    )
    run_tool("helm", "uninstall", release, config=cluster.config)
    cluster.install_release(release, chart, values)

    assert list_claims() == [(uid, None)]
    spec = cluster.get_resource("statefulset", release)["spec"]
    assert spec["replicas"] == 1 and "volumeClaimTemplates" not in spec
    assert {"name": "state", "persistentVolumeClaim": {"claimName": release}} in spec["template"]["spec"]["volumes"]
