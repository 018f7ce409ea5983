import gzip
import json
import logging
from contextlib import nullcontext

import pytest

from wardstar.errors import SiteRefusedError, SourceError
from wardstar_node.sources.check import check_source
from wardstar_node.sources.registry import open_source

ALL_PATIENT_IDS = sorted(f"p{n}" for n in range(30))
FAILURE = {"resourceType": "OperationOutcome", "issue": [{"code": "exception", "details": {"text": "disk full"}}]}


@pytest.fixture
def settings_factory(dataset_factory, fhir_server, fhir_proxy, tmp_path, sleep_calls):
    (tmp_path / "token").write_text(fhir_server.token)
    auth = {"bearer": {"file": "token"}}
    return lambda export=True: dataset_factory(fhir={"url": fhir_proxy.url, "auth": auth, "export": export})


@pytest.fixture
def source(settings_factory, tmp_path):
    return open_source(settings_factory(), tmp_path)


@pytest.fixture
def delete_statuses():
    return []


@pytest.fixture
def hook_installer(fhir_proxy, delete_statuses):
    """A function that installs a hook per export stage. A hook receives the response and the stage's request count."""

    def install_hooks(**hooks):
        seen_stages = []

        def dispatch_hook(response):
            if response.method == "DELETE":
                delete_statuses.append(response.status)
                stage = "delete"
            elif "bulk-status" in response.path:
                stage = "manifest" if response.status == 200 else "pending"
            else:
                stage = "file" if "bulk-files" in response.path else "start" if "$export" in response.path else "other"
            seen_stages.append(stage)
            if stage in hooks:
                hooks[stage](response, seen_stages.count(stage))

        fhir_proxy.response_hook = dispatch_hook

    return install_hooks


def get_sorted_ids(table):
    return sorted(table["id"].to_pylist())


def respond_with(status, body=FAILURE, times=99, **headers):
    def modify_response(response, count):
        if count <= times:
            response.status, response.body = status, body
            response.headers = {name.replace("_", "-"): value for name, value in headers.items()}

    return modify_response


def update_manifest(**fields):
    return lambda response, _: response.body.update(fields)


def update_file_entry(**fields):
    return lambda response, _: response.body["output"][0].update(fields)


def rewrite_body(transform, **headers):
    def modify_response(response, _):
        response.body = transform(response.body)
        response.headers |= {name.replace("_", "-"): value for name, value in headers.items()}

    return modify_response


def keep_first_half(content):
    return b"".join(content.splitlines(keepends=True)[:15])


def test_export_with_smart_returns_the_same_table_as_a_search(
    dataset_factory, fhir_server, smart_key_directory, tmp_path, sleep_calls
):
    smart = {"token_url": fhir_server.token_url, "client_id": "ES384", "private_key": {"file": "ES384"}, "key_id": "1"}
    server = {"url": fhir_server.url, "auth": {"smart": smart}}
    searched, exported = (
        open_source(dataset_factory(fhir=server | {"export": on}), smart_key_directory)
        .open_tables()
        .read_patient_table()
        for on in (False, True)
    )
    assert exported.num_rows == 30
    assert exported.sort_by("id").equals(searched.sort_by("id"))


@pytest.mark.parametrize(
    ("export", "path", "count"),
    [(True, "/Patient/", 30), ({"level": "system"}, "/", 30), ({"group": "ward"}, "/Group/ward/", 3)],
)
def test_an_export_goes_through_the_proxy_and_is_deleted(
    settings_factory, fhir_proxy, hook_installer, delete_statuses, tmp_path, export, path, count
):
    hook_installer()
    assert open_source(settings_factory(export), tmp_path).open_tables().read_patient_table().num_rows == count
    assert fhir_proxy.requests[0][0] == f"/gateway/r4{path}$export?_type=Patient"
    assert any("bulk-files" in request_path for request_path, _ in fhir_proxy.requests)
    assert delete_statuses == [202]


def truncate_first_download(response, count):
    if count == 1:
        response.body, response.headers["Content-Length"] = keep_first_half(response.body), len(response.body)


def duplicate_file_entries(response, _):
    response.body["output"] *= 2


@pytest.mark.parametrize(
    "hooks",
    [
        {"start": respond_with(429, times=2)},
        {"manifest": respond_with(429, times=7)},
        {"manifest": respond_with(500, {"issue": [{"code": "transient"}]}, times=2)},
        {"manifest": respond_with(500, {"issue": [{"code": "lock-error"}]}, times=7)},
        {"manifest": duplicate_file_entries},
        {"manifest": update_file_entry(count=None)},
        {"file": respond_with(503, times=1)},
        {"file": truncate_first_download},
        {"file": rewrite_body(gzip.compress, Content_Encoding="gzip")},
        {"file": rewrite_body(lambda lines: b"\xef\xbb\xbf" + lines.replace(b"\n", b"\r\n\r\n").strip())},
        {"delete": respond_with(405)},
    ],
)
def test_recoverable_server_behaviour_loses_no_patient(source, patient_table_reader, hook_installer, hooks):
    hook_installer(**hooks)
    assert get_sorted_ids(patient_table_reader(source)) == ALL_PATIENT_IDS


NO_COUNT_HOOKS = {"manifest": update_file_entry(count=None)}


def list_output_as_errors(response, _):
    response.body["error"] = response.body["output"]


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ({"manifest": respond_with(500)}, "disk full"),
        ({"manifest": respond_with(404)}, "how long the server keeps"),
        ({"manifest": respond_with(202, Retry_After=86400)}, "raise `timeout`"),
        ({"manifest": respond_with(200, b"<html>")}, "without a list"),
        ({"manifest": update_manifest(output=None)}, "without a list"),
        ({"manifest": update_manifest(link=[{"relation": "next", "url": "more"}])}, "only some"),
        ({"manifest": update_manifest(error=[{}])}, "incomplete"),
        ({"manifest": update_manifest(outcome=[{}])}, "incomplete"),
        (
            {"manifest": list_output_as_errors, "file": respond_with(200, json.dumps(FAILURE).encode())},
            "incomplete.*disk full",
        ),
        ({"manifest": update_file_entry(url=None)}, "lacks the address"),
        ({"file": respond_with(404)}, "how long the server keeps"),
        ({"file": respond_with(302, Location="again")}, "redirects"),
        ({"file": rewrite_body(keep_first_half)}, "15 resources, not the 30"),
        ({**NO_COUNT_HOOKS, "file": rewrite_body(lambda lines: lines[:-9])}, "truncated"),
        ({**NO_COUNT_HOOKS, "file": rewrite_body(keep_first_half, Content_Length=10**6)}, "truncated"),
        ({**NO_COUNT_HOOKS, "file": rewrite_body(keep_first_half, Content_Length=None)}, "truncation is undetectable"),
        (
            {**NO_COUNT_HOOKS, "file": rewrite_body(lambda lines: gzip.compress(lines)[:-8], Content_Encoding="gzip")},
            "truncated",
        ),
        (
            {
                **NO_COUNT_HOOKS,
                "file": rewrite_body(lambda lines: keep_first_half(lines) + json.dumps(FAILURE).encode()),
            },
            "corrupt",
        ),
    ],
)
def test_a_failing_export_is_an_error_and_is_deleted(
    source, patient_table_reader, hook_installer, delete_statuses, hooks, message
):
    hook_installer(**hooks)
    with pytest.raises(SourceError, match=message):
        patient_table_reader(source)
    assert delete_statuses == [202]


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (respond_with(403), "allow this account"),
        (respond_with(200), "allow this account"),
        (respond_with(202), "lacks the address"),
    ],
)
def test_an_export_that_does_not_start_fails_the_check(settings_factory, hook_installer, tmp_path, hook, message):
    hook_installer(start=hook)
    with pytest.raises(SourceError, match=message):
        check_source(settings_factory(), tmp_path)


def test_the_check_does_not_wait_for_the_export(
    settings_factory, hook_installer, delete_statuses, fhir_proxy, tmp_path
):
    hook_installer(manifest=respond_with(202, Retry_After=60))
    assert "no file was read" in check_source(settings_factory(), tmp_path)
    assert delete_statuses == [202]
    assert sum("bulk-" in path for path, _ in fhir_proxy.requests) == 2


def test_the_check_validates_a_sample_of_a_quick_export(settings_factory, hook_installer, delete_statuses, tmp_path):
    hook_installer()
    assert "20 of 20 sampled Patients are valid" in check_source(settings_factory(), tmp_path)
    assert delete_statuses == [202]


@pytest.mark.parametrize(
    ("code", "is_complete"), [("informational", True), ("incomplete", False), ("forbidden", False)]
)
def test_error_file_is_accepted_only_with_benign_warnings(source, hook_installer, code, is_complete):
    warning = {"resourceType": "OperationOutcome", "issue": [{"severity": "warning", "code": code}]}
    hook_installer(manifest=list_output_as_errors, file=respond_with(200, json.dumps(warning).encode(), times=1))
    with nullcontext() if is_complete else pytest.raises(SourceError, match="incomplete"):
        assert get_sorted_ids(source.open_tables().read_patient_table()) == ALL_PATIENT_IDS


def test_polling_honours_retry_after(source, hook_installer, sleep_calls):
    hook_installer(manifest=respond_with(202, times=2, Retry_After=120))
    assert source.open_tables().read_patient_table().num_rows == 30
    assert sleep_calls.count(120) == 2


def test_signed_urls_get_no_token_and_their_signature_is_not_logged(
    source, hook_installer, fhir_proxy, fhir_server, caplog
):
    def sign_file_url(response, _):
        response.body["requiresAccessToken"] = False
        response.body["output"][0]["url"] += "?signature=hunter2"

    caplog.set_level(logging.INFO)
    fhir_proxy.extra_headers = {"Authorization": f"Bearer {fhir_server.token}"}
    hook_installer(manifest=sign_file_url)
    assert get_sorted_ids(source.open_tables().read_patient_table()) == ALL_PATIENT_IDS
    assert ["Authorization" in headers for path, headers in fhir_proxy.requests if "hunter2" in path] == [False]
    assert "Patient.ndjson" in caplog.text
    assert "hunter2" not in caplog.text


@pytest.mark.parametrize("redirected", [False, True])
def test_other_origin_is_requested_only_if_configured(
    settings_factory, hook_installer, fhir_proxy, fhir_server, tmp_path, redirected
):
    """The second origin is the same proxy under another host name."""
    other_origin = fhir_proxy.url.replace("127.0.0.1", "localhost")

    def move_file_url(response, _):
        response.body["output"][0]["url"] = response.body["output"][0]["url"].replace(fhir_server.url, other_origin)

    def redirect_first_download(response, count):
        if count == 1:
            response.status, response.headers = 307, {"Location": other_origin + response.path}

    def list_authorization_flags():
        return ["Authorization" in headers for _, headers in fhir_proxy.requests if "localhost" in headers["Host"]]

    fhir_proxy.extra_headers = {"Authorization": f"Bearer {fhir_server.token}"}
    hooks = {"file": redirect_first_download} if redirected else {"manifest": move_file_url}
    hook_installer(**hooks)
    with pytest.raises(SourceError, match=r"leads to http://localhost.*`origins`"):
        open_source(settings_factory(), tmp_path).open_tables().read_patient_table()
    assert list_authorization_flags() == []
    hook_installer(**hooks)
    assert (
        get_sorted_ids(
            open_source(settings_factory({"origins": [other_origin]}), tmp_path).open_tables().read_patient_table()
        )
        == ALL_PATIENT_IDS
    )
    assert list_authorization_flags() == [not redirected]


def test_search_of_an_export_excludes_opted_out_patients(source):
    entries = source.search_resources("Observation", {"p1", "MRN2"})["entry"]
    assert {entry["resource"]["id"] for entry in entries} == {f"o{n}" for n in range(30)} - {"o1", "o2"}
    assert source.search_resources("Patient?_summary=count", {"MRN2"})["total"] == 29
    assert source.search_resources("Condition", ())["entry"] == []
    with pytest.raises(SiteRefusedError, match="exports answer only"):
        source.search_resources("Patient?gender=male", ())


def test_opt_outs_raise_an_error_if_the_export_has_no_patients(source, hook_installer):
    def drop_patient_files(response, _):
        response.body["output"] = [file for file in response.body["output"] if file["type"] != "Patient"]

    hook_installer(manifest=drop_patient_files)
    with pytest.raises(SourceError, match="no Patient"):
        source.search_resources("Observation", {"MRN1"})
