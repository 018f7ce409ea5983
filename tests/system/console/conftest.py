"""One hub and two nodes with a steward each, and browser and HTTP clients for their consoles."""

import html
import re
import socket
from contextlib import ExitStack
from itertools import count
from urllib.parse import urlsplit

import httpx
import numpy as np
import pytest
import yaml

from support import requirements
from support.federation import ProcessFederation
from wardstar_hub.address import Address
from wardstar_node.console import steward_accounts

PASSWORD = "correct horse battery"
MARKUP = "<img src=x id=planted>"
VARIABLES = {
    "age": {"range": [18, 100], "unit": "years", "meaning": "Age at admission"},
    "sex": {"levels": ["female", "male"]},
    "systolic": {"range": [80, 220], "unit": "mmHg", "missing": [0], "meaning": "Systolic blood pressure"},
    "disease": {"levels": [0, 1], "meaning": "Coronary heart disease"},
}
PATIENT_COUNT = 3000


def generate_patients(seed):
    rng = np.random.default_rng(seed)
    age, male = rng.integers(30, 90, PATIENT_COUNT), rng.random(PATIENT_COUNT) < 0.5
    systolic = rng.normal(105 + age / 2, 16).round()
    disease = rng.random(PATIENT_COUNT) < 1 / (1 + np.exp(6 - 0.04 * age - 0.7 * male - 0.02 * systolic))
    age[0] = 19
    return zip(range(PATIENT_COUNT), age, np.where(male, "male", "female"), systolic, disease.astype(int), strict=True)


class ConsoleFederation(ProcessFederation):
    def __enter__(self):
        self.clients, self._name_counter = ExitStack(), count()
        return super().__enter__()

    def __exit__(self, *error):
        self.clients.close()
        super().__exit__(*error)

    @property
    def console_url(self):
        return f"{Address.read(self.directory / 'hub').url}/console"

    def make_unique_name(self, name):
        return f"{name}-{next(self._name_counter)}"

    def publish_dictionary(self, site, variables):
        path = self.directory / site / "dictionaries" / "patients.yaml"
        path.parent.mkdir(exist_ok=True)
        path.write_text(yaml.safe_dump({"reviewed": True, "variables": variables}))

    def create_anonymous_client(self):
        """Return a client with no session that sends the console's Origin header, as a browser would."""
        client = self.clients.enter_context(self.create_http_client(role=None))
        return _configure_as_browser(client, self.console_url)

    def create_signed_in_client(self, name="researcher", role="researcher"):
        client = self.create_anonymous_client()
        assert client.post("/sign-in", data={"key": self.issue_key(name, role)}).status_code == 303
        return client

    def get_node_console_url(self, site):
        return steward_accounts.StewardAccounts.read(self.open_node(site)).url

    def create_setup_link(self, site, name):
        link = steward_accounts.add_steward(self.open_node(site), "it", name)
        self.wait_until(lambda: is_listening(urlsplit(link).port), "the steward's page")
        return link

    def create_node_console_client(self, site):
        return _configure_as_browser(
            self.clients.enter_context(httpx.Client(timeout=30)), self.get_node_console_url(site)
        )

    def create_steward_client(self, site, name):
        link, client = self.create_setup_link(site, name), self.create_node_console_client(site)
        assert client.post(link, data={"password": PASSWORD, "again": PASSWORD}).status_code == 303
        return client


def _configure_as_browser(client, url):
    client.base_url = url
    client.headers["origin"] = "{}://{}".format(*urlsplit(url))
    return client


def is_listening(port, host="127.0.0.1"):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


def extract_text(response):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", response.text)).split())


def extract_hidden_fields(response):
    fields = re.findall(r'<input type="hidden" name="(\w+)" value="([^"]*)"', response.text)
    return {name: html.unescape(value) for name, value in fields}


def is_signed_in(client):
    return client.get("/").status_code == 200


@pytest.fixture(scope="package")
def hub(tmp_path_factory):
    with ConsoleFederation(tmp_path_factory.mktemp("console")) as federation:
        federation.clients.enter_context(federation.client)
        for seed, site in enumerate(["berlin", "lyon"]):
            federation.add_site(site, generate_patients(seed), "id,age,sex,systolic,disease", allow_exact=True)
            federation.publish_dictionary(site, VARIABLES)
            steward_accounts.add_steward(federation.open_node(site), "it", "steward")
        federation.wait_until_online()
        federation.wait_until(lambda: all(site.dictionaries for site in federation.client.sites()), "the dictionaries")
        yield federation
    for party in federation.processes:
        assert "Traceback" not in federation.get_log_path(party).read_text()


@pytest.fixture(scope="package")
def browser():
    from playwright.sync_api import sync_playwright

    executable = requirements.require_program("chromium")
    with sync_playwright() as playwright:
        loopback_only = "--host-resolver-rules=MAP localhost 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        chromium = playwright.chromium.launch(executable_path=executable, args=[loopback_only, "--no-proxy-server"])
        yield chromium
        chromium.close()


@pytest.fixture
def new_tab(browser):
    """A factory of tabs with separate profiles.

    A Content-Security-Policy violation or a script error fails the test.
    """
    errors = []
    with ExitStack() as stack:

        def create_tab(**options):
            context = stack.enter_context(browser.new_context(ignore_https_errors=True, **options))
            context.set_default_timeout(60_000)
            tab = context.new_page()
            tab.on("pageerror", lambda error: errors.append(str(error)))
            tab.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))
            return tab

        yield create_tab
    assert not errors
