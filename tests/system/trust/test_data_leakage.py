"""Markers in patient data, script output and exceptions must not reach the hub."""

import json
import re

import pytest

from support.federation import ProcessFederation, build_mean_analysis, build_script_analysis, build_totals_analysis
from support.scripts import build_star_script

MARKER = "MARKER7f3a9c"
READ_MARKER = "secret = [*data[0].values()][0].decode().split()[1].split(',')[0]"


@pytest.fixture(scope="module")
def marked_federation(tmp_path_factory):
    with ProcessFederation(tmp_path_factory.mktemp("marked")) as federation:
        rows = [(f"{MARKER}{n}", MARKER if n % 2 else 73.918273, MARKER) for n in range(40)]
        for site in ("berlin", "lyon"):
            federation.add_site(site, rows, header="id,age,note", allow_exact=True)
        federation.wait_until_online()
        yield federation


def dump_hub_data(federation):
    files = [path for path in (federation.directory / "hub").rglob("*") if path.is_file()]
    stored = b"".join(path.read_bytes() for path in (*files, federation.get_log_path("hub")))
    with federation.create_http_client(role="operator") as http:
        paths = ["/v1/analyses", "/v1/sites", "/v1/audit", "/metrics"]
        paths += [f"/v1/analyses/{analysis['id']}/result" for analysis in http.get("/v1/analyses").json()]
        return stored + b"".join(http.get(path).raise_for_status().content for path in paths)


def build_file_script(analyze, **hooks):
    return build_script_analysis(build_star_script(f"{READ_MARKER}\n{analyze}", data_type="s3", query=None, **hooks))


def test_built_in_methods_leak_no_patient_values(marked_federation):
    assert marked_federation.run(build_mean_analysis(where={"note": {"none_of": ["x"]}})).status == "completed"
    assert "lacks a column" in marked_federation.run(build_mean_analysis("weight")).error
    assert not re.search(rb"marker7f3a9c|73\.918", dump_hub_data(marked_federation), re.IGNORECASE)


def test_analyzer_output_and_exceptions_stay_at_the_node(marked_federation):
    error = marked_federation.run(
        build_file_script("print(secret)\nself.flame.flame_log(secret)\nraise KeyError(secret)")
    ).error
    site, reference = re.fullmatch(r"(\w+): the script failed there.*\(reference (\w+)\)", error).groups()
    assert MARKER in marked_federation.run_node_command(site, "show", reference).stdout
    assert MARKER not in marked_federation.run_node_command(site, "audit", "--json").stdout
    assert MARKER.encode() not in dump_hub_data(marked_federation)


def test_aggregator_output_and_exceptions_are_not_stored(marked_federation):
    raising_source = "print(analysis_results)\nraise type(analysis_results[0], (KeyError,), {})(analysis_results)"
    assert (
        "raised KeyError in the aggregator"
        in marked_federation.run(build_file_script("return secret", aggregate=raising_source)).error
    )
    private = build_file_script("return secret", aggregate="return analysis_results", epsilon=1, sensitivity=1)
    assert "cannot be noised" in marked_federation.run(private).error
    assert (
        marked_federation.run(build_file_script("return secret", aggregate="return len(analysis_results)")).result == 2
    )
    assert MARKER.encode() not in dump_hub_data(marked_federation)


@pytest.mark.parametrize(("hook", "secret"), [("analyze", "berlin/credentials.json"), ("aggregate", "hub/ca-key.pem")])
def test_a_script_cannot_read_its_hosts_keys(marked_federation, hook, secret):
    assert (marked_federation.directory / secret).exists()
    attempt = (
        f"try:\n    return open({str(marked_federation.directory / secret)!r}).read()\nexcept "
        "PermissionError:\n    return -1"
    )
    assert marked_federation.run(build_script_analysis(build_star_script(**{hook: attempt}))).result < 0


def test_script_result_is_the_only_disclosure_channel(marked_federation):
    """This must run last, as it leaks a marker. It is the positive control for `dump_hub_data`."""
    assert marked_federation.run(
        build_file_script("return secret", aggregate="return analysis_results[0]")
    ).result.startswith(MARKER)
    assert MARKER.encode() in dump_hub_data(marked_federation)


def test_a_local_step_that_fails_on_a_noisy_sum_is_charged(marked_federation):
    def get_max_spent():
        return max(
            json.loads(marked_federation.run_node_command(site, "budget", "--json").stdout)["spent"]
            for site in ("berlin", "lyon")
        )

    before = get_max_spent()
    assert (
        marked_federation.run(build_totals_analysis(call="failing", privacy={"epsilon": 2, "delta": 1e-6})).status
        == "failed"
    )
    assert get_max_spent() > before + 0.03
