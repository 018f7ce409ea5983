"""Browser tests. Set WARDSTAR_SCREENSHOTS to a directory to save a wide and a narrow screenshot of every page."""

import os
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

from support.federation import PRIVATE, build_mean_analysis, build_script_analysis
from support.scripts import build_star_script
from system.console.conftest import MARKUP, PASSWORD, VARIABLES

WIDE, NARROW = {"width": 1280, "height": 800}, {"width": 375, "height": 700}

expect.set_options(timeout=60_000)


def check_page(tab, name):
    for width, size in (("narrow", NARROW), ("wide", WIDE)):
        tab.set_viewport_size(size)
        assert tab.evaluate("document.documentElement.scrollWidth <= innerWidth"), f"{name} overflows when {width}"
        if screenshot_directory := os.environ.get("WARDSTAR_SCREENSHOTS"):
            tab.screenshot(path=Path(screenshot_directory) / f"{name}-{width}.png", full_page=True)
    axe_results = Axe().run(tab, options={"resultTypes": ["violations"], "preload": False})
    assert not axe_results.violations_count, f"{name}: {axe_results.generate_report()}"
    assert not tab.locator("#planted").count()


def focus_by_keyboard(tab, target):
    """Press Tab until `target` has the focus."""
    target.wait_for()
    for _ in range(120):
        if target.evaluate("element => element === document.activeElement"):
            return
        tab.keyboard.press("Tab")
    pytest.fail(f"the Tab key does not reach {target}")


def activate_by_keyboard(tab, role, name):
    focus_by_keyboard(tab, tab.get_by_role(role, name=name, exact=True).first)
    with tab.expect_navigation():
        tab.keyboard.press("Enter")


def type_into_field(tab, label, text):
    focus_by_keyboard(tab, tab.get_by_label(label, exact=True))
    tab.keyboard.type(text)


def open_hub_console(hub, new_tab, name, role="researcher", **options):
    tab = new_tab(**options)
    tab.goto(hub.console_url)
    tab.get_by_label("Key").fill(hub.issue_key(name, role))
    tab.get_by_role("button", name="Sign in").click()
    tab.wait_for_url(f"{hub.console_url}/")
    return tab


def open_node_console(hub, new_tab, site):
    tab = new_tab()
    tab.goto(hub.create_setup_link(site, "steward"))
    type_into_field(tab, "Password", PASSWORD)
    type_into_field(tab, "The same again", PASSWORD)
    activate_by_keyboard(tab, "button", "Save and sign in")
    return tab


def test_launch_approval_and_result_work_by_keyboard(hub, new_tab):
    stewards = {site: open_node_console(hub, new_tab, site) for site in hub.sites}
    tab = new_tab()
    tab.goto(hub.console_url.removesuffix("/console"))
    check_page(tab, "sign-in")
    type_into_field(tab, "Key", hub.key)
    activate_by_keyboard(tab, "button", "Sign in with a key")
    activate_by_keyboard(tab, "link", "Launch an analysis")
    check_page(tab, "launch")
    activate_by_keyboard(tab, "link", "glm")
    type_into_field(tab, "Formula (required)", "disease ~ age + sex + systolic")
    type_into_field(tab, "Family (required)", "binomial")
    type_into_field(tab, "Purpose", "Risk factors for coronary heart disease")
    check_page(tab, "form")
    with tab.expect_navigation():
        tab.keyboard.press("Enter")
    expect(tab.locator(".figure")).to_have_text("1.6%")
    check_page(tab, "cost")
    activate_by_keyboard(tab, "button", "Change")
    expect(tab.get_by_label("Family (required)")).to_have_value("binomial")
    activate_by_keyboard(tab, "button", "Show the cost")
    activate_by_keyboard(tab, "button", "Launch")
    id = tab.url.rpartition("/")[2]

    expect(tab.get_by_role("heading", name="Waiting for the stewards of berlin, lyon")).to_be_visible()
    activate_by_keyboard(berlin := stewards["berlin"], "link", "glm of disease, age, sex, systolic on patients")
    check_page(berlin, "steward-request")
    activate_by_keyboard(berlin, "button", "Approve")
    expect(tab.get_by_role("heading", name="Waiting for the steward of lyon")).to_be_visible()
    check_page(tab, "waiting")
    expect((lyon := stewards["lyon"]).get_by_role("link", name="glm of")).to_be_visible()
    check_page(lyon, "steward-requests")
    activate_by_keyboard(lyon, "link", "glm of disease, age, sex, systolic on patients")
    activate_by_keyboard(lyon, "button", "Approve")

    plot = tab.get_by_role("img", name="Forest plot")
    expect(plot).to_be_visible()
    assert plot.evaluate("image => image.decode().then(() => image.naturalWidth)") > 300
    expect(tab.get_by_role("cell", name="sex[male]").first).to_be_visible()
    check_page(tab, "result")
    with tab.expect_download() as download:
        tab.get_by_role("link", name="outcome.json").click()
    assert id in download.value.path().read_text()
    for site in hub.sites:
        assert hub.open_node(site).request_repository.find(id).approver == "steward"


def test_a_training_run_shows_its_rounds_and_curve_until_it_is_cancelled(hub, new_tab):
    variables = {"age": {"range": [18, 100]}, "disease": {"levels": [0, 1]}}
    params = {"model": "logistic", "target": "disease", "features": ["age"], "rounds": 5000, "evaluate_every": 5}
    id = hub.client.submit({"method": "train", "variables": variables, "params": params, "privacy": PRIVATE}).id
    tab = open_hub_console(hub, new_tab, "researcher")
    tab.goto(f"{hub.console_url}/analyses/{id}")
    hub.approve_request(id)
    expect(curve := tab.get_by_role("img", name="Line plot")).to_be_visible()
    expect(curve).not_to_have_attribute("src", curve.get_attribute("src"))
    check_page(tab, "running")
    tab.get_by_text("Cancel…").click()
    tab.get_by_role("button", name="Cancel the analysis").click()
    expect(tab.get_by_text("cancelled by researcher")).to_be_visible()
    assert hub.client.status(id).status == "cancelled"


def test_every_other_page_is_accessible_and_shows_markup_as_text(hub, new_tab):
    hub.publish_dictionary(
        "lyon", VARIABLES | {MARKUP: {"levels": [MARKUP], "meaning": MARKUP}, "sex": {"levels": ["f", "m"]}}
    )
    hub.wait_until(lambda: MARKUP in hub.client.sites()[1].dictionaries["patients"].variables, "the dictionary")
    specification = {
        "purpose": MARKUP,
        "ethics": MARKUP,
        "expires": "2099-01-01",
        "columns": ["age"],
        "privacy": PRIVATE,
    }
    study = hub.client.open_study(specification).id
    script_options = {"data_type": "s3", "query": [], "epsilon": 0.1, "sensitivity": 1}
    source = build_star_script(
        f"print({MARKUP!r})\nraise ValueError({MARKUP!r})", extra=f"# {MARKUP} \u202e", **script_options
    )
    failed = hub.run(build_script_analysis(source)).id
    waiting = hub.client.submit(build_script_analysis(source, purpose=MARKUP)).id
    grouped_count = {"method": "count", "params": {"by": "sex"}, "variables": {"sex": {"levels": ["male", MARKUP]}}}
    counted = hub.run(grouped_count | {"privacy": PRIVATE}).id
    hub.run(build_mean_analysis(privacy="exact"))
    overlapping = hub.client.submit(build_mean_analysis(privacy="exact", where={"age": {"above": 19}})).id
    hub.wait_for_state("berlin", overlapping, "pending")
    failed_site = next(site for site in hub.sites if hub.open_node(site).request_repository.find(failed).detail)

    def check_pages(tab, root, pages):
        for name, (path, text) in pages.items():
            tab.goto(root + path)
            expect(tab.locator("main")).to_contain_text(text)
            check_page(tab, name)

    operator = open_hub_console(hub, new_tab, "researcher", "operator")
    pages = {
        "analyses": ("/", "Waits for berlin, lyon"),
        "script": (f"/analyses/{waiting}", f"{MARKUP} \\u202e"),
        "failed": (f"/analyses/{failed}", "the script failed there"),
        "levels": (f"/analyses/{counted}", MARKUP),
        "long-form": ("/launch/with/train", "levels differ"),
        "studies": ("/studies", MARKUP),
        "sites": ("/sites", "online"),
        "catalogue": ("/catalogue", MARKUP),
        "audit": ("/audit?verify=yes", "unbroken"),
        "missing": ("/nothing", "no such page"),
        "people": ("/people", "berlin"),
    }
    check_pages(operator, hub.console_url, pages)
    operator.get_by_label("Site", exact=True).fill("porto")
    operator.get_by_role("button", name="Make an invitation").click()
    expect(operator.locator("main")).to_contain_text("wardstar://")
    check_page(operator, "invitation")

    pages = {
        "steward-script": (f"/requests/{waiting}", f"{MARKUP} \\u202e"),
        "steward-error": (f"/requests/{failed}", f"ValueError: {MARKUP}"),
        "steward-study": (f"/requests/{study}", MARKUP),
        "steward-overlap": (f"/requests/{overlapping}", "Disclosure risk"),
        "steward-budget": ("/budget", counted[:6]),
        "steward-peers": ("/peers", "unconfirmed"),
        "steward-errors": ("/errors", MARKUP),
        "steward-audit": ("/audit", "approved"),
        "steward-sign-in": ("/sign-in", "Sign in"),
    }
    check_pages(steward := open_node_console(hub, new_tab, failed_site), hub.get_node_console_url(failed_site), pages)
    check_pages(steward, "", {"steward-welcome": (hub.create_setup_link(failed_site, "deputy"), "Choose a password")})

    hub.publish_dictionary("lyon", VARIABLES)
    hub.client.close_study(study)
    for id in (waiting, overlapping):
        hub.client.cancel(id)


def test_file_launch_works_without_javascript(hub, new_tab, tmp_path):
    (file := tmp_path / "count.yaml").write_text("method: count\nprivacy: {epsilon: 0.5, delta: 1.0e-6}\n")
    tab = open_hub_console(hub, new_tab, "researcher", java_script_enabled=False)
    tab.get_by_role("link", name="Launch", exact=True).click()
    tab.get_by_label("File").set_input_files(file)
    tab.get_by_role("button", name="Show the cost").click()
    expect(tab.locator(".figure")).to_have_text("0.4%")
    tab.get_by_role("button", name="Launch").click()
    tab.wait_for_url("**/analyses/*")
    hub.approve_request(id := tab.url.rpartition("/")[2])
    hub.client.wait(id)
    tab.get_by_role("link", name="Refresh").click()
    expect(tab.get_by_role("heading", name="Downloads")).to_be_visible()


def test_other_local_port_cannot_post_or_read_steward_cookie(hub, new_tab, tmp_path):
    id = hub.client.submit(build_mean_analysis()).id
    hub.wait_for_state("berlin", id, "pending")
    cookies = []

    class OtherOriginHandler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            cookies.append(self.headers["cookie"] or "")

    targets = [
        (open_node_console(hub, new_tab, "berlin"), f"{hub.get_node_console_url('berlin')}/requests/{id}/approve"),
        (open_hub_console(hub, new_tab, "researcher"), f"{hub.console_url}/analyses/{id}/cancel"),
    ]
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(OtherOriginHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for index, (tab, target) in enumerate(targets):
            (tmp_path / f"{index}.html").write_text(f'<form method="post" action="{target}"><button>Go</button></form>')
            tab.goto(f"http://127.0.0.1:{server.server_port}/{index}.html")
            tab.get_by_role("button").click()
            expect(tab.locator("body")).to_contain_text("Another website made this request")
        server.shutdown()
    assert cookies
    assert not any(cookie.startswith("wardstar=") for cookie in cookies)
    assert hub.open_node("berlin").request_repository.find(id).state == "pending"
    assert hub.client.cancel(id).status == "cancelled"
