import logging
import time
from email.utils import formatdate

import pytest

from support import servers
from wardstar.data.fhir.flatten import flatten_patients
from wardstar.errors import RefusalCode, SiteRefusedError, SourceError
from wardstar_node.sources.check import check_source
from wardstar_node.sources.fhir import paging
from wardstar_node.sources.registry import open_source

ALL_PATIENT_IDS = sorted(f"p{n}" for n in range(30))


@pytest.fixture
def settings_factory(dataset_factory, fhir_server, tmp_path):
    (tmp_path / "token").write_text(fhir_server.token + "\n")
    return lambda url, **overrides: dataset_factory(
        fhir={"url": url, "auth": {"bearer": {"file": "token"}}, **overrides}
    )


@pytest.fixture
def source(settings_factory, fhir_proxy, tmp_path):
    return open_source(settings_factory(fhir_proxy.url), tmp_path)


def get_sorted_ids(bundle):
    return sorted(entry["resource"]["id"] for entry in bundle["entry"])


def build_operation_outcome(severity, code, diagnostics="details"):
    issue = {"severity": severity, "code": code, "diagnostics": diagnostics}
    return {"resourceType": "OperationOutcome", "issue": [issue]}


def test_server_table_equals_the_table_of_its_loaded_resources(dataset_factory, tmp_path, monkeypatch):
    patients = servers.load_synthea_patients("synthea-600")
    with servers.run_sekmet(tmp_path) as server:
        server.load_resources(patients)
        monkeypatch.setenv("WARD_PASSWORD", server.password)
        auth = {"basic": {"user": server.user, "password": {"env": "WARD_PASSWORD"}}}
        settings = dataset_factory(fhir={"url": server.url + "/", "auth": auth})
        table = open_source(settings, tmp_path).open_tables().read_patient_table()
        assert table.sort_by("id").equals(flatten_patients(patients).sort_by("id"))
        assert "20 of 20 sampled Patients are valid" in check_source(settings, tmp_path)


def test_all_pages_become_one_bundle_through_the_configured_origin(source, fhir_proxy):
    bundle = source.search_resources("Patient", ())
    assert (get_sorted_ids(bundle), bundle["total"], "link" in bundle) == (ALL_PATIENT_IDS, 30, False)
    assert len(fhir_proxy.requests) == 5
    assert source.search_resources("Patient?gender=female&_summary=count", ())["total"] == 10


def make_links_relative(response):
    if link := response.find_link("next"):
        link["url"] = link["url"].rpartition("/")[2]


def remove_self_link(response):
    response.body["link"].remove(response.find_link("self"))


def report_stale_total(response):
    response.body["total"] = 3


def omit_search_modes_and_add_outcome(response):
    entries = [*response.body["entry"], {"resource": build_operation_outcome("information", "informational")}]
    entries.append({"resource": {"resourceType": "Organization", "id": "clinic"}})
    response.body["entry"] = [{"resource": entry["resource"]} for entry in entries]


def overlap_pages(response):
    if link := response.find_link("next"):
        start, _, offset = link["url"].rpartition("=")
        link["url"] = f"{start}={int(offset) - 2}"


def empty_second_page(response):
    if response.number == 2:
        del response.body["entry"]
        response.find_link("next")["url"] = response.find_link("self")["url"] + "&_total=accurate"


def expire_cursor_once(response):
    if response.number == 3:
        response.status, response.body = 410, build_operation_outcome("error", "processing")


def truncate_response_once(response):
    if response.number == 2:
        response.headers["Content-Length"] = 1_000_000


@pytest.mark.parametrize(
    "hook",
    [
        make_links_relative,
        remove_self_link,
        report_stale_total,
        omit_search_modes_and_add_outcome,
        overlap_pages,
        empty_second_page,
        expire_cursor_once,
        truncate_response_once,
    ],
)
def test_recoverable_server_behaviour_loses_no_patient(source, patient_table_reader, fhir_proxy, hook):
    fhir_proxy.response_hook = hook
    assert sorted(patient_table_reader(source)["id"].to_pylist()) == ALL_PATIENT_IDS


@pytest.mark.parametrize("cursor", ["?_getpages=c&", "/Patient/__page/c?", "/__page/c?"])
def test_cursors_of_hapi_and_blaze_are_followed(source, fhir_proxy, cursor):
    def rewrite_next_link(response):
        if link := response.find_link("next"):
            link["url"] = link["url"].replace("/Patient?", cursor)

    fhir_proxy.response_hook, fhir_proxy.route = rewrite_next_link, lambda path: path.replace(cursor, "/Patient?")
    assert get_sorted_ids(source.search_resources("Patient", ())) == ALL_PATIENT_IDS
    assert fhir_proxy.requests[1][0].startswith("/gateway/r4" + cursor)


def link_to_first_page(response):
    response.find_link("next")["url"] = response.find_link("first")["url"]


def repeat_page_with_new_cursors(response):
    response.find_link("next")["url"] = f"Patient?_count=7&_pretty={response.number}"


def expire_every_cursor(response):
    if response.find_link("previous"):
        response.status = 410


def fail_third_page(response):
    if response.number == 3:
        response.status = 500


def report_incomplete_result(response):
    response.body["entry"].append(
        {"resource": build_operation_outcome("warning", "incomplete"), "search": {"mode": "outcome"}}
    )


def cap_result_count(response):
    if response.find_link("previous"):
        response.body["link"].remove(response.find_link("next"))


def require_patient_parameter(response):
    response.status, response.body = 400, build_operation_outcome("error", "required")


def respond_with_html(response):
    response.body = b"<html>"


def redirect_to_login(response):
    response.status, response.headers = 302, {"Location": "/login"}


def request_long_retry_delay(response):
    response.status, response.headers = 503, {"Retry-After": 3600}


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (link_to_first_page, "loop"),
        (repeat_page_with_new_cursors, "loop"),
        (expire_every_cursor, "repeatedly expires"),
        (fail_third_page, "500"),
        (report_incomplete_result, "incomplete"),
        (cap_result_count, "after 14 of 30 matches"),
        (require_patient_parameter, "set `export: true`"),
        (respond_with_html, "FHIR base"),
        (redirect_to_login, "redirects"),
        (request_long_retry_delay, "overloaded"),
    ],
)
def test_failing_server_raises_instead_of_returning_a_partial_table(
    source, patient_table_reader, fhir_proxy, monkeypatch, hook, message
):
    monkeypatch.setattr(paging, "MAX_IDLE_PAGES", 3)
    fhir_proxy.response_hook = hook
    with pytest.raises(SourceError, match=message):
        patient_table_reader(source)


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_obeyed(source, fhir_proxy, sleep_calls, as_date):
    def throttle_second_request(response):
        if response.number == 2:
            response.status = 429
            response.headers["Retry-After"] = formatdate(time.time() + 30, usegmt=True) if as_date else 30

    fhir_proxy.response_hook = throttle_second_request
    assert source.open_tables().read_patient_table().num_rows == 30
    assert sleep_calls == [pytest.approx(30, abs=5)]


def test_a_token_renewed_during_a_search_is_picked_up(source, fhir_proxy, fhir_server, tmp_path):
    (tmp_path / "token").write_text("expired")
    fhir_proxy.response_hook = lambda response: (tmp_path / "token").write_text(fhir_server.token)
    assert source.open_tables().read_patient_table().num_rows == 30


def test_no_secret_reaches_an_error_or_a_log(source, fhir_proxy, fhir_server, tmp_path, caplog):
    def echo_token(response):
        response.status = 403
        response.body = build_operation_outcome("error", "forbidden", f"{fhir_server.token} may not")

    caplog.set_level(logging.DEBUG)
    fhir_proxy.response_hook = echo_token
    with pytest.raises(SourceError, match="may not") as error:
        source.open_tables().read_patient_table()
    assert fhir_server.token not in f"{error.value} {caplog.text} {vars(source)}"


def test_invalid_credentials_error_names_the_setting(source, tmp_path):
    (tmp_path / "token").write_text("wrong")
    with pytest.raises(SourceError, match="check `auth`"):
        source.open_tables().read_patient_table()


@pytest.mark.parametrize(
    ("forwarded_headers", "message"), [(["Prefer"], "400"), ([], "ignores the search parameter gendr")]
)
@pytest.mark.parametrize("query", ["Patient?gendr=male", "Patient?gendr=male&_summary=count"])
def test_unknown_search_parameter_is_refused(source, fhir_proxy, forwarded_headers, message, query):
    def remove_entries(response):
        response.body.pop("entry", None)

    fhir_proxy.forwarded_headers, fhir_proxy.response_hook = ["Authorization", *forwarded_headers], remove_entries
    with pytest.raises(SiteRefusedError, match=message):
        source.search_resources(query, ())


@pytest.mark.parametrize(
    "query",
    [
        "",
        "../admin",
        "/Patient",
        "Patient/p1/$everything",
        "$export",
        "Patient?_query=x",
        "Patient?a=b\r\nX: y",
    ],
)
def test_non_search_query_is_refused_without_a_request(source, fhir_proxy, query):
    with pytest.raises(SiteRefusedError) as refusal:
        source.search_resources(query, ())
    assert (refusal.value.reason, fhir_proxy.requests) == (RefusalCode.UNSUPPORTED, [])


def test_opt_outs_are_removed_from_matches_includes_and_total(source):
    bundle = source.search_resources("Observation?_include=Observation:subject", {"p1", "MRN2"})
    assert get_sorted_ids(bundle) == sorted(f"{kind}{n}" for kind in "op" for n in range(30) if n not in (1, 2))
    assert bundle["total"] == 28
    counts = "Patient?_summary=count", "Patient?gender=female&%5Fsummary=count", "Observation?_count=0&_elements=code"
    assert [source.search_resources(query, {"p1", "MRN3"})["total"] for query in counts] == [28, 9, 28]
    assert source.search_resources("Patient?_elements=gender", {"MRN2"})["total"] == 29
    with pytest.raises(SiteRefusedError, match="whole resources"):
        source.search_resources("Observation?_elements=code", {"p1"})


def test_an_unreachable_server_fails_quickly(dataset_factory, tmp_path):
    started = time.monotonic()
    with pytest.raises(SourceError, match="cannot be reached"):
        check_source(dataset_factory(fhir={"url": f"http://127.0.0.1:{servers.find_free_port()}"}), tmp_path)
    assert time.monotonic() - started < 10
